#include "cli/bench_attention.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>

enum { SUITE, HEADS, BATCH, QUERIES, CONTEXT, ATTENDED, PEER, PEER_US, COLUMNS, MAX_CELLS = 32 };

static const char *const column_names[] = {"suite",   "heads",    "batch", "s_q",
                                           "context", "attended", "peer",  "peer_us"};

static const char built_in[] = "suite\theads\tbatch\ts_q\tcontext\n"
                               "dense-decode\t16\t1\t1\t4096\n"
                               "dense-decode\t16\t1\t1\t65536\n"
                               "dense-decode\t16\t8\t2\t8192\n"
                               "dense-decode\t16\t128\t1\t4096\n"
                               "dense-decode\t128\t8\t1\t8192\n"
                               "dense-prefill\t16\t1\t4096\t4096\n";

int attention_shape_length(const attention_shape *shape, int sequence) {
    return shape->context ? shape->context : (int)(256 * pow(128, 37 * sequence % 64 / 63.0));
}

int attention_shape_queries(const attention_shape *shape, int sequence) {
    return shape->prefill && !shape->context ? attention_shape_length(shape, sequence) : shape->queries;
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

static latens_status read_row(const char *const *row, int line, attention_shapes *shapes,
                              latens_error *error) {
    attention_shape shape = {.line = line, .prefill = strcmp(row[SUITE], "dense-prefill") == 0};
    if (strncmp(row[SUITE], "sparse-", strlen("sparse-")) == 0) {
        shapes->skipped++;
        return LATENS_OK;
    }
    if (!shape.prefill && strcmp(row[SUITE], "dense-decode") != 0)
        return LT_FAIL(error, LATENS_INVALID, "suite must be dense-decode or dense-prefill, not '%.40s'",
                       row[SUITE]);
    LT_TRY(read_count(row, HEADS, 512, &shape.heads, error));
    LT_TRY(read_count(row, BATCH, shape.prefill ? LT_MAX_SEGMENTS : 4096, &shape.batch, error));
    if (strcmp(row[CONTEXT], "ragged") != 0)
        LT_TRY(read_count(row, CONTEXT, (1 << 28) / shape.batch, &shape.context, error));
    if (shape.context || !shape.prefill)
        LT_TRY(read_count(row, QUERIES, shape.context ? shape.context : 256, &shape.queries, error));
    shape.paged = strcmp(row[ATTENDED], "paged") == 0;
    char *end;
    shape.peer_us = strtod(row[PEER_US], &end);
    if ((*end && strcmp(row[PEER_US], "-") != 0) || !(shape.peer_us >= 0 && shape.peer_us < 1e12))
        return LT_FAIL(error, LATENS_INVALID, "peer_us must be a number or '-', not '%.40s'", row[PEER_US]);
    snprintf(shape.peer, sizeof shape.peer, "%s", row[PEER]);
    return LT_VEC_PUSH(&shapes->list, shape) ? LATENS_OK : LT_FAIL_MEMORY(error);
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
    return shapes->list.count ? LATENS_OK
                              : LT_FAIL(error, LATENS_INVALID, "%s has no dense shape to time", path);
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
