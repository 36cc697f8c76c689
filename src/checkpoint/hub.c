/* Which files a checkpoint needs, and when the cache is enough. The Hub's listing of a repository is not
 * used, since mirrors often lack it: files are asked for by their usual names. */
#include "checkpoint/hub.h"

#include "base/file.h"
#include "checkpoint/config.h"
#include "checkpoint/hub_batch.h"
#include "checkpoint/safetensors.h"

#include <stdlib.h>
#include <unistd.h>

enum { ATTEMPTS = 5, MAX_NAME_PART = 96 };

typedef struct resolver {
    const char *repository;
    lt_hub_files level;
    lt_hub_source source;
    lt_hub_cache cache;
    lt_downloader downloader; /* without a client, only the cache is looked at */
    char commit[LT_SHA1_DIGITS + 1];
    const char *snapshot;
    size_t unknown_files; /* those that are neither cached nor known to be lacking */
} resolver;

/* Brings the files that the snapshot lacks, as far as the commit has them. A file that is `needed` is asked
 * for even if the cache marks it as lacking, since an earlier release took any 404 for the Hub's word. */
static latens_status want_all(resolver *hub, const char *const *names, size_t count, bool needed,
                              latens_error *error) {
    lt_hub_file *files = calloc(count, sizeof *files);
    if (!files)
        return LT_FAIL_MEMORY(error);
    size_t missing = 0;
    for (size_t i = 0; i < count; i++) {
        lt_hub_file file = {hub->repository, hub->commit, names[i]};
        if (!lt_file_exists(hub->snapshot, file.name) && (needed || !lt_hub_cache_lacks(&hub->cache, &file)))
            files[missing++] = file;
    }
    latens_status status = LATENS_OK;
    if (!hub->downloader.client)
        hub->unknown_files += missing;
    else if (missing)
        status = lt_hub_fetch_all(&hub->cache, &hub->downloader, files, missing, needed, error);
    free(files);
    return status;
}

static latens_status want(resolver *hub, const char *name, bool *present, latens_error *error) {
    LT_TRY(want_all(hub, &name, 1, false, error));
    *present = lt_file_exists(hub->snapshot, name);
    return LATENS_OK;
}

static latens_status fail_uncached(const char *name, latens_error *error) {
    return LT_FAIL(error, LATENS_NOT_FOUND, "%s is not in the cache", name);
}

/* Brings one of two files that replace each other. Only the Hub can tell that there is neither. */
static latens_status want_either(resolver *hub, const char *first, const char *second, bool *present,
                                 latens_error *error) {
    *present = lt_file_exists(hub->snapshot, first) || lt_file_exists(hub->snapshot, second);
    size_t unknown_before = hub->unknown_files;
    if (!*present)
        LT_TRY(want(hub, first, present, error));
    if (!*present)
        LT_TRY(want(hub, second, present, error));
    return hub->unknown_files == unknown_before ? LATENS_OK : fail_uncached(first, error);
}

static latens_status need_all(resolver *hub, const char *const *names, size_t count, latens_error *error) {
    LT_TRY(want_all(hub, names, count, true, error));
    for (size_t i = 0; i < count; i++)
        if (!lt_file_exists(hub->snapshot, names[i]))
            return fail_uncached(names[i], error);
    return LATENS_OK;
}

static latens_status gather_text(resolver *hub, latens_error *error) {
    static const char *const optional[] = {
        "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
        "chat_template.jinja",    "chat_template.json",    "additional_chat_templates/tool_use.jinja"};
    bool present;
    LT_TRY(want_all(hub, optional, LT_COUNT(optional), false, error));
    return want_either(hub, "tokenizer.json", "tiktoken.model", &present, error);
}

static latens_status gather_weights(resolver *hub, latens_error *error) {
    bool present;
    LT_TRY(want_either(hub, LT_SINGLE_FILE, LT_INDEX_FILE, &present, error));
    if (!present)
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "the repository has no " LT_SINGLE_FILE " or " LT_INDEX_FILE
                       ": PyTorch pickles and GGUF files are not read, so use one with safetensors weights");
    if (lt_file_exists(hub->snapshot, LT_SINGLE_FILE))
        return LATENS_OK;
    lt_shard_index index;
    latens_status status = lt_shard_index_load(hub->snapshot, &index, error);
    if (status == LATENS_OK)
        status = need_all(hub, index.shards.items, index.shards.count, error);
    lt_shard_index_free(&index);
    return status;
}

static latens_status gather(resolver *hub, latens_error *error) {
    hub->snapshot = lt_hub_cache_snapshot(&hub->cache, hub->commit);
    if (!hub->snapshot)
        return LT_FAIL_MEMORY(error);
    LT_TRY(need_all(hub, (const char *const[]){"config.json"}, 1, error));
    LT_TRY(want_all(hub, (const char *const[]){LT_MODELOPT_FILE}, 1, false, error));
    if (hub->level >= LT_HUB_TEXT)
        LT_TRY(gather_text(hub, error));
    return hub->level >= LT_HUB_WEIGHTS ? gather_weights(hub, error) : LATENS_OK;
}

/* Completes the snapshot of `revision`, or of the present commit when that is NULL. The revision is recorded
 * last, so that an update which breaks off leaves the older snapshot in use. */
static latens_status download(resolver *hub, const char *revision, latens_error *error) {
    const char *endpoint = lt_hub_variable("HF_ENDPOINT");
    LT_TRY(lt_hub_client_create(endpoint ? endpoint : "https://huggingface.co",
                                lt_hub_cache_token(&hub->cache, hub->source.token), &hub->downloader.client,
                                error));
    if (!revision)
        return gather(hub, error);
    lt_hub_file config = {hub->repository, revision, "config.json"};
    lt_hub_reply description;
    latens_status status = lt_hub_describe(&hub->downloader, &config, &description, error);
    if (status != LATENS_OK) {
        lt_error_prefix(error, "%s", config.name);
        return status;
    }
    memcpy(hub->commit, description.commit, sizeof hub->commit);
    LT_TRY(gather(hub, error));
    return lt_hub_cache_write_ref(&hub->cache, revision, hub->commit, error);
}

static bool is_offline(void) {
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    const char *value = lt_hub_variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < LT_COUNT(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return true;
    return false;
}

static latens_status gather_cached(resolver *hub, const char *revision, latens_error *error) {
    if (lt_is_hash(revision, LT_SHA1_DIGITS))
        memcpy(hub->commit, revision, sizeof hub->commit);
    else if (!lt_hub_cache_read_ref(&hub->cache, revision, hub->commit))
        return LT_FAIL(error, LATENS_NOT_FOUND, "revision '%s' is not in the cache at %s", revision,
                       hub->cache.folder);
    return gather(hub, error);
}

static latens_status resolve(resolver *hub, latens_error *error) {
    LT_TRY(lt_hub_cache_open(&hub->cache, hub->source.cache_dir, hub->repository, error));
    const char *named = hub->source.revision, *revision = named ? named : "main";
    bool pinned = lt_is_hash(revision, LT_SHA1_DIGITS);
    latens_status cached = gather_cached(hub, revision, error);
    if (is_offline()) {
        if (cached != LATENS_OK)
            lt_error_prefix(error, "HF_HUB_OFFLINE forbids downloads");
        return cached;
    }
    if (cached != LATENS_OK) {
        hub->downloader.attempts = ATTEMPTS;
        return download(hub, pinned ? NULL : revision, error);
    }

    bool refresh = named && !pinned;
    if (!refresh && !hub->unknown_files)
        return LATENS_OK;
    const char *usable = hub->snapshot;
    hub->downloader.attempts = 1; /* a model that can start should not wait for a network that is down */
    if (download(hub, refresh ? revision : NULL, error) != LATENS_OK) {
        lt_log(hub->downloader.observer, LATENS_LOG_WARNING, "using the cached files of %s: %s",
               hub->repository, error->message);
        hub->snapshot = usable;
    }
    return LATENS_OK;
}

/* NAME or OWNER/NAME, by the Hub's rules. */
static bool is_repository_name(const char *name) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._";
    if (strstr(name, "--") || strstr(name, ".."))
        return false;
    for (int part = 0; part < 2; part++) {
        size_t length = strspn(name, allowed);
        if (!length || length > MAX_NAME_PART || strchr("-.", name[0]) || strchr("-.", name[length - 1]))
            return false;
        if (name[length] != '/')
            return name[length] == '\0';
        name += length + 1;
    }
    return false;
}

static latens_status check_arguments(const char *model, const char *revision, latens_error *error) {
    if (access(model, F_OK) == 0) {
        const char *extension = strrchr(model, '.');
        if (extension && strcasecmp(extension, ".gguf") == 0)
            return LT_FAIL(error, LATENS_UNSUPPORTED,
                           "%s is a GGUF file: use the model's original checkpoint", model);
        return LT_FAIL(error, LATENS_INVALID, "%s is a file: give the checkpoint's folder", model);
    }
    if (!is_repository_name(model))
        return LT_FAIL(error, LATENS_NOT_FOUND,
                       "'%s' is neither a folder nor the name of a Hub repository, such as OWNER/NAME",
                       model);
    if (revision && !lt_path_stays_inside(revision))
        return LT_FAIL(error, LATENS_INVALID, "--revision '%s' is not a branch, a tag or a commit", revision);
    return LATENS_OK;
}

static latens_status copy_path(const char *path, char **copy, latens_error *error) {
    *copy = strdup(path);
    return *copy ? LATENS_OK : LT_FAIL_MEMORY(error);
}

latens_status lt_hub_resolve(const char *model, lt_hub_source source, lt_hub_files files,
                             const latens_observer *observer, char **folder, latens_error *error) {
    *folder = NULL;
    if (lt_path_is_folder(model))
        return copy_path(model, folder, error);
    LT_TRY(check_arguments(model, source.revision, error));
    resolver hub = {.repository = model, .level = files, .source = source, .downloader.observer = observer};
    latens_error failure = {0};
    latens_status status = resolve(&hub, &failure);
    if (status == LATENS_OK)
        status = copy_path(hub.snapshot, folder, error);
    else
        lt_error_set(error, status, "", "%s is not a folder, and cannot be had from the Hub: %s", model,
                     failure.message);
    lt_hub_client_destroy(hub.downloader.client);
    lt_hub_cache_close(&hub.cache);
    return status;
}
