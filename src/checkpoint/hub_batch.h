/* Bringing several files of a commit into the Hub's cache at once. */
#ifndef LT_CHECKPOINT_HUB_BATCH_H
#define LT_CHECKPOINT_HUB_BATCH_H

#include "checkpoint/hub_cache.h"

/* Asks about all files, and then downloads them over several connections like `downloader`'s. A file that
 * the commit lacks is left out, unless the files are `needed`: then nothing is downloaded. An error begins
 * with its file's name. */
latens_status lt_hub_fetch_all(lt_hub_cache *cache, const lt_downloader *downloader, const lt_hub_file *files,
                               size_t count, bool needed, latens_error *error);

#endif
