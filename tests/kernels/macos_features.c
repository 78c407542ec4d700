/* Prints the Arm features that macOS reports, with environment variables in place of sysctls. */
#include <stdio.h>
#include <stdlib.h>

static int sysctlbyname(const char *name, void *value, size_t *size, void *update, size_t length) {
    if (!getenv(name) || *size != sizeof(int) || update || length) return -1;
    *(int *)value = atoi(getenv(name));
    return 0;
}

#define __APPLE__ 1
#include "../../csrc/arm_features.h"

int main(void) { printf("dotprod %d, i8mm %d", has_dotprod(), has_i8mm()); }
