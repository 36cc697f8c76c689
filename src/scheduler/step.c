#include "scheduler/step.h"

#include <stdlib.h>

void lt_step_clear(lt_step *step) {
    for (size_t i = 0; i < step->admissions.count; i++) {
        free(step->admissions.items[i].sampling);
        free(step->admissions.items[i].history);
    }
    step->admissions.count = step->masks.count = 0;
    step->drafts = 0;
#define EMPTY(name) step->name.count = 0;
    LT_STEP_PLAIN_ARRAYS(EMPTY)
}

void lt_step_free(lt_step *step) {
    lt_step_clear(step);
    free(step->admissions.items);
    free(step->masks.items);
#define FREE(name) free(step->name.items);
    LT_STEP_PLAIN_ARRAYS(FREE)
    *step = (lt_step){0};
}
