/* What the cases of the attention back ends share: shapes, and caches in every row format. */
#ifndef LT_TESTS_KERNELS_CACHES_H
#define LT_TESTS_KERNELS_CACHES_H

#include "rig.h"

static inline lt_attention_shape mla(int heads, int latent, int rope) {
    return (lt_attention_shape){heads, 1, latent + rope, latent, 0};
}

static inline lt_attention_shape gqa(int heads, int kv_heads, int dim) {
    return (lt_attention_shape){heads, kv_heads, dim, dim, kv_heads * dim};
}

const char *format_name(lt_row_format format);

/* A cache without pages yet. `plain` is the type that plain rows should have. */
lt_paged_rows describe_cache(const rig *r, lt_attention_shape shape, lt_row_format format, lt_dtype plain,
                             int page_size);
lt_attention_needs needs_of(const rig *r, lt_attention_shape shape, const lt_paged_rows *cache);

/* Pages full of NaN. Far pages spread over more than 4 GiB. */
void make_pages(rig *r, lt_paged_rows *cache, int count, bool far_pages);
void store_row(rig *r, const lt_paged_rows *cache, int page, int row, const float *values);
/* Fills a page's first rows with elements of a deviation near 1. */
void fill_rows(rig *r, const lt_paged_rows *cache, int page, int rows);
/* As fill_rows, for one row on the host. A row's tiles differ in size, and so in their scales. */
void random_row(rig *r, const lt_paged_rows *cache, float *values);

enum { MAX_ROW_WIDTH = 2048 };

/* The LSE comes from fp32 sums of exact products, so bf16 leaves it nearly as it is. */
/* Widens the tolerances of attention that is told `may_round`. `lse` may be NULL. */
static inline void allow_bf16(rig *r, lt_rows output, const float *lse) {
    rig_allow(r, output.data, LT_F32, RIG_BF16_ATTENTION);
    if (lse)
        rig_allow(r, lse, LT_F32, RIG_BF16_ATTENTION);
}

static inline float *make_lse(rig *r, int tokens, int heads) {
    return rig_table(r, tokens, heads, LT_F32, r->dtype == LT_F32 ? 2e-5f : 1e-3f);
}

#endif
