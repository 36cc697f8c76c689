/* Growable arrays, text buffers and arenas. All are ready for use when zeroed. */
#ifndef LT_BASE_CONTAINERS_H
#define LT_BASE_CONTAINERS_H

#include "base/status.h"

#include <string.h>

/* LT_VEC(int32_t) tokens = {0};  if (!LT_VEC_PUSH(&tokens, 7)) ...;  free(tokens.items); */
#define LT_VEC(type)             \
    struct {                     \
        __typeof__(type) *items; \
        size_t count, capacity;  \
    }

/* Reserving and pushing are false when memory runs out, and leave the vector as it was. */
#define LT_VEC_RESERVE(vec, total)         \
    ((size_t)(total) <= (vec)->capacity || \
     lt_grow(&(vec)->items, &(vec)->capacity, total, sizeof *(vec)->items))
#define LT_VEC_PUSH(vec, ...) \
    (LT_VEC_RESERVE(vec, (vec)->count + 1) && ((vec)->items[(vec)->count++] = (__VA_ARGS__), true))

/* Inserting and removing keep the order, and read `index` more than once. An insertion needs room. */
#define LT_VEC_INSERT(vec, index, ...)                           \
    (memmove((vec)->items + (index) + 1, (vec)->items + (index), \
             ((vec)->count++ - (index)) * sizeof *(vec)->items), \
     (void)((vec)->items[index] = (__VA_ARGS__)))
#define LT_VEC_REMOVE(vec, index)                                      \
    ((void)memmove((vec)->items + (index), (vec)->items + (index) + 1, \
                   (--(vec)->count - (index)) * sizeof *(vec)->items))

/* `items` is the address of the array's pointer. */
bool lt_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes);

/* Bytes, followed by a NUL once anything was appended. When memory runs out `failed` is set and later
 * appends do nothing, so one check at the end is enough. */
typedef struct lt_buffer {
    char *data;
    size_t length, capacity;
    bool failed;
} lt_buffer;

void lt_buffer_append(lt_buffer *buffer, const void *bytes, size_t length);
void lt_buffer_puts(lt_buffer *buffer, const char *text);
void lt_buffer_printf(lt_buffer *buffer, const char *format, ...) LT_PRINTF(2);
void lt_buffer_truncate(lt_buffer *buffer, size_t length);
void lt_buffer_drop_front(lt_buffer *buffer, size_t length);
void lt_buffer_free(lt_buffer *buffer);

/* `words` has bars between them. */
bool lt_is_one_of(const char *value, const char *words);

/* Many allocations with one lifetime. */
typedef struct lt_arena {
    struct lt_arena_block *blocks;
    size_t bytes; /* taken from the system so far */
} lt_arena;

/* Zeroed and aligned for any type. NULL when memory runs out. */
void *lt_arena_alloc(lt_arena *arena, size_t count, size_t item_bytes);
char *lt_arena_strndup(lt_arena *arena, const char *text, size_t length);
void lt_arena_free(lt_arena *arena);

#endif
