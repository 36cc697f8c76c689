/* The memory that the server holds for all of its clients together: bodies, parsed requests and unread
 * replies. When it passes the limit, the largest holders are evicted until it fits, so that a few huge
 * requests cannot crowd out ordinary ones. For the event loop's thread. */
#ifndef LT_SERVER_BUDGET_H
#define LT_SERVER_BUDGET_H

#include <event2/event.h>
#include <stdbool.h>
#include <sys/queue.h>

#define BUDGET_EVICTION_MESSAGE                                                                       \
    "the server's memory for requests is full (--max-request-memory-bytes) and this is the largest; " \
    "try again shortly"

/* Ready for use with `evict` and `user` set and the rest zeroed. */
typedef struct budget_holder {
    /* Called from the event loop, never from budget_charge, after `bytes` has been set to 0. */
    void (*evict)(void *user);
    void *user;
    size_t bytes;
    LIST_ENTRY(budget_holder) link; /* in the budget's list while `bytes` is not 0 */
} budget_holder;

typedef struct memory_budget {
    size_t limit, used;
    struct event *eviction;
    LIST_HEAD(, budget_holder) holders;
} memory_budget;

/* The priorities of the loop's events, which get the middle one unless told otherwise. Evictions come before
 * more is read. Huge bodies wait for everything else. */
enum { PRIORITY_EVICTION, PRIORITY_USUAL, PRIORITY_HUGE_BODY, PRIORITY_COUNT };

/* False when memory runs out. */
bool budget_init(memory_budget *budget, struct event_base *base, size_t limit);
void budget_free(memory_budget *budget);

/* Sets the bytes that the holder has now. They must be 0 before the holder is freed. */
void budget_charge(memory_budget *budget, budget_holder *holder, size_t bytes);

#endif
