/* Clients know seven reasoning efforts, and a model has two or three. Its template may refuse the others, or
 * take them for its default. */
#include "text/chat/chat.h"

#include "base/util.h"

const char *const lt_efforts[LT_EFFORT_COUNT] = {"no_think", "none", "minimal", "low",
                                                 "medium",   "high", "xhigh",   "max"};

/* The first two of lt_efforts both mean no thinking. */
enum { FIRST_THINKING_EFFORT = 2 };

static const char *nearest_effort(unsigned efforts, int wanted) {
    if (wanted >= FIRST_THINKING_EFFORT && efforts >> FIRST_THINKING_EFFORT)
        efforts &= ~0u << FIRST_THINKING_EFFORT;
    else if (wanted < FIRST_THINKING_EFFORT && !(efforts >> wanted & 1))
        wanted = 0;
    for (int distance = 0; distance < LT_EFFORT_COUNT; distance++) {
        if (efforts >> (wanted + distance) & 1) /* a tie goes to the higher */
            return lt_efforts[wanted + distance];
        if (distance <= wanted && efforts >> (wanted - distance) & 1)
            return lt_efforts[wanted - distance];
    }
    return NULL;
}

/* The effort to pass to the template, or NULL for its default. A number is passed on, since some models take
 * one. */
static const char *choose_effort(const lt_chat_template *template, const char *effort) {
    if (!template->efforts || (*effort && !effort[strspn(effort, "0123456789")]))
        return effort;
    for (int i = 0; i < LT_EFFORT_COUNT; i++)
        if (strcmp(effort, lt_efforts[i]) == 0)
            return nearest_effort(template->efforts, i);
    return lt_chat_template_names(template, effort) ? effort : NULL;
}

static bool is_false(const json_object *value) {
    return json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
}

/* A template with the effort "no_think" has no other switch for thinking. */
latens_status lt_chat_set_effort(const lt_chat_template *template, const char *effort, json_object *variables,
                                 latens_error *error) {
    if (template->efforts & 1 && (effort || !lt_json_get(variables, "reasoning_effort")) &&
        (is_false(lt_json_get(variables, "enable_thinking")) || is_false(lt_json_get(variables, "thinking"))))
        effort = lt_efforts[0];
    if (!effort)
        return LATENS_OK;
    json_object_object_del(variables, "reasoning_effort");
    effort = choose_effort(template, effort);
    return effort ? lt_field_put(variables, "reasoning_effort", json_object_new_string(effort), error)
                  : LATENS_OK;
}
