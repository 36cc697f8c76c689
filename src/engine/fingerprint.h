/* The keys that tie a pool's values to the model that made them. They are part of the stored format: see
 * docs/pool.md. */
#ifndef LT_ENGINE_FINGERPRINT_H
#define LT_ENGINE_FINGERPRINT_H

#include "comm/world.h"
#include "engine/plan.h"
#include "pool/keys.h"

/* Sets the model's key, and one for each entry of the registry. It reads every tensor, so the ranks, which
 * call this together, share those out. `world` is NULL for a single rank. */
latens_status lt_fingerprint(const lt_blueprint *blueprint, const latens_options *options, lt_world *world,
                             lt_key *model, lt_key *caches, latens_error *error);

#endif
