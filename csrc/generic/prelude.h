/* Types and macros for an instruction set's file. That file defines LANES and includes this
 * header. It then defines the tile sizes and primitives that all_kernels.h lists, and includes
 * that. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../kernels.h"
#include "../thread_pool.h"

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef int16_t Shorts __attribute__((vector_size(LANES * 2)));

/* What is known of a product of codes and inputs, which are from -127 to 127:
 *   SHORT_SUMS    Half of a span's products add up to an int16, once the zero point is subtracted.
 *   SHORT_PAIRS   The codes are unsigned, and two adjacent products add up to an int16.
 *   SIGNED_CODES  The codes may be any int8. */
typedef enum { SHORT_SUMS, SHORT_PAIRS, SIGNED_CODES } CodeRange;

#ifdef EMULATED /* an emulated instruction is long, and inlining every one takes many minutes */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* given a count, Clang unrolls a loop before inlining makes its bound constant */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#endif
#define NOINLINE static __attribute__((noinline))

/* Code between these two macros may use the named CPU features, whatever the compiler's flags. */
#define PRAGMA(text) _Pragma(#text)
#if defined(EMULATED)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
