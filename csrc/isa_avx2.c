/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#if defined(__x86_64__)
#include "x86.h"

#define LANES 8
#include "generic/prelude.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "x86_256.h"

/* A 6 x 2 tile uses all 16 registers. With intrinsics, the compiler keeps several products live
 * at once and spills the accumulators. */
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    Ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(a), "x"(b));
    return sums;
}

#include "generic/all_kernels.h"
END_TARGET

const Kernels avx2_kernels = KERNEL_TABLE("avx2", has_avx2);
#endif
