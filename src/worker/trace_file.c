#include "worker/trace_file.h"

#include "base/file.h"
#include "device/workspace.h"
#include "model/blocks/block.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

struct lt_trace_file {
    const lt_model *model;
    lt_device *device;
    char *path;
    FILE *stream;
    lt_trace trace;
    lt_workspace memory;
    int32_t *array, *counts; /* on the host: room for the largest array, and for one number a token */
};

static int layer_of_block(const lt_model *model, int block) {
    int layer = model->spec.layers;
    while (model->first_blocks[layer] > block)
        layer--;
    return layer;
}

static void lay_out(lt_trace *trace, lt_workspace *memory, const lt_model *model) {
    int64_t tokens = model->settings.max_tokens;
    LT_WORKSPACE_ARRAY(memory, trace->ids, tokens);
    LT_WORKSPACE_ARRAY(memory, trace->positions, tokens);
    LT_WORKSPACE_ARRAY(memory, trace->residual, tokens * trace->residual_stride);
    for (int i = 0; i < model->block_count; i++) {
        lt_block_trace *block = &trace->blocks[i];
        LT_WORKSPACE_ARRAY(memory, block->residual, tokens * trace->residual_stride);
        LT_WORKSPACE_ARRAY(memory, block->experts, tokens * trace->chosen_experts);
        LT_WORKSPACE_ARRAY(memory, block->slots, tokens * trace->selected_slots);
        LT_WORKSPACE_ARRAY(memory, block->counts, tokens);
    }
}

static latens_status allocate(lt_trace_file *file, latens_error *error) {
    const lt_model_spec *spec = &file->model->spec;
    lt_trace *trace = &file->trace;
    trace->residual_stride = (int)lt_round_up(spec->hidden, 8);
    trace->chosen_experts = spec->experts.router.chosen;
    trace->selected_slots = spec->indexer.k;
    lt_workspace size = {0};
    lay_out(trace, &size, file->model);
    file->memory.base = file->device->ops->allocate(file->device, size.bytes);
    size_t tokens = (size_t)file->model->settings.max_tokens;
    int widest = LT_MAX(LT_MAX(trace->residual_stride, trace->selected_slots), trace->chosen_experts);
    file->array = calloc(tokens * (size_t)widest, sizeof *file->array);
    file->counts = calloc(tokens, sizeof *file->counts);
    if (!file->memory.base || !file->array || !file->counts)
        return LT_FAIL(error, LATENS_NO_MEMORY,
                       "there is no room for a trace; lower --max-num-batched-tokens");
    lay_out(trace, &file->memory, file->model);
    return LATENS_OK;
}

latens_status lt_trace_file_open(const char *folder, const lt_model *model, lt_device *device,
                                 lt_trace_file **file, latens_error *error) {
    lt_trace_file *f = *file = calloc(1, sizeof *f);
    if (!f)
        return LT_FAIL_MEMORY(error);
    f->model = model;
    f->device = device;
    char name[48];
    lt_layout layout = model->settings.layout;
    snprintf(name, sizeof name, "rank-%d.engine-%d.trace", layout.rank, layout.engine);
    f->path = lt_path_join(folder, name);
    if (!f->path)
        return LT_FAIL_MEMORY(error);
    int descriptor = open(f->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600); /* it holds the prompts */
    f->stream = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    return f->stream ? allocate(f, error) : lt_file_error("create", f->path, error);
}

void lt_trace_file_close(lt_trace_file *file) {
    if (!file)
        return;
    if (file->stream)
        fclose(file->stream);
    file->device->ops->release(file->device, file->memory.base, file->memory.bytes);
    free(file->array);
    free(file->counts);
    free(file->path);
    free(file);
}

const lt_trace *lt_trace_of(const lt_trace_file *file) {
    return &file->trace;
}

static void fetch(lt_trace_file *file, int32_t *to, const void *from, int64_t count) {
    file->device->ops->download(file->device, to, from, (size_t)count * sizeof *to);
}

static void write_array(lt_trace_file *file, const char *name, int number, int rows, int columns) {
    fprintf(file->stream, "%s %d %d %d\n", name, number, rows, columns);
    fwrite(file->array, sizeof *file->array, (size_t)rows * (size_t)columns, file->stream);
}

static void write_device_array(lt_trace_file *file, const char *name, int number, const void *from, int rows,
                               int columns) {
    fetch(file, file->array, from, (int64_t)rows * columns);
    write_array(file, name, number, rows, columns);
}

static void write_step(lt_trace_file *file, const lt_step *step) {
    for (size_t s = 0; s < step->sequences.count; s++) {
        const lt_step_sequence *sequence = &step->sequences.items[s];
        file->array[2 * s] = sequence->batch_slot;
        file->array[2 * s + 1] = sequence->count;
    }
    write_array(file, "sequences", 0, (int)step->sequences.count, 2);
    for (size_t i = 0; i < step->samples.count; i++)
        file->array[i] = step->samples.items[i].token;
    write_array(file, "samples", 0, (int)step->samples.count, 1);
}

/* A slot that is in none of the sequence's pages becomes -2. */
static int32_t position_of(int32_t slot, const int32_t *pages, int page_count, int page_size,
                           lt_shard shard) {
    for (int i = 0; i < page_count; i++)
        if (pages[i] == slot / page_size)
            return lt_shard_position(shard, i * page_size + slot % page_size);
    return -2;
}

static latens_status write_selection(lt_trace_file *file, int block, const lt_step *step,
                                     const lt_cache_view *caches, latens_error *error) {
    const lt_page_tables *tables = &caches->tables;
    int tokens = (int)step->tokens.count, k = file->trace.selected_slots,
        entry = file->model->blocks[block]->selected_cache;
    fetch(file, file->counts, file->trace.blocks[block].counts, tokens);
    if (file->counts[0] < 0)
        return LATENS_OK;
    int32_t *pages = calloc((size_t)tables->stride, sizeof *pages);
    if (!pages)
        return LT_FAIL_MEMORY(error);
    fetch(file, file->array, file->trace.blocks[block].slots, (int64_t)tokens * k);
    int page_size = lt_view_rows(caches, entry).page_size;
    for (size_t s = 0, t = 0; s < step->sequences.count; s++) {
        const lt_step_sequence *sequence = &step->sequences.items[s];
        fetch(file, pages,
              tables->pages + lt_view_group(caches, entry) * tables->group_stride +
                  (int64_t)sequence->batch_slot * tables->stride,
              tables->stride);
        for (size_t end = t + (size_t)sequence->count; t < end; t++)
            for (int32_t i = 0, *slot = file->array + t * (size_t)k; i < k; i++, slot++)
                *slot = i < file->counts[t] && *slot >= 0
                            ? position_of(*slot, pages, tables->stride, page_size, tables->shard)
                            : -1;
    }
    free(pages);
    write_array(file, "selection", layer_of_block(file->model, block), tokens, k);
    return LATENS_OK;
}

latens_status lt_trace_file_write(lt_trace_file *file, const lt_step *step, const lt_cache_view *caches,
                                  latens_error *error) {
    const lt_trace *trace = &file->trace;
    int tokens = (int)step->tokens.count;
    for (size_t i = 0; i < step->admissions.count; i++) {
        file->array[0] = step->admissions.items[i].batch_slot;
        write_array(file, "admission", 0, 1, 1);
    }
    if (!tokens) { /* it keeps the engines' steps aligned */
        write_array(file, "end", 0, 0, 0);
        return LATENS_OK;
    }
    write_step(file, step);
    write_device_array(file, "ids", 0, trace->ids, tokens, 1);
    write_device_array(file, "positions", 0, trace->positions, tokens, 1);
    write_device_array(file, "input", 0, trace->residual, tokens, trace->residual_stride);
    for (int i = 0; i < file->model->block_count; i++) {
        int layer = layer_of_block(file->model, i);
        write_device_array(file, "residual", layer, trace->blocks[i].residual, tokens,
                           trace->residual_stride);
        fetch(file, file->array, trace->blocks[i].experts, (int64_t)tokens * trace->chosen_experts);
        if (trace->chosen_experts && file->array[0] >= 0)
            write_array(file, "experts", layer, tokens, trace->chosen_experts);
        LT_TRY(write_selection(file, i, step, caches, error));
    }
    write_array(file, "end", 0, 0, 0);
    return fflush(file->stream) == 0 && !ferror(file->stream) ? LATENS_OK
                                                              : lt_file_error("write", file->path, error);
}
