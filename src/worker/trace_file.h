/* --trace-dir: each rank appends the trace of every step (model/trace.h) to FOLDER/rank-N.engine-E.trace.
 *
 * The file is a row of arrays. Each is a line "NAME NUMBER ROWS COLUMNS", and then its elements of 4 bytes.
 * tests/python/traces.py reads it, and says what the arrays are. */
#ifndef LT_WORKER_TRACE_FILE_H
#define LT_WORKER_TRACE_FILE_H

#include "model/cache_view.h"
#include "model/trace.h"
#include "scheduler/step.h"

typedef struct lt_trace_file lt_trace_file;

/* The trace's memory is beyond the plan. *file is NULL, or to be closed, whatever the status. */
latens_status lt_trace_file_open(const char *folder, const lt_model *model, lt_device *device,
                                 lt_trace_file **file, latens_error *error);
void lt_trace_file_close(lt_trace_file *file);

/* The trace that forward passes fill. */
const lt_trace *lt_trace_of(const lt_trace_file *file);

/* Waits for the queued step, and appends its trace to the file. */
latens_status lt_trace_file_write(lt_trace_file *file, const lt_step *step, const lt_cache_view *caches,
                                  latens_error *error);

#endif
