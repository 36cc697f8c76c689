/* Finding built-ins and passing them their arguments, and the global functions. */
#include "text/jinja/builtins.h"

const lt_jbuiltin *lt_jfind(const lt_jbuiltin *table, lt_jstr name) {
    for (; table->name; table++)
        if (lt_jstr_is(name, table->name))
            return table;
    return NULL;
}

const lt_jbuiltin *lt_jfind_filter(lt_jstr name) {
    const lt_jbuiltin *filter = lt_jfind(lt_jvalue_filters, name);
    return filter ? filter : lt_jfind(lt_jsequence_filters, name);
}

const lt_jbuiltin *lt_jfind_test(lt_jstr name) {
    return lt_jfind(lt_jtests, name);
}

const lt_jbuiltin *lt_jfind_method(lt_jvalue object, lt_jstr name) {
    switch (object.kind) {
    case LT_JSTRING:
        return lt_jfind(lt_jstring_methods, name);
    case LT_JLIST:
        return lt_jfind(lt_jlist_methods, name);
    case LT_JTUPLE:
        return lt_jfind(lt_jtuple_methods, name);
    case LT_JDICT:
        return lt_jfind(lt_jdict_methods, name);
    default:
        return NULL;
    }
}

lt_jvalue lt_jbind(lt_jvm *vm, const lt_jbuiltin *builtin, lt_jvalue self) {
    lt_jfunction *function = LT_JNEW(vm, lt_jfunction);
    *function = (lt_jfunction){builtin, self};
    return (lt_jvalue){.kind = LT_JFUNCTION, .function = function};
}

lt_jvalue lt_jattribute(lt_jvm *vm, lt_jvalue object, lt_jvalue name) {
    const lt_jbuiltin *method = lt_jfind_method(object, *name.string);
    return method ? lt_jbind(vm, method, object)
                  : lt_jor(lt_jelement(vm, object, name), lt_jundefined(name.string));
}

lt_jvalue lt_jsubscript(lt_jvm *vm, lt_jvalue object, lt_jvalue key) {
    lt_jvalue element = lt_jelement(vm, object, key);
    if (element.kind != LT_JABSENT)
        return element;
    return key.kind == LT_JSTRING ? lt_jattribute(vm, object, key) : lt_jundefined(NULL);
}

static void match_parameters(const lt_jbuiltin *builtin, lt_jcall *call) {
    const lt_jarguments *given = call->all;
    size_t count = 0, keywords_used = 0;
    for (const char *at = builtin->parameters; *at; count++) {
        lt_jstr name = {.bytes = at, .length = strcspn(at, "? ")};
        at += name.length;
        if (count < given->positional.count) {
            call->arg[count] = lt_jlist_at(&given->positional, count);
        } else {
            call->arg[count] =
                lt_jdict_get(call->vm, &given->keywords, (lt_jvalue){.kind = LT_JSTRING, .string = &name});
            keywords_used += call->arg[count].kind != LT_JABSENT;
        }
        if (call->arg[count].kind == LT_JABSENT && *at != '?')
            lt_jfail(call->vm, "'%s' needs the argument '%.*s'", builtin->name, LT_JSHOW(name));
        at += strspn(at, "? ");
    }
    if (given->positional.count > count || given->keywords.count > keywords_used)
        lt_jfail(call->vm, "'%s' takes only the arguments (%s)", builtin->name, builtin->parameters);
}

lt_jvalue lt_jinvoke(lt_jvm *vm, const lt_jbuiltin *builtin, lt_jvalue self, const lt_jarguments *arguments) {
    lt_jcall call = {.vm = vm, .self = self, .all = arguments, .variant = builtin->variant};
    if (builtin->parameters)
        match_parameters(builtin, &call);
    lt_jenter(vm); /* `map` invokes other filters */
    lt_jvalue result = builtin->function(&call);
    lt_jleave(vm);
    return result;
}

static lt_jvalue make_range(const lt_jcall *call) {
    enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */
    bool has_start = call->arg[1].kind != LT_JABSENT;
    int64_t start = has_start ? lt_jas_int(call->vm, call->arg[0]) : 0;
    int64_t stop = lt_jas_int(call->vm, call->arg[has_start]);
    int64_t step = lt_jas_int(call->vm, lt_jor(call->arg[2], lt_jint(1)));
    if (step == 0)
        lt_jfail(call->vm, "the step of a range cannot be zero");
    uint64_t count = 0;
    if (step > 0 && start < stop)
        count = ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    else if (step < 0 && start > stop)
        count = ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1;
    if (count > MAX_RANGE)
        lt_jfail(call->vm, "a range is longer than the limit of %d", MAX_RANGE);
    lt_jvalue range = lt_jlist_new(call->vm, LT_JRANGE);
    *range.list = (lt_jlist){.count = count, .first = start, .step = step};
    return range;
}

static lt_jvalue make_dict(const lt_jcall *call) {
    lt_jvalue dict = lt_jdict_new(call->vm, LT_JDICT);
    lt_jinvoke(call->vm, lt_jfind(lt_jdict_methods, lt_jstr_of("update")), dict, call->all);
    dict.kind = (lt_jkind)call->variant;
    return dict;
}

/* A joiner's object lists what it will give: "" once, and then its separator every time. */
static lt_jvalue next_joint(const lt_jcall *call) {
    lt_jlist *joints = call->self.list;
    lt_jvalue joint = lt_jlist_at(joints, 0);
    if (joints->count > 1)
        lt_jlist_remove(call->vm, joints, 0);
    return joint;
}

static lt_jvalue make_joiner(const lt_jcall *call) {
    static const lt_jbuiltin joiner = {"joiner", next_joint, "", 0};
    lt_jvalue separator = lt_jor(call->arg[0], lt_jstring(call->vm, lt_jstr_of(", ")));
    return lt_jbind(call->vm, &joiner, lt_jpair(call->vm, lt_jstring(call->vm, lt_jstr_of("")), separator));
}

static lt_jvalue raise_exception(const lt_jcall *call) {
    lt_jstr message = lt_jto_str(call->vm, call->arg[0]);
    lt_jfail(call->vm, "%.*s", LT_JSHOW(message));
}

static lt_jvalue strftime_now(const lt_jcall *call) {
    lt_jstr format = lt_jas_str(call->vm, call->arg[0]);
    time_t now = time(NULL);
    struct tm local;
    if (!localtime_r(&now, &local))
        lt_jfail(call->vm, "the local time cannot be read");
    size_t size = 32 * format.length + 1; /* a field such as %c takes under 64 bytes */
    char *text = lt_jalloc(call->vm, size, 1);
    size_t length = strftime(text, size, lt_jstr_terminated(call->vm, format), &local);
    return lt_jstring(call->vm, (lt_jstr){.bytes = text, .length = length});
}

const lt_jbuiltin lt_jglobals[] = {{"dict", make_dict, NULL, LT_JDICT},
                                   {"joiner", make_joiner, "sep?", 0},
                                   {"namespace", make_dict, NULL, LT_JNAMESPACE},
                                   {"raise_exception", raise_exception, "message", 0},
                                   {"range", make_range, "start stop? step?", 0},
                                   {"strftime_now", strftime_now, "format", 0},
                                   {0}};
