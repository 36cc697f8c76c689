/* Waiting requests, oldest first, take a batch slot and the pages for all of their prompt. One whose prefix
 * is about to be computed by another waits for that. A long prompt also waits while much is still to be
 * prefilled, or it would evict prefixes long before it writes to their pages. Short prompts may pass those
 * that wait. */
#include "scheduler/admission.h"

#include "scheduler/pool.h"
#include "scheduler/sequences.h"

/* Waiting for another request costs two steps, which a shorter common prefix does not repay. */
enum { MIN_SHARED_TOKENS = 32 };

/* Long prompts are admitted until one part in this many of the cache awaits prefill. */
enum { BACKLOG_PARTS = 8 };

/* Finds the running request that would let this one resume furthest beyond its match. Raises *fork to the
 * longest prefix in common with any of them, if a checkpoint might be wanted there. */
static lt_leader find_leader(const lt_scheduler *scheduler, const lt_sequence *sequence,
                             const lt_match *match, int32_t *fork) {
    const lt_queue *running = &scheduler->queues[LT_RUNNING];
    const int32_t *tokens = sequence->tokens.items;
    lt_leader best = {0};
    for (size_t i = 0; i < running->count; i++) {
        const lt_sequence *other = running->items[i];
        if (!other->lease.node || lt_salt_compare(other->salt, sequence->salt) != 0)
            continue;
        /* What neither has in the tree is compared first: it tells most requests apart at once. */
        int32_t from = LT_MAX(match->resume, other->lease.node->end);
        int32_t end = LT_MIN(lt_sequence_hit_limit(sequence), (int32_t)other->tokens.count);
        if (from >= end || tokens[from] != other->tokens.items[from])
            continue;
        int32_t common = from + lt_common_prefix(tokens + from, other->tokens.items + from, end - from);
        int32_t point =
            lt_lease_coming_resume_point(&scheduler->cache, &other->lease, other->scheduled, common);
        bool leads = point > best.position && point >= match->resume + MIN_SHARED_TOKENS;
        if ((!leads && common <= *fork) || lt_common_prefix(tokens, other->tokens.items, from) < from)
            continue;
        *fork = LT_MAX(*fork, common);
        if (leads)
            best = (lt_leader){.batch_slot = other->batch_slot, .arrival = other->arrival, .position = point};
    }
    return best;
}

/* Sets *following if the request's leader has yet to commit their common prefix. The leader then takes on the
 * request's priority, and is asked for a checkpoint there. */
static latens_status follow_leader(lt_scheduler *scheduler, lt_sequence *sequence, bool *following,
                                   latens_error *error) {
    int32_t position = sequence->leader.position;
    lt_sequence *leader = scheduler->slot_sequences[sequence->leader.batch_slot];
    *following = position && leader && leader->arrival == sequence->leader.arrival && leader->lease.node &&
                 leader->lease.node->end < position;
    if (!*following || position <= leader->scheduled)
        return LATENS_OK;
    leader->urgency = LT_MIN(leader->urgency, sequence->priority);
    leader->awaited = leader->awaited ? LT_MIN(leader->awaited, position) : position;
    return lt_lease_request_checkpoint(&scheduler->cache, &leader->lease, position, LT_CHECKPOINT_FORK,
                                       error);
}

/* Requests the checkpoints of a prompt. Periodic ones are added as chunks are scheduled, and the one at the
 * end of the reply when the lease closes. */
static latens_status request_checkpoints(const lt_cache *cache, lt_sequence *sequence, const lt_match *match,
                                         int32_t fork, latens_error *error) {
    lt_lease *lease = &sequence->lease;
    /* A resend has to compute its last token. */
    LT_TRY(lt_lease_request_checkpoint(cache, lease, sequence->prompt_count - 1, LT_CHECKPOINT_TURN, error));
    /* The next turn's template may rewrite everything after this. */
    LT_TRY(lt_lease_request_checkpoint(cache, lease, sequence->stable_count, LT_CHECKPOINT_TURN, error));
    /* Where it parts from the tree, and from requests that are not in the tree yet. */
    const int32_t forks[] = {match->seen, fork};
    for (size_t i = 0; i < LT_COUNT(forks); i++) {
        if (forks[i] < lt_sequence_hit_limit(sequence))
            LT_TRY(lt_lease_request_checkpoint(cache, lease, forks[i], LT_CHECKPOINT_FORK, error));
    }
    return LATENS_OK;
}

static void count_lookup(lt_scheduler *scheduler, lt_sequence *sequence, const lt_match *match) {
    latens_stats *stats = &scheduler->stats;
    sequence->was_admitted = true;
    sequence->cached_tokens = sequence->scheduled;
    if (match->beyond && sequence->cached_tokens <= match->seen) /* otherwise the pool's hit went further */
        sequence->parting = (lt_parting){.position = match->seen, .tokens_beyond = match->beyond};
    stats->prompt_tokens += (uint64_t)sequence->prompt_count;
    if (!scheduler->cache.settings.enabled || sequence->prompt_logprobs >= 0)
        return;
    stats->prefix_queries += (uint64_t)sequence->prompt_count;
    int32_t local = LT_MIN(match->resume, sequence->cached_tokens);
    lt_sequence_count_pool_hit(scheduler, sequence, local);
    stats->prefix_hits += (uint64_t)local;
    stats->missed_no_state += (uint64_t)(match->rows - local);
    stats->missed_evicted += (uint64_t)(match->seen - match->rows);
    stats->missed_unseen += (uint64_t)(sequence->prompt_count - match->seen);
}

/* Whether the request fits, judged by its last cache lookup. A prompt is short if one step can compute the
 * tokens that it misses. */
static bool may_enter(const lt_scheduler *scheduler, const lt_sequence *sequence, bool only_short) {
    int32_t spare = lt_cache_available(&scheduler->cache) - lt_pages_kept_back(scheduler);
    return sequence->pages_wanted <= spare &&
           (!only_short || sequence->tokens_missing <= scheduler->limits.tokens);
}

/* A resent prompt computes its last token again, for the logits. Where the cache has that token's rows too,
 * they are kept, since another batch would round them differently: the reply then repeats the earlier one. */
static lt_match extend_to_last_token(const lt_scheduler *scheduler, const lt_sequence *sequence,
                                     lt_match match) {
    int32_t length = (int32_t)sequence->tokens.count;
    if (match.resume != length - 1 || scheduler->cache.geometry.owner_count > 1 ||
        scheduler->limits.proposals)
        return match;
    lt_match whole = lt_cache_match(&scheduler->cache, sequence->salt, sequence->tokens.items, length);
    return whole.resume == length ? whole : match;
}

/* FOLLOWING: the request waits for another that computes its prefix, or for the pool. BLOCKED: it lacks room.
 * */
typedef enum admission { ADMITTED, FOLLOWING, BLOCKED } admission;

static latens_status try_to_admit(lt_scheduler *scheduler, lt_sequence *sequence, bool only_short,
                                  admission *outcome, latens_error *error) {
    lt_cache *cache = &scheduler->cache;
    bool following, opened;
    LT_TRY(follow_leader(scheduler, sequence, &following, error));
    following |= !lt_sequence_may_meet_pool(scheduler, sequence);
    *outcome = following ? FOLLOWING : BLOCKED;
    if (following || !may_enter(scheduler, sequence, only_short))
        return LATENS_OK;

    lt_match match =
        lt_cache_match(cache, sequence->salt, sequence->tokens.items, lt_sequence_hit_limit(sequence));
    int32_t fork = match.seen, length = (int32_t)sequence->tokens.count;
    sequence->leader = find_leader(scheduler, sequence, &match, &fork);
    if (sequence->leader.position) {
        *outcome = FOLLOWING;
        return follow_leader(scheduler, sequence, &following, error);
    }

    int32_t reach;
    if (!lt_sequence_meet_pool(scheduler, sequence, match.resume, &reach)) {
        *outcome = FOLLOWING;
        return LATENS_OK;
    }
    lt_match held = extend_to_last_token(scheduler, sequence, match);
    sequence->pages_wanted = lt_lease_cost(cache, &held, length);
    sequence->tokens_missing = length - reach;
    if (!may_enter(scheduler, sequence, only_short))
        return LATENS_OK;
    LT_TRY(lt_lease_open(cache, &sequence->lease, &held, length, sequence->final_length, &opened, error));
    if (opened && reach > match.resume)
        LT_TRY(lt_lease_skip_to(cache, &sequence->lease, reach, &opened, error));
    if (!opened)
        return LATENS_OK;
    *outcome = ADMITTED;

    lt_sequence_start(scheduler, sequence, LT_MAX(reach, held.resume));
    if (!sequence->was_admitted && !sequence->is_tentative)
        count_lookup(scheduler, sequence, &match);
    sequence->chunk = lt_sequence_tokens_ready(sequence);
    return request_checkpoints(cache, sequence, &match, fork, error);
}

/* At most one request runs for each of a step's tokens, so that every decode fits. */
latens_status lt_admit_waiting(lt_scheduler *scheduler, latens_error *error) {
    const lt_queue *waiting = &scheduler->queues[LT_WAITING], *running = &scheduler->queues[LT_RUNNING];
    size_t max_running = (size_t)LT_MIN(scheduler->limits.batch_slots, scheduler->limits.tokens);
    int64_t max_backlog = lt_tree_capacity(&scheduler->cache.tree) / BACKLOG_PARTS, backlog = 0;
    for (size_t i = 0; i < running->count && waiting->count; i++)
        backlog += LT_MAX(running->items[i]->chunk - 1, 0);
    bool passing = false;
    for (size_t i = 0; i < waiting->count && running->count < max_running;) {
        lt_sequence *sequence = waiting->items[i];
        admission outcome;
        LT_TRY(try_to_admit(scheduler, sequence, passing || backlog > max_backlog, &outcome, error));
        /* Later requests may pass this one only while older ones still run, which bounds its wait. */
        if (outcome == BLOCKED && (!running->count || lt_sequence_precedes(sequence, running->items[0])))
            break;
        passing |= outcome == BLOCKED;
        if (outcome == ADMITTED)
            backlog += sequence->chunk - 1;
        else
            i++;
    }
    return LATENS_OK;
}
