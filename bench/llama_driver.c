/* Times llama.cpp, or ik_llama.cpp if IK_LLAMA is defined, on the work that their llama-bench times: random
 * tokens, logits for the last token of each sequence, and no sampling. bench/cpu.py compiles it.
 *
 *     llama_driver MODEL
 *
 * Each line of input has NAME=NUMBER for every member of `settings`, each after a space, and is answered by a
 * line of JSON. The first also says how to load the model. Each of `steps` steps gives every sequence
 * `tokens`.
 *
 * llama-bench takes minutes to compute a long context. Here the library enters the `depth` tokens in its
 * cache and is then told to skip their graph. Their rows stay zero, and take as long to attend to as any
 * others. */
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
    int sequences, depth, tokens, steps;
    int threads, flash_attention, ubatch, repack, mmap, bf16_cache;
    int mla, attention_mib, merge; /* ik_llama.cpp's -mla, -amb, and -mqkv with -muge */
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

static struct llama_model *load_model(const char *path, const settings *s) {
    struct llama_model_params load = llama_model_default_params();
    load.n_gpu_layers = 0;
#ifdef IK_LLAMA
    load.mla = s->mla;
    load.merge_qkv = load.merge_up_gate_exps = s->merge;
    load.repack_tensors = s->repack;
    load.use_mmap = s->mmap && !s->repack;
#else
    load.use_extra_bufts = s->repack;
    load.load_mode = s->mmap ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
#endif
    return llama_model_load_from_file(path, load);
}

static struct llama_context *open_context(struct llama_model *model, const settings *s, observer *o) {
    struct llama_context_params run = llama_context_default_params();
    run.n_ctx = s->sequences * ((s->depth + s->tokens * s->steps + 255) / 256 * 256);
    run.n_seq_max = s->sequences;
    run.n_batch = MAX_BATCH;
    run.n_ubatch = s->ubatch;
    run.n_threads = run.n_threads_batch = s->threads;
    run.type_k = run.type_v = s->bf16_cache ? GGML_TYPE_BF16 : GGML_TYPE_F16;
    run.cb_eval = observe;
    run.cb_eval_user_data = o;
#ifdef IK_LLAMA
    run.mla_attn = s->mla;
    run.attn_max_batch = s->attention_mib;
    run.flash_attn = s->flash_attention;
#else
    run.flash_attn_type = s->flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#endif
    return llama_init_from_model(model, run);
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

static bool measure(struct llama_model *model, const settings *s) {
    observer o = {RUN, 0};
    struct llama_context *context = open_context(model, s, &o);
    if (!context)
        return false;
    warm_up(context, s, &o);
    fill_cache(context, s, &o);

    o.mode = RUN;
    double start = now();
    for (int i = 0; i < s->steps; i++)
        step(context, s->sequences, s->depth + i * s->tokens, s->tokens);
    printf("\n{\"tokens_per_second\": %.6g, \"step_experts\": %d}\n",
           s->sequences * s->tokens * s->steps / (now() - start), o.experts);
    fflush(stdout);
    llama_free(context);
    return true;
}

static int number_after(const char *key, const char *line) {
    const char *found = strstr(line, key);
    if (!found) {
        fprintf(stderr, "llama_driver needs%sNUMBER\n", key);
        exit(EXIT_FAILURE);
    }
    return atoi(found + strlen(key));
}

#define READ(name) .name = number_after(" " #name "=", line)

int main(int count, char **arguments) {
    struct llama_model *model = NULL;
    llama_backend_init();
    for (char line[1024]; count == 2 && fgets(line, sizeof line, stdin);) {
        settings s = {READ(sequences), READ(depth),           READ(tokens), READ(steps),
                      READ(threads),   READ(flash_attention), READ(ubatch), READ(repack),
                      READ(mmap),      READ(bf16_cache),      READ(mla),    READ(attention_mib),
                      READ(merge)};
        model = model ? model : load_model(arguments[1], &s);
        if (!model || !measure(model, &s))
            return EXIT_FAILURE;
    }
    return model ? EXIT_SUCCESS : EXIT_FAILURE;
}
