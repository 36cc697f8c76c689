#include "server/batch.h"

#include "base/file.h"
#include "base/json_reader.h"
#include "base/util.h"
#include "server/api_chat.h"
#include "server/openai.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

static const struct {
    const char *url;
    const api_route *route;
} ROUTES[] = {{"/v1/chat/completions", &api_chat},
              {"/v1/completions", &api_completions},
              {"/v1/messages", &api_messages},
              {"/v1/responses", &api_responses}};

/* Reading requests. They usually have a line each, but may be indented, or the items of one array. */

typedef struct request_reader {
    lt_json_reader json;
    const char *latest; /* where the latest request starts */
    bool is_array;
} request_reader;

static request_reader reader_of(const lt_buffer *input) {
    request_reader reader = {.json = lt_json_reader_of(input->data, input->length)};
    reader.is_array = lt_json_peek(&reader.json) == '[';
    if (reader.is_array)
        lt_json_enter(&reader.json, '[');
    return reader;
}

static latens_status check_request(const json_object *request, latens_error *error) {
    const char *text;
    json_object *body;
    if (!json_object_is_type(request, json_type_object))
        return LT_FAIL(error, LATENS_INVALID, "it must be an object with 'custom_id', 'url' and 'body'");
    LT_TRY(lt_json_require(request, "custom_id", error));
    LT_TRY(lt_json_require(request, "url", error));
    LT_TRY(lt_json_get_string(request, "url", &text, NULL, error));
    LT_TRY(lt_json_require(request, "body", error));
    return lt_json_get_object(request, "body", &body, error);
}

/* *request is NULL at the end, and the caller releases it whatever the result. Files that were joined may
 * have a byte-order mark before any request. */
static latens_status next_request(request_reader *reader, json_object **request, latens_error *error) {
    lt_json_reader *json = &reader->json;
    *request = NULL;
    lt_json_peek(json);
    json->at += lt_byte_order_mark(json->at, (size_t)(json->end - json->at));
    bool more = reader->is_array ? lt_json_next_item(json) : lt_json_peek(json) != '\0';
    lt_json_peek(json);
    reader->latest = json->at;
    if (more)
        *request = lt_json_read_value(json);
    return more && !json->fault ? check_request(*request, error) : lt_json_finish(json, error);
}

latens_status batch_check(const lt_buffer *input, size_t *count, latens_error *error) {
    request_reader reader = reader_of(input);
    latens_status status = LATENS_OK;
    *count = 0;
    for (bool more = true; more && status == LATENS_OK; *count += more) {
        json_object *request;
        status = next_request(&reader, &request, error);
        more = request != NULL;
        json_object_put(request);
    }
    if (status == LATENS_OK)
        return *count ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "it holds no requests");
    size_t line = 1;
    for (const char *at = reader.json.start; at < reader.latest; at++)
        line += *at == '\n';
    lt_error_prefix(error, "the request from line %zu", line);
    return status;
}

/* Answering requests. */

typedef struct batch_entry {
    api_request request; /* the first member, so a choice leads to its entry; freed when it ends */
    const api_route *route;
    size_t running; /* sequences in the engine */
    size_t bytes;   /* memory that the entry holds */
    latens_error error;
    lt_buffer line; /* the entry's output line, complete once nothing is running */
    STAILQ_ENTRY(batch_entry) link;
} batch_entry;

typedef struct batch {
    const server_config *config;
    STAILQ_HEAD(, batch_entry) entries; /* started, and not written yet */
    size_t running, bytes;              /* sums over `entries` */
    size_t written, failures;
} batch;

static latens_status submit(batch_entry *entry, json_object *line, latens_error *error) {
    api_request *request = &entry->request;
    const char *body;
    const json_object *url = lt_json_get(line, "url");
    for (size_t i = 0; i < LT_COUNT(ROUTES); i++) /* files for Azure leave out the version */
        if (lt_json_is(url, ROUTES[i].url) || lt_json_is(url, ROUTES[i].url + strlen("/v1")))
            entry->route = ROUTES[i].route;
    if (!entry->route)
        return LT_FAIL_PARAM(
            error, LATENS_INVALID, "url",
            "'url' must be /v1/chat/completions, /v1/completions, /v1/messages or /v1/responses");
    LT_TRY(api_serialise(lt_json_get(line, "body"), &body, error));
    LT_TRY(api_request_read(request, entry->route, body, strlen(body), NULL, error));
    if (request->stream)
        return LT_FAIL_PARAM(error, LATENS_INVALID, "stream", "'stream' cannot be used in a batch");
    if (request->is_constrained)
        LT_TRY(api_request_compile(request, entry->route, error));
    LT_TRY(api_request_name(request, entry->route, NULL, error));
    LT_TRY(api_request_submit(request, error));
    entry->running = request->choice_count;
    return LATENS_OK;
}

static void set_bytes(batch *b, batch_entry *entry, size_t bytes) {
    b->bytes += bytes - entry->bytes;
    entry->bytes = bytes;
}

static void finish(batch *b, batch_entry *entry) {
    lt_buffer *line = &entry->line;
    bool failed = entry->error.status != LATENS_OK;
    int status = failed ? api_http_status(&entry->error) : 200;
    lt_buffer_printf(line, ",\"response\":{\"status_code\":%d,\"request_id\":\"%s\",\"body\":", status,
                     entry->request.id);
    if (failed) {
        lt_buffer_puts(line, "null},\"error\":");
        openai_write_error(status, &entry->error, line);
    } else {
        entry->route->write_reply(&entry->request, line);
        lt_buffer_puts(line, "},\"error\":null");
    }
    lt_buffer_puts(line, "}\n");
    b->failures += failed;
    api_request_free(&entry->request);
    set_bytes(b, entry, sizeof *entry + line->capacity);
}

static latens_status start_entry(batch *b, json_object *line, size_t number, latens_error *error) {
    const char *custom_id;
    LT_TRY(api_serialise(lt_json_get(line, "custom_id"), &custom_id, error));
    batch_entry *entry = calloc(1, sizeof *entry);
    if (!entry)
        return LT_FAIL_MEMORY(error);
    STAILQ_INSERT_TAIL(&b->entries, entry, link);
    entry->request =
        (api_request){.config = b->config, .tokenizer = latens_engine_describe(b->config->engine)->tokenizer};
    lt_buffer_printf(&entry->line, "{\"id\":\"batch_req_%zu\",\"custom_id\":%s", number, custom_id);
    entry->error.status = submit(entry, line, &entry->error);
    b->running += entry->running;
    set_bytes(b, entry, entry->request.held_bytes);
    if (!entry->running)
        finish(b, entry);
    return LATENS_OK;
}

static void take_output(batch *b, latens_output *output) {
    api_choice *choice = (api_choice *)output->user + output->index;
    batch_entry *entry = (batch_entry *)choice->request;
    if (!api_choice_take(choice, output))
        (void)LT_FAIL_MEMORY(&entry->error);
    if (output->error)
        entry->error = *output->error;
    b->running -= output->finish != LATENS_FINISH_NONE;
    if (output->finish != LATENS_FINISH_NONE && --entry->running == 0)
        finish(b, entry);
    latens_output_destroy(output);
}

static void drop_first(batch *b) {
    batch_entry *entry = STAILQ_FIRST(&b->entries);
    STAILQ_REMOVE_HEAD(&b->entries, link);
    set_bytes(b, entry, 0);
    api_request_free(&entry->request);
    lt_buffer_free(&entry->line);
    free(entry);
}

static latens_status write_finished(batch *b, size_t count, FILE *output, latens_error *error) {
    for (batch_entry *entry; (entry = STAILQ_FIRST(&b->entries)) && !entry->running; drop_first(b)) {
        if (entry->line.failed)
            return LT_FAIL_MEMORY(error);
        if (fputs(entry->line.data, output) == EOF || fflush(output) != 0)
            return LT_FAIL(error, LATENS_IO, "cannot write the results: %s", strerror(errno));
        lt_progress(b->config->observer, "answering", ++b->written, count);
    }
    return LATENS_OK;
}

/* Reading goes on while the engine works, until as much is queued as the server would allow. */
static latens_status answer_all(batch *b, request_reader *reader, size_t count, FILE *output,
                                latens_error *error) {
    const server_config *config = b->config;
    for (size_t started = 0; b->written < count;) {
        if (started < count && b->running < config->max_sequences && b->bytes < config->max_memory_bytes) {
            json_object *line;
            latens_status status = next_request(reader, &line, error);
            if (status == LATENS_OK)
                status = start_entry(b, line, ++started, error);
            json_object_put(line);
            LT_TRY(status);
        } else {
            take_output(b, latens_engine_next(config->engine, -1));
        }
        for (latens_output *next; (next = latens_engine_next(config->engine, 0));)
            take_output(b, next);
        LT_TRY(write_finished(b, count, output, error));
    }
    return latens_engine_health(config->engine, error);
}

latens_status batch_run(const server_config *config, const lt_buffer *input, size_t count, FILE *output,
                        latens_error *error) {
    batch b = {.config = config, .entries = STAILQ_HEAD_INITIALIZER(b.entries)};
    request_reader reader = reader_of(input);
    latens_status status = answer_all(&b, &reader, count, output, error);
    while (!STAILQ_EMPTY(&b.entries))
        drop_first(&b);
    if (b.failures)
        lt_log(config->observer, LATENS_LOG_WARNING, "%zu of %zu requests failed; their lines say why",
               b.failures, count);
    return status;
}
