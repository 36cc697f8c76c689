#include "comm/collectives.h"

/* Up to this many rows, one all-gather of the parts is quicker than two collectives with less traffic. */
enum { GATHERED_ROWS = 64 };

static size_t row_bytes(lt_rows rows) {
    return (size_t)rows.stride * lt_dtype_bytes(rows.dtype);
}

/* Ranks must agree, so this goes by the size alone. Callers' rows start at multiples of 16 bytes. */
static bool exchange_with_peers(const lt_group *group, lt_exchange_args args) {
    const lt_peers *peers = &group->peers;
    if (!peers->kernels || args.bytes > peers->limits.exchange_bytes || args.bytes % 16)
        return false;
    peers->kernels->exchange(group->device, &peers->links, &args);
    return true;
}

void lt_all_gather(lt_group *group, const void *own, void *all, size_t bytes) {
    if (!exchange_with_peers(group, (lt_exchange_args){.sent = own, .received = all, .bytes = bytes}))
        group->ops->all_gather(group, own, all, bytes);
}

void lt_all_to_all(lt_group *group, const void *sent, void *received, size_t bytes) {
    if (!exchange_with_peers(
            group,
            (lt_exchange_args){.sent = sent, .received = received, .bytes = bytes, .sent_pitch = bytes}))
        group->ops->all_to_all(group, sent, received, bytes);
}

static int run_length(const lt_group *group, int tokens) {
    return (int)lt_ceil_div(tokens, group->size);
}

lt_token_range lt_tokens_of_rank(const lt_group *group, int tokens) {
    if (!group)
        return (lt_token_range){.count = tokens};
    int length = run_length(group, tokens), first = LT_MIN(group->rank * length, tokens);
    return (lt_token_range){.first = first, .count = LT_MIN(length, tokens - first)};
}

void lt_gather_tokens(lt_group *group, int tokens, lt_rows rows) {
    size_t bytes = group ? (size_t)run_length(group, tokens) * row_bytes(rows) : 0;
    if (bytes)
        lt_all_gather(group, (char *)rows.data + (size_t)group->rank * bytes, rows.data, bytes);
}

/* The first half is the outbox, and the second takes what arrives. */
size_t lt_sum_buffer_bytes(int ranks, int tokens, int width, lt_dtype dtype) {
    return ranks > 1 ? 2 * lt_rows_bytes(LT_MAX(lt_padded_tokens(tokens, ranks), GATHERED_ROWS), width, dtype)
                     : 0;
}

static bool add_norm_with_peers(const lt_group *group, const lt_add_norm_args *args) {
    const lt_peers *peers = &group->peers;
    size_t row = (size_t)args->width * lt_dtype_bytes(args->dtype), bytes = (size_t)args->tokens * row;
    bool one_shot = args->tokens <= LT_ONE_SHOT_TOKENS && bytes <= peers->limits.one_shot_bytes;
    bool two_shot = args->tokens <= LT_TWO_SHOT_TOKENS && bytes <= peers->limits.two_shot_bytes;
    if (!peers->kernels || row > LT_PEER_ROW_BYTES || !(one_shot || two_shot))
        return false;
    peers->kernels->add_norm(group->device, &peers->links, args, !one_shot);
    return true;
}

/* Makes `args` write the bare sum of its parts to `rows`. */
static lt_add_norm_args summing_into(lt_add_norm_args args, lt_rows rows) {
    args.replaces = true;
    args.residual = rows;
    args.norm = (lt_norm){0};
    return args;
}

/* The library only moves bytes, since its own sums would round at every hop, in an order of its choice. */
static void add_norm_with_library(lt_group *group, const lt_kernels *kernels, lt_exec exec,
                                  lt_add_norm_args args, bool own_tokens) {
    lt_rows outbox = lt_group_outbox(group, args.width, args.dtype);
    if (args.parts.data != outbox.data) {
        lt_add_norm_args conversion = summing_into(args, outbox);
        kernels->add_norm(exec, &conversion);
    }
    bool gathers_parts = !own_tokens && args.tokens * group->size <= GATHERED_ROWS;
    size_t bytes = (size_t)(gathers_parts ? args.tokens : run_length(group, args.tokens)) * row_bytes(outbox);
    lt_add_norm_args received = args;
    received.clears_part = false;
    received.count = group->size;
    received.parts = outbox;
    received.parts.data = (char *)group->buffer + group->buffer_bytes / 2;
    received.part_bytes = (int64_t)bytes;
    if (gathers_parts) {
        lt_all_gather(group, outbox.data, received.parts.data, bytes);
        kernels->add_norm(exec, &received);
        return;
    }
    lt_token_range own = lt_tokens_of_rank(group, args.tokens);
    lt_all_to_all(group, outbox.data, received.parts.data, bytes);
    received.tokens = own.count;
    if (own_tokens) {
        received.residual = lt_rows_at(args.residual, own.first, 0);
        received.normed = args.norm.weight ? lt_rows_at(args.normed, own.first, 0) : args.normed;
        kernels->add_norm(exec, &received);
        return;
    }
    /* The sums go out from the start of the outbox, since NCCL wants one offset in all registered buffers. */
    received = summing_into(received, outbox);
    kernels->add_norm(exec, &received);
    lt_all_gather(group, outbox.data, received.parts.data, bytes);
    args.clears_part = false;
    args.parts = received.parts;
    kernels->add_norm(exec, &args);
}

void lt_add_norm_over_ranks(lt_group *group, const lt_kernels *kernels, lt_exec exec,
                            const lt_add_norm_args *args, bool own_tokens) {
    if (args->tokens && (own_tokens || !add_norm_with_peers(group, args)))
        add_norm_with_library(group, kernels, exec, *args, own_tokens);
}
