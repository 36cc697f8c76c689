#include "text/schema/regex.h"

#include "base/util.h"

#include <stdlib.h>

enum { STEP_WORK = 8 };

void lt_regexes_free(lt_regexes *pool) {
    free(pool->steps.items);
    lt_numbering_free(&pool->sets);
    lt_numbering_free(&pool->texts);
    free(pool->firsts.items);
    free(pool->pending.items);
}

static bool require(lt_regexes *pool, bool enough_memory) {
    if (!enough_memory)
        pool->work_left = -1;
    return pool->work_left >= 0;
}

int32_t lt_take_code_point(const char **text) {
    uint8_t first = (uint8_t) * (*text)++;
    int more = (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
    int32_t point = more ? first & 0x3f >> more : first;
    while (more--)
        point = point << 6 | (*(*text)++ & 0x3f);
    return point;
}

int32_t lt_regex_add_step(lt_regexes *pool, lt_regex_kind kind, int32_t next, int32_t other) {
    pool->work_left -= STEP_WORK;
    if (!require(pool, other >= 0 && LT_VEC_RESERVE(&pool->steps, pool->steps.count + 2)))
        return 0;
    if (!pool->steps.count)
        pool->steps.items[pool->steps.count++] = (lt_regex_step){.kind = LT_REGEX_MATCH};
    pool->steps.items[pool->steps.count] = (lt_regex_step){.kind = kind, .next = next, .other = other};
    return (int32_t)pool->steps.count++;
}

static int32_t add_range(lt_regexes *pool, int32_t first, int32_t last, int32_t next) {
    int32_t set = lt_number_list(&pool->sets, (const int32_t[]){first, last}, 2);
    return lt_regex_add_step(pool, LT_REGEX_CHARACTER, next, set);
}

int32_t lt_regex_skip_any(lt_regexes *pool, int32_t next) {
    int32_t loop = lt_regex_add_step(pool, LT_REGEX_CHOICE, next, 0);
    int32_t any = add_range(pool, 0, LT_LAST_CODE_POINT, loop);
    if (any)
        pool->steps.items[loop].other = any;
    return any ? loop : 0;
}

int32_t lt_regex_literal(lt_regexes *pool, const char *literal, bool whole, int32_t otherwise) {
    int32_t next = lt_regex_add_step(pool, whole ? LT_REGEX_AT_END : LT_REGEX_EMPTY, 0, 0);
    for (const char *at = literal + strlen(literal); at-- > literal;) {
        if ((*at & 0xc0) == 0x80)
            continue;
        int32_t point = lt_take_code_point(&(const char *){at});
        next = add_range(pool, point, point, next);
    }
    next = whole ? next : lt_regex_skip_any(pool, next);
    return otherwise ? lt_regex_add_step(pool, LT_REGEX_CHOICE, next, otherwise) : next;
}

static void reach(lt_regexes *pool, int32_t step) {
    if (pool->steps.items[step].visit == pool->closures)
        return;
    pool->steps.items[step].visit = pool->closures;
    require(pool, LT_VEC_PUSH(&pool->pending, step));
}

bool lt_regex_closure(lt_regexes *pool, const int32_t *from, size_t count, bool at_start, bool at_end,
                      lt_id_list *reached) {
    pool->closures++;
    pool->pending.count = 0;
    for (size_t i = 0; i < count; i++)
        reach(pool, from[i]);
    for (size_t i = 0; i < pool->pending.count; i++) {
        lt_regex_step step = pool->steps.items[pool->pending.items[i]];
        if (step.kind < LT_REGEX_EMPTY)
            require(pool, LT_VEC_PUSH(reached, pool->pending.items[i]));
        else if (step.kind == LT_REGEX_AT_START ? at_start : step.kind != LT_REGEX_AT_END || at_end)
            reach(pool, step.next);
        if (step.kind == LT_REGEX_CHOICE)
            reach(pool, step.other);
    }
    pool->work_left -= 1 + (int64_t)pool->pending.count;
    return count && pool->steps.items[0].visit == pool->closures;
}

bool lt_regex_takes(const lt_regexes *pool, int32_t step, int32_t point, int32_t *same_until) {
    size_t length, low = 0;
    const int32_t *bounds = lt_numbered_list(&pool->sets, pool->steps.items[step].other, &length);
    for (size_t high = length / 2; low < high;) {
        size_t middle = (low + high) / 2;
        if (bounds[2 * middle + 1] < point)
            low = middle + 1;
        else
            high = middle;
    }
    if (2 * low == length)
        return false;
    bool takes = bounds[2 * low] <= point;
    *same_until = LT_MIN(*same_until, takes ? bounds[2 * low + 1] : bounds[2 * low] - 1);
    return takes;
}

lt_verdict lt_regex_search(lt_regexes *pool, int32_t first, const char *text, size_t length) {
    lt_id_list steps = {0}, reached = {0};
    lt_verdict verdict = LT_NO;
    require(pool, LT_VEC_PUSH(&steps, first));
    for (const char *at = text, *end = text + length; steps.count && pool->work_left >= 0;) {
        reached.count = 0;
        if (lt_regex_closure(pool, steps.items, steps.count, at == text, at == end, &reached)) {
            verdict = LT_YES;
            break;
        }
        int32_t point = at < end ? lt_take_code_point(&at) : -1;
        steps.count = 0;
        for (size_t i = 0; i < reached.count; i++) {
            const lt_regex_step *step = &pool->steps.items[reached.items[i]];
            if (step->kind != LT_REGEX_CHARACTER)
                verdict = LT_UNKNOWN;
            else if (lt_regex_takes(pool, reached.items[i], point, &(int32_t){0}))
                require(pool, LT_VEC_PUSH(&steps, step->next));
        }
    }
    free(steps.items);
    free(reached.items);
    return pool->work_left < 0 ? LT_UNKNOWN : verdict;
}
