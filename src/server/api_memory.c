/* Estimates of the memory that a request takes, from which the server picks its workers and keeps its budget.
 */
#include "server/api.h"

#include "base/util.h"

enum { MAX_CONTAINERS = 1 << 18, MAX_VALUES = 1 << 22 };

enum {
    CONTAINER_BYTES = 800, /* what json-c allocates for the two bytes of "{}" */
    VALUE_BYTES = 80,
    PROMPT_BYTES = 48 << 10,    /* the engine's settings for a prompt */
    FILTER_BYTES = 1 << 20,     /* the most for a prompt's allowed tokens and bad words */
    CHOICE_BYTES = 4 << 10,     /* a sequence in the engine, its parser, and its frame in the reply */
    CONSTRAINT_BYTES = 1 << 20, /* a constraint's matcher; the grammar is counted once it is compiled */
    TOKEN_BYTES = 16,           /* a token's id or text in a reply */
    LOGPROB_BYTES = 96          /* one log-probability in a reply */
};

typedef struct json_census {
    size_t containers, values;
} json_census;

static json_census take_census(const char *text, size_t length) {
    json_census census = {.values = 1};
    bool in_string = false;
    for (size_t i = 0;
         i < length && (i += in_string ? lt_json_plain_ascii(text + i, length - i) : 0) < length; i++) {
        if (text[i] == '\\')
            i++;
        else if (text[i] == '"')
            in_string = !in_string;
        else if (!in_string) { /* a branch would be mispredicted for each token id */
            census.containers += (size_t)((text[i] == '{') | (text[i] == '['));
            census.values += (size_t)((text[i] == ',') | (text[i] == ':'));
        }
    }
    return census;
}

static size_t tree_bytes(json_census census) {
    return census.containers * CONTAINER_BYTES + census.values * VALUE_BYTES;
}

/* A conversation is parsed a second time for its template. */
latens_status api_count_reading(api_request *request, const char *json, size_t length, latens_error *error) {
    json_census census = take_census(json, length);
    if (census.containers > MAX_CONTAINERS)
        return LT_FAIL(error, LATENS_INVALID, "the body has %zu JSON objects and arrays; the limit is %d",
                       census.containers, MAX_CONTAINERS);
    if (census.values > MAX_VALUES)
        return LT_FAIL(error, LATENS_INVALID, "the body has %zu JSON keys and values; the limit is %d",
                       census.values, MAX_VALUES);
    bool is_body = !request->reading_bytes;
    request->reading_bytes += API_READING_BYTES_PER_BYTE * length + 2 * tree_bytes(census);
    if (!is_body &&
        request->reading_bytes > LT_GIB + API_READING_BYTES_PER_BYTE * request->config->max_body_bytes)
        return LT_FAIL(error, LATENS_INVALID,
                       "the request is too large with the stored items that it refers to, or the fields that "
                       "its conversations share");
    bool fits = !request->max_reading_bytes || request->reading_bytes <= request->max_reading_bytes;
    return fits ? LATENS_OK : LT_FAIL_MEMORY(error);
}

size_t api_tree_bytes(const char *json) {
    size_t length = json ? strlen(json) : 0;
    return length + tree_bytes(take_census(json, length));
}

/* Memory for one position's log-probabilities: the engine's entry, the server's copy and its JSON. */
static size_t logprobs_bytes(int32_t alternatives) {
    return alternatives < 0 ? 0 : 2 * sizeof(latens_logprobs) + (size_t)(1 + alternatives) * LOGPROB_BYTES;
}

size_t api_echo_bytes(const api_request *request, const api_prompt *prompt) {
    size_t token_bytes = (size_t)(request->echo + request->return_token_ids) * TOKEN_BYTES;
    size_t text_bytes = (request->returns_prompt_text ? request->rendered->text_length : 0) +
                        (request->echoed_message ? strlen(request->echoed_message) : 0);
    return text_bytes + prompt->count * (token_bytes + logprobs_bytes(request->sampling.prompt_logprobs));
}

size_t api_output_bytes(const api_request *request, const latens_output *output) {
    return 2 * output->text_length +
           output->token_count *
               (TOKEN_BYTES +
                logprobs_bytes(request->sampling.logprobs + (int32_t)request->sampling.logprob_token_count));
}

size_t api_untaken_bytes(const api_request *request, const latens_output *output) {
    size_t alternatives = output->alternatives ? (size_t)request->sampling.logprobs : 0;
    return sizeof *output + output->text_length * (1 + sizeof *output->text_tokens) +
           output->token_count * (sizeof(latens_logprobs) + alternatives * sizeof(latens_alternative));
}

latens_status api_count_memory(api_request *request, latens_error *error) {
    size_t settings_bytes = 0,
           prompt_copies = 1 + (request->sampling.use_beam_search ? (size_t)request->n : 0);
    if (request->sampling.allowed_token_count || request->sampling.bad_word_count)
        settings_bytes = FILTER_BYTES;
    for (size_t i = 0; i < request->sampling.stop_count; i++)
        settings_bytes += strlen(request->sampling.stop[i]);
    for (size_t i = 0; i < request->prompt_count; i++) {
        const api_prompt *prompt = &request->prompts[i];
        request->held_bytes +=
            PROMPT_BYTES + settings_bytes + prompt_copies * prompt->count * sizeof *prompt->tokens;
        request->echo_bytes += (size_t)request->n * api_echo_bytes(request, prompt);
    }
    request->held_bytes += request->arena.bytes + request->choice_count * CHOICE_BYTES + request->echo_bytes;
    request->held_bytes += request->is_constrained ? CONSTRAINT_BYTES : 0;
    size_t limit = request->config->max_memory_bytes;
    if (request->held_bytes <= limit)
        return LATENS_OK;
    return LT_FAIL(error, LATENS_INVALID,
                   "the request and its reply would take %zu MiB, and the server has %zu for all requests "
                   "(--max-request-memory-bytes); send fewer prompts, or ask for fewer choices or scores",
                   request->held_bytes / LT_MIB, limit / LT_MIB);
}
