/* Lists, dicts and sorting. */
#include "text/jinja/value.h"

#include <xxhash.h>

struct lt_jlist_store {
    size_t used, capacity;
    lt_jvalue items[];
};

lt_jvalue lt_jlist_new(lt_jvm *vm, lt_jkind kind) {
    return (lt_jvalue){.kind = kind, .list = LT_JNEW(vm, lt_jlist)};
}

static void narrow(lt_jlist *list, size_t start, size_t end) {
    if (list->items)
        list->items += start;
    else
        list->first = lt_jlist_at(list, start).integer;
    list->count = end - start;
}

lt_jvalue lt_jlist_slice(lt_jvm *vm, lt_jkind kind, const lt_jlist *list, size_t start, size_t end) {
    lt_jvalue slice = lt_jlist_new(vm, kind);
    *slice.list = *list;
    narrow(slice.list, start, end);
    return slice;
}

static void move_to_store(lt_jvm *vm, lt_jlist *list) {
    size_t capacity = 2 * list->count + 2;
    struct lt_jlist_store *store = lt_jalloc(vm, 1, sizeof *store + capacity * sizeof(lt_jvalue));
    store->capacity = capacity;
    for (; store->used < list->count; store->used++)
        store->items[store->used] = lt_jlist_at(list, store->used);
    list->items = store->items;
    list->store = store;
}

void lt_jlist_push(lt_jvm *vm, lt_jlist *list, lt_jvalue item) {
    const struct lt_jlist_store *store = list->store;
    if (!store || store->used == store->capacity || list->items + list->count != store->items + store->used)
        move_to_store(vm, list);
    list->store->items[list->store->used++] = item;
    list->count++;
}

void lt_jlist_extend(lt_jvm *vm, lt_jlist *list, const lt_jlist *more) {
    lt_jlist source = *more; /* a copy, since `more` may be `list` itself */
    for (size_t i = 0; i < source.count; i++)
        lt_jlist_push(vm, list, lt_jlist_at(&source, i));
}

void lt_jlist_remove(lt_jvm *vm, lt_jlist *list, size_t index) {
    lt_jlist after = *list;
    narrow(&after, index + 1, list->count);
    if (index == 0) {
        *list = after;
        return;
    }
    list->count = index;
    lt_jlist_extend(vm, list, &after);
}

size_t lt_jlist_find(lt_jvm *vm, const lt_jlist *list, lt_jvalue item) {
    for (size_t i = 0; i < list->count; i++)
        if (lt_jequal(vm, lt_jlist_at(list, i), item))
            return i;
    return LT_JNOT_FOUND;
}

lt_jvalue lt_jpair(lt_jvm *vm, lt_jvalue first, lt_jvalue second) {
    lt_jvalue pair = lt_jlist_new(vm, LT_JTUPLE);
    lt_jlist_push(vm, pair.list, first);
    lt_jlist_push(vm, pair.list, second);
    return pair;
}

enum { SMALL_DICT = 8 }; /* entries that a scan finds sooner than a hash would */

lt_jvalue lt_jdict_new(lt_jvm *vm, lt_jkind kind) {
    return (lt_jvalue){.kind = kind, .dict = LT_JNEW(vm, lt_jdict)};
}

/* Equal keys hash alike: 1, 1.0 and true are one key. */
static uint64_t hash_key(lt_jvm *vm, lt_jvalue key) {
    if (key.kind == LT_JSTRING) {
        lt_jspend_bytes(vm, key.string->length);
        return XXH3_64bits(key.string->bytes, key.string->length);
    }
    double number = lt_jis_number(key) ? lt_jas_float(vm, key) + 0.0 : 0; /* -0 + 0 is 0 */
    return XXH3_64bits(&number, sizeof number);
}

/* The slot that holds `key`, or the empty one where it belongs. */
static size_t *find_slot(lt_jvm *vm, const lt_jdict *dict, lt_jvalue key) {
    size_t slot_count = 2 * dict->capacity, at = hash_key(vm, key) % slot_count;
    while (dict->slots[at] && !lt_jequal(vm, dict->entries[dict->slots[at] - 1].key, key))
        at = (at + 1) % slot_count;
    return &dict->slots[at];
}

static void index_entries(lt_jvm *vm, lt_jdict *dict) {
    dict->slots = NULL;
    if (dict->capacity <= SMALL_DICT)
        return;
    dict->slots = lt_jalloc(vm, 2 * dict->capacity, sizeof *dict->slots);
    for (size_t i = 0; i < dict->count; i++)
        *find_slot(vm, dict, dict->entries[i].key) = i + 1;
}

static lt_jentry *find_entry(lt_jvm *vm, const lt_jdict *dict, lt_jvalue key) {
    if (dict->slots) {
        size_t slot = *find_slot(vm, dict, key);
        return slot ? &dict->entries[slot - 1] : NULL;
    }
    for (size_t i = 0; i < dict->count; i++) {
        lt_jvalue other = dict->entries[i].key;
        bool differs =
            key.kind == LT_JSTRING && other.kind == LT_JSTRING && other.string->length != key.string->length;
        if (!differs && lt_jequal(vm, other, key))
            return &dict->entries[i];
    }
    return NULL;
}

lt_jvalue lt_jdict_of(lt_jvm *vm, lt_jentry *entries, size_t count) {
    lt_jvalue dict = lt_jdict_new(vm, LT_JDICT);
    *dict.dict = (lt_jdict){.entries = entries, .count = count, .capacity = count};
    index_entries(vm, dict.dict);
    return dict;
}

lt_jvalue lt_jdict_get(lt_jvm *vm, const lt_jdict *dict, lt_jvalue key) {
    const lt_jentry *entry = find_entry(vm, dict, key);
    return entry ? entry->value : lt_jabsent();
}

void lt_jdict_set(lt_jvm *vm, lt_jdict *dict, lt_jvalue key, lt_jvalue value) {
    if (key.kind == LT_JLIST || key.kind == LT_JDICT)
        lt_jmismatch(vm, "a hashable key", key);
    lt_jentry *entry = find_entry(vm, dict, key);
    if (entry) {
        entry->value = value;
        return;
    }
    if (!dict->entries || dict->count == dict->capacity) {
        dict->entries = lt_jgrow(vm, dict->entries, dict->count, &dict->capacity, sizeof *dict->entries);
        index_entries(vm, dict);
    }
    dict->entries[dict->count++] = (lt_jentry){key, value};
    if (dict->slots)
        *find_slot(vm, dict, key) = dict->count;
}

lt_jvalue lt_jdict_remove(lt_jvm *vm, lt_jdict *dict, lt_jvalue key) {
    lt_jentry *entry = find_entry(vm, dict, key);
    if (!entry)
        return lt_jabsent();
    lt_jvalue value = entry->value;
    dict->count--;
    memmove(entry, entry + 1, (size_t)(dict->entries + dict->count - entry) * sizeof *entry);
    index_entries(vm, dict);
    return value;
}

void lt_jdict_update(lt_jvm *vm, lt_jdict *dict, lt_jvalue source) {
    if (source.kind == LT_JDICT) {
        for (size_t i = 0; i < source.dict->count; i++)
            lt_jdict_set(vm, dict, source.dict->entries[i].key, source.dict->entries[i].value);
        return;
    }
    const lt_jlist *pairs = lt_jiterate(vm, source);
    for (size_t i = 0; i < pairs->count; i++) {
        const lt_jlist *pair = lt_jiterate(vm, lt_jlist_at(pairs, i));
        if (pair->count != 2)
            lt_jfail(vm, "expected a key and a value, but item %zu has %zu parts", i, pair->count);
        lt_jdict_set(vm, dict, lt_jlist_at(pair, 0), lt_jlist_at(pair, 1));
    }
}

lt_jvalue lt_jdict_view(lt_jvm *vm, const lt_jdict *dict, lt_jview view) {
    lt_jvalue result = lt_jlist_new(vm, LT_JVIEW);
    for (size_t i = 0; i < dict->count; i++) {
        lt_jentry entry = dict->entries[i];
        lt_jlist_push(vm, result.list,
                      view == LT_JKEYS     ? entry.key
                      : view == LT_JVALUES ? entry.value
                                           : lt_jpair(vm, entry.key, entry.value));
    }
    return result;
}

/* Not qsort: a comparison can fail and jump out, which would leak qsort's own memory. */
static void merge_sort(lt_jvm *vm, lt_jentry *entries, lt_jentry *scratch, size_t count, bool reverse) {
    if (count < 2)
        return;
    size_t half = count / 2;
    merge_sort(vm, entries, scratch, half, reverse);
    merge_sort(vm, entries + half, scratch, count - half, reverse);
    memcpy(scratch, entries, half * sizeof *entries);
    for (size_t left = 0, right = half, out = 0; left < half; out++) {
        bool right_first = right < count && (reverse ? lt_jless(vm, scratch[left].key, entries[right].key)
                                                     : lt_jless(vm, entries[right].key, scratch[left].key));
        entries[out] = right_first ? entries[right++] : scratch[left++];
    }
}

lt_jvalue lt_jsorted(lt_jvm *vm, const lt_jlist *items, const lt_jlist *keys, bool reverse) {
    size_t count = items->count;
    lt_jentry *entries = lt_jalloc(vm, count + count / 2, sizeof *entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = (lt_jentry){lt_jlist_at(keys, i), lt_jlist_at(items, i)};
    merge_sort(vm, entries, entries + count, count, reverse);
    lt_jvalue sorted = lt_jlist_new(vm, LT_JLIST);
    for (size_t i = 0; i < count; i++)
        lt_jlist_push(vm, sorted.list, entries[i].value);
    return sorted;
}
