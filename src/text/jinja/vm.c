#include "text/jinja/vm.h"

#include <json-c/json.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void run_until_failure(lt_jvm *vm, void (*work)(lt_jvm *vm, void *argument), void *argument) {
    if (setjmp(vm->failure) == 0)
        work(vm, argument);
}

latens_status lt_jrun(lt_jvm *vm, void (*work)(lt_jvm *vm, void *argument), void *argument) {
    /* Numbers and dates must not follow the locale of the program that embeds the library. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return LT_FAIL_MEMORY(vm->error);
    locale_t previous = uselocale(plain);
    vm->line = 1;
    run_until_failure(vm, work, argument);
    uselocale(previous);
    freelocale(plain);
    json_object_put(vm->json);
    vm->json = NULL;
    return vm->status;
}

static _Noreturn void stop(lt_jvm *vm, latens_status status, const char *message, const char *ending) {
    vm->status = LT_FAIL(vm->error, status, "line %d: %s%s", vm->line, message, ending);
    longjmp(vm->failure, 1);
}

void lt_jfail(lt_jvm *vm, const char *format, ...) {
    char message[sizeof vm->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    stop(vm, LATENS_INVALID, message, "");
}

void lt_junsupported(lt_jvm *vm, const char *format, ...) {
    char construct[sizeof vm->error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(construct, sizeof construct, format, arguments);
    va_end(arguments);
    stop(vm, LATENS_UNSUPPORTED, construct, " is not supported");
}

void *lt_jalloc(lt_jvm *vm, size_t count, size_t item_bytes) {
    size_t room = vm->limits.bytes - LT_MIN(vm->arena.bytes, vm->limits.bytes), bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > room)
        lt_jfail(vm, "the template needs more than the limit of %zu MiB", vm->limits.bytes / LT_MIB);
    void *memory = lt_arena_alloc(&vm->arena, count, item_bytes);
    if (!memory)
        stop(vm, LATENS_NO_MEMORY, "out of memory", "");
    return memory;
}

void *lt_jgrow(lt_jvm *vm, void *items, size_t count, size_t *capacity, size_t item_bytes) {
    if (count < *capacity)
        return items;
    *capacity = LT_MAX(2 * count, 4);
    void *larger = lt_jalloc(vm, *capacity, item_bytes);
    return count ? memcpy(larger, items, count * item_bytes) : larger;
}
