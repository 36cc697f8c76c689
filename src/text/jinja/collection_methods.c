/* The methods of Python's list, tuple and dict, those that change their object included. */
#include "text/jinja/builtins.h"

static lt_jvalue list_append(const lt_jcall *call) {
    lt_jlist_push(call->vm, call->self.list, call->arg[0]);
    return lt_jnone();
}

static lt_jvalue list_extend(const lt_jcall *call) {
    lt_jlist_extend(call->vm, call->self.list, lt_jiterate(call->vm, call->arg[0]));
    return lt_jnone();
}

static lt_jvalue list_insert(const lt_jcall *call) {
    lt_jlist *list = call->self.list;
    lt_jvalue index = lt_jint(lt_jas_int(call->vm, call->arg[0]));
    const lt_jlist *after = lt_jslice(call->vm, call->self, index, lt_jnone(), lt_jnone()).list;
    list->count -= after->count;
    lt_jlist_push(call->vm, list, call->arg[1]);
    lt_jlist_extend(call->vm, list, after);
    return lt_jnone();
}

static lt_jvalue list_pop(const lt_jcall *call) {
    lt_jlist *list = call->self.list;
    int64_t index = lt_jas_int(call->vm, lt_jor(call->arg[0], lt_jint(-1)));
    lt_jvalue item = lt_jelement(call->vm, call->self, lt_jint(index));
    if (item.kind == LT_JABSENT)
        lt_jfail(call->vm, "cannot pop item %lld from a list of %zu", (long long)index, list->count);
    lt_jlist_remove(call->vm, list, (size_t)index + (index < 0 ? list->count : 0));
    return item;
}

static lt_jvalue list_index(const lt_jcall *call) {
    size_t index = lt_jlist_find(call->vm, call->self.list, call->arg[0]);
    if (index == LT_JNOT_FOUND)
        lt_jfail(call->vm, "the value is not in the list");
    return lt_jint((int64_t)index);
}

static lt_jvalue list_remove(const lt_jcall *call) {
    lt_jlist_remove(call->vm, call->self.list, (size_t)list_index(call).integer);
    return lt_jnone();
}

static lt_jvalue list_count(const lt_jcall *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++)
        count += lt_jequal(call->vm, lt_jlist_at(call->self.list, i), call->arg[0]);
    return lt_jint(count);
}

static lt_jvalue list_copy(const lt_jcall *call) {
    return lt_jlist_slice(call->vm, LT_JLIST, call->self.list, 0, call->self.list->count);
}

static lt_jvalue list_clear(const lt_jcall *call) {
    *call->self.list = (lt_jlist){0};
    return lt_jnone();
}

static lt_jvalue list_reverse(const lt_jcall *call) {
    *call->self.list = *lt_jslice(call->vm, call->self, lt_jnone(), lt_jnone(), lt_jint(-1)).list;
    return lt_jnone();
}

static lt_jvalue list_sort(const lt_jcall *call) {
    lt_jlist *list = call->self.list;
    *list = *lt_jsorted(call->vm, list, list, lt_jtruth(call->arg[0])).list;
    return lt_jnone();
}

const lt_jbuiltin lt_jlist_methods[] = {{"append", list_append, "object", 0},
                                        {"clear", list_clear, "", 0},
                                        {"copy", list_copy, "", 0},
                                        {"count", list_count, "value", 0},
                                        {"extend", list_extend, "iterable", 0},
                                        {"index", list_index, "value", 0},
                                        {"insert", list_insert, "index object", 0},
                                        {"pop", list_pop, "index?", 0},
                                        {"remove", list_remove, "value", 0},
                                        {"reverse", list_reverse, "", 0},
                                        {"sort", list_sort, "reverse?", 0},
                                        {0}};

const lt_jbuiltin lt_jtuple_methods[] = {
    {"count", list_count, "value", 0}, {"index", list_index, "value", 0}, {0}};

static lt_jvalue dict_get(const lt_jcall *call) {
    return lt_jor(lt_jdict_get(call->vm, call->self.dict, call->arg[0]), lt_jor(call->arg[1], lt_jnone()));
}

static lt_jvalue dict_setdefault(const lt_jcall *call) {
    lt_jvalue value = dict_get(call);
    lt_jdict_set(call->vm, call->self.dict, call->arg[0], value);
    return value;
}

static lt_jvalue dict_view(const lt_jcall *call) {
    return lt_jdict_view(call->vm, call->self.dict, (lt_jview)call->variant);
}

static lt_jvalue dict_pop(const lt_jcall *call) {
    lt_jvalue value = lt_jor(lt_jdict_remove(call->vm, call->self.dict, call->arg[0]), call->arg[1]);
    if (value.kind != LT_JABSENT)
        return value;
    lt_jstr key = lt_jto_repr(call->vm, call->arg[0]);
    lt_jfail(call->vm, "cannot pop the missing key %.*s", LT_JSHOW(key));
}

static lt_jvalue dict_update(const lt_jcall *call) {
    const lt_jlist *sources = &call->all->positional;
    lt_jdict keywords = call->all->keywords;
    if (sources->count > 1)
        lt_jfail(call->vm, "a dict is filled from one source, not %zu", sources->count);
    if (sources->count)
        lt_jdict_update(call->vm, call->self.dict, lt_jlist_at(sources, 0));
    lt_jdict_update(call->vm, call->self.dict, (lt_jvalue){.kind = LT_JDICT, .dict = &keywords});
    return lt_jnone();
}

static lt_jvalue dict_copy(const lt_jcall *call) {
    lt_jvalue copy = lt_jdict_new(call->vm, LT_JDICT);
    lt_jdict_update(call->vm, copy.dict, call->self);
    return copy;
}

static lt_jvalue dict_clear(const lt_jcall *call) {
    *call->self.dict = (lt_jdict){0};
    return lt_jnone();
}

const lt_jbuiltin lt_jdict_methods[] = {{"clear", dict_clear, "", 0},
                                        {"copy", dict_copy, "", 0},
                                        {"get", dict_get, "key default?", 0},
                                        {"items", dict_view, "", LT_JITEMS},
                                        {"keys", dict_view, "", LT_JKEYS},
                                        {"pop", dict_pop, "key default?", 0},
                                        {"setdefault", dict_setdefault, "key default?", 0},
                                        {"update", dict_update, NULL, 0},
                                        {"values", dict_view, "", LT_JVALUES},
                                        {0}};
