/* Reads a chat's messages from a terminal, with libedit's editing and history. */
#ifndef LT_CLI_LINE_EDITOR_H
#define LT_CLI_LINE_EDITOR_H

#include "base/status.h"

typedef struct cli_editor cli_editor;

latens_status cli_editor_create(cli_editor **created, latens_error *error);
void cli_editor_destroy(cli_editor *editor);

/* The next message, in UTF-8, or NULL at the end of input. A pasted block is one message, whatever lines it
 * has. The text lasts until the next call. */
const char *cli_editor_read(cli_editor *editor);

#endif
