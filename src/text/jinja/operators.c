/* Python's binary operators. Integers have 64 bits, and a result that does not fit is an error. */
#include "text/jinja/value.h"

#include <math.h>

const char *lt_joperator_symbol(lt_joperator op) {
    static const char *const symbols[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                          "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return symbols[op];
}

static _Noreturn void fail_operands(lt_jvm *vm, lt_joperator op, lt_jvalue left, lt_jvalue right) {
    lt_jrequire_defined(vm, left);
    lt_jrequire_defined(vm, right);
    lt_jfail(vm, "'%s' does not apply to %s and %s", lt_joperator_symbol(op), lt_jtype_name(left),
             lt_jtype_name(right));
}

static size_t first_difference(lt_jvm *vm, const lt_jlist *left, const lt_jlist *right) {
    size_t at = 0;
    while (at < left->count && at < right->count &&
           lt_jequal(vm, lt_jlist_at(left, at), lt_jlist_at(right, at)))
        at++;
    return at;
}

static bool equal_dicts(lt_jvm *vm, const lt_jdict *left, const lt_jdict *right) {
    bool equal = left->count == right->count;
    for (size_t i = 0; equal && i < left->count; i++)
        equal = lt_jequal(vm, left->entries[i].value, lt_jdict_get(vm, right, left->entries[i].key));
    return equal;
}

static bool equal_others(lt_jvm *vm, lt_jvalue left, lt_jvalue right) {
    if (lt_jis_integer(left) && lt_jis_integer(right))
        return left.integer == right.integer;
    if (lt_jis_number(left) && lt_jis_number(right))
        return lt_jas_float(vm, left) == lt_jas_float(vm, right);
    if (left.kind != right.kind)
        return false;
    if (left.kind <= LT_JNONE || left.list == right.list) /* the same object, of whichever kind */
        return true;
    if (left.kind == LT_JDICT)
        return equal_dicts(vm, left.dict, right.dict);
    return lt_jhas_list(left) && left.list->count == right.list->count &&
           first_difference(vm, left.list, right.list) == left.list->count;
}

bool lt_jequal(lt_jvm *vm, lt_jvalue left, lt_jvalue right) {
    if (left.kind == LT_JSTRING && right.kind == LT_JSTRING) {
        lt_jspend_bytes(vm, left.string->length == right.string->length ? left.string->length : 0);
        return lt_jstr_equal(*left.string, *right.string);
    }
    lt_jenter(vm);
    bool equal = equal_others(vm, left, right);
    lt_jleave(vm);
    return equal;
}

/* The order of UTF-8 bytes is that of the characters. */
static bool less_strings(lt_jvm *vm, lt_jstr left, lt_jstr right) {
    size_t common = LT_MIN(left.length, right.length);
    lt_jspend_bytes(vm, common);
    int order = memcmp(left.bytes, right.bytes, common);
    return order ? order < 0 : left.length < right.length;
}

static bool less_lists(lt_jvm *vm, const lt_jlist *left, const lt_jlist *right) {
    size_t at = first_difference(vm, left, right);
    if (at == left->count || at == right->count)
        return left->count < right->count;
    lt_jenter(vm);
    bool less = lt_jless(vm, lt_jlist_at(left, at), lt_jlist_at(right, at));
    lt_jleave(vm);
    return less;
}

static bool are_lists_or_tuples(lt_jvalue left, lt_jvalue right) {
    return left.kind == right.kind && (left.kind == LT_JLIST || left.kind == LT_JTUPLE);
}

bool lt_jless(lt_jvm *vm, lt_jvalue left, lt_jvalue right) {
    if (lt_jis_integer(left) && lt_jis_integer(right))
        return left.integer < right.integer;
    if (lt_jis_number(left) && lt_jis_number(right))
        return lt_jas_float(vm, left) < lt_jas_float(vm, right);
    if (left.kind == LT_JSTRING && right.kind == LT_JSTRING)
        return less_strings(vm, *left.string, *right.string);
    if (!are_lists_or_tuples(left, right))
        fail_operands(vm, LT_JLESS, left, right);
    return less_lists(vm, left.list, right.list);
}

static bool contains(lt_jvm *vm, lt_jvalue container, lt_jvalue item) {
    if (container.kind == LT_JSTRING)
        return lt_jstr_find(vm, *container.string, lt_jas_str(vm, item), 0) != LT_JNOT_FOUND;
    if (container.kind == LT_JDICT)
        return lt_jdict_get(vm, container.dict, item).kind != LT_JABSENT;
    return lt_jlist_find(vm, lt_jiterate(vm, container), item) != LT_JNOT_FOUND;
}

static bool compare(lt_jvm *vm, lt_joperator op, lt_jvalue a, lt_jvalue b) {
    switch (op) {
    case LT_JEQUAL:
        return lt_jequal(vm, a, b);
    case LT_JNOT_EQUAL:
        return !lt_jequal(vm, a, b);
    case LT_JLESS:
        return lt_jless(vm, a, b);
    case LT_JLESS_EQUAL:
        return lt_jless(vm, a, b) || lt_jequal(vm, a, b);
    case LT_JGREATER:
        return lt_jless(vm, b, a);
    case LT_JGREATER_EQUAL:
        return lt_jless(vm, b, a) || lt_jequal(vm, a, b);
    default:
        return contains(vm, b, a) == (op == LT_JIN);
    }
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent >>= 1)
        if (((exponent & 1) && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Python's quotient rounds down, so its remainder has the sign of the divisor. */
static bool division_overflows(lt_joperator op, int64_t a, int64_t b, int64_t *result) {
    if (b == -1)
        return __builtin_sub_overflow(0, op == LT_JMODULO ? 0 : a, result);
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = op == LT_JMODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static int64_t integer_arithmetic(lt_jvm *vm, lt_joperator op, int64_t a, int64_t b) {
    int64_t result = 0;
    if (op == LT_JADD        ? __builtin_add_overflow(a, b, &result)
        : op == LT_JSUBTRACT ? __builtin_sub_overflow(a, b, &result)
        : op == LT_JMULTIPLY ? __builtin_mul_overflow(a, b, &result)
        : op == LT_JPOWER    ? power_overflows(a, b, &result)
                             : division_overflows(op, a, b, &result))
        lt_junsupported(vm, "an integer beyond 64 bits");
    return result;
}

static double float_modulo(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double float_arithmetic(lt_joperator op, double a, double b) {
    switch (op) {
    case LT_JADD:
        return a + b;
    case LT_JSUBTRACT:
        return a - b;
    case LT_JMULTIPLY:
        return a * b;
    case LT_JDIVIDE:
        return a / b;
    case LT_JFLOOR_DIVIDE:
        return copysign(round((a - float_modulo(a, b)) / b), a / b);
    case LT_JMODULO:
        return float_modulo(a, b);
    default:
        return pow(a, b);
    }
}

static lt_jvalue arithmetic(lt_jvm *vm, lt_joperator op, lt_jvalue left, lt_jvalue right) {
    if ((op == LT_JDIVIDE || op == LT_JFLOOR_DIVIDE || op == LT_JMODULO) && !lt_jtruth(right))
        lt_jfail(vm, "division by zero");
    if (lt_jis_integer(left) && lt_jis_integer(right) && op != LT_JDIVIDE &&
        (op != LT_JPOWER || right.integer >= 0))
        return lt_jint(integer_arithmetic(vm, op, left.integer, right.integer));
    return lt_jfloat(float_arithmetic(op, lt_jas_float(vm, left), lt_jas_float(vm, right)));
}

static lt_jvalue concatenate(lt_jvm *vm, lt_jstr left, lt_jstr right) {
    lt_jstr_append(vm, &left, right);
    return lt_jstring(vm, left);
}

/* Adding a plain string to one marked safe escapes it, even with autoescaping off. */
static lt_jvalue add_strings(lt_jvm *vm, lt_jvalue left, lt_jvalue right) {
    bool markup = left.markup || right.markup;
    lt_jstr front = markup && !left.markup ? lt_jstr_escape_html(vm, *left.string) : *left.string;
    lt_jstr back = markup && !right.markup ? lt_jstr_escape_html(vm, *right.string) : *right.string;
    lt_jvalue sum = concatenate(vm, front, back);
    sum.markup = markup;
    return sum;
}

static lt_jvalue add(lt_jvm *vm, lt_jvalue left, lt_jvalue right) {
    if (left.kind == LT_JSTRING && right.kind == LT_JSTRING)
        return add_strings(vm, left, right);
    if (!are_lists_or_tuples(left, right))
        fail_operands(vm, LT_JADD, left, right);
    lt_jvalue sum = lt_jlist_slice(vm, left.kind, left.list, 0, left.list->count);
    lt_jlist_extend(vm, sum.list, right.list);
    return sum;
}

static lt_jvalue repeat(lt_jvm *vm, lt_jvalue sequence, lt_jvalue times) {
    if (sequence.kind == LT_JSTRING) {
        lt_jstr text = lt_jstr_of("");
        lt_jstr_repeat(vm, &text, *sequence.string, times.integer);
        return lt_jstring(vm, text);
    }
    if (sequence.kind != LT_JLIST && sequence.kind != LT_JTUPLE)
        fail_operands(vm, LT_JMULTIPLY, sequence, times);
    lt_jvalue result = lt_jlist_new(vm, sequence.kind);
    for (int64_t i = 0; i < times.integer && sequence.list->count; i++)
        lt_jlist_extend(vm, result.list, sequence.list);
    return result;
}

lt_jvalue lt_joperate(lt_jvm *vm, lt_joperator op, lt_jvalue left, lt_jvalue right) {
    if (op >= LT_JEQUAL)
        return lt_jbool(compare(vm, op, left, right));
    if (op == LT_JCONCATENATE)
        return concatenate(vm, lt_jto_str(vm, left), lt_jto_str(vm, right));
    if (lt_jis_number(left) && lt_jis_number(right))
        return arithmetic(vm, op, left, right);
    if (op == LT_JADD)
        return add(vm, left, right);
    if (op == LT_JMULTIPLY && lt_jis_integer(right))
        return repeat(vm, left, right);
    if (op == LT_JMULTIPLY && lt_jis_integer(left))
        return repeat(vm, right, left);
    if (op != LT_JMODULO || left.kind != LT_JSTRING)
        fail_operands(vm, op, left, right);
    return lt_jstring(vm, lt_jformat_percent(vm, *left.string, right));
}
