/* lt_attend with a window, a soft cap and ALiBi, in both forms of MLA, on ranks that are threads. The
 * expected values are the formula over expanded heads. What lies behind the window is NaN, in pages that do
 * not exist. */
#include "attention/attention.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { LATENT = 32, ROPE = 8, NOPE = 8, VALUE = 8, ROW = LATENT + ROPE, QUERY = NOPE + ROPE };
enum { HEADS = 6, PAGE_SIZE = 8, MOST_RANKS = 3 };
enum { SEQUENCES = 4, TOKENS = 1 + 1 + 20 + 40, LONGEST = 1203, TABLE = LONGEST / PAGE_SIZE + 1 };

/* Two decodes, and two appends that are worth expanding. The last is longer than a slice. */
static const int32_t starts[SEQUENCES + 1] = {0, 1, 2, 22, TOKENS},
                                        lengths[SEQUENCES] = {2, 301, 77, LONGEST};
static const int32_t batch_slots[SEQUENCES] = {0, 1, 2, 3};
static const float scale = 0.4f, slopes[HEADS] = {0.5f, 0.1f, 0.03f, 0.01f, 0.003f, 0.001f};

typedef struct world {
    lt_attention_options options;
    lt_shard shard;
    float rows[LONGEST][ROW]; /* sequences share their contents */
    float maps[HEADS][NOPE + VALUE][LATENT], queries[TOKENS][HEADS][QUERY], output[TOKENS][HEADS][VALUE];
    pthread_barrier_t barrier;
    const char *offered[MOST_RANKS];
} world;

typedef struct rank {
    lt_group group;
    world *world;
    lt_device *device;
    lt_shard shard;
    float pages[SEQUENCES * TABLE * PAGE_SIZE][ROW], queries[TOKENS][HEADS][QUERY];
    int32_t tables[SEQUENCES][TABLE], own_lengths[SEQUENCES], positions[TOKENS];
    lt_visible visible[TOKENS], own_visible[TOKENS];
} rank;

static void exchange(lt_group *group, const void *sent, size_t skipped, void *received, size_t bytes) {
    world *w = ((rank *)group)->world;
    w->offered[group->rank] = sent;
    pthread_barrier_wait(&w->barrier);
    for (int peer = 0; peer < group->size; peer++)
        memcpy((char *)received + (size_t)peer * bytes, w->offered[peer] + skipped, bytes);
    pthread_barrier_wait(&w->barrier);
}

static void all_gather(lt_group *group, const void *own, void *all, size_t bytes) {
    exchange(group, own, 0, all, bytes);
}

static void all_to_all(lt_group *group, const void *sent, void *received, size_t bytes) {
    exchange(group, sent, (size_t)group->rank * bytes, received, bytes);
}

static int position_of(int s, int token) {
    return lengths[s] - (starts[s + 1] - token);
}

static void fill_sequence(rank *r, int s) {
    int window = r->world->options.window;
    int first = window ? LT_MAX(position_of(s, starts[s]) - window + 1, 0) : 0;
    for (int page = 0; page < TABLE; page++)
        r->tables[s][page] = page < first / (PAGE_SIZE * r->shard.ranks) ? 1 << 24 : s * TABLE + page;
    for (int position = first; position < lengths[s]; position++)
        if (lt_shard_row(r->shard, position) >= 0)
            memcpy(r->pages[s * TABLE * PAGE_SIZE + lt_shard_row(r->shard, position)],
                   r->world->rows[position], sizeof *r->pages);
    r->own_lengths[s] = lt_shard_length(r->shard, lengths[s]);
    for (int t = starts[s]; t < starts[s + 1]; t++) {
        r->positions[t] = position_of(s, t);
        r->visible[t].end = position_of(s, t) + 1;
        r->own_visible[t].end = lt_shard_length(r->shard, r->visible[t].end);
    }
}

static lt_attention_step step_of(rank *r) {
    memset(r->pages, 0xff, sizeof r->pages);
    for (int s = 0; s < SEQUENCES; s++)
        fill_sequence(r, s);
    return (lt_attention_step){.kernels = lt_device_kernels(r->device),
                               .backend = lt_cpu_attention(),
                               .limits = {lt_target_of(r->device, LT_F32), TOKENS, SEQUENCES, r->shard},
                               .peers = r->shard.ranks > 1 ? &r->group : NULL,
                               .batch = {TOKENS, SEQUENCES, TOKENS - starts[SEQUENCES - 1], starts,
                                         r->own_lengths, r->own_visible, batch_slots, *r->tables, TABLE},
                               .visible = r->visible,
                               .positions = r->positions,
                               .host_query_starts = starts,
                               .host_lengths = lengths,
                               .host_batch_slots = batch_slots};
}

static void *run_rank(void *argument) {
    rank *r = argument;
    world *w = r->world;
    int heads = HEADS / r->shard.ranks, first_head = r->shard.rank * heads;
    lt_attention_step step = step_of(r);
    lt_attention_layer layer = {
        .shape = {heads, 1, ROW, LATENT, 0},
        .scale = scale,
        .query_transform = {heads, QUERY},
        .up = {{w->maps[first_head], LT_F32, heads * (NOPE + VALUE), LATENT}, heads, NOPE, VALUE},
        .options = w->options};
    lt_paged_rows cache = {r->pages, LT_F32, ROW, PAGE_SIZE, SEQUENCES * TABLE, PAGE_SIZE * sizeof *r->pages};
    memcpy(r->queries, w->queries, sizeof r->queries);
    size_t bytes = lt_attend_scratch(&step.limits, &layer);
    lt_exec exec = {r->device, r->device->ops->allocate(r->device, bytes), bytes};
    lt_attend(exec, &step, &layer, cache,
              (lt_rows){r->queries[0][first_head], LT_F32, sizeof *r->queries / sizeof(float)},
              (lt_rows){w->output[0][first_head], LT_F32, sizeof *w->output / sizeof(float)});
    r->device->ops->release(r->device, exec.scratch, bytes);
    return NULL;
}

static void run_ranks(world *w) {
    static const lt_group_ops ops = {.all_gather = all_gather, .all_to_all = all_to_all};
    int count = w->shard.ranks;
    rank *ranks = calloc((size_t)count, sizeof *ranks);
    pthread_t threads[MOST_RANKS];
    pthread_barrier_init(&w->barrier, NULL, (unsigned)count);
    for (int i = 0; i < count; i++) {
        ranks[i].group = (lt_group){&ops, i, count};
        ranks[i].world = w;
        ranks[i].shard = (lt_shard){i, count, w->shard.interleave};
        assert_int_equal(lt_cpu_device_create(1, &ranks[i].device, NULL), LATENS_OK);
        assert_int_equal(pthread_create(&threads[i], NULL, run_rank, &ranks[i]), 0);
    }
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        ranks[i].device->ops->destroy(ranks[i].device);
    }
    pthread_barrier_destroy(&w->barrier);
    free(ranks);
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* `expanded` is head h's key and value at each position. */
static void check_head(const world *w, float expanded[LONGEST][NOPE + VALUE], int position, int t, int h) {
    double total = 0, sums[VALUE] = {0}, cap = w->options.soft_cap;
    for (int k = position; k >= 0 && (!w->options.window || position - k < w->options.window); k--) {
        const float *query = w->queries[t][h];
        double score = scale * (dot(query, expanded[k], NOPE) + dot(query + NOPE, w->rows[k] + LATENT, ROPE));
        double weight = exp((cap ? cap * tanh(score / cap) : score) -
                            (w->options.slopes ? (double)slopes[h] * (position - k) : 0));
        total += weight;
        for (int i = 0; i < VALUE; i++)
            sums[i] += weight * expanded[k][NOPE + i];
    }
    for (int i = 0; i < VALUE; i++)
        assert_true(fabs(w->output[t][h][i] - sums[i] / total) < 2e-5);
}

static void check_output(const world *w) {
    float expanded[LONGEST][NOPE + VALUE];
    for (int h = 0; h < HEADS; h++) {
        for (int k = 0; k < LONGEST; k++)
            for (int i = 0; i < NOPE + VALUE; i++)
                expanded[k][i] = (float)dot(w->maps[h][i], w->rows[k], LATENT);
        for (int s = 0; s < SEQUENCES; s++)
            for (int t = starts[s]; t < starts[s + 1]; t++)
                check_head(w, expanded, position_of(s, t), t, h);
    }
}

static void randomize(void *array, size_t bytes, float size) {
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((float *)array)[i] = size * ((float)(lt_mix64(bytes << 20 | i) % 2001) / 1000 - 1);
}

static void every_layout_gives_the_formula(void **state) {
    (void)state;
    const lt_attention_options options[] = {
        {.window = 1}, {.window = 19}, {.soft_cap = 1}, {.slopes = slopes}, {900, 1, slopes}};
    const lt_shard shards[] = {{0, 1, 1}, {0, 2, 1}, {0, 3, PAGE_SIZE}};
    world *w = calloc(1, sizeof *w);
    randomize(w->rows, sizeof w->rows, 1.5f);
    randomize(w->maps, sizeof w->maps, 0.3f);
    randomize(w->queries, sizeof w->queries, 2);
    for (size_t i = 0; i < LT_COUNT(options) * LT_COUNT(shards); i++) {
        w->options = options[i / LT_COUNT(shards)];
        w->shard = shards[i % LT_COUNT(shards)];
        memset(w->output, 0xff, sizeof w->output);
        run_ranks(w);
        check_output(w);
    }
    free(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_layout_gives_the_formula)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
