/* Cutting a batch's contexts into splits. */
#include "kernels/key_splits.h"
#include "batches.h"

typedef struct split_shape {
    int first_token, tokens, splits, page_size;
} split_shape;

static void split_case(rig *r, const void *parameters) {
    const split_shape *p = parameters;
    static const sequence sequences[] = {{1, 1},      {1, 1024}, {3, 1026}, {0, 5000},
                                         {70, 70000}, {1, 3000}, {2, 2100}};
    lt_split_keys_args args = {.first_token = p->first_token, .tokens = p->tokens, .splits = p->splits};
    make_batch(r, sequences, LT_COUNT(sequences), 0, &args.batch);
    /* The sequences have the same pages, but for one in each of the first two tables. */
    enum { STRIDE = 300 };
    int32_t tables[LT_COUNT(sequences) * STRIDE];
    for (int i = 0; i < (int)LT_COUNT(tables); i++)
        tables[i] = i == 5 || i == STRIDE + 10 ? STRIDE : i % STRIDE;
    args.batch.page_tables = rig_copy(r, tables, sizeof tables);
    args.batch.table_stride = STRIDE;
    args.page_size = p->page_size;
    size_t count = (size_t)p->splits * LT_COUNT(sequences), rows = (size_t)p->splits * (size_t)p->tokens;
    args.query_starts = rig_memory(r, (count + 1) * sizeof(int32_t));
    args.lengths = rig_memory(r, count * sizeof(int32_t));
    args.batch_slots = rig_memory(r, count * sizeof(int32_t));
    args.first_rows = rig_memory(r, rows * sizeof(int32_t));
    args.visible = rig_memory(r, rows * sizeof(lt_visible));
    while (rig_repeat(r))
        r->kernels->split_keys(r->exec, &args);
}

void check_key_splits(void) {
    static const split_shape shapes[] = {{0, 78, 68, 256}, {3, 40, 2, 256}, {0, 78, 4, 0}};
    for (const split_shape *p = shapes; p < shapes + LT_COUNT(shapes); p++)
        rig_check(split_case, p, RIG_SMALL, "split_keys into %d", p->splits);
}
