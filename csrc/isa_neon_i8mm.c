/* NEON with the int8 matrix multiplication: Apple's M2, Graviton 3, Grace and later. */
#if defined(__aarch64__)
#define GCC_FEATURES "+dotprod+i8mm"
#define CLANG_FEATURES "dotprod,i8mm"
#include "arm.h"
#include "arm_dotprod.h"

/* Turns two quads of four columns into eight inputs of columns 0 and 1, and of columns 2 and 3. */
#define HAS_BLOCK_PRODUCT
INLINE void arrange_quads(Ints quads[2]) {
    Ints first = quads[0], second = quads[1];
    quads[0] = vzip1q_s32(first, second), quads[1] = vzip2q_s32(first, second);
}

#include "generic/all_kernels.h"

#include "arm_block_product.h"
END_TARGET

const Kernels neon_i8mm_kernels = KERNEL_TABLE("neon-i8mm", has_i8mm);
#endif
