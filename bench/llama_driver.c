/* Times llama.cpp, or ik_llama.cpp if IK_LLAMA is defined, on the work that their llama-bench times: random
 * tokens, logits for the last token of each sequence, and no sampling. bench/cpu.py compiles it.
 *
 *     llama_driver MODEL THREADS FLASH_ATTENTION UBATCH REPACK MMAP SEQUENCES DEPTH TOKENS STEPS
 *
 * Each of STEPS steps gives every sequence TOKENS tokens. The result is one line of JSON.
 *
 * llama-bench takes minutes to compute a long context. Here the library enters the DEPTH tokens in its cache
 * and is then told to skip their graph. Their rows stay zero, and take as long to attend to as any others. */
#include <llama.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_BATCH = 2048, MAX_EXPERTS = 1024, VOCABULARY = 100000 };

#ifdef IK_LLAMA
typedef int answer; /* of a callback */
#else
typedef bool answer;
#endif

typedef struct settings {
    int threads, flash_attention, ubatch, repack, mmap, sequences, depth, tokens, steps;
} settings;

typedef struct observer {
    enum { RUN, SKIP, COUNT_EXPERTS } mode;
    int experts; /* distinct ones, summed over layers */
} observer;

/* `choices` is [tokens][experts for each token]. */
static int count_distinct(const struct ggml_tensor *choices) {
    bool seen[MAX_EXPERTS] = {false};
    int count = 0;
    for (int64_t token = 0; token < choices->ne[1]; token++) {
        const int32_t *experts = (const int32_t *)((const char *)choices->data + token * choices->nb[1]);
        for (int64_t i = 0; i < choices->ne[0]; i++) {
            count += !seen[experts[i]];
            seen[experts[i]] = true;
        }
    }
    return count;
}

/* The library asks whether to stop at each node, and after computing such a node whether to go on. */
static answer observe(struct ggml_tensor *node, bool ask, void *data) {
    static const char routing[] = "ffn_moe_topk";
    observer *o = data;
    if (o->mode != COUNT_EXPERTS)
        return ask && o->mode == SKIP;
    if (ask)
        return !strncmp(node->name, routing, strlen(routing));
    o->experts += count_distinct(node);
    return true;
}

static struct llama_context *open_context(const char *path, const settings *s, observer *o) {
    struct llama_model_params load = llama_model_default_params();
    struct llama_context_params run = llama_context_default_params();
    load.n_gpu_layers = 0;
    run.n_ctx = s->sequences * ((s->depth + s->tokens * s->steps + 255) / 256 * 256);
    run.n_seq_max = s->sequences;
    run.n_batch = MAX_BATCH;
    run.n_ubatch = s->ubatch;
    run.n_threads = run.n_threads_batch = s->threads;
    run.cb_eval = observe;
    run.cb_eval_user_data = o;
#ifdef IK_LLAMA
    load.mla = run.mla_attn = 3;
    load.flash_attn = run.flash_attn = s->flash_attention;
    load.repack_tensors = s->repack;
    load.use_mmap = s->mmap && !s->repack;
#else
    run.flash_attn_type = s->flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    load.use_extra_bufts = s->repack;
    load.load_mode = s->mmap ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
#endif
    struct llama_model *model = llama_model_load_from_file(path, load);
    return model ? llama_init_from_model(model, run) : NULL;
}

static void forget_from(struct llama_context *context, int position) {
#ifdef IK_LLAMA
    llama_kv_cache_seq_rm(context, -1, position, -1);
#else
    llama_memory_seq_rm(llama_get_memory(context), -1, position, -1);
#endif
}

static void step(struct llama_context *context, int sequences, int position, int tokens) {
    struct llama_batch batch = llama_batch_init(sequences * tokens, 0, 1);
    batch.n_tokens = sequences * tokens;
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.token[i] = rand() % VOCABULARY;
        batch.pos[i] = position + i % tokens;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = i / tokens;
        batch.logits[i] = i % tokens == tokens - 1;
    }
    if (llama_decode(context, batch)) {
        fputs("llama_decode failed\n", stderr);
        exit(EXIT_FAILURE);
    }
    llama_synchronize(context);
    llama_batch_free(batch);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* One step of the same kind, with nothing cached, which also shows how widely it is routed. */
static void warm_up(struct llama_context *context, const settings *s, observer *o) {
    o->mode = COUNT_EXPERTS;
    step(context, s->sequences, 0, s->tokens);
    forget_from(context, 0);
}

static void fill_cache(struct llama_context *context, const settings *s, observer *o) {
    int most = MAX_BATCH / s->sequences;
    o->mode = SKIP;
    for (int position = 0; position < s->depth; position += most)
        step(context, s->sequences, position, s->depth - position < most ? s->depth - position : most);
}

int main(int count, char **arguments) {
    if (count != 11) {
        fputs("llama_driver takes a model and nine numbers\n", stderr);
        return EXIT_FAILURE;
    }
    settings s = {atoi(arguments[2]), atoi(arguments[3]), atoi(arguments[4]),
                  atoi(arguments[5]), atoi(arguments[6]), atoi(arguments[7]),
                  atoi(arguments[8]), atoi(arguments[9]), atoi(arguments[10])};
    observer o = {RUN, 0};
    llama_backend_init();
    struct llama_context *context = open_context(arguments[1], &s, &o);
    if (!context)
        return EXIT_FAILURE;
    warm_up(context, &s, &o);
    fill_cache(context, &s, &o);

    o.mode = RUN;
    double start = now();
    for (int i = 0; i < s.steps; i++)
        step(context, s.sequences, s.depth + i * s.tokens, s.tokens);
    printf("{\"tokens_per_second\": %.6g, \"step_experts\": %d}\n",
           s.sequences * s.tokens * s.steps / (now() - start), o.experts);
    return EXIT_SUCCESS;
}
