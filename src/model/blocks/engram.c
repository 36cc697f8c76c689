/* Engram (kernels/engram.h) adds to the residual streams before a layer. Each tensor rank keeps some of the
 * tables, in host memory. Their rows depend on token ids alone, so the second stream fetches them as the pass
 * begins, while the layers before this one run. */
#include "kernels/engram.h"
#include "device/cpu/host.h"
#include "model/blocks/block.h"
#include "model/blocks/engram_hashes.h"
#include "weights/finite.h"

#include <stdio.h>
#include <stdlib.h>

/* The keys and the value are wide, so tokens go through this many at a time. */
enum { TILE_TOKENS = 1024 };

typedef struct engram_block {
    lt_block base;
    const lt_model_spec *spec;
    lt_engram engram;
    int state;
    int first_column; /* in lt_activations.engram_rows */
    lt_weight projection;
    lt_engram_gate_args gate; /* but for the step's rows */
    lt_host_table *host;
} engram_block;

static void fetch(const lt_block *block, const lt_pass *pass, lt_exec exec) {
    const engram_block *b = (const engram_block *)block;
    lt_device *device = exec.device;
    device->ops->record(device, b->host->begun);
    device->ops->switch_streams(device);
    device->ops->await(device, b->host->begun);
    lt_view_await(pass->caches, device, b->state);
    pass->kernels->engram_rows(
        exec,
        &(lt_engram_rows_args){.tokens = pass->tokens,
                               .sequences = pass->batch->sequences,
                               .batch = pass->batch->arrays,
                               .engram = b->engram,
                               .states = lt_view_states(pass->caches, b->state),
                               .output = lt_rows_at(pass->activations->engram_rows, 0, b->first_column)});
    device->ops->record(device, b->host->fetched);
    device->ops->switch_streams(device);
}

static void run(const lt_block *block, const lt_pass *pass, lt_exec exec, const lt_rows *x) {
    (void)x;
    const engram_block *b = (const engram_block *)block;
    lt_engram_gate_args gate = b->gate;
    lt_rows streams = lt_stream_array(b->spec, pass->activations, 0);
    lt_pass tile = *pass;
    gate.projected = lt_take_rows(&exec, LT_MIN(pass->tokens, TILE_TOKENS), b->projection.rows, LT_F32);
    exec.device->ops->await(exec.device, b->host->fetched);
    for (int first = 0; first < pass->tokens; first += TILE_TOKENS) {
        gate.tokens = tile.tokens = LT_MIN(TILE_TOKENS, pass->tokens - first);
        gate.streams = lt_rows_at(streams, first, 0);
        LT_PROJECT(&tile, exec, lt_rows_at(pass->activations->engram_rows, first, b->first_column),
                   LT_NO_NORM, {.weight = b->projection, .output = gate.projected});
        lt_sum_over_ranks(&tile, exec, gate.projected);
        pass->kernels->engram_gate(exec, &gate);
    }
}

static latens_status allocate(const lt_loader *loader, lt_host_table *table, latens_error *error) {
    uint64_t free_bytes, total;
    lt_host_memory("", &free_bytes, &total);
    lt_device *device = table->device = loader->device;
    table->begun = device->ops->create_event(device);
    table->fetched = device->ops->create_event(device);
    table->memory = table->bytes <= free_bytes ? device->ops->allocate_staging(device, table->bytes) : NULL;
    if (!table->memory)
        return LT_FAIL(
            error, LATENS_NO_MEMORY,
            "the tables of %sengram need %.2f GiB of host memory on this rank, and %.2f GiB are free",
            loader->prefix, (double)table->bytes / LT_GIB, (double)free_bytes / LT_GIB);
    return table->begun && table->fetched ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* A piece at a time, so that the check finds it in the processor's cache. */
static bool copy_if_finite(uint8_t *to, const lt_stored_tensor *part) {
    enum { PIECE_BYTES = 1 << 18 };
    for (size_t done = 0; done < part->bytes; done += PIECE_BYTES) {
        size_t bytes = LT_MIN(part->bytes - done, (size_t)PIECE_BYTES);
        if (!lt_all_finite(memcpy(to + done, (const char *)part->data + done, bytes), part->dtype, bytes))
            return false;
    }
    return true;
}

/* Checks a tensor of one byte for each element, and copies rows of it to `to` unless that is NULL. */
static latens_status copy_rows(const lt_loader *loader, const char *suffix, lt_dtype dtype,
                               const int64_t *shape, int64_t first, int64_t count, uint8_t *to,
                               latens_error *error) {
    char name[128];
    lt_stored_tensor tensor;
    snprintf(name, sizeof name, "%s%sengram.embed.%s", loader->root, loader->prefix, suffix);
    LT_TRY(lt_weights_require(loader->weights, name, 2, shape, &tensor, error));
    if (tensor.dtype != dtype)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s: tensor %s is stored as %s, and only %s is supported",
                       tensor.path, name, lt_dtype_name(tensor.dtype), lt_dtype_name(dtype));
    const char *from = (const char *)tensor.data + first * shape[1];
    for (size_t done = 0, bytes = (size_t)(count * shape[1]); to && done < bytes; done += tensor.bytes) {
        tensor.data = from + done;
        tensor.bytes = LT_MIN(bytes - done, 256 * LT_MIB);
        if (!copy_if_finite(to + done, &tensor))
            return lt_fail_non_finite(loader->weights, tensor.data, error);
        lt_weights_evict(loader->weights, &tensor);
    }
    return LATENS_OK;
}

/* Dummy codes are below 2, and never NaN. */
static void fill_at_random(const lt_loader *loader, const engram_block *b, size_t codes) {
    for (size_t i = 0; i < codes; i += sizeof(uint64_t)) {
        uint64_t word = lt_mix64(loader->seed + i) & UINT64_C(0xbfbfbfbfbfbfbfbf);
        memcpy(b->host->memory + i, &word, sizeof word);
    }
    memset(b->host->memory + codes, 127, b->host->bytes - codes);
}

static latens_status load_tables(const lt_builder *builder, engram_block *b, int index, lt_weight_shard own,
                                 latens_error *error) {
    const lt_engram_spec *spec = &builder->spec->engram;
    const lt_loader *loader = builder->loader;
    int32_t primes[LT_MAX_ENGRAM_TABLES];
    int64_t first = 0, count = 0, total = 0;
    lt_engram_primes(spec->least_rows, index * own.total, own.total, primes);
    for (int i = 0; i < own.total; total += primes[i++]) {
        if (i == own.first)
            first = total;
        if (i < own.first || i >= own.first + own.count)
            continue;
        b->engram.table[i - own.first].ngram = 2 + i / spec->heads;
        b->engram.table[i - own.first].rows = primes[i];
        b->engram.table[i - own.first].first_row = count;
        count += primes[i];
    }
    if (total != spec->rows[index])
        return LT_FAIL_PARAM(error, LATENS_INVALID, "engram_num_embeddings",
                             "'engram_num_embeddings' has %lld for layer %d, whose tables have %lld rows",
                             (long long)spec->rows[index], builder->layer, (long long)total);
    size_t codes = (size_t)(count * spec->width);
    b->host->bytes = codes + codes / LT_ENGRAM_GROUP;
    builder->model->host_bytes += b->host->bytes;
    if (loader->device) {
        LT_TRY(allocate(loader, b->host, error));
        b->engram.codes = b->host->memory;
        b->engram.scales = b->host->memory + codes;
    }
    if (!loader->weights && b->host->memory)
        fill_at_random(loader, b, codes);
    if (!loader->weights)
        return LATENS_OK;
    LT_TRY(copy_rows(loader, "weight", LT_E4M3, (const int64_t[]){total, spec->width}, first, count,
                     b->host->memory, error));
    return copy_rows(loader, "scale", LT_E8M0, (const int64_t[]){total, spec->width / LT_ENGRAM_GROUP}, first,
                     count, b->host->memory ? b->host->memory + codes : NULL, error);
}

/* Dummy weights need no tokenizer. */
static void load_classes(const lt_builder *builder, lt_engram *engram) {
    const lt_model_spec *spec = builder->spec;
    lt_loader *loader = builder->loader;
    int32_t *classes = calloc((size_t)spec->vocab, sizeof *classes);
    if (!classes) {
        (void)LT_FAIL_MEMORY(&loader->failure);
        return;
    }
    for (int token = 0; token < spec->vocab; token++)
        classes[token] = token % spec->engram.classes;
    if (loader->weights && loader->device && lt_loader_ok(loader))
        lt_engram_classes(builder->model->settings.folder, spec->vocab, spec->engram.classes, classes,
                          &loader->failure);
    engram->first_class = classes[spec->engram.pad_token];
    engram->classes = lt_load_integers(loader, classes, spec->vocab);
    builder->model->conditionally_read_bytes += (size_t)spec->vocab * sizeof *classes;
    free(classes);
}

void lt_add_engram(const lt_builder *builder) {
    engram_block *b = lt_new_block(builder, sizeof *b, run);
    if (!b)
        return;
    lt_loader *loader = builder->loader;
    const lt_model_spec *spec = builder->spec;
    const lt_engram_spec *own = &spec->engram;
    int index = lt_engram_index(spec, builder->layer), count = spec->streams.count;
    lt_weight_shard tables = lt_own_shard(builder, lt_engram_tables(own)),
                    gains = lt_whole(count * spec->hidden);
    b->spec = spec;
    b->base.fetch = fetch;
    b->host = &builder->model->host_tables[index];
    b->first_column = index * tables.count * own->width;
    b->engram = (lt_engram){.longest = own->longest, .tables = tables.count, .width = own->width};
    lt_engram_multipliers(builder->layer, own->classes, own->longest, b->engram.multipliers);
    load_classes(builder, &b->engram);
    lt_loader_skip(loader, "engram.embed.weight");
    lt_loader_skip(loader, "engram.embed.scale");
    if (lt_loader_ok(loader))
        load_tables(builder, b, index, tables, &loader->failure);
    b->projection = lt_load_projection(loader, lt_whole((count + 1) * spec->hidden),
                                       lt_weight_shard_times(tables, own->width), false, "engram.wkv")
                        .weight;
    b->gate = (lt_engram_gate_args){.count = count, .width = spec->hidden, .epsilon = spec->epsilon};
    b->gate.query_gains = lt_load_vector(loader, gains, 1, 0.1f, "engram.q_weight");
    b->gate.key_gains = lt_load_vector(loader, gains, 1, 0.1f, "engram.k_weight");
    b->state = lt_register_cache(builder, (lt_cache_entry){.name = "token classes",
                                                           .kind = LT_CACHE_STATE,
                                                           .dtype = LT_F32,
                                                           .elements = own->longest - 1});
    lt_block_projects(builder, &b->base, b->projection.columns);
    b->base.scratch_bytes +=
        lt_rows_bytes(LT_MIN(builder->model->settings.max_tokens, TILE_TOKENS), b->projection.rows, LT_F32);
}
