/* Python's str, repr and json.dumps. The last two are one walk with different spellings. */
#include "text/jinja/value.h"

#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct printer {
    lt_jvm *vm;
    lt_jstr text;
    const lt_jjson_style *style;
    bool json; /* json.dumps, as opposed to repr */
    int level; /* the level of indentation */
} printer;

static void print_value(printer *p, lt_jvalue value);

static void put(printer *p, const char *text) {
    lt_jstr_puts(p->vm, &p->text, text);
}

/* Writes "D.DDDe+XX", and returns whether that reads back as `real`. Doubles lie closer together below a
 * power of two than above it, so there the next decimal up can do so when the nearest does not. */
static bool round_trips(double real, int decimals, char *text, size_t size) {
    snprintf(text, size, "%.*e", decimals, real);
    char *last_digit = strchr(text, 'e') - 1;
    if (fabs(strtod(text, NULL)) < fabs(real) && *last_digit != '9')
        ++*last_digit;
    return strtod(text, NULL) == real;
}

/* The fewest digits that read back as the same double, laid out as Python does. */
static void print_finite(printer *p, double real) {
    char text[40];
    int decimals = 0;
    while (!round_trips(real, decimals, text, sizeof text) && decimals < 16)
        decimals++;
    lt_jspend(p->vm, 32 * (size_t)(decimals + 1));
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", LT_MAX(decimals - exponent, 1), real);
    put(p, text);
}

static void print_float(printer *p, double real) {
    if (isfinite(real))
        print_finite(p, real);
    else if (isnan(real))
        put(p, p->json ? "NaN" : "nan");
    else if (real < 0)
        put(p, p->json ? "-Infinity" : "-inf");
    else
        put(p, p->json ? "Infinity" : "inf");
}

static void print_integer(printer *p, int64_t integer) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, integer);
    put(p, text);
}

static bool is_printable(int32_t code) {
    if (code < 0x80)
        return code >= ' ' && code != 0x7f;
    utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static bool needs_escape(const printer *p, int32_t code, char quote) {
    if (code < ' ' || code == quote || code == '\\')
        return true;
    return p->json ? p->style->ensure_ascii && code > '~' : !is_printable(code);
}

static void print_escape(printer *p, int32_t code, uint8_t origin) {
    static const char letters[0x80] = {['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n',  ['\r'] = 'r',
                                       ['\t'] = 't', ['"'] = '"',  ['\''] = '\'', ['\\'] = '\\'};
    unsigned point = (unsigned)code;
    char text[24];
    if (point < sizeof letters && letters[point] && (p->json || (code != '\b' && code != '\f')))
        memcpy(text, (char[]){'\\', letters[point], 0}, 3);
    else if (point > 0xffff && p->json)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xd7c0 + (point >> 10), 0xdc00 + (point & 0x3ff));
    else if (point > 0xffff)
        snprintf(text, sizeof text, "\\U%08x", point);
    else if (point > 0xff || p->json)
        snprintf(text, sizeof text, "\\u%04x", point);
    else
        snprintf(text, sizeof text, "\\x%02x", point);
    lt_jstr_append_bytes(p->vm, &p->text, text, strlen(text), origin);
}

static void print_string(printer *p, lt_jstr text) {
    bool double_quoted =
        p->json || (memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length));
    const char *quote = double_quoted ? "\"" : "'";
    put(p, quote);
    size_t plain = 0; /* where the run without escapes began */
    bool skips_ascii = p->json && !p->style->ensure_ascii;
    for (size_t at = 0; at < text.length;) {
        at += skips_ascii ? lt_json_plain_ascii(text.bytes + at, text.length - at - 1) : 0;
        size_t start = at;
        int32_t code = lt_jstr_next(text, &at);
        if (!needs_escape(p, code, *quote))
            continue;
        lt_jstr_append(p->vm, &p->text, lt_jstr_slice(text, plain, start));
        print_escape(p, code, lt_jstr_origin(text, start));
        plain = at;
    }
    lt_jstr_append(p->vm, &p->text, lt_jstr_from(text, plain));
    put(p, quote);
}

static void break_line(printer *p) {
    if (!p->style->indent)
        return;
    put(p, "\n");
    lt_jstr_repeat(p->vm, &p->text, *p->style->indent, p->level);
}

/* JSON has only strings for keys, so a number, a boolean or none is put in quotes. */
static void print_key(printer *p, lt_jvalue key) {
    if (p->json && key.kind > LT_JSTRING)
        lt_jmismatch(p->vm, "a key that JSON can hold", key);
    const char *quote = p->json && key.kind != LT_JSTRING ? "\"" : "";
    put(p, quote);
    print_value(p, key);
    put(p, quote);
    lt_jstr_append(p->vm, &p->text, p->style->key_separator);
}

/* With a `dict`, the items are its keys. */
static void print_items(printer *p, const char *open, const lt_jlist *items, const lt_jdict *dict,
                        const char *close) {
    put(p, open);
    p->level++;
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            lt_jstr_append(p->vm, &p->text, p->style->item_separator);
        break_line(p);
        lt_jvalue item = lt_jlist_at(items, i);
        if (dict)
            print_key(p, item);
        print_value(p, dict ? lt_jdict_get(p->vm, dict, item) : item);
    }
    p->level--;
    if (items->count)
        break_line(p);
    put(p, close);
}

static void print_dict(printer *p, const char *open, const lt_jdict *dict, const char *close) {
    const lt_jlist *keys = lt_jdict_view(p->vm, dict, LT_JKEYS).list;
    print_items(p, open, p->style->sort_keys ? lt_jsorted(p->vm, keys, keys, false).list : keys, dict, close);
}

static void print_python_only(printer *p, lt_jvalue value) {
    if (p->json)
        lt_jmismatch(p->vm, "a value that JSON can hold", value);
    if (value.kind == LT_JUNDEFINED)
        put(p, "Undefined");
    else if (value.kind == LT_JTUPLE)
        print_items(p, "(", value.list, NULL, value.list->count == 1 ? ",)" : ")");
    else if (value.kind == LT_JNAMESPACE)
        print_dict(p, "<Namespace {", value.dict, "}>");
    else
        lt_junsupported(p->vm, "printing %s", lt_jtype_name(value));
}

static void print_value(printer *p, lt_jvalue value) {
    lt_jenter(p->vm);
    if (value.kind == LT_JNONE)
        put(p, p->json ? "null" : "None");
    else if (value.kind == LT_JBOOL && value.integer)
        put(p, p->json ? "true" : "True");
    else if (value.kind == LT_JBOOL)
        put(p, p->json ? "false" : "False");
    else if (value.kind == LT_JINT)
        print_integer(p, value.integer);
    else if (value.kind == LT_JHUGE)
        put(p, value.digits);
    else if (value.kind == LT_JFLOAT)
        print_float(p, value.real);
    else if (value.kind == LT_JSTRING)
        print_string(p, *value.string);
    else if (value.kind == LT_JLIST || (value.kind == LT_JTUPLE && p->json))
        print_items(p, "[", value.list, NULL, "]");
    else if (value.kind == LT_JDICT)
        print_dict(p, "{", value.dict, "}");
    else
        print_python_only(p, value);
    lt_jleave(p->vm);
}

lt_jstr lt_jto_json(lt_jvm *vm, lt_jvalue value, const lt_jjson_style *style) {
    printer p = {.vm = vm, .text = lt_jstr_of(""), .style = style, .json = true};
    print_value(&p, value);
    return p.text;
}

lt_jstr lt_jto_repr(lt_jvm *vm, lt_jvalue value) {
    lt_jjson_style style = {.item_separator = lt_jstr_of(", "), .key_separator = lt_jstr_of(": ")};
    printer p = {.vm = vm, .text = lt_jstr_of(""), .style = &style};
    print_value(&p, value);
    return p.text;
}

lt_jstr lt_jto_str(lt_jvm *vm, lt_jvalue value) {
    if (value.kind == LT_JSTRING)
        return *value.string;
    return value.kind == LT_JUNDEFINED ? lt_jstr_of("") : lt_jto_repr(vm, value);
}
