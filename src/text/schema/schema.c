/* Making schemas. */
#include "text/schema/schema.h"

#include <math.h>
#include <stdlib.h>

enum { SCHEMA_WORK = 64 };

static lt_schema blank(lt_type_set types) {
    const lt_lengths any = {0, LT_UNBOUNDED};
    return (lt_schema){.types = types,
                       .least = -INFINITY,
                       .most = INFINITY,
                       .characters = any,
                       .items = any,
                       .members = any};
}

void lt_schema_set_init(lt_schema_set *set, int64_t work) {
    *set = (lt_schema_set){.regexes.work_left = work};
}

void lt_schema_set_free(lt_schema_set *set) {
    lt_arena_free(&set->arena);
    lt_regexes_free(&set->regexes);
    free(set->schemas.items);
}

static void fail_memory(lt_schema_set *set) {
    set->out_of_memory = true;
    set->regexes.work_left = -1;
}

lt_schema *lt_schema_new(lt_schema_set *set, lt_type_set types) {
    bool may = lt_schema_spend(set, SCHEMA_WORK);
    lt_schema *made = may ? lt_arena_alloc(&set->arena, 1, sizeof *made) : NULL;
    if (made && LT_VEC_PUSH(&set->schemas, made)) {
        *made = blank(types);
        made->id = (int32_t)set->schemas.count - 1;
        return made;
    }
    if (may)
        fail_memory(set);
    set->spare = blank(LT_TYPE_ANY);
    return &set->spare;
}

void lt_schema_append(lt_schema_set *set, lt_schema_list *list, lt_schema_entry entry) {
    if (!lt_schema_spend(set, 2))
        return;
    if ((list->count & (list->count - 1)) == 0) {
        lt_schema_entry *larger =
            lt_arena_alloc(&set->arena, list->count ? 2 * list->count : 1, sizeof entry);
        if (!larger) {
            fail_memory(set);
            return;
        }
        list->items = list->count ? memcpy(larger, list->items, list->count * sizeof entry) : larger;
    }
    list->items[list->count++] = entry;
}

lt_schema *lt_schema_not(lt_schema_set *set, lt_schema *schema) {
    if (!schema->negation) {
        lt_schema *made = lt_schema_new(set, LT_TYPE_ANY);
        made->negated = schema;
        schema->negation = made;
    }
    return schema->negation;
}

lt_schema *lt_schema_with_key(lt_schema_set *set, const char *key, lt_schema *value) {
    lt_schema *made = lt_schema_new(set, value ? LT_TYPE_OBJECT : LT_TYPE_ANY);
    lt_schema_append(set, &made->properties,
                     (lt_schema_entry){.schema = value ? value : lt_schema_new(set, 0), .key = key});
    made->sorted_properties = made->properties;
    if (value)
        lt_schema_append(set, &made->required, (lt_schema_entry){.key = key});
    return made;
}

const lt_schema *lt_schema_find_listed(lt_schema_set *set, const lt_schema *schema) {
    if (!schema || schema->listed || !lt_schema_spend(set, 1))
        return schema && schema->listed ? schema : NULL;
    const lt_schema *found = NULL;
    for (size_t i = 0; i < schema->all.count && !found; i++)
        found = lt_schema_find_listed(set, schema->all.items[i].schema);
    return found;
}
