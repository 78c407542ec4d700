/* Vector helpers built from an instruction set's primitives. In their names, a half is a float16,
 * a bfloat is a bfloat16, and a short is an int16. */

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats load(const float *source) {
    Floats vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

INLINE void store(float *target, Floats vector) { memcpy(target, &vector, sizeof vector); }

/* These two handle the end of a row. Lanes from `count` on are loaded as `filler`, and are not
 * stored. */
INLINE Floats load_partial(const float *source, int count, float filler) {
    if (count >= LANES) return load(source);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? source[i] : filler;
    return load(lanes);
}

INLINE void store_partial(float *target, Floats vector, int count) {
    if (count >= LANES) {
        store(target, vector);
    } else {
        float lanes[LANES];
        store(lanes, vector);
        for (int i = 0; i < count; i++) target[i] = lanes[i];
    }
}

INLINE Floats blend(Ints mask, Floats chosen, Floats otherwise) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }

/* Adding this to a float leaves its nearest integer in the low bits. */
#define ROUNDING_MAGIC 0x1.8p23f

INLINE Ints round_to_int(Floats x) {
    return (Ints)(x + ROUNDING_MAGIC) - (Ints)splat(ROUNDING_MAGIC);
}

INLINE void store_shorts(int16_t *target, Ints x) {
    Shorts shorts = __builtin_convertvector(x, Shorts);
    memcpy(target, &shorts, sizeof shorts);
}

INLINE void store_low_bytes(int8_t *target, Ints x) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    Bytes bytes = __builtin_convertvector(__builtin_convertvector(x, Shorts), Bytes);
    memcpy(target, &bytes, sizeof bytes);
}

typedef float Quad __attribute__((vector_size(16)));

/* Adds up the lanes that are equal modulo 4. */
INLINE Quad sum_quads(Floats x) {
    Quad quads[LANES / 4];
    memcpy(quads, &x, sizeof x);
    UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
    return quads[0];
}

INLINE float sum_lanes(Floats x) {
    Quad quad = sum_quads(x);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

INLINE float max_float(float a, float b) { return a > b ? a : b; }

INLINE float max_lanes(Floats x) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
        Floats partners = x;
        UNROLL for (int lane = 0; lane < LANES; lane++) partners[lane] = x[lane ^ distance];
        x = maximum(x, partners);
    }
    return x[0];
}

INLINE Ints lane_indices(void) {
    static const int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, indices, sizeof lanes);
    return lanes;
}

/* Lane i of the result is lane i ^ distance of x. */
INLINE Floats swap_lanes(Floats x, const int distance) {
#ifdef __clang__
    Floats swapped;
    UNROLL for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(x, lane_indices() ^ distance);
#endif
}

/* Puts the largest lane in every lane. */
INLINE Floats spread_maximum(Floats x) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        x = maximum(x, swap_lanes(x, distance));
    return x;
}

/* The Hadamard transform of a vector's lanes, without normalization. */
INLINE Floats hadamard_lanes(Floats x) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        Floats signs = blend((lane_indices() & distance) != 0, splat(-1), splat(1));
        x = multiply_add(x, signs, swap_lanes(x, distance));
    }
    return x;
}

/* Tracks the largest absolute value in each lane, for choosing a quantization scale. Rounding
 * would hide NaN and infinity, so `nan_probe` is added to the scale to carry them to the output. */
typedef struct {
    Floats abs_max;
    Floats nan_probe; /* NaN once any value has not been finite, and otherwise 0 */
} ValueRange;

INLINE ValueRange empty_range(void) { return (ValueRange){splat(1e-30f), splat(0)}; }

INLINE void extend_range(ValueRange *range, Floats values) {
    range->abs_max = maximum(range->abs_max, absolute(values));
    range->nan_probe = multiply_add(values, splat(0), range->nan_probe);
}

/* Computes e^x for x <= 0, within a few ulp. The result is exactly 1 at 0, and exactly 0 below
 * -80, which keeps slow subnormals out of later products. NaN stays NaN. */
INLINE Floats exp_nonpositive(Floats x) {
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDING_MAGIC));
    Floats exponent = shifted - ROUNDING_MAGIC;
    Floats reduced = multiply_add(exponent, splat(-0.693359375f), x); /* ln 2, in two parts */
    reduced = multiply_add(exponent, splat(2.12194440e-4f), reduced);
    static const float series[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats polynomial = splat(1.f / 720);
    UNROLL for (int i = 0; i < 6; i++)
        polynomial = multiply_add(polynomial, reduced, splat(series[i]));
    Floats power_of_two = (Floats)(((((Ints)shifted & 0xFF) + 127) & 0xFF) << 23);
    return blend(x < -80, splat(0), polynomial * power_of_two);
}

INLINE Floats times_sigmoid(Floats x, Floats gate) {
    Floats decay = exp_nonpositive(-absolute(gate));
    return x * blend(gate < 0, decay, splat(1)) / (1 + decay);
}

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

/* (1 + tanh(y)) / 2 is the sigmoid of 2y. */
INLINE Floats tanh_gelu(Floats x) {
    return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

/* Computes x times the normal distribution function. The tail uses Abramowitz and Stegun's
 * formula 7.1.26 for erfc, which is accurate to 1.5e-7. */
INLINE Floats gelu(Floats x) {
    static const float series[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats t = 1 / multiply_add(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
    Floats sum = splat(1.061405429f);
    UNROLL for (int i = 0; i < 4; i++) sum = multiply_add(sum, t, splat(series[i]));
    Floats tail = 0.5f * t * sum * exp_nonpositive(-0.5f * x * x);
    return x * blend(x < 0, tail, 1 - tail);
}

INLINE Floats at_most(Floats x, float limit) { return blend(x > limit, splat(limit), x); }
INLINE Floats at_least(Floats x, float limit) { return blend(x < limit, splat(limit), x); }

/* Applies an activation that has no gate. */
INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
    case GELU: return gelu(x);
    case GELU_TANH: return tanh_gelu(x);
    case SILU: return silu(x);
    case SIGMOID: return times_sigmoid(splat(1), x);
    case RELU_SQUARED: return at_least(x, 0) * x;
    default: return x;
    }
}

INLINE Floats activate_gated(Floats gate, Floats up, Activation activation) {
    if (activation == SILU_AND_MUL) return silu(gate) * up;
    if (activation == GELU_TANH_AND_MUL) return tanh_gelu(gate) * up;
    gate = at_most(gate, 7);
    return times_sigmoid(gate, 1.702f * gate) * (at_least(at_most(up, 7), -7) + 1);
}
