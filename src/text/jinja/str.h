/* Immutable UTF-8 strings in which every byte has an origin. Offsets count bytes unless stated. */
#ifndef LT_TEXT_JINJA_STR_H
#define LT_TEXT_JINJA_STR_H

#include "text/jinja/vm.h"

#include <string.h>

/* A view, passed by value. Those made by concatenation lie in a store with free room around its used part:
 *
 *     [ free | used: any number of strings look at parts of this | free ]
 *
 * A string that ends where the used part ends is extended in place, which no other string can notice, and
 * likewise at the front. That keeps `ns.out = ns.out + x` linear, and makes a string its own builder. */
typedef struct lt_jstr {
    const char *bytes;      /* not NUL-terminated */
    const uint8_t *origins; /* [length], or NULL when all are 0 */
    size_t length;
    struct lt_jstr_store *store;
} lt_jstr;

/* For messages: printf("'%.*s'", LT_JSHOW(string)). */
#define LT_JSHOW(string) (int)LT_MIN((string).length, 400), (string).bytes

#define LT_JNOT_FOUND SIZE_MAX

/* Borrows `text`. */
static inline lt_jstr lt_jstr_of(const char *text) {
    return (lt_jstr){.bytes = text, .length = strlen(text)};
}

static inline lt_jstr lt_jstr_slice(lt_jstr text, size_t start, size_t end) {
    return (lt_jstr){text.bytes + start, text.origins ? text.origins + start : NULL, end - start, text.store};
}

static inline lt_jstr lt_jstr_from(lt_jstr text, size_t start) {
    return lt_jstr_slice(text, start, text.length);
}

static inline bool lt_jstr_equal(lt_jstr a, lt_jstr b) {
    return a.length == b.length &&
           (!a.length || (*a.bytes == *b.bytes && memcmp(a.bytes, b.bytes, a.length) == 0));
}

static inline bool lt_jstr_is(lt_jstr text, const char *word) {
    size_t same = 0;
    while (same < text.length && word[same] && text.bytes[same] == word[same])
        same++;
    return same == text.length && !word[same];
}

static inline bool lt_jstr_has_at(lt_jstr text, size_t at, lt_jstr part) {
    return at <= text.length && part.length <= text.length - at &&
           memcmp(text.bytes + at, part.bytes, part.length) == 0;
}

static inline uint8_t lt_jstr_origin(lt_jstr text, size_t at) {
    return text.origins ? text.origins[at] : 0;
}

lt_jstr lt_jstr_copy(lt_jvm *vm, const char *bytes, size_t length, uint8_t origin);
const char *lt_jstr_terminated(lt_jvm *vm, lt_jstr text);

/* Each replaces *text with a longer string. Other views of it are unaffected. */
void lt_jstr_append(lt_jvm *vm, lt_jstr *text, lt_jstr more);
void lt_jstr_append_bytes(lt_jvm *vm, lt_jstr *text, const char *bytes, size_t length, uint8_t origin);
void lt_jstr_append_code(lt_jvm *vm, lt_jstr *text, int32_t code, uint8_t origin);
void lt_jstr_puts(lt_jvm *vm, lt_jstr *text, const char *more);
void lt_jstr_repeat(lt_jvm *vm, lt_jstr *text, lt_jstr more, int64_t times);

/* The character at *at, which is moved past it. */
int32_t lt_jstr_next(lt_jstr text, size_t *at);
/* Where the character before `at` starts. */
size_t lt_jstr_previous(lt_jstr text, size_t at);
size_t lt_jstr_characters(lt_jvm *vm, lt_jstr text);
/* Where character `index` starts, counting from the end if negative. LT_JNOT_FOUND when out of range. */
size_t lt_jstr_offset(lt_jvm *vm, lt_jstr text, int64_t index);
/* As lt_jstr_offset, but an index out of range gives the nearer end, as in a slice. */
size_t lt_jstr_bound(lt_jvm *vm, lt_jstr text, int64_t index);

size_t lt_jstr_find(lt_jvm *vm, lt_jstr text, lt_jstr part, size_t from);
size_t lt_jstr_find_last(lt_jvm *vm, lt_jstr text, lt_jstr part);

bool lt_jis_space(int32_t code);

enum { LT_JLEFT = 1, LT_JRIGHT = 2, LT_JBOTH = 3 };

/* Removes `characters`, or white space if that is NULL, from the given sides. */
lt_jstr lt_jstr_strip(lt_jvm *vm, lt_jstr text, const lt_jstr *characters, int sides);

typedef enum lt_jcase {
    LT_JLOWER,
    LT_JUPPER,
    LT_JCAPITALIZE,
    LT_JTITLE,       /* Python's: a word starts after anything but a letter */
    LT_JTITLE_FILTER /* Jinja's: after a space, a hyphen or an opening bracket */
} lt_jcase;

lt_jstr lt_jstr_recase(lt_jvm *vm, lt_jstr text, lt_jcase style);
lt_jstr lt_jstr_escape_html(lt_jvm *vm, lt_jstr text);

/* Fills up to `width` characters. `align` is '<', '>' or '^'. */
lt_jstr lt_jstr_pad(lt_jvm *vm, lt_jstr text, int64_t width, char align, lt_jstr fill);

#endif
