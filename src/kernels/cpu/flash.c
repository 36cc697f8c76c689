#include "kernels/cpu/flash.h"

#include "kernels/cpu/arrays.h"
#include "kernels/cpu/slots.h"
#include "kernels/cpu/tile.h"

#include <float.h>

enum {
    /* Together these stay within a second-level cache of 512 KiB. */
    LANE_BYTES = 256 << 10, /* for a block's queries and outputs */
    ROW_BYTES = 128 << 10,  /* for the rows that are widened at a time */
    MAX_ROWS = 96,          /* whole tiles */
};

/* The keys that are taken at one time. */
typedef struct key_batch {
    int position, count; /* in a list, `position` is where the search for them began */
    int next_position;
    int32_t slots[MAX_ROWS];
} key_batch;

/* A block in progress. */
typedef struct running {
    const lt_flash *flash;
    const lt_flash_block *block;
    lt_panels queries, outputs; /* [lanes][key_dim] and [lanes][value_dim], not yet divided by the sum */
    lt_panels rows;             /* narrow: the keys and values in hand */
    lt_panels scores;           /* of one panel: [PANEL_LANES][rows], which become the weights */
    /* Each lane's largest score, its sum of exp(score - top), and the positions that it sees. */
    float tops[FLASH_MAX_LANES], sums[FLASH_MAX_LANES];
    int32_t firsts[FLASH_MAX_LANES], ends[FLASH_MAX_LANES];
    float slopes[FLASH_MAX_LANES]; /* ALiBi's, and the positions that it measures from */
    int32_t positions[FLASH_MAX_LANES];
    lt_visible seen[FLASH_MAX_LANES / PANEL_LANES]; /* by any lane of a panel */
    lt_prefetch_queue queue;
} running;

int lt_flash_lanes(const lt_flash *flash) {
    int panels = LANE_BYTES / (int)sizeof(float) / (flash->key_dim + flash->value_dim) / PANEL_LANES;
    return LT_MIN(LT_MAX(panels, 1) * PANEL_LANES, FLASH_MAX_LANES);
}

lt_visible lt_flash_seen(const lt_flash *flash, const lt_flash_block *block, int first, int count) {
    lt_visible seen = {INT32_MAX, 0};
    for (int t = lt_lane_token(flash, block, first); t <= lt_lane_token(flash, block, first + count - 1);
         t++) {
        lt_visible own = lt_flash_keys_of_token(flash, block->keys, t);
        if (own.first < own.end)
            seen = (lt_visible){LT_MIN(seen.first, own.first), LT_MAX(seen.end, own.end)};
    }
    return seen.end ? seen : (lt_visible){0, 0};
}

static void take_buffers(running *r, lt_exec *workspace) {
    const lt_flash *flash = r->flash;
    int lanes = r->block->lanes, width = 0;
    for (int i = 0; i < flash->run_count; i++)
        width += flash->runs[i].count;
    int rows = (int)(ROW_BYTES / sizeof(float) / lt_padded_columns(width)) / TILE_ROWS * TILE_ROWS;
    r->rows = lt_take_panels(workspace, LT_MAX(TILE_ROWS, LT_MIN(rows, MAX_ROWS)), 1, width);
    r->scores = lt_take_panels(workspace, PANEL_LANES, PANEL_LANES, r->rows.tokens);
    r->queries = lt_take_panels(workspace, lanes, PANEL_LANES, flash->key_dim);
    r->outputs = lt_take_panels(workspace, lanes, PANEL_LANES, flash->value_dim);
    memset(r->outputs.data, 0, lt_panels_bytes(lanes, PANEL_LANES, flash->value_dim));
}

static void begin_lanes(running *r) {
    const lt_flash *flash = r->flash;
    const lt_flash_block *block = r->block;
    lt_scaled_row queries[FLASH_MAX_LANES];
    for (int lane = 0; lane < lt_round_up(block->lanes, LANES); lane++) {
        int like = LT_MIN(lane, block->lanes - 1), t = lt_lane_token(flash, block, like);
        lt_rows query = lt_rows_at(flash->queries, t, lt_lane_head(flash, block, like) * flash->key_dim);
        queries[lane] = (lt_scaled_row){query.data, flash->scale};
        lt_visible own = lt_flash_keys_of_token(flash, block->keys, t);
        r->firsts[lane] = own.first;
        r->ends[lane] = own.end;
        r->tops[lane] = -FLT_MAX; /* finite, so that -infinity less it is not NaN */
        r->sums[lane] = 0;
        if (flash->options.slopes) {
            r->slopes[lane] = flash->options.slopes[lt_lane_head(flash, block, like)];
            r->positions[lane] = flash->options.positions[t];
        }
    }
    lt_pack(&r->queries, flash->key_dim, queries, NULL);
    for (int lane = 0; lane < block->lanes; lane += PANEL_LANES)
        r->seen[lane / PANEL_LANES] =
            lt_flash_seen(flash, block, lane, LT_MIN(PANEL_LANES, block->lanes - lane));
}

static int32_t slot_of(const running *r, int position) {
    const lt_flash_block *block = r->block;
    if (block->page_table)
        return lt_slot_at(&r->flash->runs[0].rows, block->page_table, position);
    return block->list ? block->list[position] : position + block->slot_offset;
}

static int first_element(const running *r, const lt_run *run) {
    return run->first + r->block->kv_head * run->head_stride;
}

/* Finds the keys from `position` on, and queues their rows for prefetching. */
static void find_keys(running *r, int position, key_batch *batch) {
    const lt_flash *flash = r->flash;
    batch->position = position;
    batch->count = 0;
    lt_prefetch_clear(&r->queue);
    while (position < r->block->keys.end && batch->count < r->rows.tokens) {
        int32_t slot = slot_of(r, position++);
        if (slot < 0)
            continue;
        batch->slots[batch->count++] = slot;
        for (const lt_run *run = flash->runs; run < flash->runs + flash->run_count; run++)
            lt_prefetch_slot(&r->queue, &run->rows, slot, first_element(r, run), run->count);
    }
    batch->next_position = position;
}

static void load_rows(running *r, const key_batch *batch) {
    const lt_flash *flash = r->flash;
    for (int row = 0; row < batch->count; row++) {
        float *to = lt_panel_element(&r->rows, row, 0);
        for (const lt_run *run = flash->runs; run < flash->runs + flash->run_count; to += run++->count)
            lt_read_slot(to, &run->rows, batch->slots[row], first_element(r, run), run->count);
    }
}

/* How many of the `count` rows from `position` the panel of `lane` needs. */
static int rows_needed(const running *r, int lane, int position, int count) {
    lt_visible seen = r->seen[lane / PANEL_LANES];
    return position + count <= seen.first ? 0 : LT_MIN(count, seen.end - position);
}

static float *scores_of(const running *r, int lane) {
    return r->scores.data + lane % PANEL_LANES;
}

/* The next five work on one vector of lanes, from `lane`. */
static void cap_scores(running *r, int lane, int count) {
    float cap = r->flash->options.soft_cap, *score = scores_of(r, lane);
    for (int row = 0; row < count; row++, score += PANEL_LANES)
        vec_store(score, cap * vec_tanh(vec_load(score) / cap));
}

static void subtract_distances(running *r, int lane, int position, int count) {
    vec slopes = vec_load(r->slopes + lane);
    ivec positions = (ivec)vec_load(r->positions + lane);
    float *score = scores_of(r, lane);
    for (int at = position; at < position + count; at++, score += PANEL_LANES) {
        ivec distances = positions - lt_shard_position(r->flash->options.shard, at);
        vec_store(score, vec_load(score) - slopes * vec_abs(__builtin_convertvector(distances, vec)));
    }
}

static void hide_unseen(running *r, int lane, int position, int count) {
    ivec firsts = (ivec)vec_load(r->firsts + lane), ends = (ivec)vec_load(r->ends + lane);
    if (!vec_any((firsts > position) | (ends < position + count)))
        return;
    float *score = scores_of(r, lane);
    for (int at = position; at < position + count; at++, score += PANEL_LANES)
        vec_store(score, vec_select((firsts <= at) & (ends > at), vec_load(score), vec_splat(-INFINITY)));
}

/* Restates what has been summed for new tops. After the first rows this is rarely needed. */
static void raise_tops(running *r, int lane, vec tops) {
    vec previous = vec_load(r->tops + lane);
    if (!vec_any(tops != previous))
        return;
    vec fade = vec_exp(previous - tops);
    vec_store(r->tops + lane, tops);
    vec_store(r->sums + lane, vec_load(r->sums + lane) * fade);
    float *output = lt_panel_element(&r->outputs, lane, 0);
    for (int i = r->flash->value_dim; i > 0; i--, output += PANEL_LANES)
        vec_store(output, vec_load(output) * fade);
}

static void weigh_scores(running *r, int lane, int count) {
    float *scores = scores_of(r, lane);
    vec tops = vec_load(r->tops + lane), sum = {0};
    for (int64_t row = 0; row < count; row++)
        tops = vec_max(tops, vec_load(scores + row * PANEL_LANES));
    raise_tops(r, lane, tops);
    for (int64_t row = 0; row < count; row++) {
        vec weight = vec_exp(vec_load(scores + row * PANEL_LANES) - tops);
        vec_store(scores + row * PANEL_LANES, weight);
        sum += weight;
    }
    vec_store(r->sums + lane, vec_load(r->sums + lane) + sum);
}

/* The panel from `lane` meets the first `count` rows in hand. */
static void attend_panel(running *r, int lane, int position, int count) {
    const lt_flash *flash = r->flash;
    int lanes = LT_MIN(PANEL_LANES, r->block->lanes - lane);
    lt_operand keys = {r->rows.data, r->rows.pitch, false, count, flash->key_dim};
    lt_multiply_panel(&keys, lt_panel_element(&r->queries, lane, 0), lanes, r->scores.data, false, &r->queue);
    for (int part = lane; part < lane + lanes; part += LANES) {
        if (flash->options.soft_cap != 0)
            cap_scores(r, part, count);
        if (flash->options.slopes)
            subtract_distances(r, part, position, count);
        hide_unseen(r, part, position, count);
        weigh_scores(r, part, count);
    }
    lt_operand values = {r->rows.data + flash->value_column, r->rows.pitch, true, flash->value_dim, count};
    lt_multiply_panel(&values, r->scores.data, lanes, lt_panel_element(&r->outputs, lane, 0), true,
                      &r->queue);
}

static void finish_lanes(const running *r, const lt_flash_result *results) {
    lt_scaled_row outputs[FLASH_MAX_LANES];
    for (int lane = 0; lane < r->block->lanes; lane++)
        outputs[lane] = (lt_scaled_row){results[lane].output, 1 / r->sums[lane]};
    lt_unpack(&r->outputs, r->flash->value_dim, outputs, 0, false);
    for (int lane = 0; lane < r->block->lanes; lane++) {
        if (r->sums[lane] == 0)
            memset(results[lane].output, 0, (size_t)r->flash->value_dim * sizeof(float));
        if (results[lane].lse)
            *results[lane].lse = r->tops[lane] + logf(r->sums[lane]);
    }
}

void lt_flash_attend(const lt_flash *flash, const lt_flash_block *block, const lt_flash_result *results,
                     lt_exec workspace) {
    running *r = lt_scratch_take(&workspace, sizeof *r);
    r->flash = flash;
    r->block = block;
    take_buffers(r, &workspace);
    begin_lanes(r);
    key_batch batch, next;
    for (find_keys(r, block->keys.first, &batch); batch.count; batch = next) {
        find_keys(r, batch.next_position, &next);
        load_rows(r, &batch);
        for (int lane = 0; lane < block->lanes; lane += PANEL_LANES) {
            int needed = rows_needed(r, lane, batch.position, batch.count);
            if (needed > 0)
                attend_panel(r, lane, batch.position, needed);
        }
    }
    finish_lanes(r, results);
}
