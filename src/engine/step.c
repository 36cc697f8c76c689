#include "engine/step.h"

#include <stdlib.h>

void lt_step_clear(lt_step *step) {
    for (size_t i = 0; i < step->seatings.count; i++) {
        free(step->seatings.items[i].sampling);
        free(step->seatings.items[i].history);
    }
    step->seatings.count = step->page_changes.count = step->slot_changes.count = step->copies.count = 0;
    step->sequences.count = step->tokens.count = step->saves.count = step->draws.count = 0;
}

void lt_step_free(lt_step *step) {
    lt_step_clear(step);
    free(step->seatings.items);
    free(step->page_changes.items);
    free(step->slot_changes.items);
    free(step->copies.items);
    free(step->sequences.items);
    free(step->tokens.items);
    free(step->saves.items);
    free(step->draws.items);
    *step = (lt_step){0};
}
