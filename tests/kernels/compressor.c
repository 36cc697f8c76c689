/* The compressor, the rounding of indexer queries, pooled keys, candidates and Engram. */
#include "kernels/compressor.h"
#include "caches.h"
#include "kernels/candidates.h"
#include "kernels/engram.h"

#include <stdlib.h>

enum { SEQUENCES = 4, STEP_TOKENS = 150, PAGE_ROWS = 4, RESUMED = 2 };

/* Sequences begin at the start, in the middle of a row and at its last token. Every third token is saved, and
 * the last two lie past their pages. Returns the number of state slots. */
static int make_step(rig *r, lt_batch_arrays *batch) {
    static const int32_t starts[] = {0, 1, 2, 8, STEP_TOKENS}, first_positions[] = {0, 127, 1021, 0},
                         resumes[] = {-1, 0, 1, -1}, batch_slots[] = {2, 0, 3, 1};
    int32_t positions[STEP_TOKENS], saves[STEP_TOKENS], slots = RESUMED;
    lt_visible visible[STEP_TOKENS];
    for (int s = 0; s < SEQUENCES; s++)
        for (int t = starts[s]; t < starts[s + 1]; t++) {
            positions[t] = first_positions[s] + t - starts[s];
            visible[t] = (lt_visible){0, LT_MIN(positions[t] + 1, s == 3 ? 140 : INT32_MAX)};
            saves[t] = t % 3 == 0 || t + 1 == starts[s + 1] ? slots++ : -1;
        }
    batch->batch_slots = rig_copy(r, batch_slots, sizeof batch_slots);
    batch->positions = rig_copy(r, positions, sizeof positions);
    batch->query_starts = rig_copy(r, starts, sizeof starts);
    batch->resume_slots = rig_copy(r, resumes, sizeof resumes);
    batch->save_slots = rig_copy(r, saves, sizeof saves);
    batch->visible = rig_copy(r, visible, sizeof visible);
    return slots;
}

/* The states that sequences resume from hold whole numbers from 1 to 3. */
static lt_paged_states make_states(rig *r, size_t bytes, int slots) {
    lt_paged_states states = rig_states(r, bytes, 2, slots), host = states;
    host.data = rig_host(r, host.data);
    host.slot_pages = rig_host(r, host.slot_pages);
    for (int slot = 0; slot < RESUMED; slot++)
        for (uint32_t byte = 0; byte < bytes; byte += 4)
            *lt_state_at(&host, slot, byte) = (float)(1 + rig_random(r, 3));
    return states;
}

typedef struct pool_shape {
    lt_pool_layout pools;
    int width;
    lt_shard shard;
    bool overlap, hadamard;
    lt_row_format format; /* Unless it is plain, rows are only stored, and must come out bit for bit. */
    bool beside_linear;
} pool_shape;

static void add_arithmetic(rig *r, const pool_shape *p, int slots, lt_compress_part *part) {
    lt_compressor *compressor = &part->compressor;
    size_t columns = (size_t)(1 + p->overlap) * (size_t)p->width;
    part->gates = rig_input(r, STEP_TOKENS, (int)columns, part->values.dtype, 3);
    part->states =
        make_states(r, sizeof(float) * (size_t)(lt_compressor_state_arrays(compressor) * p->width), slots);
    rig_allow(r, part->states.data, LT_F32, 2e-5f);
    rig_allow(r, part->cache.data, part->cache.dtype, 2e-5f);
    compressor->bias = rig_vector(r, (size_t)p->pools.size * columns, 0, 1);
    if (p->width < LT_DS_ROPE)
        return;
    compressor->norm = rig_norm(r, p->width);
    compressor->rope_dim = LT_DS_ROPE;
    compressor->frequencies = rig_vector(r, LT_DS_ROPE / 2, 0, 1);
    if (p->pools.size == 2) {
        part->normalized = rig_output(r, STEP_TOKENS, p->width, r->dtype, 2e-5f);
        rig_allow(r, part->cache.data, part->cache.dtype, rig_tolerance(r));
    }
}

/* Only the second sequence, whose one token completes a row. Hopper must take both in one call. */
static void compress_beside_linear(rig *r, lt_compress_args *args) {
    args->tokens = args->sequences = 1;
    args->batch.positions++, args->batch.resume_slots++, args->batch.save_slots++, args->parts[0].slots++;
    lt_linear_args linear = {1, r->dtype, rig_input(r, 1, 1024, r->dtype, 1), rig_norm(r, 1024), 1};
    linear.projections[0].weight = rig_weights(r, 1, 300, 1024, LT_E4M3);
    linear.projections[0].output = rig_output(r, 1, 300, r->dtype, rig_tolerance(r));
    rig_scratch(r, lt_linear_scratch(r->target, 1, 1024));
    if (r->exec.device->compute_capability == 90 && r->dtype == LT_BF16)
        linear.compress = args;
    while (rig_repeat(r)) {
        if (linear.compress) {
            r->kernels->fused_linear(r->exec, &linear, NULL, 0);
            continue;
        }
        r->kernels->linear(r->exec, &linear);
        r->kernels->compress(r->exec, args);
    }
}

static void compress_case(rig *r, const void *parameters) {
    const pool_shape *p = parameters;
    lt_compress_args args = {.tokens = STEP_TOKENS, .sequences = SEQUENCES, .count = 1};
    int state_slots = make_step(r, &args.batch), rows = 1027 / p->pools.size / PAGE_ROWS + 1;
    lt_row_group group = {.page_size = PAGE_ROWS, .row_shift = __builtin_ctz((unsigned)p->pools.size)};
    lt_compress_part *part = args.parts;
    part->compressor = (lt_compressor){.pools = p->pools, .overlap = p->overlap, .hadamard = p->hadamard};
    part->cache = describe_cache(r, mla(1, p->width, 0), p->format, r->dtype, PAGE_ROWS);
    make_pages(r, &part->cache, SEQUENCES * rows, false);
    int32_t *pages = rig_permutation(r, SEQUENCES * rows), slots[STEP_TOKENS];
    lt_page_tables host = {
        .pages = pages, .stride = rows, .group_count = 1, .groups = &group, .shard = p->shard};
    const int32_t *starts = rig_host(r, args.batch.query_starts),
                  *positions = rig_host(r, args.batch.positions);
    for (int t = 0; t < STEP_TOKENS; t++)
        slots[t] = lt_token_slot(&host, 0, lt_sequence_of_token(starts, SEQUENCES, t), positions[t]);
    part->slots = rig_copy(r, slots, sizeof slots);
    args.tables = host;
    args.tables.pages = rig_copy(r, pages, sizeof *pages * SEQUENCES * (size_t)rows);
    args.tables.groups = rig_copy(r, &group, sizeof group);
    free(pages);
    part->values = rig_input(r, STEP_TOKENS, (1 + p->overlap) * p->width, p->overlap ? LT_F32 : r->dtype, 1);
    for (int i = 0; i < p->width && p->format != LT_ROWS_PLAIN; i++) /* groups of every size, and ties */
        rig_set(r, part->values, 9 + i / 64, i, i % 128 < 64 ? (float)(i % 25) / 4 : 3000);
    if (p->format == LT_ROWS_PLAIN)
        add_arithmetic(r, p, state_slots, part);
    if (p->beside_linear) {
        compress_beside_linear(r, &args);
        return;
    }
    while (rig_repeat(r))
        r->kernels->compress(r->exec, &args);
}

/* Inputs have few bits, so that no rounding but the last can differ. */
static void round_queries_case(rig *r, const void *parameters) {
    enum { TOKENS = 5, HEADS = 3 };
    const pool_shape *p = parameters;
    lt_round_queries_args args = {
        .tokens = TOKENS, .heads = HEADS, .dim = p->width, .rope_dim = 16, .hadamard = p->hadamard};
    args.rows = rig_input(r, TOKENS, HEADS * p->width, r->dtype, 1);
    float rotations[TOKENS * 16];
    for (int i = 0; i < TOKENS * HEADS * p->width; i++)
        rig_set(r, args.rows, i % TOKENS, i / TOKENS, ((float)rig_random(r, 201) - 100) / 16);
    for (size_t i = 0; i < LT_COUNT(rotations); i++)
        rotations[i] = ((float)rig_random(r, 17) - 8) / 8;
    args.rotations = rig_copy(r, rotations, sizeof rotations);
    while (rig_repeat(r))
        r->kernels->round_queries(r->exec, &args);
}

static void expand_case(rig *r, const void *parameters) {
    enum { TOKENS = 20, K = 70 };
    const pool_shape *p = parameters;
    int32_t pools[TOKENS][K];
    lt_visible visible[TOKENS];
    for (int t = 0; t < TOKENS; t++) {
        visible[t] = (lt_visible){0, 1 + t * t * t};
        for (int i = 0, count = lt_whole_pools(p->pools, visible[t].end); i < K; i++)
            pools[t][i] = i < count ? lt_first_pool_row(p->pools) + i * LT_MAX(count / K, 1) : -1;
    }
    lt_expand_pools_args args = {.tokens = TOKENS, .k = K, .pools = p->pools};
    args.rows = rig_copy(r, pools, sizeof pools);
    args.visible = rig_copy(r, visible, sizeof visible);
    args.positions = rig_memory(r, TOKENS * (size_t)lt_expanded_length(&args) * sizeof *args.positions);
    while (rig_repeat(r))
        r->kernels->expand_pools(r->exec, &args);
}

static void candidates_case(rig *r, const void *parameters) {
    enum { TOKENS = 9, K = 5, STRIDE = 768, BLOCK_ROWS = 8 };
    const pool_shape *p = parameters;
    lt_visible visible[TOKENS], own[TOKENS];
    int32_t candidates[TOKENS][K];
    for (int t = 0; t < TOKENS; t++) {
        visible[t] = (lt_visible){0, 1 + t * t * t};
        own[t] = lt_visible_rows(p->shard, (lt_pool_layout){.size = p->pools.size}, visible[t].end);
        for (int i = 0; i < K; i++)
            candidates[t][i] = i < t ? i * t / 2 : -1;
    }
    lt_block_scores_args blocks = {
        .tokens = TOKENS, .block_rows = BLOCK_ROWS, .tokens_per_row = p->pools.size, .shard = p->shard};
    blocks.visible = rig_copy(r, visible, sizeof visible);
    blocks.scores = rig_input(r, p->shard.ranks * TOKENS, STRIDE, LT_F32, 1);
    blocks.block_scores = rig_output(r, TOKENS, STRIDE, LT_F32, 0);
    blocks.visible_blocks = rig_memory(r, sizeof visible);
    lt_keep_candidates_args keep = {
        .tokens = TOKENS, .block_rows = BLOCK_ROWS, .k = K, .shard = p->shard, .scores = blocks.scores};
    keep.visible = rig_copy(r, own, sizeof own);
    keep.candidates = rig_copy(r, candidates, sizeof candidates);
    while (rig_repeat(r)) {
        r->kernels->block_scores(r->exec, &blocks);
        r->kernels->keep_candidates(r->exec, &keep);
    }
}

static void engram_case(rig *r, const void *parameters) {
    enum { VOCAB = 50, TABLES = 3, ROWS = 31, COUNT = 3 };
    int width = *(const int *)parameters;
    lt_engram_rows_args rows = {.tokens = STEP_TOKENS, .sequences = SEQUENCES};
    lt_engram *engram = &rows.engram;
    *engram = (lt_engram){.first_class = 7, .longest = 1 + TABLES, .tables = TABLES, .width = width};
    rows.states = make_states(r, TABLES * sizeof(float), make_step(r, &rows.batch));
    int32_t *classes = rig_permutation(r, VOCAB), ids[STEP_TOKENS];
    engram->classes = rig_copy(r, classes, VOCAB * sizeof *classes);
    free(classes);
    for (int t = 0; t < STEP_TOKENS; t++)
        ids[t] = (int32_t)rig_random(r, VOCAB);
    rows.batch.ids = rig_copy(r, ids, sizeof ids);
    for (int i = 0; i <= TABLES; i++) {
        engram->multipliers[i] = (int64_t)(lt_mix64((uint64_t)i + 1) >> 8);
        engram->table[i].ngram = 2 + i;
        engram->table[i].rows = ROWS - 2 * i;
        engram->table[i].first_row = (int64_t)ROWS * i;
    }
    size_t count = (size_t)TABLES * ROWS * (size_t)width;
    engram->codes = rig_memory(r, count + count / LT_ENGRAM_GROUP);
    engram->scales = engram->codes + count;
    uint8_t *bytes = rig_host(r, engram->codes);
    for (size_t i = 0; i < count + count / LT_ENGRAM_GROUP; i++)
        bytes[i] = (uint8_t)(i < count ? rig_random(r, 256) & 0xfe : 115 + rig_random(r, 16));
    rows.output = rig_output(r, STEP_TOKENS, TABLES * width, r->dtype, 0);

    lt_engram_gate_args gate = {.tokens = 5, .count = COUNT, .width = 3 * width + 1, .epsilon = 0.1f};
    gate.streams = rig_input(r, gate.tokens, COUNT * gate.width, r->dtype, 2);
    rig_allow(r, gate.streams.data, r->dtype, 2e-5f);
    gate.projected = rig_input(r, gate.tokens, (COUNT + 1) * gate.width, LT_F32, 1);
    gate.query_gains = rig_vector(r, (size_t)COUNT * (size_t)gate.width, 1, 0.3f);
    gate.key_gains = rig_vector(r, (size_t)COUNT * (size_t)gate.width, 1, 0.3f);
    while (rig_repeat(r)) {
        r->kernels->engram_rows(r->exec, &rows);
        r->kernels->engram_gate(r->exec, &gate);
    }
}

void check_compressors(void) {
    const lt_shard whole = {.ranks = 1, .interleave = 1};
    const pool_shape pools[] = {{{4, 0}, 128, whole},
                                {{4, 1}, 128, whole},
                                {{16, 0}, 200, {1, 2, 4}},
                                {{2, 3}, 4, {2, 3, 1}},
                                {{2, 0}, 512, whole},
                                {{128, 0}, 512, whole},
                                {{4, 0}, 512, {1, 2, 1}, .overlap = true},
                                {{4, 0}, 128, whole, .overlap = true, .hadamard = true}};
    for (const pool_shape *p = pools; p < pools + LT_COUNT(pools); p++) {
        rig_check(compress_case, p, RIG_SMALL, "compress %d x %d", p->pools.size, p->width);
        rig_check(expand_case, p, RIG_SMALL, "expand_pools %d", p->pools.size);
        rig_check(candidates_case, p, RIG_SMALL, "candidates %d", p->pools.size);
    }
    rig_check(compress_case, &(pool_shape){{4, 0}, 512, whole, .overlap = true, .beside_linear = true},
              RIG_SMALL, "compress beside linear");
    for (lt_row_format format = LT_ROWS_FP8_SCALED; format <= LT_ROWS_MXFP4; format++)
        for (int width = 128; width <= 512; width *= 4)
            rig_check(
                compress_case,
                &(pool_shape){{1, 0}, width, whole, .hadamard = format == LT_ROWS_MXFP4, .format = format},
                RIG_SMALL, "compress to %s x %d", format_name(format), width);
    for (int width = 32; width <= 512; width *= 2) {
        rig_check(round_queries_case, &(pool_shape){.width = width, .hadamard = width != 64}, RIG_SMALL,
                  "round_queries %d", width);
        rig_check(engram_case, &width, RIG_SMALL, "engram %d", width);
    }
}
