/* Bidirectional attention over one sequence. Every query reads every key, so it pays to quantize
 * keys and values to int16 first: integer products take half as many instructions.
 *
 * Each query and each key has its own scale, and values have one for each column of a tile.
 * Softmax weights are relative to the best score in their own tile, so that a long tail of small
 * weights is not rounded away. */

#define WEIGHT_BITS 14
#define MAX_VALUE_LEVEL 2047 /* ENCODER_TILE x 2^WEIGHT_BITS x this still fits an int32 */

typedef struct {
    const EncoderAttentionOp *op;
    int rows, tiles, spans, padded_head;
    float max_key_level; /* for queries too; keeps a head's dot product within an int32 */
    char *packed;        /* [head][tile] */
} EncoderJob;

typedef struct {
    int32_t *key_pairs;   /* [padded head / 2][ENCODER_TILE]: two columns of one key */
    int32_t *value_pairs; /* [ENCODER_TILE / 2][padded head]: one column of two values */
    float *key_scales, *value_scales;
    int count;
} PackedTile;

typedef struct {
    Floats exp_sum; /* summed across lanes at the end */
    _Alignas(64) int16_t quantized[MAX_HEAD_SIZE], weights[ENCODER_TILE];
    _Alignas(64) float acc[MAX_HEAD_SIZE], scores[ENCODER_TILE];
    float scale, max_score;     /* scores are in units of log2 */
    float old_scale, new_scale; /* the factors for `acc` and for the present tile */
} EncoderQuery;

INLINE PackedTile packed_tile(const EncoderJob *job, int head, int tile) {
    int pairs = job->padded_head * ENCODER_TILE / 2;
    size_t offset = ((size_t)head * job->tiles + tile) * packed_tile_bytes(job->padded_head);
    int32_t *words = (int32_t *)(job->packed + offset);
    float *scales = (float *)(words + 2 * pairs);
    return (PackedTile){words, words + pairs, scales, scales + ENCODER_TILE,
                        min_int(ENCODER_TILE, job->rows - tile * ENCODER_TILE)};
}

INLINE Floats load_head(const EncoderJob *job, Rows rows, int row, int head, int column) {
    int size = job->op->head_size;
    if (row >= job->rows || column >= size) return splat(0);
    return load_partial(row_at(rows, row) + head * size + column, size - column, 0);
}

/* Quantizes one head of one row. Returns its scale, which is NaN unless every value is finite. */
static float quantize_head(int16_t *quantized, const EncoderJob *job, Rows rows, int row,
                           int head) {
    ValueRange range = empty_range();
    for (int i = 0; i < job->padded_head; i += LANES)
        extend_range(&range, load_head(job, rows, row, head, i));
    float scale = max_lanes(range.abs_max) / job->max_key_level + sum_lanes(range.nan_probe);
    for (int i = 0; i < job->padded_head; i += LANES)
        store_shorts(quantized + i, round_to_int(load_head(job, rows, row, head, i) * (1 / scale)));
    return scale;
}

static void pack_tile(const void *context, int task) {
    const EncoderJob *job = context;
    int head = task / job->tiles, first = task % job->tiles * ENCODER_TILE,
        padded = job->padded_head;
    PackedTile tile = packed_tile(job, head, task % job->tiles);
    /* Quantizing the softmax weights would hide a key's NaN, so the values' scales carry it. */
    float key_nan_probe = 0;
    for (int key = 0; key < ENCODER_TILE; key++) {
        int16_t quantized[MAX_HEAD_SIZE];
        tile.key_scales[key] = quantize_head(quantized, job, job->op->keys, first + key, head);
        key_nan_probe += tile.key_scales[key] * 0;
        for (int pair = 0; pair < padded / 2; pair++)
            memcpy(tile.key_pairs + pair * ENCODER_TILE + key, quantized + 2 * pair,
                   sizeof(int32_t));
    }
    for (int i = 0; i < padded; i += LANES) {
        Floats values[ENCODER_TILE];
        ValueRange range = empty_range();
        for (int key = 0; key < ENCODER_TILE; key++) {
            values[key] = load_head(job, job->op->values, first + key, head, i);
            extend_range(&range, values[key]);
        }
        Floats scales = range.abs_max / MAX_VALUE_LEVEL + range.nan_probe + key_nan_probe;
        Floats inverse = 1 / scales;
        store(tile.value_scales + i, scales);
        for (int key = 0; key < ENCODER_TILE; key += 2) {
            Bits pairs = ((Bits)round_to_int(values[key] * inverse) & 0xFFFF) |
                         (Bits)round_to_int(values[key + 1] * inverse) << 16;
            memcpy(tile.value_pairs + key / 2 * padded + i, &pairs, sizeof pairs);
        }
    }
}

typedef Sums QuerySums[ATTENTION_ROWS][ATTENTION_VECTORS];

/* Multiplies each query, or its softmax weights, by `vectors` vectors of columns of a matrix of
 * int16 pairs, [pairs][stride]. */
INLINE void multiply_pairs(QuerySums sums, const EncoderQuery *queries, const bool use_weights,
                           const int32_t *matrix, int pairs, int stride, const int vectors) {
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = (Sums){0};
    _Pragma("GCC unroll 1") for (int i = 0; i < pairs; i++, matrix += stride) {
        Ints columns[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++)
            memcpy(columns + v, matrix + v * LANES, sizeof(Ints));
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++) {
            const int16_t *factors = use_weights ? queries[q].weights : queries[q].quantized;
            int32_t pair;
            memcpy(&pair, factors + 2 * i, sizeof pair);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[q][v] = dot_pairs(sums[q][v], columns[v], pair + (Ints){0});
        }
    }
}

static void score_tile(EncoderQuery *queries, const PackedTile *tile, int padded_head) {
    for (int first = 0; first < ENCODER_TILE; first += ATTENTION_VECTORS * LANES) {
        QuerySums sums;
        multiply_pairs(sums, queries, false, tile->key_pairs + first, padded_head / 2, ENCODER_TILE,
                       ATTENTION_VECTORS);
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                int at = first + v * LANES;
                Floats scales = load(tile->key_scales + at) * queries[q].scale;
                store(queries[q].scores + at, sums_to_floats(sums[q][v]) * scales);
            }
    }
}

/* Computes 2^(x + WEIGHT_BITS) for x <= 0, to about the nearest integer. */
INLINE Ints quantized_exp2(Floats x) {
    static const float series[] = {0.05550411f, 0.24022651f, 0.69314718f, 1};
    x = maximum(x, splat(-WEIGHT_BITS - 2));
    Floats shifted = x + (ROUNDING_MAGIC + WEIGHT_BITS);
    Floats fraction = x - (shifted - (ROUNDING_MAGIC + WEIGHT_BITS));
    Floats polynomial = splat(0.00961813f);
    UNROLL for (int i = 0; i < 4; i++)
        polynomial = multiply_add(polynomial, fraction, splat(series[i]));
    return round_to_int((Floats)((Bits)polynomial + ((Bits)shifted << 23)));
}

INLINE void update_tile_softmax(EncoderQuery *query, int count) {
    float *scores = query->scores;
    for (int i = count; i < ENCODER_TILE; i++) scores[i] = -INFINITY;
    Floats maxima = load(scores);
    UNROLL for (int i = LANES; i < ENCODER_TILE; i += LANES)
        maxima = maximum(maxima, load(scores + i));
    float max_score = max_lanes(maxima);
    Ints sum = {0};
    UNROLL for (int i = 0; i < ENCODER_TILE; i += LANES) {
        Ints quantized = quantized_exp2(load(scores + i) - max_score);
        store_shorts(query->weights + i, quantized);
        sum += quantized;
    }
    float rescale = exp_nonpositive(splat(-0.69314718f * fabsf(max_score - query->max_score)))[0];
    query->old_scale = max_score > query->max_score ? rescale : 1;
    query->new_scale = max_score > query->max_score ? 1 : rescale;
    query->max_score = max_float(max_score, query->max_score);
    query->exp_sum =
        query->exp_sum * query->old_scale + __builtin_convertvector(sum, Floats) * query->new_scale;
}

INLINE void accumulate_columns(EncoderQuery *queries, const PackedTile *tile, int padded_head,
                               int first, const int vectors) {
    QuerySums sums;
    multiply_pairs(sums, queries, true, tile->value_pairs + first, ENCODER_TILE / 2, padded_head,
                   vectors);
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *acc = queries[q].acc + first + v * LANES;
            Floats scales = load(tile->value_scales + first + v * LANES) * queries[q].new_scale;
            Floats previous = load(acc) * queries[q].old_scale;
            store(acc, multiply_add(sums_to_floats(sums[q][v]), scales, previous));
        }
}

static void accumulate_tile(EncoderQuery *queries, const PackedTile *tile, int padded_head) {
    int first = 0;
    for (; first + ATTENTION_VECTORS * LANES <= padded_head; first += ATTENTION_VECTORS * LANES)
        accumulate_columns(queries, tile, padded_head, first, ATTENTION_VECTORS);
    for (; first < padded_head; first += LANES)
        accumulate_columns(queries, tile, padded_head, first, 1);
}

static void attend_encoder_span(const void *context, int task) {
    const EncoderJob *job = context;
    const EncoderAttentionOp *op = job->op;
    int head = task / job->spans, first = task % job->spans * SPAN_QUERIES;
    int padded = job->padded_head;
    int count = min_int(SPAN_QUERIES, job->rows - first);
    int padded_count = ceil_div(count, ATTENTION_ROWS) * ATTENTION_ROWS; /* with zero queries */
    _Static_assert(SPAN_QUERIES % ATTENTION_ROWS == 0, "a span is whole register tiles");

    EncoderQuery queries[SPAN_QUERIES];
    for (int q = 0; q < padded_count; q++) {
        EncoderQuery *query = queries + q;
        query->scale = quantize_head(query->quantized, job, op->queries, first + q, head);
        query->scale *= op->scale * 1.44269504f;
        query->max_score = -FLT_MAX;
        query->exp_sum = splat(query->scale * 0); /* NaN must reach the output */
        memset(query->acc, 0, padded * sizeof(float));
    }
    for (int index = 0; index < job->tiles; index++) {
        PackedTile tile = packed_tile(job, head, index);
        for (int q = 0; q < padded_count; q += ATTENTION_ROWS)
            score_tile(queries + q, &tile, padded);
        for (int q = 0; q < padded_count; q++) update_tile_softmax(queries + q, tile.count);
        for (int q = 0; q < padded_count; q += ATTENTION_ROWS)
            accumulate_tile(queries + q, &tile, padded);
    }
    for (int q = 0; q < count; q++) {
        float *out = row_at(op->out, first + q) + head * op->head_size;
        float inverse = 1 / sum_lanes(queries[q].exp_sum);
        for (int i = 0; i < op->head_size; i += LANES)
            store_partial(out + i, load(queries[q].acc + i) * inverse, op->head_size - i);
    }
}

static void encoder_attention(const EncoderAttentionOp *op, int rows, void *scratch) {
    int heads = op->queries.width / op->head_size, padded = pad_head(op->head_size);
    EncoderJob job = {op, rows, ceil_div(rows, ENCODER_TILE), ceil_div(rows, SPAN_QUERIES), padded,
                   floorf(sqrtf(0x1p31f / padded)) - 1, scratch};
    pool_run(pack_tile, &job, heads * job.tiles);
    pool_run(attend_encoder_span, &job, heads * job.spans);
}
