#include "model/decode_work.h"

#include <math.h>

static void add_traffic(lt_decode_work *work, lt_traffic_kind kind, int calls, double bytes) {
    work->traffic[kind].calls += calls;
    work->traffic[kind].bytes += bytes;
}

static const lt_attention_layer *attention_over(const lt_model *model, int entry) {
    for (int i = 0; i < model->attention_count; i++)
        if (model->attention[i].entry == entry)
            return model->attention[i].layer;
    return NULL;
}

static void add_attention(lt_decode_work *work, const lt_model *model, const lt_attention_layer *layer,
                          const lt_cache_entry *entry, int sequences, int context) {
    int ranks = model->settings.layout.context,
        limit = layer->sparse ? model->spec.indexer.k : layer->options.window;
    double rows =
        (double)sequences * (limit ? LT_MIN(limit, context) : context) / ranks / entry->tokens_per_row;
    double head_elements = (double)layer->shape.heads * (layer->shape.key_dim + layer->shape.value_dim);
    work->attention_bytes += rows * (double)lt_entry_bytes(entry);
    work->attention_operations += 2 * rows * ranks * head_elements;
    if (ranks > 1)
        add_traffic(work, LT_CONTEXT_EXCHANGES, 2,
                    (ranks - 1.0) * sequences * head_elements *
                        (double)lt_dtype_bytes(model->settings.target.dtype));
}

/* An indexer reads all keys of the queries that are this rank's to score. */
static void add_indexer(lt_decode_work *work, const lt_model *model, const lt_cache_entry *entry,
                        int sequences, int context) {
    int ranks = model->settings.layout.context, k = model->spec.indexer.k,
        replicas = model->attention_limits.replicas;
    if (context <= k)
        return;
    bool shares =
        replicas > 1 && sequences >= lt_target_backend(model->settings.target)->least_sharded_queries;
    double queries = shares ? (double)lt_ceil_div(sequences, replicas) : sequences;
    work->cache_bytes += queries * context / ranks / entry->tokens_per_row * (double)lt_entry_bytes(entry);
    if (ranks > 1)
        add_traffic(work, LT_CONTEXT_EXCHANGES, 1, (ranks - 1) * queries * k * sizeof(uint64_t));
    if (shares)
        add_traffic(work, LT_TENSOR_GATHERS, 1, (replicas - 1) * queries * k * sizeof(int32_t));
}

static void add_caches(lt_decode_work *work, const lt_model *model, int sequences, int context) {
    for (size_t i = 0; i < model->registry.entries.count; i++) {
        const lt_cache_entry *entry = &model->registry.entries.items[i];
        const lt_attention_layer *layer = attention_over(model, (int)i);
        if (layer)
            add_attention(work, model, layer, entry, sequences, context);
        else if (entry->kind == LT_CACHE_ROWS)
            add_indexer(work, model, entry, sequences, context);
        else /* a state is read and written */
            work->cache_bytes += 2.0 * sequences * (double)lt_entry_bytes(entry);
    }
    work->cache_bytes += work->attention_bytes;
}

/* With whole experts, ranks read different numbers of them. The largest of n normal values lies about
 * sqrt(2 ln n) deviations above their mean. */
static double experts_read(const lt_model *model, int tokens) {
    lt_layout layout = model->settings.layout;
    const lt_experts_spec *experts = &model->spec.experts;
    int ranks = layout.whole_experts ? lt_expert_ranks(layout) : 1;
    double own = (double)lt_ceil_div(experts->count, ranks);
    double chance = 1 - pow(1 - (double)experts->router.chosen / experts->count, tokens);
    return fmin(own, own * chance + sqrt(2 * log(ranks) * own * chance * (1 - chance)));
}

lt_decode_work lt_decode_work_of(const lt_model *model, int batch, int context) {
    const lt_model_spec *spec = &model->spec;
    lt_layout layout = model->settings.layout;
    int sequences = (int)lt_ceil_div(batch, layout.engines);
    lt_decode_work work = {.layers = spec->layers,
                           .dense_bytes = (double)(model->weight_bytes - model->conditionally_read_bytes)};
    double element = (double)lt_dtype_bytes(model->settings.target.dtype);
    double exchanged =
        (layout.engines - 1.0) * sequences * (spec->experts.latent ? spec->experts.latent : spec->hidden);
    add_caches(&work, model, sequences, context);
    for (int layer = 0; layer < spec->layers; layer++) {
        if (spec->routed[layer])
            work.expert_bytes += experts_read(model, batch) * (double)model->expert_bytes;
        if (spec->routed[layer] && layout.engines > 1) /* activations go out, and fp32 sums come back */
            add_traffic(&work, LT_EXPERT_EXCHANGES, 2, exchanged * (element + sizeof(float)));
    }
    if (layout.tensor > 1) {
        int sums = 1 + 2 * spec->layers;
        add_traffic(&work, LT_TENSOR_SUMS, sums, element * sums * sequences * spec->hidden);
        add_traffic(&work, LT_TENSOR_GATHERS, 1,
                    (layout.tensor - 1.0) / layout.tensor * sequences * model->head_vocab * sizeof(float));
    }
    return work;
}
