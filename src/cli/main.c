/* The latens program: finds the subcommand, runs it and reports its failure. */
#include "command/command.h"

#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct command {
    const char *name; /* one word or two */
    latens_status (*run)(cli_call *call, latens_error *error);
    const char *summary;
} command;

static const command COMMANDS[] = {
    {"serve", cli_serve, "Serves a model over the OpenAI API."},
    {"run", cli_run, "Streams one answer, or chats when no prompt is given."},
    {"run-batch", cli_run_batch, "Answers a file of requests in OpenAI's batch format."},
    {"plan", cli_plan, "Divides memory and estimates a decode step, from the model's config alone."},
    {"bench latency", cli_bench_latency, "Times one batch of random prompts."},
    {"bench attention", cli_bench_attention, "Times the attention kernels beside the device's limits."},
    {"bench indexer", cli_bench_indexer, "Times the indexer of sparse attention: scores and top-k."},
    {"bench kda", cli_bench_kda, "Times one layer of Kimi Delta Attention."},
    {"bench collectives", cli_bench_collectives, "Checks and times the collectives between ranks."},
    {"bench replay", cli_bench_replay, "Measures prefix hit rates on request traces, with no weights."},
    {"bench scheduler", cli_bench_scheduler, "Times prefix lookup and scheduling, with no weights."},
    {"bench store", cli_bench_store, "Times a KV pool's store beside plain reads."},
};

static void print_commands(void) {
    puts("Usage: latens COMMAND [OPTION...]\n\nCommands:");
    for (size_t i = 0; i < LT_COUNT(COMMANDS); i++)
        printf("  %-19s%s\n", COMMANDS[i].name, COMMANDS[i].summary);
    puts("\nMODEL is a Hugging Face folder or repository name. `latens COMMAND --help` lists the options.");
}

/* How many arguments spell `name`, or 0 if they do not. */
static int match(const char *name, int argc, char **argv) {
    int words = 0;
    for (; *name; words++) {
        size_t length = strcspn(name, " ");
        if (words == argc || strlen(argv[words]) != length || strncmp(argv[words], name, length) != 0)
            return 0;
        name += length + (name[length] == ' ');
    }
    return words;
}

static latens_status run(const command *chosen, int argc, char **argv, latens_error *error) {
    cli_call call = {.name = chosen->name,
                     .summary = chosen->summary,
                     .argc = argc,
                     .argv = argv,
                     .observer = cli_terminal_observer()};
    LT_TRY(latens_options_create(call.observer, &call.options, error));
    latens_status status = chosen->run(&call, error);
    latens_options_destroy(call.options);
    lt_arena_free(&call.arena);
    return status;
}

static latens_status fail_unknown(int argc, char **argv, latens_error *error) {
    if (argc == 0)
        return LT_FAIL(error, LATENS_INVALID, "a command is missing; see `latens --help`");
    char typed[128];
    bool two_words = argc > 1 && strcmp(argv[0], "bench") == 0;
    snprintf(typed, sizeof typed, "%s%s%s", argv[0], two_words ? " " : "", two_words ? argv[1] : "");
    cli_nearest nearest = {.typed = typed};
    for (size_t i = 0; i < LT_COUNT(COMMANDS); i++)
        cli_nearest_offer(&nearest, COMMANDS[i].name);
    if (nearest.best)
        return LT_FAIL(error, LATENS_INVALID, "unknown command '%s'; did you mean `latens %s`?", typed,
                       nearest.best);
    return LT_FAIL(error, LATENS_INVALID, "unknown command '%s'; see `latens --help`", typed);
}

static latens_status dispatch(int argc, char **argv, latens_error *error) {
    for (size_t i = 0; i < LT_COUNT(COMMANDS); i++) {
        int words = match(COMMANDS[i].name, argc, argv);
        if (words)
            return run(&COMMANDS[i], argc - words, argv + words, error);
    }
    const char *last = argc ? argv[argc - 1] : "";
    if (strcmp(last, "--help") == 0 || strcmp(last, "-h") == 0 || strcmp(last, "help") == 0)
        print_commands();
    else if (strcmp(last, "--version") == 0)
        printf("latens %s\n", latens_version());
    else
        return fail_unknown(argc, argv, error);
    return LATENS_OK;
}

int main(int argc, char **argv) {
    latens_error error = {0};
    cli_explain_bus_errors();
    latens_status status = dispatch(argc - 1, argv + 1, &error);
    if (status == LATENS_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = LT_FAIL(&error, LATENS_IO, "cannot write to standard output");
    if (status == LATENS_OK)
        return EXIT_SUCCESS;
    cli_print_error(&error);
    if (latens_launched_rank() >=
        0) { /* the exit handlers of CUDA would wait for kernels that wait for a lost rank */
        fflush(NULL);
        _Exit(EXIT_FAILURE);
    }
    return EXIT_FAILURE;
}
