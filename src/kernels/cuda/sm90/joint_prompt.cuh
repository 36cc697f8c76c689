/* Joint attention for prompts. Neighbouring queries share most of their window, and in a context of up to a
 * few times the selection most of their selected rows too. So it is quicker to multiply them by all rows, and
 * mask:
 *
 *     joint_staging.cu   dequantises each prompt's rows once, and turns lists into masks
 *     joint_prompt.cu    attends, on warpgroups' tensor cores */
#ifndef LT_KERNELS_CUDA_SM90_JOINT_PROMPT_CUH
#define LT_KERNELS_CUDA_SM90_JOINT_PROMPT_CUH

#include "kernels/cuda/attention/joint_rows.cuh"

/* Staged rows are in two halves of the columns. In each, a *band* of eight rows is four atoms as lt_wgmma
 * takes them, so a tile is contiguous from any band on. Among each 32 columns, 8i + 2c + e holds column 8c +
 * 2i + e: lane c of a quad then has eight neighbouring columns of a query, and of a result. Absent rows are
 * zero. */
enum {
    TILE_KEYS = 64,
    ITEM_ROWS = 64, /* queries' heads that a block takes at a time */
    BAND_BYTES = LT_ATOM_ROWS * WIDTH,
    TILE_BANDS = TILE_KEYS / LT_ATOM_ROWS,
    MOST_PROMPTS = 32,
    MOST_TILES = 512 /* of compressed rows */
};

struct staged_prompt {
    int sequence, first_token, tokens, first_item;
    int window_band;     /* which begins with the first row in the first query's window */
    int compressed_band; /* which begins with row 0 */
    int tiles;           /* of compressed rows: at least one */
    int first_mask;      /* of [tokens][tiles] */
};

struct staged_prompts {
    int count, items, bands;
    char *halves[2];
    uint64_t *masks;       /* with lists: a bit for each row that is selected */
    int32_t *page_numbers; /* with lists: for each page of compressed rows, its place in the table */
    staged_prompt prompts[MOST_PROMPTS];

    /* The last prompt whose `member` is at most `value`. */
    __device__ const staged_prompt &find(int staged_prompt::*member, int value) const {
        int index = count - 1;
        while (prompts[index].*member > value)
            index--;
        return prompts[index];
    }
};

void lt_stage_prompts(lt_device *device, const lt_attend_joint_args &args, const staged_prompts &staged);

#endif
