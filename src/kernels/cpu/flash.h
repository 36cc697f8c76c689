/* Attention with a running softmax, for paged, listed and expanded keys alike.
 *
 * Every (query, head) that shares a KV head is a *lane* of a wide panel, so a cached row is read and
 * dequantised once for all of them. Both products are then the register tile of tile.h, with keys and values
 * broadcast, and the softmax runs down the lanes with no sum across a vector. */
#ifndef LT_KERNELS_CPU_FLASH_H
#define LT_KERNELS_CPU_FLASH_H

#include "kernels/cpu/panels.h"

/* The most that key_dim + value_dim may be, and the most lanes in a block. */
enum { FLASH_MAX_DIMS = 5120, FLASH_MAX_LANES = 320 };

/* Elements of each stored row: `count` of them from first + head_stride * the KV head. */
typedef struct lt_key_run {
    lt_paged_rows rows;
    int first, head_stride, count;
} lt_key_run;

typedef struct lt_flash {
    int heads, group; /* `group` consecutive heads share a KV head */
    int key_dim, value_dim;
    float scale;
    lt_rounding rounding; /* of both products: LT_AS_FP32, or what lt_flash_rounding gives */
    /* The runs, end to end, start with the key and have the value at `value_column`. */
    lt_key_run runs[3];
    int run_count, value_column;
    const lt_visible *visible; /* NULL when every lane sees all of its block's keys */
    lt_attention_options options;
    lt_rows queries, output;
    float *lse; /* or NULL */
} lt_flash;

/* Lanes of one sequence and KV head, with the keys that they are to meet. Lane l is token l / group. */
typedef struct lt_flash_block {
    int kv_head, first_lane, lanes;
    lt_visible keys;
    /* Key p's slot comes from the list, where -1 is skipped, or the page table, or is p + slot_offset. */
    const int32_t *list, *page_table;
    int slot_offset;
} lt_flash_block;

/* Where a lane's result goes. `lse` may be NULL. */
typedef struct lt_flash_result {
    float *output, *lse;
} lt_flash_result;

static inline int lt_lane_token(const lt_flash *flash, const lt_flash_block *block, int lane) {
    return (block->first_lane + lane) / flash->group;
}

static inline int64_t lt_lane_head(const lt_flash *flash, const lt_flash_block *block, int lane) {
    return (int64_t)block->kv_head * flash->group + (block->first_lane + lane) % flash->group;
}

/* Those of `keys` that token t sees. If there are none, `first` may pass `end`. */
static inline lt_visible lt_flash_keys_of_token(const lt_flash *flash, lt_visible keys, int t) {
    if (!flash->visible)
        return keys;
    lt_visible seen = lt_rows_seen(&flash->options, flash->visible, t);
    return (lt_visible){LT_MAX(seen.first, keys.first), LT_MIN(seen.end, keys.end)};
}

/* The fastest for these dimensions, where queries, keys, values and their weights may become bf16. */
lt_rounding lt_flash_rounding(const lt_flash *flash, const lt_device *device) PER_VARIANT(lt_flash_rounding);

/* The most lanes, in whole panels, whose queries and outputs stay in cache. */
int lt_flash_lanes(const lt_flash *flash) PER_VARIANT(lt_flash_lanes);

/* The least range that holds every key of the block that `count` lanes from `first` see. Empty if none. */
lt_visible lt_flash_seen(const lt_flash *flash, const lt_flash_block *block, int first, int count)
    PER_VARIANT(lt_flash_seen);

/* Runs on the calling thread. `results` is [block->lanes]. */
void lt_flash_attend(const lt_flash *flash, const lt_flash_block *block, const lt_flash_result *results,
                     lt_exec workspace) PER_VARIANT(lt_flash_attend);

#endif
