/* How a device's memory is divided between the weights, the workspace and the cache. */
#ifndef LT_ENGINE_MEMORY_PLAN_H
#define LT_ENGINE_MEMORY_PLAN_H

#include "engine/config.h"

/* Lays the described models' caches out in pages, and sets `limits` for the most that this rank has room for.
 */
latens_status lt_engine_config_measure(lt_engine_config *engine_config, const latens_options *options,
                                       latens_error *error);

/* Settles the limits and the plan for the number of pages that all ranks have room for. */
latens_status lt_engine_config_fit(lt_engine_config *engine_config, const latens_options *options, int pages,
                                   latens_error *error);

#endif
