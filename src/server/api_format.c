/* What a request demands of its reply's form. */
#include "server/api_chat.h"

/* Chat completions put the schema one level deeper than the other protocols do. */
static latens_status read_format(const json_object *body, const char **schema, latens_error *error) {
    static const char field[] = "response_format";
    json_object *format = lt_json_get(body, field);
    if (!format || api_has_type(format, "text"))
        return LATENS_OK;
    if (api_has_type(format, "json_object")) {
        *schema = "{\"type\": \"object\"}";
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

latens_status api_constrain(api_request *request, const json_object *body, latens_demands demands,
                            latens_error *error) {
    demands.size = sizeof demands;
    demands.single_call = request->single_call;
    LT_TRY(read_format(body, &demands.schema, error));
    LT_TRY(latens_constraint_create(&demands, request->rendered, &request->reply_format, &request->constraint,
                                    error));
    request->sampling.constraint = request->constraint;
    return LATENS_OK;
}
