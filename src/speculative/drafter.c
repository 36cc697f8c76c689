#include "speculative/drafter.h"

#include "model/families/family.h"

#include <stdlib.h>

#define METHODS(X) X(lt_mtp) X(lt_eagle3) X(lt_dspark) X(lt_draft_model) X(lt_ngram_method)

#define DECLARE(method) extern const lt_draft_method method;
#define ADDRESS(method) &(method),
METHODS(DECLARE)

const lt_draft_method *lt_draft_method_at(size_t index) {
    static const lt_draft_method *const table[] = {METHODS(ADDRESS)};
    return index < LT_COUNT(table) ? table[index] : NULL;
}

const lt_draft_method *lt_draft_method_called(const char *name) {
    const lt_draft_method *method;
    for (size_t i = 0; (method = lt_draft_method_at(i)); i++)
        if (strcmp(name, method->name) == 0 || (method->aliases && lt_is_one_of(name, method->aliases)))
            break;
    return method;
}

latens_status lt_refuse_drafter(const json_object *config, latens_error *error) {
    const char *architecture;
    const lt_draft_method *method;
    if (lt_read_architecture(config, &architecture, NULL) != LATENS_OK) /* the family's reader says why */
        return LATENS_OK;
    if (!*architecture)
        lt_json_get_string(config, "model_type", &architecture, NULL, NULL);
    for (size_t i = 0; (method = lt_draft_method_at(i)); i++)
        if (method->architectures && lt_is_one_of(architecture, method->architectures))
            return LT_FAIL_PARAM(
                error, LATENS_UNSUPPORTED, "architectures",
                "config.json: %s is a drafter, which cannot run alone; give it as the 'model' of "
                "--speculative-config, with \"method\": \"%s\"",
                architecture, method->name);
    return LATENS_OK;
}

latens_status lt_drafter_describe(const lt_draft_method *method, const lt_draft_source *source,
                                  lt_drafter **drafter, latens_error *error) {
    *drafter = calloc(1, sizeof **drafter);
    if (!*drafter)
        return LT_FAIL_MEMORY(error);
    (*drafter)->method = method;
    return method->describe(*drafter, source, error);
}

latens_status lt_drafter_add_model(lt_drafter *drafter, const lt_architecture *architecture,
                                   const lt_draft_source *source, latens_error *error) {
    lt_model_settings settings = source->settings;
    settings.index = drafter->model_count;
    settings.follows = drafter->model_count ? lt_drafter_last_model(drafter) : settings.drafts_for;
    settings.lends_embedding = false;
    LT_TRY(lt_model_describe(architecture, source->config, source->weights, settings, source->observer,
                             &drafter->models[drafter->model_count], error));
    drafter->model_count++;
    return LATENS_OK;
}

void lt_drafter_destroy(lt_drafter *drafter) {
    for (int i = drafter ? drafter->model_count : 0; i-- > 0;)
        lt_model_destroy(drafter->models[i]);
    free(drafter);
}
