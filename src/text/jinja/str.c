#include "text/jinja/str.h"

#include <utf8proc.h>

struct lt_jstr_store {
    size_t head, tail, capacity; /* [head, tail) is in use */
    char bytes[];                /* [capacity], then as many origins */
};

static uint8_t *store_origins(struct lt_jstr_store *store) {
    return (uint8_t *)store->bytes + store->capacity;
}

static lt_jstr store_view(struct lt_jstr_store *store, size_t start, size_t length) {
    return (lt_jstr){store->bytes + start, store_origins(store) + start, length, store};
}

/* Free room is zeroed, so text without origins need not write any. */
static void store_write(lt_jvm *vm, struct lt_jstr_store *store, size_t at, lt_jstr text) {
    lt_jspend_bytes(vm, text.length);
    memcpy(store->bytes + at, text.bytes, text.length);
    if (text.origins)
        memcpy(store_origins(store) + at, text.origins, text.length);
}

/* A copy of `text` with `before` and `after` free bytes around it. */
static lt_jstr move_to_store(lt_jvm *vm, lt_jstr text, size_t before, size_t after) {
    size_t capacity = before + text.length + after;
    struct lt_jstr_store *store = lt_jalloc(vm, 1, sizeof *store + 2 * capacity);
    store->head = before;
    store->tail = before + text.length;
    store->capacity = capacity;
    store_write(vm, store, before, text);
    return store_view(store, before, text.length);
}

static bool has_room_after(lt_jstr text, size_t length) {
    const struct lt_jstr_store *store = text.store;
    return store && text.bytes + text.length == store->bytes + store->tail &&
           length <= store->capacity - store->tail;
}

static bool has_room_before(lt_jstr text, size_t length) {
    return text.bytes == text.store->bytes + text.store->head && length <= text.store->head;
}

/* Copies `more` behind *text, and returns the origins of the copy. */
static uint8_t *extend(lt_jvm *vm, lt_jstr *text, lt_jstr more) {
    if (!has_room_after(*text, more.length))
        *text = move_to_store(vm, *text, 0, more.length + text->length + 32);
    struct lt_jstr_store *store = text->store;
    size_t at = store->tail;
    store_write(vm, store, at, more);
    store->tail += more.length;
    text->length += more.length;
    return store_origins(store) + at;
}

static lt_jstr prepend(lt_jvm *vm, lt_jstr front, lt_jstr text) {
    if (!has_room_before(text, front.length))
        text = move_to_store(vm, text, front.length + text.length / 2, text.length / 2);
    struct lt_jstr_store *store = text.store;
    store->head -= front.length;
    store_write(vm, store, store->head, front);
    return store_view(store, store->head, front.length + text.length);
}

void lt_jstr_append(lt_jvm *vm, lt_jstr *text, lt_jstr more) {
    if (!more.length)
        return;
    if (!text->length)
        *text = more;
    else if (more.store && more.length > text->length && !has_room_after(*text, more.length))
        *text = prepend(vm, *text, more);
    else
        extend(vm, text, more);
}

void lt_jstr_append_bytes(lt_jvm *vm, lt_jstr *text, const char *bytes, size_t length, uint8_t origin) {
    memset(extend(vm, text, (lt_jstr){.bytes = bytes, .length = length}), origin, length);
}

void lt_jstr_append_code(lt_jvm *vm, lt_jstr *text, int32_t code, uint8_t origin) {
    utf8proc_uint8_t bytes[4];
    size_t length = (size_t)utf8proc_encode_char(code, bytes);
    lt_jstr_append_bytes(vm, text, (const char *)bytes, length, origin);
}

void lt_jstr_puts(lt_jvm *vm, lt_jstr *text, const char *more) {
    lt_jstr_append_bytes(vm, text, more, strlen(more), 0);
}

void lt_jstr_repeat(lt_jvm *vm, lt_jstr *text, lt_jstr more, int64_t times) {
    for (int64_t i = 0; i < times && more.length; i++)
        extend(vm, text, more);
}

lt_jstr lt_jstr_copy(lt_jvm *vm, const char *bytes, size_t length, uint8_t origin) {
    lt_jstr copy = {.bytes = memcpy(lt_jalloc(vm, length, 1), bytes, length), .length = length};
    if (origin)
        copy.origins = memset(lt_jalloc(vm, length, 1), origin, length);
    return copy;
}

const char *lt_jstr_terminated(lt_jvm *vm, lt_jstr text) {
    return memcpy(lt_jalloc(vm, text.length + 1, 1), text.bytes, text.length);
}

static bool continues_character(char byte) {
    return ((unsigned char)byte & 0xc0) == 0x80;
}

int32_t lt_jstr_next(lt_jstr text, size_t *at) {
    size_t start = (*at)++;
    while (*at < text.length && continues_character(text.bytes[*at]))
        ++*at;
    int32_t code = (unsigned char)text.bytes[start];
    if (code >= 0x80 && utf8proc_iterate((const utf8proc_uint8_t *)text.bytes + start,
                                         (utf8proc_ssize_t)(*at - start), &code) < 0)
        return 0xfffd;
    return code;
}

size_t lt_jstr_previous(lt_jstr text, size_t at) {
    do
        at--;
    while (at > 0 && continues_character(text.bytes[at]));
    return at;
}

size_t lt_jstr_characters(lt_jvm *vm, lt_jstr text) {
    lt_jspend_bytes(vm, text.length);
    size_t count = text.length > 0;
    for (size_t i = 1; i < text.length; i++)
        count += !continues_character(text.bytes[i]);
    return count;
}

size_t lt_jstr_offset(lt_jvm *vm, lt_jstr text, int64_t index) {
    bool backwards = index < 0;
    size_t at = backwards ? text.length : 0;
    for (; index > 0 && at < text.length; index--)
        lt_jstr_next(text, &at);
    for (; index < 0 && at > 0; index++)
        at = lt_jstr_previous(text, at);
    lt_jspend(vm, (backwards ? text.length - at : at) / 4);
    return index == 0 && at < text.length ? at : LT_JNOT_FOUND;
}

size_t lt_jstr_bound(lt_jvm *vm, lt_jstr text, int64_t index) {
    size_t at = lt_jstr_offset(vm, text, index);
    return at != LT_JNOT_FOUND ? at : index < 0 ? 0 : text.length;
}

size_t lt_jstr_find(lt_jvm *vm, lt_jstr text, lt_jstr part, size_t from) {
    const char *found = memmem(text.bytes + from, text.length - from, part.bytes, part.length);
    size_t at = found ? (size_t)(found - text.bytes) : text.length;
    lt_jspend_bytes(vm, at - from + part.length);
    return found ? at : LT_JNOT_FOUND;
}

size_t lt_jstr_find_last(lt_jvm *vm, lt_jstr text, lt_jstr part) {
    if (!part.length)
        return text.length;
    for (size_t end = text.length; end > 0;) {
        const char *first = memrchr(text.bytes, part.bytes[0], end);
        size_t at = first ? (size_t)(first - text.bytes) : 0;
        lt_jspend_bytes(vm, end - at + part.length);
        if (lt_jstr_has_at(text, at, part))
            return at;
        end = at;
    }
    return LT_JNOT_FOUND;
}

bool lt_jis_space(int32_t code) {
    if (code <= 0x85)
        return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85;
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

static bool is_stripped(lt_jvm *vm, lt_jstr text, size_t at, const lt_jstr *characters) {
    lt_jspend(vm, 1);
    size_t end = at;
    int32_t code = lt_jstr_next(text, &end);
    return characters ? lt_jstr_find(vm, *characters, lt_jstr_slice(text, at, end), 0) != LT_JNOT_FOUND
                      : lt_jis_space(code);
}

lt_jstr lt_jstr_strip(lt_jvm *vm, lt_jstr text, const lt_jstr *characters, int sides) {
    size_t start = 0;
    while ((sides & LT_JLEFT) && start < text.length && is_stripped(vm, text, start, characters))
        lt_jstr_next(text, &start);
    text = lt_jstr_from(text, start);
    while ((sides & LT_JRIGHT) && text.length) {
        size_t last = lt_jstr_previous(text, text.length);
        if (!is_stripped(vm, text, last, characters))
            break;
        text.length = last;
    }
    return text;
}

size_t lt_jinja_trimmed_length(const char *text, size_t length) {
    lt_jvm unlimited = {.limits.steps = INT64_MAX}; /* stripping allocates nothing, so it cannot fail */
    return lt_jstr_strip(&unlimited, (lt_jstr){.bytes = text, .length = length}, NULL, LT_JRIGHT).length;
}

static bool is_cased(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* `previous` is -1 at the start. */
static bool wants_capital(lt_jcase style, int32_t previous) {
    if (style == LT_JLOWER || style == LT_JUPPER)
        return style == LT_JUPPER;
    if (previous < 0 || style == LT_JCAPITALIZE)
        return previous < 0;
    if (style == LT_JTITLE)
        return !is_cased(previous);
    return lt_jis_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
}

lt_jstr lt_jstr_recase(lt_jvm *vm, lt_jstr text, lt_jcase style) {
    enum { SHARP_S = 0xdf, CAPITAL_SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };
    lt_jstr result = lt_jstr_of("");
    int32_t previous = -1;
    for (size_t at = 0; at < text.length;) {
        uint8_t origin = lt_jstr_origin(text, at);
        int32_t code = lt_jstr_next(text, &at);
        bool capital = wants_capital(style, previous);
        size_t ahead = at;
        if (capital && code == SHARP_S)
            lt_jstr_append_bytes(vm, &result, style == LT_JUPPER ? "SS" : "Ss", 2, origin);
        else if (!capital && code == CAPITAL_SIGMA && is_cased(previous) &&
                 (at == text.length || !is_cased(lt_jstr_next(text, &ahead))))
            lt_jstr_append_code(vm, &result, FINAL_SIGMA, origin);
        else
            lt_jstr_append_code(vm, &result, capital ? utf8proc_toupper(code) : utf8proc_tolower(code),
                                origin);
        previous = code;
    }
    return result;
}

lt_jstr lt_jstr_escape_html(lt_jvm *vm, lt_jstr text) {
    static const char *const entities[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    lt_jstr result = lt_jstr_of("");
    for (size_t at = 0; at < text.length; at++) {
        const char *entity = entities[(unsigned char)text.bytes[at]];
        lt_jstr_append_bytes(vm, &result, entity ? entity : text.bytes + at, entity ? strlen(entity) : 1,
                             lt_jstr_origin(text, at));
    }
    return result;
}

lt_jstr lt_jstr_pad(lt_jvm *vm, lt_jstr text, int64_t width, char align, lt_jstr fill) {
    int64_t missing = LT_MAX(width, 0) - (int64_t)lt_jstr_characters(vm, text);
    int64_t before = align == '>' ? missing : align == '^' ? missing / 2 : 0;
    lt_jstr result = lt_jstr_of("");
    lt_jstr_repeat(vm, &result, fill, before);
    lt_jstr_append(vm, &result, text);
    lt_jstr_repeat(vm, &result, fill, missing - before);
    return result;
}
