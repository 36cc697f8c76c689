/* Kimi Delta Attention. */
#include "rig.h"

#include <stdlib.h>

enum { MAX_SEQUENCES = 64, MAX_TOKENS = 1100 };

typedef struct kda_shape {
    const char *name;
    int heads, head_dim, taps;
    int counts[6];      /* each sequence's tokens; even sequences resume and odd ones start from zero */
    int snapshots[6];   /* token numbers, or 0 */
    float decay_bias;   /* -4.5 is typical */
    int payload_grains; /* of a page */
    int decodes;        /* further sequences of one token */
    rig_size size;
    float decay_floor;
} kda_shape;

static void fill_state(rig *r, const lt_kda_args *args, int slot) {
    lt_paged_states host = args->states;
    host.data = rig_host(r, host.data);
    host.slot_pages = rig_host(r, host.slot_pages);
    uint32_t matrices = (uint32_t)(4 * args->heads * args->head_dim * args->head_dim);
    for (uint32_t byte = 0; byte < lt_kda_state_bytes(args->heads, args->head_dim, args->taps); byte += 4) {
        float value = lt_random_element((uint64_t)slot << 32, byte / 4);
        /* Past inputs were activations once, so their type holds them exactly. */
        *lt_state_at(&host, slot, byte) = byte < matrices ? 0.05f * value : lt_from_bf16(lt_to_bf16(value));
    }
}

static void make_batch(rig *r, const kda_shape *shape, lt_kda_args *args) {
    int32_t starts[MAX_SEQUENCES + 1] = {0}, resumes[MAX_SEQUENCES], saves[MAX_TOKENS];
    int slots = 0;
    memset(saves, 0xff, sizeof saves);
    for (int i = 0; i < shape->decodes || shape->counts[i - shape->decodes]; i++) {
        args->tokens += i < shape->decodes ? 1 : shape->counts[i - shape->decodes];
        starts[++args->sequences] = args->tokens;
        resumes[i] = i % 2 == 0 || (i < shape->decodes && i > 1) ? slots++ : -1;
        saves[args->tokens - 1] = slots++;
    }
    for (const int *token = shape->snapshots; *token; token++)
        saves[*token] = slots++;
    args->query_starts = rig_copy(r, starts, (size_t)(args->sequences + 1) * sizeof *starts);
    args->resume_slots = rig_copy(r, resumes, (size_t)args->sequences * sizeof *resumes);
    args->save_slots = rig_copy(r, saves, (size_t)args->tokens * sizeof *saves);
    args->states = rig_states(r, lt_kda_state_bytes(shape->heads, shape->head_dim, shape->taps),
                              shape->payload_grains, slots);
    for (int i = 0; i < args->sequences; i++)
        if (resumes[i] >= 0)
            fill_state(r, args, resumes[i]);
}

static void kda_case(rig *r, const void *parameters) {
    const kda_shape *shape = parameters;
    int width = shape->heads * shape->head_dim;
    /* The recurrence carries each rounding on to later tokens. */
    float tolerance = r->dtype == LT_F32 ? 2e-4f : 5e-2f;
    lt_kda_args args = {.heads = shape->heads, .head_dim = shape->head_dim, .taps = shape->taps};
    make_batch(r, shape, &args);
    rig_allow(r, args.states.data, LT_F32, tolerance);
    args.input = rig_input(r, args.tokens, 3 * width, r->dtype, 1);
    args.decay = rig_input(r, args.tokens, width, r->dtype, 1);
    args.gate = rig_input(r, args.tokens, width, r->dtype, 1);
    args.beta = rig_input(r, args.tokens, shape->heads, r->dtype, 1);
    args.convolution = rig_vector(r, (size_t)3 * width * shape->taps, 0, 0.5f);
    args.a_log = rig_vector(r, (size_t)shape->heads, 0.5f, 0.7f);
    args.decay_bias = rig_vector(r, (size_t)width, shape->decay_bias, 1.5f);
    args.decay_floor = shape->decay_floor;
    args.norm = rig_norm(r, shape->head_dim);
    args.output = rig_output(r, args.tokens, width, r->dtype, tolerance);
    rig_scratch(r, lt_kda_scratch(r->target, args.tokens, args.sequences, shape->heads, shape->head_dim));
    rig_work(r, 2.0 * args.sequences * (double)lt_kda_state_bytes(shape->heads, shape->head_dim, shape->taps),
             8.0 * args.tokens * width * shape->head_dim);
    while (rig_repeat(r))
        r->kernels->kda(r->exec, &args);
}

void check_kda(void) {
    static const kda_shape shapes[] = {
        {"decodes", 4, 128, 4, {0}, {0}, -4.5f, 252, 5, RIG_SMALL},
        {"narrow decodes", 3, 32, 2, {0}, {0}, -4.5f, 1, 3, RIG_SMALL},
        {"short chunks", 2, 128, 4, {2, 2, 3, 7}, {0}, -4.5f, 36, 0, RIG_SMALL},
        {"whole chunks", 1, 128, 4, {64, 128}, {0}, -4.5f, 36, 0, RIG_SMALL},
        {"snapshots", 2, 128, 4, {200, 70}, {2, 65, 66, 200, 270}, -4.5f, 5, 2, RIG_SMALL},
        {"strong decay", 2, 128, 4, {100, 65}, {40}, 8, 36, 0, RIG_SMALL},
        {"hardly any decay", 1, 128, 4, {500}, {0}, -12, 36, 0, RIG_SMALL},
        {"lengths around the shortest chunk", 1, 128, 3, {4, 5, 16, 17, 15}, {0}, -4.5f, 7, 0, RIG_SMALL},
        {"a snapshot at every token", 1, 128, 2, {6, 20}, {1, 2, 3, 4, 21}, -3, 1, 0, RIG_SMALL},
        {"chunks behind a crowd", 1, 128, 4, {35, 9}, {0}, -4.5f, 36, 40, RIG_SMALL},
        {"heads of 64", 3, 64, 3, {17, 130, 1}, {80}, -3, 3, 0, RIG_SMALL},
        {"heads of 32", 5, 32, 4, {90, 33}, {1}, -3, 2, 1, RIG_SMALL},
        {"bounded decay", 2, 128, 4, {70, 3}, {20}, -1, 36, 2, RIG_SMALL, -5},
        {"decay at its bound", 2, 128, 4, {40}, {0}, 60, 36, 1, RIG_SMALL, -5},
        {"no decay under a bound", 2, 128, 4, {40}, {0}, -60, 36, 1, RIG_SMALL, -5},
        {"segments with snapshots", 1, 128, 4, {9, 1000}, {300, 330, 1005}, -9, 36, 2, RIG_LARGE},
        {"segments of a short last sequence", 1, 128, 4, {900, 20}, {0}, -4.5f, 36, 0, RIG_LARGE},
        {"real decodes", 32, 128, 4, {0}, {0}, -4.5f, 252, 16, RIG_LARGE},
        {"real prompt", 32, 128, 4, {300}, {298}, -4.5f, 252, 0, RIG_LARGE},
    };
    for (const kda_shape *s = shapes; s < shapes + LT_COUNT(shapes); s++)
        rig_check(kda_case, s, s->size, "kda %s", s->name);
}
