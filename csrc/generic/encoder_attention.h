/* Bidirectional attention over one sequence. Every query reads every key, so it pays to quantize
 * keys and values to int16 first: integer products take half as many instructions.
 *
 * Each query and each key has its own scale, and values have one for each column of a tile.
 * Probabilities are relative to the best score in their own tile, so that a long tail of small
 * ones is not rounded away. */

#define PROBABILITY_BITS 14
#define MAX_VALUE_LEVEL 2047 /* ENCODER_TILE x 2^PROBABILITY_BITS x this still fits an int32 */

typedef struct {
    const EncoderAttentionOp *op;
    int num_rows, num_tiles, num_spans, padded_head;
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
    _Alignas(64) int16_t quantized[MAX_HEAD_SIZE], probabilities[ENCODER_TILE];
    _Alignas(64) float acc[MAX_HEAD_SIZE], scores[ENCODER_TILE];
    float scale, max_score;     /* scores are in units of log2 */
    float old_scale, new_scale; /* the factors for `acc` and for the present tile */
} EncoderQueryState;

INLINE PackedTile packed_tile(const EncoderJob *job, int head, int tile) {
    int num_pairs = job->padded_head * ENCODER_TILE / 2;
    size_t offset = ((size_t)head * job->num_tiles + tile) * packed_tile_bytes(job->padded_head);
    int32_t *words = (int32_t *)(job->packed + offset);
    float *scales = (float *)(words + 2 * num_pairs);
    return (PackedTile){words, words + num_pairs, scales, scales + ENCODER_TILE,
                        min_int(ENCODER_TILE, job->num_rows - tile * ENCODER_TILE)};
}

INLINE Floats load_head(const EncoderJob *job, Rows source, int row, int head, int column) {
    int size = job->op->head_size;
    if (row >= job->num_rows || column >= size) return splat(0);
    return load_partial(row_at(source, row) + head * size + column, size - column, 0);
}

/* Quantizes one head of one row. Returns its scale, which is NaN unless every value is finite. */
static float quantize_head(int16_t *quantized, const EncoderJob *job, Rows source, int row,
                           int head) {
    ValueRange range = empty_range();
    for (int i = 0; i < job->padded_head; i += LANES)
        extend_range(&range, load_head(job, source, row, head, i));
    float scale = max_lanes(range.abs_max) / job->max_key_level + sum_lanes(range.nan_probe);
    for (int i = 0; i < job->padded_head; i += LANES)
        store_shorts(quantized + i,
                     round_to_int(load_head(job, source, row, head, i) * (1 / scale)));
    return scale;
}

static void pack_tile(const void *context, int task) {
    const EncoderJob *job = context;
    int head = task / job->num_tiles, first = task % job->num_tiles * ENCODER_TILE;
    int padded_head = job->padded_head;
    PackedTile tile = packed_tile(job, head, task % job->num_tiles);
    /* Quantizing the probabilities would hide a key's NaN, so the values' scales carry it. */
    float key_nan_probe = 0;
    for (int key = 0; key < ENCODER_TILE; key++) {
        int16_t quantized[MAX_HEAD_SIZE];
        tile.key_scales[key] = quantize_head(quantized, job, job->op->keys, first + key, head);
        key_nan_probe += tile.key_scales[key] * 0;
        for (int pair = 0; pair < padded_head / 2; pair++)
            memcpy(tile.key_pairs + pair * ENCODER_TILE + key, quantized + 2 * pair,
                   sizeof(int32_t));
    }
    for (int i = 0; i < padded_head; i += LANES) {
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
            memcpy(tile.value_pairs + key / 2 * padded_head + i, &pairs, sizeof pairs);
        }
    }
}

typedef Sums QuerySums[ATTENTION_ROWS][ATTENTION_VECTORS];

/* Multiplies each query, or its probabilities, by `num_vectors` vectors of columns of a matrix of
 * int16 pairs, [pairs][stride]. */
INLINE void multiply_pairs(QuerySums sums, const EncoderQueryState *states,
                           const bool use_probabilities, const int32_t *matrix, int num_pairs,
                           int stride, const int num_vectors) {
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < num_vectors; v++) sums[q][v] = (Sums){0};
    _Pragma("GCC unroll 1") for (int i = 0; i < num_pairs; i++, matrix += stride) {
        Ints columns[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < num_vectors; v++)
            memcpy(columns + v, matrix + v * LANES, sizeof(Ints));
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++) {
            const int16_t *factors =
                use_probabilities ? states[q].probabilities : states[q].quantized;
            int32_t pair;
            memcpy(&pair, factors + 2 * i, sizeof pair);
            UNROLL for (int v = 0; v < num_vectors; v++)
                sums[q][v] = dot_pairs(sums[q][v], columns[v], pair + (Ints){0});
        }
    }
}

static void score_tile(EncoderQueryState *states, const PackedTile *tile, int padded_head) {
    for (int first = 0; first < ENCODER_TILE; first += ATTENTION_VECTORS * LANES) {
        QuerySums sums;
        multiply_pairs(sums, states, false, tile->key_pairs + first, padded_head / 2, ENCODER_TILE,
                       ATTENTION_VECTORS);
        UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                int at = first + v * LANES;
                Floats scales = load(tile->key_scales + at) * states[q].scale;
                store(states[q].scores + at, sums_to_floats(sums[q][v]) * scales);
            }
    }
}

/* Computes 2^(x + PROBABILITY_BITS) for x <= 0, to about the nearest integer. */
INLINE Ints quantized_exp2(Floats x) {
    static const float series[] = {0.05550411f, 0.24022651f, 0.69314718f, 1};
    x = maximum(x, splat(-PROBABILITY_BITS - 2));
    Floats shifted = x + (ROUNDING_MAGIC + PROBABILITY_BITS);
    Floats fraction = x - (shifted - (ROUNDING_MAGIC + PROBABILITY_BITS));
    Floats polynomial = splat(0.00961813f);
    UNROLL for (int i = 0; i < 4; i++)
        polynomial = multiply_add(polynomial, fraction, splat(series[i]));
    return round_to_int((Floats)((Bits)polynomial + ((Bits)shifted << 23)));
}

INLINE void update_tile_softmax(EncoderQueryState *state, int count) {
    float *scores = state->scores;
    for (int i = count; i < ENCODER_TILE; i++) scores[i] = -INFINITY;
    Floats maxima = load(scores);
    UNROLL for (int i = LANES; i < ENCODER_TILE; i += LANES)
        maxima = maximum(maxima, load(scores + i));
    float max_score = max_lanes(maxima);
    Ints sum = {0};
    UNROLL for (int i = 0; i < ENCODER_TILE; i += LANES) {
        Ints quantized = quantized_exp2(load(scores + i) - max_score);
        store_shorts(state->probabilities + i, quantized);
        sum += quantized;
    }
    float rescale = exp_nonpositive(splat(-0.69314718f * fabsf(max_score - state->max_score)))[0];
    state->old_scale = max_score > state->max_score ? rescale : 1;
    state->new_scale = max_score > state->max_score ? 1 : rescale;
    state->max_score = max_float(max_score, state->max_score);
    state->exp_sum =
        state->exp_sum * state->old_scale + __builtin_convertvector(sum, Floats) * state->new_scale;
}

INLINE void accumulate_columns(EncoderQueryState *states, const PackedTile *tile, int padded_head,
                               int first, const int num_vectors) {
    QuerySums sums;
    multiply_pairs(sums, states, true, tile->value_pairs + first, ENCODER_TILE / 2, padded_head,
                   num_vectors);
    UNROLL for (int q = 0; q < ATTENTION_ROWS; q++)
        UNROLL for (int v = 0; v < num_vectors; v++) {
            float *acc = states[q].acc + first + v * LANES;
            Floats scales = load(tile->value_scales + first + v * LANES) * states[q].new_scale;
            Floats previous = load(acc) * states[q].old_scale;
            store(acc, multiply_add(sums_to_floats(sums[q][v]), scales, previous));
        }
}

static void accumulate_tile(EncoderQueryState *states, const PackedTile *tile, int padded_head) {
    int first = 0;
    for (; first + ATTENTION_VECTORS * LANES <= padded_head; first += ATTENTION_VECTORS * LANES)
        accumulate_columns(states, tile, padded_head, first, ATTENTION_VECTORS);
    for (; first < padded_head; first += LANES)
        accumulate_columns(states, tile, padded_head, first, 1);
}

static void attend_encoder_span(const void *context, int task) {
    const EncoderJob *job = context;
    const EncoderAttentionOp *op = job->op;
    int head = task / job->num_spans, first = task % job->num_spans * SPAN_QUERIES;
    int padded_head = job->padded_head;
    int count = min_int(SPAN_QUERIES, job->num_rows - first);
    int padded_count = ceil_div(count, ATTENTION_ROWS) * ATTENTION_ROWS; /* with zero queries */
    _Static_assert(SPAN_QUERIES % ATTENTION_ROWS == 0, "a span is whole register tiles");

    EncoderQueryState states[SPAN_QUERIES];
    for (int q = 0; q < padded_count; q++) {
        EncoderQueryState *state = states + q;
        state->scale = quantize_head(state->quantized, job, op->queries, first + q, head);
        state->scale *= op->scale * 1.44269504f;
        state->max_score = -FLT_MAX;
        state->exp_sum = splat(state->scale * 0); /* NaN must reach the output */
        memset(state->acc, 0, padded_head * sizeof(float));
    }
    for (int index = 0; index < job->num_tiles; index++) {
        PackedTile tile = packed_tile(job, head, index);
        for (int q = 0; q < padded_count; q += ATTENTION_ROWS)
            score_tile(states + q, &tile, padded_head);
        for (int q = 0; q < padded_count; q++) update_tile_softmax(states + q, tile.count);
        for (int q = 0; q < padded_count; q += ATTENTION_ROWS)
            accumulate_tile(states + q, &tile, padded_head);
    }
    for (int q = 0; q < count; q++) {
        float *out = row_at(op->out, first + q) + head * op->head_size;
        float inverse = 1 / sum_lanes(states[q].exp_sum);
        for (int i = 0; i < op->head_size; i += LANES)
            store_partial(out + i, load(states[q].acc + i) * inverse, op->head_size - i);
    }
}

static void encoder_attention(const EncoderAttentionOp *op, int num_rows, void *scratch) {
    int num_heads = op->queries.width / op->head_size, padded_head = pad_head(op->head_size);
    int num_tiles = ceil_div(num_rows, ENCODER_TILE), num_spans = ceil_div(num_rows, SPAN_QUERIES);
    float max_key_level = floorf(sqrtf(0x1p31f / padded_head)) - 1;
    EncoderJob job = {op, num_rows, num_tiles, num_spans, padded_head, max_key_level, scratch};
    pool_run(pack_tile, &job, num_heads * num_tiles);
    pool_run(attend_encoder_span, &job, num_heads * num_spans);
}
