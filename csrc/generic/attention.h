/* Paged attention with a running softmax. Every query folds in the same tiles of absolute
 * positions in the same order, read from the stored cache, whether it belongs to a prompt or to
 * decoding. A task is one key-value head and a span of one request's queries; within it, queries
 * whose tables hold the same blocks for a tile go through that tile together. */

#define TILE_BLOCKS 4
#define TILE_TOKENS (TILE_BLOCKS * BLOCK_TOKENS)
#define SPAN_QUERIES 48

typedef struct {
    const Attention *op;
    int sharing; /* query heads for each key-value head */
    int span_count;
    const int *span_starts; /* query q is head q % sharing of row q / sharing */
} AttentionJob;

typedef struct {
    Floats weight_sum; /* summed across lanes at the end */
    float peak;
    int position;
    const int32_t *table;
    _Alignas(64) float scaled[MAX_HEAD];
    _Alignas(64) float mixed[MAX_HEAD];
    _Alignas(64) float weights[TILE_TOKENS];
} Query;

typedef struct {
    const char *blocks[TILE_BLOCKS];
    const char *next_blocks[TILE_BLOCKS]; /* only to prefetch */
    int origin;     /* the tile's first position */
    int begin, end; /* offsets that some query sees */
} KeyTile;

INLINE Floats load_cached(const char *source, int index, const bool half) {
    return half ? load_halves((const uint16_t *)source + index)
                : load((const float *)source + index);
}

/* Blocks are too small and scattered for the CPU to prefetch. With few queries, which wait on
 * memory, scoring fetches this tile's values and mixing fetches the next tile's keys. */
INLINE void score_keys(Query *queries, const int count, const KeyTile *tile, int head_size,
                       int padded_head, const bool half) {
    for (int first = 0; first < tile->end; first += ATTENTION_VECTORS * LANES) {
        Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
        const char *keys[ATTENTION_VECTORS];
        UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
            int offset = first + v * LANES;
            keys[v] = tile->blocks[offset / BLOCK_TOKENS] + offset % BLOCK_TOKENS * (half ? 2 : 4);
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        for (int i = 0; i < head_size; i++) {
            Floats column[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                column[v] = load_cached(keys[v], i * BLOCK_TOKENS, half);
                if (count < ATTENTION_ROWS && v * LANES % BLOCK_TOKENS == 0)
                    __builtin_prefetch(keys[v] + (padded_head + i) * BLOCK_TOKENS * (half ? 2 : 4));
            }
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    sums[q][v] = multiply_add(column[v], splat(queries[q].scaled[i]), sums[q][v]);
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                save(queries[q].weights + first + v * LANES, sums[q][v]);
    }
}

/* Turns a tile's scores into weights. A tile that the query cannot see changes nothing. */
INLINE void weigh_scores(Query *query, const Attention *op, int origin) {
    float *weights = query->weights;
    int begin = smaller(first_visible(op, query->position) - origin, TILE_TOKENS);
    for (int i = 0; i < begin; i++) weights[i] = -INFINITY;
    for (int i = larger(query->position + 1 - origin, 0); i < TILE_TOKENS; i++)
        weights[i] = -INFINITY;

    Floats peaks = load(weights);
    UNROLL for (int i = LANES; i < TILE_TOKENS; i += LANES)
        peaks = maximum(peaks, load(weights + i));
    if (any_greater(peaks, splat(query->peak))) {
        float peak = max_lanes(peaks);
        Floats fade = exp_nonpositive(splat(query->peak - peak));
        query->peak = peak;
        query->weight_sum *= fade;
        for (int i = 0; i < op->cache.padded_head; i += LANES)
            save(query->mixed + i, load(query->mixed + i) * fade);
    }
    Floats sum = query->weight_sum, peak = splat(query->peak);
    UNROLL for (int i = 0; i < TILE_TOKENS; i += LANES) {
        Floats weight = exp_nonpositive(load(weights + i) - peak);
        save(weights + i, weight);
        sum += weight;
    }
    query->weight_sum = sum;
}

INLINE void mix_values(Query *queries, const int count, const KeyTile *tile, int padded_head,
                       int first, const int vectors, const bool half) {
    Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[q][v] = load(queries[q].mixed + first + v * LANES);
    /* Slots outside [begin, end) hold other requests' leftovers and are never read. */
    for (int i = tile->begin; i < tile->end;) {
        int stop = smaller(tile->end, (i / BLOCK_TOKENS + 1) * BLOCK_TOKENS);
        const int bytes = half ? 2 : 4;
        int offset = (i % BLOCK_TOKENS * padded_head + first) * bytes;
        const char *values = tile->blocks[i / BLOCK_TOKENS] + BLOCK_TOKENS * padded_head * bytes;
        const char *next_keys = tile->next_blocks[i / BLOCK_TOKENS];
        for (; i < stop; i++, offset += padded_head * bytes) {
            if (count < ATTENTION_ROWS)
                UNROLL for (int line = 0; line < vectors * LANES * bytes; line += 64)
                    __builtin_prefetch(next_keys + offset + line);
            Floats value[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++)
                value[v] = load_cached(values + offset, v * LANES, half);
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[q][v] = multiply_add(value[v], splat(queries[q].weights[i]), sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++)
            save(queries[q].mixed + first + v * LANES, sums[q][v]);
}

INLINE void fold_tile(Query *queries, const int count, const KeyTile *tile, const Attention *op,
                      const bool half) {
    score_keys(queries, count, tile, op->cache.head_size, op->cache.padded_head, half);
    for (int q = 0; q < count; q++) weigh_scores(queries + q, op, tile->origin);
    int padded_head = op->cache.padded_head, first = 0;
    for (; first + ATTENTION_VECTORS * LANES <= padded_head; first += ATTENTION_VECTORS * LANES)
        mix_values(queries, count, tile, padded_head, first, ATTENTION_VECTORS, half);
    for (; first < padded_head; first += LANES)
        mix_values(queries, count, tile, padded_head, first, 1, half);
}

#define FOLD_CASE(count)                                                                     \
    case count:                                                                              \
        if (count > ATTENTION_ROWS) break;                                                   \
        if (op->cache.half) fold_tile(queries, smaller(count, ATTENTION_ROWS), tile, op, true); \
        else fold_tile(queries, smaller(count, ATTENTION_ROWS), tile, op, false);            \
        break;

static void fold_few(Query *queries, int count, const KeyTile *tile, const Attention *op) {
    switch (count) {
        FOLD_CASE(1) FOLD_CASE(2) FOLD_CASE(3) FOLD_CASE(4) FOLD_CASE(5) FOLD_CASE(6)
    }
}

INLINE bool share_tile(const Query *a, const Query *b, int origin) {
    if (a->table == b->table) return true;
    int block = origin / BLOCK_TOKENS;
    return smaller(a->position, b->position) >= origin + TILE_TOKENS - 1 &&
           !memcmp(a->table + block, b->table + block, TILE_BLOCKS * sizeof(int32_t));
}

INLINE const char *find_block(const Attention *op, int head, const int32_t *table, int offset) {
    /* A sliding window's table has holes. No query sees them, so any block may stand in. */
    int block = table[offset / BLOCK_TOKENS];
    return keys_at(&op->cache, head, (unsigned)block < (unsigned)op->cache.blocks ? block : 0);
}

/* Folds the tile at `origin` into `count` queries that share its blocks. */
static void fold_shared(Query *queries, int count, const Attention *op, int head, int origin) {
    int begin = INT32_MAX, end = 0;
    for (int q = 0; q < count; q++) {
        begin = smaller(begin, first_visible(op, queries[q].position));
        end = larger(end, queries[q].position + 1);
    }
    KeyTile tile = {.origin = origin};
    tile.begin = larger(begin - origin, 0);
    tile.end = smaller(end - origin, TILE_TOKENS);
    if (tile.begin >= tile.end) return;
    for (int block = 0; block < TILE_BLOCKS; block++) {
        int offset = origin + smaller(block * BLOCK_TOKENS, tile.end - 1);
        tile.blocks[block] = find_block(op, head, queries->table, offset);
        offset = smaller(offset + TILE_TOKENS, end - 1);
        tile.next_blocks[block] = find_block(op, head, queries->table, offset);
    }
    int few = divide_up(count, divide_up(count, ATTENTION_ROWS));
    for (int q = 0; q < count; q += few) fold_few(queries + q, smaller(few, count - q), &tile, op);
}

static void attend_span(const void *context, int task) {
    const AttentionJob *job = context;
    const Attention *op = job->op;
    int head = task / job->span_count, head_size = op->cache.head_size;
    int first = job->span_starts[task % job->span_count];
    int count = job->span_starts[task % job->span_count + 1] - first;

    Query queries[SPAN_QUERIES];
    float *outputs[SPAN_QUERIES];
    int begin = INT32_MAX, last = 0;
    for (int q = 0; q < count; q++) {
        int row = (first + q) / job->sharing;
        int column = (head * job->sharing + (first + q) % job->sharing) * head_size;
        Query *query = queries + q;
        query->weight_sum = splat(0);
        query->peak = -FLT_MAX;
        query->position = op->positions[row];
        query->table = op->block_ids + op->table_starts[row];
        const float *source = row_at(op->queries, row) + column;
        for (int i = 0; i < head_size; i += LANES)
            save(query->scaled + i, load_some(source + i, head_size - i, 0) * op->scale);
        memset(query->mixed, 0, op->cache.padded_head * sizeof(float));
        outputs[q] = row_at(op->out, row) + column;
        begin = smaller(begin, first_visible(op, query->position));
        last = larger(last, query->position);
    }

    for (int origin = begin - begin % TILE_TOKENS; origin <= last; origin += TILE_TOKENS) {
        for (int q = 0, next; q < count; q = next) {
            for (next = q + 1; next < count && share_tile(queries + q, queries + next, origin);)
                next++;
            fold_shared(queries + q, next - q, op, head, origin);
        }
    }

    for (int q = 0; q < count; q++) {
        float inverse = 1 / sum_lanes(queries[q].weight_sum);
        for (int i = 0; i < head_size; i += LANES)
            save_some(outputs[q] + i, load(queries[q].mixed + i) * inverse, head_size - i);
    }
}

static void attend(const Attention *op, int rows, void *scratch) {
    int sharing = op->queries.width / op->cache.head_size / op->cache.heads;
    int *span_starts = scratch, spans = 0;
    for (int row = 0, end; row < rows; row = end) {
        for (end = row + 1; end < rows && op->requests[end] == op->requests[row];) end++;
        for (int query = row * sharing; query < end * sharing; query += SPAN_QUERIES)
            span_starts[spans++] = query;
    }
    span_starts[spans] = rows * sharing;
    pool_run(attend_span, &(AttentionJob){op, sharing, spans, span_starts},
             spans * op->cache.heads);
}
