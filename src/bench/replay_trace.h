/* Request traces, which give each prompt as a length and one id for each block of its tokens. Two formats:
 *
 *     Mooncake           a line {"input_length", "output_length", "hash_ids"} for each request; blocks of 512
 *     kv-cache-tester    one object {"block_size", "requests": [{"in", "out", "hash_ids"}, ...]}
 *
 * The tokens are made up: each block repeats a number that stands for it and for all the blocks before it.
 * Ids are local to their file, unless it has "hash_id_scope": "global". */
#ifndef LT_BENCH_REPLAY_TRACE_H
#define LT_BENCH_REPLAY_TRACE_H

#include "base/containers.h"

typedef struct trace_request {
    int32_t length, output_length, block_size;
    size_t first_block;       /* in the trace's `blocks` */
    int32_t whole_blocks_end; /* the position at which its last whole block with an id ends */
    int32_t seen;             /* leading tokens that an earlier request had too */
    int32_t block_count;      /* a last one without an id of its own stands for all the remaining tokens */
    bool begins_file;
} trace_request;

typedef struct trace {
    LT_VEC(trace_request) requests;
    LT_VEC(int32_t) blocks;
    int32_t numbers; /* given to blocks so far */
    /* A hash table of the blocks that have ids. Its size is a power of two. */
    struct trace_known *known;
    size_t known_size;
} trace;

/* Appends the file's requests, leaving out those with an empty prompt. */
latens_status trace_read(trace *all, const char *path, latens_error *error);
void trace_free(trace *all);

/* Writes the first `count` tokens of the prompt. None of them is 0. */
void trace_tokens(const trace *all, const trace_request *request, int32_t *tokens, int32_t count);

#endif
