/* Paged attention with a running softmax. Every query folds in the same tiles of absolute
 * positions in the same order, read from the stored cache, whether it belongs to a prompt or to
 * decoding. A task is one key-value head and a span of one request's queries; within it, queries
 * whose tables hold the same blocks for a tile go through that tile together.
 *
 * The softmax starts afresh in each segment of positions, and segments are merged in order. So
 * where there are too few tasks for the threads, a task can be one segment, to the same result. */

#define TILE_BLOCKS 4
#define TILE_TOKENS (TILE_BLOCKS * BLOCK_TOKENS)
#define SEGMENT_TOKENS 512
#define SPAN_QUERIES 48

typedef struct {
    float peak, weight_sum;
    _Alignas(64) float mixed[MAX_HEAD];
} Partial;

typedef struct {
    const Attention *op;
    int sharing; /* query heads for each key-value head */
    int span_count;
    const int *span_starts; /* query q is head q % sharing of row q / sharing */
    int segments;           /* tasks for each head and span */
    Partial *partials;      /* [head][query][segment], if there are several */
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
        offset = smaller(offset + TILE_TOKENS, queries->position); /* its table may end there */
        tile.next_blocks[block] = find_block(op, head, queries->table, offset);
    }
    int few = divide_up(count, divide_up(count, ATTENTION_ROWS));
    for (int q = 0; q < count; q += few) fold_few(queries + q, smaller(few, count - q), &tile, op);
}

INLINE void clear_partial(Partial *partial, int padded_head) {
    partial->peak = -FLT_MAX;
    partial->weight_sum = 0;
    memset(partial->mixed, 0, padded_head * sizeof(float));
}

/* Exact if either side is empty. */
INLINE void merge(Partial *total, float peak, float weight_sum, const float *mixed, int padded_head) {
    float top = greater(total->peak, peak);
    Floats kept = exp_nonpositive(splat(total->peak - top));
    Floats added = exp_nonpositive(splat(peak - top));
    total->peak = top;
    total->weight_sum = total->weight_sum * kept[0] + weight_sum * added[0];
    for (int i = 0; i < padded_head; i += LANES)
        save(total->mixed + i, load(total->mixed + i) * kept + load(mixed + i) * added);
}

INLINE int query_column(const AttentionJob *job, int head, int query) {
    return (head * job->sharing + query % job->sharing) * job->op->cache.head_size;
}

INLINE void write_output(const AttentionJob *job, int head, int query, const Partial *total) {
    float *out = row_at(job->op->out, query / job->sharing) + query_column(job, head, query);
    float inverse = 1 / total->weight_sum;
    for (int i = 0, size = job->op->cache.head_size; i < size; i += LANES)
        save_some(out + i, load(total->mixed + i) * inverse, size - i);
}

INLINE Partial *partials_of(const AttentionJob *job, int head, int query) {
    return job->partials + (head * job->span_starts[job->span_count] + query) * job->segments;
}

static void attend_span(const void *context, int task) {
    const AttentionJob *job = context;
    const Attention *op = job->op;
    int segment = task % job->segments, span = task / job->segments % job->span_count;
    int head = task / job->segments / job->span_count;
    int head_size = op->cache.head_size, padded_head = op->cache.padded_head;
    int first = job->span_starts[span], count = job->span_starts[span + 1] - first;
    bool whole = job->segments == 1;

    Query queries[SPAN_QUERIES];
    Partial own[SPAN_QUERIES], *totals[SPAN_QUERIES];
    int begin = INT32_MAX, last = 0;
    for (int q = 0; q < count; q++) {
        int row = (first + q) / job->sharing;
        Query *query = queries + q;
        query->position = op->positions[row];
        query->table = op->block_ids + op->table_starts[row];
        const float *source = row_at(op->queries, row) + query_column(job, head, first + q);
        for (int i = 0; i < head_size; i += LANES)
            save(query->scaled + i, load_some(source + i, head_size - i, 0) * op->scale);
        totals[q] = whole ? own + q : partials_of(job, head, first + q) + segment;
        clear_partial(totals[q], padded_head);
        begin = smaller(begin, first_visible(op, query->position));
        last = larger(last, query->position);
    }
    if (!whole) {
        begin = larger(begin, segment * SEGMENT_TOKENS);
        last = smaller(last, (segment + 1) * SEGMENT_TOKENS - 1);
    }

    for (int origin = begin - begin % TILE_TOKENS; origin <= last;) {
        for (Query *query = queries; query < queries + count; query++) {
            query->weight_sum = splat(0);
            query->peak = -FLT_MAX;
            memset(query->mixed, 0, padded_head * sizeof(float));
        }
        do {
            for (int q = 0, next; q < count; q = next) {
                for (next = q + 1; next < count && share_tile(queries + q, queries + next, origin);)
                    next++;
                fold_shared(queries + q, next - q, op, head, origin);
            }
            origin += TILE_TOKENS;
        } while (origin <= last && origin % SEGMENT_TOKENS);
        for (int q = 0; q < count; q++)
            merge(totals[q], queries[q].peak, sum_lanes(queries[q].weight_sum), queries[q].mixed,
                  padded_head);
    }
    for (int q = 0; whole && q < count; q++) write_output(job, head, first + q, totals[q]);
}

static void merge_segments(const void *context, int head) {
    const AttentionJob *job = context;
    for (int query = 0; query < job->span_starts[job->span_count]; query++) {
        Partial *parts = partials_of(job, head, query);
        for (int s = 1; s < job->segments; s++)
            merge(parts, parts[s].peak, parts[s].weight_sum, parts[s].mixed,
                  job->op->cache.padded_head);
        write_output(job, head, query, parts);
    }
}

static void attend(const Attention *op, int rows, void *scratch) {
    int heads = op->cache.heads, sharing = op->queries.width / op->cache.head_size / heads;
    int *span_starts = (int *)((char *)scratch + PARTIALS_BYTES), spans = 0, last = 0;
    for (int row = 0, end; row < rows; row = end) {
        for (end = row + 1; end < rows && op->requests[end] == op->requests[row];) end++;
        for (int query = row * sharing; query < end * sharing; query += SPAN_QUERIES)
            span_starts[spans++] = query;
    }
    span_starts[spans] = rows * sharing;
    for (int row = 0; row < rows; row++) last = larger(last, op->positions[row]);
    int segments = last / SEGMENT_TOKENS + 1;
    bool fits = (int64_t)heads * rows * sharing * segments <= PARTIALS_BYTES / (int)sizeof(Partial);
    if (!fits || spans * heads >= 4 * pool_threads()) segments = 1;

    AttentionJob job = {op, sharing, spans, span_starts, segments, scratch};
    pool_run(attend_span, &job, spans * heads * segments);
    if (segments > 1) pool_run(merge_segments, &job, heads);
}
