/* Any CPU, through the compiler's generic vectors. */
#define LANES 4
#include "generic/prelude.h"

static bool supported(void) { return true; }

#define LINEAR_ROWS 4
#define LINEAR_VECTORS 2
#define ATTENTION_ROWS 4
#define ATTENTION_VECTORS 2

typedef uint16_t ShortBits __attribute__((vector_size(LANES * 2)));
typedef int8_t BytePairs __attribute__((vector_size(LANES * 2)));
typedef int16_t ShortPairs __attribute__((vector_size(LANES * 4)));

INLINE Bits pick(Ints mask, Bits chosen, Bits otherwise) {
    return ((Bits)mask & chosen) | (~(Bits)mask & otherwise);
}

INLINE Bits load_words(const uint16_t *source) {
    ShortBits words;
    memcpy(&words, source, sizeof words);
    return __builtin_convertvector(words, Bits);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)pick(a > b, (Bits)a, (Bits)b); }
INLINE Floats load_bfloats(const uint16_t *source) { return (Floats)(load_words(source) << 16); }

INLINE bool any_greater(Floats a, Floats b) {
    Ints above = a > b;
    return above[0] | above[1] | above[2] | above[3];
}

/* The exponent biases differ by 112, so a multiplication rebiases, subnormals included. */
INLINE Floats load_halves(const uint16_t *source) {
    Bits half = load_words(source), size = half & 0x7FFF;
    Bits finite = (Bits)((Floats)(size << 13) * 0x1p112f);
    return (Floats)(pick(size >= 0x7C00, size << 13 | 0x7F800000, finite) | (half ^ size) << 16);
}

/* Rounds to nearest even. The caller has clamped `x` to float16's range. */
INLINE Shorts to_halves(Floats x) {
    Bits size = (Bits)x & 0x7FFFFFFF;
    Bits normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    Bits subnormal = (Bits)((Floats)size + 0.5f) & 0x7FF; /* an ulp of 0.5 is float16's least */
    Bits half = pick((Floats)size < 0x1p-14f, subnormal, normal);
    half = pick(size > 0x7F800000, 0x7E00 + (Bits){0}, half);
    return __builtin_convertvector(half | ((Bits)x ^ size) >> 16, Shorts);
}

INLINE Ints load_pairs(const int8_t *source) {
    BytePairs pairs;
    memcpy(&pairs, source, sizeof pairs);
    return (Ints) __builtin_convertvector(pairs, ShortPairs);
}

INLINE Floats high_shorts(Ints pairs) { return __builtin_convertvector(pairs >> 16, Floats); }
INLINE Floats low_shorts(Ints pairs) { return high_shorts((Ints)((Bits)pairs << 16)); }

/* Every CPU has a fast float multiply, unlike int32. Exact for weights: 2 x 127 x 32767 < 2^24. */
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    Floats products = low_shorts(a) * low_shorts(b) + high_shorts(a) * high_shorts(b);
    return sums + __builtin_convertvector(products, Ints);
}

#include "generic/body.h"

const Kernels portable_kernels = KERNEL_TABLE("portable", supported);
