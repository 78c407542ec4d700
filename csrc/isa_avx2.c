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

/* AVX2 multiplies unsigned bytes by signed ones, and adds each pair of products in a saturating
 * int16. SHORT_SUMS stay in those for a whole span: they may wrap around, and still end up right.
 * Other codes widen each pair to int32, and signed codes first give their signs to the inputs. */
#define RANGE_MATTERS true
#define BYTE_ROWS 4
#define SIGNED_CODE_BIAS 0

INLINE Ints add_pairs(__m256i shorts) {
    return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

INLINE Ints dot_quads(Ints sums, Ints codes, Ints inputs, CodeRange range) {
    __m256i a = (__m256i)codes, b = (__m256i)inputs;
    if (range == SIGNED_CODES) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
    __m256i pairs = _mm256_maddubs_epi16(a, b);
    if (range == SHORT_SUMS) sums = (Ints)_mm256_add_epi16((__m256i)sums, pairs);
    else sums += add_pairs(pairs);
    __asm__ volatile("" : "+x"(sums)); /* keeps the compiler from holding products, as above */
    return sums;
}

INLINE Ints finish_quads(Ints sums, CodeRange range) {
    return range == SHORT_SUMS ? add_pairs((__m256i)sums) : sums;
}

#include "generic/all_kernels.h"
END_TARGET

const Kernels avx2_kernels = KERNEL_TABLE("avx2", has_avx2);
#endif
