#include "latens/status.h"

const char *latens_version(void) {
    return LATENS_VERSION;
}
