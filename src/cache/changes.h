/* The cache's part of a step. Every rank keeps the page tables of each batch slot and the pages of each state
 * slot from step to step, and a step carries only their changes. */
#ifndef LT_CACHE_CHANGES_H
#define LT_CACHE_CHANGES_H

#include "base/containers.h"
#include "kernels/kernels.h"

typedef struct lt_page_copy {
    int32_t from, to;
} lt_page_copy;

/* The state after the step's token number `token` goes to `slot`. With states, each sequence's last token
 * has one of these; any other is a snapshot. No slot is both resumed from and saved to in one step. */
typedef struct lt_state_save {
    int32_t token, slot;
} lt_state_save;

typedef struct lt_cache_changes {
    LT_VEC(lt_table_change) pages; /* index: the page table's start + the block's number in the sequence */
    LT_VEC(lt_table_change) slots; /* index: slot * pages_per_state + piece */
    LT_VEC(lt_page_copy) copies;   /* made before the step's tokens are computed */
    LT_VEC(lt_state_save) saves;   /* by token */
} lt_cache_changes;

#endif
