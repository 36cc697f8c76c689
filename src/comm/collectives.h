/* The collectives that models call. Each goes through peer memory if the group has that and the message is
 * small, and otherwise through the group's library. The bits are the same either way. */
#ifndef LT_COMM_COLLECTIVES_H
#define LT_COMM_COLLECTIVES_H

#include "comm/group.h"
#include "kernels/kernels.h"

/* As in lt_group_ops. */
void lt_all_gather(lt_group *group, const void *own, void *all, size_t bytes);
void lt_all_to_all(lt_group *group, const void *sent, void *received, size_t bytes);

/* Where ranks share out tokens, each has a run of the same length, which may reach past the last token. Rows
 * that they gather need room for lt_padded_tokens. */
typedef struct lt_token_range {
    int first, count;
} lt_token_range;

static inline int lt_padded_tokens(int tokens, int ranks) {
    return (int)lt_round_up(tokens, LT_MAX(ranks, 1));
}

/* All of them if `group` is NULL. */
lt_token_range lt_tokens_of_rank(const lt_group *group, int tokens);

/* Gives every rank the rows that the others have for their own tokens. `group` may be NULL. */
void lt_gather_tokens(lt_group *group, int tokens, lt_rows rows);

/* The size to give lt_group_reserve for sums of this many tokens. */
size_t lt_sum_buffer_bytes(int ranks, int tokens, int width, lt_dtype dtype);

/* Rows of the group's buffer. A part that is written there need not be copied before it is sent. */
static inline lt_rows lt_group_outbox(const lt_group *group, int width, lt_dtype dtype) {
    return (lt_rows){group->buffer, dtype, lt_round_up(width, 8)};
}

/* lt_kernels.add_norm, where each rank has one part, in rank order. Every rank gets the same bits. With
 * `own_tokens` a rank gets the residual and the normed rows of lt_tokens_of_rank alone, for half the traffic.
 */
void lt_add_norm_over_ranks(lt_group *group, const lt_kernels *kernels, lt_exec exec,
                            const lt_add_norm_args *args, bool own_tokens);

#endif
