/* The methods of Python's str. Those that are filters too take any value, as text. */
#include "text/jinja/builtins.h"

#include <utf8proc.h>

static lt_jstr self_text(const lt_jcall *call) {
    return lt_jto_str(call->vm, call->self);
}

static lt_jstr text_argument(const lt_jcall *call, int index) {
    return lt_jas_str(call->vm, call->arg[index]);
}

/* How many times to split or replace: without end if the argument is missing or negative. */
static uint64_t limit_argument(const lt_jcall *call, int index) {
    return lt_jis_given(call->arg[index]) ? (uint64_t)lt_jas_int(call->vm, call->arg[index]) : UINT64_MAX;
}

/* The part of the string that the arguments (_, start, end) select. */
static lt_jstr window(const lt_jcall *call) {
    if (!lt_jis_given(call->arg[1]) && !lt_jis_given(call->arg[2]))
        return self_text(call);
    return *lt_jslice(call->vm, call->self, call->arg[1], call->arg[2], lt_jnone()).string;
}

static void push_text(lt_jvm *vm, lt_jlist *list, lt_jstr text) {
    lt_jlist_push(vm, list, lt_jstring(vm, text));
}

static size_t find_from_side(lt_jvm *vm, lt_jstr text, lt_jstr part, int side) {
    return side == LT_JLEFT ? lt_jstr_find(vm, text, part, 0) : lt_jstr_find_last(vm, text, part);
}

lt_jvalue lt_jstring_strip(const lt_jcall *call) {
    lt_jstr characters = lt_jis_given(call->arg[0]) ? text_argument(call, 0) : lt_jstr_of("");
    return lt_jstring(call->vm,
                      lt_jstr_strip(call->vm, self_text(call),
                                    lt_jis_given(call->arg[0]) ? &characters : NULL, call->variant));
}

lt_jvalue lt_jstring_recase(const lt_jcall *call) {
    return lt_jstring(call->vm, lt_jstr_recase(call->vm, self_text(call), (lt_jcase)call->variant));
}

lt_jvalue lt_jstring_replace(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jstr text = self_text(call), old = lt_jto_str(vm, call->arg[0]), new = lt_jto_str(vm, call->arg[1]);
    lt_jstr result = lt_jstr_of("");
    size_t copied = 0, from = 0;
    for (uint64_t left = limit_argument(call, 2); left > 0; left--) {
        size_t at = lt_jstr_find(vm, text, old, from);
        if (at == LT_JNOT_FOUND)
            break;
        lt_jstr_append(vm, &result, lt_jstr_slice(text, copied, at));
        lt_jstr_append(vm, &result, new);
        from = copied = at + old.length;
        if (at == text.length)
            break;
        if (!old.length) /* the empty string lies before every character */
            lt_jstr_next(text, &from);
    }
    lt_jstr_append(vm, &result, lt_jstr_from(text, copied));
    return lt_jstring(vm, result);
}

static bool has_affix(lt_jvm *vm, lt_jstr text, lt_jstr affix, int side) {
    lt_jspend_bytes(vm, affix.length);
    return lt_jstr_has_at(text, side == LT_JLEFT ? 0 : text.length - LT_MIN(affix.length, text.length),
                          affix);
}

static lt_jvalue starts_or_ends_with(const lt_jcall *call) {
    lt_jstr text = window(call);
    lt_jlist single = {.items = call->arg, .count = 1};
    const lt_jlist *affixes = call->arg[0].kind == LT_JTUPLE ? call->arg[0].list : &single;
    for (size_t i = 0; i < affixes->count; i++)
        if (has_affix(call->vm, text, lt_jas_str(call->vm, lt_jlist_at(affixes, i)), call->variant))
            return lt_jbool(true);
    return lt_jbool(false);
}

static lt_jvalue remove_affix(const lt_jcall *call) {
    lt_jstr text = self_text(call), affix = text_argument(call, 0);
    if (!has_affix(call->vm, text, affix, call->variant))
        return call->self;
    return lt_jstring(call->vm, call->variant == LT_JLEFT
                                    ? lt_jstr_from(text, affix.length)
                                    : lt_jstr_slice(text, 0, text.length - affix.length));
}

static lt_jvalue find(const lt_jcall *call) {
    lt_jstr text = self_text(call), part = window(call);
    size_t at = find_from_side(call->vm, part, text_argument(call, 0), call->variant);
    if (at == LT_JNOT_FOUND)
        return lt_jint(-1);
    text.length = (size_t)(part.bytes - text.bytes) + at;
    return lt_jint((int64_t)lt_jstr_characters(call->vm, text));
}

static lt_jvalue index_of(const lt_jcall *call) {
    lt_jvalue index = find(call);
    if (index.integer < 0)
        lt_jfail(call->vm, "'index' did not find its substring");
    return index;
}

static lt_jvalue count(const lt_jcall *call) {
    lt_jstr text = window(call), part = text_argument(call, 0);
    if (!part.length)
        return lt_jint((int64_t)lt_jstr_characters(call->vm, text) + 1);
    int64_t found = 0;
    for (size_t at = 0; (at = lt_jstr_find(call->vm, text, part, at)) != LT_JNOT_FOUND; at += part.length)
        found++;
    return lt_jint(found);
}

/* The first white space character from the given side; empty if there is none. */
static lt_jstr find_space(lt_jvm *vm, lt_jstr text, int side) {
    for (size_t seen = 0; seen < text.length;) {
        lt_jspend(vm, 1);
        size_t start = side == LT_JLEFT ? seen : lt_jstr_previous(text, text.length - seen), end = start;
        if (lt_jis_space(lt_jstr_next(text, &end)))
            return lt_jstr_slice(text, start, end);
        seen += end - start;
    }
    return lt_jstr_of("");
}

/* Cuts `text` in two at the first `separator` from the given side, which is white space if it is none. */
static bool cut(lt_jvm *vm, lt_jstr text, lt_jvalue separator, int side, lt_jstr parts[3]) {
    size_t start, length;
    if (lt_jis_given(separator)) {
        length = lt_jas_str(vm, separator).length;
        if (!length)
            lt_jfail(vm, "a separator cannot be empty");
        start = find_from_side(vm, text, *separator.string, side);
    } else {
        lt_jstr space = find_space(vm, text, side);
        length = space.length;
        start = length ? (size_t)(space.bytes - text.bytes) : LT_JNOT_FOUND;
    }
    if (start == LT_JNOT_FOUND)
        return false;
    parts[0] = lt_jstr_slice(text, 0, start);
    parts[1] = lt_jstr_slice(text, start, start + length);
    parts[2] = lt_jstr_from(text, start + length);
    return true;
}

static lt_jvalue split(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    int side = call->variant, near = side == LT_JLEFT ? 0 : 2;
    bool on_space = !lt_jis_given(call->arg[0]);
    lt_jvalue pieces = lt_jlist_new(vm, LT_JLIST);
    lt_jstr rest = self_text(call), parts[3];
    for (uint64_t left = limit_argument(call, 1);; left--) {
        if (on_space)
            rest = lt_jstr_strip(vm, rest, NULL, side);
        if (left == 0 || !cut(vm, rest, call->arg[0], side, parts))
            break;
        push_text(vm, pieces.list, parts[near]);
        rest = parts[2 - near];
    }
    if (rest.length || !on_space)
        push_text(vm, pieces.list, rest);
    return side == LT_JLEFT ? pieces : lt_jslice(vm, pieces, lt_jnone(), lt_jnone(), lt_jint(-1));
}

static lt_jvalue partition(const lt_jcall *call) {
    lt_jstr parts[3] = {lt_jstr_of(""), lt_jstr_of(""), lt_jstr_of("")};
    if (!cut(call->vm, self_text(call), call->arg[0], call->variant, parts))
        parts[call->variant == LT_JLEFT ? 0 : 2] = self_text(call);
    lt_jvalue tuple = lt_jlist_new(call->vm, LT_JTUPLE);
    for (int i = 0; i < 3; i++)
        push_text(call->vm, tuple.list, parts[i]);
    return tuple;
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

const lt_jlist *lt_jsplit_lines(lt_jvm *vm, lt_jstr text, bool keep_ends) {
    lt_jspend(vm, text.length / 4);
    lt_jlist *lines = LT_JNEW(vm, lt_jlist);
    size_t start = 0;
    for (size_t at = 0; at < text.length;) {
        size_t end = at;
        if (!ends_line(lt_jstr_next(text, &at)))
            continue;
        at += lt_jstr_has_at(text, end, lt_jstr_of("\r\n"));
        push_text(vm, lines, lt_jstr_slice(text, start, keep_ends ? at : end));
        start = at;
    }
    if (start < text.length)
        push_text(vm, lines, lt_jstr_from(text, start));
    return lines;
}

static lt_jvalue splitlines(const lt_jcall *call) {
    const lt_jlist *lines = lt_jsplit_lines(call->vm, self_text(call), lt_jtruth(call->arg[0]));
    return lt_jlist_slice(call->vm, LT_JLIST, lines, 0, lines->count);
}

static lt_jvalue join(const lt_jcall *call) {
    const lt_jlist *items = lt_jiterate(call->vm, call->arg[0]);
    lt_jspend(call->vm, items->count);
    lt_jstr result = lt_jstr_of("");
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            lt_jstr_append(call->vm, &result, self_text(call));
        lt_jstr_append(call->vm, &result, lt_jas_str(call->vm, lt_jlist_at(items, i)));
    }
    return lt_jstring(call->vm, result);
}

static lt_jvalue format(const lt_jcall *call) {
    return lt_jstring(
        call->vm, lt_jformat_braces(call->vm, self_text(call), &call->all->positional, &call->all->keywords));
}

static lt_jstr fill_argument(const lt_jcall *call) {
    return lt_jis_given(call->arg[1]) ? text_argument(call, 1) : lt_jstr_of(" ");
}

static lt_jvalue justify(const lt_jcall *call) {
    int64_t width = lt_jas_int(call->vm, call->arg[0]);
    return lt_jstring(
        call->vm, lt_jstr_pad(call->vm, self_text(call), width, (char)call->variant, fill_argument(call)));
}

/* When the padding is uneven, Python puts the extra character on the left if the width is odd. */
lt_jvalue lt_jstring_center(const lt_jcall *call) {
    int64_t width = lt_jas_int(call->vm, lt_jor(call->arg[0], lt_jint(80)));
    lt_jstr text = lt_jstr_pad(call->vm, self_text(call), width - (width & 1), '^', fill_argument(call));
    return lt_jstring(call->vm, lt_jstr_pad(call->vm, text, width, '>', fill_argument(call)));
}

static lt_jvalue zfill(const lt_jcall *call) {
    lt_jstr text = self_text(call);
    lt_jstr result = lt_jstr_slice(text, 0, text.length && (text.bytes[0] == '-' || text.bytes[0] == '+'));
    int64_t width = lt_jas_int(call->vm, call->arg[0]);
    lt_jstr digits = lt_jstr_pad(call->vm, lt_jstr_from(text, result.length),
                                 LT_MAX(width, 0) - (int64_t)result.length, '>', lt_jstr_of("0"));
    lt_jstr_append(call->vm, &result, digits);
    return lt_jstring(call->vm, result);
}

/* Sets of Unicode categories, one bit each, and a bit for white space. */
enum {
    UPPER = 1 << UTF8PROC_CATEGORY_LU,
    LOWER = 1 << UTF8PROC_CATEGORY_LL,
    CASED = UPPER | LOWER | 1 << UTF8PROC_CATEGORY_LT,
    LETTER = CASED | 1 << UTF8PROC_CATEGORY_LM | 1 << UTF8PROC_CATEGORY_LO,
    DIGIT = 1 << UTF8PROC_CATEGORY_ND,
    NUMBER = DIGIT | 1 << UTF8PROC_CATEGORY_NL | 1 << UTF8PROC_CATEGORY_NO,
    SPACE = 1 << (UTF8PROC_CATEGORY_CO + 1)
};

static int categories_in(lt_jvm *vm, lt_jstr text) {
    lt_jspend(vm, text.length);
    int set = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t code = lt_jstr_next(text, &at);
        set |= lt_jis_space(code) ? SPACE : 1 << utf8proc_category(code);
    }
    return set;
}

static lt_jvalue consists_of(const lt_jcall *call) {
    int set = categories_in(call->vm, self_text(call));
    return lt_jbool(set && !(set & ~call->variant));
}

lt_jvalue lt_jstring_has_case(const lt_jcall *call) {
    return lt_jbool((categories_in(call->vm, self_text(call)) & CASED) ==
                    (call->variant == LT_JLOWER ? LOWER : UPPER));
}

const lt_jbuiltin lt_jstring_methods[] = {{"capitalize", lt_jstring_recase, "", LT_JCAPITALIZE},
                                          {"center", lt_jstring_center, "width fillchar?", 0},
                                          {"count", count, "sub start? end?", 0},
                                          {"endswith", starts_or_ends_with, "suffix start? end?", LT_JRIGHT},
                                          {"find", find, "sub start? end?", LT_JLEFT},
                                          {"format", format, NULL, 0},
                                          {"index", index_of, "sub start? end?", LT_JLEFT},
                                          {"isalnum", consists_of, "", LETTER | NUMBER},
                                          {"isalpha", consists_of, "", LETTER},
                                          {"isdecimal", consists_of, "", DIGIT},
                                          {"isdigit", consists_of, "", DIGIT},
                                          {"islower", lt_jstring_has_case, "", LT_JLOWER},
                                          {"isnumeric", consists_of, "", NUMBER},
                                          {"isspace", consists_of, "", SPACE},
                                          {"isupper", lt_jstring_has_case, "", LT_JUPPER},
                                          {"join", join, "iterable", 0},
                                          {"ljust", justify, "width fillchar?", '<'},
                                          {"lower", lt_jstring_recase, "", LT_JLOWER},
                                          {"lstrip", lt_jstring_strip, "chars?", LT_JLEFT},
                                          {"partition", partition, "sep", LT_JLEFT},
                                          {"removeprefix", remove_affix, "prefix", LT_JLEFT},
                                          {"removesuffix", remove_affix, "suffix", LT_JRIGHT},
                                          {"replace", lt_jstring_replace, "old new count?", 0},
                                          {"rfind", find, "sub start? end?", LT_JRIGHT},
                                          {"rindex", index_of, "sub start? end?", LT_JRIGHT},
                                          {"rjust", justify, "width fillchar?", '>'},
                                          {"rpartition", partition, "sep", LT_JRIGHT},
                                          {"rsplit", split, "sep? maxsplit?", LT_JRIGHT},
                                          {"rstrip", lt_jstring_strip, "chars?", LT_JRIGHT},
                                          {"split", split, "sep? maxsplit?", LT_JLEFT},
                                          {"splitlines", splitlines, "keepends?", 0},
                                          {"startswith", starts_or_ends_with, "prefix start? end?", LT_JLEFT},
                                          {"strip", lt_jstring_strip, "chars?", LT_JBOTH},
                                          {"title", lt_jstring_recase, "", LT_JTITLE},
                                          {"upper", lt_jstring_recase, "", LT_JUPPER},
                                          {"zfill", zfill, "width", 0},
                                          {0}};
