/* Host blocks: the pool's host memory. Like pages, they are equal, have the same numbers on every rank, and
 * each rank keeps its own part in them, as it lies on its device. A chunk takes as many as its group needs:
 *
 *     all rows     | entry 0: the rank's rows of 256 positions | entry 2: the same | ... |
 *     a window     | entry 4: of the first 128 | entry 5 |   | entry 4: of the next 128 | entry 5 |
 *     a state      | entry 1 | entry 3 | ... |   cut into host blocks
 *
 * A store's values are the same bytes, entry by entry, with every rank's part put together. Rows that are a
 * value as they lie have a store's headroom in front of them. */
#ifndef LT_POOL_HOST_BLOCKS_H
#define LT_POOL_HOST_BLOCKS_H

#include "cache/registry.h"
#include "comm/layout.h"
#include "pool/keys.h"

/* The size and number of host blocks, which are the same on all ranks. */
typedef struct lt_host_block_geometry {
    int64_t bytes;
    int count;
    int spares; /* further blocks, which take the place of those that a failed load may still write */
    /* Host blocks, by the group that owns the chunk: a power of two for rows, and 0 without entries. */
    int per_chunk[LT_MAX_CACHE_GROUPS];
} lt_host_block_geometry;

/* Sizes a host block for the registry's caches. The caller sets `count` and `spares`. */
lt_host_block_geometry lt_host_block_geometry_make(const lt_registry *registry, const lt_geometry *geometry,
                                                   lt_shard shard);

static inline int lt_host_blocks_of(const lt_host_block_geometry *host_blocks, const lt_chunk *chunk) {
    return host_blocks->per_chunk[chunk->group];
}

/* The most host blocks that a hit needs when the device lacks `chunks` chunks of the prefix. */
int64_t lt_host_blocks_to_resume(const lt_host_block_geometry *host_blocks, const lt_geometry *geometry,
                                 int64_t chunks);

/* A chunk is a run of *units*, which is cut alike into pages and into host blocks: the positions of its rows,
 * or the grains of its state. */
typedef struct lt_chunk_units {
    int32_t per_page, per_host_block;
} lt_chunk_units;

lt_chunk_units lt_units_of(const lt_host_block_geometry *host_blocks, const lt_geometry *geometry, int group);

/* Rows of equal size that lie back to back. An entry has one sub-buffer, or two if its scales lie apart. A
 * state is a sub-buffer of one row. */
typedef struct lt_sub_buffer {
    int entry;
    int table; /* the page table of its rows; LT_STATE_TABLE for a state */
    int64_t row_bytes;
    int64_t in_page, in_host_block; /* offsets; for a state, both are that within the state */
} lt_sub_buffer;

enum { LT_STATE_TABLE = -1 };

/* What the pool knows of a registry's entry. */
typedef struct lt_entry_layout {
    int group;                         /* that owns its chunks */
    int first_sub_buffer, sub_buffers; /* none if another stage keeps it */
} lt_entry_layout;

/* One rank's host blocks. */
typedef struct lt_host_blocks {
    const lt_registry *registry;
    lt_geometry pages;
    lt_layout layout;
    lt_host_block_geometry geometry;
    lt_entry_layout *entries;
    LT_VEC(lt_sub_buffer) sub_buffers; /* of this stage, by entry */
    lt_device *device;
    char *memory;
    /* By host block and then by spare: which block of `memory` it is on this rank. The loader may exchange
     * the one that it is loading for a spare. */
    int32_t *places;
} lt_host_blocks;

/* The spares have the numbers from geometry.count on. */
static inline char *lt_host_block_at(const lt_host_blocks *host_blocks, int32_t host_block) {
    return host_blocks->memory + host_blocks->places[host_block] * host_blocks->geometry.bytes;
}

size_t lt_host_memory_bytes(const lt_host_blocks *host_blocks);

/* Allocates this rank's host blocks. The registry and the device must outlive them. Call lt_host_blocks_free
 * whether or not this succeeds. */
latens_status lt_host_blocks_init(lt_host_blocks *host_blocks, lt_device *device, const lt_registry *registry,
                                  const lt_geometry *pages, lt_layout layout, lt_host_block_geometry geometry,
                                  latens_error *error);
void lt_host_blocks_free(lt_host_blocks *host_blocks);

/* A rank's *packed shard* of a chunk is the content of its host blocks, end to end. It is given as the
 * address of each. */

/* Whether every tensor rank has all of the entry. */
bool lt_entry_is_whole(const lt_host_blocks *host_blocks, int entry);

size_t lt_value_bytes(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk);

/* Copies one tensor rank's part of an entry from its packed shard to the value. */
void lt_packed_shard_to_value(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk,
                              int tensor_rank, char *const *packed_shard, char *value);

/* Copies this rank's part of an entry from the value to its packed shard. */
void lt_value_to_packed_shard(const lt_host_blocks *host_blocks, int entry, const lt_chunk *chunk,
                              const char *value, char *const *packed_shard);

/* The offset at which the chunk's only host block holds the entry's stored value byte for byte, behind its
 * headroom; -1 if the value has to be assembled. */
int64_t lt_value_in_host_block(const lt_host_blocks *host_blocks, int entry);

#endif
