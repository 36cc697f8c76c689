/* Values from json-c trees. A node's origin is kept in its user data, as a pointer into a constant table. */
#include "base/json.h"
#include "text/jinja/value.h"

static const char origin_tags[UINT8_MAX + 1];

/* json-c itself uses the user data of doubles. */
static bool can_have_origin(const json_object *json) {
    json_type type = json_object_get_type(json);
    return type == json_type_string || type == json_type_array || type == json_type_object;
}

void lt_jinja_set_origin(json_object *value, uint8_t origin) {
    if (can_have_origin(value))
        json_object_set_userdata(value, (void *)&origin_tags[origin], NULL);
}

static lt_jvalue import_string(lt_jvm *vm, const char *text, size_t length, uint8_t origin) {
    return lt_jstring(vm, lt_jstr_copy(vm, text, length, origin));
}

/* The parser turns an integer beyond 64 bits into a double, but keeps its spelling. */
static lt_jvalue import_double(lt_jvm *vm, json_object *json) {
    const char *spelling = json_object_get_userdata(json);
    if (spelling && !spelling[strspn(spelling, "-0123456789")])
        return (lt_jvalue){.kind = LT_JHUGE, .digits = lt_jstr_terminated(vm, lt_jstr_of(spelling))};
    return lt_jfloat(json_object_get_double(json));
}

static lt_jvalue import_array(lt_jvm *vm, const json_object *json, uint8_t origin) {
    lt_jvalue list = lt_jlist_new(vm, LT_JLIST);
    for (size_t i = 0; i < json_object_array_length(json); i++)
        lt_jlist_push(vm, list.list, lt_jimport(vm, json_object_array_get_idx(json, i), origin));
    return list;
}

static lt_jvalue import_object(lt_jvm *vm, const json_object *json, uint8_t origin) {
    lt_jvalue dict = lt_jdict_new(vm, LT_JDICT);
    json_object_object_foreach(json, key, value) {
        lt_jdict_set(vm, dict.dict, import_string(vm, key, strlen(key), origin),
                     lt_jimport(vm, value, origin));
    }
    return dict;
}

/* The JSON parser has bounded the depth. */
lt_jvalue lt_jimport(lt_jvm *vm, json_object *json, uint8_t origin) {
    const char *tag = can_have_origin(json) ? json_object_get_userdata(json) : NULL;
    if (tag)
        origin = (uint8_t)(tag - origin_tags);
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return lt_jbool(json_object_get_boolean(json));
    case json_type_int:
        return lt_jint(json_object_get_int64(json));
    case json_type_double:
        return import_double(vm, json);
    case json_type_string:
        return import_string(vm, json_object_get_string(json), (size_t)json_object_get_string_len(json),
                             origin);
    case json_type_array:
        return import_array(vm, json, origin);
    case json_type_object:
        return import_object(vm, json, origin);
    default:
        return lt_jnone();
    }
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
    lt_jvalue value = lt_jimport(vm, vm->json, origin);
    json_object_put(vm->json);
    vm->json = NULL;
    return value;
}
