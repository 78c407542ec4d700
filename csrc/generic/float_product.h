/* The product with a float32 matrix. Inputs are packed as [band][chunk][row in band][CHUNK]. */

static void pack_float_inputs(const Product *product, int row) {
    const float *x = row_at(product->x, row);
    int width = product->x.width, padded_width = padded_inputs(product->matrix);
    int height = band_height(product, row / BAND_ROWS), band_row = row % BAND_ROWS;
    float *out = (float *)product->inputs + (size_t)(row - band_row) * padded_width;
    for (int i = 0; i < padded_width; i += LANES) {
        Floats values = i < width ? load_partial(x + i, width - i, 0) : splat(0);
        store(out + ((size_t)(i / CHUNK) * height + band_row) * CHUNK + i % CHUNK, values);
    }
}

/* A register tile: one group of the weights times a few rows. */
typedef struct {
    float *float_accumulators; /* [num_rows][PANEL_WIDTH] */
    const char *weights, *inputs;
    const char *prefetch; /* a group's tiles each prefetch a part of a later group */
    int prefetch_step, num_chunks, chunk_stride, column;
} Tile;

INLINE void float_tile(const Tile *tile, const int num_rows) {
    const int num_vectors = TILE_VECTORS(num_rows);
    Floats group_sums[LINEAR_ROWS][PANEL_VECTORS];
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++) group_sums[r][v] = splat(0);

    const float *weights = (const float *)tile->weights + tile->column;
    const char *prefetch = tile->prefetch;
    for (int chunk = 0; chunk < tile->num_chunks; chunk++) {
        const float *inputs = (const float *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; i < CHUNK; i++, weights += PANEL_WIDTH) {
            __builtin_prefetch(prefetch);
            __builtin_prefetch(prefetch + 64);
            prefetch += tile->prefetch_step;
            Floats weight_columns[PANEL_VECTORS];
            UNROLL for (int v = 0; v < num_vectors; v++)
                weight_columns[v] = load(weights + v * LANES);
            UNROLL for (int r = 0; r < num_rows; r++)
                UNROLL for (int v = 0; v < num_vectors; v++)
                    group_sums[r][v] = multiply_add(weight_columns[v], splat(inputs[r * CHUNK + i]),
                                                    group_sums[r][v]);
        }
    }

    float *float_accumulators = tile->float_accumulators + tile->column;
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++) {
            float *accumulator = float_accumulators + r * PANEL_WIDTH + v * LANES;
            store(accumulator, load(accumulator) + group_sums[r][v]);
        }
}

/* A constant row count lets the compiler keep a tile's accumulators in registers. */
#define TILE_CASE(count)                                                          \
    case count:                                                                   \
        if (count <= LINEAR_ROWS) float_tile(tile, min_int(count, LINEAR_ROWS));  \
        break;

INLINE void run_tile(const Tile *tile, int num_rows) {
    switch (num_rows) {
        TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
        TILE_CASE(7) TILE_CASE(8) TILE_CASE(9) TILE_CASE(10) TILE_CASE(11) TILE_CASE(12)
    }
}

static void multiply_float32(const Product *product, int panel, int band, float *accumulators) {
    const PackedMatrix *matrix = product->matrix;
    int height = band_height(product, band), group_size = matrix->group_size;
    const float *inputs =
        (const float *)product->inputs + (size_t)band * BAND_ROWS * padded_inputs(matrix);
    int num_row_tiles = ceil_div(height, LINEAR_ROWS), tile_rows = ceil_div(height, num_row_tiles);
    int num_tiles = num_row_tiles * (PANEL_VECTORS / TILE_VECTORS(tile_rows));
    Tile tile = {.num_chunks = group_size / CHUNK, .chunk_stride = height * CHUNK};
    tile.prefetch_step = ceil_div(PANEL_WIDTH * 4, num_tiles);

    for (int group_index = 0; group_index < matrix->num_groups; group_index++) {
        tile.weights = group_at(matrix, panel, group_index);
        tile.prefetch = tile.weights + PREFETCH_BYTES;
        for (int row = 0; row < height; row += tile_rows) {
            tile.float_accumulators = accumulators + row * PANEL_WIDTH;
            tile.inputs = (const char *)(inputs + row * CHUNK);
            int num_rows = min_int(tile_rows, height - row);
            for (tile.column = 0; tile.column < PANEL_WIDTH;
                 tile.column += TILE_VECTORS(num_rows) * LANES) {
                run_tile(&tile, num_rows);
                tile.prefetch += group_size * tile.prefetch_step;
            }
        }
        inputs += height * group_size;
    }
}
