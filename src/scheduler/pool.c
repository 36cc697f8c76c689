/* A request's dealings with the pool. It waits, without a batch slot, while the store is asked and read. What
 * it then finds in host memory is restored by its first step, and enters the prefix tree as if it had been
 * computed. */
#include "scheduler/pool.h"

bool lt_sequence_may_meet_pool(lt_scheduler *scheduler, const lt_sequence *sequence) {
    return !scheduler->pool || lt_prefetch_may_be_ready(scheduler->pool, &sequence->prefetch);
}

bool lt_sequence_meet_pool(lt_scheduler *scheduler, lt_sequence *sequence, int32_t from, int32_t *reach) {
    lt_query query = {.salt = sequence->salt,
                      .tokens = sequence->tokens.items,
                      .from = from,
                      .limit = lt_sequence_hit_limit(sequence)};
    *reach = from;
    if (!scheduler->pool)
        return true;
    if (!lt_prefetch_prepare(scheduler->pool, &sequence->prefetch, &query))
        return false;
    *reach = lt_prefetch_reach(scheduler->pool, &sequence->prefetch, &query);
    return true;
}

void lt_sequence_count_pool_hit(lt_scheduler *scheduler, const lt_sequence *sequence, int32_t local) {
    if (!scheduler->pool)
        return;
    latens_stats *stats = &scheduler->stats;
    int32_t hit = sequence->cached_tokens - local,
            from_host = LT_MIN(LT_MAX(sequence->prefetch.host_reach - local, 0), hit);
    stats->pool_queries += (uint64_t)(sequence->prompt_count - local);
    stats->pool_host_hits += (uint64_t)from_host;
    stats->pool_store_hits += (uint64_t)(hit - from_host);
}

latens_status lt_sequence_restore(lt_scheduler *scheduler, lt_sequence *sequence, latens_error *error) {
    if (!sequence->prefetch.pinned.count)
        return LATENS_OK;
    bool queued = lt_prefetch_restore(scheduler->pool, &sequence->prefetch, &sequence->lease,
                                      sequence->scheduled + sequence->repeats);
    lt_prefetch_unpin(scheduler->pool, &sequence->prefetch);
    return queued ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static void offer(lt_scheduler *scheduler, lt_sequence *sequence, int32_t point) {
    lt_prefetch_offer(scheduler->pool, &sequence->prefetch, &sequence->lease, sequence->tokens.items, point);
}

/* The pool gets the resume points of a resend and of the next turn, and the cache's other new checkpoints. */
void lt_sequence_offer(lt_scheduler *scheduler, lt_sequence *sequence, bool ends) {
    lt_lease *lease = &sequence->lease;
    if (!scheduler->pool || !lease->node || sequence->is_tentative || (ends && !sequence->offered))
        return;
    int32_t committed = lease->node->end, after = sequence->offered ? sequence->offered : lease->hit - 1;
    if (ends)
        lt_lease_keep_checkpoint(&scheduler->cache, lease, LT_CHECKPOINT_TURN);
    const int32_t turns[] = {sequence->stable_count, sequence->prompt_count - 1};
    for (size_t i = 0; i < LT_COUNT(turns); i++)
        if (turns[i] > sequence->offered && turns[i] <= committed)
            offer(scheduler, sequence, turns[i]);
    offer(scheduler, sequence, ends ? committed : 0);
    for (int32_t point = INT32_MAX; (point = lt_lease_new_checkpoint(lease, after, point)) > 0;)
        offer(scheduler, sequence, point);
    sequence->offered = committed;
}

double lt_scheduler_next_deadline(const lt_scheduler *scheduler) {
    return scheduler->pool ? lt_pool_next_deadline(scheduler->pool) : INFINITY;
}
