/* Matrix products. Inputs are first laid out as [band][chunk][row in band][CHUNK]: floats, or
 * int16 with a scale for each row and group. A task is one strip of the weights against one band
 * of rows. It walks the strip once, a group at a time, with its totals in the first-level cache. */

#define BAND_ROWS 72
#define PREFETCH_BYTES 4096
/* A tile of few rows has the registers to span a whole strip. */
#define STRIP_VECTORS (STRIP / LANES)
#define IS_WIDE(rows) ((rows) * STRIP_VECTORS <= 8 && (rows) <= 2)
#define TILE_VECTORS(rows) (IS_WIDE(rows) ? STRIP_VECTORS : LINEAR_VECTORS)

typedef struct {
    const Linear *op;
    int rows, bands;
    char *inputs;
    float *scales, *sums; /* [band][group][row in band]; int4's zero points multiply the sums */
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
        float scale = 0, inverse = 0;
        Ints sums = {0};
        if (matrix->format != FLOAT32) {
            Floats peaks = splat(0), poison = splat(0);
            for (int i = first; i < smaller(first + group, width); i += LANES) {
                Floats values = load_some(x + i, width - i, 0);
                peaks = maximum(peaks, magnitude(values));
                poison = multiply_add(values, splat(0), poison); /* NaN must reach the output */
            }
            float peak = greater(max_lanes(peaks), 1e-30f);
            scale = peak * (1.f / 32767) + sum_lanes(poison);
            inverse = 32767 / peak;
        }
        for (unsigned i = first; i < (unsigned)(first + group); i += LANES) {
            Floats values = (int)i < width ? load_some(x + i, width - (int)i, 0) : splat(0);
            size_t at = origin + (size_t)(i / CHUNK) * height * CHUNK + i % CHUNK;
            if (matrix->format != FLOAT32) {
                Ints rounded = nearest(values * inverse);
                sums += rounded;
                save_shorts((int16_t *)product->inputs + at, rounded);
            } else {
                save((float *)product->inputs + at, values);
            }
        }
        size_t place = band_groups + index * height + within;
        product->scales[place] = scale;
        if (matrix->format == INT4) /* the factor undoes the place of a zero point's bits */
            product->sums[place] = -0x1p-18f * sum_lanes(__builtin_convertvector(sums, Floats));
    }
}

/* One group of the weights against a few rows. */
typedef struct {
    float *totals; /* [rows][STRIP] */
    const char *weights, *inputs;
    const float *input_scales, *input_sums;
    const char *prefetch; /* the tiles of a group share the job of fetching a later one */
    int prefetch_step, chunks, chunk_stride, column;
} Tile;

typedef Sums TileSums[LINEAR_ROWS][STRIP_VECTORS];

INLINE void add_products(TileSums sums, const Ints *columns, const int16_t *inputs, const int rows) {
    const int vectors = TILE_VECTORS(rows);
    UNROLL for (int r = 0; r < rows; r++) {
        int32_t pair;
        memcpy(&pair, inputs + r * CHUNK, sizeof pair);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = dot_pairs(sums[r][v], columns[v], pair + (Ints){0});
    }
}

INLINE void integer_tile(const Tile *tile, const int rows, const Format format) {
    const int vectors = TILE_VECTORS(rows);
    TileSums sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Sums){0};

    const char *weights = tile->weights + tile->column * (format == INT4 ? 4 : 2);
    const char *prefetch = tile->prefetch;
    Ints columns[STRIP_VECTORS];
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const int16_t *inputs = (const int16_t *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; format == INT8 && i < CHUNK; i += 2, weights += STRIP * 2) {
            __builtin_prefetch(prefetch);
            prefetch += tile->prefetch_step;
            UNROLL for (int v = 0; v < vectors; v++)
                columns[v] = load_pairs((const int8_t *)weights + v * LANES * 2);
            add_products(sums, columns, inputs + i, rows);
        }
        for (int i = 0; format == INT4 && i < CHUNK; i += 8, weights += STRIP * 4) {
            UNROLL for (int nibble = 0; nibble < 4; nibble++) {
                if (nibble % 2) __builtin_prefetch(prefetch), prefetch += tile->prefetch_step;
                /* Holding the words from one nibble to the next would take the sums' registers. */
                if (rows > 1) __asm__("" : "+r"(weights));
                UNROLL for (int v = 0; v < vectors; v++) {
                    Bits words;
                    memcpy(&words, weights + v * LANES * 4, sizeof words);
                    columns[v] = (Ints)(words >> 4 * nibble & 0x000F000F);
                }
                add_products(sums, columns, inputs + i + 2 * nibble, rows);
            }
        }
    }

    int weight_bytes = tile->chunks * CHUNK * STRIP / (format == INT4 ? 2 : 1);
    const uint16_t *halves = (const uint16_t *)(tile->weights + weight_bytes) + tile->column;
    float *totals = tile->totals + tile->column;
    const float *input_scales = tile->input_scales, *input_sums = tile->input_sums;
    UNROLL for (int v = 0; v < vectors; v++) {
        Floats scales = load_bfloats(halves + v * LANES);
        Floats zeros = __builtin_convertvector((Ints)scales & 63 << 16, Floats);
        if (format == INT4) scales = (Floats)(((Bits)scales >> 22 << 18) + GRID_BIAS);
        UNROLL for (int r = 0; r < rows; r++) {
            float *total = totals + r * STRIP + v * LANES;
            Floats sum = __builtin_convertvector(joined(sums[r][v]), Floats);
            if (format == INT4) sum = multiply_add(zeros, splat(input_sums[r]), sum);
            save(total, multiply_add(sum, scales * input_scales[r], load(total)));
        }
    }
}

INLINE void float_tile(const Tile *tile, const int rows) {
    const int vectors = TILE_VECTORS(rows);
    Floats sums[LINEAR_ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);

    const float *weights = (const float *)tile->weights + tile->column;
    const char *prefetch = tile->prefetch;
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const float *inputs = (const float *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; i < CHUNK; i++, weights += STRIP) {
            __builtin_prefetch(prefetch);
            __builtin_prefetch(prefetch + 64);
            prefetch += tile->prefetch_step;
            Floats columns[STRIP_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) columns[v] = load(weights + v * LANES);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[r][v] = multiply_add(columns[v], splat(inputs[r * CHUNK + i]), sums[r][v]);
        }
    }

    float *totals = tile->totals + tile->column;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *total = totals + r * STRIP + v * LANES;
            save(total, load(total) + sums[r][v]);
        }
}

/* A constant row count lets the compiler keep a tile's sums in registers. */
#define TILE_CASE(count)                                                      \
    case count:                                                               \
        if (count > LINEAR_ROWS) break;                                       \
        if (format == FLOAT32) float_tile(tile, smaller(count, LINEAR_ROWS)); \
        else integer_tile(tile, smaller(count, LINEAR_ROWS), format);         \
        break;

INLINE void run_tile(const Tile *tile, int rows, const Format format) {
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

INLINE void multiply_strip(const Product *product, int task, const Format format) {
    const Matrix *matrix = &product->op->matrix;
    int strip = task / product->bands, band = task % product->bands;
    int height = band_height(product, band), input_bytes = format == FLOAT32 ? 4 : 2;
    size_t band_groups = (size_t)band * BAND_ROWS * matrix->groups;

    _Alignas(64) float totals[BAND_ROWS * STRIP];
    for (int i = 0; i < height * STRIP; i += LANES) save(totals + i, splat(0));

    int row_tiles = divide_up(height, LINEAR_ROWS), tile_rows = divide_up(height, row_tiles);
    int tiles = row_tiles * (STRIP_VECTORS / TILE_VECTORS(tile_rows));
    /* How often a tile prefetches, and so how far the tiles together must get each time. */
    int turns = matrix->group / (format == INT4 ? 4 : format == INT8 ? 2 : 1);
    Tile tile = {.chunks = matrix->group / CHUNK, .chunk_stride = height * CHUNK};
    tile.prefetch_step = divide_up(format == FLOAT32 ? STRIP * 4 : STRIP * 2, tiles);

    for (int group = 0; group < matrix->groups; group++) {
        size_t first_scale = band_groups + (size_t)group * height;
        tile.weights = group_at(matrix, strip, group);
        tile.prefetch = tile.weights + PREFETCH_BYTES;
        __builtin_prefetch(tile.prefetch + group_bytes(matrix) - 64);
        for (int row = 0; row < height; row += tile_rows) {
            tile.totals = totals + row * STRIP;
            tile.inputs =
                product->inputs + (first_scale * matrix->group + row * CHUNK) * input_bytes;
            tile.input_scales = product->scales + first_scale + row;
            tile.input_sums = product->sums + first_scale + row;
            int rows = smaller(tile_rows, height - row);
            for (tile.column = 0; tile.column < STRIP; tile.column += TILE_VECTORS(rows) * LANES) {
                run_tile(&tile, rows, format);
                tile.prefetch += turns * tile.prefetch_step;
            }
        }
    }
    for (int row = 0; row < height; row++)
        finish_row(product->op, band * BAND_ROWS + row, strip, totals + row * STRIP);
}

static void float_task(const void *product, int task) { multiply_strip(product, task, FLOAT32); }
static void int8_task(const void *product, int task) { multiply_strip(product, task, INT8); }
static void int4_task(const void *product, int task) { multiply_strip(product, task, INT4); }

static void linear(const Linear *op, int rows, void *scratch) {
    static const TaskFunction tasks[] = {[FLOAT32] = float_task, int8_task, int4_task};
    size_t groups = (size_t)rows * op->matrix.groups;
    float *scales = (float *)scratch + groups * op->matrix.group;
    Product product = {op, rows, divide_up(rows, BAND_ROWS), scratch, scales, scales + groups};
    for_each_row(lay_out_row, &product, rows);
    pool_run(tasks[op->matrix.format], &product, op->matrix.strips * product.bands);
}
