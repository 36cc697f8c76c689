/* The pool's KV events (cache/events.h).
 *
 * A block is in host memory while a chunk there has its rows, and a resume point at or after it has all its
 * other chunks. Chunks keep *claims* on blocks for that, which end when any of their chunks is discarded.
 *
 * A store tells nobody what it evicts. So a block is announced there once a save of this engine's has ended
 * well, and withdrawn when a lookup misses it, or when it is among the oldest of more than can be remembered.
 *
 * Without memory an announcement is left out. */
#ifndef LT_POOL_ANNOUNCER_H
#define LT_POOL_ANNOUNCER_H

#include "cache/events.h"
#include "pool/host_cache.h"

typedef struct lt_announcer lt_announcer;

/* Returns NULL without memory. */
lt_announcer *lt_announcer_create(lt_events *events);
void lt_announcer_destroy(lt_announcer *announcer);

/* The first `length` tokens of a request, with the hashes of its blocks, which grow as they are needed. */
typedef struct lt_hashed_prefix {
    lt_salt salt;
    const int32_t *tokens;
    int32_t length;
    LT_VEC(uint64_t) hashes;
} lt_hashed_prefix;

/* Records that host memory has the prefix's last chunk of group 0. `resumes` says that a hit needs no other
 * group. */
void lt_announce_rows(lt_announcer *announcer, lt_hashed_prefix *prefix, lt_host_entry *rows, bool resumes);

/* Records that host memory has the `count` chunks of the other groups that resuming at the prefix's end
 * needs. */
void lt_announce_resume_point(lt_announcer *announcer, lt_hashed_prefix *prefix, lt_host_entry *const *chunks,
                              size_t count);

/* Withdraws the blocks that depended on a host entry that is being discarded. `announcer` is an lt_announcer.
 * */
void lt_withdraw_entry(void *announcer, lt_host_entry *entry);

/* Announces the prefix in the store once `saves` saves have ended in all, unless one of the pending ones
 * fails. */
void lt_announce_after_saves(lt_announcer *announcer, lt_hashed_prefix *prefix, uint64_t saves);

/* Records that `saves` saves have now ended in all. `done` says whether the last one succeeded. */
void lt_announcer_hear_save(lt_announcer *announcer, uint64_t saves, bool done);

/* Withdraws the prefix's blocks after `position`, which a lookup has missed in the store. */
void lt_withdraw_from_store(lt_announcer *announcer, lt_hashed_prefix *prefix, int32_t position);

#endif
