/* Log-sum-exp, top-k and random sampling, each on one row of logits. */

static float max_logit(const float *logits, int size) {
    Floats maxima = splat(-INFINITY);
    for (int i = 0; i < size; i += LANES)
        maxima = maximum(load_partial(logits + i, size - i, -INFINITY), maxima);
    return max_lanes(maxima);
}

/* Short runs are summed in float and the runs in double, which is accurate for any vocabulary. */
#define RUN_LENGTH (32 * LANES)

static float logsumexp(const float *logits, int size) {
    float top = max_logit(logits, size);
    double total = 0;
    for (int first = 0; first < size; first += RUN_LENGTH) {
        Floats sum = splat(0);
        for (int i = first; i < min_int(first + RUN_LENGTH, size); i += LANES)
            sum += exp_nonpositive(load_partial(logits + i, size - i, -INFINITY) - top);
        total += sum_lanes(sum);
    }
    return (float)(top + log(total));
}

static void top_k(int32_t *ids, int count, const float *logits, int size) {
    int num_found = 0;
    float worst = -INFINITY;
    for (int first = 0; first < size && count; first += LANES) {
        if (!any_greater(load_partial(logits + first, size - first, -INFINITY), splat(worst)))
            continue;
        for (int id = first; id < min_int(first + LANES, size); id++) {
            if (!(logits[id] > worst)) continue;
            int rank = num_found < count ? num_found++ : count - 1;
            for (; rank > 0 && logits[ids[rank - 1]] < logits[id]; rank--)
                ids[rank] = ids[rank - 1];
            ids[rank] = id;
            if (num_found == count) worst = logits[ids[count - 1]];
        }
    }
    while (num_found < count) ids[num_found++] = -1;
}

/* Sums the weights of the tokens whose gap below the best logit is at most `limit`, or counts
 * those tokens if `weights` is NULL. `size` is a multiple of four vectors. */
static double mass_within(const float *gaps, const float *weights, int size, float limit) {
    double total = 0;
    for (int first = 0; first < size; first += RUN_LENGTH) {
        Floats sums[4] = {{0}};
        for (int i = first; i < min_int(first + RUN_LENGTH, size); i += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++) {
                Floats weight = weights ? load(weights + i + v * LANES) : splat(1);
                sums[v] += blend(load(gaps + i + v * LANES) <= limit, weight, splat(0));
            }
        total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
}

/* Finds the smallest limit, up to `limit`, whose mass reaches `target_mass`. Non-negative floats
 * compare as their bits do, so bisecting the bits finds it exactly, with no sort. */
static float find_gap_limit(const float *gaps, const float *weights, int size, float limit,
                         double target_mass) {
    uint32_t low = 0, high;
    memcpy(&high, &limit, sizeof high);
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        memcpy(&limit, &middle, sizeof limit);
        if (mass_within(gaps, weights, size, limit) >= target_mass) high = middle;
        else low = middle + 1;
    }
    memcpy(&limit, &high, sizeof limit);
    return limit;
}

/* Applies top-k, top-p and min-p in that order, each as a limit on a logit's gap below the best,
 * so that ties stay together. Then inverts the cumulative distribution in token order. */
static int sample(const float *logits, int size, const RandomSamplingParams *params,
                  float *scratch) {
    float top = max_logit(logits, size);
    if (!isfinite(top)) return -1;
    int padded = ceil_div(size, 4 * LANES) * 4 * LANES;
    float *gaps = scratch, *weights = scratch + padded;
    float neg_inverse_temperature = (float)-fmin(1 / params->temperature, FLT_MAX);
    for (int i = 0; i < padded; i += LANES) {
        Floats gap = splat(INFINITY);
        if (i < size) gap = top - load_partial(logits + i, size - i, -INFINITY);
        store(gaps + i, gap);
        store(weights + i, exp_nonpositive(gap * neg_inverse_temperature));
    }

    float limit = FLT_MAX;
    if (params->top_k >= 1 && params->top_k < size)
        limit = find_gap_limit(gaps, NULL, padded, limit, params->top_k);
    if (params->top_p < 1) {
        double target_mass = params->top_p * mass_within(gaps, weights, padded, limit);
        limit = find_gap_limit(gaps, weights, padded, limit, target_mass);
    }
    if (params->min_p > 0)
        limit = fminf(limit, (float)(-params->temperature * log(params->min_p)));

    double remaining = params->uniform * mass_within(gaps, weights, padded, limit);
    int chosen_run = 0;
    double remaining_in_run = 0;
    for (int first = 0; first < padded && remaining >= 0; first += RUN_LENGTH) {
        int count = min_int(RUN_LENGTH, padded - first);
        double mass = mass_within(gaps + first, weights + first, count, limit);
        if (mass > 0) chosen_run = first, remaining_in_run = remaining;
        remaining -= mass;
    }
    int token = -1, run_end = min_int(chosen_run + RUN_LENGTH, size);
    for (int id = chosen_run; id < run_end && remaining_in_run >= 0; id++)
        if (gaps[id] <= limit && weights[id] > 0) token = id, remaining_in_run -= weights[id];
    return token;
}
