/* Matrix products. The input rows are divided into bands, and first packed as
 * [band][chunk][row in band][CHUNK]: in float32, or in int16 with a scale for each row and group.
 * A task is one panel of the weights times one band. It reads the panel once, a group at a time,
 * and keeps its totals in the L1 cache. */

#define BAND_ROWS 72 /* input rows that one task multiplies */
#define PREFETCH_BYTES 4096
/* A tile with few rows has enough registers to span a whole panel. */
#define PANEL_VECTORS (PANEL_WIDTH / LANES)
#define IS_WIDE(rows) ((rows) * PANEL_VECTORS <= 8 && (rows) <= 2)
#define TILE_VECTORS(rows) (IS_WIDE(rows) ? PANEL_VECTORS : LINEAR_VECTORS)

typedef struct {
    const LinearOp *op;
    int rows, bands;
    char *inputs;
    /* Each is [band][group][row in band]. The sums are multiplied by int4's zero points. */
    float *scales, *sums;
} LinearJob;

INLINE int band_height(const LinearJob *job, int band) {
    return min_int(BAND_ROWS, job->rows - band * BAND_ROWS);
}

static void pack_input_row(const void *context, int row) {
    const LinearJob *job = context;
    const PackedMatrix *matrix = &job->op->matrix;
    const float *x = row_at(job->op->x, row);
    int width = job->op->x.width, group = matrix->group;
    int height = band_height(job, row / BAND_ROWS), band_row = row % BAND_ROWS;
    size_t band_groups = (size_t)(row - band_row) * matrix->groups;
    size_t origin = band_groups * group + (size_t)band_row * CHUNK;

    for (int index = 0, first = 0; index < matrix->groups; index++, first += group) {
        float scale = 0, inverse = 0;
        Ints sums = {0};
        if (matrix->format != FLOAT32) {
            ValueRange range = empty_range();
            for (int i = first; i < min_int(first + group, width); i += LANES)
                extend_range(&range, load_partial(x + i, width - i, 0));
            float abs_max = max_lanes(range.abs_max);
            scale = abs_max * (1.f / 32767) + sum_lanes(range.nan_probe);
            inverse = 32767 / abs_max;
        }
        for (unsigned i = first; i < (unsigned)(first + group); i += LANES) {
            Floats values = (int)i < width ? load_partial(x + i, width - (int)i, 0) : splat(0);
            size_t at = origin + (size_t)(i / CHUNK) * height * CHUNK + i % CHUNK;
            if (matrix->format != FLOAT32) {
                Ints rounded = round_to_int(values * inverse);
                sums += rounded;
                store_shorts((int16_t *)job->inputs + at, rounded);
            } else {
                store((float *)job->inputs + at, values);
            }
        }
        size_t scale_index = band_groups + index * height + band_row;
        job->scales[scale_index] = scale;
        if (matrix->format == INT4) /* a zero point is read as 2^18 times its value */
            job->sums[scale_index] = -0x1p-18f * sum_lanes(__builtin_convertvector(sums, Floats));
    }
}

/* A register tile: one group of the weights times a few rows. */
typedef struct {
    float *totals; /* [rows][PANEL_WIDTH] */
    const char *weights, *inputs;
    const float *input_scales, *input_sums;
    const char *prefetch; /* a group's tiles each prefetch a part of a later group */
    int prefetch_step, chunks, chunk_stride, column;
} Tile;

typedef Sums TileSums[LINEAR_ROWS][PANEL_VECTORS];

INLINE void add_products(TileSums sums, const Ints *columns, const int16_t *inputs,
                         const int rows) {
    const int vectors = TILE_VECTORS(rows);
    UNROLL for (int r = 0; r < rows; r++) {
        int32_t pair;
        memcpy(&pair, inputs + r * CHUNK, sizeof pair);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = dot_pairs(sums[r][v], columns[v], pair + (Ints){0});
    }
}

INLINE void integer_tile(const Tile *tile, const int rows, const WeightFormat format) {
    const int vectors = TILE_VECTORS(rows);
    TileSums sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Sums){0};

    const char *weights = tile->weights + tile->column * (format == INT4 ? 4 : 2);
    const char *prefetch = tile->prefetch;
    Ints columns[PANEL_VECTORS];
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const int16_t *inputs = (const int16_t *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; format == INT8 && i < CHUNK; i += 2, weights += PANEL_WIDTH * 2) {
            __builtin_prefetch(prefetch);
            prefetch += tile->prefetch_step;
            UNROLL for (int v = 0; v < vectors; v++)
                columns[v] = load_pairs((const int8_t *)weights + v * LANES * 2);
            add_products(sums, columns, inputs + i, rows);
        }
        for (int i = 0; format == INT4 && i < CHUNK; i += 8, weights += PANEL_WIDTH * 4) {
            UNROLL for (int nibble = 0; nibble < 4; nibble++) {
                if (nibble % 2) __builtin_prefetch(prefetch), prefetch += tile->prefetch_step;
                /* Force a reload: keeping the words would take registers from the sums. */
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

    int weight_bytes = tile->chunks * CHUNK * PANEL_WIDTH / (format == INT4 ? 2 : 1);
    const uint16_t *halves = (const uint16_t *)(tile->weights + weight_bytes) + tile->column;
    float *totals = tile->totals + tile->column;
    const float *input_scales = tile->input_scales, *input_sums = tile->input_sums;
    UNROLL for (int v = 0; v < vectors; v++) {
        Floats scales = load_bfloats(halves + v * LANES);
        Floats zeros = __builtin_convertvector((Ints)scales & 63 << 16, Floats);
        if (format == INT4) scales = (Floats)(((Bits)scales >> 22 << 18) + INT4_SCALE_BIAS);
        UNROLL for (int r = 0; r < rows; r++) {
            float *total = totals + r * PANEL_WIDTH + v * LANES;
            Floats sum = sums_to_floats(sums[r][v]);
            if (format == INT4) sum = multiply_add(zeros, splat(input_sums[r]), sum);
            store(total, multiply_add(sum, scales * input_scales[r], load(total)));
        }
    }
}

INLINE void float_tile(const Tile *tile, const int rows) {
    const int vectors = TILE_VECTORS(rows);
    Floats sums[LINEAR_ROWS][PANEL_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);

    const float *weights = (const float *)tile->weights + tile->column;
    const char *prefetch = tile->prefetch;
    for (int chunk = 0; chunk < tile->chunks; chunk++) {
        const float *inputs = (const float *)tile->inputs + chunk * tile->chunk_stride;
        for (int i = 0; i < CHUNK; i++, weights += PANEL_WIDTH) {
            __builtin_prefetch(prefetch);
            __builtin_prefetch(prefetch + 64);
            prefetch += tile->prefetch_step;
            Floats columns[PANEL_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) columns[v] = load(weights + v * LANES);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[r][v] = multiply_add(columns[v], splat(inputs[r * CHUNK + i]), sums[r][v]);
        }
    }

    float *totals = tile->totals + tile->column;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *total = totals + r * PANEL_WIDTH + v * LANES;
            store(total, load(total) + sums[r][v]);
        }
}

/* A constant row count lets the compiler keep a tile's sums in registers. */
#define TILE_CASE(count)                                                      \
    case count:                                                               \
        if (count > LINEAR_ROWS) break;                                       \
        if (format == FLOAT32) float_tile(tile, min_int(count, LINEAR_ROWS)); \
        else integer_tile(tile, min_int(count, LINEAR_ROWS), format);         \
        break;

INLINE void run_tile(const Tile *tile, int rows, const WeightFormat format) {
    switch (rows) {
        TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)
        TILE_CASE(7) TILE_CASE(8) TILE_CASE(9) TILE_CASE(10) TILE_CASE(11) TILE_CASE(12)
    }
}

/* Applies the bias, the activation and the residual to one row of a panel's totals. */
INLINE void finish_row(const LinearOp *op, int row, int panel, float *totals) {
    if (op->bias)
        for (int i = 0; i < PANEL_WIDTH; i += LANES)
            store(totals + i, load(totals + i) + load(op->bias + panel * PANEL_WIDTH + i));
    int outputs = panel_outputs(op->activation), first = panel * outputs;
    int count = min_int(outputs, op->out.width - first);
    for (int i = 0; i < count; i += LANES) {
        Floats result = load(totals + i);
        const float *up = totals + PANEL_WIDTH / 2 + i;
        if (op->activation == SILU_AND_MUL) result = silu(result) * load(up);
        if (op->activation == GELU_TANH_AND_MUL) result = tanh_gelu(result) * load(up);
        if (op->activation == GELU) result = gelu(result);
        if (op->residual.data)
            result += load_partial(row_at(op->residual, row) + first + i, count - i, 0);
        store_partial(row_at(op->out, row) + first + i, result, count - i);
    }
}

INLINE void multiply_panel(const LinearJob *job, int task, const WeightFormat format) {
    const PackedMatrix *matrix = &job->op->matrix;
    int panel = task / job->bands, band = task % job->bands;
    int height = band_height(job, band), input_bytes = format == FLOAT32 ? 4 : 2;
    size_t band_groups = (size_t)band * BAND_ROWS * matrix->groups;

    _Alignas(64) float totals[BAND_ROWS * PANEL_WIDTH];
    for (int i = 0; i < height * PANEL_WIDTH; i += LANES) store(totals + i, splat(0));

    int row_tiles = ceil_div(height, LINEAR_ROWS), tile_rows = ceil_div(height, row_tiles);
    int tiles = row_tiles * (PANEL_VECTORS / TILE_VECTORS(tile_rows));
    /* The number of prefetches that each tile issues for one group. */
    int prefetches = matrix->group / (format == INT4 ? 4 : format == INT8 ? 2 : 1);
    Tile tile = {.chunks = matrix->group / CHUNK, .chunk_stride = height * CHUNK};
    tile.prefetch_step = ceil_div(format == FLOAT32 ? PANEL_WIDTH * 4 : PANEL_WIDTH * 2, tiles);

    for (int group = 0; group < matrix->groups; group++) {
        size_t first_scale = band_groups + (size_t)group * height;
        tile.weights = group_at(matrix, panel, group);
        tile.prefetch = tile.weights + PREFETCH_BYTES;
        __builtin_prefetch(tile.prefetch + group_bytes(matrix) - 64);
        for (int row = 0; row < height; row += tile_rows) {
            tile.totals = totals + row * PANEL_WIDTH;
            tile.inputs = job->inputs + (first_scale * matrix->group + row * CHUNK) * input_bytes;
            tile.input_scales = job->scales + first_scale + row;
            tile.input_sums = job->sums + first_scale + row;
            int rows = min_int(tile_rows, height - row);
            int tile_width = TILE_VECTORS(rows) * LANES;
            for (tile.column = 0; tile.column < PANEL_WIDTH; tile.column += tile_width) {
                run_tile(&tile, rows, format);
                tile.prefetch += prefetches * tile.prefetch_step;
            }
        }
    }
    for (int row = 0; row < height; row++)
        finish_row(job->op, band * BAND_ROWS + row, panel, totals + row * PANEL_WIDTH);
}

static void float_task(const void *job, int task) { multiply_panel(job, task, FLOAT32); }
static void int8_task(const void *job, int task) { multiply_panel(job, task, INT8); }
static void int4_task(const void *job, int task) { multiply_panel(job, task, INT4); }

static void linear(const LinearOp *op, int rows, void *scratch) {
    static const TaskFunction tasks[] = {[FLOAT32] = float_task, int8_task, int4_task};
    size_t groups = (size_t)rows * op->matrix.groups;
    float *scales = (float *)scratch + groups * op->matrix.group;
    LinearJob job = {op, rows, ceil_div(rows, BAND_ROWS), scratch, scales, scales + groups};
    for_each_row(pack_input_row, &job, rows);
    pool_run(tasks[op->matrix.format], &job, op->matrix.panels * job.bands);
}
