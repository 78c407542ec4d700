/* Paged attention with an online softmax. Every query processes the same tiles of absolute
 * positions in the same order, and reads them from the cache, in prefill and in decode alike. A
 * task is one KV head and a span of one request's queries. Within a task, queries whose block
 * tables agree on a tile process that tile together.
 *
 * The softmax restarts for each segment of positions, and the segments are merged in order. So
 * when there are too few tasks for the threads, each segment can be a task, with the same
 * result. */

#define TILE_BLOCKS 4 /* cache blocks whose scores are computed together */
#define TILE_TOKENS (TILE_BLOCKS * BLOCK_SIZE)
#define SEGMENT_TOKENS 512
#define SPAN_QUERIES 48 /* the most query heads, over all rows, that one task takes */

/* One query's unnormalized output over some segments. */
typedef struct {
    float max_score, exp_sum;
    _Alignas(64) float acc[MAX_HEAD_SIZE];
} PartialResult;

typedef struct {
    const AttentionOp *op;
    int queries_per_kv; /* query heads for each KV head */
    int span_count;
    const int *span_starts;  /* query q is head q % queries_per_kv of row q / queries_per_kv */
    int segments;            /* tasks for each head and span */
    PartialResult *partials; /* [head][query][segment], if there are several segments */
} AttentionJob;

/* One query's online softmax within a segment. */
typedef struct {
    Floats exp_sum; /* summed across lanes at the end */
    float max_score;
    int position;
    const int32_t *table;
    _Alignas(64) float scaled[MAX_HEAD_SIZE]; /* the query, times the attention scale */
    _Alignas(64) float acc[MAX_HEAD_SIZE];
    _Alignas(64) float weights[TILE_TOKENS];
} QueryState;

typedef struct {
    const char *blocks[TILE_BLOCKS];
    const char *next_blocks[TILE_BLOCKS]; /* used only for prefetching */
    int tile_start;                       /* the tile's first position */
    int begin, end;                       /* the offsets in the tile that some query attends to */
} KeyTile;

INLINE Floats load_cached(const char *source, int index, const bool half) {
    return half ? load_halves((const uint16_t *)source + index)
                : load((const float *)source + index);
}

/* Blocks are too small and scattered for the hardware prefetcher. A tile with few queries is
 * memory-bound, so `score_keys` prefetches this tile's values, and `accumulate_values`
 * prefetches the next tile's keys. */
INLINE void score_keys(QueryState *queries, const int count, const KeyTile *tile, int head_size,
                       int padded_head, const bool half) {
    for (int first = 0; first < tile->end; first += ATTENTION_VECTORS * LANES) {
        Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
        const char *keys[ATTENTION_VECTORS];
    UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
            int offset = first + v * LANES;
            keys[v] = tile->blocks[offset / BLOCK_SIZE] + offset % BLOCK_SIZE * (half ? 2 : 4);
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        for (int i = 0; i < head_size; i++) {
            Floats column[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                column[v] = load_cached(keys[v], i * BLOCK_SIZE, half);
                if (count < ATTENTION_ROWS && v * LANES % BLOCK_SIZE == 0)
                    __builtin_prefetch(keys[v] + (padded_head + i) * BLOCK_SIZE * (half ? 2 : 4));
            }
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    sums[q][v] = multiply_add(column[v], splat(queries[q].scaled[i]), sums[q][v]);
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                store(queries[q].weights + first + v * LANES, sums[q][v]);
    }
}

/* Masks a tile's scores and turns them into softmax weights. A tile that is wholly masked leaves
 * the query's state unchanged. */
INLINE void update_softmax(QueryState *query, const AttentionOp *op, int tile_start) {
    float *weights = query->weights;
    int begin = min_int(first_visible(op, query->position) - tile_start, TILE_TOKENS);
    for (int i = 0; i < begin; i++) weights[i] = -INFINITY;
    for (int i = max_int(query->position + 1 - tile_start, 0); i < TILE_TOKENS; i++)
        weights[i] = -INFINITY;

    Floats maxima = load(weights);
    UNROLL for (int i = LANES; i < TILE_TOKENS; i += LANES)
        maxima = maximum(maxima, load(weights + i));
    if (any_greater(maxima, splat(query->max_score))) {
        float max_score = max_lanes(maxima);
        Floats rescale = exp_nonpositive(splat(query->max_score - max_score));
        query->max_score = max_score;
        query->exp_sum *= rescale;
        for (int i = 0; i < op->cache.padded_head; i += LANES)
            store(query->acc + i, load(query->acc + i) * rescale);
    }
    Floats sum = query->exp_sum, max_score = splat(query->max_score);
    UNROLL for (int i = 0; i < TILE_TOKENS; i += LANES) {
        Floats weight = exp_nonpositive(load(weights + i) - max_score);
        store(weights + i, weight);
        sum += weight;
    }
    query->exp_sum = sum;
}

INLINE void accumulate_values(QueryState *queries, const int count, const KeyTile *tile,
                              int padded_head, int first, const int vectors, const bool half) {
    Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[q][v] = load(queries[q].acc + first + v * LANES);
    /* Slots outside [begin, end) may hold other requests' stale data, and are never read. */
    for (int i = tile->begin; i < tile->end;) {
        int stop = min_int(tile->end, (i / BLOCK_SIZE + 1) * BLOCK_SIZE);
        const int bytes = half ? 2 : 4;
        int offset = (i % BLOCK_SIZE * padded_head + first) * bytes;
        const char *values = tile->blocks[i / BLOCK_SIZE] + BLOCK_SIZE * padded_head * bytes;
        const char *next_keys = tile->next_blocks[i / BLOCK_SIZE];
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
            store(queries[q].acc + first + v * LANES, sums[q][v]);
}

INLINE void attend_tile(QueryState *queries, const int count, const KeyTile *tile,
                        const AttentionOp *op, const bool half) {
    score_keys(queries, count, tile, op->cache.head_size, op->cache.padded_head, half);
    for (int q = 0; q < count; q++) update_softmax(queries + q, op, tile->tile_start);
    int padded_head = op->cache.padded_head, first = 0;
    for (; first + ATTENTION_VECTORS * LANES <= padded_head; first += ATTENTION_VECTORS * LANES)
        accumulate_values(queries, count, tile, padded_head, first, ATTENTION_VECTORS, half);
    for (; first < padded_head; first += LANES)
        accumulate_values(queries, count, tile, padded_head, first, 1, half);
}

/* A constant count lets the compiler keep the accumulators in registers. */
#define COUNT_CASE(count)                                                                         \
    case count:                                                                                   \
        if (count > ATTENTION_ROWS) break;                                                        \
        if (op->cache.half) attend_tile(queries, min_int(count, ATTENTION_ROWS), tile, op, true); \
        else attend_tile(queries, min_int(count, ATTENTION_ROWS), tile, op, false);               \
        break;

static void dispatch_tile(QueryState *queries, int count, const KeyTile *tile,
                          const AttentionOp *op) {
    switch (count) {
        COUNT_CASE(1) COUNT_CASE(2) COUNT_CASE(3) COUNT_CASE(4) COUNT_CASE(5) COUNT_CASE(6)
    }
}

INLINE bool shares_tile(const QueryState *a, const QueryState *b, int tile_start) {
    if (a->table == b->table) return true;
    int block = tile_start / BLOCK_SIZE;
    return min_int(a->position, b->position) >= tile_start + TILE_TOKENS - 1 &&
           !memcmp(a->table + block, b->table + block, TILE_BLOCKS * sizeof(int32_t));
}

INLINE const char *find_block(const AttentionOp *op, int head, const int32_t *table, int offset) {
    /* Under a sliding window, a table has holes. They are masked, so any block can be read. */
    int block = table[offset / BLOCK_SIZE];
    return keys_at(&op->cache, head, (unsigned)block < (unsigned)op->cache.blocks ? block : 0);
}

/* Processes the tile at `tile_start` for `count` queries that share its blocks. */
static void attend_shared_tile(QueryState *queries, int count, const AttentionOp *op, int head,
                               int tile_start) {
    int begin = INT32_MAX, end = 0;
    for (int q = 0; q < count; q++) {
        begin = min_int(begin, first_visible(op, queries[q].position));
        end = max_int(end, queries[q].position + 1);
    }
    KeyTile tile = {.tile_start = tile_start};
    tile.begin = max_int(begin - tile_start, 0);
    tile.end = min_int(end - tile_start, TILE_TOKENS);
    if (tile.begin >= tile.end) return;
    for (int block = 0; block < TILE_BLOCKS; block++) {
        int offset = tile_start + min_int(block * BLOCK_SIZE, tile.end - 1);
        tile.blocks[block] = find_block(op, head, queries->table, offset);
        offset = min_int(offset + TILE_TOKENS, queries->position); /* the table may end there */
        tile.next_blocks[block] = find_block(op, head, queries->table, offset);
    }
    int batch_size = ceil_div(count, ceil_div(count, ATTENTION_ROWS));
    for (int q = 0; q < count; q += batch_size)
        dispatch_tile(queries + q, min_int(batch_size, count - q), &tile, op);
}

INLINE void clear_partial(PartialResult *partial, int padded_head) {
    partial->max_score = -FLT_MAX;
    partial->exp_sum = 0;
    memset(partial->acc, 0, padded_head * sizeof(float));
}

/* Merges one segment's softmax into a total. This is exact if either of them is empty. */
INLINE void merge_partial(PartialResult *total, float max_score, float exp_sum, const float *acc,
                          int padded_head) {
    float new_max = max_float(total->max_score, max_score);
    Floats old_scale = exp_nonpositive(splat(total->max_score - new_max));
    Floats new_scale = exp_nonpositive(splat(max_score - new_max));
    total->max_score = new_max;
    total->exp_sum = total->exp_sum * old_scale[0] + exp_sum * new_scale[0];
    for (int i = 0; i < padded_head; i += LANES)
        store(total->acc + i, load(total->acc + i) * old_scale + load(acc + i) * new_scale);
}

INLINE int query_column(const AttentionJob *job, int head, int query) {
    return (head * job->queries_per_kv + query % job->queries_per_kv) * job->op->cache.head_size;
}

INLINE void write_output(const AttentionJob *job, int head, int query, const PartialResult *total) {
    float *out = row_at(job->op->out, query / job->queries_per_kv) + query_column(job, head, query);
    float inverse = 1 / total->exp_sum;
    for (int i = 0, size = job->op->cache.head_size; i < size; i += LANES)
        store_partial(out + i, load(total->acc + i) * inverse, size - i);
}

INLINE PartialResult *find_partials(const AttentionJob *job, int head, int query) {
    return job->partials + (head * job->span_starts[job->span_count] + query) * job->segments;
}

/* Runs one task: one KV head and one span of queries, over one segment or all of them. */
static void attend_span(const void *context, int task) {
    const AttentionJob *job = context;
    const AttentionOp *op = job->op;
    int segment = task % job->segments, span = task / job->segments % job->span_count;
    int head = task / job->segments / job->span_count;
    int head_size = op->cache.head_size, padded_head = op->cache.padded_head;
    int first = job->span_starts[span], count = job->span_starts[span + 1] - first;
    bool is_unsplit = job->segments == 1;

    QueryState queries[SPAN_QUERIES];
    PartialResult local[SPAN_QUERIES], *totals[SPAN_QUERIES];
    int begin = INT32_MAX, last = 0;
    for (int q = 0; q < count; q++) {
        int row = (first + q) / job->queries_per_kv;
        QueryState *query = queries + q;
        query->position = op->positions[row];
        query->table = op->block_tables + op->table_starts[row];
        const float *source = row_at(op->queries, row) + query_column(job, head, first + q);
        for (int i = 0; i < head_size; i += LANES)
            store(query->scaled + i, load_partial(source + i, head_size - i, 0) * op->scale);
        totals[q] = is_unsplit ? local + q : find_partials(job, head, first + q) + segment;
        clear_partial(totals[q], padded_head);
        begin = min_int(begin, first_visible(op, query->position));
        last = max_int(last, query->position);
    }
    if (!is_unsplit) {
        begin = max_int(begin, segment * SEGMENT_TOKENS);
        last = min_int(last, (segment + 1) * SEGMENT_TOKENS - 1);
    }

    for (int tile_start = begin - begin % TILE_TOKENS; tile_start <= last;) {
        for (QueryState *query = queries; query < queries + count; query++) {
            query->exp_sum = splat(0);
            query->max_score = -FLT_MAX;
            memset(query->acc, 0, padded_head * sizeof(float));
        }
        do {
            for (int q = 0, next; q < count; q = next) {
                next = q + 1;
                while (next < count && shares_tile(queries + q, queries + next, tile_start)) next++;
                attend_shared_tile(queries + q, next - q, op, head, tile_start);
            }
            tile_start += TILE_TOKENS;
        } while (tile_start <= last && tile_start % SEGMENT_TOKENS);
        for (int q = 0; q < count; q++)
            merge_partial(totals[q], queries[q].max_score, sum_lanes(queries[q].exp_sum),
                          queries[q].acc, padded_head);
    }
    for (int q = 0; is_unsplit && q < count; q++) write_output(job, head, first + q, totals[q]);
}

static void merge_segments(const void *context, int head) {
    const AttentionJob *job = context;
    for (int query = 0; query < job->span_starts[job->span_count]; query++) {
        PartialResult *parts = find_partials(job, head, query);
        for (int s = 1; s < job->segments; s++)
            merge_partial(parts, parts[s].max_score, parts[s].exp_sum, parts[s].acc,
                  job->op->cache.padded_head);
        write_output(job, head, query, parts);
    }
}

static void paged_attention(const AttentionOp *op, int rows, void *scratch) {
    int heads = op->cache.heads, queries_per_kv = op->queries.width / op->cache.head_size / heads;
    int *span_starts = (int *)((char *)scratch + PARTIALS_BYTES), spans = 0, last = 0;
    for (int row = 0, end; row < rows; row = end) {
        end = row + 1;
        while (end < rows && op->request_starts[end] == op->request_starts[row]) end++;
        for (int query = row * queries_per_kv; query < end * queries_per_kv; query += SPAN_QUERIES)
            span_starts[spans++] = query;
    }
    span_starts[spans] = rows * queries_per_kv;
    for (int row = 0; row < rows; row++) last = max_int(last, op->positions[row]);
    int segments = last / SEGMENT_TOKENS + 1;
    int64_t num_partials = (int64_t)heads * rows * queries_per_kv * segments;
    bool fits = num_partials <= PARTIALS_BYTES / (int)sizeof(PartialResult);
    if (!fits || spans * heads >= 4 * pool_threads()) segments = 1;

    AttentionJob job = {op, queries_per_kv, spans, span_starts, segments, scratch};
    pool_run(attend_span, &job, spans * heads * segments);
    if (segments > 1) pool_run(merge_segments, &job, heads);
}
