#include <stdlib.h>
#define TUNE(name, value) (getenv("T_" name) ? atoi(getenv("T_" name)) : (value))
