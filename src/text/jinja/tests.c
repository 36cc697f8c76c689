/* What may follow `is`. */
#include "text/jinja/builtins.h"

/* Sets of kinds, one bit each. An undefined value can be called, indexed and iterated, as in Jinja. */
#define KIND(name) (1 << LT_J##name)
enum {
    NUMBER = KIND(BOOL) | KIND(INT) | KIND(HUGE) | KIND(FLOAT),
    SEQUENCE = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLE = SEQUENCE | KIND(VIEW) | KIND(GENERATOR),
    CALLABLE = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)
};

static lt_jvalue is_of_kind(const lt_jcall *call) {
    return lt_jbool(call->variant & 1 << call->self.kind);
}

static lt_jvalue is_boolean(const lt_jcall *call) {
    return lt_jbool(call->self.kind == LT_JBOOL && call->self.integer == call->variant);
}

static lt_jvalue is_related(const lt_jcall *call) {
    return lt_joperate(call->vm, (lt_joperator)call->variant, call->self, call->arg[0]);
}

static lt_jvalue has_remainder(const lt_jcall *call) {
    lt_jvalue remainder = lt_joperate(call->vm, LT_JMODULO, call->self, lt_jor(call->arg[0], lt_jint(2)));
    return lt_jbool(lt_jequal(call->vm, remainder, lt_jint(call->variant)));
}

/* Every kind keeps its identity, or its whole value, in the same eight bytes. */
static lt_jvalue is_same(const lt_jcall *call) {
    return lt_jbool(call->self.kind == call->arg[0].kind && call->self.integer == call->arg[0].integer);
}

static lt_jvalue is_escaped(const lt_jcall *call) {
    return lt_jbool(call->self.markup);
}

static lt_jvalue names_filter(const lt_jcall *call) {
    return lt_jbool(call->self.kind == LT_JSTRING && lt_jfind_filter(*call->self.string));
}

static lt_jvalue names_test(const lt_jcall *call) {
    return lt_jbool(call->self.kind == LT_JSTRING && lt_jfind_test(*call->self.string));
}

const lt_jbuiltin lt_jtests[] = {{"boolean", is_of_kind, "", KIND(BOOL)},
                                 {"callable", is_of_kind, "", CALLABLE},
                                 {"defined", is_of_kind, "", ~KIND(UNDEFINED)},
                                 {"float", is_of_kind, "", KIND(FLOAT)},
                                 {"integer", is_of_kind, "", KIND(INT) | KIND(HUGE)},
                                 {"iterable", is_of_kind, "", ITERABLE},
                                 {"mapping", is_of_kind, "", KIND(DICT)},
                                 {"none", is_of_kind, "", KIND(NONE)},
                                 {"number", is_of_kind, "", NUMBER},
                                 {"sequence", is_of_kind, "", SEQUENCE},
                                 {"string", is_of_kind, "", KIND(STRING)},
                                 {"undefined", is_of_kind, "", KIND(UNDEFINED)},
                                 {"false", is_boolean, "", false},
                                 {"true", is_boolean, "", true},
                                 {"==", is_related, "other", LT_JEQUAL},
                                 {"eq", is_related, "other", LT_JEQUAL},
                                 {"equalto", is_related, "other", LT_JEQUAL},
                                 {"!=", is_related, "other", LT_JNOT_EQUAL},
                                 {"ne", is_related, "other", LT_JNOT_EQUAL},
                                 {"<", is_related, "other", LT_JLESS},
                                 {"lt", is_related, "other", LT_JLESS},
                                 {"lessthan", is_related, "other", LT_JLESS},
                                 {"<=", is_related, "other", LT_JLESS_EQUAL},
                                 {"le", is_related, "other", LT_JLESS_EQUAL},
                                 {">", is_related, "other", LT_JGREATER},
                                 {"gt", is_related, "other", LT_JGREATER},
                                 {"greaterthan", is_related, "other", LT_JGREATER},
                                 {">=", is_related, "other", LT_JGREATER_EQUAL},
                                 {"ge", is_related, "other", LT_JGREATER_EQUAL},
                                 {"in", is_related, "seq", LT_JIN},
                                 {"divisibleby", has_remainder, "num", 0},
                                 {"even", has_remainder, "", 0},
                                 {"odd", has_remainder, "", 1},
                                 {"lower", lt_jstring_has_case, "", LT_JLOWER},
                                 {"upper", lt_jstring_has_case, "", LT_JUPPER},
                                 {"sameas", is_same, "other", 0},
                                 {"escaped", is_escaped, "", 0},
                                 {"filter", names_filter, "", 0},
                                 {"test", names_test, "", 0},
                                 {0}};
