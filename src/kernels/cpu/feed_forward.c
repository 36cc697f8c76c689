/* Dense and expert MLPs. Tokens are sorted by expert, so an expert's weights are read once for all of its
 * tokens. A *piece* is one MLP with a block of tokens, and a *wave* is as many pieces as keep their
 * intermediate results in cache. A wave takes these jobs:
 *
 *     pack       each piece's tokens
 *     activate   silu(gate * x) . (up * x), by piece and block of rows
 *     round      those results, if `down` is to meet integers or bf16
 *     add down   by block of output columns, through the pieces in order
 *
 * So no two tasks add to the same output, and the order of the sum does not depend on the threads. */
#include "kernels/cpu/multiply.h"

enum { MAX_PIECES = 64, LAST_BLOCK_PARTS = 4 };

typedef struct piece {
    const lt_mlp *mlp;
    float limit;                           /* on gate * x and on the size of up * x; infinite for none */
    const lt_scaled_row *inputs, *outputs; /* [tokens]; an output's scale is the expert's share */
    lt_panels input, inner;
} piece;

typedef struct wave {
    char *workspaces;
    lt_situ situ;
    lt_exec all, left; /* the scratch for pieces, and what they have not taken */
    lt_input_bits bits;
    int count;
    int row_block, whole_blocks, parts; /* the job's later blocks are cut into `parts` tasks each */
    piece pieces[MAX_PIECES];
} wave;

/* The piece of a wave's panel `task`, and the panel's first token in that piece. */
static const piece *find_panel(const wave *w, int task, int *first) {
    const piece *p = w->pieces;
    for (*first = task * PANEL_LANES; *first >= p->input.tokens; p++)
        *first -= (int)lt_round_up(p->input.tokens, PANEL_LANES);
    return p;
}

static void pack(const void *shared, int task, int thread) {
    (void)thread;
    int first;
    const piece *p = find_panel(shared, task, &first);
    lt_panels part = lt_panels_part(&p->input, first, PANEL_LANES);
    lt_pack(&part, p->mlp->gate.columns, p->inputs + first, NULL);
    lt_round_input(&part, &p->mlp->gate);
}

static void round_inner(const void *shared, int task, int thread) {
    (void)thread;
    int first;
    const piece *p = find_panel(shared, task, &first);
    lt_panels part = lt_panels_part(&p->inner, first, PANEL_LANES);
    lt_round_input(&part, &p->mlp->down);
}

/* Threads finish closer together if the last tasks are short. Returns the number of tasks. */
static int cut_last_blocks(wave *w, int blocks, int tokens) {
    int threads = w->all.device->processors;
    w->parts = tokens <= ROUNDED_NARROW_TOKENS && threads > 2 ? LAST_BLOCK_PARTS : 1;
    w->whole_blocks = LT_MAX(blocks - threads, 0);
    return w->whole_blocks + (blocks - w->whole_blocks) * w->parts;
}

/* The most rows of a task, and its first among all the job's blocks. */
static int find_rows(const wave *w, int task, int *first) {
    int later = task - w->whole_blocks, rows = w->row_block;
    *first = task * rows;
    if (later < 0 || w->parts == 1)
        return rows;
    int vectors = rows / LANES, part = later % w->parts, before = part * vectors / w->parts;
    *first = (w->whole_blocks + later / w->parts) * rows + before * LANES;
    return ((part + 1) * vectors / w->parts - before) * LANES;
}

static vec bounded(vec x, float bound) {
    return bound * vec_tanh(x * (1 / bound));
}

static vec activation(vec gate, vec up, vec limit, lt_situ situ) {
    if (situ.gate_bound > 0)
        return bounded(gate, situ.gate_bound) * vec_sigmoid(gate) * bounded(up, situ.up_bound);
    up = vec_select(up > limit, limit, vec_max(-limit, up));
    return vec_silu(vec_select(gate > limit, limit, gate)) * up;
}

static void activate(const void *shared, int task, int thread) {
    const wave *w = shared;
    const piece *p = w->pieces;
    int first, most = find_rows(w, task, &first);
    for (; first >= lt_round_up(p->mlp->gate.rows, w->row_block); p++)
        first -= (int)lt_round_up(p->mlp->gate.rows, w->row_block);
    int rows = LT_MIN(most, p->mlp->gate.rows - first), tokens = p->input.tokens, lanes = p->input.lanes;
    if (rows <= 0)
        return;

    lt_exec workspace = lt_workspace(w->workspaces, thread);
    lt_panels gates = lt_take_panels(&workspace, tokens, lanes, rows),
              ups = lt_take_panels(&workspace, tokens, lanes, rows);
    lt_multiply((lt_weight_part){.whole = &p->mlp->gate, .first = first, .rows = rows, .next = &p->mlp->up},
                &p->input, &gates);
    lt_multiply(lt_weight_rows(&p->mlp->up, first, rows), &p->input, &ups);
    for (int t = 0; t < tokens; t += lanes) {
        const float *gate = lt_panel_element(&gates, t, 0), *up = lt_panel_element(&ups, t, 0);
        float *inner = lt_panel_element(&p->inner, t, first);
        for (int i = 0; i < rows * lanes; i += LANES)
            vec_store(inner + i,
                      activation(vec_load(gate + i), vec_load(up + i), vec_splat(p->limit), w->situ));
    }
}

static void add_down(const void *shared, int task, int thread) {
    const wave *w = shared;
    int first, rows = find_rows(w, task, &first);
    if (!rows || first >= w->pieces->mlp->down.rows)
        return;
    for (const piece *p = w->pieces; p < w->pieces + w->count; p++) {
        lt_exec workspace = lt_workspace(w->workspaces, thread);
        lt_weight_part down = lt_weight_rows(&p->mlp->down, first, rows);
        down.next = p + 1 < w->pieces + w->count ? &p[1].mlp->down : NULL;
        lt_panels sums = lt_take_panels(&workspace, p->inner.tokens, p->inner.lanes, down.rows);
        lt_multiply(down, &p->inner, &sums);
        lt_unpack(&sums, down.rows, p->outputs, first, true);
    }
}

static void run_wave(wave *w) {
    if (!w->count)
        return;
    lt_device *device = w->all.device;
    int64_t panels = 0, rows = 0, row_blocks = 0;
    const lt_mlp *mlp = w->pieces[w->count - 1].mlp;
    int tokens = 0; /* the most in a piece */
    bool rounded = false;
    for (int i = 0; i < w->count; i++) {
        panels += lt_ceil_div(w->pieces[i].input.tokens, PANEL_LANES);
        rows += w->pieces[i].mlp->gate.rows;
        tokens = LT_MAX(tokens, w->pieces[i].input.tokens);
        rounded |= w->pieces[i].inner.rounding != LT_AS_FP32;
    }
    lt_cpu_run(device, (int)panels, pack, w);

    w->row_block = lt_rows_per_task(device, rows, &mlp->gate, tokens);
    for (int i = 0; i < w->count; i++)
        row_blocks += lt_ceil_div(w->pieces[i].mlp->gate.rows, w->row_block);
    lt_cpu_run(device, cut_last_blocks(w, (int)row_blocks, tokens), activate, w);
    if (rounded)
        lt_cpu_run(device, (int)panels, round_inner, w);

    int hidden = mlp->down.rows;
    w->row_block = lt_rows_per_task(device, hidden, &mlp->down, tokens);
    lt_cpu_run(device, cut_last_blocks(w, (int)lt_ceil_div(hidden, w->row_block), tokens), add_down, w);
    w->count = 0;
    w->left = w->all;
}

/* A wave's last piece may go past its budget, and the scratch has room for that. */
static bool wave_is_full(const wave *w) {
    size_t budget = (size_t)w->all.device->processors * LT_CPU_WORKSPACE_BYTES;
    return w->count == MAX_PIECES || w->all.scratch_bytes - w->left.scratch_bytes >= budget;
}

static void add_mlp(wave *w, const lt_mlp *mlp, float limit, const lt_scaled_row *inputs,
                    const lt_scaled_row *outputs, int count) {
    if (!count)
        return;
    for (int first = 0, block = lt_token_block(count, LT_CPU_TOKEN_BLOCK); first < count; first += block) {
        int tokens = LT_MIN(block, count - first);
        piece *p = &w->pieces[w->count++];
        *p = (piece){.mlp = mlp,
                     .limit = limit > 0 ? limit : INFINITY,
                     .inputs = inputs + first,
                     .outputs = outputs + first};
        p->input = lt_take_input(&w->left, tokens, &mlp->gate, w->bits);
        p->inner = lt_take_input(&w->left, tokens, &mlp->down, w->bits);
        if (wave_is_full(w))
            run_wave(w);
    }
}

/* The index in `experts` of a (token, expert) pair, or -1. */
static int expert_of(const lt_feed_forward_args *args, int pair) {
    int e = args->ids[pair] - args->first_expert;
    return e >= 0 && e < args->expert_count ? e : -1;
}

/* A counting sort of the (token, expert) pairs. Expert e's rows end at ends[e], which is zero on entry. */
static void sort_by_expert(const lt_feed_forward_args *args, lt_scaled_row *inputs, lt_scaled_row *outputs,
                           int *ends) {
    int pairs = args->tokens * args->chosen;
    for (int pair = 0; pair < pairs; pair++)
        if (expert_of(args, pair) >= 0)
            ends[expert_of(args, pair)]++;
    for (int e = 0, start = 0; e < args->expert_count; e++) {
        int count = ends[e];
        ends[e] = start;
        start += count;
    }
    for (int pair = 0; pair < pairs; pair++) {
        if (expert_of(args, pair) < 0)
            continue;
        int place = ends[expert_of(args, pair)]++, t = pair / args->chosen;
        inputs[place] = (lt_scaled_row){lt_row(args->input, t), 1};
        outputs[place] = (lt_scaled_row){lt_row(args->output, t), args->topk_weights[pair]};
    }
}

static void add_experts(wave *w, const lt_feed_forward_args *args, lt_scaled_row *inputs,
                        lt_scaled_row *outputs) {
    int ends[LT_MAX_EXPERTS] = {0};
    sort_by_expert(args, inputs, outputs, ends);
    for (int e = 0, start = 0; e < args->expert_count; start = ends[e++]) {
        add_mlp(w, &args->experts[e], args->expert_limit, inputs + start, outputs + start, ends[e] - start);
        if (args->experts_read)
            *args->experts_read += ends[e] > start;
    }
}

void lt_cpu_feed_forward(lt_exec exec, const lt_feed_forward_args *args) {
    /* The shared MLP's rows, then the experts'. */
    size_t list_bytes = (size_t)args->tokens * (size_t)(1 + args->chosen) * sizeof(lt_scaled_row);
    lt_scaled_row *inputs = lt_scratch_take(&exec, list_bytes), *outputs = lt_scratch_take(&exec, list_bytes);
    wave w = {.workspaces = lt_take_workspaces(&exec),
              .situ = args->situ,
              .bits = args->may_round ? LT_8_BIT_INPUT : LT_EXACT_INPUT};
    w.all = w.left = exec;
    if (args->shared.gate.data) {
        lt_list_rows(args->input, args->tokens, inputs);
        lt_list_rows(args->output, args->tokens, outputs);
        add_mlp(&w, &args->shared, args->shared_limit, inputs, outputs, args->tokens);
    }
    add_experts(&w, args, inputs + args->tokens, outputs + args->tokens);
    run_wave(&w);
}
