/* Python's two format languages: "%-5s" % x and "{:<5}".format(x). */
#include "text/jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* How one value is laid out. */
typedef struct field {
    lt_jstr fill;
    char align; /* '<', '>', '^', '=' for padding after the sign, or 0 for the type's default */
    char sign;  /* '+' or ' ' to put before a number that is not negative */
    int width;
    int precision; /* -1 if there is none */
    char type;     /* or 0 */
} field;

/* Consumes the next character of *rest if it is one of `choices`, and otherwise gives 0. */
static char take_one_of(lt_jstr *rest, const char *choices) {
    if (!rest->length || !rest->bytes[0] || !strchr(choices, rest->bytes[0]))
        return 0;
    *rest = lt_jstr_from(*rest, 1);
    return rest->bytes[-1];
}

/* Consumes the text up to `end`, and `end` itself. */
static lt_jstr take_until(lt_jvm *vm, lt_jstr *rest, const char *end) {
    size_t at = lt_jstr_find(vm, *rest, lt_jstr_of(end), 0);
    if (at == LT_JNOT_FOUND)
        lt_jfail(vm, "a format lacks its closing '%s'", end);
    lt_jstr taken = lt_jstr_slice(*rest, 0, at);
    *rest = lt_jstr_from(*rest, at + 1);
    return taken;
}

/* Consumes the text before the first of `stops`, or all of it. */
static lt_jstr take_plain(lt_jstr *rest, const char *stops) {
    lt_jstr all = *rest;
    size_t at = 0;
    while (at < all.length && (!all.bytes[at] || !strchr(stops, all.bytes[at])))
        at++;
    *rest = lt_jstr_from(all, at);
    return lt_jstr_slice(all, 0, at);
}

static int take_number(lt_jvm *vm, lt_jstr *rest) {
    int number = 0;
    for (char digit; (digit = take_one_of(rest, "0123456789"));) {
        number = number * 10 + (digit - '0');
        if (number > 100000)
            lt_junsupported(vm, "a number above 100000 in a format");
    }
    return number;
}

static void take_size_and_type(lt_jvm *vm, lt_jstr *rest, field *f) {
    f->width = take_number(vm, rest);
    f->precision = take_one_of(rest, ".") ? take_number(vm, rest) : -1;
    f->type = take_one_of(rest, "srdioxXeEfFgG");
}

/* The digits of a number, without its sign. */
static lt_jstr number_digits(lt_jvm *vm, const field *f, lt_jvalue value) {
    double real = lt_jas_float(vm, value);
    if (!f->type && (f->precision < 0 || value.kind != LT_JFLOAT)) {
        lt_jstr text = lt_jto_str(vm, value);
        take_one_of(&text, "-");
        return text;
    }
    if (!f->type)
        lt_junsupported(vm, "a precision without a type in a format");
    size_t size = 400 + (size_t)LT_MAX(f->precision, 0); /* a double has up to 309 digits before the point */
    char *text = lt_jalloc(vm, size, 1);
    if (strchr("eEfFgG", f->type)) {
        const char format[] = {'%', '.', '*', f->type, '\0'};
        snprintf(text, size, format, f->precision, fabs(real));
    } else {
        int64_t integer = lt_jis_integer(value) ? value.integer : lt_jtruncate(vm, real);
        const char format[] = {'%', '.', '*', 'j', strchr("di", f->type) ? 'u' : f->type, '\0'};
        snprintf(text, size, format, LT_MAX(f->precision, 1),
                 integer < 0 ? -(uintmax_t)integer : (uintmax_t)integer);
    }
    return lt_jstr_of(text);
}

static lt_jstr format_number(lt_jvm *vm, const field *f, lt_jvalue value) {
    lt_jstr digits = number_digits(vm, f, value), text = lt_jstr_of("");
    double real = lt_jas_float(vm, value);
    bool whole = f->type && strchr("dioxX", f->type);
    if (whole ? real <= -1 : signbit(real))
        lt_jstr_puts(vm, &text, "-");
    else if (f->sign)
        lt_jstr_append_bytes(vm, &text, &f->sign, 1, 0);
    if (f->align == '=')
        digits = lt_jstr_pad(vm, digits, f->width - (int64_t)text.length, '>', f->fill);
    lt_jstr_append(vm, &text, digits);
    return lt_jstr_pad(vm, text, f->width, f->align ? f->align : '>', f->fill);
}

static lt_jstr format_field(lt_jvm *vm, const field *f, lt_jvalue value) {
    if (f->type ? !strchr("sr", f->type) : lt_jis_number(value))
        return format_number(vm, f, value);
    lt_jstr text = f->type == 'r' ? lt_jto_repr(vm, value) : lt_jto_str(vm, value);
    if (f->precision >= 0)
        text.length = lt_jstr_bound(vm, text, f->precision);
    return lt_jstr_pad(vm, text, f->width, f->align, f->fill);
}

static lt_jvalue named_argument(lt_jvm *vm, const lt_jdict *arguments, lt_jstr name) {
    lt_jvalue value = arguments ? lt_jdict_get(vm, arguments, lt_jstring(vm, name)) : lt_jabsent();
    if (value.kind == LT_JABSENT)
        lt_jfail(vm, "the format has no argument named '%.*s'", LT_JSHOW(name));
    return value;
}

static lt_jvalue numbered_argument(lt_jvm *vm, const lt_jlist *arguments, size_t index) {
    if (index >= arguments->count)
        lt_jfail(vm, "the format needs more than %zu arguments", arguments->count);
    return lt_jlist_at(arguments, index);
}

/* Reads what follows "%" or "%(name)". */
static field take_percent_field(lt_jvm *vm, lt_jstr *rest) {
    field f = {.fill = lt_jstr_of(" "), .align = '>'};
    bool zeros = false;
    for (char flag; (flag = take_one_of(rest, "-+ 0"));) {
        if (flag == '-')
            f.align = '<';
        else if (flag == '0')
            zeros = true;
        else if (f.sign != '+')
            f.sign = flag;
    }
    take_size_and_type(vm, rest, &f);
    if (!f.type)
        lt_junsupported(vm, "the format '%%%.*s'", (int)LT_MIN(rest->length, 1), rest->bytes);
    if (zeros && f.align == '>' && !strchr("sr", f.type)) {
        f.align = '=';
        f.fill = lt_jstr_of("0");
    }
    return f;
}

lt_jstr lt_jformat_percent(lt_jvm *vm, lt_jstr format, lt_jvalue arguments) {
    lt_jlist single = {.items = &arguments, .count = 1};
    const lt_jlist *positional = arguments.kind == LT_JTUPLE ? arguments.list : &single;
    const lt_jdict *named = arguments.kind == LT_JDICT ? arguments.dict : NULL;
    size_t used = 0;
    lt_jstr result = lt_jstr_of("");
    lt_jspend(vm, format.length);
    while (format.length) {
        lt_jstr_append(vm, &result, take_plain(&format, "%"));
        lt_jstr percent = format;
        if (!take_one_of(&format, "%"))
            break;
        if (take_one_of(&format, "%")) {
            lt_jstr_append(vm, &result, lt_jstr_slice(percent, 0, 1));
            continue;
        }
        lt_jvalue value = take_one_of(&format, "(") ? named_argument(vm, named, take_until(vm, &format, ")"))
                                                    : numbered_argument(vm, positional, used++);
        field f = take_percent_field(vm, &format);
        lt_jstr_append(vm, &result, format_field(vm, &f, value));
    }
    if (!named && used < positional->count)
        lt_jfail(vm, "the format uses only %zu of its %zu arguments", used, positional->count);
    return result;
}

/* Reads what follows the colon in "{name:...}". */
static field take_brace_field(lt_jvm *vm, lt_jstr *rest) {
    field f = {.fill = lt_jstr_of(" ")};
    size_t fill_length = lt_jstr_bound(vm, *rest, 1);
    lt_jstr after_fill = lt_jstr_from(*rest, fill_length);
    f.align = take_one_of(&after_fill, "<>^=");
    if (f.align) {
        f.fill = lt_jstr_slice(*rest, 0, fill_length);
        *rest = after_fill;
    } else {
        f.align = take_one_of(rest, "<>^=");
    }
    f.sign = take_one_of(rest, "+ ");
    if (take_one_of(rest, "0")) {
        f.fill = lt_jstr_of("0");
        f.align = f.align ? f.align : '=';
    }
    take_size_and_type(vm, rest, &f);
    return f;
}

/* `inside` is the text between the braces, and *next the argument that "{}" stands for. */
static lt_jstr replace_braces(lt_jvm *vm, lt_jstr inside, const lt_jlist *positional,
                              const lt_jdict *keywords, size_t *next) {
    lt_jstr rest = inside, name = take_plain(&rest, "!:.["), after_number = name;
    size_t number = (size_t)take_number(vm, &after_number);
    lt_jvalue value = after_number.length
                          ? named_argument(vm, keywords, name)
                          : numbered_argument(vm, positional, name.length ? number : (*next)++);
    if (take_one_of(&rest, "!"))
        value =
            lt_jstring(vm, take_one_of(&rest, "sr") == 'r' ? lt_jto_repr(vm, value) : lt_jto_str(vm, value));
    field f = take_one_of(&rest, ":") ? take_brace_field(vm, &rest)
                                      : (field){.fill = lt_jstr_of(" "), .precision = -1};
    if (rest.length)
        lt_junsupported(vm, "the format '{%.*s}'", LT_JSHOW(inside));
    return format_field(vm, &f, value);
}

lt_jstr lt_jformat_braces(lt_jvm *vm, lt_jstr format, const lt_jlist *positional, const lt_jdict *keywords) {
    size_t next = 0;
    lt_jstr result = lt_jstr_of("");
    lt_jspend(vm, format.length);
    while (format.length) {
        lt_jstr_append(vm, &result, take_plain(&format, "{}"));
        lt_jstr before = format;
        char brace = take_one_of(&format, "{}");
        if (brace && take_one_of(&format, brace == '{' ? "{" : "}"))
            lt_jstr_append(vm, &result, lt_jstr_slice(before, 0, 1));
        else if (brace == '{')
            lt_jstr_append(vm, &result,
                           replace_braces(vm, take_until(vm, &format, "}"), positional, keywords, &next));
        else if (brace)
            lt_jfail(vm, "a format has a '}' without its '{'");
    }
    return result;
}
