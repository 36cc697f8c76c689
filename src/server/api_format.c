/* Reads the fields that constrain a reply: its format and its thinking budget. */
#include "server/api_chat.h"

#include "base/util.h"

static const char any_object_schema[] = "{\"type\": \"object\"}";

/* Chat completions put the schema one level deeper than the other protocols do. */
static latens_status read_format(const json_object *body, const char **schema, latens_error *error) {
    static const char field[] = "response_format";
    json_object *format = lt_json_get(body, field);
    if (!format || api_has_type(format, "text"))
        return LATENS_OK;
    if (api_has_type(format, "json_object")) {
        *schema = any_object_schema;
        return LATENS_OK;
    }
    if (!api_has_type(format, "json_schema"))
        return LT_FAIL_PARAM(error, LATENS_INVALID, field,
                             "'%s' must be an object whose 'type' is text, json_object or json_schema",
                             field);
    json_object *nested = lt_json_get(format, "json_schema"),
                *own = lt_json_get(nested ? nested : format, "schema");
    if (!own)
        return LT_FAIL_PARAM(error, LATENS_INVALID, field, "'%s' of type json_schema needs a 'schema'",
                             field);
    return api_serialise(own, schema, error);
}

static latens_status read_choices(api_request *request, const json_object *array, latens_demands *demands,
                                  latens_error *error) {
    demands->choice_count = json_object_array_length(array);
    const char **choices = API_NEW(request, const char *, demands->choice_count + 1), *text;
    if (!choices)
        return LT_FAIL_MEMORY(error);
    for (size_t i = 0; i < demands->choice_count; i++) {
        LT_TRY(lt_json_as_string(json_object_array_get_idx(array, i), "choice", &text, NULL, error));
        choices[i] = api_keep(request, text, strlen(text));
        if (!choices[i])
            return LT_FAIL_MEMORY(error);
    }
    demands->choices = choices;
    request->is_constrained = true;
    return demands->choice_count ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "'choice' must not be empty");
}

/* Reads vLLM's `structured_outputs`, whose schema may be given as text. */
static latens_status read_structured_outputs(api_request *request, const json_object *form,
                                             latens_demands *demands, latens_error *error) {
    static const api_refusal refusals[] = {{"grammar", "[]"},
                                           {"structural_tag", "[]"},
                                           {"whitespace_pattern", "[]"},
                                           {"disable_any_whitespace", "[false]"},
                                           {"disable_additional_properties", "[false]"}};
    json_object *schema = lt_json_get(form, "json"), *choices = NULL;
    bool any_object = false;
    LT_TRY(api_refuse_fields(form, refusals, LT_COUNT(refusals), error));
    LT_TRY(lt_json_get_bool(form, "json_object", &any_object, error));
    LT_TRY(lt_json_get_string(form, "regex", &demands->regex, NULL, error));
    LT_TRY(lt_json_get_array(form, "choice", &choices, error));
    if (!!demands->schema + !!schema + any_object + !!demands->regex + !!choices > 1)
        return LT_FAIL(error, LATENS_INVALID,
                       "give only one of 'json', 'json_object', 'regex', 'choice' and 'response_format'");
    if (any_object)
        demands->schema = any_object_schema;
    if (json_object_is_type(schema, json_type_string))
        return lt_json_as_string(schema, "json", &demands->schema, NULL, error);
    return schema    ? api_serialise(schema, &demands->schema, error)
           : choices ? read_choices(request, choices, demands, error)
                     : LATENS_OK;
}

/* Anthropic's clients ask for no limit with a `budget_tokens` just below `max_tokens`. */
static latens_status read_thinking_budget(const json_object *body, latens_demands *demands,
                                          latens_error *error) {
    int budget = -1, max_tokens = INT32_MAX;
    LT_TRY(lt_json_get_int(lt_json_get(body, "thinking"), "budget_tokens", -1, INT32_MAX, &budget, error));
    lt_json_get_int(body, "max_tokens", 0, INT32_MAX, &max_tokens, NULL);
    budget = budget < max_tokens - 1 ? budget : -1;
    LT_TRY(lt_json_get_int(body, "thinking_token_budget", -1, INT32_MAX, &budget, error));
    demands->has_thinking_budget = budget >= 0;
    demands->thinking_token_budget = budget;
    return LATENS_OK;
}

/* Moves a text, which may be NULL, into the arena. */
static latens_status keep_demand(api_request *request, const char **text, latens_error *error) {
    if (!*text)
        return LATENS_OK;
    request->is_constrained = true;
    *text = api_keep(request, *text, strlen(*text));
    return *text ? LATENS_OK : LT_FAIL_MEMORY(error);
}

latens_status api_read_demands(api_request *request, const json_object *body, latens_demands demands,
                               latens_error *error) {
    demands.size = sizeof demands;
    demands.single_call = request->single_call;
    json_object *form = NULL;
    LT_TRY(read_format(body, &demands.schema, error));
    LT_TRY(lt_json_get_object(body, "structured_outputs", &form, error));
    latens_error cause;
    latens_status status = read_structured_outputs(request, form, &demands, &cause);
    if (status != LATENS_OK)
        return LT_FAIL_PARAM(error, status, "structured_outputs", "in 'structured_outputs': %s",
                             cause.message);
    LT_TRY(read_thinking_budget(body, &demands, error));
    request->is_constrained |=
        demands.requires_call || demands.allowed_function_count || demands.has_thinking_budget;
    if (request->rendered)
        LT_TRY(latens_prompt_reasoning(request->rendered, &request->reply_format,
                                       &request->sampling.reasoning, error));
    LT_TRY(keep_demand(request, &demands.regex, error));
    LT_TRY(keep_demand(request, &demands.schema, error));
    LT_TRY(keep_demand(request, &demands.function, error));
    request->demands = demands;
    return LATENS_OK;
}
