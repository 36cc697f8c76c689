/* The request of POST /v1/chat/completions/batch: several conversations, with one choice for each. The first
 * conversation stays rendered, and sets up the parsers and the constraint of all. */
#include "server/api_chat.h"

#include "base/util.h"

static latens_status turns_at(const json_object *body, size_t index, api_turns *turns, latens_error *error) {
    json_object *messages = json_object_array_get_idx(lt_json_get(body, "messages"), index);
    *turns = (api_turns){0};
    return json_object_is_type(messages, json_type_array)
               ? api_serialise(messages, &turns->messages, error)
               : LT_FAIL_JSON(error, messages, "messages", "an array of conversations, each an array");
}

static latens_status check_start_of_reply(const api_request *request, latens_error *error) {
    const latens_reasoning *first = &request->sampling.reasoning;
    latens_reasoning own;
    LT_TRY(latens_prompt_reasoning(request->rendered, &request->reply_format, &own, error));
    if (own.is_open == first->is_open && strcmp(own.open, first->open) == 0)
        return LATENS_OK;
    return LT_FAIL_PARAM(error, LATENS_UNSUPPORTED, "messages",
                         "in 'messages', its reply and the first conversation's would not both begin with "
                         "reasoning; send it in another request");
}

/* Each conversation renders the template's variables again, so they count towards the cost of reading. */
static latens_status read_further(api_request *request, json_object *body, size_t index,
                                  latens_error *error) {
    api_prompt *prompt = &request->prompts[index];
    api_turns turns;
    const char *variables;
    LT_TRY(api_serialise(lt_json_get(body, "chat_template_kwargs"), &variables, error));
    LT_TRY(api_count_reading(request, variables, strlen(variables), error));
    LT_TRY(turns_at(body, index, &turns, error));
    LT_TRY(api_make_prompt(request, body, &turns, prompt, error));
    prompt->tokens = api_keep(request, prompt->tokens, prompt->count * sizeof *prompt->tokens);
    return prompt->tokens ? check_start_of_reply(request, error) : LT_FAIL_MEMORY(error);
}

static latens_status name_conversation(latens_status status, size_t index, latens_error *error) {
    if (status != LATENS_OK && (strstr(error->param, "messages") || strcmp(error->param, "prompt") == 0))
        lt_error_prefix(error, "conversation %zu", index);
    return status;
}

latens_status api_read_conversations(api_request *request, json_object *body, latens_error *error) {
    static const api_refusal refusals[] = {{"stream", "[false]"},          {"n", "[1]"},
                                           {"use_beam_search", "[false]"}, {"tools", "[[]]"},
                                           {"tool_choice", "[\"none\"]"},  {"echo", "[false]"},
                                           {"prompt_logprobs", "[]"},      {"return_prompt_text", "[false]"},
                                           {"kv_transfer_params", "[{}]"}};
    json_object *conversations;
    api_turns turns;
    LT_TRY(api_refuse_fields(body, refusals, LT_COUNT(refusals), error));
    LT_TRY(lt_json_require(body, "messages", error));
    LT_TRY(lt_json_get_array(body, "messages", &conversations, error));
    LT_TRY(turns_at(body, 0, &turns, error));
    LT_TRY(name_conversation(api_read_chat(request, body, &turns, "max_completion_tokens", error), 0, error));
    request->prompt_count = json_object_array_length(conversations);
    LT_TRY(api_check_choice_count(request, error));
    api_prompt *prompts = API_NEW(request, api_prompt, request->prompt_count);
    if (!prompts)
        return LT_FAIL_MEMORY(error);
    prompts[0] = request->prompts[0];
    request->prompts = prompts;
    latens_prompt *first = request->rendered;
    for (size_t i = 1; i < request->prompt_count; i++) {
        request->rendered = NULL;
        latens_status status = read_further(request, body, i, error);
        latens_prompt_destroy(request->rendered);
        request->rendered = first;
        LT_TRY(name_conversation(status, i, error));
    }
    return LATENS_OK;
}
