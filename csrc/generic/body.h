/* The kernels, written once against what each instruction set's file defines:
 *
 *   LINEAR_ROWS x LINEAR_VECTORS        accumulators of a matrix tile (at most 12 rows)
 *   ATTENTION_ROWS x ATTENTION_VECTORS  accumulators of an attention tile (at most 6 x 4)
 *   multiply_add, maximum, any_greater, load_halves, to_halves, load_bfloats
 *   load_pairs   LANES pairs of int8, widened to pairs of int16
 *   dot_pairs    adds to each int32 lane the dot product of two pairs of int16
 *
 * Every sum runs in an order fixed by the shapes of one row, never by the tile that the row
 * falls in or by the thread that takes it. That is what makes results independent of the batch. */
#include "vectors.h"

#ifndef SPLIT_SUMS /* else the instruction set has its own form for what `dot_pairs` adds to */
typedef Ints Sums;
INLINE Ints joined(Sums sums) { return sums; }
#endif

#include "attention.h"
#include "full_attention.h"
#include "linear.h"
#include "logits.h"
#include "rows.h"

#define KERNEL_TABLE(name, supported) \
    {name, supported, linear, normalise, rotate, store, attend, attend_all, log_sum_exp, top_k, sample}
