/* One repository in the cache that Latens shares with huggingface_hub.
 *
 *     ROOT/models--OWNER--NAME/
 *         blobs/ETAG               a file's content; ETAG.incomplete while it is downloaded
 *         snapshots/COMMIT/FILE    a relative link to its blob
 *         .no_exist/COMMIT/FILE    an empty mark for a file that the commit lacks
 *         refs/REVISION            holds the commit of a branch or tag
 *     ROOT/.locks/models--OWNER--NAME/ETAG.lock
 *
 * Callers have checked that names and revisions stay inside the folder that they are joined to. */
#ifndef LT_CHECKPOINT_HUB_CACHE_H
#define LT_CHECKPOINT_HUB_CACHE_H

#include "base/containers.h"
#include "checkpoint/hub_download.h"

typedef struct lt_hub_cache {
    lt_arena paths;
    const char *home, *folder, *locks;
} lt_hub_cache;

/* Finds the folders, under `root` or else from the environment, and creates none. Close the cache whatever
 * this returns. */
latens_status lt_hub_cache_open(lt_hub_cache *cache, const char *root, const char *repository,
                                latens_error *error);
void lt_hub_cache_close(lt_hub_cache *cache);

/* The access token: `given`, or else from the environment or the file that `hf auth login` writes, or NULL.
 */
const char *lt_hub_cache_token(lt_hub_cache *cache, const char *given);

/* Lives as long as the cache. NULL when memory runs out. */
const char *lt_hub_cache_snapshot(lt_hub_cache *cache, const char *commit);

/* `commit` has room for LT_SHA1_DIGITS and a NUL. False when the revision is not recorded. */
bool lt_hub_cache_read_ref(lt_hub_cache *cache, const char *revision, char *commit);
latens_status lt_hub_cache_write_ref(lt_hub_cache *cache, const char *revision, const char *commit,
                                     latens_error *error);

/* In the next three functions the file's revision is a commit. */
bool lt_hub_cache_lacks(lt_hub_cache *cache, const lt_hub_file *file);
latens_status lt_hub_cache_mark_lacking(lt_hub_cache *cache, const lt_hub_file *file, latens_error *error);

/* Puts the file in its snapshot, downloading it unless its blob is there. Threads may do this at once. */
latens_status lt_hub_cache_add(const lt_hub_cache *shared, const lt_downloader *downloader,
                               const lt_hub_file *file, const lt_hub_reply *description, latens_error *error);

#endif
