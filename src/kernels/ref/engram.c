#include "kernels/engram.h"
#include "kernels/ref/ref.h"

void lt_ref_engram_token_rows(const void *shared, int t) {
    const lt_engram_rows_args *args = shared;
    const lt_engram *engram = &args->engram;
    int s = lt_sequence_of_token(args->batch.query_starts, args->sequences, t);
    lt_save_engram_state(args, s, t);
    for (int table = 0; table < engram->tables; table++) {
        int64_t start = lt_engram_row_start(args, s, t, table);
        for (int64_t i = 0; i < engram->width; i++)
            lt_ref_set(args->output, t, (int64_t)table * engram->width + i,
                       lt_from_e4m3(engram->codes[start + i]) *
                           lt_from_e8m0(engram->scales[(start + i) / LT_ENGRAM_GROUP]));
    }
}

void lt_ref_engram_rows(lt_exec exec, const lt_engram_rows_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        lt_ref_engram_token_rows(args, t);
}

void lt_ref_engram_gate_token(const void *shared, int t) {
    const lt_engram_gate_args *args = shared;
    int64_t width = args->width;
    const float *keys = lt_row(args->projected, t), *value = keys + args->count * width;
    for (int64_t first = 0; first < args->count * width; first += width) {
        double dot = 0, stream_squares = 0, key_squares = 0;
        for (int64_t i = first; i < first + width; i++) {
            double stream = lt_ref_get(args->streams, t, i);
            dot += stream * args->query_gains[i] * args->key_gains[i] * keys[i];
            stream_squares += stream * stream;
            key_squares += (double)keys[i] * keys[i];
        }
        float share = lt_engram_share(args, (float)dot, (float)stream_squares, (float)key_squares);
        for (int64_t i = 0; i < width; i++)
            lt_ref_set(args->streams, t, first + i,
                       lt_ref_get(args->streams, t, first + i) + share * value[i]);
    }
}

void lt_ref_engram_gate(lt_exec exec, const lt_engram_gate_args *args) {
    (void)exec;
    for (int t = 0; t < args->tokens; t++)
        lt_ref_engram_gate_token(args, t);
}
