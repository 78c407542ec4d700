/* An encoder's attention, in which every row sees every row. Each key is read by all the queries,
 * so it pays to round keys and values to int16 first: integer products take half the instructions.
 *
 * Queries and keys have a scale each. Values have one for each column of a tile, and weights are
 * relative to their own tile's best score, so that a long tail of small ones is not lost. */

#define WEIGHT_BITS 14
#define VALUE_LEVELS 2047 /* FULL_TILE x 2^WEIGHT_BITS x this still fits an int32 */

typedef struct {
    const FullAttention *op;
    int rows, tiles, spans, padded_head;
    float key_levels; /* and queries': the most for which a head's products fit an int32 */
    char *packed;     /* [head][tile] */
} FullJob;

typedef struct {
    int32_t *key_pairs;   /* [padded head / 2][FULL_TILE], each two columns of a key */
    int32_t *value_pairs; /* [FULL_TILE / 2][padded head], each one column of two values */
    float *key_scales, *value_scales;
    int count;
} PackedTile;

typedef struct {
    Floats weight_sum; /* summed across lanes at the end */
    _Alignas(64) int16_t levels[MAX_HEAD], weights[FULL_TILE];
    _Alignas(64) float mixed[MAX_HEAD], scores[FULL_TILE];
    float scale, peak; /* scores are logarithms to base 2 */
    float kept, added; /* the factors of `mixed` and of the present tile */
} FullQuery;

INLINE PackedTile packed_tile(const FullJob *job, int head, int tile) {
    int pairs = job->padded_head * FULL_TILE / 2;
    size_t offset = ((size_t)head * job->tiles + tile) * packed_tile_bytes(job->padded_head);
    int32_t *words = (int32_t *)(job->packed + offset);
    float *scales = (float *)(words + 2 * pairs);
    return (PackedTile){words, words + pairs, scales, scales + FULL_TILE,
                        smaller(FULL_TILE, job->rows - tile * FULL_TILE)};
}

INLINE Floats load_head(const FullJob *job, Rows rows, int row, int head, int column) {
    int size = job->op->head_size;
    if (row >= job->rows || column >= size) return splat(0);
    return load_some(row_at(rows, row) + head * size + column, size - column, 0);
}

/* Returns the scale, which is NaN unless every number is finite. */
static float round_head(int16_t *levels, const FullJob *job, Rows rows, int row, int head) {
    Floats peaks = splat(0), poison = splat(0);
    for (int i = 0; i < job->padded_head; i += LANES) {
        Floats values = load_head(job, rows, row, head, i);
        peaks = maximum(peaks, magnitude(values));
        poison = multiply_add(values, splat(0), poison);
    }
    float scale = greater(max_lanes(peaks), 1e-30f) / job->key_levels + sum_lanes(poison);
    for (int i = 0; i < job->padded_head; i += LANES)
        save_shorts(levels + i, nearest(load_head(job, rows, row, head, i) * (1 / scale)));
    return scale;
}

static void pack_tile(const void *context, int task) {
    const FullJob *job = context;
    int head = task / job->tiles, first = task % job->tiles * FULL_TILE, padded = job->padded_head;
    PackedTile tile = packed_tile(job, head, task % job->tiles);
    float key_poison = 0; /* rounding the weights would hide it, so the values' scales carry it */
    for (int key = 0; key < FULL_TILE; key++) {
        int16_t levels[MAX_HEAD];
        tile.key_scales[key] = round_head(levels, job, job->op->keys, first + key, head);
        key_poison += tile.key_scales[key] * 0;
        for (int pair = 0; pair < padded / 2; pair++)
            memcpy(tile.key_pairs + pair * FULL_TILE + key, levels + 2 * pair, sizeof(int32_t));
    }
    for (int i = 0; i < padded; i += LANES) {
        Floats values[FULL_TILE], peaks = splat(1e-30f), poison = splat(key_poison);
        for (int key = 0; key < FULL_TILE; key++) {
            values[key] = load_head(job, job->op->values, first + key, head, i);
            peaks = maximum(peaks, magnitude(values[key]));
            poison = multiply_add(values[key], splat(0), poison);
        }
        Floats scales = peaks / VALUE_LEVELS + poison, inverse = 1 / scales;
        save(tile.value_scales + i, scales);
        for (int key = 0; key < FULL_TILE; key += 2) {
            Bits pairs = ((Bits)nearest(values[key] * inverse) & 0xFFFF) |
                         (Bits)nearest(values[key + 1] * inverse) << 16;
            memcpy(tile.value_pairs + key / 2 * padded + i, &pairs, sizeof pairs);
        }
    }
}

typedef Sums QuerySums[ATTENTION_ROWS][ATTENTION_VECTORS];

/* Each query's levels or weights, times `vectors` of the columns of int32 [pairs][stride]. */
INLINE void multiply_pairs(QuerySums sums, const FullQuery *queries, const bool by_weights,
                           const int32_t *matrix, int pairs, int stride, const int vectors) {
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = (Sums){0};
    _Pragma("GCC unroll 1") for (int i = 0; i < pairs; i++, matrix += stride) {
        Ints columns[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) memcpy(columns + v, matrix + v * LANES, sizeof(Ints));
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++) {
            int32_t pair;
            memcpy(&pair, (by_weights ? queries[q].weights : queries[q].levels) + 2 * i, sizeof pair);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[q][v] = dot_pairs(sums[q][v], columns[v], pair + (Ints){0});
        }
    }
}

INLINE Floats as_floats(Sums sums) { return __builtin_convertvector(joined(sums), Floats); }

static void score_tile(FullQuery *queries, const PackedTile *tile, int padded_head) {
    for (int first = 0; first < FULL_TILE; first += ATTENTION_VECTORS * LANES) {
        QuerySums sums;
        multiply_pairs(sums, queries, false, tile->key_pairs + first, padded_head / 2, FULL_TILE,
                       ATTENTION_VECTORS);
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                int at = first + v * LANES;
                Floats scales = load(tile->key_scales + at) * queries[q].scale;
                save(queries[q].scores + at, as_floats(sums[q][v]) * scales);
            }
    }
}

/* 2^(x + WEIGHT_BITS) for x <= 0, to about the nearest integer. */
INLINE Ints weight_levels(Floats x) {
    static const float series[] = {0.05550411f, 0.24022651f, 0.69314718f, 1};
    x = maximum(x, splat(-WEIGHT_BITS - 2));
    Floats shifted = x + (ROUNDER + WEIGHT_BITS), rest = x - (shifted - (ROUNDER + WEIGHT_BITS));
    Floats power = splat(0.00961813f);
    UNROLL for (int i = 0; i < 4; i++) power = multiply_add(power, rest, splat(series[i]));
    return nearest((Floats)((Bits)power + ((Bits)shifted << 23)));
}

INLINE void weigh_tile(FullQuery *query, int count) {
    float *scores = query->scores;
    for (int i = count; i < FULL_TILE; i++) scores[i] = -INFINITY;
    Floats peaks = load(scores);
    UNROLL for (int i = LANES; i < FULL_TILE; i += LANES) peaks = maximum(peaks, load(scores + i));
    float peak = max_lanes(peaks);
    Ints sum = {0};
    UNROLL for (int i = 0; i < FULL_TILE; i += LANES) {
        Ints levels = weight_levels(load(scores + i) - peak);
        save_shorts(query->weights + i, levels);
        sum += levels;
    }
    float fade = exp_nonpositive(splat(-0.69314718f * fabsf(peak - query->peak)))[0];
    query->kept = peak > query->peak ? fade : 1;
    query->added = peak > query->peak ? 1 : fade;
    query->peak = greater(peak, query->peak);
    query->weight_sum =
        query->weight_sum * query->kept + __builtin_convertvector(sum, Floats) * query->added;
}

INLINE void mix_columns(FullQuery *queries, const PackedTile *tile, int padded_head, int first,
                        const int vectors) {
    QuerySums sums;
    multiply_pairs(sums, queries, true, tile->value_pairs + first, FULL_TILE / 2, padded_head, vectors);
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *mixed = queries[q].mixed + first + v * LANES;
            Floats scales = load(tile->value_scales + first + v * LANES) * queries[q].added;
            save(mixed, multiply_add(as_floats(sums[q][v]), scales, load(mixed) * queries[q].kept));
        }
}

static void mix_tile(FullQuery *queries, const PackedTile *tile, int padded_head) {
    int first = 0;
    for (; first + ATTENTION_VECTORS * LANES <= padded_head; first += ATTENTION_VECTORS * LANES)
        mix_columns(queries, tile, padded_head, first, ATTENTION_VECTORS);
    for (; first < padded_head; first += LANES) mix_columns(queries, tile, padded_head, first, 1);
}

static void attend_all_span(const void *context, int task) {
    const FullJob *job = context;
    const FullAttention *op = job->op;
    int head = task / job->spans, first = task % job->spans * SPAN_QUERIES, padded = job->padded_head;
    int count = smaller(SPAN_QUERIES, job->rows - first);
    int filled = divide_up(count, ATTENTION_ROWS) * ATTENTION_ROWS; /* the extra ones are zeros */
    _Static_assert(SPAN_QUERIES % ATTENTION_ROWS == 0, "a span is whole register tiles");

    FullQuery queries[SPAN_QUERIES];
    for (int q = 0; q < filled; q++) {
        FullQuery *query = queries + q;
        query->scale = round_head(query->levels, job, op->queries, first + q, head);
        query->scale *= op->scale * 1.44269504f;
        query->peak = -FLT_MAX;
        query->weight_sum = splat(query->scale * 0); /* NaN must reach the output */
        memset(query->mixed, 0, padded * sizeof(float));
    }
    for (int index = 0; index < job->tiles; index++) {
        PackedTile tile = packed_tile(job, head, index);
        for (int q = 0; q < filled; q += ATTENTION_ROWS) score_tile(queries + q, &tile, padded);
        for (int q = 0; q < filled; q++) weigh_tile(queries + q, tile.count);
        for (int q = 0; q < filled; q += ATTENTION_ROWS) mix_tile(queries + q, &tile, padded);
    }
    for (int q = 0; q < count; q++) {
        float *out = row_at(op->out, first + q) + head * op->head_size;
        float inverse = 1 / sum_lanes(queries[q].weight_sum);
        for (int i = 0; i < op->head_size; i += LANES)
            save_some(out + i, load(queries[q].mixed + i) * inverse, op->head_size - i);
    }
}

static void attend_all(const FullAttention *op, int rows, void *scratch) {
    int heads = op->queries.width / op->head_size, padded = pad_head(op->head_size);
    FullJob job = {op, rows, divide_up(rows, FULL_TILE), divide_up(rows, SPAN_QUERIES), padded,
                   floorf(sqrtf(0x1p31f / padded)) - 1, scratch};
    pool_run(pack_tile, &job, heads * job.tiles);
    pool_run(attend_all_span, &job, heads * job.spans);
}
