/* latens bench collectives: checks and times the collectives of tensor ranks on this machine's links. */
#include "command/command.h"

#include "comm/link_test.h"
#include "engine/rank.h"

#include <stdio.h>

typedef struct bench {
    lt_link_test test;
    lt_peer_limits limits; /* that the ranks chose as they started */
    bool reports;          /* this is rank 0 */
    int64_t most_tokens;
    double check_seconds;
    lt_buffer json;
} bench;

static const char *library_name(const lt_group *group) {
    return group->hosts ? "NCCL" : "MPI";
}

/* Compares one way of sending with what each rank computes alone, in more and more rounds. */
static latens_status check_way(bench *b, const char *name, lt_peer_limits limits, double seconds,
                               latens_error *error) {
    lt_group *group = b->test.group;
    group->peers.limits = limits;
    int total = 0;
    double spent = 0;
    for (int rounds = 4; !total || (2 * spent < seconds && rounds < 1 << 24); rounds *= 2) {
        double start = lt_now();
        uint64_t expected, got;
        LT_TRY(lt_link_test_run(&b->test, rounds, true, &expected, error));
        LT_TRY(lt_link_test_run(&b->test, rounds, false, &got, error));
        LT_TRY(lt_group_check(group, error));
        double differs = got != expected;
        spent += lt_now() - start;
        LT_TRY(lt_largest_of_ranks(group, &differs, error));
        LT_TRY(lt_largest_of_ranks(group, &spent, error));
        if (differs)
            return LT_FAIL(error, LATENS_DEVICE, "%s gave wrong results%s", name,
                           limits.exchange_bytes ? "; serve with --disable-custom-all-reduce" : "");
        total += rounds;
    }
    if (b->reports)
        printf("%-24s right to the bit in %d rounds\n", name, total);
    return LATENS_OK;
}

static latens_status check(bench *b, latens_error *error) {
    const lt_group *group = b->test.group;
    double seconds = b->check_seconds / (group->peers.kernels ? 3 : 1);
    LT_TRY(check_way(b, library_name(group), (lt_peer_limits){0}, seconds, error));
    if (!group->peers.kernels)
        return LATENS_OK;
    LT_TRY(check_way(b, "peer memory, one shot", LT_ONE_SHOT_ALWAYS, seconds, error));
    return check_way(b, "peer memory, two shots", LT_TWO_SHOTS_ALWAYS, seconds, error);
}

static latens_status time_size(bench *b, int tokens, latens_error *error) {
    static const char *const keys[] = {
        [LT_SUM_AND_NORM] = "sum_and_norm", [LT_ALL_GATHER] = "all_gather", [LT_ALL_TO_ALL] = "all_to_all"};
    lt_group *group = b->test.group;
    lt_buffer row = {0};
    size_t bytes = lt_link_test_bytes(&b->test, tokens);
    lt_buffer_printf(&row, "%6d %10s", tokens, cli_format_bytes(bytes).text);
    lt_buffer_printf(&b->json, "%s\n  {\"tokens\": %d, \"bytes\": %zu", tokens > 1 ? "," : "[", tokens,
                     bytes);
    latens_status status = LATENS_OK;
    for (lt_collective c = 0; c < (tokens <= LT_MOST_EXCHANGED_TOKENS ? LT_COLLECTIVES : 1) && !status; c++) {
        double library = 0, chosen = 0;
        group->peers.limits = (lt_peer_limits){0};
        status = lt_link_test_time(&b->test, c, tokens, &library, error);
        group->peers.limits = b->limits;
        if (status == LATENS_OK && group->peers.kernels)
            status = lt_link_test_time(&b->test, c, tokens, &chosen, error);
        else
            chosen = library;
        lt_buffer_printf(&row, " %10.1f %9.1f", 1e6 * chosen, 1e6 * library);
        lt_buffer_printf(&b->json, ", \"%s\": {\"seconds\": %.9g, \"library_seconds\": %.9g}", keys[c],
                         chosen, library);
    }
    lt_buffer_puts(&b->json, "}");
    if (status == LATENS_OK && b->reports && !row.failed)
        puts(row.data);
    lt_buffer_free(&row);
    LT_TRY(status);
    return lt_group_check(group, error);
}

static latens_status check_and_time(bench *b, latens_error *error) {
    const char *library = library_name(b->test.group);
    if (b->reports)
        printf("%d ranks on %s, rows of %d in %s\n", b->test.group->size, b->test.group->device->name,
               LT_LINK_TEST_WIDTH, lt_dtype_name(b->test.dtype));
    LT_TRY(check(b, error));
    if (b->reports)
        printf("\nMicroseconds %25s %20s %20s\n%6s %10s %10s %9s %10s %9s %10s %9s\n", "sum and norm",
               "all-gather", "all-to-all", "tokens", "of a rank", "in use", library, "in use", library,
               "in use", library);
    for (int tokens = 1; tokens <= b->most_tokens; tokens *= 2)
        LT_TRY(time_size(b, tokens, error));
    lt_buffer_puts(&b->json, "\n]\n");
    return LATENS_OK;
}

static latens_status run_rank(bench *b, lt_rank *rank, const latens_options *options, latens_error *error) {
    LT_TRY(lt_rank_connect(rank, options, error));
    lt_group *group = rank->groups.tensor;
    b->reports = rank->world.rank == 0;
    b->limits = group->peers.limits;
    if (!b->most_tokens)
        b->most_tokens = lt_device_backend(group->device)->step_tokens;
    LT_TRY(lt_link_test_open(&b->test, group, (int)b->most_tokens, error));
    LT_TRY(check_and_time(b, error));
    lt_link_test_close(&b->test);
    rank->failed_together = true; /* nothing is under way, so the ranks may wait for each other to leave */
    return LATENS_OK;
}

latens_status cli_bench_collectives(cli_call *call, latens_error *error) {
    const char *output_json = NULL, *device = "auto";
    bool library_alone = false;
    bench b = {.check_seconds = 20};
    int64_t asked_ranks = 0;
    const cli_flag flags[] = {
        {"tensor-parallel-size", "N", "Ranks. The default is one for each GPU, and at least 2.",
         .integer = &asked_ranks, .min = 2, .max = LT_MAX_TENSOR_RANKS, .alias = "tp"},
        {"device", "NAME", "auto, cpu or cuda.", .text = &device},
        {"disable-custom-all-reduce", NULL, "Leave peer memory out.", .on = &library_alone},
        {"max-tokens", "N", "The longest step to time. The default is the device's usual limit.",
         .integer = &b.most_tokens, .min = 1, .max = 1 << 16},
        {"check-seconds", "SECONDS", "About how long to check results.", .number = &b.check_seconds,
         .max = 1e5},
        {"output-json", "FILE", "Also write the times to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){.flags = flags, .flag_count = LT_COUNT(flags)}, error));
    call->options->layout.tensor = (int)(asked_ranks ? asked_ranks : LT_MAX(lt_cuda_device_count(), 2));
    call->options->disable_custom_all_reduce = library_alone;
    LT_TRY(latens_options_set(call->options, "device", device, error));
    LT_TRY(cli_start_equal_ranks(call, error));

    lt_rank rank = {0};
    latens_status status = run_rank(&b, &rank, call->options, error);
    lt_rank_free(&rank, status != LATENS_OK);
    if (status == LATENS_OK && b.reports && output_json)
        status = cli_write_file(output_json, &b.json, error);
    lt_buffer_free(&b.json);
    return status;
}
