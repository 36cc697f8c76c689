#include "cache/events.h"

#include "base/utf8.h"

#include <msgpack/pack.h>
#include <time.h>
#include <xxhash.h>

void lt_hash_blocks(const lt_events *events, const lt_event_blocks *blocks) {
    size_t size = (size_t)events->block_size;
    uint64_t hash = blocks->first ? blocks->parent : XXH3_64bits(blocks->salt.bytes, blocks->salt.length);
    for (int32_t i = 0; i < blocks->count; i++)
        hash = blocks->hashes[i] =
            XXH3_64bits_withSeed(blocks->tokens + (size_t)i * size, size * sizeof *blocks->tokens, hash);
}

static int append(void *buffer, const char *bytes, size_t length) {
    lt_buffer_append(buffer, bytes, length);
    return 0;
}

static void pack_text(msgpack_packer *out, const char *text) {
    msgpack_pack_str_with_body(out, text, strlen(text));
}

/* Starts an event that has `fields` beside its type. */
static msgpack_packer begin_event(lt_events *events, const char *type, size_t fields) {
    msgpack_packer out = {.data = &events->packed, .callback = append};
    events->count++;
    msgpack_pack_map(&out, 1 + fields);
    pack_text(&out, "type");
    pack_text(&out, type);
    return out;
}

static void pack_hashes_and_medium(msgpack_packer *out, const uint64_t *hashes, int32_t count,
                                   lt_medium medium) {
    static const char *const media[] = {
        [LT_ON_DEVICE] = "GPU", [LT_IN_HOST_MEMORY] = "CPU", [LT_IN_STORE] = "STORAGE"};
    pack_text(out, "block_hashes");
    msgpack_pack_array(out, (size_t)count);
    for (int32_t i = 0; i < count; i++)
        msgpack_pack_uint64(out, hashes[i]);
    pack_text(out, "medium");
    pack_text(out, media[medium]);
}

/* The salt is the first block's only extra key. */
static void pack_extra_keys(lt_events *events, msgpack_packer *out, const lt_event_blocks *blocks) {
    lt_buffer salt = {0};
    lt_utf8_append_repaired(&salt, blocks->salt.bytes, blocks->salt.length);
    events->packed.failed |= salt.failed;
    pack_text(out, "extra_keys");
    msgpack_pack_array(out, (size_t)blocks->count);
    msgpack_pack_array(out, 1);
    msgpack_pack_str_with_body(out, salt.data, salt.length);
    for (int32_t i = 1; i < blocks->count; i++)
        msgpack_pack_nil(out);
    lt_buffer_free(&salt);
}

void lt_events_stored(lt_events *events, lt_medium medium, const lt_event_blocks *blocks) {
    if (blocks->count < 1)
        return;
    bool salted = !blocks->first && blocks->salt.length;
    msgpack_packer out = begin_event(events, "BlockStored", 7 + salted);
    pack_hashes_and_medium(&out, blocks->hashes, blocks->count, medium);
    pack_text(&out, "parent_block_hash");
    if (blocks->first)
        msgpack_pack_uint64(&out, blocks->parent);
    else
        msgpack_pack_nil(&out);
    size_t tokens = (size_t)blocks->count * (size_t)events->block_size;
    pack_text(&out, "token_ids");
    msgpack_pack_array(&out, tokens);
    for (size_t i = 0; i < tokens; i++)
        msgpack_pack_int32(&out, blocks->tokens[i]);
    pack_text(&out, "block_size");
    msgpack_pack_int(&out, events->block_size);
    pack_text(&out, "lora_id");
    msgpack_pack_nil(&out);
    pack_text(&out, "lora_name");
    msgpack_pack_nil(&out);
    if (salted)
        pack_extra_keys(events, &out, blocks);
}

void lt_events_removed(lt_events *events, lt_medium medium, const uint64_t *hashes, int32_t count) {
    if (count < 1)
        return;
    msgpack_packer out = begin_event(events, "BlockRemoved", 2);
    pack_hashes_and_medium(&out, hashes, count, medium);
}

void lt_events_cleared(lt_events *events) {
    begin_event(events, "AllBlocksCleared", 0);
}

/* A batch is [Unix time, events, the engine's number]. */
lt_buffer lt_events_take(lt_events *events) {
    lt_buffer batch = {.failed = events->packed.failed};
    msgpack_packer out = {.data = &batch, .callback = append};
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    msgpack_pack_array(&out, 3);
    msgpack_pack_double(&out, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    msgpack_pack_array(&out, events->count);
    lt_buffer_append(&batch, events->packed.data, events->packed.length);
    msgpack_pack_int(&out, events->engine);
    lt_buffer_free(&events->packed);
    events->count = 0;
    return batch;
}
