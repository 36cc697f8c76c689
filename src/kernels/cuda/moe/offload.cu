/* The GPU's side of the mailbox. It reads and writes the host's memory itself, which costs a few microseconds
 * where a graph's host node would cost tens. */
#include "kernels/cuda/common.cuh"
#include "kernels/offload.h"

/* A thread has one element in flight, and this many fill the bus. */
enum { THREADS = 512, MAX_BLOCKS = 64 };

static __global__ void __launch_bounds__(THREADS) fill_mailbox(const lt_send_args args, unsigned *counter) {
    lt_wait_for_inputs();
    const lt_mailbox &mailbox = args.mailbox;
    int first = blockIdx.x * THREADS + threadIdx.x, step = gridDim.x * THREADS;
    for (int pair = first; pair < args.tokens * args.chosen; pair += step)
        lt_divide_pair(&args, pair);
    for (int i = first; i < args.tokens * mailbox.width; i += step)
        mailbox.input[i] = lt_read(args.input, i / mailbox.width, i % mailbox.width);
    __threadfence_system();
    if (!lt_last_block_to_arrive(counter, gridDim.x) || threadIdx.x)
        return;
    mailbox.header->layer = args.layer;
    mailbox.header->tokens = args.tokens;
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&mailbox.header->state), "r"((unsigned)LT_MAILBOX_SENT)
                 : "memory");
}

static __global__ void __launch_bounds__(THREADS) add_answer(const lt_receive_args args) {
    lt_wait_for_inputs();
    const lt_mailbox &mailbox = args.mailbox;
    for (unsigned state = LT_MAILBOX_SENT; threadIdx.x == 0 && state != LT_MAILBOX_ANSWERED;)
        asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(state) : "l"(&mailbox.header->state) : "memory");
    __syncthreads();
    int first = blockIdx.x * THREADS + threadIdx.x;
    for (int i = first; i < args.tokens * mailbox.width; i += gridDim.x * THREADS)
        ((float *)lt_row(args.output, i / mailbox.width))[i % mailbox.width] += __ldcv(mailbox.output + i);
    if (first == 0 && args.experts_read)
        *args.experts_read += __ldcv((const unsigned long long *)&mailbox.header->experts_read);
}

static lt_grid grid_for(int tokens, const lt_mailbox &mailbox) {
    return {LT_MIN(lt_blocks_for((int64_t)tokens * mailbox.width, THREADS), (unsigned)MAX_BLOCKS), THREADS};
}

static void send(lt_device *device, const lt_send_args *args) {
    lt_launch(device, fill_mailbox, grid_for(args->tokens, args->mailbox), *args, lt_cuda(device)->counters);
}

static void receive(lt_device *device, const lt_receive_args *args) {
    lt_launch(device, add_answer, grid_for(args->tokens, args->mailbox), *args);
}

static bool pin(lt_device *, void *memory, size_t bytes) {
    if (cudaHostRegister(memory, bytes, cudaHostRegisterDefault) == cudaSuccess)
        return true;
    cudaGetLastError();
    return false;
}

static void unpin(lt_device *device, void *memory) {
    lt_cuda_note(device, cudaHostUnregister(memory), "unpinning memory");
}

const lt_offload_kernels *lt_cuda_offload(void) {
    static const lt_offload_kernels kernels = {send, receive, pin, unpin};
    return &kernels;
}
