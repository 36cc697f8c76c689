#include "kernels/offload.h"

#include <sched.h>

static void send(lt_device *device, const lt_send_args *args) {
    (void)device;
    const lt_mailbox *mailbox = &args->mailbox;
    for (int pair = 0; pair < args->tokens * args->chosen; pair++)
        lt_divide_pair(args, pair);
    for (int64_t t = 0; t < args->tokens; t++)
        for (int i = 0; i < mailbox->width; i++)
            mailbox->input[t * mailbox->width + i] = lt_load(lt_row(args->input, t), args->input.dtype, i);
    mailbox->header->layer = args->layer;
    mailbox->header->tokens = args->tokens;
    __atomic_store_n(&mailbox->header->state, LT_MAILBOX_SENT, __ATOMIC_RELEASE);
}

static void receive(lt_device *device, const lt_receive_args *args) {
    (void)device;
    const lt_mailbox *mailbox = &args->mailbox;
    while (__atomic_load_n(&mailbox->header->state, __ATOMIC_ACQUIRE) != LT_MAILBOX_ANSWERED)
        sched_yield();
    for (int64_t t = 0; t < args->tokens; t++)
        for (int i = 0; i < mailbox->width; i++)
            ((float *)lt_row(args->output, t))[i] += mailbox->output[t * mailbox->width + i];
    if (args->experts_read)
        *args->experts_read += mailbox->header->experts_read;
}

static bool pin(lt_device *device, void *memory, size_t bytes) {
    (void)device, (void)memory, (void)bytes;
    return true;
}

static void unpin(lt_device *device, void *memory) {
    (void)device, (void)memory;
}

const lt_offload_kernels *lt_reference_offload(void) {
    static const lt_offload_kernels kernels = {.send = send, .receive = receive, .pin = pin, .unpin = unpin};
    return &kernels;
}
