/* Prints each instruction set's name, and whether it agrees with the portable kernels. */
#include <stdio.h>

#include "../../csrc/kernels.h"
#include "../../csrc/thread_pool.h"

static float wrong_sum(const float *logits, int size) {
    return portable_kernels.log_sum_exp(logits, size - 16);
}

int main(void) {
    pool_resize(3);
    for (const Kernels *const *kernels = all_kernels; *kernels; kernels++) {
        const char *problem =
            (*kernels)->is_supported() ? find_faulty_kernel(*kernels) : "unsupported";
        printf("%s: %s\n", (*kernels)->name, problem ? problem : "agrees");
    }
    Kernels faulty = portable_kernels;
    faulty.log_sum_exp = wrong_sum;
    printf("faulty: %s\n", find_faulty_kernel(&faulty));
    return pool_resize(1);
}
