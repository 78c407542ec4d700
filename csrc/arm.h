/* The primitives of generic/all_kernels.h for 64-bit Arm, except the product of bytes. */
#include <arm_neon.h>

#include "arm_features.h"

#define LANES 4
#include "generic/prelude.h"

/* A file that needs optional features names them for each compiler, and ends with END_TARGET. The
 * GNU assembler accepts them only from Armv8.2 on. */
#if defined(CLANG_FEATURES) && defined(__clang__)
BEGIN_TARGET(CLANG_FEATURES)
#elif defined(GCC_FEATURES) && defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET(GCC_FEATURES)
#elif defined(GCC_FEATURES)
BEGIN_TARGET("arch=armv8.2-a" GCC_FEATURES)
#endif

#define LINEAR_ROWS 6
#define LINEAR_VECTORS 2
#define BYTE_ROWS 4
#define SIGNED_CODE_BIAS 0
#define ATTENTION_ROWS 6
#define ATTENTION_VECTORS 4

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
INLINE Shorts to_halves(Floats x) { return (Shorts)vcvt_f16_f32(x); }
INLINE Floats load_halves(const uint16_t *source) {
    return vcvt_f32_f16((float16x4_t)vld1_u16(source));
}
INLINE Floats load_bfloats(const uint16_t *source) {
    return (Floats)vshll_n_u16(vld1_u16(source), 16);
}

INLINE Ints load_pairs(const int8_t *source) { return (Ints)vmovl_s8(vld1_s8(source)); }

INLINE Ints load_bytes(const int8_t *source) {
    uint32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

#define HAS_BYTE_SHIFTS
INLINE Bits high_nibbles(Bits bytes) { return (Bits)vshrq_n_u8((uint8x16_t)bytes, 4); }

INLINE Ints look_up_bytes(Ints table, Ints indices) {
    return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

/* The two products of each pair are accumulated separately, and added once for a whole group. */
#define SPLIT_SUMS
typedef struct {
    int32x4_t low, high;
} Sums;

INLINE Sums dot_pairs(Sums sums, Ints a, Ints b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (Sums){vmlal_s16(sums.low, vget_low_s16(left), vget_low_s16(right)),
                  vmlal_high_s16(sums.high, left, right)};
}

INLINE Ints finish_sums(Sums sums) { return vpaddq_s32(sums.low, sums.high); }
