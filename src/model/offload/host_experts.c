/* The host's side of the mailbox in kernels/offload.h. A replayed graph cannot wake a thread, so the worker
 * polls: without pause while layers follow each other, and ever more seldom after that. */
#include "device/cpu/cpu_device.h"
#include "device/workspace.h"
#include "kernels/scratch.h"
#include "model/offload/parts.h"

#include <sched.h>
#include <string.h>

/* After SPIN_SECONDS without work the worker naps, each time for this share of the time that it has idled. */
static const double SPIN_SECONDS = 2e-3, NAP_SHARE = 1.0 / 16, LONGEST_NAP_SECONDS = 0.5;

static lt_mailbox take_mailbox(lt_workspace *block, size_t tokens, const lt_feed_forward_args *experts) {
    lt_mailbox mailbox = {.width = experts->experts->gate.columns};
    LT_WORKSPACE_ARRAY(block, mailbox.header, 1);
    LT_WORKSPACE_ARRAY(block, mailbox.input, tokens * (size_t)mailbox.width);
    LT_WORKSPACE_ARRAY(block, mailbox.output, tokens * (size_t)mailbox.width);
    LT_WORKSPACE_ARRAY(block, mailbox.ids, tokens * (size_t)experts->chosen);
    LT_WORKSPACE_ARRAY(block, mailbox.topk_weights, tokens * (size_t)experts->chosen);
    return mailbox;
}

latens_status lt_host_worker_allocate(lt_offload *offload, latens_error *error) {
    lt_host_worker *worker = &offload->worker;
    const lt_feed_forward_args *first = &offload->layers.items[0]->experts;
    lt_device *device = offload->device, *host = offload->host;
    worker->capacity = LT_MIN(offload->config.max_tokens, LT_MAX_HOST_TOKENS);
    lt_workspace block = {0};
    take_mailbox(&block, (size_t)worker->capacity, first);
    worker->mailbox_bytes = block.bytes;
    block = (lt_workspace){.base = device->ops->allocate_staging(device, worker->mailbox_bytes)};
    if (!block.base)
        return LT_FAIL_MEMORY(error);
    memset(block.base, 0, worker->mailbox_bytes);
    worker->mailbox = take_mailbox(&block, (size_t)worker->capacity, first);

    worker->exec.device = host;
    for (size_t i = 0; i < offload->layers.count; i++) {
        const lt_feed_forward_args *experts = &offload->layers.items[i]->experts;
        size_t bytes =
            lt_feed_forward_scratch(lt_target_of(host, LT_F32), worker->capacity, worker->mailbox.width, 0,
                                    experts->experts->gate.rows, experts->expert_count, experts->chosen);
        worker->exec.scratch_bytes = LT_MAX(worker->exec.scratch_bytes, bytes);
    }
    worker->exec.scratch = host->ops->allocate(host, worker->exec.scratch_bytes);
    return worker->exec.scratch ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* Runs a layer's experts on the mailbox's tokens, which have `chosen` ids each. */
static void compute(const lt_host_worker *worker, const lt_offloaded_layer *layer, int tokens, int chosen) {
    const lt_mailbox *mailbox = &worker->mailbox;
    lt_feed_forward_args args = layer->experts;
    uint64_t experts_read = 0;
    args.tokens = tokens;
    args.chosen = chosen;
    args.first_expert = 0;
    args.input = (lt_rows){.data = mailbox->input, .dtype = LT_F32, .stride = mailbox->width};
    args.output = (lt_rows){.data = mailbox->output, .dtype = LT_F32, .stride = mailbox->width};
    args.ids = mailbox->ids;
    args.topk_weights = mailbox->topk_weights;
    args.experts_read = &experts_read;
    memset(mailbox->output, 0, (size_t)tokens * (size_t)mailbox->width * sizeof(float));
    lt_device_kernels(worker->exec.device)->feed_forward(worker->exec, &args);
    mailbox->header->experts_read = experts_read;
}

/* Each trial takes other experts, as far as there are any, so that they come from memory and not from a
 * cache. */
double lt_time_host_experts(lt_offload *offload, int tokens, int trial) {
    lt_host_worker *worker = &offload->worker;
    const lt_offloaded_layer *layer = offload->layers.items[0];
    int all = layer->experts.expert_count, count = LT_MIN(layer->experts.chosen, all);
    for (int pair = 0; pair < tokens * count; pair++)
        worker->mailbox.ids[pair] = (all - 1 - pair % count + trial * (all - count)) % all;
    double start = lt_now();
    compute(worker, layer, tokens, count);
    return (lt_now() - start) / count;
}

static void answer(lt_offload *offload) {
    const lt_mailbox *mailbox = &offload->worker.mailbox;
    const lt_offloaded_layer *layer = offload->layers.items[mailbox->header->layer];
    int tokens = mailbox->header->tokens, chosen = layer->experts.chosen;
    if (layer->cache.slot_count)
        lt_expert_cache_count(layer, mailbox->ids, tokens * chosen);
    compute(&offload->worker, layer, tokens, chosen);
    __atomic_store_n(&mailbox->header->state, LT_MAILBOX_ANSWERED, __ATOMIC_RELEASE);
}

static void do_nothing(const void *job, int task, int thread) {
    (void)job, (void)task, (void)thread;
}

/* Empty jobs keep the other threads awake, which would otherwise sleep through each layer's attention. */
static void idle(lt_host_worker *worker) {
    if (lt_now() - worker->last_active < SPIN_SECONDS) {
        lt_cpu_run(worker->exec.device, worker->exec.device->processors, do_nothing, NULL);
        sched_yield();
        return;
    }
    pthread_mutex_lock(&worker->lock);
    double now = lt_now(), idled = now - worker->last_active;
    struct timespec end = lt_timespec_of(now + LT_MIN(idled * NAP_SHARE, LONGEST_NAP_SECONDS));
    if (idled >= SPIN_SECONDS)
        pthread_cond_clockwait(&worker->step_begun, &worker->lock, CLOCK_MONOTONIC, &end);
    pthread_mutex_unlock(&worker->lock);
}

static void *serve(void *argument) {
    lt_offload *offload = argument;
    lt_host_worker *worker = &offload->worker;
    while (!worker->stops) {
        if (__atomic_load_n(&worker->mailbox.header->state, __ATOMIC_ACQUIRE) == LT_MAILBOX_SENT) {
            answer(offload);
            worker->last_active = lt_now();
        } else {
            idle(worker);
        }
    }
    return NULL;
}

latens_status lt_host_worker_start(lt_offload *offload, latens_error *error) {
    lt_host_worker *worker = &offload->worker;
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->step_begun, NULL);
    worker->last_active = lt_now();
    worker->is_running = lt_start_thread(&worker->thread, serve, offload) == 0;
    return worker->is_running ? LATENS_OK : LT_FAIL(error, LATENS_NO_MEMORY, "cannot start a thread");
}

void lt_host_worker_wake(lt_host_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    worker->last_active = lt_now();
    pthread_cond_signal(&worker->step_begun);
    pthread_mutex_unlock(&worker->lock);
}

void lt_host_worker_free(lt_offload *offload) {
    lt_host_worker *worker = &offload->worker;
    if (worker->is_running) {
        worker->stops = true;
        lt_host_worker_wake(worker);
        pthread_join(worker->thread, NULL);
        pthread_cond_destroy(&worker->step_begun);
        pthread_mutex_destroy(&worker->lock);
    }
    offload->device->ops->release_staging(offload->device, worker->mailbox.header, worker->mailbox_bytes);
    if (worker->exec.scratch)
        offload->host->ops->release(offload->host, worker->exec.scratch, worker->exec.scratch_bytes);
}

void lt_run_on_host(const lt_kernels *kernels, lt_exec exec, const lt_offloaded_layer *layer,
                    const lt_feed_forward_args *args) {
    const lt_offload *offload = layer->offload;
    const lt_offload_kernels *mail = lt_device_backend(exec.device)->offload();
    mail->send(exec.device, &(lt_send_args){.mailbox = offload->worker.mailbox,
                                            .layer = layer->index,
                                            .tokens = args->tokens,
                                            .chosen = args->chosen,
                                            .input = args->input,
                                            .ids = args->ids,
                                            .topk_weights = args->topk_weights,
                                            .first_expert = args->first_expert,
                                            .expert_count = args->expert_count,
                                            .slots = layer->cache.device_slots,
                                            .slot_ids = offload->slot_ids});
    lt_feed_forward_args own = *args;
    own.experts = layer->cache.slot_count ? layer->cache.mlps : NULL;
    own.expert_count = layer->cache.slot_count;
    own.chosen = own.experts ? args->chosen : 0;
    own.first_expert = 0;
    own.router_experts = LT_MAX(args->router_experts, args->expert_count);
    own.ids = offload->slot_ids;
    if (own.experts || own.shared.gate.rows)
        kernels->feed_forward(exec, &own);
    mail->receive(exec.device, &(lt_receive_args){.mailbox = offload->worker.mailbox,
                                                  .tokens = args->tokens,
                                                  .output = args->output,
                                                  .experts_read = args->experts_read});
}
