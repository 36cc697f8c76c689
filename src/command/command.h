/* What the subcommands share: flag parsing, help and terminal output.
 *
 * A command sets its defaults, describes its flags in a table that points at them, calls cli_parse, and does
 * its work. main() prints the error of a command that fails, as one line. */
#ifndef LT_COMMAND_COMMAND_H
#define LT_COMMAND_COMMAND_H

#include "base/containers.h"
#include "latens/engine.h"

/* One run of a command. main() owns all of it. */
typedef struct cli_call {
    const char *name, *summary; /* such as "bench latency" */
    int argc;                   /* the arguments after the name */
    char **argv;
    const latens_observer *observer; /* writes to standard error, with progress bars on a terminal */
    latens_options *options;         /* cli_parse sets the engine's options here */
    lt_arena arena;
} cli_call;

latens_status cli_serve(cli_call *call, latens_error *error);
latens_status cli_run_batch(cli_call *call, latens_error *error);
latens_status cli_run(cli_call *call, latens_error *error);
latens_status cli_plan(cli_call *call, latens_error *error);
latens_status cli_bench_latency(cli_call *call, latens_error *error);
latens_status cli_bench_attention(cli_call *call, latens_error *error);
latens_status cli_bench_indexer(cli_call *call, latens_error *error);
latens_status cli_bench_collectives(cli_call *call, latens_error *error);
latens_status cli_bench_kda(cli_call *call, latens_error *error);
latens_status cli_bench_replay(cli_call *call, latens_error *error);
latens_status cli_bench_scheduler(cli_call *call, latens_error *error);
latens_status cli_bench_store(cli_call *call, latens_error *error);

/* A command that runs an engine calls this first. With several ranks it returns in rank 0 alone: the other
 * processes do their part and exit. `drains` says that the command ends gently on SIGINT, and that SIGTERM
 * should mean the same. */
latens_status cli_start_ranks(cli_call *call, const char *model, bool drains, latens_error *error);

/* For a command whose ranks all run the same code, with no model. It returns in every rank. */
latens_status cli_start_equal_ranks(cli_call *call, latens_error *error);

/* Whether this is the process that the user started, or rank 0 of the user's own launcher. */
bool cli_is_first_process(void);

/* Flags. */

typedef struct cli_list {
    const char **items;
    size_t count;
} cli_list;

/* Exactly one of the five destinations is set. What it holds beforehand is the default, which help shows if
 * it is a legal value. */
typedef struct cli_flag {
    const char *name;       /* without the leading hyphens */
    const char *value_name; /* such as "N"; NULL for a switch */
    const char *help;
    bool *on; /* a switch; --no-NAME turns it off */
    int64_t *integer;
    double *number;
    const char **text;
    cli_list *list;    /* takes the arguments up to the next flag, and may be repeated */
    double min, max;   /* inclusive bounds of an integer or a number */
    bool required;     /* for a text or a list */
    const char *alias; /* a short form such as "tp", or NULL */
} cli_flag;

typedef struct cli_operand {
    const char *name; /* such as "MODEL" */
    const char **text;
    bool required;
} cli_operand;

typedef struct cli_syntax {
    cli_operand operands[2]; /* the arguments that are not flags, in order */
    const cli_flag *flags;
    size_t flag_count;
    /* Also take the options of latens_option_at, which a flag of the same name hides, with --model, --config
     * and vLLM's other flags. */
    bool engine_options;
} cli_syntax;

/* Takes "--flag value" and "--flag=value", with hyphens or underscores; "--" ends the flags. After --help or
 * --version it prints and exits the program, so call it before acquiring anything. */
latens_status cli_parse(cli_call *call, const cli_syntax *syntax, latens_error *error);

/* Prints help to standard output, as text or as the Markdown tables of docs/reference/cli.md. */
void cli_print_help(const cli_call *call, const cli_syntax *syntax, bool markdown);

/* Finds the likeliest meaning of a mistyped name: set `typed`, offer every candidate, and read `best`, which
 * stays NULL if none is near. */
typedef struct cli_nearest {
    const char *typed, *best;
    size_t distance;
} cli_nearest;

void cli_nearest_offer(cli_nearest *nearest, const char *candidate);

/* Output. */

const latens_observer *cli_terminal_observer(void);

/* Makes a mapped file that cannot be read an error that names it. */
void cli_explain_bus_errors(void);

/* Draws a progress bar as a percentage, for work that is not counted in bytes. */
void cli_show_share(const char *task, uint64_t done, uint64_t total);
void cli_print_error(const latens_error *error);

/* A byte count as text, such as "1.25 GiB". */
typedef struct cli_size {
    char text[24];
} cli_size;

cli_size cli_format_bytes(uint64_t bytes);

/* Replaces the file at `path`, for --output-json. Fails if the buffer has failed. */
latens_status cli_write_file(const char *path, const lt_buffer *content, latens_error *error);

#endif
