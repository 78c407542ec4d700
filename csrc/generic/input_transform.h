/* The transform of a row of inputs for a matrix that has column scales. weights.h defines it, and
 * packing.c applies its inverse to the weights. Every instruction set gives the same bits. */

/* Scales and rotates a block of `size` inputs, of which `count` exist. The rest are zeros. */
INLINE void transform_block(float *out, const float *x, const float *scales, int count,
                            const int size) {
    Floats values[ROTATION_SIZE / LANES];
    UNROLL for (int v = 0; v < size / LANES; v++) {
        int i = v * LANES;
        values[v] = i < count ? load_partial(x + i, count - i, 0) * load(scales + i) : splat(0);
        values[v] = hadamard_lanes(values[v]);
    }
    UNROLL for (int distance = 1; distance < size / LANES; distance *= 2)
        UNROLL for (int v = 0; v < size / LANES; v++) {
            if (v & distance) continue;
            Floats low = values[v], high = values[v + distance];
            values[v] = low + high, values[v + distance] = low - high;
        }
    UNROLL for (int v = 0; v < size / LANES; v++) store(out + v * LANES, values[v]);
}

/* Transforms up to `capacity` inputs of a row, from input `first` on, and returns their number,
 * which includes the matrix's padding. `capacity` and `first` are multiples of ROTATION_SIZE. */
NOINLINE int transform_inputs(float *out, int capacity, const PackedMatrix *matrix,
                              const float *row, int width, int first) {
    int total = min_int(capacity, padded_inputs(matrix) - first);
    for (int i = first; i < first + total; i += ROTATION_SIZE, out += ROTATION_SIZE) {
        const float *x = row + min_int(i, width), *scales = matrix->column_scales + i;
        if (width - i >= ROTATION_SIZE)
            transform_block(out, x, scales, ROTATION_SIZE, ROTATION_SIZE);
        else if (rotation_size_at(matrix, i) == CHUNK)
            transform_block(out, x, scales, width - i, CHUNK);
        else transform_block(out, x, scales, width - i, ROTATION_SIZE);
    }
    return total;
}
