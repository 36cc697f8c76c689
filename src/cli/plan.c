/* latens plan: how memory would be divided, from the config alone. */
#include "cli/cli.h"

#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>

static void print_plan(const latens_plan *plan) {
    printf("Device memory  %12s\n", cli_format_bytes(plan->device_bytes).text);
    printf("  weights      %12s", cli_format_bytes(plan->weight_bytes).text);
    if (plan->model_weight_bytes > plan->weight_bytes)
        printf("  on one rank, of the model's %.2f GiB", (double)plan->model_weight_bytes / LT_GIB);
    printf("\n");
    printf("  workspace    %12s  for steps of %d tokens and %d sequences\n",
           cli_format_bytes(plan->workspace_bytes).text, plan->max_num_batched_tokens, plan->max_num_seqs);
    printf("  cache        %12s  %" PRIu64 " tokens of %s, in pages of %d\n",
           cli_format_bytes(plan->cache_bytes).text, plan->cache_tokens,
           cli_format_bytes(plan->token_bytes).text, plan->block_size);
    if (plan->state_bytes)
        printf("Each recurrent state takes %s of the cache.\n", cli_format_bytes(plan->state_bytes).text);
    if (plan->window_tokens)
        printf("Windowed layers take %s more for each of a sequence's last %d tokens.\n",
               cli_format_bytes(plan->window_bytes).text, plan->window_tokens);
    printf("A sequence may have %d tokens; the cache holds the rows of %.1f such sequences.\n",
           plan->max_model_len, (double)plan->cache_tokens / plan->max_model_len);
}

static latens_status save_plan(const latens_plan *plan, const char *path, latens_error *error) {
    const struct {
        const char *key;
        uint64_t value;
    } fields[] = {{"device_bytes", plan->device_bytes},
                  {"weight_bytes", plan->weight_bytes},
                  {"model_weight_bytes", plan->model_weight_bytes},
                  {"workspace_bytes", plan->workspace_bytes},
                  {"cache_bytes", plan->cache_bytes},
                  {"cache_tokens", plan->cache_tokens},
                  {"token_bytes", plan->token_bytes},
                  {"state_bytes", plan->state_bytes},
                  {"window_bytes", plan->window_bytes},
                  {"window_tokens", (uint64_t)plan->window_tokens},
                  {"block_size", (uint64_t)plan->block_size},
                  {"max_model_len", (uint64_t)plan->max_model_len},
                  {"max_num_seqs", (uint64_t)plan->max_num_seqs},
                  {"max_num_batched_tokens", (uint64_t)plan->max_num_batched_tokens}};
    lt_buffer json = {0};
    for (size_t i = 0; i < LT_COUNT(fields); i++)
        lt_buffer_printf(&json, "%c\n  \"%s\": %" PRIu64, i ? ',' : '{', fields[i].key, fields[i].value);
    lt_buffer_puts(&json, "\n}\n");
    latens_status status = cli_write_file(path, &json, error);
    lt_buffer_free(&json);
    return status;
}

latens_status cli_plan(cli_call *call, latens_error *error) {
    const char *model = NULL, *output_json = NULL;
    double device_gib = 0;
    const cli_flag flags[] = {
        {"device-memory", "GIB", "Plan for a device of this size, in place of this machine's.",
         .number = &device_gib, .min = 0.001, .max = 1e6},
        {"output-json", "FILE", "Also write the plan to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){{{"MODEL", &model, true}}, flags, LT_COUNT(flags), true}, error));

    latens_plan plan = {.size = sizeof plan};
    LT_TRY(latens_plan_memory(model, call->options, (uint64_t)(device_gib * LT_GIB), &plan, error));
    print_plan(&plan);
    return output_json ? save_plan(&plan, output_json, error) : LATENS_OK;
}
