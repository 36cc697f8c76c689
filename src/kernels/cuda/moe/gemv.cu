/* A feed-forward layer for few tokens, where the time is that of reading the weights once, and of a chain of
 * trips to memory. No launch sorts: each CTA finds in the ids the *runs* of tokens that share an expert. It
 * has a few rows of weights, and its warps split the columns:
 *
 *     gate_up    inner = activation(gate * x, up * x), for one run
 *     down       output += the top-k weight * down * inner, over all runs
 *
 * So no sum passes from CTA to CTA, and the experts' outputs stay in shared memory.
 *
 * On a batch-invariant device the results have the bits of sm90/experts/, which sums the columns in their
 * order. So down splits none, and gate_up's warps form a *relay*: each prepares a step, takes over the sums,
 * and hands them on. */
#include "kernels/cuda/moe/gemv.h"
#include "kernels/cuda/moe/gemv_down.cuh"
#include "kernels/cuda/moe/gemv_gate_up.cuh"

/* The most that is fetched early into the L2 cache, of the shared expert and of the next block's weights. */
constexpr size_t SHARED_BYTES = 12 * LT_MIB, NEXT_BYTES = 8 * LT_MIB;

static product product_of(lt_weight weight, const void *inputs, int64_t input_stride, int lines) {
    return {.codes = (const char *)weight.data,
            .scales = (const char *)(weight.tiled ? weight.groups.scales : weight.scales),
            .inputs = (const char *)inputs,
            .code_bytes = (unsigned)lt_weight_bytes(weight),
            .scale_bytes = (unsigned)lt_scale_bytes(weight),
            .input_pitch = (unsigned)(input_stride * sizeof(lt_bf16)),
            .column_blocks = weight.columns / BLOCK_COLUMNS,
            .steps = (int)lt_blocks_for(weight.columns,
                                        slot_layout(format_of(weight), lines).blocks * BLOCK_COLUMNS),
            .group_shift = group_shift_of(weight),
            .format = format_of(weight)};
}

static void add_part(lt_exec &exec, layer &job, int part, const lt_mlp &mlp, lt_rows input, int rows) {
    void *inner = lt_scratch_take(&exec, (size_t)rows * mlp.gate.rows * sizeof(lt_bf16));
    job.products[GATE][part] = product_of(mlp.gate, input.data, input.stride, lines_of(job, GATE));
    job.products[UP][part] = product_of(mlp.up, input.data, input.stride, lines_of(job, UP));
    job.products[DOWN][part] = product_of(mlp.down, inner, mlp.down.columns, lines_of(job, DOWN));
}

/* Room for a run's tokens is taken from the weights, and an expert with more is read again. */
static int choose_run_length(const lt_feed_forward_args &args) {
    int pairs = args.tokens * args.chosen, experts = LT_MAX(args.router_experts, args.expert_count),
        length = 1;
    while (length < LT_MIN(args.tokens, 2 * pairs < experts ? 2 : 4))
        length *= 2;
    return length;
}

void lt_feed_forward_gemv(lt_exec exec, const lt_feed_forward_args &args) {
    layer job = {.limits = {lt_limit_or_none(args.shared_limit), lt_limit_or_none(args.expert_limit)},
                 .tokens = args.tokens,
                 .chosen = args.chosen,
                 .run_lengths = {LT_MIN(args.tokens, (int)RUN_TOKENS), choose_run_length(args)},
                 .routing = lt_routing_of(args),
                 .topk_weights = args.topk_weights,
                 .experts_read = args.experts_read,
                 .output = args.output,
                 .situ = args.situ,
                 .batch_invariant = exec.device->batch_invariant};
    int hidden = args.chosen ? args.experts->down.rows : args.shared.down.rows;
    job.short_down_steps =
        args.tokens == 1 && hidden / ROWS <= 2 * exec.device->processors && !job.batch_invariant;
    if (args.shared.gate.data) {
        job.shared_runs = lt_blocks_for(args.tokens, job.run_lengths[SHARED]);
        add_part(exec, job, SHARED, args.shared, args.input, args.tokens);
    }
    if (args.chosen)
        add_part(exec, job, ROUTED, args.experts[0], args.input, job.routing.pairs);
    if (exec.device->compute_capability >= 90) {
        job.prefetches_shared = 3 * (size_t)job.products[DOWN][SHARED].code_bytes <= SHARED_BYTES;
        job.next_weights = lt_weights_to_fetch(exec, args.tokens == 1 ? NEXT_BYTES : 0);
    }
    launch_gate_up(exec.device, job);
    launch_down(exec.device, job, hidden);
}
