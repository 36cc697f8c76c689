#include "server/budget.h"

static void evict_largest(evutil_socket_t fd, short what, void *user) {
    (void)fd;
    (void)what;
    memory_budget *budget = user;
    for (budget_holder *largest; budget->used > budget->limit && (largest = LIST_FIRST(&budget->holders));) {
        for (budget_holder *holder = largest; holder; holder = LIST_NEXT(holder, link))
            largest = holder->bytes > largest->bytes ? holder : largest;
        budget_charge(budget, largest, 0);
        largest->evict(largest->user);
    }
}

bool budget_init(memory_budget *budget, struct event_base *base, size_t limit) {
    *budget = (memory_budget){.limit = limit, .eviction = event_new(base, -1, 0, evict_largest, budget)};
    return budget->eviction && event_priority_set(budget->eviction, PRIORITY_EVICTION) == 0;
}

void budget_free(memory_budget *budget) {
    if (budget->eviction)
        event_free(budget->eviction);
}

void budget_charge(memory_budget *budget, budget_holder *holder, size_t bytes) {
    if (bytes && !holder->bytes)
        LIST_INSERT_HEAD(&budget->holders, holder, link);
    else if (!bytes && holder->bytes)
        LIST_REMOVE(holder, link);
    budget->used += bytes - holder->bytes;
    holder->bytes = bytes;
    if (budget->used > budget->limit)
        event_active(budget->eviction, 0, 0);
}
