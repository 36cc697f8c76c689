#include "model/blocks/hash_routing.h"

#include <stdio.h>
#include <stdlib.h>

/* Kernels need a token's experts to be distinct. One that the table repeats counts several times, and the
 * places that this frees get other experts, which count for nothing. */
static void fill_entries(const int64_t *ids, int chosen, int32_t *entries) {
    int count = 0;
    for (int64_t j = 0; count < chosen; j++) {
        int32_t id = (int32_t)(j < chosen ? ids[j] : j - chosen);
        int place = 0;
        while (place < count && entries[place] % LT_MAX_EXPERTS != id)
            place++;
        if (place == count)
            entries[count++] = id;
        entries[place] += j < chosen ? LT_MAX_EXPERTS : 0;
    }
}

static latens_status read_table(const lt_builder *builder, const char *name, int32_t *table,
                                latens_error *error) {
    const lt_loader *loader = builder->loader;
    int experts = builder->spec->experts.count, chosen = builder->spec->experts.router.chosen;
    int64_t count = (int64_t)builder->spec->vocab * chosen;
    const char *stored = NULL;
    if (loader->weights)
        LT_TRY(lt_weights_require_int64(loader->weights, name, count, &stored, error));
    for (int64_t first = 0; first < count && loader->device; first += chosen) {
        int64_t ids[LT_MAX_CHOSEN_EXPERTS] = {0};
        for (int j = 0; j < chosen; j++) {
            if (stored)
                memcpy(&ids[j], stored + (first + j) * (int64_t)sizeof *ids, sizeof *ids);
            else
                ids[j] =
                    (int64_t)(lt_mix64((uint64_t)(builder->layer * count + first + j)) % (uint64_t)experts);
            if (ids[j] < 0 || ids[j] >= experts)
                return LT_FAIL(error, LATENS_INVALID, "tensor %s names expert %lld, and there are %d", name,
                               (long long)ids[j], experts);
        }
        fill_entries(ids, chosen, table + first);
    }
    return LATENS_OK;
}

const int32_t *lt_load_fixed_experts(const lt_builder *builder) {
    lt_loader *loader = builder->loader;
    const char *module = builder->spec->experts.names.module;
    int count = builder->spec->vocab * builder->spec->experts.router.chosen;
    char name[128];
    snprintf(name, sizeof name, "%s%s%s.gate.tid2eid", loader->root, loader->prefix, module);
    lt_loader_skip(loader, "%s.gate.tid2eid", module);
    int32_t *table = calloc((size_t)count, sizeof *table);
    if (!table)
        (void)LT_FAIL_MEMORY(&loader->failure);
    else if (lt_loader_ok(loader))
        read_table(builder, name, table, &loader->failure);
    const int32_t *loaded = lt_load_integers(loader, table, count);
    builder->model->conditionally_read_bytes += (size_t)count * sizeof *table;
    free(table);
    return loaded;
}
