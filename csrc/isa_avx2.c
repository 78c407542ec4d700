/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define LANES 8
#include "generic/prelude.h"

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

BEGIN_TARGET("avx2,fma,f16c")

#define LINEAR_ROWS 6
#define LINEAR_VECTORS 2
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 2

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps((Floats)(a > b)); }
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE Floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE Floats load_bfloats(const uint16_t *source) {
    __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)source));
    return (Floats)_mm256_slli_epi32(words, 16);
}

INLINE Ints load_pairs(const int8_t *source) {
    return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)source));
}

/* A 6 x 2 tile takes all 16 registers. Left to itself, the compiler holds several products at
 * once and spills the sums. */
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    Ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(a), "x"(b));
    return sums;
}

#include "generic/body.h"
END_TARGET

const Kernels avx2_kernels = KERNEL_TABLE("avx2", supported);
#endif
