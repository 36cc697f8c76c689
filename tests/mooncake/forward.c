/* A libmooncake_store.so for tests. Mooncake's wheel has the real client but not the C API, so this embeds
 * Python and hands each call to tests/python/mooncake_forward.py. Every parameter of the API is an integer or
 * a pointer. */
#include "pool/store/mooncake_api.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static intptr_t (*dispatch)(const char *name, const intptr_t *arguments);

static void start_python(void) {
    const char *path = getenv("FORWARD_LIBPYTHON");
    void *python = path ? dlopen(path, RTLD_NOW | RTLD_GLOBAL) : NULL;
    if (!python)
        abort();
    void (*initialize)(int);
    int (*run)(const char *);
    void *(*release_lock)(void);
    *(void **)&initialize = dlsym(python, "Py_InitializeEx");
    *(void **)&run = dlsym(python, "PyRun_SimpleString");
    *(void **)&release_lock = dlsym(python, "PyEval_SaveThread");
    char script[128];
    snprintf(script, sizeof script, "import mooncake_forward; mooncake_forward.install(%p)",
             (void *)&dispatch);
    initialize(0);
    if (run(script) != 0)
        abort();
    release_lock();
}

static pthread_once_t once = PTHREAD_ONCE_INIT;

#define FORWARD(name, ...)                                                                                 \
    intptr_t mooncake_store_##name(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t,   \
                                   intptr_t);                                                              \
    intptr_t mooncake_store_##name(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, \
                                   intptr_t g, intptr_t h) {                                               \
        pthread_once(&once, start_python);                                                                 \
        return dispatch(#name, (intptr_t[]){a, b, c, d, e, f, g, h});                                      \
    }
LT_MOONCAKE_FUNCTIONS(FORWARD)
