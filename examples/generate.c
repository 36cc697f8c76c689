/* Continues a text, and prints the tokens as they come.
 *
 *     generate MODEL PROMPT */
#include <latens/engine.h>

#include <stdio.h>
#include <string.h>

static latens_status submit(latens_engine *engine, const char *text, latens_error *error) {
    const latens_tokenizer *tokenizer = latens_engine_describe(engine)->tokenizer;
    if (!tokenizer) {
        *error = (latens_error){LATENS_NOT_FOUND, .message = "the checkpoint has no tokenizer"};
        return error->status;
    }
    latens_request request;
    latens_request_init(engine, &request, sizeof request);
    request.max_tokens = 32;
    request.temperature = 0;

    int32_t *tokens;
    latens_status status = latens_tokenizer_encode(tokenizer, text, strlen(text), LATENS_ADD_SPECIAL_TOKENS,
                                                   &tokens, &request.prompt_count, error);
    if (status != LATENS_OK)
        return status;
    request.prompt = tokens;
    uint64_t id;
    status = latens_engine_submit(engine, &request, &id, error);
    latens_free(tokens);
    return status;
}

static latens_status print_reply(latens_engine *engine, latens_error *error) {
    latens_finish finish = LATENS_FINISH_NONE;
    while (finish == LATENS_FINISH_NONE) {
        latens_output *output = latens_engine_next(engine, -1);
        fwrite(output->text, 1, output->text_length, stdout);
        fflush(stdout);
        finish = output->finish;
        if (finish == LATENS_FINISH_ERROR)
            *error = *output->error;
        latens_output_destroy(output);
    }
    putchar('\n');
    return finish == LATENS_FINISH_ERROR ? error->status : LATENS_OK;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: generate MODEL PROMPT\n");
        return 2;
    }
    latens_error error;
    latens_options *options = NULL;
    latens_engine *engine = NULL;
    bool failed = latens_options_create(NULL, &options, &error) ||
                  latens_options_set(options, "max-num-seqs", "1", &error) ||
                  latens_engine_create(argv[1], options, &engine, &error) ||
                  submit(engine, argv[2], &error) || print_reply(engine, &error);
    if (failed)
        fprintf(stderr, "generate: %s\n", error.message);
    latens_engine_destroy(engine);
    latens_options_destroy(options);
    return failed;
}
