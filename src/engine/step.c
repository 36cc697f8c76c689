#include "engine/step.h"

#include <stdlib.h>

void lt_step_clear(lt_step *step) {
    for (size_t i = 0; i < step->seatings.count; i++) {
        free(step->seatings.items[i].sampling);
        free(step->seatings.items[i].history);
    }
    step->seatings.count = step->masks.count = 0;
#define EMPTY(name) step->name.count = 0;
    LT_STEP_PLAIN_ARRAYS(EMPTY)
}

void lt_step_free(lt_step *step) {
    lt_step_clear(step);
    free(step->seatings.items);
    free(step->masks.items);
#define FREE(name) free(step->name.items);
    LT_STEP_PLAIN_ARRAYS(FREE)
    *step = (lt_step){0};
}
