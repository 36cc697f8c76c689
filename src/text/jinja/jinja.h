/* The Jinja language as transformers configures it for chat templates; docs/reference/chat-templates.md lists
 * what it covers. This is the only header for use outside the folder.
 *
 *   source --lexer.c--> tokens --parse_*.c--> tree --execute.c, evaluate.c--> text
 *
 * Values behave as Python's do (value.h). Filters, tests and methods are rows of tables (builtins.h). */
#ifndef LT_TEXT_JINJA_JINJA_H
#define LT_TEXT_JINJA_JINJA_H

#include "base/containers.h"

struct json_object;

/* Immutable once parsed, so any number of threads may render one. */
typedef struct lt_jinja lt_jinja;

/* Errors, here and in rendering, begin with "line N: ". */
latens_status lt_jinja_parse(const char *source, size_t length, lt_jinja **jinja, latens_error *error);
void lt_jinja_destroy(lt_jinja *jinja);

/* Every byte of every string has an origin, which it keeps through slicing, joining, case changes and
 * `tojson`. The template's own text has origin 0; what the others mean is up to the caller.
 *
 * This gives one to a JSON string, array or object, and so to all inside it that has none of its own. */
void lt_jinja_set_origin(struct json_object *value, uint8_t origin);

typedef struct lt_jinja_limits {
    int64_t steps; /* a step is a statement, an operation, or a few dozen bytes searched or copied */
    size_t bytes;  /* everything that the rendering allocates, the output included */
} lt_jinja_limits;

typedef struct lt_jinja_output {
    lt_buffer text;
    lt_buffer origins; /* one for each byte of text */
} lt_jinja_output;

/* `variables` is a JSON object; the template works on a copy. Free *output whatever the result. */
latens_status lt_jinja_render(const lt_jinja *jinja, struct json_object *variables, lt_jinja_limits limits,
                              lt_jinja_output *output, latens_error *error);

/* Renders with the variable `flag` true, and sets *common to how many bytes at the start are the same with it
 * false. Where only a final `if` reads the flag, only that runs twice. */
latens_status lt_jinja_render_flagged(const lt_jinja *jinja, struct json_object *variables, const char *flag,
                                      lt_jinja_limits limits, lt_jinja_output *output, size_t *common,
                                      latens_error *error);

void lt_jinja_output_free(lt_jinja_output *output);

/* The length of `text` without the white space that `trim` would take from its end. */
size_t lt_jinja_trimmed_length(const char *text, size_t length);

#endif
