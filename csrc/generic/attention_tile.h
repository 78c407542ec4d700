/* One step of the online softmax: some queries attend to one tile of the KV cache.
 *
 * A float cache is multiplied in float32. With an int8 cache, the query is rounded to int8 and the
 * weights of the values to int16, and both products are exact integer sums. An int8 latent serves
 * both products, which need different layouts, so its tile is decoded to float32 instead.
 *
 * Blocks are too small and scattered for the hardware prefetcher. So each product prefetches, from
 * the blocks of the next tile, as many bytes as it reads. */

#define TILE_BLOCKS 4 /* cache blocks whose scores are computed together */
#define TILE_TOKENS (TILE_BLOCKS * BLOCK_SIZE)
#define PASS_QUERIES 24 /* queries that finish one product before they start the next */
#define LOG2_E 1.44269504f
#define MAX_SCORE_LEAD 16 /* how far a score may exceed `base_score` before that is raised */
#define MAX_WEIGHT_LEVEL 32767

/* One query's online softmax within a segment. Scores are in units of log2, and a key's weight is
 * 2^(score - base_score). */
typedef struct {
    Floats exp_sum; /* summed across lanes at the end */
    float base_score;
    int first, position; /* the query attends to these positions, and those between */
    const int32_t *table;
    float code_scale;
    int32_t code_offset; /* takes SIGNED_CODE_BIAS out of a sum */
    _Alignas(64) union {
        float query[MAX_HEAD_SIZE]; /* times the attention scale */
        int8_t codes[MAX_HEAD_SIZE];
    };
    _Alignas(64) float acc[MAX_HEAD_SIZE];
} QueryState;

/* One query's scores for a tile, which `update_softmax` replaces with the values' weights. */
typedef union {
    _Alignas(64) float scores[TILE_TOKENS];
    struct {
        int16_t levels[TILE_TOKENS];
        float level_scale;
    };
} TileWeights;

typedef struct {
    CacheType type;
    bool is_latent;
    int head_size, padded_head;
    int value_width;      /* the columns of the values that the output needs, in whole vectors */
    size_t values_offset; /* from the start of a block */
    const char *blocks[TILE_BLOCKS], *next_blocks[TILE_BLOCKS];
    int tile_start; /* the tile's first position */
    int begin, end; /* the offsets in the tile that some query attends to */
} KeyTile;

/* The operands of one register tile, which has up to ATTENTION_ROWS queries. */
typedef struct {
    QueryState *states;
    TileWeights *weights;
    const KeyTile *tile;
    const char *const *prefetched; /* blocks */
} TileRows;

/* Few queries leave registers for more columns, without which they would wait for their sums. */
#define MAX_COLUMN_VECTORS 4
#define COLUMN_VECTORS(num_queries) ((num_queries) <= 2 ? 4 : ATTENTION_VECTORS)

INLINE Floats load_cached(const char *source, ptrdiff_t index, const CacheType type) {
    return type == CACHE_FLOAT16 ? load_halves((const uint16_t *)source + index)
                                 : load((const float *)source + index);
}

INLINE void prefetch_bytes(const char *start, const int count) {
    UNROLL for (int line = 0; line < count; line += 64) __builtin_prefetch(start + line);
}

INLINE void score_floats(TileRows rows, const int num_queries, int first_key, const int num_vectors,
                         const CacheType type) {
    const int bytes = element_bytes(type), line_columns = 64 / (BLOCK_SIZE * bytes);
    Floats sums[ATTENTION_ROWS][MAX_COLUMN_VECTORS];
    const char *keys[MAX_COLUMN_VECTORS], *prefetched[MAX_COLUMN_VECTORS];
    UNROLL for (int v = 0; v < num_vectors; v++) {
        unsigned key = first_key + v * LANES;
        keys[v] = rows.tile->blocks[key / BLOCK_SIZE] + key % BLOCK_SIZE * bytes;
        prefetched[v] = rows.prefetched[key / BLOCK_SIZE];
        UNROLL for (int q = 0; q < num_queries; q++) sums[q][v] = splat(0);
    }
    for (ptrdiff_t i = 0, size = rows.tile->head_size; i < size; i += line_columns) {
        UNROLL for (int v = 0; v < num_vectors; v += BLOCK_SIZE / LANES)
            prefetch_bytes(prefetched[v] + i * BLOCK_SIZE * bytes, 64);
        UNROLL for (int j = 0; j < line_columns; j++) {
            Floats column[MAX_COLUMN_VECTORS];
            UNROLL for (int v = 0; v < num_vectors; v++)
                column[v] = load_cached(keys[v] + i * BLOCK_SIZE * bytes, j * BLOCK_SIZE, type);
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int v = 0; v < num_vectors; v++)
                    sums[q][v] =
                        multiply_add(column[v], splat(rows.states[q].query[i + j]), sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            store(rows.weights[q].scores + first_key + v * LANES, sums[q][v]);
}

INLINE void score_codes(TileRows rows, const int num_queries, int first_key,
                        const int num_vectors) {
    ptrdiff_t padded_head = rows.tile->padded_head;
    Ints sums[ATTENTION_ROWS][MAX_COLUMN_VECTORS];
    const char *keys[MAX_COLUMN_VECTORS], *prefetched[MAX_COLUMN_VECTORS];
    UNROLL for (int v = 0; v < num_vectors; v++) {
        unsigned key = first_key + v * LANES;
        keys[v] = rows.tile->blocks[key / BLOCK_SIZE] + key % BLOCK_SIZE * 4;
        prefetched[v] = rows.prefetched[key / BLOCK_SIZE];
        prefetch_bytes((const char *)scales_after(prefetched[v], padded_head), 64);
        UNROLL for (int q = 0; q < num_queries; q++)
            sums[q][v] = (SIGNED_CODE_BIAS ? rows.states[q].code_offset : 0) + (Ints){0};
    }
    ptrdiff_t i = 0;
    do {
        Ints columns[MAX_COLUMN_VECTORS];
        UNROLL for (int v = 0; v < num_vectors; v++) {
            if (v * LANES % BLOCK_SIZE == 0) prefetch_bytes(prefetched[v] + i * BLOCK_SIZE, 64);
            memcpy(columns + v, keys[v] + i * BLOCK_SIZE, sizeof(Ints));
            columns[v] ^= (int32_t)(SIGNED_CODE_BIAS * 0x01010101u);
        }
        UNROLL for (int q = 0; q < num_queries; q++) {
            int32_t quad;
            memcpy(&quad, rows.states[q].codes + i, sizeof quad);
            UNROLL for (int v = 0; v < num_vectors; v++)
                sums[q][v] = dot_quads(sums[q][v], columns[v], quad + (Ints){0}, SIGNED_CODES);
        }
    } while ((i += 4) < padded_head);
    UNROLL for (int v = 0; v < num_vectors; v++) {
        Floats scales = load(scales_after(keys[v], padded_head)); /* a quad is as long as a scale */
        UNROLL for (int q = 0; q < num_queries; q++)
            store(rows.weights[q].scores + first_key + v * LANES,
                  __builtin_convertvector(sums[q][v], Floats) * scales * rows.states[q].code_scale);
    }
}

/* A latent cache holds each token's key as a row, so a score is a dot product along the lanes. */
INLINE void score_latents(TileRows rows, const int num_queries, const CacheType type) {
    const KeyTile *tile = rows.tile;
    for (int first_key = tile->begin; first_key < tile->end; first_key += ATTENTION_VECTORS) {
        Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
        const char *keys[ATTENTION_VECTORS];
        UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++) {
            int key = min_int(first_key + k, tile->end - 1);
            keys[k] = tile->blocks[key / BLOCK_SIZE] +
                      key % BLOCK_SIZE * tile->padded_head * element_bytes(type);
            UNROLL for (int q = 0; q < num_queries; q++) sums[q][k] = splat(0);
        }
        for (ptrdiff_t i = 0; i < tile->padded_head; i += LANES) {
            Floats parts[ATTENTION_VECTORS];
            UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                parts[k] = load_cached(keys[k], i, type);
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                    sums[q][k] = multiply_add(parts[k], load(rows.states[q].query + i), sums[q][k]);
        }
        UNROLL for (int q = 0; q < num_queries; q++)
            UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                rows.weights[q].scores[min_int(first_key + k, tile->end - 1)] =
                    sum_lanes(sums[q][k]);
    }
}

INLINE void score_keys(TileRows rows, const int num_queries, const CacheType type) {
    if (type != CACHE_INT8 && rows.tile->is_latent) {
        score_latents(rows, num_queries, type);
        return;
    }
    const int wide = COLUMN_VECTORS(num_queries), narrow = LANES < BLOCK_SIZE ? wide : 2;
    int end = rows.tile->end, key = rows.tile->begin / (wide * LANES) * (wide * LANES);
    for (; key + (narrow < wide ? narrow * LANES : 0) < end; key += wide * LANES)
        if (type == CACHE_INT8) score_codes(rows, num_queries, key, wide);
        else score_floats(rows, num_queries, key, wide, type);
    if (narrow == wide || key >= end) return;
    if (type == CACHE_INT8) score_codes(rows, num_queries, key, narrow);
    else score_floats(rows, num_queries, key, narrow, type);
}

/* Computes 2^x for x < 127, within a few ulp. The result is exactly 1 at 0, and exactly 0 below
 * -100, which keeps slow subnormals out of later products. NaN stays NaN. */
INLINE Floats power_of_two(Floats x) {
    static const float series[] = {0.00132647273f, 0.00967151305f, 0.0555073375f,
                                   0.240222421f,   0.693146978f,   1};
    Floats shifted = x + (ROUNDING_MAGIC + 127); /* its low bits are the result's exponent */
    Floats fraction = x - (shifted - (ROUNDING_MAGIC + 127));
    Floats polynomial = splat(series[0]);
    UNROLL for (int i = 1; i < 6; i++)
        polynomial = multiply_add(polynomial, fraction, splat(series[i]));
    return blend(x < -100, splat(0), polynomial * (Floats)((Bits)shifted << 23));
}

/* Masks a tile's scores and turns them into weights. A tile that is wholly masked leaves the
 * query's state unchanged. The base need not be the largest score, so it seldom has to move. */
INLINE void update_softmax(QueryState *state, TileWeights *weights, const KeyTile *tile,
                           const Floats *value_scales, const bool is_int8) {
    enum { VECTORS = TILE_TOKENS / LANES };
    Floats x[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) x[v] = load(weights->scores + v * LANES);
    int first = state->first - tile->tile_start, last = state->position - tile->tile_start;
    if (first > 0 || last < TILE_TOKENS - 1)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            Ints keys = lane_indices() + v * LANES;
            x[v] = blend(((keys - first) | (last - keys)) < 0, splat(-INFINITY), x[v]);
        }

    Floats maxima = x[0], base = splat(state->base_score), sum = state->exp_sum;
    UNROLL for (int v = 1; v < VECTORS; v++) maxima = maximum(maxima, x[v]);
    if (any_greater(maxima, base + MAX_SCORE_LEAD)) {
        maxima = spread_maximum(maxima);
        if (state->base_score != -FLT_MAX) {
            Floats rescale = power_of_two(base - maxima);
            sum *= rescale;
            for (int i = 0; i < tile->value_width; i += LANES)
                store(state->acc + i, load(state->acc + i) * rescale);
        }
        base = maxima;
        state->base_score = base[0];
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        x[v] = power_of_two(x[v] - base);
        sum += x[v];
        if (is_int8) x[v] *= value_scales[v];
        store(weights->scores + v * LANES, x[v]);
    }
    state->exp_sum = sum;
}

/* Levels are relative to the largest weight in their own tile, so that a long tail of small
 * weights is not rounded away. */
INLINE void round_weights(TileWeights *weights) {
    enum { VECTORS = TILE_TOKENS / LANES };
    Floats x[VECTORS], largest = splat(1e-30f);
    UNROLL for (int v = 0; v < VECTORS; v++)
        largest = maximum(largest, x[v] = load(weights->scores + v * LANES));
    float scale = spread_maximum(largest)[0] * (1.f / MAX_WEIGHT_LEVEL);
    Floats inverse = splat(1 / scale);
    UNROLL for (int v = 0; v < VECTORS; v++) /* the low 16 bits of the sum are the level */
        store_shorts(weights->levels + v * LANES,
                     (Ints)multiply_add(x[v], inverse, splat(ROUNDING_MAGIC)));
    weights->level_scale = scale;
}

static void weigh_values(QueryState *states, TileWeights *weights, int count, const KeyTile *tile) {
    if (tile->type != CACHE_INT8) {
        for (int q = 0; q < count; q++) update_softmax(states + q, weights + q, tile, NULL, false);
        return;
    }
    Floats scales[TILE_TOKENS / LANES];
    UNROLL for (int key = 0; key < TILE_TOKENS; key += LANES) {
        const char *values = tile->blocks[key / BLOCK_SIZE] + tile->values_offset;
        scales[key / LANES] = load(scales_after(values, tile->padded_head) + key % BLOCK_SIZE);
    }
    for (int q = 0; q < count; q++) update_softmax(states + q, weights + q, tile, scales, true);
    for (int q = 0; q < count; q++) round_weights(weights + q);
}

INLINE void add_floats(TileRows rows, const int num_queries, int first_column,
                       const int num_vectors, const CacheType type) {
    const KeyTile *tile = rows.tile;
    const int bytes = element_bytes(type), step = num_vectors * LANES * bytes;
    ptrdiff_t stride = tile->padded_head * bytes, i = tile->begin, end = tile->end;
    Floats sums[ATTENTION_ROWS][MAX_COLUMN_VECTORS];
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            sums[q][v] = load(rows.states[q].acc + first_column + v * LANES);
    /* Slots outside [begin, end) may hold other requests' stale data, and are never read. */
    do {
        size_t block = (size_t)i / BLOCK_SIZE, slot = (size_t)i % BLOCK_SIZE;
        ptrdiff_t stop = min_int(end, (block + 1) * BLOCK_SIZE);
        const char *values =
            tile->blocks[block] + tile->values_offset + slot * stride + first_column * bytes;
        const char *prefetched =
            rows.prefetched[block] + tile->values_offset + first_column * BLOCK_SIZE * bytes;
        do {
            prefetch_bytes(prefetched, step);
            Floats value[MAX_COLUMN_VECTORS];
            UNROLL for (int v = 0; v < num_vectors; v++)
                value[v] = load_cached(values, v * LANES, type);
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int v = 0; v < num_vectors; v++)
                    sums[q][v] =
                        multiply_add(value[v], splat(rows.weights[q].scores[i]), sums[q][v]);
            values += stride, prefetched += step;
        } while (++i < stop);
    } while (i < end);
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            store(rows.states[q].acc + first_column + v * LANES, sums[q][v]);
}

INLINE void add_codes(TileRows rows, const int num_queries, int first_column,
                      const int num_vectors) {
    enum { BLOCK_PAIRS = BLOCK_SIZE / 2 };
    const KeyTile *tile = rows.tile;
    const int step = num_vectors * LANES * 2;
    ptrdiff_t stride = tile->padded_head * 2, i = tile->begin / 2, end = ceil_div(tile->end, 2);
    Sums sums[ATTENTION_ROWS][MAX_COLUMN_VECTORS];
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = (Sums){0};
    do {
        size_t block = (size_t)i / BLOCK_PAIRS, pair = (size_t)i % BLOCK_PAIRS;
        ptrdiff_t stop = min_int(end, (block + 1) * BLOCK_PAIRS);
        const char *values =
            tile->blocks[block] + tile->values_offset + pair * stride + first_column * 2;
        const char *prefetched = rows.prefetched[block] + tile->values_offset;
        prefetch_bytes((const char *)scales_after(prefetched, tile->padded_head), 64);
        prefetched += first_column * BLOCK_SIZE;
        _Pragma("GCC unroll 1") do {
            prefetch_bytes(prefetched, step);
            Ints value[MAX_COLUMN_VECTORS];
            UNROLL for (int v = 0; v < num_vectors; v++)
                value[v] = load_pairs((const int8_t *)values + v * LANES * 2);
            UNROLL for (int q = 0; q < num_queries; q++) {
                int32_t levels;
                memcpy(&levels, rows.weights[q].levels + 2 * i, sizeof levels);
                UNROLL for (int v = 0; v < num_vectors; v++)
                    sums[q][v] = dot_pairs(sums[q][v], value[v], levels + (Ints){0});
            }
            values += stride, prefetched += step;
        } while (++i < stop);
    } while (i < end);
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++) {
            float *acc = rows.states[q].acc + first_column + v * LANES;
            Floats scale = splat(rows.weights[q].level_scale);
            store(acc, multiply_add(sums_to_floats(sums[q][v]), scale, load(acc)));
        }
}

INLINE void add_values(TileRows rows, const int num_queries, const CacheType type) {
    const int wide = COLUMN_VECTORS(num_queries), narrow = min_int(wide, HEAD_ALIGN / LANES);
    int column = 0, width = rows.tile->value_width;
    for (; column + wide * LANES <= width; column += wide * LANES)
        if (type == CACHE_INT8) add_codes(rows, num_queries, column, wide);
        else add_floats(rows, num_queries, column, wide, type);
    for (; narrow < wide && column < width; column += narrow * LANES)
        if (type == CACHE_INT8) add_codes(rows, num_queries, column, narrow);
        else add_floats(rows, num_queries, column, narrow, type);
}

/* A constant count and type let the compiler keep the accumulators in registers. */
#define QUERY_COUNT_CASE(product, count)                                                       \
    case count:                                                                                \
        if (count > ATTENTION_ROWS) break;                                                     \
        if (type == CACHE_INT8) product(*rows, min_int(count, ATTENTION_ROWS), CACHE_INT8);    \
        else if (type == CACHE_FLOAT16)                                                        \
            product(*rows, min_int(count, ATTENTION_ROWS), CACHE_FLOAT16);                     \
        else product(*rows, min_int(count, ATTENTION_ROWS), CACHE_FLOAT32);                    \
        break;

#define DEFINE_DISPATCH(name, product)                                                         \
    NOINLINE void name(const TileRows *rows, int num_queries) {                                \
        CacheType type = rows->tile->type;                                                     \
        switch (num_queries) {                                                                 \
            QUERY_COUNT_CASE(product, 1) QUERY_COUNT_CASE(product, 2)                          \
            QUERY_COUNT_CASE(product, 3) QUERY_COUNT_CASE(product, 4)                          \
            QUERY_COUNT_CASE(product, 5) QUERY_COUNT_CASE(product, 6)                          \
        }                                                                                      \
    }

DEFINE_DISPATCH(dispatch_scores, score_keys)
DEFINE_DISPATCH(dispatch_values, add_values)

/* Runs a product in register tiles of about equal height. Only the first has anything to fetch. */
INLINE void run_product(void (*product)(const TileRows *, int), TileRows rows, int num_queries,
                        const int max_rows) {
    while (num_queries) {
        int count = num_queries >= 2 * max_rows ? max_rows
                    : num_queries > max_rows    ? (num_queries + 1) / 2
                                                : num_queries;
        product(&rows, count);
        rows.states += count, rows.weights += count, num_queries -= count;
        rows.prefetched = rows.tile->blocks;
    }
}

static void attend_tile(QueryState *states, int num_queries, const KeyTile *tile) {
    TileWeights weights[PASS_QUERIES];
    for (int first = 0; first < num_queries; first += PASS_QUERIES) {
        int count = min_int(PASS_QUERIES, num_queries - first);
        TileRows rows = {states + first, weights, tile, first ? tile->blocks : tile->next_blocks};
        /* Without a signed product of bytes, `dot_quads` needs registers of its own. */
        if (RANGE_MATTERS && tile->type == CACHE_INT8) run_product(dispatch_scores, rows, count, 4);
        else run_product(dispatch_scores, rows, count, ATTENTION_ROWS);
        weigh_values(states + first, weights, count, tile);
        run_product(dispatch_values, rows, count, ATTENTION_ROWS);
    }
}

/* Decodes a tile of int8 latents, once for all the queries, and attends to the result. */
NOINLINE void attend_int8_latents(QueryState *states, int num_queries, KeyTile tile) {
    _Alignas(64) float decoded[TILE_TOKENS * MAX_HEAD_SIZE];
    int padded_head = tile.padded_head, num_groups = ceil_div(padded_head, LATENT_GROUP);
    for (int key = tile.begin; key < tile.end; key++) {
        const char *block = tile.blocks[key / BLOCK_SIZE];
        const int8_t *codes = (const int8_t *)block + key % BLOCK_SIZE * padded_head;
        const float *scales = scales_after(block, padded_head) + key % BLOCK_SIZE * num_groups;
        for (int i = 0; i < padded_head; i += LANES) {
            Floats levels = __builtin_convertvector(load_bytes(codes + i), Floats);
            store(decoded + key * padded_head + i, levels * scales[i / LATENT_GROUP]);
        }
    }
    tile.type = CACHE_FLOAT32;
    for (int block = 0; block < TILE_BLOCKS; block++)
        tile.blocks[block] = tile.next_blocks[block] =
            (const char *)(decoded + block * BLOCK_SIZE * padded_head);
    attend_tile(states, num_queries, &tile);
}
