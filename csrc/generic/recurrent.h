/* Layers with a recurrent state: the causal convolution, Gated DeltaNet and Mamba-2.
 *
 * A token takes the same arithmetic in prefill as in decode, and states are stored exactly. So the
 * results do not depend on where a sequence is cut into runs. A task is one part of the state, for
 * all of one request's runs in order. A run reads its source as it computes its first token, so a
 * fork costs no copy. */

#define CONV_CHANNELS 512 /* channels that one task convolves */
#define STRIP_VECTORS 4   /* a strip is the columns of a head's state that stay in the L1 cache */
#define STEP_TOKENS 64    /* tokens whose coefficients are computed together */

typedef void (*RunFunction)(const void *op, const StateRun *, int part);

typedef struct {
    RunFunction function;
    const void *op;
    const States *states;
    int num_runs, num_parts;
} StateJob;

INLINE int request_of(const States *states, int run) {
    return states->request_start_per_token[states->runs[run].first_token];
}

/* There is a task for each run and part, but only those of a request's first run do anything. */
static void run_request(const void *context, int task) {
    const StateJob *job = context;
    int run = task / job->num_parts, request = request_of(job->states, run);
    if (run && request_of(job->states, run - 1) == request) return;
    for (; run < job->num_runs && request_of(job->states, run) == request; run++)
        job->function(job->op, job->states->runs + run, task % job->num_parts);
}

static void for_each_run(RunFunction function, const void *op, const States *states, int num_runs,
                         int num_parts) {
    StateJob job = {function, op, states, num_runs, num_parts};
    pool_run(run_request, &job, num_runs * num_parts);
}

/* Returns the inputs of a run's token. Those of a negative token are in the run's source. */
INLINE const float *conv_inputs(const CausalConvOp *op, const StateRun *run, int token, int first) {
    static const float zeros[CONV_CHANNELS];
    if (token >= 0) return row_at(op->x, run->first_token + token) + first;
    if (run->source_slot == NO_STATE) return zeros;
    ptrdiff_t row = token + op->kernel_size - 1;
    return row_at(op->states.slots, run->source_slot) + row * op->x.width + first;
}

static void convolve_run(const void *context, const StateRun *run, int part) {
    const CausalConvOp *op = context;
    int first = part * CONV_CHANNELS, count = min_int(CONV_CHANNELS, op->x.width - first);
    int history = op->kernel_size - 1;
    for (int token = 0; token < run->num_tokens; token++) {
        float *out = row_at(op->out, run->first_token + token) + first;
        for (int tap = 0; tap <= history; tap++) {
            const float *x = conv_inputs(op, run, token - history + tap, first);
            const float *weights = row_at(op->weight, tap) + first;
            const float *sums = tap ? out : op->bias + first;
            for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
                Floats sum = multiply_add(load_partial(x + i, left, 0),
                                          load_partial(weights + i, left, 0),
                                          load_partial(sums + i, left, 0));
                store_partial(out + i, tap == history ? activate(sum, op->activation) : sum, left);
            }
        }
    }
    /* In ascending order, a row of the source is read before it is overwritten. */
    float *target = row_at(op->states.slots, run->target_slot) + first;
    for (int row = 0; row < history; row++, target += op->x.width)
        memcpy(target, conv_inputs(op, run, run->num_tokens - history + row, first),
               count * sizeof(float));
}

static void causal_conv1d(const CausalConvOp *op, int num_runs) {
    for_each_run(convolve_run, op, &op->states, num_runs, ceil_div(op->x.width, CONV_CHANNELS));
}

/* One token's inputs to one head. With `recalled` = key @ state, both recurrences are
 *
 *   state = state * decay + outer(key, value * value_weight - recalled * recall_weight)
 *   out = query @ state * out_weight + value * skip_weight
 *
 * Mamba-2 recalls nothing. DeltaNet's normalization of queries and keys is in the weights. */
typedef struct {
    float *out;
    const float *query, *key, *value;
    float decay, value_weight, recall_weight, out_weight, skip_weight;
} HeadStep;

INLINE float inverse_length(const float *x, int size) {
    Floats squares = splat(0);
    for (int i = 0; i < size; i += LANES) {
        Floats values = load_partial(x + i, size - i, 0);
        squares = multiply_add(values, values, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + 1e-6f);
}

INLINE HeadStep prepare_step(const RecurrenceOp *op, int row, int head) {
    int heads_per_key = op->steps.width / (op->keys.width / op->key_size);
    int key_column = head / heads_per_key * op->key_size, column = head * op->value_size;
    HeadStep token = {row_at(op->out, row) + column, row_at(op->queries, row) + key_column,
                      row_at(op->keys, row) + key_column, row_at(op->values, row) + column};
    float step = row_at(op->steps, row)[head] + op->step_biases[head];
    step = step > 20 ? step : log1pf(expf(step));
    step = step < op->min_step ? op->min_step : step > op->max_step ? op->max_step : step;
    token.decay = exp_nonpositive(splat(step * op->decay_rates[head]))[0];
    if (!op->betas.data) {
        token.value_weight = step, token.out_weight = 1, token.skip_weight = op->skip_weights[head];
        return token;
    }
    float key_scale = inverse_length(token.key, op->key_size);
    token.value_weight = key_scale / (1 + expf(-row_at(op->betas, row)[head]));
    token.recall_weight = token.value_weight * key_scale * token.decay;
    token.out_weight = inverse_length(token.query, op->key_size) / sqrtf((float)op->key_size);
    return token;
}

/* Advances a strip by one token. A strip is [key_size][num_vectors], from `column` on. If `next`
 * is not NULL, it is the strip to prefetch meanwhile. */
INLINE void step_strip(Floats *target, const Floats *source, const Floats *next,
                       const RecurrenceOp *op, const HeadStep *token, int column,
                       const int num_vectors) {
    Floats values[STRIP_VECTORS], updates[STRIP_VECTORS], sums[STRIP_VECTORS];
    const float *query = token->query, *key = token->key;
    int key_size = op->key_size, left = op->value_size - column;
    UNROLL for (int v = 0; v < num_vectors; v++) sums[v] = splat(0);
    for (int i = 0; op->betas.data && i < key_size; i++)
        UNROLL for (int v = 0; v < num_vectors; v++)
            sums[v] = multiply_add(source[i * num_vectors + v], splat(key[i]), sums[v]);
    UNROLL for (int v = 0; v < num_vectors; v++) {
        values[v] = load_partial(token->value + column + v * LANES, left - v * LANES, 0);
        updates[v] = values[v] * token->value_weight - sums[v] * token->recall_weight;
        sums[v] = splat(0);
    }
    Floats decay = splat(token->decay);
    for (int i = 0; i < key_size; i++) {
        Floats key_part = splat(key[i]), query_part = splat(query[i]);
        UNROLL for (int v = 0; v < num_vectors; v++) {
            int at = i * num_vectors + v;
            if (next && v * LANES % 16 == 0) __builtin_prefetch(next + at, 0, 2);
            Floats state = multiply_add(source[at], decay, key_part * updates[v]);
            target[at] = state;
            sums[v] = multiply_add(state, query_part, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < num_vectors; v++)
        store_partial(token->out + column + v * LANES,
                      sums[v] * token->out_weight + values[v] * token->skip_weight,
                      left - v * LANES);
}

INLINE void scan_strip(float *target, const float *source, const RecurrenceOp *op,
                       const HeadStep *tokens, int num_tokens, int column, const int num_vectors) {
    Floats *strip = (Floats *)(target + (size_t)column * op->key_size);
    const Floats *old = (const Floats *)(source + (size_t)column * op->key_size);
    step_strip(strip, old, old + op->key_size * num_vectors, op, tokens, column, num_vectors);
    for (int t = 1; t < num_tokens; t++)
        step_strip(strip, strip, NULL, op, tokens + t, column, num_vectors);
}

static void scan_run(const void *context, const StateRun *run, int head) {
    const RecurrenceOp *op = context;
    size_t size = head_state_size(op);
    float *target = row_at(op->states.slots, run->target_slot) + head * size;
    const float *source = target;
    if (run->source_slot == NO_STATE) memset(target, 0, size * sizeof(float));
    else source = row_at(op->states.slots, run->source_slot) + head * size;

    for (int done = 0; done < run->num_tokens; done += STEP_TOKENS, source = target) {
        HeadStep tokens[STEP_TOKENS];
        int count = min_int(STEP_TOKENS, run->num_tokens - done), column = 0;
        for (int t = 0; t < count; t++)
            tokens[t] = prepare_step(op, run->first_token + done + t, head);
        for (; column + STRIP_VECTORS * LANES <= op->value_size; column += STRIP_VECTORS * LANES)
            scan_strip(target, source, op, tokens, count, column, STRIP_VECTORS);
        for (; column < op->value_size; column += LANES)
            scan_strip(target, source, op, tokens, count, column, 1);
    }
}

static void recurrence(const RecurrenceOp *op, int num_runs) {
    for_each_run(scan_run, op, &op->states, num_runs, op->steps.width);
}
