/* Context parallelism: each rank of a group has some of every sequence's rows, and some of the heads. Either
 * the queries travel to the rows, or the rows to the queries. With one rank, nothing does. */
#ifndef LT_ATTENTION_SHARDED_H
#define LT_ATTENTION_SHARDED_H

#include "attention/attention.h"

/* What a back end's attend_paged or attend_sparse reads and writes. */
typedef struct lt_head_batch {
    int tokens;
    lt_attention_shape shape;
    lt_rows queries, output; /* the queries are as lt_take_rows lays them out */
    float *lse;              /* or NULL */
} lt_head_batch;

/* The heads of all ranks, to be attended over this rank's rows: one collective. */
lt_head_batch lt_gather_queries(lt_exec *exec, const lt_attention_step *step, const lt_head_batch *own);

/* Sends each partial result to its head's rank, and merges those that arrive into `own`: one collective. */
void lt_return_heads(lt_exec exec, const lt_attention_step *step, const lt_head_batch *pooled,
                     const lt_head_batch *own);

size_t lt_gather_queries_scratch(const lt_attention_limits *limits, lt_attention_shape shape, int tokens);

/* The positions that give every rank one turn. */
static inline int lt_shard_round(lt_shard shard) {
    return shard.ranks * shard.interleave;
}

/* A back end's `gather`, over the rows of all ranks: one collective. Segments start at whole rounds, and
 * `output` has room for the last one to end at one. */
void lt_gather_context(lt_exec exec, const lt_attention_step *step, const lt_key_range *slice,
                       lt_paged_rows cache, lt_rows output);

/* Scratch bytes for slices whose segments, rounded up to whole rounds, have this many rows. */
size_t lt_gather_context_scratch(const lt_attention_limits *limits, int width, int rows);

#endif
