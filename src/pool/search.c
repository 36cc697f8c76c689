#include "pool/search.h"

latens_status lt_search_chunks(const lt_search *search, int32_t *end, latens_error *error) {
    lt_parcel parcels[LT_CHUNK];
    bool found[LT_CHUNK];
    *end = search->from / LT_CHUNK * LT_CHUNK;
    for (int count; (count = LT_MIN((search->limit - *end) / LT_CHUNK, LT_CHUNK)) > 0;) {
        for (int i = 0; i < count; i++)
            parcels[i] = lt_parcel_at(search->sequence, *end + (i + 1) * LT_CHUNK, false);
        LT_TRY(search->probe(search->tier, parcels, count, found, error));
        for (int i = 0; i < count; i++, *end += LT_CHUNK)
            if (!found[i])
                return LATENS_OK;
    }
    return LATENS_OK;
}

/* The last mark after `first` up to `last`, which lie in one chunk. Nothing says where marks are, so every
 * position is asked about. */
static latens_status find_mark(const lt_search *search, int32_t first, int32_t last, int32_t *mark,
                               latens_error *error) {
    lt_parcel parcels[LT_CHUNK];
    bool found[LT_CHUNK];
    lt_parcels_between(search->sequence, first, last, search->has_states, parcels);
    LT_TRY(search->probe(search->tier, parcels, last - first, found, error));
    for (int i = last - first - 1; i >= 0 && !*mark; i--) {
        lt_parcel rows = {parcels[i].prefix, parcels[i].end};
        if (found[i] && search->has_states)
            LT_TRY(search->probe(search->tier, &rows, 1, &found[i], error));
        *mark = found[i] ? rows.end : 0;
    }
    return LATENS_OK;
}

latens_status lt_search_resume_point(const lt_search *search, int32_t *reach, latens_error *error) {
    int32_t whole, mark = 0;
    *reach = search->from;
    LT_TRY(lt_search_chunks(search, &whole, error));
    int32_t least = search->has_states ? search->from : LT_MAX(search->from, whole);
    for (int32_t last = LT_MIN(search->limit, whole + LT_CHUNK - 1); last > least && !mark;
         last = lt_chunk_start(last))
        LT_TRY(find_mark(search, LT_MAX(lt_chunk_start(last), least), last, &mark, error));
    *reach = LT_MAX(mark, least);
    return LATENS_OK;
}
