#include "base/containers.h"

#include "base/util.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool lt_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (needed <= *capacity)
        return true;
    size_t count = LT_MAX(LT_MAX(needed, *capacity * 2), 8);
    void *array;
    memcpy(&array, items, sizeof array);
    array = reallocarray(array, count, item_bytes);
    if (!array)
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = count;
    return true;
}

static bool make_room(lt_buffer *buffer, size_t length) {
    if (length >= SIZE_MAX - buffer->length ||
        (buffer->length + length >= buffer->capacity &&
         !lt_grow(&buffer->data, &buffer->capacity, buffer->length + length + 1, 1)))
        buffer->failed = true;
    return !buffer->failed;
}

void lt_buffer_append(lt_buffer *buffer, const void *bytes, size_t length) {
    if (!make_room(buffer, length))
        return;
    if (length)
        memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
}

void lt_buffer_puts(lt_buffer *buffer, const char *text) {
    lt_buffer_append(buffer, text, strlen(text));
}

void lt_buffer_printf(lt_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!make_room(buffer, length < 0 ? SIZE_MAX : (size_t)length))
        return;
    va_start(arguments, format);
    vsnprintf(buffer->data + buffer->length, (size_t)length + 1, format, arguments);
    va_end(arguments);
    buffer->length += (size_t)length;
}

void lt_buffer_truncate(lt_buffer *buffer, size_t length) {
    if (length >= buffer->length)
        return;
    buffer->length = length;
    buffer->data[length] = '\0';
}

void lt_buffer_drop_front(lt_buffer *buffer, size_t length) {
    length = LT_MIN(length, buffer->length);
    if (!length)
        return;
    buffer->length -= length;
    memmove(buffer->data, buffer->data + length, buffer->length + 1);
}

void lt_buffer_free(lt_buffer *buffer) {
    free(buffer->data);
    *buffer = (lt_buffer){0};
}

struct lt_arena_block {
    struct lt_arena_block *next;
    size_t used, capacity;
    alignas(max_align_t) char data[];
};

enum { ARENA_BLOCK_BYTES = 32 << 10 };

void *lt_arena_alloc(lt_arena *arena, size_t count, size_t item_bytes) {
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > SIZE_MAX / 4)
        return NULL;
    bytes = (size_t)lt_round_up((int64_t)bytes, alignof(max_align_t));
    struct lt_arena_block *block = arena->blocks;
    if (!block || block->capacity - block->used < bytes) {
        bool large = bytes > ARENA_BLOCK_BYTES / 4;
        size_t capacity = large ? bytes : ARENA_BLOCK_BYTES;
        block = calloc(1, sizeof *block + capacity);
        if (!block)
            return NULL;
        block->capacity = capacity;
        arena->bytes += capacity;
        /* A large allocation goes behind the open block, which keeps its room. */
        struct lt_arena_block **link = large && arena->blocks ? &arena->blocks->next : &arena->blocks;
        block->next = *link;
        *link = block;
    }
    block->used += bytes;
    return block->data + block->used - bytes;
}

char *lt_arena_strndup(lt_arena *arena, const char *text, size_t length) {
    char *copy = lt_arena_alloc(arena, length + 1, 1);
    if (copy && length)
        memcpy(copy, text, length);
    return copy;
}

void lt_arena_free(lt_arena *arena) {
    for (struct lt_arena_block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    *arena = (lt_arena){0};
}

bool lt_is_one_of(const char *value, const char *words) {
    while (words && *words) {
        const char *rest = value;
        while (*rest && *rest == *words && *words != '|')
            rest++, words++;
        if (!*rest && (!*words || *words == '|'))
            return true;
        words = strchr(words, '|');
        words = words ? words + 1 : NULL;
    }
    return false;
}
