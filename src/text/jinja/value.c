/* Types, truth, iteration, indexing and slicing. */
#include "text/jinja/value.h"

#include <stdlib.h>

lt_jvalue lt_jstring(lt_jvm *vm, lt_jstr text) {
    lt_jstr *string = LT_JNEW(vm, lt_jstr);
    *string = text;
    return (lt_jvalue){.kind = LT_JSTRING, .string = string};
}

const char *lt_jtype_name(lt_jvalue value) {
    static const char *const names[] = {[LT_JABSENT] = "nothing", [LT_JUNDEFINED] = "an undefined value",
                                        [LT_JNONE] = "none",      [LT_JBOOL] = "a boolean",
                                        [LT_JINT] = "an integer", [LT_JHUGE] = "an integer beyond 64 bits",
                                        [LT_JFLOAT] = "a float",  [LT_JSTRING] = "a string",
                                        [LT_JLIST] = "a list",    [LT_JTUPLE] = "a tuple",
                                        [LT_JRANGE] = "a range",  [LT_JVIEW] = "a view of a dict",
                                        [LT_JDICT] = "a dict",    [LT_JGENERATOR] = "a generator",
                                        [LT_JLOOP] = "a loop",    [LT_JNAMESPACE] = "a namespace",
                                        [LT_JMACRO] = "a macro",  [LT_JFUNCTION] = "a function"};
    return names[value.kind];
}

void lt_jmismatch(lt_jvm *vm, const char *wanted, lt_jvalue value) {
    if (value.kind == LT_JUNDEFINED && value.missing)
        lt_jfail(vm, "'%.*s' is undefined", LT_JSHOW(*value.missing));
    lt_jfail(vm, "expected %s, not %s", wanted, lt_jtype_name(value));
}

void lt_jrequire_defined(lt_jvm *vm, lt_jvalue value) {
    if (value.kind == LT_JUNDEFINED)
        lt_jmismatch(vm, "a value", value);
}

int64_t lt_jas_int(lt_jvm *vm, lt_jvalue value) {
    if (!lt_jis_integer(value))
        lt_jmismatch(vm, "an integer", value);
    return value.integer;
}

double lt_jas_float(lt_jvm *vm, lt_jvalue value) {
    if (!lt_jis_number(value))
        lt_jmismatch(vm, "a number", value);
    return value.kind == LT_JFLOAT  ? value.real
           : value.kind == LT_JHUGE ? strtod(value.digits, NULL)
                                    : (double)value.integer;
}

lt_jstr lt_jas_str(lt_jvm *vm, lt_jvalue value) {
    if (value.kind != LT_JSTRING)
        lt_jmismatch(vm, "a string", value);
    return *value.string;
}

int64_t lt_jtruncate(lt_jvm *vm, double real) {
    if (!(real >= -0x1p63 && real < 0x1p63))
        lt_junsupported(vm, "an integer beyond 64 bits");
    return (int64_t)real;
}

bool lt_jtruth(lt_jvalue value) {
    switch (value.kind) {
    case LT_JABSENT:
    case LT_JUNDEFINED:
    case LT_JNONE:
        return false;
    case LT_JBOOL:
    case LT_JINT:
        return value.integer != 0;
    case LT_JFLOAT:
        return value.real != 0;
    case LT_JSTRING:
        return value.string->length > 0;
    case LT_JLIST:
    case LT_JTUPLE:
    case LT_JRANGE:
    case LT_JVIEW:
        return value.list->count > 0;
    case LT_JDICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

size_t lt_jlength(lt_jvm *vm, lt_jvalue value) {
    if (value.kind == LT_JUNDEFINED)
        return 0;
    if (value.kind == LT_JSTRING)
        return lt_jstr_characters(vm, *value.string);
    if (value.kind == LT_JDICT)
        return value.dict->count;
    if (!lt_jhas_list(value) || value.kind == LT_JGENERATOR)
        lt_jmismatch(vm, "something with a length", value);
    return value.list->count;
}

static lt_jvalue next_character(lt_jvm *vm, lt_jstr text, size_t *at) {
    size_t start = *at;
    lt_jstr_next(text, at);
    return lt_jstring(vm, lt_jstr_slice(text, start, *at));
}

static const lt_jlist *characters_of(lt_jvm *vm, lt_jstr text) {
    lt_jlist *characters = LT_JNEW(vm, lt_jlist);
    for (size_t at = 0; at < text.length;)
        lt_jlist_push(vm, characters, next_character(vm, text, &at));
    return characters;
}

const lt_jlist *lt_jiterate(lt_jvm *vm, lt_jvalue value) {
    static const lt_jlist empty;
    if (value.kind == LT_JUNDEFINED)
        return &empty;
    if (value.kind == LT_JSTRING)
        return characters_of(vm, *value.string);
    if (value.kind == LT_JDICT)
        return lt_jdict_view(vm, value.dict, LT_JKEYS).list;
    if (!lt_jhas_list(value))
        lt_jmismatch(vm, "something to iterate over", value);
    if (value.kind != LT_JGENERATOR)
        return value.list;
    const lt_jlist *rest = lt_jlist_slice(vm, LT_JLIST, value.list, 0, value.list->count).list;
    value.list->count = 0;
    return rest;
}

static bool has_indexes(lt_jvalue value) {
    return value.kind == LT_JLIST || value.kind == LT_JTUPLE || value.kind == LT_JRANGE;
}

lt_jvalue lt_jelement(lt_jvm *vm, lt_jvalue container, lt_jvalue key) {
    lt_jrequire_defined(vm, container);
    if (container.kind == LT_JDICT || container.kind == LT_JNAMESPACE)
        return lt_jdict_get(vm, container.dict, key);
    if (lt_jis_integer(key) && container.kind == LT_JSTRING) {
        size_t at = lt_jstr_offset(vm, *container.string, key.integer);
        return at == LT_JNOT_FOUND ? lt_jabsent() : next_character(vm, *container.string, &at);
    }
    if (lt_jis_integer(key) && has_indexes(container)) {
        int64_t count = (int64_t)container.list->count;
        int64_t index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count)
            return lt_jlist_at(container.list, (size_t)index);
    }
    return lt_jabsent();
}

/* A slice's bound as a position in [-1, count]: -1 lies before the first item of a backward slice. */
static int64_t slice_bound(lt_jvm *vm, lt_jvalue bound, int64_t count, int64_t step, bool is_start) {
    int64_t low = step < 0 ? -1 : 0, high = count + low;
    if (!lt_jis_given(bound))
        return is_start == (step > 0) ? low : high;
    int64_t index = lt_jas_int(vm, bound);
    return index < 0 ? LT_MAX(index + count, low) : LT_MIN(index, high);
}

static lt_jvalue slice_list(lt_jvm *vm, lt_jkind kind, const lt_jlist *list, lt_jvalue start, lt_jvalue stop,
                            int64_t step) {
    int64_t count = (int64_t)list->count;
    int64_t from = slice_bound(vm, start, count, step, true), to = slice_bound(vm, stop, count, step, false);
    if (step == 1)
        return lt_jlist_slice(vm, kind, list, (size_t)from, (size_t)LT_MAX(from, to));
    step = LT_MAX(LT_MIN(step, count + 1), -count - 1); /* so that adding it cannot overflow */
    lt_jvalue slice = lt_jlist_new(vm, kind);
    for (int64_t i = from; step > 0 ? i < to : i > to; i += step)
        lt_jlist_push(vm, slice.list, lt_jlist_at(list, (size_t)i));
    return slice;
}

static lt_jstr slice_string(lt_jvm *vm, lt_jstr text, lt_jvalue start, lt_jvalue stop, int64_t step) {
    if (step == 1) {
        size_t from = lt_jis_given(start) ? lt_jstr_bound(vm, text, lt_jas_int(vm, start)) : 0;
        size_t to = lt_jis_given(stop) ? lt_jstr_bound(vm, text, lt_jas_int(vm, stop)) : text.length;
        return lt_jstr_slice(text, from, LT_MAX(from, to));
    }
    const lt_jlist *chosen = slice_list(vm, LT_JLIST, characters_of(vm, text), start, stop, step).list;
    lt_jstr result = lt_jstr_of("");
    for (size_t i = 0; i < chosen->count; i++)
        lt_jstr_append(vm, &result, lt_jas_str(vm, lt_jlist_at(chosen, i)));
    return result;
}

lt_jvalue lt_jslice(lt_jvm *vm, lt_jvalue sequence, lt_jvalue start, lt_jvalue stop, lt_jvalue step) {
    int64_t stride = lt_jis_given(step) ? lt_jas_int(vm, step) : 1;
    if (stride == 0)
        lt_jfail(vm, "the step of a slice cannot be zero");
    if (sequence.kind == LT_JSTRING)
        return lt_jstring(vm, slice_string(vm, *sequence.string, start, stop, stride));
    if (!has_indexes(sequence))
        lt_jmismatch(vm, "a string or a list to slice", sequence);
    return slice_list(vm, sequence.kind, sequence.list, start, stop, stride);
}
