/* latens plan: how memory would be divided and how long a decode step would take, from the config alone. */
#include "command/command.h"

#include "base/util.h"
#include "engine/plan.h"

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
    if (plan->graphs)
        printf("  graphs       %12s  for at most %d\n", cli_format_bytes(plan->graph_bytes).text,
               plan->graphs);
    printf("  cache        %12s  %" PRIu64 " tokens of %s, in pages of %d\n",
           cli_format_bytes(plan->cache_bytes).text, plan->cache_tokens,
           cli_format_bytes(plan->token_bytes).text, plan->block_size);
    if (plan->offloaded_bytes) {
        printf("  expert cache %12s  copies of the most used, in what --kv-cache-memory-bytes leaves\n",
               cli_format_bytes(plan->expert_cache_bytes).text);
        printf("Host memory\n  experts      %12s\n", cli_format_bytes(plan->offloaded_bytes).text);
    }
    if (plan->state_bytes)
        printf("Each recurrent state takes %s of the cache.\n", cli_format_bytes(plan->state_bytes).text);
    if (plan->window_tokens)
        printf("Windowed layers take %s more for each of a sequence's last %d tokens.\n",
               cli_format_bytes(plan->window_bytes).text, plan->window_tokens);
    printf("A sequence may have %d tokens; the cache holds the rows of %.1f such sequences.\n",
           plan->max_model_len, (double)plan->cache_tokens / plan->max_model_len);
}

static void print_estimate(const lt_step_estimate *estimate, lt_decode_batch batch,
                           const lt_hardware_figures *hardware, bool fits) {
    double seconds = lt_estimated_seconds(estimate);
    printf("\nEstimate, not a measurement: %d sequences of %d tokens%s decode a token each in %.1f ms, "
           "without drafting.\n",
           batch.sequences, batch.context, fits ? "" : ", which do not fit,", 1e3 * seconds);
    printf("  launches %.1f ms, weights %.1f ms, caches %.1f ms, collectives %.1f ms\n",
           1e3 * estimate->launches, 1e3 * estimate->weights, 1e3 * estimate->caches,
           1e3 * estimate->collectives);
    printf("  assuming memory at %g GB/s and an H100's kernels", hardware->memory_rate / 1e9);
    if (estimate->collectives > 0)
        printf("; %d GPUs a machine, linked at %g GB/s with %g us a call\n  (NCCL %g us); %g GB/s a GPU "
               "between machines",
               hardware->machine_gpus, hardware->link_rate / 1e9, hardware->link_latency * 1e6,
               hardware->library_latency * 1e6, hardware->network_rate / 1e9);
    printf("\n");
}

static bool batch_fits(const latens_plan *plan, lt_decode_batch batch, int engines) {
    int64_t sequences = lt_ceil_div(batch.sequences, engines);
    uint64_t bytes = (uint64_t)batch.context * plan->token_bytes + plan->state_bytes;
    uint64_t capacity = plan->cache_tokens * plan->token_bytes;
    return sequences <= plan->max_num_seqs && batch.context <= plan->max_model_len &&
           (uint64_t)sequences * bytes <= capacity;
}

/* `estimate` may be NULL. */
static latens_status save_plan(const latens_plan *plan, const lt_step_estimate *estimate, const char *path,
                               latens_error *error) {
    const struct {
        const char *key;
        uint64_t value;
    } fields[] = {{"device_bytes", plan->device_bytes},
                  {"weight_bytes", plan->weight_bytes},
                  {"model_weight_bytes", plan->model_weight_bytes},
                  {"offloaded_bytes", plan->offloaded_bytes},
                  {"expert_cache_bytes", plan->expert_cache_bytes},
                  {"workspace_bytes", plan->workspace_bytes},
                  {"graph_bytes", plan->graph_bytes},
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
    if (estimate)
        lt_buffer_printf(
            &json,
            ",\n  \"estimated_step_seconds\": {\"launches\": %.6g, \"weights\": %.6g, \"caches\": %.6g, "
            "\"collectives\": %.6g}",
            estimate->launches, estimate->weights, estimate->caches, estimate->collectives);
    lt_buffer_puts(&json, "\n}\n");
    latens_status status = cli_write_file(path, &json, error);
    lt_buffer_free(&json);
    return status;
}

latens_status cli_plan(cli_call *call, latens_error *error) {
    const char *model = NULL, *output_json = NULL;
    double device_gib = 0, memory_rate = 3200, link_rate = 300, link_latency = 5, network_rate = 50;
    int64_t sequences = 1, context = 0;
    const cli_flag flags[] = {
        {"device-memory", "GIB", "Plan for a device of this size, in place of this machine's.",
         .number = &device_gib, .min = 0.001, .max = 1e6},
        {"batch-size", "N", "Sequences in the estimated step, over all engines.", .integer = &sequences,
         .min = 1, .max = 1 << 20},
        {"depth", "N", "Tokens in each; by default up to 32,768.", .integer = &context, .min = 1,
         .max = 1 << 30},
        {"memory-bandwidth", "GB/S", "Of a GPU's memory.", .number = &memory_rate, .min = 1, .max = 1e6},
        {"link-bandwidth", "GB/S", "From a GPU to its peers.", .number = &link_rate, .min = 0.01, .max = 1e6},
        {"link-latency", "US", "Of a small collective among them.", .number = &link_latency, .max = 1e6},
        {"network-bandwidth", "GB/S", "From a GPU to other machines.", .number = &network_rate, .min = 0.01,
         .max = 1e6},
        {"output-json", "FILE", "Also write the plan to this file.", .text = &output_json},
    };
    LT_TRY(cli_parse(call, &(cli_syntax){{{"MODEL", &model, true}}, flags, LT_COUNT(flags), true}, error));

    latens_plan plan = {.size = sizeof plan};
    LT_TRY(latens_plan_memory(model, call->options, (uint64_t)(device_gib * LT_GIB), &plan, error));
    print_plan(&plan);
    lt_step_estimate estimate;
    bool estimates = plan.graphs > 0; /* the figures are those of GPUs that replay graphs */
    if (estimates) {
        lt_decode_batch batch = {.sequences = (int)sequences,
                                 .context = context ? (int)context : LT_MIN(plan.max_model_len, 32768)};
        lt_hardware_figures hardware = {.memory_rate = 1e9 * memory_rate,
                                        .link_rate = 1e9 * link_rate,
                                        .link_latency = 1e-6 * link_latency,
                                        .library_latency = 19e-6,
                                        .network_rate = 1e9 * network_rate,
                                        .machine_gpus = LT_MAX_PEERS,
                                        .uses_peer_memory = !call->options->disable_custom_all_reduce};
        LT_TRY(lt_plan_step(model, call->options, batch, &hardware, &estimate, error));
        print_estimate(&estimate, batch, &hardware, batch_fits(&plan, batch, call->options->layout.engines));
    }
    return output_json ? save_plan(&plan, estimates ? &estimate : NULL, output_json, error) : LATENS_OK;
}
