#include "kernels/key_splits.h"
#include "kernels/ref/ref.h"

void lt_ref_split_keys(lt_exec exec, const lt_split_keys_args *args) {
    (void)exec;
    for (int split = 0; split < args->splits; split++) {
        lt_cut_split(args, split, 0, 1);
        lt_join_split(args, split, 0, 1);
    }
}
