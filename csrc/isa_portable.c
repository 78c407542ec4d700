/* Kernels for any CPU, using the compiler's generic vectors. */
#define LANES 4
#include "generic/prelude.h"

static bool is_supported(void) { return true; }

#define LINEAR_ROWS 4
#define LINEAR_VECTORS 2
#define BYTE_ROWS 4
#define SIGNED_CODE_BIAS 0
#define ATTENTION_ROWS 4
#define ATTENTION_VECTORS 2

typedef uint16_t ShortBits __attribute__((vector_size(LANES * 2)));
typedef int16_t ShortPairs __attribute__((vector_size(LANES * 4)));

INLINE Bits blend_bits(Ints mask, Bits chosen, Bits otherwise) {
    return ((Bits)mask & chosen) | (~(Bits)mask & otherwise);
}

INLINE Bits load_words(const uint16_t *source) {
    ShortBits words;
    memcpy(&words, source, sizeof words);
    return __builtin_convertvector(words, Bits);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)blend_bits(a > b, (Bits)a, (Bits)b); }
INLINE Floats load_bfloats(const uint16_t *source) { return (Floats)(load_words(source) << 16); }

INLINE bool any_greater(Floats a, Floats b) {
    Ints above = a > b;
    return above[0] | above[1] | above[2] | above[3];
}

/* The exponent biases of float16 and float32 differ by 112, so one multiplication converts a
 * finite value, subnormals included. */
INLINE Floats load_halves(const uint16_t *source) {
    Bits half = load_words(source), abs_bits = half & 0x7FFF;
    Bits finite = (Bits)((Floats)(abs_bits << 13) * 0x1p112f);
    return (Floats)(blend_bits(abs_bits >= 0x7C00, abs_bits << 13 | 0x7F800000, finite) |
                    (half ^ abs_bits) << 16);
}

/* Rounds to nearest even. The caller has clamped `x` to float16's range. */
INLINE Shorts to_halves(Floats x) {
    Bits abs_bits = (Bits)x & 0x7FFFFFFF;
    Bits normal = (abs_bits - (112 << 23) + 0xFFF + (abs_bits >> 13 & 1)) >> 13;
    Bits subnormal = (Bits)((Floats)abs_bits + 0.5f) & 0x7FF; /* 0.5's ulp is 2^-24 */
    Bits half = blend_bits((Floats)abs_bits < 0x1p-14f, subnormal, normal);
    half = blend_bits(abs_bits > 0x7F800000, 0x7E00 + (Bits){0}, half);
    return __builtin_convertvector(half | ((Bits)x ^ abs_bits) >> 16, Shorts);
}

INLINE Floats high_shorts(Ints pairs) { return __builtin_convertvector(pairs >> 16, Floats); }
INLINE Floats low_shorts(Ints pairs) { return high_shorts((Ints)((Bits)pairs << 16)); }

/* This uses floats, since not every CPU has a fast int32 multiply. It is exact for weights, as
 * 2 x 127 x 32767 < 2^24. */
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    Floats products = low_shorts(a) * low_shorts(b) + high_shorts(a) * high_shorts(b);
    return sums + __builtin_convertvector(products, Ints);
}

INLINE Ints load_pairs(const int8_t *source) {
    int8_t pairs __attribute__((vector_size(LANES * 2)));
    memcpy(&pairs, source, sizeof pairs);
    return (Ints) __builtin_convertvector(pairs, ShortPairs);
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints){source[0], source[1], source[2], source[3]};
}

INLINE Ints look_up_bytes(Ints table, Ints indices) {
    uint8_t *bytes = (uint8_t *)&indices;
    for (int i = 0; i < LANES * 4; i++) bytes[i] = ((uint8_t *)&table)[bytes[i]];
    return indices;
}

INLINE ShortPairs odd_bytes(Ints quads) { return (ShortPairs)quads >> 8; }
INLINE ShortPairs even_bytes(Ints quads) { return odd_bytes((Ints)((Bits)quads << 8)); }

/* Two products of a code and an input fit an int16. */
INLINE Ints dot_quads(Ints sums, Ints codes, Ints inputs, CodeRange range) {
    (void)range;
    ShortPairs even = even_bytes(codes) * even_bytes(inputs);
    Ints pairs = (Ints)(even + odd_bytes(codes) * odd_bytes(inputs));
    return sums + (pairs >> 16) + ((Ints)((Bits)pairs << 16) >> 16);
}

#include "generic/all_kernels.h"

const Kernels portable_kernels = KERNEL_TABLE("portable", is_supported);
