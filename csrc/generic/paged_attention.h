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
 * The softmax restarts for each segment of positions, and the segments are merged in order. So a
 * span that is too much work for one thread is split into a task for each segment, with the same
 * result. */

#define SEGMENT_TOKENS 512
#define SPAN_QUERIES 48 /* the most queries that one task takes */

/* One query's unnormalized output over some segments. */
typedef struct {
    float base_score, exp_sum;
    _Alignas(64) float acc[]; /* [value_width] */
} PartialResult;

/* Each KV head has the same spans. Query q is head q % queries_per_kv of row q / queries_per_kv. */
typedef struct {
    int first_query, num_queries;
    int begin, end;    /* the positions that some query attends to */
    int first_task;    /* among one KV head's tasks */
    int first_partial; /* of its [segment][query] among one KV head's, or -1 if it is not split */
} Span;

_Static_assert(sizeof(Span) + sizeof(int) <= SPAN_BYTES, "the scratch memory holds the plan");

typedef struct {
    const AttentionOp *op;
    int queries_per_kv; /* query heads for each KV head */
    int value_width;
    int num_spans, tasks_per_head, partials_per_head;
    Span *spans;
    int *num_finished; /* [head][span]: the segments of a split span that are done */
    char *partials;    /* [head][partials_per_head] */
} AttentionJob;

typedef struct {
    int kv_head;
    const Span *span;
    int segment;    /* counted from the span's first */
    int begin, end; /* positions */
} AttentionTask;

INLINE int count_segments(const Span *span) {
    return (span->end - 1) / SEGMENT_TOKENS - span->begin / SEGMENT_TOKENS + 1;
}

static AttentionTask find_task(const AttentionJob *job, int index) {
    int kv_head = index / job->tasks_per_head, low = 0;
    index %= job->tasks_per_head;
    if (job->tasks_per_head == job->num_spans) low = index;
    else
        for (int high = job->num_spans; high - low > 1;) {
            int middle = (low + high) / 2;
            if (job->spans[middle].first_task <= index) low = middle;
            else high = middle;
        }
    const Span *span = job->spans + low;
    AttentionTask task = {kv_head, span, index - span->first_task, span->begin, span->end};
    if (span->first_partial >= 0) {
        int start = (span->begin / SEGMENT_TOKENS + task.segment) * SEGMENT_TOKENS;
        task.begin = max_int(task.begin, start);
        task.end = min_int(task.end, start + SEGMENT_TOKENS);
    }
    return task;
}

/* Finds the blocks of the tile at `tile_start`, in a table that ends at `last_position`. */
INLINE void find_blocks(const char **blocks, const KVCache *cache, int kv_head,
                        const int32_t *table, int tile_start, int last_position) {
    for (int i = 0; i < TILE_BLOCKS; i++) {
        int block = table[min_int(tile_start + i * BLOCK_SIZE, last_position) / BLOCK_SIZE];
        /* Under a sliding window, a table has holes. They are masked, so any block can be read. */
        if ((unsigned)block >= (unsigned)cache->num_blocks) block = 0;
        blocks[i] = block_at(cache, kv_head, block);
    }
}

INLINE void find_first_blocks(const char **blocks, const AttentionJob *job,
                              const AttentionTask *task) {
    const AttentionOp *op = job->op;
    int row = (task->span->first_query + task->span->num_queries - 1) / job->queries_per_kv;
    find_blocks(blocks, &op->cache, task->kv_head, op->block_tables + op->table_starts[row],
                task->begin - task->begin % TILE_TOKENS, op->positions[row]);
}

INLINE bool shares_tile(const QueryState *a, const QueryState *b, int tile_start) {
    if (a->table == b->table) return true;
    int block = tile_start / BLOCK_SIZE;
    return min_int(a->position, b->position) >= tile_start + TILE_TOKENS - 1 &&
           !memcmp(a->table + block, b->table + block, TILE_BLOCKS * sizeof(int32_t));
}

/* Runs one tile for all of a task's queries, in groups that share its blocks. */
static void attend_groups(QueryState *states, const AttentionJob *job, const AttentionTask *task,
                          const AttentionTask *next_task, KeyTile *tile, bool has_one_table) {
    const KVCache *cache = &job->op->cache;
    int num_queries = task->span->num_queries, tile_start = tile->tile_start;
    for (int q = 0, next; q < num_queries; q = next) {
        int begin = task->begin, end = task->end, table_end = end;
        next = num_queries;
        if (!has_one_table) {
            begin = states[q].first, end = table_end = states[q].position + 1;
            for (next = q + 1;
                 next < num_queries && shares_tile(states + q, states + next, tile_start); next++) {
                begin = min_int(begin, states[next].first);
                end = max_int(end, states[next].position + 1);
            }
        }
        tile->begin = max_int(begin - tile_start, 0);
        tile->end = min_int(end - tile_start, TILE_TOKENS);
        if (tile->begin >= tile->end) continue;
        const int32_t *table = states[q].table;
        find_blocks(tile->blocks, cache, task->kv_head, table, tile_start, end - 1);
        if (tile_start + TILE_TOKENS < task->end)
            find_blocks(tile->next_blocks, cache, task->kv_head, table, tile_start + TILE_TOKENS,
                        table_end - 1);
        else find_first_blocks(tile->next_blocks, job, next_task);
        if (cache->is_latent && cache->type == CACHE_INT8)
            attend_int8_latents(states + q, next - q, *tile);
        else attend_tile(states + q, next - q, tile);
    }
}

INLINE size_t partial_bytes(int value_width) {
    return sizeof(PartialResult) + value_width * sizeof(float);
}

INLINE PartialResult *partial_at(char *partials, size_t index, int value_width) {
    return (PartialResult *)(partials + index * partial_bytes(value_width));
}

/* Merges one segment's softmax into a total. This is exact if either of them is empty. */
INLINE void merge_partial(PartialResult *total, float base_score, float exp_sum, const float *acc,
                          int value_width) {
    float new_base = max_float(total->base_score, base_score);
    Floats old_scale = power_of_two(splat(total->base_score - new_base));
    Floats new_scale = power_of_two(splat(base_score - new_base));
    total->base_score = new_base;
    total->exp_sum = total->exp_sum * old_scale[0] + exp_sum * new_scale[0];
    for (int i = 0; i < value_width; i += LANES)
        store(total->acc + i, load(total->acc + i) * old_scale + load(acc + i) * new_scale);
}

/* Normalizes a span's totals, which it may overwrite, into the output. */
static void write_outputs(const AttentionJob *job, const AttentionTask *task, char *totals) {
    const AttentionOp *op = job->op;
    int row = task->span->first_query / job->queries_per_kv, size = op->value_size;
    int member = task->span->first_query % job->queries_per_kv;
    float factor = 1;
    if (op->cache.type == CACHE_INT8) {
        factor /= (float)rotation_size(&op->cache);
        for (int q = 0; q < task->span->num_queries; q++)
            rotate_head(partial_at(totals, q, job->value_width)->acc, job->value_width, &op->cache);
    }
    for (int q = 0; q < task->span->num_queries; q++) {
        PartialResult *total = partial_at(totals, q, job->value_width);
        int head = task->kv_head * job->queries_per_kv + member;
        /* If a sink's term overflows, the output is 0, which is also its limit. */
        float sink_term = op->sinks ? exp2f(op->sinks[head] * LOG2_E - total->base_score) : 0;
        float inverse = factor / (total->exp_sum + sink_term);
        float *out = row_at(op->out, row) + head * size;
        for (int i = 0; i < size; i += LANES)
            store_partial(out + i, load(total->acc + i) * inverse, size - i);
        if (++member == job->queries_per_kv) member = 0, row++;
    }
}

/* A task's heads are short pieces of distant rows, which the hardware does not prefetch. */
INLINE void prefetch_heads(const AttentionJob *job, const AttentionTask *task, Rows rows,
                           int size) {
    int per_row = job->queries_per_kv, first = task->span->first_query;
    for (int row = first / per_row; row * per_row < first + task->span->num_queries; row++) {
        const float *heads = row_at(rows, row) + task->kv_head * per_row * size;
        for (int i = 0; i < per_row * size; i += 16) __builtin_prefetch(heads + i, 0, 2);
    }
}

/* Each step is a long chain of dependent instructions, so separate loops let queries overlap. */
static void prepare_for_int8(QueryState *states, int count, const KVCache *cache) {
    int width = cache->padded_head;
    for (int q = 0; q < count; q++) rotate_head(states[q].query, width, cache);
    if (cache->is_latent) return;
    for (int q = 0; q < count; q++) states[q].code_scale = choose_scale(states[q].query, width);
    for (QueryState *state = states; state < states + count; state++) {
        Floats sums = round_to_codes(state->codes, state->query, width, state->code_scale);
        state->code_offset = SIGNED_CODE_BIAS ? -SIGNED_CODE_BIAS * (int32_t)sum_lanes(sums) : 0;
    }
}

/* Returns whether all the queries have the same block table. */
static bool load_queries(QueryState *states, const AttentionJob *job, const AttentionTask *task) {
    const AttentionOp *op = job->op;
    const KVCache *cache = &op->cache;
    float scale = op->scale * LOG2_E / (cache->type == CACHE_INT8 ? rotation_size(cache) : 1);
    int row = task->span->first_query / job->queries_per_kv;
    int member = task->span->first_query % job->queries_per_kv;
    bool has_one_table = true;
    for (QueryState *state = states; state < states + task->span->num_queries; state++) {
        state->position = op->positions[row];
        state->first = first_visible(op, state->position);
        state->table = op->block_tables + op->table_starts[row];
        has_one_table &= state->table == states->table;
        int head = task->kv_head * job->queries_per_kv + member;
        const float *source = row_at(op->queries, row) + head * cache->head_size;
        load_padded_head(state->query, source, scale, cache);
        if (++member == job->queries_per_kv) member = 0, row++;
    }
    if (cache->type == CACHE_INT8) prepare_for_int8(states, task->span->num_queries, cache);
    return has_one_table;
}

static void attend_span(const void *context, int index) {
    const AttentionJob *job = context;
    const KVCache *cache = &job->op->cache;
    AttentionTask task = find_task(job, index);
    const Span *span = task.span;
    int num_queries = span->num_queries, width = job->value_width;
    QueryState states[SPAN_QUERIES];
    bool has_one_table = load_queries(states, job, &task);
    /* A thread takes consecutive tasks, so each prefetches for the next. */
    int num_tasks = job->tasks_per_head * cache->num_heads;
    AttentionTask next_task = find_task(job, min_int(index + 1, num_tasks - 1));
    prefetch_heads(job, &next_task, job->op->queries, cache->head_size);
    prefetch_heads(job, &task, job->op->out, job->op->value_size);

    _Alignas(64) char local[SPAN_QUERIES * (sizeof(PartialResult) + MAX_HEAD_SIZE * sizeof(float))];
    char *partials = local; /* [segment][query] */
    if (span->first_partial >= 0)
        partials = job->partials + (task.kv_head * job->partials_per_head + span->first_partial) *
                                       partial_bytes(width);
    KeyTile tile = {cache->type, cache->is_latent, cache->head_size, cache->padded_head, width,
                    keys_bytes(cache), .tile_start = task.begin - task.begin % TILE_TOKENS};
    for (bool is_first = true; tile.tile_start < task.end; is_first = false) {
        for (QueryState *state = states; state < states + num_queries; state++) {
            state->exp_sum = splat(0);
            state->base_score = -FLT_MAX;
            memset(state->acc, 0, width * sizeof(float));
        }
        do {
            attend_groups(states, job, &task, &next_task, &tile, has_one_table);
            tile.tile_start += TILE_TOKENS;
        } while (tile.tile_start < task.end && tile.tile_start % SEGMENT_TOKENS);
        for (int q = 0; q < num_queries; q++) {
            PartialResult *total = partial_at(partials, task.segment * num_queries + q, width);
            float exp_sum = sum_lanes(states[q].exp_sum);
            if (is_first) {
                total->base_score = states[q].base_score, total->exp_sum = exp_sum;
                memcpy(total->acc, states[q].acc, width * sizeof(float));
            } else {
                merge_partial(total, states[q].base_score, exp_sum, states[q].acc, width);
            }
        }
    }
    if (span->first_partial >= 0) {
        /* Whichever thread finishes the last segment merges them all, so none has to wait. */
        int *num_finished = job->num_finished + task.kv_head * job->num_spans + (span - job->spans);
        int num_segments = count_segments(span);
        if (__atomic_add_fetch(num_finished, 1, __ATOMIC_ACQ_REL) < num_segments) return;
        for (int i = num_queries; i < num_segments * num_queries; i++) {
            const PartialResult *part = partial_at(partials, i, width);
            merge_partial(partial_at(partials, i % num_queries, width), part->base_score,
                          part->exp_sum, part->acc, width);
        }
    }
    write_outputs(job, &task, partials);
}

/* A span reads its keys once, which costs about as much as the arithmetic of a few queries. */
INLINE int64_t span_cost(const Span *span) {
    return (int64_t)(span->num_queries + 4) * (span->end - span->begin);
}

/* Cuts each request's queries into spans of at most `size`, and returns their total cost. */
static int64_t cut_spans(AttentionJob *job, int num_rows, int size) {
    const AttentionOp *op = job->op;
    const int32_t *starts = op->request_start_per_token;
    int per_row = job->queries_per_kv;
    int64_t cost = 0;
    job->num_spans = 0;
    for (int row = 0, end; row < num_rows; row = end) {
        for (end = row + 1; end < num_rows && starts[end] == starts[row];) end++;
        for (int query = row * per_row; query < end * per_row; query += size) {
            Span span = {query, min_int(size, end * per_row - query), .begin = INT32_MAX};
            for (int i = query / per_row; i * per_row < query + span.num_queries; i++) {
                span.begin = min_int(span.begin, first_visible(op, op->positions[i]));
                span.end = max_int(span.end, op->positions[i] + 1);
            }
            cost += span_cost(&span);
            job->spans[job->num_spans++] = span;
        }
    }
    return cost;
}

/* Splits each span that would take more than a quarter of one thread's share of the work, as far
 * as there is room for partial results. */
static void plan_tasks(AttentionJob *job, int num_rows, int span_size, int num_threads) {
    int num_heads = job->op->cache.num_heads;
    int64_t total_cost = cut_spans(job, num_rows, span_size) * num_heads;
    int64_t max_partials = PARTIALS_BYTES / partial_bytes(job->value_width) / num_heads;
    job->tasks_per_head = job->partials_per_head = 0;
    for (Span *span = job->spans; span < job->spans + job->num_spans; span++) {
        int num_segments = count_segments(span);
        int64_t num_partials = (int64_t)num_segments * span->num_queries;
        bool is_split = num_threads > 1 && num_segments > 1 &&
                        span_cost(span) * 4 * num_threads > total_cost &&
                        job->partials_per_head + num_partials <= max_partials;
        span->first_task = job->tasks_per_head;
        span->first_partial = is_split ? job->partials_per_head : -1;
        job->tasks_per_head += is_split ? num_segments : 1;
        job->partials_per_head += is_split ? (int)num_partials : 0;
    }
}

static void paged_attention(const AttentionOp *op, int num_rows, void *scratch) {
    if (!num_rows) return;
    const KVCache *cache = &op->cache;
    int num_heads = cache->num_heads, num_threads = pool_threads();
    /* Rotated values can be turned back only in whole runs of columns. */
    int step = cache->type == CACHE_INT8 ? rotation_size(cache) : HEAD_ALIGN;
    AttentionJob job = {op, op->queries.width / cache->head_size / num_heads,
                        ceil_div(op->value_size, step) * step,
                        .spans = (Span *)((char *)scratch + PARTIALS_BYTES), .partials = scratch};
    /* With few KV heads and few segments, only shorter spans give each thread a task. */
    int span_size = min_int(SPAN_QUERIES, num_rows * job.queries_per_kv);
    for (;; span_size = ceil_div(span_size, 2)) {
        plan_tasks(&job, num_rows, span_size, num_threads);
        if (span_size == 1 || job.tasks_per_head * num_heads >= num_threads) break;
    }
    job.num_finished = (int *)(job.spans + job.num_spans);
    if (job.partials_per_head) memset(job.num_finished, 0, sizeof(int) * num_heads * job.num_spans);
    pool_run(attend_span, &job, job.tasks_per_head * num_heads);
}
