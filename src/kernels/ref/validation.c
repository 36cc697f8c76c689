#include "kernels/validation.h"
#include "kernels/ref/ref.h"

static void sanitize_batch(lt_device *device, const lt_sanitize_batch_args *args) {
    (void)device;
    bool sound = lt_starts_are_sound(args, 0, 1);
    for (int s = 0; s < args->sequences; s++)
        lt_write_sanitized(args, sound, s, lt_rows_in_pages(args, sound, s, 0, 1), 0, 1);
}

static void sanitize_lists(lt_device *device, const lt_sanitize_lists_args *args) {
    (void)device;
    for (int t = 0; t < args->tokens; t++)
        lt_sanitize_list(args, t, 0, 1);
}

static void join_rows(lt_device *device, const lt_join_rows_args *args) {
    (void)device;
    for (int t = 0; t < args->tokens; t++) {
        for (int i = 0; i < args->front_width; i++)
            lt_ref_set(args->output, t, i, lt_ref_get(args->front, t, i));
        for (int i = 0; i < args->back_width; i++)
            lt_ref_set(args->output, t, args->front_width + i, lt_ref_get(args->back, t, i));
        lt_sanitize_slot(args, t);
    }
}

static void deliver(lt_device *device, const lt_deliver_args *args) {
    (void)device;
    for (int64_t pair = 0; pair < (int64_t)args->tokens * args->heads; pair++) {
        int64_t t = pair / args->heads, first = pair % args->heads * args->value_dim;
        float share = lt_share_beside_sink(args, pair);
        for (int64_t i = first; i < first + args->value_dim; i++)
            lt_ref_set(args->output, t, i, share * lt_ref_get(args->result, t, i));
        lt_deliver_lse(args, pair);
    }
}

const lt_validation *lt_reference_validation(void) {
    static const lt_validation table = {sanitize_batch, sanitize_lists, join_rows, deliver};
    return &table;
}
