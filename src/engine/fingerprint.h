/* The keys that tie a pool's values to the model that made them. They are part of the stored format: see
 * docs/reference/pool-format.md. */
#ifndef LT_ENGINE_FINGERPRINT_H
#define LT_ENGINE_FINGERPRINT_H

#include "comm/world.h"
#include "engine/config.h"
#include "pool/keys.h"

/* Computes the model's key, and one for each entry of the registry. All ranks call this together and divide
 * the reading of the tensors among them. `world` is NULL for a single rank. */
latens_status lt_fingerprint(const lt_engine_config *engine_config, const latens_options *options,
                             lt_world *world, lt_key *model, lt_key *caches, latens_error *error);

#endif
