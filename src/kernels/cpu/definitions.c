/* Operations that are too little work to gain from vectors. The threads share out their definitions. */
#include "kernels/compressor.h"
#include "kernels/cpu/operations.h"
#include "kernels/engram.h"
#include "kernels/ref/ref.h"

void lt_cpu_compress(lt_exec exec, const lt_compress_args *args) {
    lt_for_each_token(exec, args->tokens, lt_ref_compress_token, args);
}

void lt_cpu_round_queries(lt_exec exec, const lt_round_queries_args *args) {
    lt_for_each_token(exec, args->tokens, lt_ref_round_token_queries, args);
}

void lt_cpu_engram_rows(lt_exec exec, const lt_engram_rows_args *args) {
    lt_for_each_token(exec, args->tokens, lt_ref_engram_token_rows, args);
}

void lt_cpu_engram_gate(lt_exec exec, const lt_engram_gate_args *args) {
    lt_for_each_token(exec, args->tokens, lt_ref_engram_gate_token, args);
}
