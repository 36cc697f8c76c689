#include "cli/line_editor.h"

#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

enum { HISTORY_ENTRIES = 1000 };
static const char SUBMIT[] = "\033\n"; /* Alt-Enter, which ends a message whatever follows */

struct cli_editor {
    EditLine *line;
    History *history; /* in memory only, since messages are private */
    bool pasting;     /* inside a bracketed paste */
};

static cli_editor *editor_of(EditLine *line) {
    cli_editor *editor = NULL;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static const char *prompt(EditLine *line) {
    (void)line;
    return "> ";
}

static unsigned char begin_paste(EditLine *line, int key) {
    (void)key;
    editor_of(line)->pasting = true;
    return CC_NORM;
}

static unsigned char end_paste(EditLine *line, int key) {
    (void)key;
    editor_of(line)->pasting = false;
    return CC_REFRESH;
}

/* Handles Enter. On a terminal without bracketed paste, input that is already waiting marks a paste. */
static unsigned char end_line(EditLine *line, int key) {
    (void)key;
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (editor_of(line)->pasting || (poll(&input, 1, 0) > 0 && input.revents == POLLIN))
        return el_insertstr(line, "\n") == 0 ? CC_REFRESH : CC_ERROR;
    el_push(line, SUBMIT);
    return CC_NORM;
}

static void bind_function(EditLine *line, const char *keys, const char *name,
                          unsigned char (*function)(EditLine *, int)) {
    el_set(line, EL_ADDFN, name, name, function);
    el_set(line, EL_BIND, keys, name, NULL);
}

latens_status cli_editor_create(cli_editor **created, latens_error *error) {
    setlocale(LC_CTYPE, "C.UTF-8");
    cli_editor *editor = calloc(1, sizeof *editor);
    if (!editor || !(editor->history = history_init()) ||
        !(editor->line = el_init("latens", stdin, stderr, stderr))) {
        cli_editor_destroy(editor);
        return LT_FAIL_MEMORY(error);
    }
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_ENTRIES);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_SIGNAL, 1);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_BIND, "^I", "ed-insert", NULL);
    bind_function(editor->line, "\\e[200~", "begin-paste", begin_paste);
    bind_function(editor->line, "\\e[201~", "end-paste", end_paste);
    bind_function(editor->line, "^J", "end-line", end_line);
    el_set(editor->line, EL_BIND, "^M", "end-line", NULL);
    el_set(editor->line, EL_BIND, SUBMIT, "ed-newline", NULL);
    el_source(editor->line, NULL);
    *created = editor;
    return LATENS_OK;
}

void cli_editor_destroy(cli_editor *editor) {
    if (editor && editor->line)
        el_end(editor->line);
    if (editor && editor->history)
        history_end(editor->history);
    free(editor);
}

const char *cli_editor_read(cli_editor *editor) {
    int count = 0;
    fputs("\n\033[?2004h", stderr); /* turns bracketed paste on */
    const char *text = el_gets(editor->line, &count);
    fputs("\033[?2004l", stderr);
    HistEvent event;
    if (text && count > 0)
        history(editor->history, &event, H_ENTER, text);
    return text;
}
