#include "text/jinja/interpreter.h"
#include "text/slice.h"

#include <stdlib.h>

typedef struct parsing {
    lt_jstr source;
    lt_jinja *jinja;
} parsing;

static void parse(lt_jvm *vm, void *argument) {
    const parsing *job = argument;
    lt_jparse(vm, job->source, job->jinja);
}

latens_status lt_jinja_parse(const char *source, size_t length, lt_jinja **jinja, latens_error *error) {
    *jinja = NULL;
    parsing job = {{.bytes = source, .length = length}, calloc(1, sizeof(lt_jinja))};
    if (!job.jinja)
        return LT_FAIL_MEMORY(error);
    lt_jvm vm = {.limits = {.steps = INT64_MAX, .bytes = 256 * LT_MIB}, .error = error};
    latens_status status = lt_jrun(&vm, parse, &job);
    job.jinja->arena = vm.arena;
    if (status == LATENS_OK)
        *jinja = job.jinja;
    else
        lt_jinja_destroy(job.jinja);
    return status;
}

void lt_jinja_destroy(lt_jinja *jinja) {
    if (jinja)
        lt_arena_free(&jinja->arena);
    free(jinja);
}

typedef struct rendering {
    const lt_jinja *jinja;
    struct json_object *variables;
    const char *flag; /* the variable of lt_jinja_render_flagged, or NULL */
    lt_jstr text;
    size_t common;
} rendering;

static lt_jvalue initial_value(lt_jvm *vm, lt_jvalue variables, lt_jvalue name) {
    const lt_jbuiltin *function = lt_jfind(lt_jglobals, *name.string);
    return lt_jor(lt_jelement(vm, variables, name),
                  function ? lt_jbind(vm, function, lt_jnone()) : lt_jundefined(name.string));
}

/* Runs all but the last statement. `flag` is a symbol or -1. */
static lt_jinterpreter run_body(lt_jvm *vm, const rendering *job, int64_t flag, bool value) {
    const lt_jdict *symbols = &job->jinja->symbols;
    lt_jinterpreter in = {.vm = vm,
                          .globals = lt_jalloc(vm, symbols->count, sizeof(lt_jvalue)),
                          .output = lt_jstr_of(""),
                          .watched = flag};
    lt_jvalue variables = lt_jimport(vm, job->variables, 0);
    for (size_t symbol = 0; symbol < symbols->count; symbol++)
        in.globals[symbol] = (int64_t)symbol == flag
                                 ? lt_jbool(value)
                                 : initial_value(vm, variables, symbols->entries[symbol].key);
    lt_jexecute(&in, job->jinja->body);
    return in;
}

static void render(lt_jvm *vm, void *argument) {
    rendering *job = argument;
    const lt_jinja *jinja = job->jinja;
    int64_t flag = (int64_t)jinja->symbols.count - 1;
    while (flag >= 0 && !(job->flag && lt_jstr_is(*jinja->symbols.entries[flag].key.string, job->flag)))
        flag--;
    lt_jinterpreter in = run_body(vm, job, flag, true);
    size_t body_length = in.output.length;
    bool shares_body = !in.used_watched && jinja->last && jinja->last->kind == LT_JSTMT_IF;
    lt_jexecute(&in, jinja->last);
    job->text = in.output;
    job->common = job->text.length;
    if (!job->text.origins)
        job->text.origins = lt_jalloc(vm, job->text.length, 1);
    if (flag < 0)
        return;
    if (shares_body) {
        in.globals[flag] = lt_jbool(false);
        in.output = lt_jstr_of("");
    } else {
        in = run_body(vm, job, flag, false);
    }
    lt_jexecute(&in, jinja->last);
    size_t shared = shares_body ? body_length : 0;
    job->common = shared + lt_common_bytes(job->text.bytes + shared, in.output.bytes,
                                           LT_MIN(job->text.length - shared, in.output.length));
}

latens_status lt_jinja_render(const lt_jinja *jinja, struct json_object *variables, lt_jinja_limits limits,
                              lt_jinja_output *output, latens_error *error) {
    return lt_jinja_render_flagged(jinja, variables, NULL, limits, output, &(size_t){0}, error);
}

latens_status lt_jinja_render_flagged(const lt_jinja *jinja, struct json_object *variables, const char *flag,
                                      lt_jinja_limits limits, lt_jinja_output *output, size_t *common,
                                      latens_error *error) {
    *output = (lt_jinja_output){0};
    rendering job = {.jinja = jinja, .variables = variables, .flag = flag};
    lt_jvm vm = {.limits = limits, .error = error};
    latens_status status = lt_jrun(&vm, render, &job);
    *common = job.common;
    lt_buffer_append(&output->text, job.text.bytes, job.text.length);
    lt_buffer_append(&output->origins, job.text.origins, job.text.length);
    lt_arena_free(&vm.arena);
    if (status == LATENS_OK && (output->text.failed || output->origins.failed))
        return LT_FAIL_MEMORY(error);
    return status;
}

void lt_jinja_output_free(lt_jinja_output *output) {
    lt_buffer_free(&output->text);
    lt_buffer_free(&output->origins);
}
