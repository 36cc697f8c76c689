#include "pool/search.h"

latens_status lt_search_chunks(const lt_search *search, int group, int32_t start, int32_t end,
                               int32_t *reached, latens_error *error) {
    lt_chunk chunks[LT_CHUNK];
    bool found[LT_CHUNK];
    *reached = start;
    for (int count; (count = LT_MIN((end - *reached) / LT_CHUNK, LT_CHUNK)) > 0;) {
        for (int i = 0; i < count; i++)
            chunks[i] = lt_chunk_at(search->sequence, *reached + (i + 1) * LT_CHUNK, group);
        LT_TRY(search->probe(search->tier, chunks, count, found, error));
        for (int i = 0; i < count; i++, *reached += LT_CHUNK)
            if (!found[i])
                return LATENS_OK;
    }
    return LATENS_OK;
}

/* Sets *end to the last position after `first`, and up to `last`, at which the tier has a chunk; else to
 * `first`. Both lie in one chunk. Nothing says where chunks end, so every position is asked about. */
static latens_status find_last_chunk(const lt_search *search, int group, int32_t first, int32_t last,
                                     int32_t *end, latens_error *error) {
    lt_chunk chunks[LT_CHUNK];
    bool found[LT_CHUNK];
    lt_chunks_between(search->sequence, first, last, group, chunks);
    LT_TRY(search->probe(search->tier, chunks, last - first, found, error));
    for (*end = last; *end > first && !found[*end - first - 1];)
        --*end;
    return LATENS_OK;
}

/* Positions that are known to have whole chunks. */
typedef struct span {
    int32_t start, end;
} span;

typedef struct searcher {
    const lt_search *search;
    lt_pool_hit *hit;
    span whole[LT_MAX_CACHE_GROUPS];
    latens_status status;
    latens_error *error;
} searcher;

/* Lowers *last to where the group's last usable chunk ends, or to `from`. No hit passes `limit`. */
static latens_status search_group(searcher *s, int group, int32_t limit, int32_t *last, latens_error *error) {
    const lt_search *search = s->search;
    int32_t from = search->range.from, found = 0;
    span *whole = &s->whole[group];
    while (*last > from) {
        int32_t start = lt_first_chunk(&search->geometry->groups[group], from, LT_MIN(*last, limit));
        int32_t end = lt_chunk_start(*last);
        if (start < whole->start || end > whole->end) {
            whole->start = start;
            LT_TRY(lt_search_chunks(search, group, start, end, &whole->end, error));
        }
        if (whole->end < end) {
            *last = whole->end + LT_CHUNK - 1;
        } else if (*last == found || (*last % LT_CHUNK == 0 && *last <= whole->end)) {
            break;
        } else {
            LT_TRY(find_last_chunk(search, group, LT_MAX(end, from), *last, last, error));
            found = *last > end ? *last : 0;
        }
    }
    return LATENS_OK;
}

static int32_t reach(void *tier, int group, int32_t limit) {
    searcher *s = tier;
    const lt_cache_group *shape = &s->search->geometry->groups[group];
    lt_search_range range = s->search->range;
    int32_t *last = &s->hit->ends[group];
    *last = limit + (range.one_more && limit == range.limit && lt_can_step_back(shape));
    if (shape->row_bytes)
        s->status = search_group(s, group, limit, last, s->error);
    return s->status == LATENS_OK ? LT_MIN(*last, limit) : 0;
}

latens_status lt_search_resume_point(const lt_search *search, lt_pool_hit *hit, latens_error *error) {
    searcher s = {.search = search, .hit = hit, .error = error};
    hit->position = lt_resume_point(search->geometry, reach, &s, search->range.from, search->range.limit);
    return s.status;
}
