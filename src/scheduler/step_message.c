/* Each array is its count and then its items. Every admission is followed by the arrays that it owns. */
#include "scheduler/step_message.h"

#include <stdlib.h>

static void put(lt_buffer *message, const void *items, size_t count, size_t item_bytes) {
    lt_buffer_append(message, &count, sizeof count);
    if (count)
        lt_buffer_append(message, items, count * item_bytes);
}

latens_status lt_step_encode(const lt_step *step, lt_buffer *message, latens_error *error) {
    lt_buffer_truncate(message, 0);
    put(message, &step->drafts, 1, sizeof step->drafts);
#define PUT(name) put(message, step->name.items, step->name.count, sizeof *step->name.items);
    LT_STEP_PLAIN_ARRAYS(PUT)
    for (size_t i = 0; i < step->admissions.count; i++) {
        const lt_admission *admission = &step->admissions.items[i];
        put(message, (const int32_t[]){admission->batch_slot, admission->prompt_count}, 2, sizeof(int32_t));
        put(message, admission->sampling, lt_sampling_bytes(admission->sampling), 1);
        put(message, admission->history, (size_t)admission->history_count, sizeof *admission->history);
    }
    return message->failed ? LT_FAIL_MEMORY(error) : LATENS_OK;
}

typedef struct reader {
    const char *at, *end;
    bool failed;
} reader;

static size_t take_count(reader *r, size_t item_bytes, size_t most) {
    size_t count = SIZE_MAX, left = (size_t)(r->end - r->at);
    if (!r->failed && left >= sizeof count) {
        memcpy(&count, r->at, sizeof count);
        r->at += sizeof count;
        left -= sizeof count;
    }
    r->failed = count > LT_MIN(most, left / item_bytes);
    return r->failed ? 0 : count;
}

/* `to` is NULL if memory ran out. */
static void take(reader *r, void *to, size_t bytes) {
    r->failed |= bytes && !to;
    if (bytes && to)
        memcpy(to, r->at, bytes);
    r->at += bytes;
}

static void take_admission(reader *r, lt_admission *admission) {
    int32_t fields[2] = {0};
    take(r, fields, take_count(r, sizeof *fields, LT_COUNT(fields)) * sizeof *fields);
    *admission = (lt_admission){fields[0], calloc(1, sizeof(lt_sampling)), .prompt_count = fields[1]};
    take(r, admission->sampling, take_count(r, 1, sizeof(lt_sampling)));
    size_t count = take_count(r, sizeof *admission->history, INT32_MAX);
    admission->history = count ? malloc(count * sizeof *admission->history) : NULL;
    admission->history_count = (int32_t)count;
    take(r, admission->history, count * sizeof *admission->history);
}

latens_status lt_step_decode(const char *message, size_t bytes, lt_step *step, latens_error *error) {
    reader r = {message, message + bytes};
    lt_step_clear(step);
    take(&r, &step->drafts, take_count(&r, sizeof step->drafts, 1) * sizeof step->drafts);
#define TAKE(name)                                                                    \
    step->name.count = take_count(&r, sizeof *step->name.items, SIZE_MAX);            \
    take(&r, LT_VEC_RESERVE(&step->name, step->name.count) ? step->name.items : NULL, \
         step->name.count * sizeof *step->name.items);
    LT_STEP_PLAIN_ARRAYS(TAKE)
    while (!r.failed && r.at < r.end && LT_VEC_RESERVE(&step->admissions, step->admissions.count + 1))
        take_admission(&r, &step->admissions.items[step->admissions.count++]);
    if (r.failed || r.at < r.end)
        return LT_FAIL(error, LATENS_INTERNAL,
                       "cannot read a step from rank 0: it is damaged, or memory ran out");
    return LATENS_OK;
}
