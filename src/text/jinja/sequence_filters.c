/* Filters on sequences and dicts. */
#include "text/jinja/builtins.h"

#include <stdlib.h>

static lt_jvalue path_part(lt_jvm *vm, lt_jstr part) {
    size_t digits = 0;
    while (digits < part.length && part.bytes[digits] >= '0' && part.bytes[digits] <= '9')
        digits++;
    if (digits && digits == part.length)
        return lt_jint(strtoll(lt_jstr_terminated(vm, part), NULL, 10));
    return lt_jstring(vm, part);
}

/* Follows an `attribute` argument such as "function.name" or 0. A `fallback` replaces what is undefined. */
static lt_jvalue follow(lt_jvm *vm, lt_jvalue item, lt_jvalue path, lt_jvalue fallback) {
    if (path.kind != LT_JSTRING)
        return lt_jis_given(path) ? lt_jsubscript(vm, item, path) : item;
    for (size_t start = 0, end; start <= path.string->length; start = end + 1) {
        end = lt_jstr_find(vm, *path.string, lt_jstr_of("."), start);
        end = LT_MIN(end, path.string->length);
        item = lt_jsubscript(vm, item, path_part(vm, lt_jstr_slice(*path.string, start, end)));
        if (item.kind == LT_JUNDEFINED && lt_jis_given(fallback))
            item = fallback;
    }
    return item;
}

/* What each item is compared by: its attribute at `path`, in lower case unless `case_sensitive`. */
static const lt_jlist *keys_of(lt_jvm *vm, const lt_jlist *items, lt_jvalue path, lt_jvalue case_sensitive) {
    lt_jlist *keys = LT_JNEW(vm, lt_jlist);
    for (size_t i = 0; i < items->count; i++) {
        lt_jvalue key = follow(vm, lt_jlist_at(items, i), path, lt_jabsent());
        if (key.kind == LT_JSTRING && !lt_jtruth(case_sensitive))
            key = lt_jstring(vm, lt_jstr_recase(vm, *key.string, LT_JLOWER));
        lt_jlist_push(vm, keys, key);
    }
    return keys;
}

static const lt_jlist *self_items(const lt_jcall *call) {
    return lt_jiterate(call->vm, call->self);
}

static lt_jvalue filter_length(const lt_jcall *call) {
    return lt_jint((int64_t)lt_jlength(call->vm, call->self));
}

static lt_jvalue filter_list(const lt_jcall *call) {
    const lt_jlist *items = self_items(call);
    return lt_jlist_slice(call->vm, LT_JLIST, items, 0, items->count);
}

/* The variant is the index: 0 or -1. A generator keeps what follows its first item. */
static lt_jvalue filter_end_item(const lt_jcall *call) {
    lt_jvalue sequence = call->self.kind == LT_JSTRING ? call->self : filter_list(call);
    if (call->self.kind == LT_JGENERATOR && call->variant == 0 && sequence.list->count)
        *call->self.list = *lt_jlist_slice(call->vm, LT_JLIST, sequence.list, 1, sequence.list->count).list;
    return lt_jsubscript(call->vm, sequence, lt_jint(call->variant));
}

static lt_jvalue filter_reverse(const lt_jcall *call) {
    lt_jvalue sequence = call->self.kind == LT_JSTRING ? call->self : filter_list(call);
    lt_jvalue reversed = lt_jslice(call->vm, sequence, lt_jnone(), lt_jnone(), lt_jint(-1));
    if (call->self.kind != LT_JSTRING && call->self.kind != LT_JGENERATOR)
        reversed.kind = LT_JGENERATOR;
    return reversed;
}

static lt_jvalue filter_join(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    const lt_jlist *items = keys_of(vm, self_items(call), call->arg[1], lt_jbool(true));
    lt_jstr separator = lt_jto_str(vm, lt_jor(call->arg[0], lt_jundefined(NULL))), text = lt_jstr_of("");
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            lt_jstr_append(vm, &text, separator);
        lt_jstr_append(vm, &text, lt_jto_str(vm, lt_jlist_at(items, i)));
    }
    return lt_jstring(vm, text);
}

static lt_jvalue filter_sum(const lt_jcall *call) {
    const lt_jlist *items = keys_of(call->vm, self_items(call), call->arg[0], lt_jbool(true));
    lt_jvalue sum = lt_jor(call->arg[1], lt_jint(0));
    for (size_t i = 0; i < items->count; i++)
        sum = lt_joperate(call->vm, LT_JADD, sum, lt_jlist_at(items, i));
    return sum;
}

/* The variant is the operator by which one key beats another. */
static lt_jvalue filter_extreme(const lt_jcall *call) {
    const lt_jlist *items = self_items(call), *keys = keys_of(call->vm, items, call->arg[1], call->arg[0]);
    size_t best = 0;
    for (size_t i = 1; i < items->count; i++)
        if (lt_joperate(call->vm, (lt_joperator)call->variant, lt_jlist_at(keys, i), lt_jlist_at(keys, best))
                .integer)
            best = i;
    return items->count ? lt_jlist_at(items, best) : lt_jundefined(NULL);
}

static lt_jvalue filter_sort(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jvalue sorted = filter_list(call), paths = call->arg[2];
    /* "a,b" sorts by a and then by b. The sort is stable, so that is one pass for each, from the last. */
    for (bool more = true; more;) {
        size_t comma =
            paths.kind == LT_JSTRING ? lt_jstr_find_last(vm, *paths.string, lt_jstr_of(",")) : LT_JNOT_FOUND;
        more = comma != LT_JNOT_FOUND;
        lt_jvalue path = more ? lt_jstring(vm, lt_jstr_from(*paths.string, comma + 1)) : paths;
        sorted = lt_jsorted(vm, sorted.list, keys_of(vm, sorted.list, path, call->arg[1]),
                            lt_jtruth(call->arg[0]));
        if (more)
            paths = lt_jstring(vm, lt_jstr_slice(*paths.string, 0, comma));
    }
    return sorted;
}

static lt_jvalue filter_items(const lt_jcall *call) {
    if (call->self.kind == LT_JUNDEFINED)
        return lt_jlist_new(call->vm, LT_JGENERATOR);
    if (call->self.kind != LT_JDICT)
        lt_jmismatch(call->vm, "a dict", call->self);
    return (lt_jvalue){.kind = LT_JGENERATOR,
                       .list = lt_jdict_view(call->vm, call->self.dict, LT_JITEMS).list};
}

static lt_jvalue filter_dictsort(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jrequire_defined(vm, call->self);
    lt_jstr by = lt_jis_given(call->arg[1]) ? lt_jas_str(vm, call->arg[1]) : lt_jstr_of("key");
    if (!lt_jstr_is(by, "key") && !lt_jstr_is(by, "value"))
        lt_jfail(vm, "'dictsort' sorts by 'key' or by 'value'");
    const lt_jlist *items = filter_items(call).list;
    const lt_jlist *keys = keys_of(vm, items, lt_jint(lt_jstr_is(by, "value")), call->arg[0]);
    return lt_jsorted(vm, items, keys, lt_jtruth(call->arg[2]));
}

static lt_jvalue filter_unique(const lt_jcall *call) {
    const lt_jlist *items = self_items(call), *keys = keys_of(call->vm, items, call->arg[1], call->arg[0]);
    lt_jvalue unique = lt_jlist_new(call->vm, LT_JGENERATOR);
    lt_jdict seen = {0};
    for (size_t i = 0; i < items->count; i++) {
        lt_jdict_set(call->vm, &seen, lt_jlist_at(keys, i), lt_jnone());
        if (seen.count > unique.list->count)
            lt_jlist_push(call->vm, unique.list, lt_jlist_at(items, i));
    }
    return unique;
}

static lt_jvalue filter_batch(const lt_jcall *call) {
    const lt_jlist *items = self_items(call);
    int64_t size = lt_jas_int(call->vm, call->arg[0]);
    if (size < 1)
        lt_jfail(call->vm, "'batch' needs a size of 1 or more");
    lt_jvalue batches = lt_jlist_new(call->vm, LT_JGENERATOR);
    for (size_t at = 0; at < items->count; at += (size_t)size) {
        lt_jvalue batch =
            lt_jlist_slice(call->vm, LT_JLIST, items, at, LT_MIN(at + (size_t)size, items->count));
        while (lt_jis_given(call->arg[1]) && batch.list->count < (size_t)size)
            lt_jlist_push(call->vm, batch.list, call->arg[1]);
        lt_jlist_push(call->vm, batches.list, batch);
    }
    return batches;
}

/* A filter or test that an argument names, with the arguments after that one. */
typedef struct delegate {
    const lt_jbuiltin *builtin;
    lt_jarguments arguments;
} delegate;

static delegate delegate_at(const lt_jcall *call, size_t index, const lt_jbuiltin *(*find)(lt_jstr),
                            const char *noun) {
    const lt_jlist *positional = &call->all->positional;
    lt_jstr name = lt_jas_str(call->vm, lt_jlist_at(positional, index));
    const lt_jbuiltin *builtin = find(name);
    if (!builtin)
        lt_junsupported(call->vm, "the %s '%.*s'", noun, LT_JSHOW(name));
    lt_jlist rest = *lt_jlist_slice(call->vm, LT_JLIST, positional, index + 1, positional->count).list;
    return (delegate){builtin, {rest, call->all->keywords}};
}

static lt_jvalue keyword(const lt_jcall *call, const char *name) {
    return lt_jdict_get(call->vm, &call->all->keywords, lt_jstring(call->vm, lt_jstr_of(name)));
}

static lt_jvalue filter_map(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jvalue mapped = lt_jlist_new(vm, LT_JGENERATOR);
    if (!lt_jtruth(call->self))
        return mapped;
    lt_jvalue path = keyword(call, "attribute"), fallback = keyword(call, "default");
    delegate filter =
        call->all->positional.count ? delegate_at(call, 0, lt_jfind_filter, "filter") : (delegate){0};
    if (!filter.builtin && path.kind == LT_JABSENT)
        lt_jfail(vm, "'map' needs a filter or an attribute");
    const lt_jlist *items = self_items(call);
    for (size_t i = 0; i < items->count; i++) {
        lt_jvalue item = lt_jlist_at(items, i);
        lt_jlist_push(vm, mapped.list,
                      filter.builtin ? lt_jinvoke(vm, filter.builtin, item, &filter.arguments)
                                     : follow(vm, item, path, fallback));
    }
    return mapped;
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static lt_jvalue filter_select(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jvalue selected = lt_jlist_new(vm, LT_JGENERATOR);
    if (!lt_jtruth(call->self))
        return selected;
    const lt_jlist *positional = &call->all->positional, *items = self_items(call);
    size_t test_index = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (positional->count < test_index)
        lt_jfail(vm, "'selectattr' and 'rejectattr' need an attribute");
    lt_jvalue path = test_index ? lt_jlist_at(positional, 0) : lt_jabsent();
    delegate test =
        positional->count > test_index ? delegate_at(call, test_index, lt_jfind_test, "test") : (delegate){0};
    lt_jspend(vm, items->count);
    for (size_t i = 0; i < items->count; i++) {
        lt_jvalue item = lt_jlist_at(items, i), subject = follow(vm, item, path, lt_jabsent());
        bool passes =
            lt_jtruth(test.builtin ? lt_jinvoke(vm, test.builtin, subject, &test.arguments) : subject);
        if (passes != (bool)(call->variant & REJECT))
            lt_jlist_push(vm, selected.list, item);
    }
    return selected;
}

const lt_jbuiltin lt_jsequence_filters[] = {
    {"batch", filter_batch, "linecount fill_with?", 0},
    {"count", filter_length, "", 0},
    {"dictsort", filter_dictsort, "case_sensitive? by? reverse?", 0},
    {"first", filter_end_item, "", 0},
    {"items", filter_items, "", 0},
    {"join", filter_join, "d? attribute?", 0},
    {"last", filter_end_item, "", -1},
    {"length", filter_length, "", 0},
    {"list", filter_list, "", 0},
    {"map", filter_map, NULL, 0},
    {"max", filter_extreme, "case_sensitive? attribute?", LT_JGREATER},
    {"min", filter_extreme, "case_sensitive? attribute?", LT_JLESS},
    {"reject", filter_select, NULL, REJECT},
    {"rejectattr", filter_select, NULL, REJECT | BY_ATTRIBUTE},
    {"reverse", filter_reverse, "", 0},
    {"select", filter_select, NULL, 0},
    {"selectattr", filter_select, NULL, BY_ATTRIBUTE},
    {"sort", filter_sort, "reverse? case_sensitive? attribute?", 0},
    {"sum", filter_sum, "attribute? start?", 0},
    {"unique", filter_unique, "case_sensitive? attribute?", 0},
    {0}};
