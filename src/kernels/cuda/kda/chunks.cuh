/* Kimi Delta Attention over long bf16 sequences with heads of 128, as docs/internals/kernels.md derives it.
 *
 * A sequence is cut into *windows* of 16 tokens, and a window into *chunks* after each token whose state is
 * saved. With S the state before a chunk, and a row for each of its tokens,
 *
 *     U = solve (V - key_in S)       O = query_in S + mix U       S = diag(decay) S + key_out^T U
 *
 * kda_prepare.cu computes all that does not depend on S, for all windows at once, and kda_scan.cu carries S
 * along each sequence. Decays are only ever multiplied together, never divided, so nothing overflows however
 * strong they are. */
#ifndef LT_KERNELS_CUDA_KDA_CHUNKS_CUH
#define LT_KERNELS_CUDA_KDA_CHUNKS_CUH

#include "kernels/cuda/kda/kda.cuh"

enum { LT_KDA_DIM = 128, LT_KDA_WINDOW = 16 };

/* Sequences up to this long are quicker token by token, and the chunked kernels pass over them. */
enum { LT_KDA_SHORT = 4 };

/* Row t of a chunk's matrices, with a(i, j) the product of the decays of tokens i to j. Its size is an odd
 * number of vectors, which spreads a column over the banks of shared memory. */
struct __align__(16) lt_kda_record {
    lt_bf16 key_in[LT_KDA_DIM], query_in[LT_KDA_DIM]; /* k and q, times a(the chunk's first, t) */
    lt_bf16 key_out[LT_KDA_DIM];                      /* k a(t + 1, the chunk's last) */
    lt_bf16 value[LT_KDA_DIM];
    /* By token j of the window, and zero in other chunks. `mix` is q_t . k_j a(j + 1, t) for j <= t. With A
     * the same for k_t and j < t, `solve` is (I + diag(beta) A)^-1 diag(beta). */
    lt_bf16 solve[LT_KDA_WINDOW], mix[LT_KDA_WINDOW];
    struct __align__(16) {
        int slot;
        unsigned saved; /* a bit for each of the window's tokens that has a slot */
    }
    marks;
};

struct lt_kda_chunks {
    lt_kda_record *records;      /* [heads][tokens] */
    float (*decays)[LT_KDA_DIM]; /* [heads][tokens]: a whole chunk's decay, at its last token only */
};

static_assert(sizeof(lt_kda_record) + LT_KDA_DIM * sizeof(float) <= 13 * LT_KDA_DIM,
              "as lt_kda_scratch promises");

void lt_kda_prepare(lt_device *device, const lt_kda_args &args, lt_kda_chunks chunks);
void lt_kda_scan(lt_exec exec, const lt_kda_args &args, lt_kda_chunks chunks);

/* A bit for each token that ends a chunk. */
LT_DEVICE unsigned lt_kda_chunk_ends(unsigned saved, int count) {
    return saved | 1u << (count - 1);
}

#endif
