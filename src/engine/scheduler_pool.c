/* A request's dealings with the pool. It waits, without a seat, while the store is asked and read. What it
 * then finds in host memory is restored by its first step, and enters the prefix tree as if it had been
 * computed. */
#include "engine/scheduler_state.h"

bool lt_request_may_meet_pool(lt_scheduler *scheduler, const lt_request *request) {
    return !scheduler->pool || lt_claim_may_be_ready(scheduler->pool, &request->claim);
}

bool lt_request_meet_pool(lt_scheduler *scheduler, lt_request *request, int32_t from, int32_t *reach) {
    lt_wish wish = {request->salt, request->tokens.items, from, lt_request_hit_limit(request)};
    *reach = from;
    if (!scheduler->pool)
        return true;
    if (!lt_claim_prepare(scheduler->pool, &request->claim, &wish))
        return false;
    *reach = lt_claim_reach(scheduler->pool, &request->claim, &wish);
    return true;
}

void lt_request_count_pool_hit(lt_scheduler *scheduler, const lt_request *request, int32_t local) {
    if (!scheduler->pool)
        return;
    latens_stats *stats = &scheduler->stats;
    int32_t hit = request->cached_tokens - local,
            from_host = LT_MIN(LT_MAX(request->claim.host_reach - local, 0), hit);
    stats->pool_queries += (uint64_t)(request->prompt_count - local);
    stats->pool_host_hits += (uint64_t)from_host;
    stats->pool_store_hits += (uint64_t)(hit - from_host);
}

latens_status lt_request_emit_restore(lt_scheduler *scheduler, lt_request *request, lt_step *step,
                                      latens_error *error) {
    lt_lease *lease = &request->lease;
    if (!request->claim.pinned.count)
        return LATENS_OK;
    if (lt_cache_has_states(&scheduler->cache))
        LT_TRY(lt_emit_slot_pages(&scheduler->cache.memory, lease->state.slot, step, error));
    bool ordered = lt_claim_restore(scheduler->pool, &request->claim, lease, request->resumed,
                                    request->scheduled + request->repeats);
    lt_claim_unpin(scheduler->pool, &request->claim);
    return ordered ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* The marks are where the next turn or a resend will resume. */
void lt_request_offer(lt_scheduler *scheduler, lt_request *request, bool ends) {
    lt_lease *lease = &request->lease;
    if (!scheduler->pool || !lease->node || (ends && !request->offered))
        return;
    int32_t published = lease->node->end;
    if (ends)
        lt_lease_keep_state(&scheduler->cache, lease, LT_CHECKPOINT_TURN);
    const int32_t marks[] = {request->stable_count, request->prompt_count - 1};
    for (size_t i = 0; i < LT_COUNT(marks); i++)
        if (marks[i] > request->offered && marks[i] <= published)
            lt_claim_offer(scheduler->pool, &request->claim, lease, request->tokens.items, marks[i]);
    lt_claim_offer(scheduler->pool, &request->claim, lease, request->tokens.items, ends ? published : 0);
    request->offered = published;
}

double lt_scheduler_next_deadline(const lt_scheduler *scheduler) {
    return scheduler->pool ? lt_pool_next_deadline(scheduler->pool) : INFINITY;
}
