/* The constants of Engram's hashes. A checkpoint stores none of them: they follow from its config and its
 * tokenizer. */
#ifndef LT_MODEL_BLOCKS_ENGRAM_HASHES_H
#define LT_MODEL_BLOCKS_ENGRAM_HASHES_H

#include "base/status.h"

/* `count` consecutive primes from `least` on, after `skipped` of them. */
void lt_engram_primes(int least, int skipped, int count, int32_t *primes);

/* Odd numbers, from NumPy's default generator, whose product with a class fits 63 bits. */
void lt_engram_multipliers(int layer, int classes, int count, int64_t *multipliers);

/* Tokens that differ only in case, accents and white space share a class. Fails unless the tokenizer in
 * `folder` has `expected` classes. `classes` is [vocab]. */
latens_status lt_engram_classes(const char *folder, int vocab, int expected, int32_t *classes,
                                latens_error *error);

#endif
