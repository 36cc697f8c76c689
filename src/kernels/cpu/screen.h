/* A head's screen (kernels/screen.h): making it, and bounding logits with it. */
#ifndef LT_KERNELS_CPU_SCREEN_H
#define LT_KERNELS_CPU_SCREEN_H

#include "kernels/cpu/panels.h"
#include "kernels/screen.h"

/* The start of a screen's memory. After a call that read the screen in vain, ever more calls skip it. */
typedef struct lt_screen_backoff {
    int calls_left, next_calls;
} lt_screen_backoff;

void lt_cpu_make_screen(lt_device *device, lt_screen screen) PER_VARIANT(lt_cpu_make_screen);

/* bounds[t][row] >= the product of the head's row with rounded[t], which are narrow panels of input[t]. If
 * either holds a NaN or an infinity, so do the bounds. */
void lt_bound_logits(lt_exec exec, lt_screen screen, lt_rows input, const lt_panels *rounded, lt_rows bounds)
    PER_VARIANT(lt_bound_logits);

bool lt_cpu_sample_screened(lt_exec exec, const lt_screened_sample_args *args)
    PER_VARIANT(lt_cpu_sample_screened);

#endif
