/* Paged attention with an online softmax. Every query processes the same tiles of absolute
 * positions in the same order, and reads them from the cache, in prefill and in decode alike.
 *
 *   A query is one head of one token.
 *   A span is up to SPAN_QUERIES of one request's queries that read the same KV head.
 *   A tile is TILE_TOKENS positions, and a segment is SEGMENT_TOKENS positions.
 *
 * A task is one span. Within it, queries whose block tables agree on a tile process that tile
 * together.
 *
 * The softmax restarts for each segment of positions, and the segments are merged in order. So
 * when there are too few tasks for the threads, each segment can be a task, with the same
 * result. */

#define TILE_BLOCKS 4 /* cache blocks whose scores are computed together */
#define TILE_TOKENS (TILE_BLOCKS * BLOCK_SIZE)
#define SEGMENT_TOKENS 512
#define SPAN_QUERIES 48 /* the most queries that one task takes */

/* One query's unnormalized output over some segments. */
typedef struct {
    float max_score, exp_sum;
    _Alignas(64) float acc[MAX_HEAD_SIZE];
} PartialResult;

typedef struct {
    const AttentionOp *op;
    int queries_per_kv; /* query heads for each KV head */
    int num_spans;
    const int *span_starts;  /* query q is head q % queries_per_kv of row q / queries_per_kv */
    int num_segments;        /* tasks for each head and span */
    PartialResult *partials; /* [head][query][segment], if there are several segments */
} AttentionJob;

/* One query's online softmax within a segment. */
typedef struct {
    Floats exp_sum; /* summed across lanes at the end */
    float max_score;
    int position;
    const int32_t *table;
    _Alignas(64) float scaled_query[MAX_HEAD_SIZE]; /* the query, times the attention scale */
    _Alignas(64) float acc[MAX_HEAD_SIZE];
    _Alignas(64) float scores[TILE_TOKENS]; /* `update_softmax` exponentiates them in place */
} QueryState;

typedef struct {
    const char *blocks[TILE_BLOCKS];
    const char *next_blocks[TILE_BLOCKS]; /* used only for prefetching */
    size_t values_offset;                 /* from the start of a block */
    int tile_start;                       /* the tile's first position */
    int begin, end;                       /* the offsets in the tile that some query attends to */
} KeyTile;

INLINE Floats load_cached(const char *source, int index, const bool is_float16) {
    return is_float16 ? load_halves((const uint16_t *)source + index)
                      : load((const float *)source + index);
}

/* Blocks are too small and scattered for the hardware prefetcher. A tile with few queries is
 * memory-bound, so `score_keys` prefetches this tile's values, and `accumulate_values`
 * prefetches the next tile's keys. */
INLINE void score_keys(QueryState *states, const int num_queries, const KeyTile *tile,
                       int head_size, int padded_head, const bool is_float16) {
    for (int first_key = 0; first_key < tile->end; first_key += ATTENTION_VECTORS * LANES) {
        Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
        const char *keys[ATTENTION_VECTORS];
    UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
            int offset = first_key + v * LANES;
            keys[v] =
                tile->blocks[offset / BLOCK_SIZE] + offset % BLOCK_SIZE * (is_float16 ? 2 : 4);
            UNROLL for (int q = 0; q < num_queries; q++) sums[q][v] = splat(0);
        }
        for (int i = 0; i < head_size; i++) {
            Floats column[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++) {
                column[v] = load_cached(keys[v], i * BLOCK_SIZE, is_float16);
                if (num_queries < ATTENTION_ROWS && v * LANES % BLOCK_SIZE == 0)
                    __builtin_prefetch(keys[v] +
                                       (padded_head + i) * BLOCK_SIZE * (is_float16 ? 2 : 4));
            }
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                    sums[q][v] =
                        multiply_add(column[v], splat(states[q].scaled_query[i]), sums[q][v]);
        }
        UNROLL for (int q = 0; q < num_queries; q++)
            UNROLL for (int v = 0; v < ATTENTION_VECTORS; v++)
                store(states[q].scores + first_key + v * LANES, sums[q][v]);
    }
}

/* A latent cache holds each token's key as a row, so a score is a dot product along the lanes. */
INLINE void score_latents(QueryState *states, const int num_queries, const KeyTile *tile,
                          int head_size, int padded_head, const bool is_float16) {
    for (int first_key = 0; first_key < tile->end; first_key += ATTENTION_VECTORS) {
        Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
        const char *keys[ATTENTION_VECTORS];
        UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++) {
            int offset = min_int(first_key + k, TILE_TOKENS - 1);
            keys[k] = tile->blocks[offset / BLOCK_SIZE] +
                      offset % BLOCK_SIZE * padded_head * (is_float16 ? 2 : 4);
            UNROLL for (int q = 0; q < num_queries; q++) sums[q][k] = splat(0);
        }
        for (int i = 0; i < head_size; i += LANES) {
            Floats parts[ATTENTION_VECTORS];
            UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                parts[k] = load_cached(keys[k], i, is_float16);
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                    sums[q][k] = multiply_add(parts[k], load(states[q].scaled_query + i), sums[q][k]);
        }
        UNROLL for (int q = 0; q < num_queries; q++)
            UNROLL for (int k = 0; k < ATTENTION_VECTORS; k++)
                states[q].scores[min_int(first_key + k, TILE_TOKENS - 1)] = sum_lanes(sums[q][k]);
    }
}

/* Masks a tile's scores and turns them into unnormalized probabilities. A tile that is wholly
 * masked leaves the query's state unchanged. */
INLINE void update_softmax(QueryState *state, const AttentionOp *op, int tile_start) {
    float *scores = state->scores;
    int begin = min_int(first_visible(op, state->position) - tile_start, TILE_TOKENS);
    for (int i = 0; i < begin; i++) scores[i] = -INFINITY;
    for (int i = max_int(state->position + 1 - tile_start, 0); i < TILE_TOKENS; i++)
        scores[i] = -INFINITY;

    Floats maxima = load(scores);
    UNROLL for (int i = LANES; i < TILE_TOKENS; i += LANES)
        maxima = maximum(maxima, load(scores + i));
    if (any_greater(maxima, splat(state->max_score))) {
        float max_score = max_lanes(maxima);
        Floats rescale = exp_nonpositive(splat(state->max_score - max_score));
        state->max_score = max_score;
        state->exp_sum *= rescale;
        for (int i = 0; i < op->cache.padded_head; i += LANES)
            store(state->acc + i, load(state->acc + i) * rescale);
    }
    Floats sum = state->exp_sum, max_score = splat(state->max_score);
    UNROLL for (int i = 0; i < TILE_TOKENS; i += LANES) {
        Floats probability = exp_nonpositive(load(scores + i) - max_score);
        store(scores + i, probability);
        sum += probability;
    }
    state->exp_sum = sum;
}

INLINE void accumulate_values(QueryState *states, const int num_queries, const KeyTile *tile,
                              int padded_head, int first_column, const int num_vectors,
                              const bool is_float16) {
    Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            sums[q][v] = load(states[q].acc + first_column + v * LANES);
    /* Slots outside [begin, end) may hold other requests' stale data, and are never read. */
    for (int i = tile->begin; i < tile->end;) {
        int stop = min_int(tile->end, (i / BLOCK_SIZE + 1) * BLOCK_SIZE);
        const int bytes = is_float16 ? 2 : 4;
        int offset = (i % BLOCK_SIZE * padded_head + first_column) * bytes;
        const char *values = tile->blocks[i / BLOCK_SIZE] + tile->values_offset;
        const char *next_keys = tile->next_blocks[i / BLOCK_SIZE];
        for (; i < stop; i++, offset += padded_head * bytes) {
            if (num_queries < ATTENTION_ROWS)
                UNROLL for (int line = 0; line < num_vectors * LANES * bytes; line += 64)
                    __builtin_prefetch(next_keys + offset + line);
            Floats value[ATTENTION_VECTORS];
            UNROLL for (int v = 0; v < num_vectors; v++)
                value[v] = load_cached(values + offset, v * LANES, is_float16);
            UNROLL for (int q = 0; q < num_queries; q++)
                UNROLL for (int v = 0; v < num_vectors; v++)
                    sums[q][v] = multiply_add(value[v], splat(states[q].scores[i]), sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < num_queries; q++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            store(states[q].acc + first_column + v * LANES, sums[q][v]);
}

INLINE void attend_tile(QueryState *states, const int num_queries, const KeyTile *tile,
                        const AttentionOp *op, const bool is_float16) {
    int head_size = op->cache.head_size, padded_head = op->cache.padded_head, first_column = 0;
    if (op->cache.is_latent)
        score_latents(states, num_queries, tile, head_size, padded_head, is_float16);
    else score_keys(states, num_queries, tile, head_size, padded_head, is_float16);
    for (int q = 0; q < num_queries; q++) update_softmax(states + q, op, tile->tile_start);
    for (; first_column + ATTENTION_VECTORS * LANES <= pad_head(op->value_size);
         first_column += ATTENTION_VECTORS * LANES)
        accumulate_values(states, num_queries, tile, padded_head, first_column, ATTENTION_VECTORS,
                          is_float16);
    for (; first_column < op->value_size; first_column += LANES)
        accumulate_values(states, num_queries, tile, padded_head, first_column, 1, is_float16);
}

/* A constant count lets the compiler keep the accumulators in registers. */
#define QUERY_COUNT_CASE(count)                                                    \
    case count:                                                                    \
        if (count > ATTENTION_ROWS) break;                                         \
        if (op->cache.is_float16)                                                  \
            attend_tile(states, min_int(count, ATTENTION_ROWS), tile, op, true);   \
        else attend_tile(states, min_int(count, ATTENTION_ROWS), tile, op, false); \
        break;

static void dispatch_tile(QueryState *states, int num_queries, const KeyTile *tile,
                          const AttentionOp *op) {
    switch (num_queries) {
        QUERY_COUNT_CASE(1) QUERY_COUNT_CASE(2) QUERY_COUNT_CASE(3)
        QUERY_COUNT_CASE(4) QUERY_COUNT_CASE(5) QUERY_COUNT_CASE(6)
    }
}

INLINE bool shares_tile(const QueryState *a, const QueryState *b, int tile_start) {
    if (a->table == b->table) return true;
    int block = tile_start / BLOCK_SIZE;
    return min_int(a->position, b->position) >= tile_start + TILE_TOKENS - 1 &&
           !memcmp(a->table + block, b->table + block, TILE_BLOCKS * sizeof(int32_t));
}

INLINE const char *find_block(const AttentionOp *op, int kv_head, const int32_t *table,
                              int offset) {
    /* Under a sliding window, a table has holes. They are masked, so any block can be read. */
    int block = table[offset / BLOCK_SIZE];
    return block_at(&op->cache, kv_head,
                    (unsigned)block < (unsigned)op->cache.num_blocks ? block : 0);
}

/* Processes the tile at `tile_start` for `num_queries` queries that share its blocks. */
static void attend_shared_tile(QueryState *states, int num_queries, const AttentionOp *op,
                               int kv_head, int tile_start) {
    int begin = INT32_MAX, end = 0;
    for (int q = 0; q < num_queries; q++) {
        begin = min_int(begin, first_visible(op, states[q].position));
        end = max_int(end, states[q].position + 1);
    }
    KeyTile tile = {.values_offset = keys_bytes(&op->cache), .tile_start = tile_start};
    tile.begin = max_int(begin - tile_start, 0);
    tile.end = min_int(end - tile_start, TILE_TOKENS);
    if (tile.begin >= tile.end) return;
    for (int block = 0; block < TILE_BLOCKS; block++) {
        int offset = tile_start + min_int(block * BLOCK_SIZE, tile.end - 1);
        tile.blocks[block] = find_block(op, kv_head, states->table, offset);
        offset = min_int(offset + TILE_TOKENS, states->position); /* the table may end there */
        tile.next_blocks[block] = find_block(op, kv_head, states->table, offset);
    }
    int queries_per_call = ceil_div(num_queries, ceil_div(num_queries, ATTENTION_ROWS));
    for (int q = 0; q < num_queries; q += queries_per_call)
        dispatch_tile(states + q, min_int(queries_per_call, num_queries - q), &tile, op);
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

INLINE int query_head(const AttentionJob *job, int kv_head, int query) {
    return kv_head * job->queries_per_kv + query % job->queries_per_kv;
}

INLINE void write_output(const AttentionJob *job, int kv_head, int query,
                         const PartialResult *total) {
    const AttentionOp *op = job->op;
    int head = query_head(job, kv_head, query), size = op->value_size;
    float *out = row_at(op->out, query / job->queries_per_kv) + head * size;
    /* If a sink's term overflows, the output is 0, which is also its limit. */
    float sink_term = op->sinks ? expf(op->sinks[head] - total->max_score) : 0;
    float inverse = 1 / (total->exp_sum + sink_term);
    for (int i = 0; i < size; i += LANES)
        store_partial(out + i, load(total->acc + i) * inverse, size - i);
}

INLINE PartialResult *find_partials(const AttentionJob *job, int kv_head, int query) {
    return job->partials + (kv_head * job->span_starts[job->num_spans] + query) * job->num_segments;
}

/* Runs one task: one KV head and one span of queries, over one segment or all of them. */
static void attend_span(const void *context, int task) {
    const AttentionJob *job = context;
    const AttentionOp *op = job->op;
    int segment = task % job->num_segments, span = task / job->num_segments % job->num_spans;
    int kv_head = task / job->num_segments / job->num_spans;
    int head_size = op->cache.head_size, padded_head = op->cache.padded_head;
    int first_query = job->span_starts[span];
    int num_queries = job->span_starts[span + 1] - first_query;
    bool is_unsplit = job->num_segments == 1;

    QueryState states[SPAN_QUERIES];
    PartialResult local[SPAN_QUERIES], *totals[SPAN_QUERIES];
    int begin = INT32_MAX, last_position = 0;
    for (int q = 0; q < num_queries; q++) {
        int row = (first_query + q) / job->queries_per_kv;
        QueryState *state = states + q;
        state->position = op->positions[row];
        state->table = op->block_tables + op->table_starts[row];
        const float *source =
            row_at(op->queries, row) + query_head(job, kv_head, first_query + q) * head_size;
        for (int i = 0; i < head_size; i += LANES)
            store(state->scaled_query + i, load_partial(source + i, head_size - i, 0) * op->scale);
        totals[q] = is_unsplit ? local + q : find_partials(job, kv_head, first_query + q) + segment;
        clear_partial(totals[q], padded_head);
        begin = min_int(begin, first_visible(op, state->position));
        last_position = max_int(last_position, state->position);
    }
    if (!is_unsplit) {
        begin = max_int(begin, segment * SEGMENT_TOKENS);
        last_position = min_int(last_position, (segment + 1) * SEGMENT_TOKENS - 1);
    }

    for (int tile_start = begin - begin % TILE_TOKENS; tile_start <= last_position;) {
        for (QueryState *state = states; state < states + num_queries; state++) {
            state->exp_sum = splat(0);
            state->max_score = -FLT_MAX;
            memset(state->acc, 0, padded_head * sizeof(float));
        }
        do {
            for (int q = 0, next; q < num_queries; q = next) {
                next = q + 1;
                while (next < num_queries && shares_tile(states + q, states + next, tile_start))
                    next++;
                attend_shared_tile(states + q, next - q, op, kv_head, tile_start);
            }
            tile_start += TILE_TOKENS;
        } while (tile_start <= last_position && tile_start % SEGMENT_TOKENS);
        for (int q = 0; q < num_queries; q++)
            merge_partial(totals[q], states[q].max_score, sum_lanes(states[q].exp_sum),
                          states[q].acc, padded_head);
    }
    for (int q = 0; is_unsplit && q < num_queries; q++)
        write_output(job, kv_head, first_query + q, totals[q]);
}

static void merge_segments(const void *context, int kv_head) {
    const AttentionJob *job = context;
    for (int query = 0; query < job->span_starts[job->num_spans]; query++) {
        PartialResult *parts = find_partials(job, kv_head, query);
        for (int s = 1; s < job->num_segments; s++)
            merge_partial(parts, parts[s].max_score, parts[s].exp_sum, parts[s].acc,
                  job->op->cache.padded_head);
        write_output(job, kv_head, query, parts);
    }
}

static void paged_attention(const AttentionOp *op, int num_rows, void *scratch) {
    int num_heads = op->cache.num_heads;
    int queries_per_kv = op->queries.width / op->cache.head_size / num_heads;
    int *span_starts = (int *)((char *)scratch + PARTIALS_BYTES), num_spans = 0, last_position = 0;
    for (int row = 0; row < num_rows; row++)
        last_position = max_int(last_position, op->positions[row]);
    int num_segments = last_position / SEGMENT_TOKENS + 1;
    /* With few KV heads and a short context, only shorter spans give each thread a task. */
    int min_spans = ceil_div(pool_threads(), num_heads * num_segments);
    int span_size = min_int(SPAN_QUERIES, ceil_div(num_rows * queries_per_kv, min_spans));
    for (int row = 0, end; row < num_rows; row = end) {
        end = row + 1;
        const int32_t *starts = op->request_start_per_token;
        while (end < num_rows && starts[end] == starts[row]) end++;
        for (int query = row * queries_per_kv; query < end * queries_per_kv; query += span_size)
            span_starts[num_spans++] = query;
    }
    span_starts[num_spans] = num_rows * queries_per_kv;
    int64_t num_partials = (int64_t)num_heads * num_rows * queries_per_kv * num_segments;
    bool fits = num_partials <= PARTIALS_BYTES / (int)sizeof(PartialResult);
    if (!fits || num_spans * num_heads >= 4 * pool_threads()) num_segments = 1;

    AttentionJob job = {op, queries_per_kv, num_spans, span_starts, num_segments, scratch};
    pool_run(attend_span, &job, num_spans * num_heads * num_segments);
    if (num_segments > 1) pool_run(merge_segments, &job, num_heads);
}
