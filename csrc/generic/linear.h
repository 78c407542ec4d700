/* Matrix products. Inputs are first laid out as [band][chunk][row in band][CHUNK]: floats, or
 * int16 with a scale for each row and group. A task is one strip of the weights against one band
 * of rows. It walks the strip once, a group at a time, with its totals in the first-level cache. */

#define BAND_ROWS 72
#define PREFETCH_BYTES 4096
#define TILE_COLUMNS (LINEAR_VECTORS * LANES)

typedef struct {
    const Linear *op;
    int rows, bands;
    char *inputs;
    float *scales; /* [band][group][row in band] */
} Product;

INLINE int band_height(const Product *product, int band) {
    return smaller(BAND_ROWS, product->rows - band * BAND_ROWS);
}

static void lay_out_row(const void *context, int row) {
    const Product *product = context;
    const Matrix *matrix = &product->op->matrix;
    const float *x = row_at(product->op->x, row);
    int width = product->op->x.width, group = matrix->group;
    int height = band_height(product, row / BAND_ROWS), within = row % BAND_ROWS;
    size_t band_groups = (size_t)(row - within) * matrix->groups;
    size_t origin = band_groups * group + (size_t)within * CHUNK;

    for (int index = 0, first = 0; index < matrix->groups; index++, first += group) {
        float inverse = 0;
        if (matrix->quantized) {
            Floats peaks = splat(0), poison = splat(0);
            for (int i = first; i < smaller(first + group, width); i += LANES) {
                Floats values = load_some(x + i, width - i, 0);
                peaks = maximum(peaks, magnitude(values));
                poison = multiply_add(values, splat(0), poison); /* NaN must reach the output */
            }
            float peak = greater(max_lanes(peaks), 1e-30f);
            product->scales[band_groups + index * height + within] =
                peak * (1.f / 32767) + sum_lanes(poison);
            inverse = 32767 / peak;
        }
        for (unsigned i = first; i < (unsigned)(first + group); i += LANES) {
            Floats values = (int)i < width ? load_some(x + i, width - (int)i, 0) : splat(0);
            size_t at = origin + (size_t)(i / CHUNK) * height * CHUNK + i % CHUNK;
            if (matrix->quantized) {
                Shorts levels = __builtin_convertvector(nearest(values * inverse), Shorts);
                memcpy((int16_t *)product->inputs + at, &levels, sizeof levels);
            } else {
                save((float *)product->inputs + at, values);
            }
        }
    }
}

/* One group of the weights against a few rows. */
typedef struct {
    float *totals; /* [rows][STRIP] */
    const char *weights, *inputs;
    const float *input_scales;
    const char *prefetch; /* the tiles of a group share the job of fetching a later one */
    int prefetch_step, chunks, chunk_stride, column;
} Tile;

INLINE void int8_tile(const Tile *tile, const int rows) {
    Ints sums[LINEAR_ROWS][LINEAR_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < LINEAR_VECTORS; v++) sums[r][v] = (Ints){0};

    const int8_t *weights = (const int8_t *)tile->weights + tile->column * 2;
    const char *prefetch = tile->prefetch;
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const int16_t *inputs = (const int16_t *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; i < CHUNK; i += 2, weights += STRIP * 2) {
            __builtin_prefetch(prefetch);
            prefetch += tile->prefetch_step;
            Ints columns[LINEAR_VECTORS];
            UNROLL for (int v = 0; v < LINEAR_VECTORS; v++)
                columns[v] = load_pairs(weights + v * LANES * 2);
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t pair;
                memcpy(&pair, inputs + r * CHUNK + i, sizeof pair);
                UNROLL for (int v = 0; v < LINEAR_VECTORS; v++)
                    sums[r][v] = dot_pairs(sums[r][v], columns[v], pair + (Ints){0});
            }
        }
    }

    /* The walk has ended on this tile's first scale: both take two bytes a column. */
    float *totals = tile->totals + tile->column;
    const float *input_scales = tile->input_scales;
    UNROLL for (int v = 0; v < LINEAR_VECTORS; v++) {
        Floats scales = load_bfloats((const uint16_t *)weights + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            float *total = totals + r * STRIP + v * LANES;
            Floats sum = __builtin_convertvector(sums[r][v], Floats);
            save(total, multiply_add(sum, scales * input_scales[r], load(total)));
        }
    }
}

INLINE void float_tile(const Tile *tile, const int rows) {
    Floats sums[LINEAR_ROWS][LINEAR_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < LINEAR_VECTORS; v++) sums[r][v] = splat(0);

    const float *weights = (const float *)tile->weights + tile->column;
    const char *prefetch = tile->prefetch;
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const float *inputs = (const float *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; i < CHUNK; i++, weights += STRIP) {
            __builtin_prefetch(prefetch);
            __builtin_prefetch(prefetch + 64);
            prefetch += tile->prefetch_step;
            Floats columns[LINEAR_VECTORS];
            UNROLL for (int v = 0; v < LINEAR_VECTORS; v++) columns[v] = load(weights + v * LANES);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < LINEAR_VECTORS; v++)
                    sums[r][v] = multiply_add(columns[v], splat(inputs[r * CHUNK + i]), sums[r][v]);
        }
    }

    float *totals = tile->totals + tile->column;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < LINEAR_VECTORS; v++) {
            float *total = totals + r * STRIP + v * LANES;
            save(total, load(total) + sums[r][v]);
        }
}

/* A constant row count lets the compiler keep a tile's sums in registers. */
#define TILE_CASE(count)                                                \
    case count:                                                         \
        if (count > LINEAR_ROWS) break;                                 \
        if (quantized) int8_tile(tile, smaller(count, LINEAR_ROWS));    \
        else float_tile(tile, smaller(count, LINEAR_ROWS));             \
        break;

INLINE void run_tile(const Tile *tile, int rows, const bool quantized) {
    switch (rows) {
        TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
        TILE_CASE(7) TILE_CASE(8) TILE_CASE(9) TILE_CASE(10) TILE_CASE(11) TILE_CASE(12)
    }
}

INLINE void finish_row(const Linear *op, int row, int strip, float *totals) {
    if (op->bias)
        for (int i = 0; i < STRIP; i += LANES)
            save(totals + i, load(totals + i) + load(op->bias + strip * STRIP + i));
    int outputs = strip_outputs(op->activation), first = strip * outputs;
    int count = smaller(outputs, op->out.width - first);
    for (int i = 0; i < count; i += LANES) {
        Floats result = load(totals + i);
        if (op->activation == GATED) result = silu(result) * load(totals + STRIP / 2 + i);
        if (op->activation == GATED_GELU) result = tanh_gelu(result) * load(totals + STRIP / 2 + i);
        if (op->activation == GELU) result = gelu(result);
        if (op->residual.data)
            result += load_some(row_at(op->residual, row) + first + i, count - i, 0);
        save_some(row_at(op->out, row) + first + i, result, count - i);
    }
}

INLINE void multiply_strip(const Product *product, int task, const bool quantized) {
    const Matrix *matrix = &product->op->matrix;
    int strip = task / product->bands, band = task % product->bands;
    int height = band_height(product, band), input_bytes = quantized ? 2 : 4;
    size_t band_groups = (size_t)band * BAND_ROWS * matrix->groups;

    _Alignas(64) float totals[BAND_ROWS * STRIP];
    for (int i = 0; i < height * STRIP; i += LANES) save(totals + i, splat(0));

    int row_tiles = divide_up(height, LINEAR_ROWS), tile_rows = divide_up(height, row_tiles);
    int tiles = row_tiles * (STRIP / TILE_COLUMNS);
    int turns = quantized ? matrix->group / 2 : matrix->group; /* of a tile's inner loop */
    Tile tile = {.chunks = matrix->group / CHUNK, .chunk_stride = height * CHUNK};
    tile.prefetch_step = divide_up(quantized ? STRIP * 2 : STRIP * 4, tiles);

    for (int group = 0; group < matrix->groups; group++) {
        size_t first_scale = band_groups + (size_t)group * height;
        tile.weights = group_at(matrix, strip, group);
        tile.prefetch = tile.weights + PREFETCH_BYTES;
        __builtin_prefetch(tile.prefetch + matrix->group * STRIP);
        for (int row = 0; row < height; row += tile_rows) {
            tile.totals = totals + row * STRIP;
            tile.inputs =
                product->inputs + (first_scale * matrix->group + row * CHUNK) * input_bytes;
            tile.input_scales = product->scales + first_scale + row;
            for (tile.column = 0; tile.column < STRIP; tile.column += TILE_COLUMNS) {
                run_tile(&tile, smaller(tile_rows, height - row), quantized);
                tile.prefetch += turns * tile.prefetch_step;
            }
        }
    }
    for (int row = 0; row < height; row++)
        finish_row(product->op, band * BAND_ROWS + row, strip, totals + row * STRIP);
}

static void int8_task(const void *product, int task) { multiply_strip(product, task, true); }
static void float_task(const void *product, int task) { multiply_strip(product, task, false); }

static void linear(const Linear *op, int rows, void *scratch) {
    size_t inputs = (size_t)rows * op->matrix.groups * op->matrix.group;
    Product product = {op, rows, divide_up(rows, BAND_ROWS), scratch, (float *)scratch + inputs};
    for_each_row(lay_out_row, &product, rows);
    pool_run(op->matrix.quantized ? int8_task : float_task, &product,
             op->matrix.strips * product.bands);
}
