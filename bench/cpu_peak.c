/* cpu_peak THREADS: prints the most fp32 operations a second that so many threads do in registers.
 * bench/cpu.py compiles it for the host. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 16 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#else
enum { LANES = 4, CHAINS = 24 };
#endif
enum { STEPS = 2000000, PASSES = 20 };

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));

/* Enough independent chains of multiply-adds to hide their latency. */
static float run_chains(float factor) {
    vec chains[CHAINS];
    float sum = 0;
    for (int i = 0; i < CHAINS * LANES; i++)
        chains[i / LANES][i % LANES] = (float)i;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++)
            chains[i] = chains[i] * factor + factor;
    for (int i = 0; i < CHAINS * LANES; i++)
        sum += chains[i / LANES][i % LANES];
    return sum;
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 1;
    float total = 0;
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : total)
        total += run_chains(1.0f / (float)(2 + pass));
        double rate = 2.0 * LANES * CHAINS * STEPS * threads / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
    }
    printf("%.6g\n", best);
    return total > 0 ? EXIT_SUCCESS : EXIT_FAILURE; /* using the result keeps its computation */
}
