#include "pool/couriers.h"

#include "pool/errands.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct task {
    struct task *next;
    lt_report report;
    double given;
    int32_t frames[];
} task;

typedef struct task_queue {
    task *first, *last;
} task_queue;

enum { LOADER, SAVER, INQUIRER, COURIERS };

typedef struct courier {
    lt_couriers *all;
    lt_errand_runner runner;
    lt_group *everyone; /* the same courier of every rank, or NULL */
    lt_report *reports; /* theirs */
    double failed_at;
    pthread_t thread;
    bool started;
    task_queue tasks;
} courier;

struct lt_couriers {
    latens_observer observer;
    bool hears_reports;
    lt_key *cache_keys;
    courier couriers[COURIERS];

    pthread_mutex_t lock; /* guards the rest, and the queues */
    pthread_cond_t changed;
    task_queue finished;
    bool stopping, store_is_down;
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

/* Says so once when the store goes, and once when it returns. */
static void note_health(lt_couriers *all, latens_status status, const latens_error *error) {
    pthread_mutex_lock(&all->lock);
    bool changed = all->store_is_down != (status != LATENS_OK);
    all->store_is_down = status != LATENS_OK;
    pthread_mutex_unlock(&all->lock);
    if (changed && status != LATENS_OK)
        lt_log(&all->observer, LATENS_LOG_WARNING, "the pool has failed, so prompts are computed: %s",
               error->message);
    else if (changed)
        lt_log(&all->observer, LATENS_LOG_INFO, "the pool is back");
}

static void combine_reports(courier *c, lt_report *report) {
    if (!c->everyone)
        return;
    c->everyone->ops->all_gather(c->everyone, report, c->reports, sizeof *report);
    for (int rank = 1; rank < c->everyone->size; rank++) {
        report->done &= c->reports[rank].done && !c->everyone->failure.status;
        report->failed |= c->reports[rank].failed;
        report->bytes += c->reports[rank].bytes;
    }
}

/* A save has its time from when its turn comes, so that a long queue loses nothing. One that was waiting
 * while the store failed gets none, so that a dead store costs one timeout and not one for each. */
static void carry_out(courier *c, task *t) {
    lt_report *report = &t->report;
    latens_error error;
    latens_status status;
    bool in_time = report->errand.loads || t->given > c->failed_at;
    if (report->inquiry)
        status = lt_answer_inquiry(&c->runner, report->inquiry, &error);
    else if (report->errand.loads)
        status = lt_load_parcel(&c->runner, report, t->frames, t->given + report->errand.seconds, &error);
    else
        status = lt_save_parcel(&c->runner, report, t->frames,
                                in_time ? lt_now() + report->errand.seconds : 0, &error);
    report->failed = status != LATENS_OK;
    if (in_time && report->failed)
        c->failed_at = lt_now();
    if (in_time)
        note_health(c->all, status, &error);
    combine_reports(c, report);
}

static void *work(void *argument) {
    courier *c = argument;
    lt_couriers *all = c->all;
    pthread_mutex_lock(&all->lock);
    while (c->tasks.first || !all->stopping) {
        task *t = pop(&c->tasks);
        if (!t) {
            pthread_cond_wait(&all->changed, &all->lock);
            continue;
        }
        pthread_mutex_unlock(&all->lock);
        carry_out(c, t);
        pthread_mutex_lock(&all->lock);
        if (all->hears_reports)
            push(&all->finished, t);
        else
            free(t);
        void (*wake)(void *) = all->wake, *user = all->user;
        pthread_mutex_unlock(&all->lock);
        if (wake)
            wake(user);
        pthread_mutex_lock(&all->lock);
    }
    pthread_mutex_unlock(&all->lock);
    return NULL;
}

static latens_status open_groups(lt_couriers *all, const lt_courier_settings *settings, latens_error *error) {
    lt_layout layout = settings->frames->layout;
    if (layout.tensor > 1)
        LT_TRY(lt_host_group_open(settings->world, lt_layout_stage(layout),
                                  &all->couriers[SAVER].runner.stage, error));
    for (int i = 0; i < INQUIRER && settings->world; i++) {
        LT_TRY(lt_host_group_open(settings->world, 0, &all->couriers[i].everyone, error));
        all->couriers[i].reports = calloc((size_t)settings->world->size, sizeof(lt_report));
        if (!all->couriers[i].reports)
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

latens_status lt_couriers_create(const lt_courier_settings *settings, lt_couriers **couriers,
                                 latens_error *error) {
    size_t key_bytes = settings->frames->registry->entries.count * sizeof(lt_key);
    lt_couriers *all = *couriers = malloc(sizeof *all + key_bytes);
    if (!all)
        return LT_FAIL_MEMORY(error);
    *all = (lt_couriers){settings->observer, settings->frames->layout.rank == 0,
                         memcpy(all + 1, settings->cache_keys, key_bytes), .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER};
    LT_TRY(open_groups(all, settings, error));
    for (int i = 0; i < (all->hears_reports ? COURIERS : INQUIRER); i++) {
        courier *c = &all->couriers[i];
        c->all = all;
        LT_TRY(lt_errand_runner_init(&c->runner, settings->url, settings->frames, all->cache_keys, error));
        c->started = pthread_create(&c->thread, NULL, work, c) == 0;
        if (!c->started)
            return LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
    }
    return LATENS_OK;
}

void lt_couriers_destroy(lt_couriers *couriers) {
    if (!couriers)
        return;
    pthread_mutex_lock(&couriers->lock);
    couriers->stopping = true;
    pthread_cond_broadcast(&couriers->changed);
    pthread_mutex_unlock(&couriers->lock);
    for (courier *c = couriers->couriers; c < couriers->couriers + COURIERS; c++)
        if (c->started)
            pthread_join(c->thread, NULL);
    for (courier *c = couriers->couriers; c < couriers->couriers + COURIERS; c++) {
        lt_groups_close(&(lt_groups){c->everyone, c->runner.stage});
        lt_errand_runner_free(&c->runner);
        free(c->reports);
    }
    for (lt_report report; lt_couriers_take_report(couriers, &report);)
        lt_inquiry_destroy(report.inquiry);
    free(couriers);
}

static bool give(lt_couriers *couriers, int whom, lt_report report, const int32_t *frames, size_t count) {
    task *t = malloc(sizeof *t + count * sizeof *frames);
    if (!t)
        return false;
    *t = (task){.report = report, .given = lt_now()};
    for (size_t i = 0; i < count; i++)
        t->frames[i] = frames[i];
    pthread_mutex_lock(&couriers->lock);
    push(&couriers->couriers[whom].tasks, t);
    pthread_cond_broadcast(&couriers->changed);
    pthread_mutex_unlock(&couriers->lock);
    return true;
}

latens_status lt_couriers_dispatch(lt_couriers *couriers, const lt_pool_orders *orders, latens_error *error) {
    for (size_t i = 0; i < orders->errands.count; i++) {
        const lt_errand *errand = &orders->errands.items[i];
        int count = lt_frames_of(&couriers->couriers->runner.frames->geometry, &errand->parcel);
        if (!give(couriers, errand->loads ? LOADER : SAVER, (lt_report){.errand = *errand},
                  orders->frames.items + errand->first_frame, (size_t)count))
            return LT_FAIL_MEMORY(error);
    }
    return LATENS_OK;
}

bool lt_couriers_inquire(lt_couriers *couriers, lt_inquiry *inquiry) {
    return give(couriers, INQUIRER, (lt_report){inquiry}, NULL, 0);
}

void lt_inquiry_destroy(lt_inquiry *inquiry) {
    if (!inquiry)
        return;
    free(inquiry->tokens);
    free(inquiry->chain);
    free(inquiry);
}

bool lt_couriers_take_report(lt_couriers *couriers, lt_report *report) {
    pthread_mutex_lock(&couriers->lock);
    task *t = pop(&couriers->finished);
    pthread_mutex_unlock(&couriers->lock);
    if (!t)
        return false;
    *report = t->report;
    free(t);
    return true;
}

void lt_couriers_set_alarm(lt_couriers *couriers, void (*wake)(void *user), void *user) {
    pthread_mutex_lock(&couriers->lock);
    couriers->wake = wake;
    couriers->user = user;
    pthread_mutex_unlock(&couriers->lock);
}
