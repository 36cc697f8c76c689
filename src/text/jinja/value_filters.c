/* Filters on one value: text, numbers and JSON. */
#include "text/jinja/builtins.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static lt_jvalue filter_default(const lt_jcall *call) {
    bool missing = call->self.kind == LT_JUNDEFINED || (lt_jtruth(call->arg[1]) && !lt_jtruth(call->self));
    if (!missing)
        return call->self;
    return call->arg[0].kind == LT_JABSENT ? lt_jstring(call->vm, lt_jstr_of("")) : call->arg[0];
}

static lt_jvalue filter_string(const lt_jcall *call) {
    return call->self.kind == LT_JSTRING ? call->self
                                         : lt_jstring(call->vm, lt_jto_str(call->vm, call->self));
}

enum { KEEP, ESCAPE, ESCAPE_AGAIN };

static lt_jvalue filter_markup(const lt_jcall *call) {
    lt_jvalue text = filter_string(call);
    if (call->variant == ESCAPE_AGAIN || (call->variant == ESCAPE && !text.markup))
        text = lt_jstring(call->vm, lt_jstr_escape_html(call->vm, *text.string));
    text.markup = true;
    return text;
}

static lt_jvalue filter_format(const lt_jcall *call) {
    lt_jarguments given = *call->all;
    lt_jvalue arguments = given.keywords.count ? (lt_jvalue){.kind = LT_JDICT, .dict = &given.keywords}
                                               : (lt_jvalue){.kind = LT_JTUPLE, .list = &given.positional};
    return lt_jstring(call->vm, lt_jformat_percent(call->vm, lt_jto_str(call->vm, call->self), arguments));
}

/* Indentation is given as text or as a number of spaces. */
static lt_jstr indentation(lt_jvm *vm, lt_jvalue width) {
    if (width.kind == LT_JSTRING)
        return *width.string;
    return lt_jstr_pad(vm, lt_jstr_of(""), lt_jas_int(vm, width), '<', lt_jstr_of(" "));
}

static lt_jvalue filter_indent(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jstr indent = indentation(vm, lt_jor(call->arg[0], lt_jint(4))), text = lt_jas_str(vm, call->self);
    lt_jstr_puts(vm, &text, "\n");
    const lt_jlist *lines = lt_jsplit_lines(vm, text, false);
    lt_jstr result = lt_jstr_of("");
    for (size_t i = 0; i < lines->count; i++) {
        lt_jstr line = lt_jas_str(vm, lt_jlist_at(lines, i));
        if (i)
            lt_jstr_puts(vm, &result, "\n");
        if (i ? line.length || lt_jtruth(call->arg[2]) : lt_jtruth(call->arg[1]))
            lt_jstr_append(vm, &result, indent);
        lt_jstr_append(vm, &result, line);
    }
    return lt_jstring(vm, result);
}

static lt_jvalue filter_truncate(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    lt_jstr text = lt_jas_str(vm, call->self);
    lt_jstr ending = lt_jis_given(call->arg[2]) ? lt_jas_str(vm, call->arg[2]) : lt_jstr_of("...");
    int64_t length = lt_jas_int(vm, lt_jor(call->arg[0], lt_jint(255)));
    int64_t leeway = lt_jis_given(call->arg[3]) ? lt_jas_int(vm, call->arg[3]) : 5;
    int64_t ending_length = (int64_t)lt_jstr_characters(vm, ending);
    if (length < ending_length || leeway < 0)
        lt_jfail(vm, "'truncate' needs a length that holds its ending, and a leeway of 0 or more");
    if ((int64_t)lt_jstr_characters(vm, text) - length <= leeway)
        return call->self;
    text.length = lt_jstr_bound(vm, text, length - ending_length);
    size_t space = lt_jtruth(call->arg[1]) ? LT_JNOT_FOUND : lt_jstr_find_last(vm, text, lt_jstr_of(" "));
    text.length = LT_MIN(text.length, space);
    lt_jstr_append(vm, &text, ending);
    return lt_jstring(vm, text);
}

/* transformers replaces Jinja's own `tojson` with a plain json.dumps. */
static lt_jvalue filter_tojson(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    bool indented = lt_jis_given(call->arg[1]);
    lt_jstr indent = indented ? indentation(vm, call->arg[1]) : lt_jstr_of("");
    lt_jjson_style style = {.ensure_ascii = lt_jtruth(call->arg[0]),
                            .sort_keys = lt_jtruth(call->arg[3]),
                            .indent = indented ? &indent : NULL,
                            .item_separator = lt_jstr_of(indented ? "," : ", "),
                            .key_separator = lt_jstr_of(": ")};
    if (lt_jis_given(call->arg[2])) {
        const lt_jlist *separators = lt_jiterate(vm, call->arg[2]);
        if (separators->count != 2)
            lt_jfail(vm, "'tojson' needs two separators, not %zu", separators->count);
        style.item_separator = lt_jas_str(vm, lt_jlist_at(separators, 0));
        style.key_separator = lt_jas_str(vm, lt_jlist_at(separators, 1));
    }
    return lt_jstring(vm, lt_jto_json(vm, call->self, &style));
}

static lt_jvalue filter_from_json(const lt_jcall *call) {
    return lt_jimport_text(call->vm, lt_jas_str(call->vm, call->self));
}

static const char *numeral(lt_jvm *vm, lt_jvalue string) {
    return lt_jstr_terminated(vm, lt_jstr_strip(vm, *string.string, NULL, LT_JBOTH));
}

/* Python's float(), or an absent value where that fails. */
static lt_jvalue to_float(lt_jvm *vm, lt_jvalue value) {
    lt_jrequire_defined(vm, value);
    if (value.kind != LT_JSTRING)
        return lt_jis_number(value) ? lt_jfloat(lt_jas_float(vm, value)) : lt_jabsent();
    const char *text = numeral(vm, value);
    char *end;
    double real = strtod(text, &end);
    return *text && !*end && !strpbrk(text, "xX(") ? lt_jfloat(real) : lt_jabsent();
}

static lt_jvalue filter_float(const lt_jcall *call) {
    return lt_jor(to_float(call->vm, call->self), lt_jor(call->arg[0], lt_jfloat(0)));
}

static lt_jvalue filter_int(const lt_jcall *call) {
    if (lt_jis_integer(call->self))
        return lt_jint(call->self.integer);
    int64_t base = lt_jas_int(call->vm, lt_jor(call->arg[1], lt_jint(10)));
    if (call->self.kind == LT_JSTRING && base >= 2 && base <= 36) {
        const char *text = numeral(call->vm, call->self);
        char *end;
        errno = 0;
        long long integer = strtoll(text, &end, (int)base);
        if (*text && !*end && !errno)
            return lt_jint(integer);
    }
    lt_jvalue real = to_float(call->vm, call->self);
    if (real.kind == LT_JABSENT || !isfinite(real.real))
        return lt_jor(call->arg[0], lt_jint(0));
    return lt_jint(lt_jtruncate(call->vm, real.real));
}

static lt_jvalue filter_abs(const lt_jcall *call) {
    double real = lt_jas_float(call->vm, call->self);
    if (call->self.kind == LT_JFLOAT)
        return lt_jfloat(fabs(real));
    return lt_joperate(call->vm, real < 0 ? LT_JSUBTRACT : LT_JADD, lt_jint(0), call->self);
}

/* Python rounds the exact decimal expansion, ties to even, as printf does. */
static double round_to_nearest(double real, int digits) {
    if (digits < 0)
        return nearbyint(real / pow(10, -digits)) * pow(10, -digits);
    char text[640];
    snprintf(text, sizeof text, "%.*f", digits, real);
    return strtod(text, NULL);
}

static lt_jvalue filter_round(const lt_jcall *call) {
    lt_jvm *vm = call->vm;
    double real = lt_jas_float(vm, call->self);
    int64_t precision = lt_jas_int(vm, lt_jor(call->arg[0], lt_jint(0)));
    int digits = (int)LT_MAX(LT_MIN(precision, 300), -300);
    lt_jstr method = lt_jis_given(call->arg[1]) ? lt_jas_str(vm, call->arg[1]) : lt_jstr_of("common");
    double scale = pow(10, digits);
    if (lt_jstr_is(method, "ceil"))
        return lt_jfloat((ceil(real * scale) + 0.0) / scale); /* -0 + 0 is 0 */
    if (lt_jstr_is(method, "floor"))
        return lt_jfloat(floor(real * scale) / scale);
    if (!lt_jstr_is(method, "common"))
        lt_jfail(vm, "the method of 'round' must be 'common', 'ceil' or 'floor'");
    if (call->self.kind == LT_JFLOAT)
        return lt_jfloat(round_to_nearest(real, digits));
    return digits >= 0 ? call->self : lt_jint(lt_jtruncate(vm, round_to_nearest(real, digits)));
}

static lt_jvalue filter_attr(const lt_jcall *call) {
    lt_jstr name = lt_jas_str(call->vm, call->arg[0]);
    if (call->self.kind == LT_JDICT && !lt_jfind_method(call->self, name))
        return lt_jundefined(call->arg[0].string);
    return lt_jattribute(call->vm, call->self, call->arg[0]);
}

const lt_jbuiltin lt_jvalue_filters[] = {
    {"abs", filter_abs, "", 0},
    {"attr", filter_attr, "name", 0},
    {"capitalize", lt_jstring_recase, "", LT_JCAPITALIZE},
    {"center", lt_jstring_center, "width?", 0},
    {"d", filter_default, "default_value? boolean?", 0},
    {"default", filter_default, "default_value? boolean?", 0},
    {"e", filter_markup, "", ESCAPE},
    {"escape", filter_markup, "", ESCAPE},
    {"float", filter_float, "default?", 0},
    {"forceescape", filter_markup, "", ESCAPE_AGAIN},
    {"format", filter_format, NULL, 0},
    {"from_json", filter_from_json, "", 0},
    {"indent", filter_indent, "width? first? blank?", 0},
    {"int", filter_int, "default? base?", 0},
    {"lower", lt_jstring_recase, "", LT_JLOWER},
    {"replace", lt_jstring_replace, "old new count?", 0},
    {"round", filter_round, "precision? method?", 0},
    {"safe", filter_markup, "", KEEP},
    {"string", filter_string, "", 0},
    {"title", lt_jstring_recase, "", LT_JTITLE_FILTER},
    {"tojson", filter_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"trim", lt_jstring_strip, "chars?", LT_JBOTH},
    {"truncate", filter_truncate, "length? killwords? end? leeway?", 0},
    {"upper", lt_jstring_recase, "", LT_JUPPER},
    {0}};
