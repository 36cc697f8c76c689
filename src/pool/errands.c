#include "pool/errands.h"

#include "pool/search.h"

#include <stdlib.h>

static size_t image_bytes(const lt_frames *frames, bool is_state) {
    return (size_t)frames->geometry.bytes * (size_t)(is_state ? frames->geometry.frames_per_state : 1);
}

static bool is_part_of(const lt_frames *frames, size_t entry, const lt_parcel *parcel) {
    return (frames->registry->entries.items[entry].kind == LT_CACHE_STATE) == parcel->is_state;
}

static bool is_kept_here(const lt_frames *frames, size_t entry, const lt_parcel *parcel) {
    return is_part_of(frames, entry, parcel) &&
           frames->registry->entries.items[entry].stage == lt_layout_stage(frames->layout);
}

/* The buffers become resident only if the layout of ranks needs them. */
latens_status lt_errand_runner_init(lt_errand_runner *runner, const char *url, const lt_frames *frames,
                                    const lt_key *cache_keys, latens_error *error) {
    *runner = (lt_errand_runner){runner->stage, .frames = frames, .cache_keys = cache_keys};
    size_t entries = frames->registry->entries.count, values = 1;
    for (size_t i = 0; i < entries; i++) {
        lt_parcel largest = {.end = LT_CHUNK,
                             .is_state = frames->registry->entries.items[i].kind == LT_CACHE_STATE};
        values += is_kept_here(frames, i, &largest) ? lt_value_bytes(frames, (int)i, &largest) : 0;
    }
    size_t image = LT_MAX(image_bytes(frames, true), image_bytes(frames, false));
    runner->image = calloc(1, image);
    runner->images = calloc((size_t)frames->layout.tensor, image);
    runner->values = malloc(values);
    if (!runner->image || !runner->images || !runner->values ||
        !LT_VEC_RESERVE(&runner->items, LT_CHUNK * entries) || !LT_VEC_RESERVE(&runner->entries, entries))
        return LT_FAIL_MEMORY(error);
    return lt_store_open(url, &runner->store, error);
}

void lt_errand_runner_free(lt_errand_runner *runner) {
    if (runner->store)
        runner->store->ops->close(runner->store);
    free(runner->items.items);
    free(runner->entries.items);
    free(runner->image);
    free(runner->images);
    free(runner->values);
}

static lt_store_item *add_item(lt_errand_runner *runner, size_t entry, const lt_parcel *parcel) {
    lt_store_item *item = &runner->items.items[runner->items.count++];
    *item = (lt_store_item){lt_key_after(&parcel->prefix, &runner->cache_keys[entry], sizeof(lt_key))};
    return item;
}

static latens_status call_store(lt_errand_runner *runner, lt_store_call *call, double deadline,
                                latens_error *error) {
    return runner->items.count
               ? call(runner->store, runner->items.items, runner->items.count, deadline, error)
               : LATENS_OK;
}

/* Lists the values of this stage whose number leaves `turn` when divided by `turns`. */
static void list_values(lt_errand_runner *runner, const lt_parcel *parcel, char *image, int turn, int turns) {
    const lt_frames *frames = runner->frames;
    char *buffer = runner->values;
    runner->items.count = 0;
    for (size_t entry = 0, number = 0; entry < frames->registry->entries.count; entry++) {
        if (!is_kept_here(frames, entry, parcel) || (int)(number++ % (size_t)turns) != turn)
            continue;
        runner->entries.items[runner->items.count] = (int)entry;
        lt_store_item *item = add_item(runner, entry, parcel);
        int64_t offset = lt_value_in_image(frames, (int)entry);
        item->bytes = lt_value_bytes(frames, (int)entry, parcel);
        item->data = offset < 0 ? buffer : image + offset;
        buffer += offset < 0 ? item->bytes : 0;
    }
}

static char *frame_at(const lt_frames *frames, int32_t frame) {
    return frames->memory + frame * frames->geometry.bytes;
}

static void count_done(const lt_errand_runner *runner, lt_report *report) {
    report->done = true;
    for (size_t i = 0; i < runner->items.count; i++) {
        report->done &= runner->items.items[i].done;
        report->bytes += runner->items.items[i].done ? runner->items.items[i].bytes : 0;
    }
}

latens_status lt_load_parcel(lt_errand_runner *runner, lt_report *report, const int32_t *frames,
                             double deadline, latens_error *error) {
    const lt_frames *all = runner->frames;
    const lt_parcel *parcel = &report->errand.parcel;
    char *image = parcel->is_state ? runner->image : frame_at(all, frames[0]);
    list_values(runner, parcel, image, 0, 1);
    LT_TRY(call_store(runner, runner->store->ops->get, deadline, error));
    count_done(runner, report);
    for (size_t i = 0; i < runner->items.count && report->done; i++)
        if (lt_value_in_image(all, runner->entries.items[i]) < 0)
            lt_value_to_image(all, runner->entries.items[i], parcel, runner->items.items[i].data, image);
    for (int i = 0; parcel->is_state && i < all->geometry.frames_per_state; i++)
        memcpy(frame_at(all, frames[i]), image + i * all->geometry.bytes, (size_t)all->geometry.bytes);
    return LATENS_OK;
}

static bool is_shared_out(const lt_frames *frames, const lt_parcel *parcel) {
    for (size_t entry = 0; entry < frames->registry->entries.count; entry++)
        if (is_kept_here(frames, entry, parcel) && !lt_entry_is_whole(frames, (int)entry))
            return true;
    return false;
}

/* Keeps the items that the store lacks, and puts their values together. */
static void assemble_missing(lt_errand_runner *runner, const lt_parcel *parcel, const char *image) {
    const lt_frames *frames = runner->frames;
    size_t kept = 0;
    for (size_t i = 0; i < runner->items.count; i++) {
        lt_store_item item = runner->items.items[i];
        int entry = runner->entries.items[i];
        if (item.done)
            continue;
        runner->items.items[kept++] = item;
        if (lt_entry_is_whole(frames, entry) && lt_value_in_image(frames, entry) < 0)
            lt_image_to_value(frames, entry, parcel, 0, image, item.data);
        for (int rank = 0; !lt_entry_is_whole(frames, entry) && rank < frames->layout.tensor; rank++)
            lt_image_to_value(frames, entry, parcel, rank,
                              runner->images + (size_t)rank * image_bytes(frames, parcel->is_state),
                              item.data);
    }
    runner->items.count = kept;
}

latens_status lt_save_parcel(lt_errand_runner *runner, lt_report *report, const int32_t *frames,
                             double deadline, latens_error *error) {
    const lt_frames *all = runner->frames;
    const lt_parcel *parcel = &report->errand.parcel;
    char *image = parcel->is_state ? runner->image : frame_at(all, frames[0]);
    for (int i = 0; parcel->is_state && i < all->geometry.frames_per_state; i++)
        memcpy(image + i * all->geometry.bytes, frame_at(all, frames[i]), (size_t)all->geometry.bytes);
    if (is_shared_out(all, parcel))
        runner->stage->ops->all_gather(runner->stage, image, runner->images,
                                       image_bytes(all, parcel->is_state));
    LT_TRY(lt_groups_check(&(lt_groups){runner->stage}, error));
    if (deadline == 0)
        return LT_FAIL(error, LATENS_IO, "the store failed while this was waiting");

    list_values(runner, parcel, image, lt_layout_tensor_rank(all->layout), all->layout.tensor);
    LT_TRY(call_store(runner, runner->store->ops->exists, deadline, error));
    assemble_missing(runner, parcel, image);
    LT_TRY(call_store(runner, runner->store->ops->put, deadline, error));
    count_done(runner, report);
    return LATENS_OK;
}

typedef struct store_tier {
    lt_errand_runner *runner;
    double deadline;
} store_tier;

/* Asks about one value of each parcel: the last entry's, which is a drafter's if there is one. */
static latens_status glance(void *tier, const lt_parcel *parcels, int count, bool *found,
                            latens_error *error) {
    const store_tier *store = tier;
    lt_errand_runner *runner = store->runner;
    size_t entry = runner->frames->registry->entries.count - 1;
    while (entry > 0 && !is_part_of(runner->frames, entry, parcels))
        entry--;
    runner->items.count = 0;
    for (int i = 0; i < count; i++)
        add_item(runner, entry, &parcels[i]);
    LT_TRY(call_store(runner, runner->store->ops->exists, store->deadline, error));
    for (int i = 0; i < count; i++)
        found[i] = runner->items.items[i].done || !is_part_of(runner->frames, entry, parcels);
    return LATENS_OK;
}

/* Then about every value of those that it seems to have. */
static latens_status probe(void *tier, const lt_parcel *parcels, int count, bool *found,
                           latens_error *error) {
    const store_tier *store = tier;
    lt_errand_runner *runner = store->runner;
    size_t entries = runner->frames->registry->entries.count;
    LT_TRY(glance(tier, parcels, count, found, error));
    runner->items.count = 0;
    for (int i = 0; i < count; i++)
        for (size_t entry = 0; entry < entries && found[i]; entry++)
            if (is_part_of(runner->frames, entry, parcels))
                add_item(runner, entry, &parcels[i])->data = &found[i];
    LT_TRY(call_store(runner, runner->store->ops->exists, store->deadline, error));
    for (size_t i = 0; i < runner->items.count; i++)
        *(bool *)runner->items.items[i].data &= runner->items.items[i].done;
    return LATENS_OK;
}

/* What the device has already only gets a glance, since every turn of a conversation waits for this. */
latens_status lt_answer_inquiry(lt_errand_runner *runner, lt_inquiry *inquiry, latens_error *error) {
    store_tier tier = {runner, inquiry->deadline};
    lt_search known = {{inquiry->tokens, inquiry->chain}, 0, inquiry->from, false, glance, &tier};
    lt_search rest = {known.sequence, inquiry->from,
                      inquiry->limit, runner->frames->geometry.frames_per_state > 0,
                      probe,          &tier};
    latens_status status = lt_search_chunks(&known, &inquiry->stored, error);
    if (status == LATENS_OK)
        status = lt_search_resume_point(&rest, &inquiry->reach, error);
    if (status == LATENS_OK && inquiry->stored + LT_CHUNK > inquiry->from)
        inquiry->stored = inquiry->reach / LT_CHUNK * LT_CHUNK;
    inquiry->answered = lt_now();
    return status;
}
