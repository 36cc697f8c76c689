#include "pool/io_workers.h"

#include "pool/transfers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* Seconds that a probe may take, and between probes that fail at once. */
static const double PROBE_TIMEOUT = 2, PROBE_PAUSE = 0.2;

typedef struct task {
    struct task *next;
    lt_report report;
    double given;
    int32_t host_blocks[];
} task;

typedef struct task_queue {
    task *first, *last;
} task_queue;

enum { LOADER, SAVER, LOOKUP, IO_WORKERS };

typedef struct io_worker {
    lt_io_workers *all;
    lt_transfer_runner runner;
    lt_group *everyone; /* the same I/O worker of every rank, or NULL */
    lt_report *reports; /* theirs */
    double failed_at;
    bool is_failing; /* as the log last said; under the lock */
    pthread_t thread;
    bool started;
    task_queue tasks;
} io_worker;

struct lt_io_workers {
    latens_observer observer;
    double timeout;
    lt_layout layout;
    lt_group *engines;  /* the same rank of every engine, or NULL; it carries reports to rank 0 */
    pthread_t listener; /* receives those, on rank 0 */
    bool listens;
    lt_key *cache_keys;
    io_worker io_workers[IO_WORKERS];

    pthread_mutex_t lock; /* guards the rest, and the queues */
    pthread_cond_t changed;
    task_queue finished[LT_MAX_ENGINES];
    bool stopping;
    atomic_bool stalled;
    lt_chunk probed; /* while the store is stalled; its end is 0 if there is none */
    void (*wake)(void *user);
    void *user;
};

static void push(task_queue *queue, task *t) {
    t->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = t;
    queue->last = t;
}

static task *pop(task_queue *queue) {
    task *t = queue->first;
    if (t)
        queue->first = t->next;
    return t;
}

/* Logs once when a worker's calls start to fail, and once when they work again. Each worker has its own
 * state, since a full store still answers lookups. `error` is NULL for a success. */
static void note_health(io_worker *worker, const latens_error *error) {
    static const char *const failing[] = {[LOADER] = "the pool cannot be read, so prompts are computed",
                                          [SAVER] = "the pool takes no more prefixes",
                                          [LOOKUP] = "the pool has failed, so prompts are computed"};
    static const char *const working[] = {[LOADER] = "the pool can be read again",
                                          [SAVER] = "the pool takes prefixes again",
                                          [LOOKUP] = "the pool is back"};
    lt_io_workers *all = worker->all;
    pthread_mutex_lock(&all->lock);
    bool changed = worker->is_failing != (error != NULL);
    worker->is_failing = error != NULL;
    pthread_mutex_unlock(&all->lock);
    if (changed && error)
        lt_log(&all->observer, LATENS_LOG_WARNING, "%s: %s", failing[worker - all->io_workers],
               error->message);
    else if (changed)
        lt_log(&all->observer, LATENS_LOG_INFO, "%s", working[worker - all->io_workers]);
}

static void combine_reports(io_worker *worker, lt_report *report) {
    if (!worker->everyone)
        return;
    worker->everyone->ops->all_gather(worker->everyone, report, worker->reports, sizeof *report);
    for (int rank = 1; rank < worker->everyone->size; rank++) {
        report->done &= worker->reports[rank].done && !worker->everyone->failure.status;
        report->failed |= worker->reports[rank].failed;
        report->timed_out |= worker->reports[rank].timed_out;
        report->bytes += worker->reports[rank].bytes;
    }
}

/* A save has its time from when its turn comes, so that a long queue loses nothing. One that was waiting
 * while the store failed gets none, so that a dead store costs one timeout and not one for each. */
static void carry_out(io_worker *worker, task *t) {
    lt_report *report = &t->report;
    latens_error error;
    latens_status status;
    bool in_time = report->transfer.loads || t->given > worker->failed_at;
    uint64_t calls = worker->runner.calls;
    double start = lt_now(), deadline = in_time ? start + report->transfer.seconds : 0;
    if (report->store_lookup) {
        deadline = report->store_lookup->deadline;
        status = lt_answer_store_lookup(&worker->runner, report->store_lookup, &error);
    } else if (report->transfer.loads) {
        deadline = t->given + report->transfer.seconds;
        status = lt_load_chunk(&worker->runner, report, t->host_blocks, deadline, &error);
    } else {
        status = lt_save_chunk(&worker->runner, report, t->host_blocks, deadline, &error);
    }
    report->failed = status != LATENS_OK;
    if (in_time && report->failed)
        worker->failed_at = lt_now();
    bool saves = worker == &worker->all->io_workers[SAVER];
    report->timed_out = report->failed && lt_now() >= deadline && deadline - start > worker->all->timeout / 2;
    if (in_time && report->failed)
        note_health(worker, &error);
    else if (saves ? report->bytes > 0 : worker->runner.calls > calls && !atomic_load(&worker->all->stalled))
        note_health(worker, NULL);
    combine_reports(worker, report);
}

/* Tests whether a stalled store answers again. It is called, and returns, with the lock held. */
static void probe(io_worker *worker) {
    lt_io_workers *all = worker->all;
    lt_chunk chunk = all->probed;
    double start = lt_now();
    pthread_mutex_unlock(&all->lock);
    latens_status status =
        lt_probe_store(&worker->runner, &chunk, start + LT_MIN(PROBE_TIMEOUT, all->timeout));
    if (status == LATENS_OK) {
        atomic_store(&all->stalled, false);
        note_health(worker, NULL);
    }
    pthread_mutex_lock(&all->lock);
    struct timespec next = lt_timespec_of(start + PROBE_PAUSE);
    while (status != LATENS_OK && !all->stopping && lt_now() < start + PROBE_PAUSE)
        pthread_cond_clockwait(&all->changed, &all->lock, CLOCK_MONOTONIC, &next);
}

/* Passes a finished task's report on to rank 0's queue, and takes ownership of the task. */
static void deliver_report(lt_io_workers *all, task *t) {
    if (lt_job_rank(all->layout) > 0) {
        if (all->layout.rank == 0)
            all->engines->ops->send(all->engines, 0, &t->report, sizeof t->report);
        free(t);
        return;
    }
    pthread_mutex_lock(&all->lock);
    push(&all->finished[t->report.engine], t);
    void (*wake)(void *) = all->wake, *user = all->user;
    pthread_mutex_unlock(&all->lock);
    if (wake)
        wake(user);
}

/* Rank 0's thread that receives the other engines' reports. An engine signs off with a report that names
 * engine 0. The thread waits out a failed allocation, since a lost report would leave host blocks pinned. */
static void *listen_to_engines(void *argument) {
    lt_io_workers *all = argument;
    for (int others = all->layout.engines - 1; others;) {
        lt_report report;
        all->engines->ops->receive(all->engines, LT_ANY_PEER, &report, sizeof report);
        if (all->engines->failure.status)
            break;
        if (report.engine == 0) {
            others--;
            continue;
        }
        task *t;
        while (!(t = malloc(sizeof *t)))
            sleep(1);
        t->report = report;
        deliver_report(all, t);
    }
    return NULL;
}

static void *work(void *argument) {
    io_worker *worker = argument;
    lt_io_workers *all = worker->all;
    pthread_mutex_lock(&all->lock);
    while (worker->tasks.first || !all->stopping) {
        task *t = pop(&worker->tasks);
        if (!t) {
            if (worker == &all->io_workers[LOOKUP] && atomic_load(&all->stalled))
                probe(worker);
            else
                pthread_cond_wait(&all->changed, &all->lock);
            continue;
        }
        pthread_mutex_unlock(&all->lock);
        carry_out(worker, t);
        deliver_report(all, t);
        pthread_mutex_lock(&all->lock);
    }
    pthread_mutex_unlock(&all->lock);
    return NULL;
}

static latens_status open_groups(lt_io_workers *all, const lt_io_worker_settings *settings,
                                 latens_error *error) {
    lt_layout layout = all->layout;
    if (layout.tensor > 1)
        LT_TRY(lt_host_group_open(settings->world, lt_job_rank(layout) / layout.tensor,
                                  &all->io_workers[SAVER].runner.stage, error));
    for (int i = 0; i < LOOKUP && lt_layout_ranks(layout) > 1; i++) {
        LT_TRY(lt_host_group_open(settings->world, layout.engine, &all->io_workers[i].everyone, error));
        all->io_workers[i].reports = calloc((size_t)lt_layout_ranks(layout), sizeof(lt_report));
        if (!all->io_workers[i].reports)
            return LT_FAIL_MEMORY(error);
    }
    if (layout.engines == 1)
        return LATENS_OK;
    LT_TRY(lt_host_group_open(settings->world, layout.rank, &all->engines, error));
    if (lt_job_rank(layout) > 0)
        return LATENS_OK;
    all->listens = pthread_create(&all->listener, NULL, listen_to_engines, all) == 0;
    return all->listens ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
}

latens_status lt_io_workers_create(const lt_io_worker_settings *settings, lt_io_workers **io_workers,
                                   latens_error *error) {
    size_t key_bytes = settings->host_blocks->registry->entries.count * sizeof(lt_key);
    lt_io_workers *all = *io_workers = malloc(sizeof *all + key_bytes);
    if (!all)
        return LT_FAIL_MEMORY(error);
    *all = (lt_io_workers){.observer = settings->observer,
                           .timeout = settings->timeout,
                           .layout = settings->host_blocks->layout,
                           .cache_keys = memcpy(all + 1, settings->cache_keys, key_bytes),
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .changed = PTHREAD_COND_INITIALIZER};
    LT_TRY(open_groups(all, settings, error));
    for (int i = 0; i < (lt_job_rank(all->layout) == 0 ? IO_WORKERS : LOOKUP); i++) {
        io_worker *worker = &all->io_workers[i];
        worker->all = all;
        LT_TRY(lt_store_open_another(all->io_workers->runner.store, settings->url, &worker->runner.store,
                                     error));
        LT_TRY(lt_transfer_runner_init(&worker->runner, settings->host_blocks, all->cache_keys, i == LOADER,
                                       error));
        worker->started = pthread_create(&worker->thread, NULL, work, worker) == 0;
        if (!worker->started)
            return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    return LATENS_OK;
}

void lt_io_workers_destroy(lt_io_workers *io_workers) {
    if (!io_workers)
        return;
    pthread_mutex_lock(&io_workers->lock);
    io_workers->stopping = true;
    pthread_cond_broadcast(&io_workers->changed);
    pthread_mutex_unlock(&io_workers->lock);
    for (io_worker *worker = io_workers->io_workers; worker < io_workers->io_workers + IO_WORKERS; worker++)
        if (worker->started)
            pthread_join(worker->thread, NULL);
    if (io_workers->listens)
        pthread_join(io_workers->listener, NULL);
    else if (io_workers->engines && io_workers->layout.rank == 0 && io_workers->layout.engine > 0)
        io_workers->engines->ops->send(io_workers->engines, 0, &(lt_report){0}, sizeof(lt_report));
    lt_groups_close(&(lt_groups){.data_hosts = io_workers->engines});
    for (io_worker *worker = io_workers->io_workers; worker < io_workers->io_workers + IO_WORKERS; worker++) {
        lt_groups_close(&(lt_groups){worker->everyone, worker->runner.stage});
        lt_transfer_runner_free(&worker->runner);
        free(worker->reports);
    }
    for (int engine = 0; engine < io_workers->layout.engines; engine++)
        for (lt_report report; lt_io_workers_take_report(io_workers, engine, &report);)
            lt_store_lookup_destroy(report.store_lookup);
    free(io_workers);
}

static bool give(lt_io_workers *io_workers, int whom, lt_report report, const int32_t *host_blocks,
                 size_t count) {
    task *t = malloc(sizeof *t + count * sizeof *host_blocks);
    if (!t)
        return false;
    *t = (task){.report = report, .given = lt_now()};
    for (size_t i = 0; i < count; i++)
        t->host_blocks[i] = host_blocks[i];
    pthread_mutex_lock(&io_workers->lock);
    push(&io_workers->io_workers[whom].tasks, t);
    pthread_cond_broadcast(&io_workers->changed);
    pthread_mutex_unlock(&io_workers->lock);
    return true;
}

latens_status lt_io_workers_dispatch(lt_io_workers *io_workers, const lt_transfer_batch *batch,
                                     latens_error *error) {
    for (size_t i = 0; i < batch->transfers.count; i++) {
        const lt_transfer *transfer = &batch->transfers.items[i];
        int count =
            lt_host_blocks_of(&io_workers->io_workers->runner.host_blocks->geometry, &transfer->chunk);
        if (!give(io_workers, transfer->loads ? LOADER : SAVER,
                  (lt_report){.transfer = *transfer, .engine = io_workers->layout.engine},
                  batch->host_blocks.items + transfer->first_host_block, (size_t)count))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

bool lt_io_workers_look_up(lt_io_workers *io_workers, int engine, lt_store_lookup *store_lookup) {
    return give(io_workers, LOOKUP, (lt_report){.store_lookup = store_lookup, .engine = engine}, NULL, 0);
}

void lt_io_workers_report_stall(lt_io_workers *io_workers, const lt_chunk *chunk) {
    if (lt_io_workers_store_is_stalled(io_workers))
        return;
    latens_error error;
    lt_error_set(&error, LATENS_IO, NULL, "no answer in %g s; requests skip it until it answers",
                 io_workers->timeout);
    note_health(&io_workers->io_workers[LOOKUP], &error);
    pthread_mutex_lock(&io_workers->lock);
    io_workers->probed = chunk ? *chunk : (lt_chunk){0};
    atomic_store(&io_workers->stalled, true);
    pthread_cond_broadcast(&io_workers->changed);
    pthread_mutex_unlock(&io_workers->lock);
}

bool lt_io_workers_store_is_stalled(const lt_io_workers *io_workers) {
    return atomic_load(&io_workers->stalled);
}

void lt_store_lookup_destroy(lt_store_lookup *store_lookup) {
    if (!store_lookup)
        return;
    free(store_lookup->tokens);
    free(store_lookup->chain);
    free(store_lookup);
}

bool lt_io_workers_take_report(lt_io_workers *io_workers, int engine, lt_report *report) {
    pthread_mutex_lock(&io_workers->lock);
    task *t = pop(&io_workers->finished[engine]);
    pthread_mutex_unlock(&io_workers->lock);
    if (!t)
        return false;
    *report = t->report;
    free(t);
    return true;
}

void lt_io_workers_set_waker(lt_io_workers *io_workers, void (*wake)(void *user), void *user) {
    pthread_mutex_lock(&io_workers->lock);
    io_workers->wake = wake;
    io_workers->user = user;
    pthread_mutex_unlock(&io_workers->lock);
}
