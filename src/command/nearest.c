/* Suggests a name for a mistyped one. */
#include "command/command.h"

#include "base/util.h"

enum { MAX_NAME = 64 };

/* Levenshtein distance. `b` is shorter than MAX_NAME. */
static size_t edit_distance(const char *a, const char *b) {
    size_t row[MAX_NAME], length = strnlen(b, MAX_NAME - 1);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (*a != b[j - 1]);
            diagonal = row[j];
            row[j] = LT_MIN(replaced, LT_MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

void cli_nearest_offer(cli_nearest *nearest, const char *candidate) {
    size_t distance = edit_distance(nearest->typed, candidate), length = strlen(nearest->typed);
    if (length >= 4 && strstr(candidate, nearest->typed))
        distance = LT_MIN(distance, 2); /* an abbreviation */
    bool close = distance <= LT_MAX(2, length / 5) && 2 * distance <= length;
    if (close && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}
