/* Attention in true fp32, for any shape and type. A warp computes two rows. For scores each lane takes one
 * key of a tile, and for outputs every 32nd column. Rows of any width pass through shared memory in slabs. */
#include "kernels/cuda/attention/plan.cuh"

enum { WARPS = 8, WARP_ROWS = 2, ROWS = WARPS * WARP_ROWS, TILE = LT_WARP };
enum { SLAB = 128, LANE_COLUMNS = SLAB / LT_WARP, OUTPUT_SLABS = 4 };

struct plain_shared {
    float queries[ROWS][SLAB];
    float keys[TILE][SLAB + 1]; /* or values; the padding spreads a column over the banks */
};

struct plain_row {
    lt_visible visible;
    lt_row_bias bias;
    float top, sum;
    float weight; /* first the score, then the weight, of this lane's key */
    float output[OUTPUT_SLABS][LANE_COLUMNS];
};

/* Sets a row of a slab to element(column) for the columns from `first` that are before `end`, and to zero
 * for the rest. */
template <typename Element> LT_DEVICE void fill_row(float *row, int first, int end, Element element) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) {
        int column = threadIdx.x % LT_WARP + i * LT_WARP;
        row[column] = first + column < end ? element(first + column) : 0;
    }
}

LT_DEVICE void load_queries(const lt_attention_problem &problem, const lt_block_rows &rows, int first_column,
                            plain_shared &shared) {
    for (int row = threadIdx.x / LT_WARP; row < ROWS; row += WARPS)
        fill_row(shared.queries[row], first_column, row < rows.count ? problem.key_dim : 0, [&](int column) {
            return lt_read(problem.queries, rows.token(row), rows.head(row) * problem.key_dim + column);
        });
}

/* Loads a slab of the tile's keys, or of its values. */
LT_DEVICE void load_tile(const lt_attention_problem &problem, const lt_block_work &work, int tile_start,
                         bool values, int first_column, plain_shared &shared) {
    int offset = values ? problem.value_offset + work.rows.kv_head * problem.value_stride
                        : work.rows.kv_head * problem.key_stride;
    int width = values ? problem.value_dim : problem.key_dim;
    for (int key = threadIdx.x / LT_WARP; key < TILE; key += WARPS) {
        int entry = lt_table_entry(problem, work, tile_start + key);
        lt_key_place place = lt_place_key(problem, work, tile_start + key, entry);
        fill_row(shared.keys[key], first_column, entry < 0 ? 0 : width, [&](int column) {
            return values || column < problem.own_key_dim
                       ? lt_row_element(&problem.cache, place.page, place.row, offset + column)
                       : lt_read(problem.shared_keys, place.row, column - problem.own_key_dim);
        });
    }
}

LT_DEVICE void score_tile(const lt_attention_problem &problem, const lt_block_work &work, int tile_start,
                          plain_shared &shared, plain_row (&rows)[WARP_ROWS]) {
    int first_row = threadIdx.x / LT_WARP * WARP_ROWS;
    for (plain_row &row : rows)
        row.weight = 0;
    for (int first = 0; first < problem.key_dim; first += SLAB) {
        __syncthreads();
        load_queries(problem, work.rows, first, shared);
        load_tile(problem, work, tile_start, false, first, shared);
        __syncthreads();
        float sums[WARP_ROWS] = {};
        for (int i = 0; i < min(SLAB, problem.key_dim - first); i++)
            for (int r = 0; r < WARP_ROWS; r++)
                sums[r] += shared.queries[first_row + r][i] * shared.keys[threadIdx.x % LT_WARP][i];
        for (int r = 0; r < WARP_ROWS; r++)
            rows[r].weight += sums[r];
    }
}

LT_DEVICE void weigh_tile(const lt_attention_problem &problem, plain_row &row, int position, bool present) {
    float score = row.weight * problem.scale, cap = problem.options.soft_cap;
    score = (cap ? cap * tanhf(score / cap) : score) + row.bias.of_key(problem.options.shard, position);
    bool seen = present && position >= row.visible.first && position < row.visible.end;
    score = seen ? score : -INFINITY;
    float top = fmaxf(row.top, lt_warp_max(score)), shift = lt_softmax_shift(top);
    float fade = expf(row.top - shift);
    row.top = top;
    row.weight = expf(score - shift);
    row.sum = row.sum * fade + lt_warp_sum(row.weight);
    for (auto &slab : row.output)
        for (float &value : slab)
            value *= fade;
}

/* Summing a tile on its own first keeps the rounding error of a long context small. */
LT_DEVICE void add_values(const plain_shared &shared, float weight, float (&output)[LANE_COLUMNS]) {
    float sums[LANE_COLUMNS] = {};
#pragma unroll 4
    for (int key = 0; key < TILE; key++) {
        float key_weight = __shfl_sync(LT_ALL_LANES, weight, key);
        for (int i = 0; i < LANE_COLUMNS; i++)
            sums[i] += key_weight * shared.keys[key][threadIdx.x % LT_WARP + i * LT_WARP];
    }
    for (int i = 0; i < LANE_COLUMNS; i++)
        output[i] += sums[i];
}

LT_DEVICE void write_row(const lt_row_result &result, const plain_row &row, int first_column, int value_dim) {
    float normalizer = lt_softmax_normalizer(row.sum);
    int column = first_column + threadIdx.x % LT_WARP;
    if (column == 0 && result.lse)
        *result.lse = row.top + logf(row.sum);
    for (auto &slab : row.output)
        for (float value : slab) {
            if (column < value_dim)
                lt_write(result.output, 0, column, value * normalizer);
            column += LT_WARP;
        }
}

/* Computes as many output columns from `first_column` as the registers hold. */
LT_DEVICE void attend_columns(const lt_attention_problem &problem, const lt_attention_plan &plan,
                              const lt_block_work &work, int first_column) {
    __shared__ plain_shared shared;
    int first_row = threadIdx.x / LT_WARP * WARP_ROWS;
    plain_row rows[WARP_ROWS];
    for (int r = 0; r < WARP_ROWS; r++)
        rows[r] = {lt_row_visible(problem, work, first_row + r),
                   lt_bias_of(problem.options, work.rows, first_row + r),
                   -INFINITY,
                   0,
                   0,
                   {}};
    for (int start = work.first; start < work.end; start += TILE) {
        score_tile(problem, work, start, shared, rows);
        int position = start + threadIdx.x % LT_WARP;
        for (plain_row &row : rows)
            weigh_tile(problem, row, position, lt_table_entry(problem, work, position) >= 0);
#pragma unroll
        for (int slab = 0; slab < OUTPUT_SLABS; slab++) {
            if (first_column + slab * SLAB >= problem.value_dim)
                break;
            __syncthreads();
            load_tile(problem, work, start, true, first_column + slab * SLAB, shared);
            __syncthreads();
            for (plain_row &row : rows)
                add_values(shared, row.weight, row.output[slab]);
        }
    }
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
        if (first_row + r < work.rows.count)
            write_row(lt_block_result(problem, plan, work, first_row + r), rows[r], first_column,
                      problem.value_dim);
}

static __global__ void __launch_bounds__(WARPS *LT_WARP, 2)
    attend_plain(const lt_attention_problem problem, const lt_attention_plan plan) {
    lt_let_next_start();
    lt_wait_for_inputs();
    lt_block_work work;
    if (!lt_find_work(problem, plan, TILE, &work))
        return;
    for (int column = 0; column < problem.value_dim; column += OUTPUT_SLABS * SLAB)
        attend_columns(problem, plan, work, column);
}

lt_attention_launch lt_plain_attention() {
    return {attend_plain, WARPS * LT_WARP, ROWS, 2 * TILE, 2, 0};
}
