/* Paged MLA attention on the caller's own buffers: three tokens enter the cache, and the last attends to all.
 * With WITH_CUDA it runs on the caller's stream on GPU 0, and otherwise on the CPU. */
#include <latens/attention.h>

#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3, HEADS = 16, LATENT = 512, ROPE = 64, PAGES = 4, PAGE_SIZE = 2 };

typedef struct buffers {
    uint16_t pages[PAGES][PAGE_SIZE][LATENT + ROPE]; /* bf16 */
    float latents[TOKENS][LATENT], rope_keys[TOKENS][ROPE];
    float query[HEADS][LATENT + ROPE], output[HEADS][LATENT], lse[HEADS];
    int32_t page_table[2], slots[TOKENS], length;
} buffers;

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

static latens_status open_device(latens_device **device, void **stream, latens_error *error) {
    cudaStreamCreate((cudaStream_t *)stream);
    return latens_device_create_cuda(0, device, error);
}

static void *allocate(size_t bytes) {
    void *memory;
    return cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal) == cudaSuccess ? memory : NULL;
}

#define release cudaFree
#define wait_for cudaStreamSynchronize
#else
static latens_status open_device(latens_device **device, void **stream, latens_error *error) {
    *stream = NULL;
    return latens_device_create_cpu(0, device, error);
}

#define allocate malloc
#define release free
#define wait_for(stream) ((void)(stream))
#endif

/* The scores will be 0, 1 and 2, and the values 10, 20 and 40. The sequence has pages 3 and 1. */
static void fill(buffers *b) {
    *b = (buffers){.latents = {{10}, {20}, {40}},
                   .rope_keys = {{0}, {1}, {2}},
                   .query[0][LATENT] = 1,
                   .page_table = {3, 1},
                   .slots = {3 * PAGE_SIZE, 3 * PAGE_SIZE + 1, 1 * PAGE_SIZE},
                   .length = TOKENS};
}

static latens_status attend(latens_device *device, void *stream, buffers *b, latens_error *error) {
    latens_kv_cache cache = {sizeof cache,        LATENS_ROWS_BFLOAT16, PAGES,
                             PAGE_SIZE,           .kv_heads = 1,        .key_dim = LATENT + ROPE,
                             .value_dim = LATENT, .latent = true,       .data = b->pages};
    latens_cache_update_args update = {sizeof update,
                                       &cache,
                                       TOKENS,
                                       LATENS_FLOAT32,
                                       .keys = b->rope_keys,
                                       .values = b->latents,
                                       .slots = b->slots,
                                       .stream = stream};
    latens_batch batch = {sizeof batch, .sequences = 1, .lengths = &b->length, .page_tables = b->page_table,
                          .table_width = 2};
    latens_attend_args args = {sizeof args,
                               &cache,
                               &batch,
                               .tokens = 1,
                               .heads = HEADS,
                               .dtype = LATENS_FLOAT32,
                               .scale = 1,
                               .queries = b->query,
                               .output = b->output,
                               .lse = b->lse,
                               .stream = stream};

    /* An engine does this once, for its largest step. */
    size_t for_update, for_attend;
    if (latens_cache_update_check(device, &update, &for_update, error) ||
        latens_attend_check(device, &args, &for_attend, NULL, error))
        return error->status;
    update.workspace_bytes = args.workspace_bytes = for_update > for_attend ? for_update : for_attend;
    update.workspace = args.workspace = allocate(args.workspace_bytes);

    bool failed = latens_cache_update(device, &update, error) || latens_attend(device, &args, error);
    wait_for(stream);
    release(args.workspace);
    return failed ? error->status : LATENS_OK;
}

int main(void) {
    latens_error error = {.message = "out of memory"};
    latens_device *device;
    void *stream;
    buffers *b = open_device(&device, &stream, &error) ? NULL : allocate(sizeof *b);
    if (b)
        fill(b);
    bool failed = !b || attend(device, stream, b, &error);
    if (failed)
        fprintf(stderr, "attention: %s\n", error.message);
    else
        printf("output %.3f, LSE %.3f\n", b->output[0][0], b->lse[0]);
    release(b);
    latens_device_destroy(device);
    return failed;
}
