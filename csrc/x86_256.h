/* The primitives of generic/all_kernels.h for 256-bit vectors, except the dot products. */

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

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source));
}

INLINE Ints look_up_bytes(Ints table, Ints indices) {
    return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
