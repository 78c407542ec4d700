/* The product of a slab and a band with `smmla`, which multiplies eight inputs of two rows by the
 * codes of two columns. Its result is a block, whose lanes are [row][column].
 *
 * Shuffles compete with `smmla` for the vector units. Codes are therefore put in order as a slab is
 * decoded, and inputs once for all of a panel's columns, and totals stay in blocks until the panel
 * is done. Each lane takes the float operations of `add_span`, as in every other tile. */

/* Three pairs of rows take 12 registers of sums and 12 of totals. Clang spills some of those. */
#ifdef __clang__
#define TILE_PAIRS 2
#else
#define TILE_PAIRS 3
#endif
#define PAIR_BLOCKS 4 /* for each pair of rows */

/* Two rows' inputs for one slab. The terms of a span are repeated to fill a block. */
typedef struct {
    Ints values[SLAB_CHUNKS * CHUNK / 8]; /* each is [row][8] */
    struct {
        Ints start;
        Floats scale, sum;
    } spans[SLAB_CHUNKS * 2];
} PairInputs;

/* Sums begin at the bits of ROUNDING_MAGIC, so that a subtraction converts them to floats exactly.
 * On Neoverse cores, that has four times the throughput of `scvtf`. */
_Static_assert(CHUNK * 128 * 127 < 1 << 22, "a span's sum must fit the fraction of a float");

/* Takes the first half of each of two vectors, or the second half of each. */
INLINE Floats join_halves(Floats a, Floats b, const int half) {
    float64x2_t left = (float64x2_t)a, right = (float64x2_t)b;
    return (Floats)(half ? vzip2q_f64(left, right) : vzip1q_f64(left, right));
}

INLINE Floats repeat_half(const void *source) {
    double half;
    memcpy(&half, source, sizeof half);
    return (Floats)vdupq_n_f64(half);
}

INLINE void interleave_rows(PairInputs *out, const ByteInputs rows[2], ptrdiff_t num_spans,
                            const int span_size, const bool has_offsets) {
    for (ptrdiff_t s = 0; s < num_spans; s++) {
        UNROLL for (int i = 0; i < span_size; i += 16) {
            ptrdiff_t at = s * span_size + i;
            Floats first = (Floats)vld1q_s8(rows[0].values + at);
            Floats second = (Floats)vld1q_s8(rows[1].values + at);
            out->values[at / 8] = (Ints)join_halves(first, second, 0);
            out->values[at / 8 + 1] = (Ints)join_halves(first, second, 1);
        }
        InputSpan a = rows[0].spans[s], b = rows[1].spans[s];
        out->spans[s].start =
            (Ints){a.start, a.start, b.start, b.start} + (Ints)splat(ROUNDING_MAGIC);
        out->spans[s].scale = (Floats){a.scale, a.scale, b.scale, b.scale};
        if (has_offsets) out->spans[s].sum = (Floats){a.sum, a.sum, b.sum, b.sum};
    }
}

/* Turns pairs of rows into blocks, or back. Of four columns, the block of the first two is stored
 * in the first row's place, and the other in the second row's. */
INLINE void transpose_blocks(float *accumulators, int num_pairs) {
    for (; num_pairs; num_pairs--, accumulators += 2 * PANEL_WIDTH)
        UNROLL for (int i = 0; i < PANEL_WIDTH; i += LANES) {
            Floats first = load(accumulators + i), second = load(accumulators + PANEL_WIDTH + i);
            store(accumulators + i, join_halves(first, second, 0));
            store(accumulators + PANEL_WIDTH + i, join_halves(first, second, 1));
        }
}

INLINE float *block_address(float *accumulators, int pair, int block) {
    return accumulators + (2 * pair + block % 2) * PANEL_WIDTH + block / 2 * LANES;
}

INLINE Ints multiply_block(Ints sums, Ints inputs, Ints codes) {
    ORDERED_ASM("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(inputs), "w"(codes));
    return sums;
}

/* Multiplies by the columns from vector `first` on. */
INLINE void block_tile(SlabDecoder *decoder, const PairInputs *inputs, float *accumulators,
                       ptrdiff_t first, const int num_pairs, const int span_size,
                       const bool has_offsets) {
    accumulators += first * LANES;
    Floats totals[TILE_PAIRS][PAIR_BLOCKS];
    UNROLL for (int p = 0; p < num_pairs; p++)
        UNROLL for (int b = 0; b < PAIR_BLOCKS; b++)
            totals[p][b] = load(block_address(accumulators, p, b));

    const Ints *codes = decoder->slab.quads[0] + first;
    Prefetcher prefetcher = decoder->prefetcher;
    for (ptrdiff_t s = 0; s < decoder->num_spans; s++) {
        prefetch_share(&prefetcher);
        Ints sums[TILE_PAIRS][PAIR_BLOCKS];
        UNROLL for (int p = 0; p < num_pairs; p++)
            UNROLL for (int b = 0; b < PAIR_BLOCKS; b++)
                /* Loading each copy, unlike moving it between registers, takes no vector unit. */
                sums[p][b] = *(const volatile Ints *)&inputs[p].spans[s].start;
        UNROLL for (int i = 0; i < span_size / 8; i++, codes += 2 * PANEL_VECTORS)
            UNROLL for (int b = 0; b < PAIR_BLOCKS; b++)
                UNROLL for (int p = 0; p < num_pairs; p++)
                    sums[p][b] = multiply_block(sums[p][b], inputs[p].values[s * span_size / 8 + i],
                                                codes[b % 2 * PANEL_VECTORS + b / 2]);

        const ColumnScales *columns = decoder->slab.spans + s;
        UNROLL for (int b = 0; b < PAIR_BLOCKS; b++) {
            Floats scale = repeat_half((const float *)(columns->scales + first) + 2 * b);
            Floats offset = repeat_half((const float *)(columns->offsets + first) + 2 * b);
            UNROLL for (int p = 0; p < num_pairs; p++) {
                totals[p][b] =
                    add_span(totals[p][b], (Floats)sums[p][b] - ROUNDING_MAGIC, scale, offset,
                             inputs[p].spans[s].scale, inputs[p].spans[s].sum, has_offsets);
                ORDERED_ASM("" : "+w"(totals[p][b]));
            }
        }
    }
    decoder->prefetcher = prefetcher;

    UNROLL for (int p = 0; p < num_pairs; p++)
        UNROLL for (int b = 0; b < PAIR_BLOCKS; b++)
            store(block_address(accumulators, p, b), totals[p][b]);
}

/* A band's odd row takes `sdot`. With codes in the order of `smmla`, a column's sum is split
 * between two lanes, which are added once for a span. */
INLINE void odd_row_tile(SlabDecoder *decoder, const ByteInputs *inputs, float *accumulators,
                         const int span_size, const bool has_offsets) {
    TileTotals totals;
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) totals[0][v] = load(accumulators + v * LANES);
    for (ptrdiff_t s = 0; s < decoder->num_spans; s++) {
        prefetch_share(&decoder->prefetcher);
        SpanSums sums;
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            Ints halves[2] = {0};
            UNROLL for (int q = 0; q < span_size / 4; q++) {
                Ints values = (Ints)repeat_half(inputs->values + s * span_size + q / 2 * 8);
                Ints codes = decoder->slab.quads[s * span_size / 4 + q][v];
                halves[q % 2] = dot_quads(halves[q % 2], codes, values, SIGNED_CODES);
            }
            sums[0][v] = vpaddq_s32(halves[0], halves[1]) + inputs->spans[s].start;
        }
        finish_span(totals, sums, decoder->slab.spans + s, 0, inputs, s, 1, has_offsets,
                    SIGNED_CODES);
    }
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(accumulators + v * LANES, totals[0][v]);
}

INLINE void multiply_pairs_of_rows(SlabDecoder *decoder, const ByteInputs *rows,
                                   float *accumulators, const int num_pairs, const int span_size,
                                   const bool has_offsets) {
    PairInputs inputs[TILE_PAIRS];
    for (int p = 0; p < num_pairs; p++)
        interleave_rows(inputs + p, rows + 2 * p, decoder->num_spans, span_size, has_offsets);
    _Pragma("GCC unroll 1") for (int first = 0; first < PANEL_VECTORS; first += PAIR_BLOCKS / 2)
        block_tile(decoder, inputs, accumulators, first, num_pairs, span_size, has_offsets);
}

INLINE void multiply_slab_as(SlabDecoder *decoder, const ByteInputs *rows, int height,
                             float *totals, const int span_size, const bool has_offsets) {
    const int step = 2 * TILE_PAIRS;
    for (; height >= step; height -= step, rows += step, totals += step * PANEL_WIDTH)
        multiply_pairs_of_rows(decoder, rows, totals, TILE_PAIRS, span_size, has_offsets);
    if (height / 2 == 2) multiply_pairs_of_rows(decoder, rows, totals, 2, span_size, has_offsets);
    if (height / 2 == 1) multiply_pairs_of_rows(decoder, rows, totals, 1, span_size, has_offsets);
    int last = height - 1;
    if (height % 2)
        odd_row_tile(decoder, rows + last, totals + last * PANEL_WIDTH, span_size, has_offsets);
}

NOINLINE void multiply_slab_in_blocks(SlabDecoder *decoder, const ByteInputs *rows, int height,
                                      float *totals) {
    const Scheme *scheme = &decoder->reader.matrix->scheme;
    bool is_halved = spans_per_chunk(scheme) == 2, has_offsets = adds_offsets(scheme);
    if (is_halved && has_offsets) multiply_slab_as(decoder, rows, height, totals, CHUNK / 2, true);
    else if (is_halved) multiply_slab_as(decoder, rows, height, totals, CHUNK / 2, false);
    else if (has_offsets) multiply_slab_as(decoder, rows, height, totals, CHUNK, true);
    else multiply_slab_as(decoder, rows, height, totals, CHUNK, false);
}

static void multiply_in_blocks(const PackedMatrix *matrix, int panel, const ByteInputs *inputs,
                               int height, float *accumulators) {
    int num_pairs = height / 2, column_tiles = PANEL_WIDTH / 2 / PAIR_BLOCKS;
    SlabDecoder decoder;
    begin_panel(&decoder, matrix, panel,
                ceil_div(num_pairs, TILE_PAIRS) * column_tiles + height % 2);
    transpose_blocks(accumulators, num_pairs);
    for (int left = count_chunks(matrix); left > 0; left -= SLAB_CHUNKS, inputs += height) {
        decode_slab(&decoder, min_int(left, SLAB_CHUNKS));
        multiply_slab_in_blocks(&decoder, inputs, height, accumulators);
    }
    transpose_blocks(accumulators, num_pairs);
}
