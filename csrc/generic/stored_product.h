/* The product with a STORED matrix, for every scheme.
 *
 * A part of a panel is first decoded into the L1 cache, and all of a band's rows are then
 * multiplied by that. Float codes are decoded to float32, for the float32 tile. Integer codes are
 * decoded to bytes, and multiply inputs that are rounded to int8 with a scale for each span. */
#include "stored_decoding.h"
#include "input_rounding.h"

/* The integer sums of one span, and the float totals of all so far. */
typedef Ints SpanSums[BYTE_ROWS][PANEL_VECTORS];
typedef Floats TileTotals[BYTE_ROWS][PANEL_VECTORS];

INLINE void begin_span(SpanSums sums, const ByteInputs *inputs, ptrdiff_t span, const int num_rows,
                       const CodeRange range) {
    const int num_vectors = TILE_VECTORS(num_rows);
    const bool has_start = range != SIGNED_CODES || SIGNED_CODE_BIAS;
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            sums[r][v] = (has_start ? inputs[r].spans[span].start : 0) + (Ints){0};
}

/* Multiplies quad `q` of a span, whose inputs for the first row begin at `values`. */
INLINE void add_quad(SpanSums sums, const Ints *codes, const int8_t *values, const int q,
                     const int num_rows, const CodeRange range) {
    const int num_vectors = TILE_VECTORS(num_rows);
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            sums[r][v] =
                dot_quad_at(sums[r][v], codes[v], values + r * sizeof(ByteInputs), q, range);
}

/* Every tile adds a span to a total with these operations, so all tiles give the same bits. */
INLINE Floats add_span(Floats total, Floats sum, Floats scale, Floats offset, Floats input_scale,
                       Floats input_sum, bool has_offsets) {
    total = multiply_add(sum, scale * input_scale, total);
    return has_offsets ? multiply_add(offset, input_sum, total) : total;
}

/* Adds a span to the totals of the columns from vector `first` on. */
INLINE void finish_span(TileTotals totals, SpanSums sums, const ColumnScales *scales,
                        ptrdiff_t first, const ByteInputs *inputs, ptrdiff_t span,
                        const int num_rows, const bool has_offsets, const CodeRange range) {
    const int num_vectors = TILE_VECTORS(num_rows);
    UNROLL for (int r = 0; r < num_rows; r++) {
        InputSpan input = inputs[r].spans[span];
        UNROLL for (int v = 0; v < num_vectors; v++) {
            Floats sum = __builtin_convertvector(finish_quads(sums[r][v], range), Floats);
            totals[r][v] =
                add_span(totals[r][v], sum, scales->scales[first + v], scales->offsets[first + v],
                         splat(input.scale), splat(input.sum), has_offsets);
        }
    }
}

#include "direct_product.h"

/* A tile's arguments: the decoder's slab, from the column of vector `first` on, and a few rows. */
typedef struct {
    SlabDecoder *decoder;
    const ByteInputs *inputs;
    float *accumulators; /* [num_rows][PANEL_WIDTH] */
    int first, num_rows;
} ByteTile;

/* Each span prefetches its share of the next tile's rows, which follow this tile's. */
INLINE void prefetch_next_rows(const ByteInputs *inputs, ptrdiff_t span, const int num_rows,
                               const int span_size) {
    const int step = sizeof *inputs * span_size / SLAB_SIZE;
    const char *next = (const char *)(inputs + num_rows) + span * num_rows * step;
    UNROLL for (int i = 0; i < num_rows * step; i += 64) __builtin_prefetch(next + i);
}

INLINE void byte_tile(const ByteTile *tile, const int num_rows, const int span_size,
                      const bool has_offsets, const CodeRange range) {
    const int num_vectors = TILE_VECTORS(num_rows);
    const ptrdiff_t first = num_vectors == PANEL_VECTORS ? 0 : tile->first;
    SlabDecoder *decoder = tile->decoder;
    const ByteInputs *inputs = tile->inputs;
    float *accumulators = tile->accumulators + first * LANES;
    TileTotals totals;
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            totals[r][v] = load(accumulators + r * PANEL_WIDTH + v * LANES);

    const Ints *codes = decoder->slab.quads[0] + first;
    const ColumnScales *scales = decoder->slab.spans;
    Prefetcher prefetcher = decoder->prefetcher;
    for (ptrdiff_t s = 0; s < decoder->num_spans; s++, scales++) {
        prefetch_share(&prefetcher);
        prefetch_next_rows(inputs, s, num_rows, span_size);
        SpanSums sums;
        begin_span(sums, inputs, s, num_rows, range);
        UNROLL for (int q = 0; q < span_size / 4; q++, codes += PANEL_VECTORS)
            add_quad(sums, codes, inputs->values + s * span_size, q, num_rows, range);
        finish_span(totals, sums, scales, first, inputs, s, num_rows, has_offsets, range);
    }
    decoder->prefetcher = prefetcher;

    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            store(accumulators + r * PANEL_WIDTH + v * LANES, totals[r][v]);
}

#define BYTE_TILE_CASE(count)                                                      \
    case count:                                                                    \
        if (count > BYTE_ROWS) break;                                              \
        byte_tile(tile, min_int(count, BYTE_ROWS), span_size, has_offsets, range); \
        break;

INLINE void run_tile_for_range(const ByteTile *tile, const int span_size, const bool has_offsets,
                               const CodeRange range) {
    switch (tile->num_rows) {
        BYTE_TILE_CASE(1) BYTE_TILE_CASE(2) BYTE_TILE_CASE(3)
        BYTE_TILE_CASE(4) BYTE_TILE_CASE(5) BYTE_TILE_CASE(6)
    }
}

INLINE void run_byte_tile(const ByteTile *tile, const int span_size, const bool has_offsets) {
    CodeRange range = RANGE_MATTERS ? tile->decoder->range : SHORT_PAIRS;
    if (range == SHORT_SUMS) run_tile_for_range(tile, span_size, has_offsets, SHORT_SUMS);
    else if (range == SHORT_PAIRS) run_tile_for_range(tile, span_size, has_offsets, SHORT_PAIRS);
    else run_tile_for_range(tile, span_size, has_offsets, SIGNED_CODES);
}

/* Each is a function of its own, so that the compiler gives all registers to its loop. */
NOINLINE void chunk_tile(const ByteTile *tile) { run_byte_tile(tile, CHUNK, false); }
NOINLINE void chunk_tile_with_offsets(const ByteTile *tile) { run_byte_tile(tile, CHUNK, true); }
NOINLINE void half_tile(const ByteTile *tile) { run_byte_tile(tile, CHUNK / 2, false); }
NOINLINE void half_tile_with_offsets(const ByteTile *tile) { run_byte_tile(tile, CHUNK / 2, true); }

#ifdef HAS_BLOCK_PRODUCT
static void multiply_in_blocks(const PackedMatrix *matrix, int panel, const ByteInputs *inputs,
                               int height, float *accumulators);
#endif

static void multiply_integer_codes(const Product *product, int panel, int band,
                                   float *accumulators) {
    static void (*const tiles[2][2])(const ByteTile *) = {{chunk_tile, chunk_tile_with_offsets},
                                                          {half_tile, half_tile_with_offsets}};
    const PackedMatrix *matrix = product->matrix;
    const Scheme *scheme = &matrix->scheme;
    void (*run)(const ByteTile *) = tiles[spans_per_chunk(scheme) - 1][adds_offsets(scheme)];

    int height = band_height(product, band), num_row_tiles = ceil_div(height, BYTE_ROWS);
    int tile_rows = ceil_div(height, num_row_tiles), num_chunks = count_chunks(matrix);
    const ByteInputs *inputs = (const ByteInputs *)product->inputs +
                               (size_t)band * BAND_ROWS * ceil_div(num_chunks, SLAB_CHUNKS);
    if (multiply_directly(matrix, panel, inputs, height, accumulators)) return;
#ifdef HAS_BLOCK_PRODUCT
    return multiply_in_blocks(matrix, panel, inputs, height, accumulators);
#endif

    SlabDecoder decoder;
    begin_panel(&decoder, matrix, panel, num_row_tiles * (PANEL_VECTORS / TILE_VECTORS(tile_rows)));
    for (; num_chunks > 0; num_chunks -= SLAB_CHUNKS, inputs += height) {
        decode_slab(&decoder, min_int(num_chunks, SLAB_CHUNKS));
        for (int row = 0; row < height; row += tile_rows) {
            int num_rows = min_int(tile_rows, height - row);
            ByteTile tile = {&decoder, inputs + row, accumulators + row * PANEL_WIDTH, 0, num_rows};
            for (; tile.first < PANEL_VECTORS; tile.first += TILE_VECTORS(num_rows)) run(&tile);
        }
    }
}

static void multiply_float_codes(const Product *product, int panel, int band, float *accumulators) {
    const PackedMatrix *matrix = product->matrix;
    const Scheme scheme = matrix->scheme;
    int height = band_height(product, band), num_chunks = matrix->group_size / CHUNK;
    int tile_rows = ceil_div(height, ceil_div(height, LINEAR_ROWS));
    const float *inputs = (const float *)product->inputs +
                          (size_t)band * BAND_ROWS * matrix->num_groups * matrix->group_size;
    _Alignas(64) float weights[CHUNK * PANEL_WIDTH];
    /* Decoding prefetches the codes, so the tile's own prefetches stay on the decoded chunk. */
    Tile tile = {.weights = (char *)weights, .prefetch = (char *)weights, .num_chunks = 1};
    const char *next = group_at(matrix, panel, 0);
    for (int group_index = 0; group_index < matrix->num_groups; group_index++) {
        ColumnScales group;
        decode_header(&group, next, &scheme);
        next += header_bytes(&scheme);
        for (int chunk = 0; chunk < num_chunks; chunk++, inputs += height * CHUNK) {
            if (scheme.code_type == F8) decode_floats(weights, next, &group, F8);
            else if (scheme.code_type == F16) decode_floats(weights, next, &group, F16);
            else decode_floats(weights, next, &group, BF16);
            next += chunk_bytes(&scheme);
            for (int row = 0; row < height; row += tile_rows) {
                int num_rows = min_int(tile_rows, height - row);
                tile.float_accumulators = accumulators + row * PANEL_WIDTH;
                tile.inputs = (const char *)(inputs + row * CHUNK);
                for (tile.column = 0; tile.column < PANEL_WIDTH;
                     tile.column += TILE_VECTORS(num_rows) * LANES)
                    run_tile(&tile, num_rows);
            }
        }
    }
}
