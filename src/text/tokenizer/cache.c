#include "text/tokenizer/cache.h"

#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/random.h>
#include <xxhash.h>

enum { BYTES_PER_BUCKET = 256, MAX_SHARE = 4 /* one passage may take 1/MAX_SHARE of the cache */ };

typedef struct entry {
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) by_use;
    uint64_t hash;
    uint8_t salt_digest[LT_SALT_DIGEST_BYTES];
    size_t length, count;
    int32_t tokens[]; /* [count], then the text */
} entry;

LIST_HEAD(bucket, entry);

struct lt_token_cache {
    pthread_mutex_t lock;
    uint64_t seed; /* random, so that no client can fill one bucket */
    size_t bytes, max_bytes;
    TAILQ_HEAD(, entry) by_use; /* the oldest first */
    size_t bucket_count;
    struct bucket buckets[];
};

latens_status lt_token_cache_create(size_t bytes, lt_token_cache **cache, latens_error *error) {
    uint64_t seed;
    if (getentropy(&seed, sizeof seed) != 0)
        return LT_FAIL(error, LATENS_IO, "the system gives no random bytes");
    size_t buckets = bytes / BYTES_PER_BUCKET + 1;
    *cache = calloc(1, sizeof **cache + buckets * sizeof(struct bucket));
    if (!*cache)
        return LT_FAIL_MEMORY(error);
    **cache = (lt_token_cache){
        .lock = PTHREAD_MUTEX_INITIALIZER, .seed = seed, .max_bytes = bytes, .bucket_count = buckets};
    TAILQ_INIT(&(*cache)->by_use);
    return LATENS_OK;
}

void lt_token_cache_destroy(lt_token_cache *cache) {
    for (entry *e = cache ? TAILQ_FIRST(&cache->by_use) : NULL, *next; e; e = next) {
        next = TAILQ_NEXT(e, by_use);
        free(e);
    }
    free(cache);
}

static size_t entry_bytes(size_t length, size_t count) {
    return sizeof(entry) + count * sizeof(int32_t) + length;
}

static uint64_t hash_of(const lt_token_cache *cache, lt_passage_key key) {
    return XXH3_64bits_withSeed(key.text, key.length,
                                XXH3_64bits_withSeed(key.salt_digest, LT_SALT_DIGEST_BYTES, cache->seed));
}

/* Finds a passage. The caller holds the lock. */
static entry *look_up(lt_token_cache *cache, lt_passage_key key, uint64_t hash) {
    entry *e;
    LIST_FOREACH(e, &cache->buckets[hash % cache->bucket_count], in_bucket) {
        if (e->hash == hash && e->length == key.length &&
            memcmp(e->salt_digest, key.salt_digest, LT_SALT_DIGEST_BYTES) == 0 &&
            memcmp(e->tokens + e->count, key.text, key.length) == 0)
            break;
    }
    return e;
}

bool lt_token_cache_find(lt_token_cache *cache, lt_passage_key key, lt_token_list *tokens) {
    uint64_t hash = hash_of(cache, key);
    pthread_mutex_lock(&cache->lock);
    entry *e = look_up(cache, key, hash);
    bool found = e && LT_VEC_RESERVE(tokens, tokens->count + e->count);
    if (found) {
        memcpy(tokens->items + tokens->count, e->tokens, e->count * sizeof(int32_t));
        tokens->count += e->count;
        TAILQ_REMOVE(&cache->by_use, e, by_use);
        TAILQ_INSERT_TAIL(&cache->by_use, e, by_use);
    }
    pthread_mutex_unlock(&cache->lock);
    return found;
}

/* Evicts passages. The caller holds the lock. */
static void evict(lt_token_cache *cache) {
    for (entry *e = TAILQ_FIRST(&cache->by_use), *next; cache->bytes > cache->max_bytes; e = next) {
        next = TAILQ_NEXT(e, by_use);
        TAILQ_REMOVE(&cache->by_use, e, by_use);
        LIST_REMOVE(e, in_bucket);
        cache->bytes -= entry_bytes(e->length, e->count);
        free(e);
    }
}

void lt_token_cache_put(lt_token_cache *cache, lt_passage_key key, const int32_t *tokens, size_t count) {
    size_t bytes = entry_bytes(key.length, count);
    entry *made = bytes <= cache->max_bytes / MAX_SHARE ? malloc(bytes) : NULL;
    if (!made)
        return;
    *made = (entry){.hash = hash_of(cache, key), .length = key.length, .count = count};
    memcpy(made->salt_digest, key.salt_digest, LT_SALT_DIGEST_BYTES);
    memcpy(made->tokens, tokens, count * sizeof(int32_t));
    memcpy(made->tokens + count, key.text, key.length);
    pthread_mutex_lock(&cache->lock);
    if (look_up(cache, key, made->hash)) {
        free(made);
    } else {
        LIST_INSERT_HEAD(&cache->buckets[made->hash % cache->bucket_count], made, in_bucket);
        TAILQ_INSERT_TAIL(&cache->by_use, made, by_use);
        cache->bytes += bytes;
        evict(cache);
    }
    pthread_mutex_unlock(&cache->lock);
}
