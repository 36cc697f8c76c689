/* What jinja2 cannot check: origins, limits, linear cost, messages, and safety on damaged templates. */
#include "base/json.h"
#include "base/util.h"
#include "text/jinja/jinja.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const lt_jinja_limits small = {.steps = 100000, .bytes = 4 * LT_MIB};

/* `text` is "héllo <b>", with origin 1. */
static latens_status render(const char *source, lt_jinja_limits limits, lt_jinja_output *output,
                            latens_error *error) {
    static const char json[] = "{\"text\": \"héllo <b>\", \"items\": [1, 2.5, null, {\"a\": \"b\"}]}";
    *output = (lt_jinja_output){0};
    lt_jinja *jinja;
    LT_TRY(lt_jinja_parse(source, strlen(source), &jinja, error));
    json_object *variables;
    assert_int_equal(lt_json_parse(json, strlen(json), &variables, NULL), LATENS_OK);
    lt_jinja_set_origin(lt_json_get(variables, "text"), 1);
    latens_status status = lt_jinja_render(jinja, variables, limits, output, error);
    json_object_put(variables);
    lt_jinja_destroy(jinja);
    return status;
}

static void assert_renders(const char *source, lt_jinja_limits limits, const char *text,
                           const char *origins) {
    lt_jinja_output output;
    latens_error error;
    if (render(source, limits, &output, &error) != LATENS_OK)
        fail_msg("%s: %s", source, error.message);
    assert_string_equal(output.text.data, text);
    for (size_t i = 0; origins && i < output.text.length; i++)
        assert_int_equal('0' + output.origins.data[i], origins[i]);
    lt_jinja_output_free(&output);
}

static void assert_fails(const char *source, latens_status status, const char *words) {
    lt_jinja_output output;
    latens_error error = {0};
    assert_int_equal(render(source, small, &output, &error), status);
    if (!strstr(error.message, words))
        fail_msg("expected \"%s\" in \"%s\"", words, error.message);
    lt_jinja_output_free(&output);
}

static void bytes_keep_their_origin(void **state) {
    (void)state;
    assert_renders("a{{ 'b' + text[:2] + 'c' }}", small, "abhéc", "001110");
    assert_renders("{{ text[:3] | replace('é', '--') | upper }}", small, "H--L", "1001");
    assert_renders("{{ {'k': text[1]} | tojson(true) }}", small, "{\"k\": \"\\u00e9\"}", "000000011111100");
    assert_renders("{{ '%s|%s' % (text[0], 1) }}", small, "h|1", "100");
    assert_renders("{{ 'a' + (text[-3:] + 'bc') }}", small, "a<b>bc", "011100");
    assert_renders("plain", small, "plain", "00000");
}

/* Copying the accumulator on each pass would take gigabytes. */
static void accumulating_is_linear(void **state) {
    (void)state;
    static const char *const cases[][3] = {{"''", "ns.out + text + '.'", "200000"},
                                           {"''", "text ~ '.' ~ ns.out", "200000"},
                                           {"''", "'(' + ns.out + ')' * 9", "200000"},
                                           {"[]", "ns.out + [i]", "20000"},
                                           {"range(20001) | list", "ns.out[1:]", "1"}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_buffer source = {0};
        lt_buffer_printf(&source,
                         "{%% set ns = namespace(out=%s) %%}{%% for i in range(20000) %%}"
                         "{%% set ns.out = %s %%}{%% endfor %%}{{ ns.out | length }}",
                         cases[i][0], cases[i][1]);
        assert_renders(source.data, (lt_jinja_limits){.steps = 1000000, .bytes = 16 * LT_MIB}, cases[i][2],
                       NULL);
        lt_buffer_free(&source);
    }
}

static void limits_stop_a_runaway_template(void **state) {
    (void)state;
    assert_fails("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", LATENS_INVALID,
                 "limit of 100000 steps");
    assert_fails("{{ 'a' * 9000000000000000000 }}", LATENS_INVALID, "limit of");
    assert_fails("{{ [1] * 9000000000000000000 }}", LATENS_INVALID, "limit of 4 MiB");
    assert_fails("{{ range(100001) }}", LATENS_INVALID, "limit of 100000");
    assert_fails("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", LATENS_INVALID, "limit of 1000 levels");
    assert_fails("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", LATENS_INVALID, "1000 levels");
    assert_fails("{{ items.append(items) }}{{ items | tojson }}", LATENS_INVALID, "1000 levels");
    assert_fails("{% set a, b = [], [] %}{{ a.append(b) }}{{ b.append(a) }}{{ a == b }}", LATENS_INVALID,
                 "1000 levels");
}

static void deep_sources_do_not_exhaust_the_stack(void **state) {
    (void)state;
    static const char *const shapes[][3] = {{"{{", "(", "}}"},
                                            {"{{", "[", "}}"},
                                            {"{{", "-", "1}}"},
                                            {"{{", "not ", "1}}"},
                                            {"{{1", "+1", "}}"},
                                            {"{{1", "|abs", "}}"},
                                            {"{{", "1 if 1 else ", "1}}"},
                                            {"{{", "1 is eq(", "1}}"},
                                            {"{%set ", "(", "%}"},
                                            {"", "{%if 1%}", ""},
                                            {"{%filter e", "|e", "%}{%endfilter%}"}};
    for (size_t i = 0; i < LT_COUNT(shapes); i++) {
        lt_buffer source = {0};
        lt_buffer_puts(&source, shapes[i][0]);
        for (int level = 0; level < 5000; level++)
            lt_buffer_puts(&source, shapes[i][1]);
        lt_buffer_puts(&source, shapes[i][2]);
        assert_fails(source.data, LATENS_INVALID, "1000 levels");
        lt_buffer_free(&source);
    }
}

static void errors_name_the_construct_and_its_line(void **state) {
    (void)state;
    assert_fails("a\r\n{# \n #}{% extends 'b' %}", LATENS_UNSUPPORTED, "line 3: the tag 'extends' is not");
    assert_fails("{{ 'a\n' ~\n text | wordwrap }}", LATENS_UNSUPPORTED, "line 3: the filter 'wordwrap'");
    assert_fails("\n{{ 1 is prime }}", LATENS_UNSUPPORTED, "line 2: the test 'prime'");
    assert_fails("\n{{ text.swapcase() }}", LATENS_UNSUPPORTED, "line 2: the method 'swapcase' of a string");
    assert_fails("{{ 2 ** 63 }}", LATENS_UNSUPPORTED, "line 1: an integer beyond 64 bits");
    assert_fails("\n{% if 1 %}\n\n", LATENS_INVALID, "line 2: this block is never closed with 'endif'");
    assert_fails("{% if 1 -%}\n\n{{ items[3].c.d }}{% endif %}", LATENS_INVALID, "line 3: 'c' is undefined");
    assert_fails("{{ text +\n1 }}", LATENS_INVALID, "line 1: '+' does not apply to a string and an integer");
}

/* Splices pieces of a template over each other. Whatever results must render or fail with a line. */
static void damaged_templates_fail_cleanly(void **state) {
    (void)state;
    static const char seed[] =
        "{% macro m(a, b=2) %}{{ a[1:-1:b] ~ caller(varargs) }}{% endmacro %}{% set n = namespace(x=[]) %}"
        "{%- for k in items if k != none recursive %}{{ loop.cycle(k, '\\x41') | tojson(indent=1) }}"
        "{% set n.x = n.x + [k] %}{% else %}{% raw %}{{{% endraw %}{% endfor -%} {# c #}"
        "{% call(v) m(text) %}{{ '%5s {:>3}'.format(0x1f) % 1.5e3 }}{% endcall %}{{ items[-1] | dictsort }}"
        "{{ text.rsplit(' ', 1) | map('center', 7) | sort | join * (7 // n.x.pop(0)) }}";
    enum { LENGTH = sizeof seed - 1, LONGEST = 12 };
    int rendered = 0;
    for (uint64_t round = 0; round < 5000; round++) {
        uint64_t random = lt_mix64(round);
        size_t cut = random % (LENGTH - LONGEST), from = (random >> 16) % (LENGTH - LONGEST);
        lt_buffer source = {0};
        lt_buffer_append(&source, seed, cut);
        lt_buffer_append(&source, seed + from, (random >> 32) % LONGEST);
        lt_buffer_puts(&source, seed + cut + (random >> 48) % LONGEST);
        lt_jinja_output output;
        latens_error error;
        if (render(source.data, small, &output, &error) == LATENS_OK)
            rendered++;
        else
            assert_memory_equal(error.message, "line 1: ", 8);
        lt_jinja_output_free(&output);
        lt_buffer_free(&source);
    }
    assert_true(rendered > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(bytes_keep_their_origin),
                                       cmocka_unit_test(accumulating_is_linear),
                                       cmocka_unit_test(limits_stop_a_runaway_template),
                                       cmocka_unit_test(deep_sources_do_not_exhaust_the_stack),
                                       cmocka_unit_test(errors_name_the_construct_and_its_line),
                                       cmocka_unit_test(damaged_templates_fail_cleanly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
