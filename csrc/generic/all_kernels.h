/* The kernels, written once in terms of what each instruction set's file defines:
 *
 *   LINEAR_ROWS x LINEAR_VECTORS        accumulators of a matrix tile (at most 12 rows)
 *   ATTENTION_ROWS x ATTENTION_VECTORS  accumulators of an attention tile (at most 6 x 4)
 *   multiply_add, maximum, any_greater, load_halves, to_halves, load_bfloats
 *   load_pairs   loads LANES pairs of int8, widened to pairs of int16
 *   dot_pairs    adds to each int32 lane the dot product of two pairs of int16
 *
 * The order of every sum depends only on the shapes of one row, and never on the tile that the
 * row falls in or the thread that computes it. That is what makes results batch-invariant. */
#include "vectors.h"

#ifndef SPLIT_SUMS /* otherwise the instruction set defines its own accumulator */
typedef Ints Sums;
INLINE Ints finish_sums(Sums sums) { return sums; }
#endif

INLINE Floats sums_to_floats(Sums sums) {
    return __builtin_convertvector(finish_sums(sums), Floats);
}

#include "paged_attention.h"
#include "encoder_attention.h"
#include "linear.h"
#include "sampling.h"
#include "row_operations.h"

#define KERNEL_TABLE(name, is_supported)                                                         \
    {name, is_supported, linear, norm, apply_rope, write_kv, paged_attention, encoder_attention, \
     logsumexp, top_k, sample}
