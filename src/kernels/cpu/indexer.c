/* The indexer of sparse attention. Here the keys are a panel's lanes and the queries' heads are broadcast, so
 * that the sum over heads needs no sum across a vector. A task has a few tokens, and one share of their keys.
 */
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/select.h"
#include "kernels/cpu/slots.h"

enum {
    QUERY_BYTES = 256 << 10, /* for a task's queries, unless one token's take more */
    MIN_SHARE_KEYS = 256,
};

typedef struct score_job {
    const lt_index_scores_args *args;
    char *workspaces;
    int token_block, shares;
} score_job;

/* Consecutive tokens of one sequence. */
typedef struct scoring {
    const lt_index_scores_args *args;
    const int32_t *page_table;
    int first_token, tokens;
    lt_panels queries;    /* narrow: a row for each token and head */
    lt_panels rows, keys; /* a panel's worth of keys: narrow as they are read, and wide */
    lt_panels dots;       /* [keys][heads] */
    uint8_t *rounded;     /* one head's query */
    lt_prefetch_queue queue;
} scoring;

static void load_queries(scoring *s) {
    const lt_index_scores_args *args = s->args;
    int dim = args->keys.width;
    for (int row = 0; row < s->tokens * args->heads; row++) {
        const float *query =
            lt_rows_at(args->queries, s->first_token + row / args->heads, (int64_t)(row % args->heads) * dim)
                .data;
        float *to = lt_panel_element(&s->queries, row, 0);
        if (args->keys.format == LT_ROWS_FP8_SCALED) {
            float scale = lt_key_scale(lt_largest_magnitude(query, dim));
            lt_narrow_e4m3(s->rounded, query, dim, scale);
            lt_dequantize_e4m3(to, s->rounded, dim, scale);
        } else {
            memcpy(to, query, (size_t)dim * sizeof *to);
        }
    }
}

/* Packs a panel of keys from `position`, and queues the next. */
static void load_keys(scoring *s, int position, int end) {
    const lt_paged_rows *cache = &s->args->keys;
    lt_scaled_row rows[PANEL_LANES];
    s->keys.tokens = LT_MIN(PANEL_LANES, end - position);
    lt_prefetch_clear(&s->queue);
    for (int i = 0; i < s->keys.tokens; i++, position++) {
        rows[i] = (lt_scaled_row){lt_panel_element(&s->rows, i, 0), 1};
        lt_read_slot(rows[i].data, cache, lt_slot_at(cache, s->page_table, position), 0, cache->width);
        if (position + PANEL_LANES < end)
            lt_prefetch_slot(&s->queue, cache, lt_slot_at(cache, s->page_table, position + PANEL_LANES), 0,
                             cache->width);
    }
    lt_pack(&s->keys, cache->width, rows, NULL);
}

static void score_panel(scoring *s, int t, int position) {
    const lt_index_scores_args *args = s->args;
    lt_operand heads = {lt_panel_element(&s->queries, (t - s->first_token) * args->heads, 0),
                        s->queries.pitch, false, args->heads, args->keys.width};
    lt_multiply_panel(&heads, s->keys.data, s->keys.tokens, s->dots.data, false, &s->queue);
    const float *weights = lt_row(args->weights, t);
    float *scores = lt_rows_at(args->scores, t - args->first_token, position).data;
    for (int lane = 0; lane < s->keys.tokens; lane += LANES) {
        vec sum = {0};
        for (int head = 0; head < args->heads; head++) {
            vec dot = vec_load(lt_panel_element(&s->dots, lane, head));
            sum = vec_fma(vec_splat(weights[head]), vec_select(dot > 0, dot, vec_splat(0)), sum);
        }
        vec_store_up_to(scores + lane, sum, s->keys.tokens - lane);
    }
}

static void score_share(scoring *s, int share, int shares) {
    const lt_visible *visible = s->args->batch.visible;
    int last_token = s->first_token + s->tokens - 1,
        keys = visible[last_token].end - visible[s->first_token].first;
    int64_t share_keys = LT_MAX(lt_round_up(lt_ceil_div(keys, shares), PANEL_LANES), MIN_SHARE_KEYS);
    int64_t first = visible[s->first_token].first + share * share_keys,
            end = LT_MIN(first + share_keys, visible[last_token].end);
    if (first >= end)
        return;
    load_queries(s);
    for (int position = (int)first; position < end; position += PANEL_LANES) {
        load_keys(s, position, (int)end);
        for (int t = s->first_token; t <= last_token; t++)
            if (position < visible[t].end && position + PANEL_LANES > visible[t].first)
                score_panel(s, t, position);
    }
}

static scoring *take_scoring(const score_job *job, lt_exec workspace) {
    int heads = job->args->heads, dim = job->args->keys.width;
    scoring *s = lt_scratch_take(&workspace, sizeof *s);
    s->args = job->args;
    s->queries = lt_take_panels(&workspace, job->token_block * heads + TILE_ROWS, 1, dim);
    s->rows = lt_take_panels(&workspace, PANEL_LANES, 1, dim);
    s->keys = lt_take_panels(&workspace, PANEL_LANES, PANEL_LANES, dim);
    s->dots = lt_take_panels(&workspace, PANEL_LANES, PANEL_LANES, heads);
    s->rounded = lt_scratch_take(&workspace, (size_t)dim);
    return s;
}

static void score_task(const void *shared, int task, int thread) {
    const score_job *job = shared;
    const lt_attention_batch *batch = &job->args->batch;
    int first = job->args->first_token + task / job->shares * job->token_block;
    int end = LT_MIN(first + job->token_block, job->args->first_token + job->args->tokens);
    scoring *s = take_scoring(job, lt_workspace(job->workspaces, thread));
    for (int sequence = 0; sequence < batch->sequences; sequence++) {
        s->page_table = batch->page_tables + (int64_t)batch->batch_slots[sequence] * batch->table_stride;
        s->first_token = LT_MAX(first, batch->query_starts[sequence]);
        s->tokens = LT_MIN(end, batch->query_starts[sequence + 1]) - s->first_token;
        if (s->tokens > 0)
            score_share(s, task % job->shares, job->shares);
    }
}

void lt_cpu_index_scores(lt_exec exec, const lt_index_scores_args *args) {
    if (!args->tokens)
        return;
    int fitting = (int)(QUERY_BYTES / lt_panels_bytes(args->heads, 1, args->keys.width));
    score_job job = {args, lt_take_workspaces(&exec), .token_block = LT_MAX(fitting, 1)};
    int blocks = (int)lt_ceil_div(args->tokens, job.token_block);
    job.shares = (int)lt_ceil_div((int64_t)exec.device->processors * TASKS_PER_THREAD, blocks);
    lt_cpu_run(exec.device, blocks * job.shares, score_task, &job);
}

static void keep_top_k(const void *shared, int t, int thread) {
    (void)thread;
    const lt_top_k_args *args = shared;
    lt_visible visible = args->visible[t];
    const float *scores = lt_row(args->scores, t);
    int32_t *positions = args->positions + (int64_t)t * args->k;
    int seen = visible.end - visible.first, kept = 0;
    double wanted = args->k;
    uint32_t cut = seen > args->k ? lt_find_cut(scores + visible.first, NULL, seen, &wanted) : 0;
    for (int p = visible.first, ties = (int)wanted; p < visible.end; p++) {
        uint32_t rank = lt_score_rank(scores[p]);
        if (rank > cut || (rank == cut && ties-- > 0))
            positions[kept++] = p;
    }
    memset(positions + kept, -1, (size_t)(args->k - kept) * sizeof *positions);
    lt_make_slots(args, t);
}

void lt_cpu_top_k(lt_exec exec, const lt_top_k_args *args) {
    lt_cpu_run(exec.device, args->tokens, keep_top_k, args);
}
