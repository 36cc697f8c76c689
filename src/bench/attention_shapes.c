#include "bench/attention.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SUITE,
    HEADS,
    BATCH,
    QUERIES,
    CONTEXT,
    ATTENDED,
    RANKS,
    LISTS,
    ROWS,
    VALUES,
    PEER,
    PEER_US,
    PLANNER_US,
    COLUMNS
};
enum { MAX_CELLS = 32, MAX_CONTEXT = 1 << 28, MAX_SPARSE_TOKENS = 1 << 16, MAX_TOP_K = 1 << 14 };

static const char *const column_names[COLUMNS] = {
    "suite", "heads", "batch",     "s_q",  "context", "attended",       "ranks",
    "lists", "rows",  "value_dim", "peer", "peer_us", "peer_planner_us"};

const char *const attention_suite_names[ATTENTION_SUITES] = {"dense-decode", "dense-prefill", "sparse-decode",
                                                             "sparse-mixed", "sparse-prefill"};

const char *const attention_format_names[LT_ROWS_FP8_SCALED + 1] = {[LT_ROWS_PLAIN] = "auto",
                                                                    [LT_ROWS_FP8] = "fp8_calibrated",
                                                                    [LT_ROWS_FP8_DS_MLA] = "fp8_ds_mla",
                                                                    [LT_ROWS_FP8_SCALED] = "fp8"};

static const char built_in[] = "suite\theads\tbatch\ts_q\tcontext\tattended\n"
                               "dense-decode\t16\t1\t1\t4096\n"
                               "dense-decode\t16\t1\t1\t65536\n"
                               "dense-decode\t16\t8\t2\t8192\n"
                               "dense-decode\t16\t128\t1\t4096\n"
                               "dense-decode\t128\t8\t1\t8192\n"
                               "dense-prefill\t16\t1\t4096\t4096\n"
                               "sparse-decode\t128\t8\t1\tpool\t2048\n";

int attention_shape_length(const attention_shape *shape, int sequence) {
    return shape->context ? shape->context : (int)(256 * pow(128, 37 * sequence % 64 / 63.0));
}

int attention_shape_queries(const attention_shape *shape, int sequence) {
    return shape->suite == DENSE_PREFILL && !shape->context ? attention_shape_length(shape, sequence)
                                                            : shape->queries;
}

/* Cuts a line at its tabs, and trims spaces, quotes and a carriage return. Cells past the last are empty. */
static void split(char *line, const char *cells[MAX_CELLS + 1]) {
    for (int i = 0; i <= MAX_CELLS; i++) {
        char *cell = i < MAX_CELLS ? strsep(&line, "\t") : NULL;
        for (size_t n = cell ? strlen(cell) : 0; n && strchr(" \r\"", cell[n - 1]);)
            cell[--n] = '\0';
        cells[i] = cell ? cell + strspn(cell, " \"") : "";
    }
}

static latens_status read_header(const char *const *cells, int *places, latens_error *error) {
    for (int column = 0; column < COLUMNS; column++) {
        places[column] = 0;
        while (places[column] < MAX_CELLS && strcasecmp(cells[places[column]], column_names[column]) != 0)
            places[column]++;
        if (places[column] == MAX_CELLS && column <= CONTEXT)
            return LT_FAIL(error, LATENS_INVALID,
                           "the header has no column '%s'; columns are separated by tabs",
                           column_names[column]);
    }
    return LATENS_OK;
}

static latens_status read_count(const char *const *row, int column, long max, int *count,
                                latens_error *error) {
    char *end;
    long value = strtol(row[column], &end, 10);
    if (*end || value < 1 || value > max)
        return LT_FAIL(error, LATENS_INVALID, "%s must be a whole number from 1 to %ld, not '%.40s'",
                       column_names[column], max, row[column]);
    *count = (int)value;
    return LATENS_OK;
}

static bool is_blank(const char *cell) {
    return !*cell || strcmp(cell, "-") == 0;
}

static latens_status read_time(const char *const *row, int column, double *us, latens_error *error) {
    char *end;
    *us = strtod(row[column], &end);
    if (!is_blank(row[column]) && (*end || !(*us >= 0 && *us < 1e12)))
        return LT_FAIL(error, LATENS_INVALID, "%s must be a number or '-', not '%.40s'", column_names[column],
                       row[column]);
    return LATENS_OK;
}

static latens_status read_dense(const char *const *row, attention_shape *shape, latens_error *error) {
    bool prefill = shape->suite == DENSE_PREFILL;
    LT_TRY(read_count(row, BATCH, prefill ? LT_MAX_SEGMENTS : 4096, &shape->batch, error));
    if (strcmp(row[CONTEXT], "ragged") != 0)
        LT_TRY(read_count(row, CONTEXT, MAX_CONTEXT / shape->batch, &shape->context, error));
    if (shape->context || !prefill)
        LT_TRY(read_count(row, QUERIES, shape->context ? shape->context : 256, &shape->queries, error));
    shape->paged = strcmp(row[ATTENDED], "paged") == 0;
    return LATENS_OK;
}

static latens_status read_sparse(const char *const *row, attention_shape *shape, latens_error *error) {
    LT_TRY(read_count(row, BATCH, MAX_SPARSE_TOKENS, &shape->batch, error));
    LT_TRY(read_count(row, QUERIES, MAX_SPARSE_TOKENS / shape->batch, &shape->queries, error));
    if (strcmp(row[CONTEXT], "pool") != 0)
        LT_TRY(read_count(row, CONTEXT, MAX_CONTEXT, &shape->context, error));
    int most = shape->context ? LT_MIN(shape->context, MAX_TOP_K) : MAX_TOP_K;
    LT_TRY(read_count(row, ATTENDED, most, &shape->top_k, error));
    if (!is_blank(row[RANKS]))
        LT_TRY(read_count(row, RANKS, 64, &shape->ranks, error));
    shape->masked = strcmp(row[LISTS], "masked") == 0;
    if (!shape->masked && !is_blank(row[LISTS]) && strcmp(row[LISTS], "compacted") != 0)
        return LT_FAIL(error, LATENS_INVALID, "lists must be compacted or masked, not '%.40s'", row[LISTS]);
    return LATENS_OK;
}

/* Values of 128 are DeepSeek's heads, and those of 256 GLM's. */
static latens_status read_cache(const char *const *row, attention_shape *shape, latens_error *error) {
    bool glm = strcmp(row[VALUES], "256") == 0;
    if (!glm && !is_blank(row[VALUES]) && strcmp(row[VALUES], "128") != 0)
        return LT_FAIL(error, LATENS_INVALID, "value_dim must be 128 or 256, not '%.40s'", row[VALUES]);
    shape->nope_dim = glm ? 192 : 128;
    shape->value_dim = glm ? 256 : 128;
    bool fp8 = shape->suite == SPARSE_DECODE || shape->suite == SPARSE_MIXED;
    const char *name = !is_blank(row[ROWS]) ? row[ROWS] : fp8 ? "fp8_ds_mla" : "auto";
    for (shape->format = 0; shape->format < LT_COUNT(attention_format_names); shape->format++)
        if (strcmp(name, attention_format_names[shape->format]) == 0)
            return LATENS_OK;
    return LT_FAIL(error, LATENS_INVALID, "rows must be auto, fp8, fp8_calibrated or fp8_ds_mla, not '%.40s'",
                   name);
}

static latens_status read_row(const char *const *row, int line, attention_shapes *shapes,
                              latens_error *error) {
    attention_shape shape = {.line = line, .ranks = 1};
    while (shape.suite < ATTENTION_SUITES && strcmp(row[SUITE], attention_suite_names[shape.suite]) != 0)
        shape.suite++;
    if (shape.suite == ATTENTION_SUITES)
        return LT_FAIL(error, LATENS_INVALID,
                       "suite must be dense-decode, dense-prefill, sparse-decode, sparse-mixed or "
                       "sparse-prefill, not '%.40s'",
                       row[SUITE]);
    LT_TRY(read_count(row, HEADS, 512, &shape.heads, error));
    LT_TRY(shape.suite < SPARSE_DECODE ? read_dense(row, &shape, error) : read_sparse(row, &shape, error));
    LT_TRY(read_cache(row, &shape, error));
    LT_TRY(read_time(row, PEER_US, &shape.peer_us, error));
    LT_TRY(read_time(row, PLANNER_US, &shape.peer_planner_us, error));
    snprintf(shape.peer, sizeof shape.peer, "%s", row[PEER]);
    return LT_VEC_PUSH(shapes, shape) ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status read_table(char *text, const char *path, attention_shapes *shapes, latens_error *error) {
    int places[COLUMNS];
    bool has_header = false;
    for (int number = 1; text; number++) {
        char *line = strsep(&text, "\n");
        const char *cells[MAX_CELLS + 1], *row[COLUMNS];
        if (!line[strspn(line, " \t\r")] || line[0] == '#')
            continue;
        split(line, cells);
        for (int column = 0; has_header && column < COLUMNS; column++)
            row[column] = cells[places[column]];
        latens_status status =
            has_header ? read_row(row, number, shapes, error) : read_header(cells, places, error);
        if (status != LATENS_OK) {
            lt_error_prefix(error, "%s, line %d", path, number);
            return status;
        }
        has_header = true;
    }
    return shapes->count ? LATENS_OK : LT_FAIL(error, LATENS_INVALID, "%s has no shape to time", path);
}

latens_status attention_shapes_read(const char *path, attention_shapes *shapes, latens_error *error) {
    lt_buffer text = {0};
    latens_status status = LATENS_OK;
    if (path)
        status = lt_file_read(path, &text, error);
    lt_buffer_puts(&text, path ? "" : built_in);
    if (status == LATENS_OK)
        status = text.failed ? LT_FAIL_MEMORY(error)
                             : read_table(text.data + lt_byte_order_mark(text.data, text.length), path,
                                          shapes, error);
    lt_buffer_free(&text);
    return status;
}
