/* Values from json-c trees. A node's origin is kept in its user data, as a pointer into a constant table. */
#include "base/json.h"
#include "text/jinja/value.h"

#include <xxhash.h>

static const char origin_tags[UINT8_MAX + 1];

/* Doubles cannot have an origin, since json-c uses their user data itself. */
static bool can_have_origin(const json_object *json) {
    json_type type = json_object_get_type(json);
    return type == json_type_string || type == json_type_array || type == json_type_object;
}

void lt_jinja_set_origin(json_object *value, uint8_t origin) {
    if (can_have_origin(value))
        json_object_set_userdata(value, (void *)&origin_tags[origin], NULL);
}

typedef struct importer {
    lt_jvm *vm;
    bool borrows; /* the tree outlives the values, so strings are not copied */
    /* For each of the first origins, a run of it that all borrowed strings share. */
    struct origin_run {
        const uint8_t *origins;
        size_t length;
    } runs[4];
    /* Short strings, by hash. Keys and roles recur in every message, and with one copy of each a template
     * that scans the messages stays within the processor's cache. */
    lt_jvalue recent[256];
} importer;

static lt_jvalue import_value(importer *im, json_object *json, uint8_t origin);

static lt_jstr with_origin(importer *im, lt_jstr text, uint8_t origin) {
    if (!im->borrows || origin >= LT_COUNT(im->runs))
        return lt_jstr_copy(im->vm, text.bytes, text.length, origin);
    struct origin_run *run = &im->runs[origin];
    if (origin && run->length < text.length) {
        run->length = LT_MAX(text.length, 2 * run->length);
        run->origins = memset(lt_jalloc(im->vm, run->length, 1), origin, run->length);
    }
    text.origins = run->origins;
    return text;
}

static lt_jvalue import_string(importer *im, lt_jstr text, uint8_t origin) {
    enum { SHORT = 32 };
    lt_jvalue unshared = lt_jabsent(), *copy = &unshared;
    if (text.length > 0 && text.length <= SHORT)
        copy = &im->recent[(XXH3_64bits(text.bytes, text.length) + origin) % LT_COUNT(im->recent)];
    if (copy->kind == LT_JABSENT || !lt_jstr_equal(*copy->string, text) ||
        lt_jstr_origin(*copy->string, 0) != origin)
        *copy = lt_jstring(im->vm, with_origin(im, text, origin));
    return *copy;
}

/* The parser turns an integer beyond 64 bits into a double, but keeps its spelling. */
static lt_jvalue import_double(lt_jvm *vm, json_object *json) {
    const char *spelling = json_object_get_userdata(json);
    if (spelling && !spelling[strspn(spelling, "-0123456789")])
        return (lt_jvalue){.kind = LT_JHUGE, .digits = lt_jstr_terminated(vm, lt_jstr_of(spelling))};
    return lt_jfloat(json_object_get_double(json));
}

static lt_jvalue import_array(importer *im, const json_object *json, uint8_t origin) {
    lt_jvalue list = lt_jlist_new(im->vm, LT_JLIST);
    size_t count = json_object_array_length(json);
    lt_jvalue *items = lt_jalloc(im->vm, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = import_value(im, json_object_array_get_idx(json, i), origin);
    *list.list = (lt_jlist){.items = items, .count = count};
    return list;
}

static lt_jvalue import_object(importer *im, const json_object *json, uint8_t origin) {
    lt_jentry *entries = lt_jalloc(im->vm, (size_t)json_object_object_length(json), sizeof *entries);
    size_t count = 0;
    json_object_object_foreach(json, key, value) {
        entries[count].key = import_string(im, lt_jstr_of(key), origin);
        entries[count++].value = import_value(im, value, origin);
    }
    return lt_jdict_of(im->vm, entries, count);
}

/* Recursion is safe, since the JSON parser has bounded the depth. */
static lt_jvalue import_value(importer *im, json_object *json, uint8_t origin) {
    const char *tag = can_have_origin(json) ? json_object_get_userdata(json) : NULL;
    if (tag)
        origin = (uint8_t)(tag - origin_tags);
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return lt_jbool(json_object_get_boolean(json));
    case json_type_int:
        return lt_jint(json_object_get_int64(json));
    case json_type_double:
        return import_double(im->vm, json);
    case json_type_string:
        return import_string(im,
                             (lt_jstr){.bytes = json_object_get_string(json),
                                       .length = (size_t)json_object_get_string_len(json)},
                             origin);
    case json_type_array:
        return import_array(im, json, origin);
    case json_type_object:
        return import_object(im, json, origin);
    default:
        return lt_jnone();
    }
}

lt_jvalue lt_jimport(lt_jvm *vm, json_object *json, uint8_t origin) {
    importer im = {.vm = vm, .borrows = true};
    return import_value(&im, json, origin);
}

/* Escapes blur where each byte came from, so all strings get the highest origin in the text. */
lt_jvalue lt_jimport_text(lt_jvm *vm, lt_jstr text) {
    lt_jspend(vm, text.length);
    uint8_t origin = 0;
    for (size_t at = 0; at < text.length; at++)
        origin = LT_MAX(origin, lt_jstr_origin(text, at));
    latens_error error;
    if (lt_json_parse(text.bytes, text.length, &vm->json, &error) != LATENS_OK)
        lt_jfail(vm, "from_json: %s", error.message);
    lt_jvalue value = import_value(&(importer){.vm = vm}, vm->json, origin);
    json_object_put(vm->json);
    vm->json = NULL;
    return value;
}
