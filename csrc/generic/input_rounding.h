/* Rounds a product's inputs to int8, with a scale for each row and span. */

typedef struct {
    float scale;
    float sum;     /* of the rounded inputs, times the scale, for the weights' offsets */
    int32_t start; /* what cancels the zero point in the span's integer sum */
} InputSpan;

#include "input_transform.h"

/* One row's inputs for one slab. A band holds these as [slab][row in band]. */
typedef struct {
    int8_t values[SLAB_SIZE];
    InputSpan spans[SLAB_CHUNKS * 2];
} ByteInputs;

_Static_assert(sizeof(ByteInputs) <= SLAB_SIZE * sizeof(float) &&
                   sizeof(ByteInputs) <= MIN_INPUT_BYTES,
               "input_bytes must allow for every slab");

INLINE int count_chunks(const PackedMatrix *matrix) {
    return matrix->num_groups * (matrix->group_size / CHUNK);
}

/* With SHORT_SUMS, a lane is two int16 sums: one for the first half of each quad, and one for the
 * second. */
INLINE int32_t compute_start(float first_sum, float second_sum, CodeForm form) {
    int first = -form.zero_point * (int)first_sum, second = -form.zero_point * (int)second_sum;
    if (form.range != SHORT_SUMS) return first + second;
    return (int32_t)((uint16_t)first | (uint32_t)second << 16);
}

/* Rounds a slab of one row. Each stage has its own loop, so that the CPU can overlap its spans. */
INLINE void round_slab(ByteInputs *out, const float *x, CodeForm form, const int span_size,
                       const bool limits_pairs) {
    const int num_spans = SLAB_SIZE / span_size;
    float abs_maxes[SLAB_CHUNKS * 2], inverses[SLAB_CHUNKS * 2];
    for (int s = 0; s < num_spans; s++) {
        Floats abs_max = empty_range().abs_max;
        UNROLL for (int i = 0; i < span_size; i += LANES) {
            Floats values = load(x + s * span_size + i);
            abs_max = maximum(abs_max, absolute(values));
            if (limits_pairs) abs_max = maximum(abs_max, absolute(values + swap_lanes(values, 1)));
        }
        abs_maxes[s] = max_lanes(abs_max);
    }
    for (int s = 0; s < num_spans; s++) inverses[s] = 127 / abs_maxes[s];

    Quad quad_sums[SLAB_CHUNKS * 2];
    for (int s = 0; s < num_spans; s++) {
        Floats sums = splat(0);
        UNROLL for (int i = 0; i < span_size; i += LANES) {
            Floats shifted = load(x + s * span_size + i) * inverses[s] + ROUNDING_MAGIC;
            store_low_bytes(out->values + s * span_size + i, (Ints)shifted);
            sums += shifted - ROUNDING_MAGIC;
        }
        quad_sums[s] = sum_quads(sums);
    }

    for (int s = 0; s < num_spans; s++) {
        float first = quad_sums[s][0] + quad_sums[s][1], second = quad_sums[s][2] + quad_sums[s][3];
        /* If an input is not finite, the sum is NaN, and the scale carries that to the output. */
        float sum = first + second, scale = abs_maxes[s] * (1.f / 127) + sum * 0;
        if (sum != sum) first = second = 0;
        out->spans[s] = (InputSpan){scale, sum * scale, compute_start(first, second, form)};
    }
}

static void pack_byte_inputs(const Product *product, int row) {
    const PackedMatrix *matrix = product->matrix;
    CodeForm form = choose_code_form(matrix);
    int num_slabs = ceil_div(count_chunks(matrix), SLAB_CHUNKS), width = product->x.width;
    int height = band_height(product, row / BAND_ROWS), band_row = row % BAND_ROWS;
    ByteInputs *out = (ByteInputs *)product->inputs + (size_t)(row - band_row) * num_slabs;
    out += band_row;
    for (int slab = 0; slab < num_slabs; slab++, out += height) {
        int first = min_int(slab * SLAB_SIZE, width);
        const float *x = row_at(product->x, row) + first;
        _Alignas(64) float padded[SLAB_SIZE];
        int count = width - first;
        if (matrix->column_scales)
            count = transform_inputs(padded, SLAB_SIZE, matrix, x - first, width, slab * SLAB_SIZE);
        else if (count < SLAB_SIZE) memcpy(padded, x, count * sizeof *x);
        if (count < SLAB_SIZE) memset(padded + count, 0, (SLAB_SIZE - count) * sizeof *x);
        if (count < SLAB_SIZE || matrix->column_scales) x = padded;

        if (spans_per_chunk(&matrix->scheme) == 2) round_slab(out, x, form, CHUNK / 2, false);
        else if (limits_input_pairs(matrix)) round_slab(out, x, form, CHUNK, true);
        else round_slab(out, x, form, CHUNK, false);
    }
}
