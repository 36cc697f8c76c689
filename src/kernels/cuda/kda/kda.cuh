/* What the two forms of Kimi Delta Attention share. kda.cu steps through tokens in fp32, and kda_chunks.cuh
 * describes how long bf16 sequences go 16 tokens at a time on tensor cores. */
#ifndef LT_KERNELS_CUDA_KDA_KDA_CUH
#define LT_KERNELS_CUDA_KDA_KDA_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/kernels.h"

/* Convolutions with fewer taps get zeros in front. */
enum { LT_KDA_TAPS = 4 };

enum lt_kda_part { LT_KDA_QUERY, LT_KDA_KEY, LT_KDA_VALUE };

struct lt_kda_sequence {
    int first, end, resume_slot;
};

LT_DEVICE lt_kda_sequence lt_kda_sequence_at(const lt_kda_args &args, int s) {
    return {args.query_starts[s], args.query_starts[s + 1], args.resume_slots[s]};
}

LT_DEVICE int lt_kda_channel(const lt_kda_args &args, int part, int head, int element) {
    return (part * args.heads + head) * args.head_dim + element;
}

/* The row of a head's S for one key element. */
LT_DEVICE float *lt_kda_state_row(const lt_kda_args &args, int slot, int head, int key) {
    return lt_state_at(&args.states, slot, sizeof(float) * (head * args.head_dim + key) * args.head_dim);
}

/* The input from `age` tokens before the next one: 1 to taps - 1. */
LT_DEVICE float *lt_kda_history(const lt_kda_args &args, int slot, int age, int channel) {
    int width = args.heads * args.head_dim, row = args.taps - 1 - age;
    return lt_state_at(&args.states, slot, sizeof(float) * (width * (args.head_dim + 3 * row) + channel));
}

/* An input of token t, which may precede the sequence's tokens in this call. */
LT_DEVICE float lt_kda_input(const lt_kda_args &args, const lt_kda_sequence &sequence, int t, int channel) {
    int age = sequence.first - t;
    if (age <= 0)
        return lt_read(args.input, t, channel);
    return sequence.resume_slot >= 0 && age < args.taps
               ? *lt_kda_history(args, sequence.resume_slot, age, channel)
               : 0;
}

/* The weight of the input `age` tokens before the current one. */
LT_DEVICE float lt_kda_tap(const lt_kda_args &args, int channel, int age) {
    return age < args.taps ? args.convolution[(channel + 1) * args.taps - 1 - age] : 0;
}

LT_DEVICE float lt_kda_inverse_length(float squares) {
    return rsqrtf(squares + 1e-6f);
}

#endif
