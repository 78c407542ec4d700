/* AVX-512 with VNNI: Zen 4, Cascade Lake and later. */
#if defined(__x86_64__)
#include "x86.h"

#define LANES 16
#include "generic/prelude.h"

static bool is_supported(void) {
    return CPU_HAS(__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"));
}

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#define LINEAR_ROWS 12
#define LINEAR_VECTORS 2
#define BYTE_ROWS 6
#define SIGNED_CODE_BIAS 128
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE Floats load_halves(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

INLINE Floats load_bfloats(const uint16_t *source) {
    __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)source));
    return (Floats)_mm512_slli_epi32(words, 16);
}

INLINE Ints load_pairs(const int8_t *source) {
    return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)source));
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source));
}

INLINE Ints look_up_bytes(Ints table, Ints indices) {
    return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

/* With the intrinsic, GCC copies every accumulator on every iteration of the loop. */
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
#ifdef EMULATED
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#endif
}

INLINE Ints dot_quads(Ints sums, Ints codes, Ints inputs, CodeRange range) {
    (void)range;
#ifdef EMULATED
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
    return sums;
#endif
}

#include "generic/all_kernels.h"
END_TARGET

const Kernels avx512_kernels = KERNEL_TABLE("avx512-vnni", is_supported);
#endif
