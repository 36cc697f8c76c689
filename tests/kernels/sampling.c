/* Sampling. The sample is a function of the seed, so a kernel must choose the definition's very token. */
#include "rig.h"

#include <stdlib.h>

typedef struct sample_shape {
    int vocab, count;
    rig_size size;
    bool uncut; /* no row has top-k, top-p or min-p */
} sample_shape;

/* Settings for row i. The periods are coprime, so that many mixes occur. */
static lt_sampling settings_for(int i, int vocab) {
    static const float temperatures[] = {0, 1, 0.7f, 1.6f, 1e-4f},
                       top_p[] = {1, 0.9f, 0.3f, 1, 1e-6f, 1, 0.99f};
    static const int32_t top_k[] = {0, 0, 40, 1, 0, 3, 0, 0, 1 << 30, 300, 0};
    lt_sampling settings = {.temperature = temperatures[i % 5],
                            .top_p = top_p[i % 7],
                            .top_k = top_k[i % 11],
                            .min_p = i % 4 == 3 ? 0.05f : 0,
                            .repetition_penalty = i % 3 == 1 ? 1.3f : 1,
                            .frequency_penalty = i % 6 == 2 ? 0.4f : 0,
                            .presence_penalty = i % 6 == 2 ? -0.7f : 0,
                            .seed = lt_mix64((uint64_t)i)};
    if (i % 4 == 1) {
        settings.bias_count = LT_MIN(vocab / 2, 40);
        for (int j = 0; j < settings.bias_count; j++)
            settings.biases[j] = (latens_logit_bias){vocab - 1 - 2 * j, j % 2 ? -100 : 5};
    }
    if (i % 8 < 2) { /* token 1 is made the likeliest */
        settings.barred_count = 2;
        settings.barred[0] = 1;
        settings.barred_until = 100 + i / 8 % 2;
    }
    return settings;
}

static void shape_logits(rig *r, lt_rows logits, int i, int vocab) {
    float *row = rig_host(r, lt_row(logits, i));
    if (i % 8 < 2)
        row[1] = 12;
    for (int j = 0; j < vocab; j++) {
        if (i % 9 == 4) /* many ties */
            row[j] = roundf(row[j]);
        if ((i % 10 == 7 && j % 3) || i == 23)
            row[j] = -INFINITY;
    }
    if (i == 6 || i == 21)
        row[vocab - 1] = i == 6 ? NAN : INFINITY;
}

enum { MASKS = 3 };

/* Half of the tokens, nearly all, and a few with the very last. */
static const uint32_t *make_masks(rig *r, int vocab) {
    size_t words = lt_bit_words(vocab);
    uint32_t *masks = rig_memory(r, MASKS * words * sizeof *masks), *host = rig_host(r, masks);
    for (size_t i = 0; i < words; i++) {
        host[i] = (uint32_t)lt_mix64(i) | 1;
        host[words + i] = i % 5 ? UINT32_MAX : ~2u;
        host[2 * words + i] = i % 97 ? 0 : 0x10009;
    }
    lt_set_bit(host + 2 * words, vocab - 1);
    return masks;
}

/* Rewrites a result as floats, with zeros for what it leaves unspecified. */
static void make_comparable(latens_logprobs *result, lt_sample_request sample) {
    float values[sizeof *result / sizeof(float)] = {0};
    /* As a fraction, a wrong token is not lost in the tolerance. */
    values[0] = (float)(lt_mix64((uint64_t)result->token) % 1000) / 100;
    if (sample.top_count >= 0 && result->token != LT_TOKEN_NOT_FINITE) {
        values[1] = result->logprob;
        values[2] = (float)result->top_count;
        for (int i = 0; i < LT_MIN(result->top_count, LATENS_MAX_LOGPROBS); i++) {
            values[3 + 2 * i] = (float)(lt_mix64((uint64_t)result->top_tokens[i]) % 1000) / 100;
            values[4 + 2 * i] = result->top_logprobs[i];
        }
    }
    memcpy(result, values, sizeof values);
}

static void sample_case(rig *r, const void *parameters) {
    const sample_shape *shape = parameters;
    int count = shape->count, vocab = shape->vocab;
    lt_sample_args args = {.count = count, .vocab = vocab, .logits = rig_input(r, count, vocab, LT_F32, 3)};
    args.samples = rig_memory(r, (size_t)count * sizeof *args.samples);
    args.settings = rig_memory(r, (size_t)count * sizeof *args.settings);
    args.counts = rig_memory(r, (size_t)count * (size_t)vocab * sizeof *args.counts);
    args.latest = rig_memory(r, (size_t)count * sizeof *args.latest);
    args.results = rig_table(r, count, sizeof *args.results / sizeof(float), LT_F32, 1e-5f);
    args.masks = make_masks(r, vocab);

    lt_sample_request *samples = rig_host(r, args.samples);
    for (int i = 0; i < count; i++) {
        static const int32_t top_counts[] = {-1, 5, 0, LATENS_MAX_LOGPROBS, -1, 1};
        int batch_slot = count - 1 - i;
        samples[i] = (lt_sample_request){batch_slot, 100, i % 12 == 3 ? i % vocab : -1, top_counts[i % 6]};
        samples[i].mask = i % 13 % 2 ? 0 : i % 13 / 2 % (MASKS + 1);
        lt_sampling *settings = rig_host(r, &args.settings[batch_slot]);
        *settings = settings_for(i, vocab);
        if (shape->uncut)
            settings->top_p = 1, settings->min_p = 0, settings->top_k = 0;
        uint16_t *counts = rig_host(r, args.counts + (int64_t)batch_slot * vocab);
        for (int j = 0; lt_has_penalties(settings) && j < vocab; j++)
            counts[j] = (uint16_t)((j % 2 ? LT_COUNT_IN_PROMPT : 0) | (j % 5 == 0 ? j % 4 : 0));
        shape_logits(r, args.logits, i, vocab);
    }
    rig_scratch(r, lt_sample_scratch(r->target, count, vocab));
    rig_work(r, 4.0 * count * vocab, 0);
    while (rig_repeat(r))
        r->kernels->sample(r->exec, &args);
    for (int i = 0; i < count; i++)
        make_comparable(rig_host(r, &args.results[i]), samples[i]);
}

void check_sampling(void) {
    static const sample_shape shapes[] = {{7, 30, RIG_SMALL},          {509, 300, RIG_SMALL},
                                          {512, 0, RIG_SMALL},         {20011, 26, RIG_SMALL},
                                          {102400, 1, RIG_LARGE},      {163840, 5, RIG_LARGE},
                                          {4100, 25, RIG_SMALL, true}, {20011, 400, RIG_LARGE, true}};
    for (const sample_shape *s = shapes; s < shapes + LT_COUNT(shapes); s++)
        rig_check(sample_case, s, s->size, "sample %d x %d", s->count, s->vocab);
}
