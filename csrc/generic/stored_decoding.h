/* Decodes a panel of a STORED matrix into forms that do not depend on its scheme.
 *
 * A span is a run of inputs with one scale, whose products are summed exactly, as integers. It is a
 * chunk, or half of one if the scheme has subgroups of that size. */

#define SLAB_CHUNKS 8 /* chunks of integer codes that are decoded at once, into the L1 cache */
#define SLAB_SIZE (SLAB_CHUNKS * CHUNK)

INLINE int spans_per_chunk(const Scheme *scheme) { return max_int(1, subgroups_per_chunk(scheme)); }

INLINE bool adds_offsets(const Scheme *scheme) {
    return scheme->has_offsets || scheme->has_zero_points || scheme->scale_type == QPARAM;
}

/* The inputs of Berth's own int8 are rounded so that two adjacent ones add up to 128 at most. AVX2
 * can then multiply them by unsigned codes without saturating, which is a quarter faster. */
INLINE bool limits_input_pairs(const PackedMatrix *matrix) {
    return matrix->column_scales && matrix->scheme.code_type == I8;
}

/* How a scheme's codes are multiplied. A decoded code stands for its value minus `zero_point`. */
typedef struct {
    CodeRange range;
    int zero_point;
} CodeForm;

INLINE CodeForm choose_code_form(const PackedMatrix *matrix) {
    const Scheme *scheme = &matrix->scheme;
    if (RANGE_MATTERS && limits_input_pairs(matrix)) return (CodeForm){SHORT_PAIRS, 128};
    int lowest = -scheme->zero_point, highest = lowest + (1 << type_bits(scheme->code_type)) - 1;
    int magnitude = max_int(-lowest, highest), zero_point = scheme->zero_point;
    if (scheme->has_levels && RANGE_MATTERS) {
        magnitude = 0;
        for (int i = 0; i < 16; i++) magnitude = max_int(magnitude, abs(scheme->levels[i]));
        zero_point = magnitude;
    }
    if (RANGE_MATTERS && magnitude * 127 * CHUNK / 2 / spans_per_chunk(scheme) <= INT16_MAX)
        return (CodeForm){SHORT_SUMS, zero_point};
    if (scheme->code_type == I8 || scheme->has_levels)
        return (CodeForm){SIGNED_CODES, SIGNED_CODE_BIAS};
    return (CodeForm){SHORT_PAIRS, zero_point};
}

/* Loads LANES numbers of a float type, from the one at `index` on. */
INLINE Floats load_floats(const char *source, int index, NumberType type) {
    if (type == F16) return load_halves((const uint16_t *)source + index);
    if (type == BF16) return load_bfloats((const uint16_t *)source + index);
    if (type == F32) return load((const float *)source + index);
    /* A float8 is a float16 with one exponent bit less. Widening repeats the sign into that bit,
     * which the mask clears. A float32 would not do, as products with its subnormals are slow. */
    uint16_t halves[LANES];
    Ints bytes = load_bytes((const int8_t *)source + index);
    store_shorts((int16_t *)halves, (Ints)((Bits)bytes << 7) & ~0x4000);
    return load_halves(halves) * 256;
}

/* What a panel's levels are multiplied by, and what is then added, for each column. */
typedef struct {
    Floats scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
} ColumnScales;

INLINE Floats load_int8_as_floats(const char *source) {
    return __builtin_convertvector(load_bytes((const int8_t *)source), Floats);
}

INLINE void decode_header(ColumnScales *out, const char *header, const Scheme *scheme) {
    NumberType type = scheme->scale_type;
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        if (type == QPARAM) {
            Bits qparams = (Bits)load_bfloats((const uint16_t *)header + v * LANES) >> 16;
            out->scales[v] = (Floats)((qparams >> 6 << 18) + QPARAM_BIAS);
            out->offsets[v] =
                out->scales[v] * (-0.25f * __builtin_convertvector((Ints)qparams & 63, Floats));
            continue;
        }
        out->scales[v] = type == NO_TYPE ? splat(1) : load_floats(header, v * LANES, type);
        if (scheme->has_offsets)
            out->offsets[v] = load_floats(header, PANEL_WIDTH + v * LANES, type);
        else if (scheme->has_zero_points)
            out->offsets[v] =
                -out->scales[v] * load_int8_as_floats(header + scale_bytes(scheme) + v * LANES);
        else out->offsets[v] = splat(0);
    }
}

INLINE void decode_subgroup(ColumnScales *out, const ColumnScales *group, const char *chunk,
                            int index, const Scheme *scheme) {
    const char *scales = chunk + index * PANEL_WIDTH;
    const char *offsets = scales + subgroups_per_chunk(scheme) * PANEL_WIDTH;
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        out->scales[v] = group->scales[v] * load_int8_as_floats(scales + v * LANES);
        out->offsets[v] = group->offsets[v];
        if (scheme->has_offsets) out->offsets[v] *= load_int8_as_floats(offsets + v * LANES);
    }
}

INLINE Bits load_plane(const char *planes, int plane, int vector) {
    Bits bits;
    memcpy(&bits, planes + plane * PLANE_BYTES + vector * LANES * 4, sizeof bits);
    return bits;
}

/* Moves the bits at position `from` of each byte to position 4. */
INLINE Bits move_to_high_nibble(Bits bits, const int from) {
    return from < 4 ? bits << (4 - from) : bits >> (from - 4);
}

/* Decodes quad `q` of LANES columns. Each 16-byte part of `levels` has the scheme's levels, or
 * zeros, plus the form's zero point. */
INLINE Ints decode_quad(const char *planes, const int q, const int v, const NumberType type,
                        const bool has_levels, Ints levels) {
    if (type == I8 && !RANGE_MATTERS && !SIGNED_CODE_BIAS) return (Ints)load_plane(planes, q, v);
    if (type == I8) return (Ints)load_plane(planes, q, v) ^ levels;
    Bits pairs = load_plane(planes, q / 2, v);
    Bits codes = q % 2 ? high_nibbles(pairs) : pairs & 0x0F0F0F0F;
    if (type == U5) codes |= move_to_high_nibble(load_plane(planes, 4, v), q) & 0x10101010;
    if (type == U6)
        codes |= move_to_high_nibble(load_plane(planes, 4 + q / 4, v), q % 4 * 2) & 0x30303030;
    return has_levels ? look_up_bytes(levels, (Ints)codes) : (Ints)codes;
}

/* A position in a panel of integer codes. */
typedef struct {
    const PackedMatrix *matrix;
    const char *next;
    int chunks_left; /* in the present group */
    ColumnScales group;
    Ints levels;
} PanelReader;

INLINE PanelReader open_panel(const PackedMatrix *matrix, int panel) {
    PanelReader reader = {matrix, group_at(matrix, panel, 0)};
    uint8_t levels[16];
    int zero_point = choose_code_form(matrix).zero_point;
    for (int i = 0; i < 16; i++) levels[i] = (uint8_t)(matrix->scheme.levels[i] + zero_point);
    for (int i = 0; i < LANES * 4; i += 16) memcpy((char *)&reader.levels + i, levels, 16);
    return reader;
}

/* Advances over one chunk. Decodes the scales of its spans, and returns its planes of codes. */
INLINE const char *read_chunk(PanelReader *reader, ColumnScales *spans, const Scheme *scheme,
                              const NumberType type) {
    if (!reader->chunks_left) {
        decode_header(&reader->group, reader->next, scheme);
        reader->next += header_bytes(scheme);
        reader->chunks_left = reader->matrix->group_size / CHUNK;
    }
    reader->chunks_left--;
    int num_subgroups = subgroups_per_chunk(scheme);
    if (num_subgroups == 0) spans[0] = reader->group;
    if (num_subgroups >= 1) decode_subgroup(spans, &reader->group, reader->next, 0, scheme);
    if (num_subgroups == 2) decode_subgroup(spans + 1, &reader->group, reader->next, 1, scheme);
    const char *planes = reader->next + subgroup_bytes(scheme);
    reader->next = planes + type_bits(type) * PLANE_BYTES;
    return planes;
}

/* Some consecutive chunks of a panel, with one byte for each code. */
typedef struct {
    Ints quads[SLAB_SIZE / 4][PANEL_VECTORS];
    ColumnScales spans[SLAB_CHUNKS * 2];
} Slab;

/* Keeps memory reading at an even rate. Each span, as it is decoded and again in each tile,
 * prefetches its share of the slab after next. */
typedef struct {
    const char *next;
    ptrdiff_t step;
} Prefetcher;

INLINE void prefetch_share(Prefetcher *prefetcher) {
    for (ptrdiff_t i = 0; i < prefetcher->step; i += 64) __builtin_prefetch(prefetcher->next + i);
    prefetcher->next += prefetcher->step;
}

/* The slab of a panel that was decoded last. */
typedef struct {
    PanelReader reader;
    CodeRange range;
    Prefetcher prefetcher;
    Slab slab;
    ptrdiff_t num_spans; /* in `slab` */
} SlabDecoder;

INLINE void begin_panel(SlabDecoder *decoder, const PackedMatrix *matrix, int panel,
                        int tiles_per_slab) {
    decoder->reader = open_panel(matrix, panel);
    decoder->range = choose_code_form(matrix).range;
    int group_spans = matrix->group_size / CHUNK * spans_per_chunk(&matrix->scheme);
    decoder->prefetcher.step = 1 + group_bytes(matrix) / (group_spans * (tiles_per_slab + 1u));
}

INLINE void decode_slab_as(SlabDecoder *decoder, int num_chunks, const NumberType type,
                           const bool has_levels) {
    PanelReader reader = decoder->reader;
    const Scheme scheme = reader.matrix->scheme;
    ColumnScales *span = decoder->slab.spans;
    Ints(*quads)[PANEL_VECTORS] = decoder->slab.quads;
    Prefetcher prefetcher = decoder->prefetcher;
    prefetcher.next = reader.next + 2 * SLAB_CHUNKS * chunk_bytes(&scheme);
    for (; num_chunks; num_chunks--, quads += CHUNK / 4, span += spans_per_chunk(&scheme)) {
        const char *planes = read_chunk(&reader, span, &scheme, type);
        prefetch_share(&prefetcher);
        if (spans_per_chunk(&scheme) == 2) prefetch_share(&prefetcher);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            Ints decoded[CHUNK / 4];
            UNROLL for (int q = 0; q < CHUNK / 4; q++)
                decoded[q] = decode_quad(planes, q, v, type, has_levels, reader.levels);
            UNROLL for (int q = 0; q < CHUNK / 4; q += 2) arrange_quads(decoded + q);
            UNROLL for (int q = 0; q < CHUNK / 4; q++) quads[q][v] = decoded[q];
        }
    }
    decoder->reader = reader, decoder->prefetcher = prefetcher;
    decoder->num_spans = span - decoder->slab.spans;
}

NOINLINE void decode_slab(SlabDecoder *decoder, int num_chunks) {
    const Scheme *scheme = &decoder->reader.matrix->scheme;
    if (scheme->has_levels) decode_slab_as(decoder, num_chunks, U4, true);
    else if (scheme->code_type == U4) decode_slab_as(decoder, num_chunks, U4, false);
    else if (scheme->code_type == U5) decode_slab_as(decoder, num_chunks, U5, false);
    else if (scheme->code_type == U6) decode_slab_as(decoder, num_chunks, U6, false);
    else decode_slab_as(decoder, num_chunks, I8, false);
}

INLINE void decode_floats(float *out, const char *codes, const ColumnScales *group,
                          const NumberType type) {
    for (int i = 0; i < CHUNK * PANEL_WIDTH; i += PANEL_WIDTH) {
        __builtin_prefetch(codes + PREFETCH_BYTES + i * type_bits(type) / 8);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            store(out + i + v * LANES, load_floats(codes, i + v * LANES, type) * group->scales[v]);
    }
}
