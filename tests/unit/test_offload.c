/* Offloaded experts equal their definition, whichever way a call takes. With the argument "cuda", on the GPU.
 */
#include "kernels/scratch.h"
#include "model/offload/parts.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { HIDDEN = 256, WIDTH = 128, LAYERS = 3, CHOSEN = 3, FOREIGN = 2, MAX_EXPERTS = 10, MAX_TOKENS = 40 };

typedef struct fixture {
    lt_device *device;
    lt_dtype dtype; /* of activations */
    lt_offload *offload;
    lt_mlp mlps[LAYERS][MAX_EXPERTS], shared, device_shared;
    lt_feed_forward_args calls[LAYERS];
    lt_offloaded_layer *layers[LAYERS];
    lt_exec exec;
    uint64_t seed;
    struct call_arrays {
        float input[MAX_TOKENS * HIDDEN], output[MAX_TOKENS * HIDDEN], topk_weights[MAX_TOKENS * CHOSEN];
        int32_t ids[MAX_TOKENS * CHOSEN];
        uint64_t experts_read;
        _Alignas(LT_DEVICE_ALIGNMENT) char shared[4 * 3 * HIDDEN * WIDTH + 4096];
    } host, *on_device;
} fixture;

static bool on_gpu;

static lt_mlp shape_of(lt_dtype dtype) {
    lt_scale_groups groups = {.dtype = dtype == LT_E2M1 ? LT_E8M0 : LT_BF16, .size = 32};
    lt_weight in = {.dtype = dtype, .rows = WIDTH, .columns = HIDDEN};
    in.groups = lt_dtype_is_grouped(dtype) ? groups : in.groups;
    lt_weight out = in;
    out.rows = HIDDEN;
    out.columns = WIDTH;
    return (lt_mlp){.gate = in, .up = in, .down = out};
}

static void randomize(fixture *f, const void *data, lt_dtype dtype, size_t count, float mean,
                      float deviation) {
    lt_reference_kernels()->fill_random((lt_exec){0}, (void *)data, dtype, count, lt_mix64(f->seed++), mean,
                                        deviation);
}

static void fill_weight(fixture *f, lt_weight w) {
    size_t count = (size_t)w.rows * (size_t)w.columns;
    float deviation = 1 / sqrtf((float)w.columns), scale = deviation / lt_code_rms(w.dtype);
    if (w.dtype == LT_F32 || w.dtype == LT_BF16) {
        randomize(f, w.data, w.dtype, count, 0, deviation);
        return;
    }
    randomize(f, w.data, LT_INT8, lt_weight_bytes(w), 0, 0);
    for (size_t i = 0; i < count && w.dtype == LT_E4M3; i++)
        ((uint8_t *)w.data)[i] &= 0xdf; /* no NaN */
    for (size_t i = 0; i < lt_scale_count(w) && w.dtype == LT_E2M1; i++)
        ((uint8_t *)w.groups.scales)[i] = (uint8_t)(120 + lt_mix64(f->seed++) % 3);
    if (w.dtype == LT_E4M3)
        randomize(f, w.scales, LT_F32, lt_scale_count(w), deviation / 7, deviation / 20);
    else if (w.dtype != LT_E2M1)
        randomize(f, w.groups.scales, LT_BF16, lt_scale_count(w), 0, scale);
}

static void fill_mlps(fixture *f, lt_mlp like, int count, char *memory, lt_mlp *mlps) {
    lt_place_mlps(&like, count, memory, mlps);
    for (int e = 0; e < count; e++) {
        fill_weight(f, mlps[e].gate);
        fill_weight(f, mlps[e].up);
        fill_weight(f, mlps[e].down);
    }
}

/* The layers differ in their formats. `cached` is the share of the experts that the device has room for. */
static fixture *create(lt_dtype dtype, const lt_dtype *formats, int experts, double cached) {
    fixture *f = aligned_alloc(LT_DEVICE_ALIGNMENT, sizeof *f);
    memset(f, 0, sizeof *f);
    f->dtype = dtype;
    assert_int_equal(
        on_gpu ? lt_cuda_device_create(0, &f->device, NULL) : lt_cpu_device_create(1, &f->device, NULL), 0);
    lt_offload_config config = {.dtype = dtype, .threads = 2, .max_tokens = MAX_TOKENS};
    for (int l = 0; l < LAYERS; l++) {
        f->mlps[l][0] = shape_of(formats[l]);
        f->calls[l] = (lt_feed_forward_args){.experts = f->mlps[l],
                                             .expert_count = experts,
                                             .chosen = CHOSEN,
                                             .first_expert = FOREIGN,
                                             .router_experts = experts + 2 * FOREIGN,
                                             .expert_limit = (float)l};
        lt_offload_count_layer(&config.sizes, &f->calls[l], true);
        config.sizes.tensor_bytes += lt_placed_mlp_bytes(f->mlps[l], experts);
    }
    config.sizes.cache_bytes = (uint64_t)(cached * (double)config.sizes.host_bytes);
    assert_int_equal(lt_offload_create(f->device, &config, &f->offload, NULL), LATENS_OK);
    char *memory = lt_offload_memory(f->offload);
    for (int l = 0; l < LAYERS; memory += lt_placed_mlp_bytes(f->mlps[l++], experts)) {
        fill_mlps(f, shape_of(formats[l]), experts, memory, f->mlps[l]);
        f->layers[l] = lt_offload_add_layer(f->offload, &f->calls[l]);
    }
    assert_int_equal(lt_offload_start(f->offload, &(latens_observer){0}, NULL), LATENS_OK);
    f->offload->most_host_tokens = LT_OFFLOAD_GRAPH_TOKENS;

    f->on_device = f->device->ops->allocate(f->device, sizeof f->host);
    fill_mlps(f, shape_of(dtype), 1, f->host.shared, &f->shared);
    lt_place_mlps(&f->shared, 1, f->on_device->shared, &f->device_shared);
    size_t bytes = lt_feed_forward_scratch(lt_target_of(f->device, dtype), MAX_TOKENS, HIDDEN, WIDTH, WIDTH,
                                           experts, CHOSEN);
    f->exec = (lt_exec){
        .device = f->device, .scratch = f->device->ops->allocate(f->device, bytes), .scratch_bytes = bytes};
    return f;
}

static void destroy(fixture *f) {
    lt_offload_destroy(f->offload);
    f->device->ops->release(f->device, f->on_device, sizeof f->host);
    f->device->ops->release(f->device, f->exec.scratch, f->exec.scratch_bytes);
    assert_int_equal(f->device->ops->synchronize(f->device, NULL), LATENS_OK);
    f->device->ops->destroy(f->device);
    free(f);
}

static lt_feed_forward_args call_on(const fixture *f, int layer, int tokens, struct call_arrays *arrays) {
    lt_feed_forward_args args = f->calls[layer];
    args.tokens = tokens;
    args.input = (lt_rows){.data = arrays->input, .dtype = f->dtype, .stride = HIDDEN};
    args.output = (lt_rows){.data = arrays->output, .dtype = LT_F32, .stride = HIDDEN};
    args.ids = arrays->ids;
    args.topk_weights = arrays->topk_weights;
    args.experts_read = &arrays->experts_read;
    if (layer != 1)
        args.shared = arrays == f->on_device ? f->device_shared : f->shared;
    return args;
}

/* On a GPU, short calls are replayed from a graph. */
static void run(fixture *f, int layer, int tokens) {
    const lt_device_ops *ops = f->device->ops;
    lt_feed_forward_args args = call_on(f, layer, tokens, f->on_device);
    bool captures = ops->begin_graph && tokens <= LT_OFFLOAD_GRAPH_TOKENS;
    lt_graph *graph = NULL;
    if (captures)
        ops->begin_graph(f->device);
    lt_run_experts(lt_device_kernels(f->device), f->exec, f->layers[layer], &args);
    if (captures) {
        assert_int_equal(ops->end_graph(f->device, &graph, NULL), LATENS_OK);
        ops->launch_graph(f->device, graph);
        ops->destroy_graph(f->device, graph);
    }
}

/* Each token takes CHOSEN neighbouring experts: from `first_id` on, or anywhere if that is negative. */
static void check_call(fixture *f, int layer, int tokens, int first_id) {
    static struct call_arrays got;
    randomize(f, f->host.input, f->dtype, LT_COUNT(f->host.input), 0, 1);
    randomize(f, f->host.output, LT_F32, LT_COUNT(f->host.output), 0, 1);
    randomize(f, f->host.topk_weights, LT_F32, LT_COUNT(f->host.topk_weights), 0.5f, 0.1f);
    for (int t = 0, all = f->calls[layer].router_experts; t < tokens; t++)
        for (int j = 0, first = first_id < 0 ? (int)(lt_mix64(f->seed++) % 1000) : first_id; j < CHOSEN; j++)
            f->host.ids[t * CHOSEN + j] = (first + j) % all;
    f->device->ops->upload(f->device, f->on_device, &f->host, sizeof f->host);
    lt_offload_begin_step(f->offload);
    run(f, layer, tokens);
    f->device->ops->download(f->device, &got, f->on_device, sizeof got);
    assert_int_equal(f->device->ops->synchronize(f->device, NULL), LATENS_OK);

    lt_feed_forward_args expected = call_on(f, layer, tokens, &f->host);
    lt_reference_kernels()->feed_forward((lt_exec){0}, &expected);
    float tolerance = f->dtype == LT_F32 ? 1e-4f : f->mlps[layer]->gate.dtype == LT_E4M3 ? 0.3f : 0.05f;
    for (size_t i = 0; i < LT_COUNT(got.output); i++)
        assert_true(fabsf(got.output[i] - f->host.output[i]) <= tolerance);
    assert_int_equal(got.experts_read, f->host.experts_read);
}

/* Passes may skip layers, and may turn from streaming to the host in the middle. */
static void check_passes(lt_dtype dtype, const lt_dtype *formats, int experts, double cached) {
    static const struct {
        int layer, tokens;
    } calls[] = {{0, 1}, {0, 17}, {1, 17}, {2, 17}, {0, 20},         {2, 18}, {0, 17},
                 {1, 2}, {2, 0},  {0, 17}, {1, 16}, {1, MAX_TOKENS}, {2, 5}};
    fixture *f = create(dtype, formats, experts, cached);
    for (size_t i = 0; i < LT_COUNT(calls); i++)
        check_call(f, calls[i].layer, calls[i].tokens, -1);
    destroy(f);
}

static const lt_dtype WIDE[] = {LT_BF16, LT_E4M3, LT_BF16}, PACKED[] = {LT_INT4, LT_INT8, LT_E2M1};

static void every_way_equals_the_definition(void **state) {
    (void)state;
    for (int i = 0; i < (on_gpu ? 2 : 1); i++) {
        lt_dtype dtype = i ? LT_BF16 : LT_F32;
        check_passes(dtype, WIDE, MAX_EXPERTS, 0);
        check_passes(dtype, PACKED, MAX_EXPERTS, 0.45);
        check_passes(dtype, WIDE, 7, 0.3);
        check_passes(dtype, PACKED, 1, 0);
        check_passes(dtype, PACKED, 4, 1);
    }
}

static void the_cache_follows_the_most_used_experts(void **state) {
    (void)state;
    fixture *f = create(on_gpu ? LT_BF16 : LT_F32, PACKED, MAX_EXPERTS, 0.35);
    for (int favourite = 7; favourite > 0; favourite -= 4) {
        for (int step = 0; step < (favourite == 7 ? 15 : 60); step++)
            check_call(f, 2, 1, FOREIGN + favourite);
        assert_int_equal(f->offload->worker.mailbox.header->experts_read, 0);
    }
    destroy(f);
}

int main(int argc, char **argv) {
    on_gpu = argc > 1 && strcmp(argv[1], "cuda") == 0;
    if (on_gpu && !lt_cuda_device_count())
        return 77;
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_way_equals_the_definition),
                                       cmocka_unit_test(the_cache_follows_the_most_used_experts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
