/* The product of integer codes and so few rows that one tile holds them all, as in decoding for one
 * client. Codes go from memory to registers and are multiplied there, without a slab. */

#define DIRECT_ROWS (LINEAR_VECTORS == PANEL_VECTORS ? 4 : 8 / PANEL_VECTORS)

typedef struct {
    const PackedMatrix *matrix;
    int panel, num_rows;
    const ByteInputs *inputs;
    float *accumulators;
} DirectTile;

INLINE void direct_tile(const DirectTile *tile, const int num_rows, const NumberType type,
                        const bool has_levels, const int subgroup_size, const bool has_offsets,
                        const CodeRange range) {
    /* Constant fields let the compiler drop the branches for other schemes. */
    Scheme scheme = tile->matrix->scheme;
    scheme.subgroup_size = subgroup_size;
    if (!has_offsets) scheme.has_offsets = scheme.has_zero_points = false;
    const int num_spans = spans_per_chunk(&scheme), span_quads = CHUNK / 4 / num_spans;

    PanelReader reader = open_panel(tile->matrix, tile->panel);
    const ByteInputs *inputs = tile->inputs;
    TileTotals totals = {0};
    for (int left = count_chunks(tile->matrix); left > 0; left -= SLAB_CHUNKS, inputs += num_rows)
        for (ptrdiff_t chunk = 0; chunk < min_int(left, SLAB_CHUNKS); chunk++) {
            ColumnScales scales[2];
            const char *planes = read_chunk(&reader, scales, &scheme, type);
            const char *ahead = planes + PREFETCH_BYTES;
            __builtin_prefetch(ahead - 64);
            if (has_offsets || subgroup_size) __builtin_prefetch(ahead - 128);
            UNROLL for (int s = 0; s < num_spans; s++) {
                ptrdiff_t span = chunk * num_spans + s;
                SpanSums sums;
                begin_span(sums, inputs, span, num_rows, range);
                UNROLL for (int q = 0; q < span_quads; q++) {
                    const int quad = s * span_quads + q, num_lines = type_bits(type) * 2;
                    UNROLL for (int i = quad * num_lines / 8; i < (quad + 1) * num_lines / 8; i++)
                        __builtin_prefetch(ahead + i * 64);
                    Ints codes[PANEL_VECTORS];
                    UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                        codes[v] = decode_quad(planes, quad, v, type, has_levels, reader.levels);
                    add_quad(sums, codes, inputs->values + span * span_quads * 4, q, num_rows, range);
                }
                finish_span(totals, sums, scales + s, 0, inputs, span, num_rows, has_offsets, range);
            }
        }
    UNROLL for (int r = 0; r < num_rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            store(tile->accumulators + r * PANEL_WIDTH + v * LANES, totals[r][v]);
}

/* The schemes that have a direct tile: a name, and the arguments of `direct_tile` after the rows.
 * Any other scheme is decoded into slabs, with the same result. */
#define FOR_EACH_DIRECT_TILE(X)                     \
    X(q8_0, I8, false, 0, false, SIGNED_CODES)      \
    X(int8, I8, false, 0, false, SHORT_PAIRS)       \
    X(q4_0, U4, false, 0, false, SHORT_SUMS)        \
    X(q4_1, U4, false, 0, true, SHORT_SUMS)         \
    X(q4_k, U4, false, 32, true, SHORT_SUMS)        \
    X(q5_0, U5, false, 0, false, SHORT_SUMS)        \
    X(q5_k, U5, false, 32, true, SHORT_PAIRS)       \
    X(q3_k, U4, false, 16, false, SHORT_SUMS)       \
    X(q6_k, U6, false, 16, false, SHORT_SUMS)       \
    X(iq4_xs, U4, true, 32, false, SIGNED_CODES)    \
    X(mxfp4, U4, true, 0, false, SHORT_SUMS)

#define DIRECT_CASE(count, ...)                                                          \
    if (count <= DIRECT_ROWS && tile->num_rows == count) direct_tile(tile, count, __VA_ARGS__);

#define DEFINE_DIRECT_TILE(name, ...)                                                       \
    NOINLINE void direct_##name(const DirectTile *tile) {                                   \
        DIRECT_CASE(1, __VA_ARGS__) DIRECT_CASE(2, __VA_ARGS__) DIRECT_CASE(3, __VA_ARGS__) \
        DIRECT_CASE(4, __VA_ARGS__)                                                         \
    }
FOR_EACH_DIRECT_TILE(DEFINE_DIRECT_TILE)

/* Writes a band's sums for one panel. Returns false if no direct tile fits the scheme and rows. */
INLINE bool multiply_directly(const PackedMatrix *matrix, int panel, const ByteInputs *inputs,
                              int num_rows, float *accumulators) {
    const Scheme *scheme = &matrix->scheme;
    if (num_rows > DIRECT_ROWS) return false;
    DirectTile tile = {matrix, panel, num_rows, inputs, accumulators};
#define TRY_DIRECT_TILE(name, type, levels, subgroup, offsets, code_range)                       \
    if (scheme->code_type == type && scheme->has_levels == levels &&                             \
        scheme->subgroup_size == subgroup && adds_offsets(scheme) == offsets &&                  \
        (!RANGE_MATTERS || choose_code_form(matrix).range == code_range))                        \
        return direct_##name(&tile), true;
    FOR_EACH_DIRECT_TILE(TRY_DIRECT_TILE)
    return false;
}
