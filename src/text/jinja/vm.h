/* The state of one parse or one rendering: its memory, its limits and its way out.
 *
 * Everything is allocated from one arena that is freed at the end. So a failure at any depth can jump
 * straight back to lt_jrun without a leak, and no other function in this folder returns a status. */
#ifndef LT_TEXT_JINJA_VM_H
#define LT_TEXT_JINJA_VM_H

#include "base/util.h"
#include "text/jinja/jinja.h"

#include <setjmp.h>

typedef struct lt_jvm {
    lt_arena arena;
    lt_jinja_limits limits;
    int64_t steps;
    int depth;
    int line; /* the line being run or parsed, for messages */
    jmp_buf failure;
    latens_status status;
    latens_error *error;
    struct json_object *json; /* a document being imported, which is not in the arena */
} lt_jvm;

/* Calls `work` and returns how it ended. The arena is left for the caller to free. */
latens_status lt_jrun(lt_jvm *vm, void (*work)(lt_jvm *vm, void *argument), void *argument);

/* The template or its input is wrong. */
_Noreturn void lt_jfail(lt_jvm *vm, const char *format, ...) LT_PRINTF(2);
/* Jinja may have the construct that `format` names, but this implementation does not. */
_Noreturn void lt_junsupported(lt_jvm *vm, const char *format, ...) LT_PRINTF(2);

/* Zeroed, and never NULL. */
void *lt_jalloc(lt_jvm *vm, size_t count, size_t item_bytes);
#define LT_JNEW(vm, type) ((type *)lt_jalloc(vm, 1, sizeof(type)))

/* Returns an array with room for one item after its `count`: `items` itself, or a larger copy. */
void *lt_jgrow(lt_jvm *vm, void *items, size_t count, size_t *capacity, size_t item_bytes);

static inline void lt_jspend(lt_jvm *vm, size_t steps) {
    vm->steps += (int64_t)steps;
    if (vm->steps > vm->limits.steps)
        lt_jfail(vm, "rendering takes more than the limit of %lld steps", (long long)vm->limits.steps);
}

static inline void lt_jspend_bytes(lt_jvm *vm, size_t bytes) {
    lt_jspend(vm, 1 + bytes / 32);
}

/* Every recursion, over the template or over a value, is bracketed by these two, which bounds the stack. */
enum { LT_JMAX_DEPTH = 1000 };

static inline void lt_jenter(lt_jvm *vm) {
    lt_jspend(vm, 1);
    if (++vm->depth > LT_JMAX_DEPTH)
        lt_jfail(vm, "nesting or recursion is deeper than the limit of %d levels", LT_JMAX_DEPTH);
}

static inline void lt_jleave(lt_jvm *vm) {
    vm->depth--;
}

#endif
