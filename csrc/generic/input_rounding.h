/* Rounds a product's inputs to int8, with a scale for each row and span. */

typedef struct {
    float scale;
    float sum;     /* of the rounded inputs, times the scale, for the weights' offsets */
    int32_t start; /* what cancels the zero point in the span's integer sum */
} InputSpan;

#include "input_transform.h"

/* One row's inputs for one slab. A band holds these as [slab][row in band]. */
typedef struct {
    int8_t values[SLAB_CHUNKS * CHUNK];
    InputSpan spans[SLAB_CHUNKS * 2];
} ByteInputs;

_Static_assert(sizeof(ByteInputs) <= SLAB_CHUNKS * CHUNK * sizeof(float) &&
                   sizeof(ByteInputs) <= MIN_INPUT_BYTES,
               "input_bytes must allow for every slab");

INLINE int count_chunks(const PackedMatrix *matrix) {
    return matrix->num_groups * (matrix->group_size / CHUNK);
}

/* With SHORT_SUMS, a lane is two int16 sums: one for the first half of each quad, and one for the
 * second. */
INLINE int32_t compute_start(Quad input_sums, CodeForm form) {
    int first = -form.zero_point * (int)(input_sums[0] + input_sums[1]);
    int second = -form.zero_point * (int)(input_sums[2] + input_sums[3]);
    if (form.range != SHORT_SUMS) return first + second;
    return (int32_t)((uint16_t)first | (uint32_t)second << 16);
}

INLINE Floats add_neighbors(Floats x) {
    Floats neighbors = x;
    UNROLL for (int lane = 0; lane < LANES; lane++) neighbors[lane] = x[lane ^ 1];
    return x + neighbors;
}

/* Rounds a slab of one row, of which `count` inputs exist. The rest are zeros. */
INLINE void round_slab(ByteInputs *out, const float *x, ptrdiff_t count, CodeForm form,
                       const int span_size, const bool limits_pairs) {
    for (ptrdiff_t s = 0; s < SLAB_CHUNKS * CHUNK / span_size; s++) {
        Floats values[CHUNK / LANES];
        ValueRange range = empty_range();
        UNROLL for (int v = 0; v < span_size / LANES; v++) {
            ptrdiff_t i = s * span_size + v * LANES;
            values[v] = i < count ? load_partial(x + i, (int)(count - i), 0) : splat(0);
            extend_range(&range, values[v]);
            if (limits_pairs)
                range.abs_max = maximum(range.abs_max, absolute(add_neighbors(values[v])));
        }
        float abs_max = max_lanes(range.abs_max), inverse = 127 / abs_max;
        Floats sums = range.nan_probe;
        UNROLL for (int v = 0; v < span_size / LANES; v++) {
            Floats shifted = values[v] * inverse + ROUNDING_MAGIC;
            store_low_bytes(out->values + s * span_size + v * LANES, (Ints)shifted);
            sums += shifted - ROUNDING_MAGIC;
        }
        /* If an input is not finite, the sum is NaN, and the scale carries that to the output. */
        float sum = sum_lanes(sums), scale = abs_max * (1.f / 127) + sum * 0;
        out->spans[s].scale = scale;
        out->spans[s].sum = sum * scale;
        out->spans[s].start = sum == sum ? compute_start(sum_quads(sums), form) : 0;
    }
}

static void pack_byte_inputs(const Product *product, int row) {
    const Scheme *scheme = &product->matrix->scheme;
    CodeForm form = choose_code_form(product->matrix);
    int num_slabs = ceil_div(count_chunks(product->matrix), SLAB_CHUNKS), width = product->x.width;
    int height = band_height(product, row / BAND_ROWS), band_row = row % BAND_ROWS;
    ByteInputs *out = (ByteInputs *)product->inputs + (size_t)(row - band_row) * num_slabs;
    out += band_row;
    for (int slab = 0; slab < num_slabs; slab++, out += height) {
        int first = min_int(slab * SLAB_CHUNKS * CHUNK, width);
        const float *x = row_at(product->x, row) + first;
        _Alignas(64) float transformed[SLAB_CHUNKS * CHUNK];
        int count = width - first;
        if (product->matrix->column_scales) {
            count = transform_inputs(transformed, SLAB_CHUNKS * CHUNK, product->matrix, x - first,
                                     width, slab * SLAB_CHUNKS * CHUNK);
            x = transformed;
        }
        if (spans_per_chunk(scheme) == 2) round_slab(out, x, count, form, CHUNK / 2, false);
        else round_slab(out, x, count, form, CHUNK, limits_input_pairs(product->matrix));
    }
}
