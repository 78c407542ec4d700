/* The kernels, written once in terms of what each instruction set's file defines:
 *
 *   LINEAR_ROWS x LINEAR_VECTORS        accumulators of a matrix tile (at most 12 rows)
 *   BYTE_ROWS x LINEAR_VECTORS          accumulators of a tile of bytes (at most 6 rows)
 *   ATTENTION_ROWS x ATTENTION_VECTORS  accumulators of an attention tile (at most 6 x 4)
 *   multiply_add, maximum, any_greater, load_halves, to_halves, load_bfloats
 *   load_pairs   loads LANES pairs of int8, widened to pairs of int16
 *   dot_pairs    adds to each int32 lane the dot product of two pairs of int16
 *   load_bytes   loads LANES of int8, widened to int32
 *   dot_quads    adds to each int32 lane the dot product of four codes and four int8 inputs
 *   SIGNED_CODE_BIAS  128 if dot_quads needs unsigned codes, and otherwise 0
 *   look_up_bytes     replaces each byte, from 0 to 15, with that byte of a table
 *
 * The order of every sum depends only on the shapes of one row, and never on the tile that the
 * row falls in or the thread that computes it. That is what makes results batch-invariant. */
#include "vectors.h"

#ifndef SPLIT_SUMS /* otherwise the instruction set defines its own accumulator */
typedef Ints Sums;
INLINE Ints finish_sums(Sums sums) { return sums; }
#endif

#ifndef RANGE_MATTERS /* otherwise a narrow range of codes has accumulators of another type */
#define RANGE_MATTERS false
#define finish_quads(sums, range) (sums)
#endif

#ifndef HAS_BYTE_SHIFTS /* otherwise this needs no mask */
INLINE Bits high_nibbles(Bits bytes) { return bytes >> 4 & 0x0F0F0F0F; }
#endif

#ifndef HAS_DOT_BY_LANE /* otherwise the instruction set needs no broadcast */
/* Multiplies each lane's codes by quad `q` of `values`. */
INLINE Ints dot_quad_at(Ints sums, Ints codes, const int8_t *values, const int q, CodeRange range) {
    int32_t quad;
    memcpy(&quad, values + 4 * q, sizeof quad);
    return dot_quads(sums, codes, quad + (Ints){0}, range);
}
#endif

/* An instruction set with a matrix instruction defines this to reorder each two quads of a slab,
 * and then multiplies slabs itself, in `multiply_in_blocks`. */
#ifndef HAS_BLOCK_PRODUCT
#define arrange_quads(quads) (void)0
#endif

INLINE Floats sums_to_floats(Sums sums) {
    return __builtin_convertvector(finish_sums(sums), Floats);
}

#include "kv_cache.h"
#include "attention_tile.h"
#include "paged_attention.h"
#include "encoder_attention.h"
#include "linear.h"
#include "sampling.h"
#include "row_operations.h"
#include "recurrent.h"

#define KERNEL_TABLE(name, is_supported)                                                       \
    {name, is_supported, linear, pack_expert_row, run_expert_tasks, multiply, softcap,         \
     causal_conv1d, recurrence, norm, apply_rope, write_kv, paged_attention,                   \
     encoder_attention, logsumexp, top_k, sample}
