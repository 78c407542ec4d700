/* Prints each instruction set's name, and whether it agrees with the portable kernels. */
#include <stdio.h>

#include "../../csrc/kernels.h"
#include "../../csrc/thread_pool.h"

static float wrong_logsumexp(const float *logits, int size) {
    return portable_kernels.logsumexp(logits, size - 16);
}

int main(void) {
    pool_resize(3);
    for (const Kernels *const *kernels = instruction_sets; *kernels; kernels++) {
        const char *problem =
            (*kernels)->is_supported() ? find_faulty_kernel(*kernels) : "unsupported";
        printf("%s: %s\n", (*kernels)->name, problem ? problem : "agrees");
    }
    Kernels faulty = portable_kernels;
    faulty.logsumexp = wrong_logsumexp;
    printf("faulty: %s\n", find_faulty_kernel(&faulty));
    return pool_resize(1);
}
