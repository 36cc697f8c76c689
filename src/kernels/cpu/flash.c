#include "kernels/cpu/flash.h"

#include "kernels/cpu/arrays.h"
#include "kernels/cpu/few_lanes.h"
#include "kernels/cpu/slots.h"

#include <float.h>

enum {
    /* Together these stay within a second-level cache of 512 KiB. */
    LANE_BYTES = 256 << 10, /* for a block's queries and outputs */
    ROW_BYTES = 128 << 10,  /* for the rows that are dequantised at a time */
    MAX_ROWS = 96,          /* whole tiles, and whole PAIR_GRAIN */
    PAIRED_DIMS = 1280,     /* the most that key_dim + value_dim may be in bf16, which takes MAX_ROWS */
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
    bool few;                   /* the products are those of few_lanes.h, and the next two are narrow */
    lt_panels queries, outputs; /* [lanes][key_dim] and [lanes][value_dim], not yet divided by the sum */
    lt_panels rows;             /* narrow: the keys and values in hand, in bf16 with pairs */
    lt_operand values;          /* of the rows in hand */
    const uint16_t *key_rows[MAX_ROWS], *value_rows[MAX_ROWS]; /* the same, for few lanes */
    float *paired_values, *wide_row;                           /* room that only pairs need */
    lt_panels scores; /* of one panel: [PANEL_LANES][rows], which become the weights */
    /* Each lane's largest score, its sum of exp(score - top), and the positions that it sees. */
    float tops[FLASH_MAX_LANES], sums[FLASH_MAX_LANES];
    int32_t firsts[FLASH_MAX_LANES], ends[FLASH_MAX_LANES];
    float slopes[FLASH_MAX_LANES]; /* ALiBi's, and the positions that it measures from */
    int32_t positions[FLASH_MAX_LANES];
    lt_visible seen[FLASH_MAX_LANES / PANEL_LANES]; /* by any lane of a panel */
    lt_prefetch_queue queue;
} running;

static int row_width(const lt_flash *flash) {
    int width = 0;
    for (int i = 0; i < flash->run_count; i++)
        width += flash->runs[i].count;
    return width;
}

/* Processors with bf16 products have twice the cache, and the queries take half the room. So their lanes get
 * all of the workspace that take_buffers leaves. */
static size_t paired_panels(const lt_flash *flash) {
    size_t taken = lt_device_align(sizeof(running)) + lt_panels_bytes(MAX_ROWS, 1, row_width(flash) / 2) +
                   lt_panels_bytes(MAX_ROWS / 2, 1, flash->value_dim) +
                   lt_panels_bytes(1, 1, row_width(flash)) +
                   lt_panels_bytes(PANEL_LANES, PANEL_LANES, MAX_ROWS);
    size_t panel = lt_panels_bytes(PANEL_LANES, PANEL_LANES, flash->key_dim) +
                   lt_panels_bytes(PANEL_LANES, PANEL_LANES, flash->value_dim);
    return (LT_CPU_WORKSPACE_BYTES - taken) / panel;
}

int lt_flash_lanes(const lt_flash *flash) {
    int panels = flash->rounding != LT_AS_FP32
                     ? (int)paired_panels(flash)
                     : LANE_BYTES / (int)sizeof(float) / (flash->key_dim + flash->value_dim) / PANEL_LANES;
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

lt_rounding lt_flash_rounding(const lt_flash *flash, const lt_device *device) {
    int counts = flash->key_dim | flash->value_dim | flash->value_column;
    for (int i = 0; i < flash->run_count; i++)
        counts |= flash->runs[i].count;
    bool suits = counts % PAIR_GRAIN == 0 && flash->key_dim + flash->value_dim <= PAIRED_DIMS;
    return suits ? lt_bf16_rounding(device) : LT_AS_FP32;
}

static void take_buffers(running *r, lt_exec *workspace) {
    const lt_flash *flash = r->flash;
    int lanes = r->block->lanes, width = row_width(flash);
    int rows = (int)(ROW_BYTES / sizeof(float) / lt_padded_columns(width)) / TILE_ROWS * TILE_ROWS;
    if (r->flash->rounding == LT_AS_FP32) {
        r->rows = lt_take_panels(workspace, LT_MAX(TILE_ROWS, LT_MIN(rows, MAX_ROWS)), 1, width);
    } else {
        r->rows = lt_take_panels(workspace, MAX_ROWS, 1, width / 2);
        r->paired_values = lt_take_panels(workspace, MAX_ROWS / 2, 1, flash->value_dim).data;
        r->wide_row = lt_take_panels(workspace, 1, 1, width).data;
    }
    r->scores = lt_take_panels(workspace, PANEL_LANES, PANEL_LANES, r->rows.tokens);
    r->few = NARROW_PRODUCTS && flash->rounding == LT_AS_PAIRS && lanes <= FEW_LANES;
    int layout = r->few ? 1 : PANEL_LANES, room = r->few ? (int)lt_round_up(lanes, FEW_GRAIN) : lanes;
    r->queries = lt_take_panels(workspace, room, layout, flash->key_dim);
    r->outputs = lt_take_panels(workspace, room, layout, flash->value_dim);
    memset(r->outputs.data, 0, lt_panels_bytes(room, layout, flash->value_dim));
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
    if (NARROW_PRODUCTS && r->flash->rounding != LT_AS_FP32)
        lt_pair_panels(&r->queries, flash->key_dim);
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

static int first_element(const running *r, const lt_key_run *run) {
    return run->first + r->block->kv_head * run->head_stride;
}

/* Finds the keys from `position` on, and queues their rows for prefetching. Outside lists a batch ends at a
 * multiple of its size, so a lane's sums do not depend on where another lane's window starts. */
static void find_keys(running *r, int position, key_batch *batch) {
    const lt_flash *flash = r->flash;
    batch->position = position;
    batch->count = 0;
    lt_prefetch_clear(&r->queue);
    int most = r->rows.tokens - (r->block->list ? 0 : position % r->rows.tokens);
    while (position < r->block->keys.end && batch->count < most) {
        int32_t slot = slot_of(r, position++);
        if (slot < 0)
            continue;
        batch->slots[batch->count++] = slot;
        for (const lt_key_run *run = flash->runs; run < flash->runs + flash->run_count; run++)
            lt_prefetch_slot(&r->queue, &run->rows, slot, first_element(r, run), run->count);
    }
    batch->next_position = position;
}

static void load_rows(running *r, const key_batch *batch) {
    const lt_flash *flash = r->flash;
    for (int row = 0; row < batch->count; row++) {
        float *to = lt_panel_element(&r->rows, row, 0);
        for (const lt_key_run *run = flash->runs; run < flash->runs + flash->run_count; to += run++->count)
            lt_read_slot(to, &run->rows, batch->slots[row], first_element(r, run), run->count);
    }
    r->values = (lt_operand){r->rows.data + flash->value_column, r->rows.pitch, true, flash->value_dim};
}

SPECIALIZED void load_run_as_bf16(running *r, float *to, const lt_key_run *run, int slot) {
    const lt_paged_rows *rows = &run->rows;
    if (rows->format == LT_ROWS_PLAIN) {
        lt_weight row = {lt_row_of_slot(rows, slot), rows->dtype};
        lt_weight_as_bf16(to, &row, 0, first_element(r, run), run->count);
    } else {
        lt_read_slot(r->wide_row, rows, slot, first_element(r, run), run->count);
        lt_round_to_bf16(to, r->wide_row, run->count);
    }
}

SPECIALIZED const uint16_t *load_row_as_bf16(running *r, int row, int slot) {
    const lt_flash *flash = r->flash;
    float *first = lt_panel_element(&r->rows, row, 0), *to = first;
    for (const lt_key_run *run = flash->runs; run < flash->runs + flash->run_count; to += run++->count / 2)
        load_run_as_bf16(r, to, run, slot);
    return (const uint16_t *)first;
}

/* A cache of bf16 is read in place. Its key is the first run, and its value is in that or is the second. */
SPECIALIZED void list_rows(running *r, const key_batch *batch) {
    const lt_flash *flash = r->flash;
    const lt_paged_rows *cache = &flash->runs[0].rows;
    bool in_place = cache->format == LT_ROWS_PLAIN && cache->dtype == LT_BF16;
    int key = in_place ? first_element(r, &flash->runs[0]) : 0;
    int value =
        in_place && flash->run_count > 1 ? first_element(r, &flash->runs[1]) : key + flash->value_column;
    for (int row = 0; row < lt_round_up(batch->count, FEW_GRAIN); row++) {
        int slot = batch->slots[LT_MIN(row, batch->count - 1)];
        const uint16_t *elements =
            in_place ? (const void *)lt_row_of_slot(cache, slot) : load_row_as_bf16(r, row, slot);
        r->key_rows[row] = elements + key;
        r->value_rows[row] = elements + value;
    }
}

SPECIALIZED void load_rows_as_bf16(running *r, const key_batch *batch) {
    const lt_flash *flash = r->flash;
    for (int row = 0; row < batch->count; row++)
        load_row_as_bf16(r, row, batch->slots[row]);
    int padded = (int)lt_round_up(batch->count, PAIR_GRAIN);
    memset(lt_panel_element(&r->rows, batch->count, 0), 0,
           (size_t)((padded - batch->count) * r->rows.pitch) * sizeof(float));
    r->values = lt_pair_rows(r->paired_values, r->rows.data + flash->value_column / 2, r->rows.pitch, padded,
                             flash->value_dim, r->flash->rounding);
}

/* How many of the `count` rows from `position` the panel of `lane` needs. */
static int rows_needed(const running *r, int lane, int position, int count) {
    lt_visible seen = r->seen[lane / PANEL_LANES];
    return position + count <= seen.first ? 0 : LT_MIN(count, seen.end - position);
}

static float *scores_of(const running *r, int lane) {
    return r->scores.data + lane % PANEL_LANES;
}

/* The rows that a product in bf16 reads for `count`. */
static int padded_rows(const running *r, int count) {
    return (int)lt_round_up(count, r->flash->rounding == LT_AS_TILES ? PAIR_GRAIN : 2);
}

/* The next six work on one vector of lanes, from `lane`. */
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
    if (r->few) {
        for (int i = 0; i < LT_MIN(LANES, r->block->lanes - lane); i++) {
            float *output = lt_panel_element(&r->outputs, lane + i, 0);
            if (fade[i] != 1)
                lt_scale(output, output, r->flash->value_dim, fade[i], NULL);
        }
        return;
    }
    float *output = lt_panel_element(&r->outputs, lane, 0);
    for (int i = r->flash->value_dim; i > 0; i--, output += PANEL_LANES)
        vec_store(output, vec_load(output) * fade);
}

/* In two chains, which halves the wait for each maximum. */
static vec top_scores(const float *scores, int count, vec tops) {
    vec others = vec_load(scores + (int64_t)(count - 1) * PANEL_LANES);
    for (int64_t row = 0; row + 1 < count; row += 2) {
        tops = vec_max(tops, vec_load(scores + row * PANEL_LANES));
        others = vec_max(others, vec_load(scores + (row + 1) * PANEL_LANES));
    }
    return vec_max(tops, others);
}

/* Scores become weights. In bf16 they become pairs, padded with zeros. */
static void weigh_scores(running *r, int lane, int count) {
    float *scores = scores_of(r, lane);
    vec tops = top_scores(scores, count, vec_load(r->tops + lane)), sum = {0};
    raise_tops(r, lane, tops);
    if (NARROW_PRODUCTS && r->flash->rounding != LT_AS_FP32) {
        for (int64_t row = count; row < padded_rows(r, count); row++)
            vec_store(scores + row * PANEL_LANES, vec_splat(-INFINITY));
        for (int64_t row = 0, end = padded_rows(r, count); row < end; row += 2) {
            vec low = vec_exp_as(vec_load(scores + row * PANEL_LANES) - tops, true);
            vec high = vec_exp_as(vec_load(scores + (row + 1) * PANEL_LANES) - tops, true);
            vec_store(scores + row / 2 * PANEL_LANES, vec_round_pairs(low, high));
            sum += low + high;
        }
    } else {
        for (int64_t row = 0; row < count; row++) {
            vec weight = vec_exp(vec_load(scores + row * PANEL_LANES) - tops);
            vec_store(scores + row * PANEL_LANES, weight);
            sum += weight;
        }
    }
    vec_store(r->sums + lane, vec_load(r->sums + lane) + sum);
}

/* The panel from `lane` meets the first `count` rows in hand. */
static void attend_panel(running *r, int lane, int position, int count) {
    const lt_flash *flash = r->flash;
    int lanes = LT_MIN(PANEL_LANES, r->block->lanes - lane);
    bool pairs = flash->rounding != LT_AS_FP32;
    lt_operand keys = {r->rows.data, r->rows.pitch, false, count, flash->key_dim >> pairs, flash->rounding};
    if (NARROW_PRODUCTS && r->few)
        lt_score_few((lt_listed_rows){r->key_rows, count, flash->key_dim}, &r->queries, r->scores.data,
                     &r->queue);
    else
        lt_multiply_panel(&keys, lt_panel_element(&r->queries, lane, 0), lanes, r->scores.data, false,
                          &r->queue);
    for (int part = lane; part < lane + lanes; part += LANES) {
        if (flash->options.soft_cap != 0)
            cap_scores(r, part, count);
        if (flash->options.slopes)
            subtract_distances(r, part, position, count);
        hide_unseen(r, part, position, count);
        weigh_scores(r, part, count);
    }
    r->values.depth = pairs ? padded_rows(r, count) / 2 : count;
    if (NARROW_PRODUCTS && r->few)
        lt_add_values_few((lt_listed_rows){r->value_rows, count, flash->value_dim}, r->scores.data,
                          &r->outputs, &r->queue);
    else
        lt_multiply_panel(&r->values, r->scores.data, lanes, lt_panel_element(&r->outputs, lane, 0), true,
                          &r->queue);
}

static void finish_lanes(const running *r, const lt_flash_result *results) {
    lt_scaled_row outputs[FLASH_MAX_LANES];
    for (int lane = 0; lane < r->block->lanes; lane++)
        outputs[lane] = (lt_scaled_row){results[lane].output, 1 / r->sums[lane]};
    lt_panels used = lt_panels_part(&r->outputs, 0, r->block->lanes);
    lt_unpack(&used, r->flash->value_dim, outputs, 0, false);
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
    if (r->few) /* the softmax takes whole vectors, and stale subnormal numbers would slow it */
        memset(r->scores.data, 0, lt_panels_bytes(PANEL_LANES, PANEL_LANES, r->rows.tokens));
    begin_lanes(r);
    if (NARROW_PRODUCTS && r->flash->rounding == LT_AS_TILES)
        lt_amx_begin();
    key_batch batch, next;
    for (find_keys(r, block->keys.first, &batch); batch.count; batch = next) {
        find_keys(r, batch.next_position, &next);
        if (NARROW_PRODUCTS && r->few)
            list_rows(r, &batch);
        else if (NARROW_PRODUCTS && r->flash->rounding != LT_AS_FP32)
            load_rows_as_bf16(r, &batch);
        else
            load_rows(r, &batch);
        for (int lane = 0; lane < block->lanes; lane += PANEL_LANES) {
            int needed = rows_needed(r, lane, batch.position, batch.count);
            if (needed > 0)
                attend_panel(r, lane, batch.position, needed);
        }
    }
    if (NARROW_PRODUCTS && r->flash->rounding == LT_AS_TILES)
        lt_amx_end();
    finish_lanes(r, results);
}
