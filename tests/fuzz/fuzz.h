/* Fuzz targets for the readers of files, requests and replies. Each takes any bytes, and aborts if an
 * invariant breaks. The seeds of target NAME are in seeds/NAME. Where an input has several parts, form feeds
 * divide them. */
#ifndef LT_TESTS_FUZZ_H
#define LT_TESTS_FUZZ_H

#include "base/json.h"
#include "server/server.h"
#include "text/grammar/token_index.h"

/* The checkpoint in model/, with dummy weights, and a scratch folder. */
typedef struct fuzz_world {
    server_config server;
    const latens_tokenizer *tokenizer;
    lt_token_index *index;
    void *folder;
} fuzz_world;

void fuzz_world_create(fuzz_world *world);
void fuzz_world_destroy(fuzz_world *world);

#define REQUIRE(condition) fuzz_require(condition, #condition, __FILE__, __LINE__)
void fuzz_require(bool holds, const char *condition, const char *file, int line);

void fuzz_redis(const fuzz_world *world, const char *data, size_t size);

typedef struct fuzz_target {
    const char *name;
    void (*run)(const fuzz_world *world, const char *data, size_t size);
} fuzz_target;

extern const fuzz_target fuzz_targets[]; /* ends with a zeroed one */

#endif
