/* From one row of logits to tokens. */

static float highest(const float *logits, int size) {
    Floats peaks = splat(-INFINITY);
    for (int i = 0; i < size; i += LANES)
        peaks = maximum(load_some(logits + i, size - i, -INFINITY), peaks);
    return max_lanes(peaks);
}

/* Floats summed in short runs, and the runs in a double, stay accurate over any vocabulary. */
#define RUN (32 * LANES)

static float log_sum_exp(const float *logits, int size) {
    float peak = highest(logits, size);
    double total = 0;
    for (int first = 0; first < size; first += RUN) {
        Floats sum = splat(0);
        for (int i = first; i < smaller(first + RUN, size); i += LANES)
            sum += exp_nonpositive(load_some(logits + i, size - i, -INFINITY) - peak);
        total += sum_lanes(sum);
    }
    return (float)(peak + log(total));
}

static void top_k(int32_t *ids, int count, const float *logits, int size) {
    int held = 0;
    float worst = -INFINITY;
    for (int first = 0; first < size && count; first += LANES) {
        if (!any_greater(load_some(logits + first, size - first, -INFINITY), splat(worst)))
            continue;
        for (int id = first; id < smaller(first + LANES, size); id++) {
            if (!(logits[id] > worst)) continue;
            int place = held < count ? held++ : count - 1;
            for (; place > 0 && logits[ids[place - 1]] < logits[id]; place--)
                ids[place] = ids[place - 1];
            ids[place] = id;
            if (held == count) worst = logits[ids[count - 1]];
        }
    }
    while (held < count) ids[held++] = -1;
}

/* The sum of `weights` (or the count, without them) over gaps of at most `limit`.
 * `size` is a multiple of four vectors. */
static double mass_within(const float *gaps, const float *weights, int size, float limit) {
    double total = 0;
    for (int first = 0; first < size; first += RUN) {
        Floats sums[4] = {{0}};
        for (int i = first; i < smaller(first + RUN, size); i += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++) {
                Floats weight = weights ? load(weights + i + v * LANES) : splat(1);
                sums[v] += choose(load(gaps + i + v * LANES) <= limit, weight, splat(0));
            }
        total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
}

/* The least limit, up to `limit`, whose mass reaches `wanted`. Non-negative floats order as
 * their bits do, so bisecting the bits finds it exactly, with no sort. */
static float least_limit(const float *gaps, const float *weights, int size, float limit,
                         double wanted) {
    uint32_t low = 0, high;
    memcpy(&high, &limit, sizeof high);
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        memcpy(&limit, &middle, sizeof limit);
        if (mass_within(gaps, weights, size, limit) >= wanted) high = middle;
        else low = middle + 1;
    }
    memcpy(&limit, &high, sizeof limit);
    return limit;
}

/* Applies top-k, top-p and min-p in that order, each as a limit on a logit's gap below the best
 * (so ties stay together), then inverts the cumulative distribution in token order. */
static int sample(const float *logits, int size, const Sampling *sampling, float *scratch) {
    float peak = highest(logits, size);
    if (!isfinite(peak)) return -1;
    int padded = divide_up(size, 4 * LANES) * 4 * LANES;
    float *gaps = scratch, *weights = scratch + padded;
    float sharpness = (float)-fmin(1 / sampling->temperature, FLT_MAX);
    for (int i = 0; i < padded; i += LANES) {
        Floats gap = i < size ? peak - load_some(logits + i, size - i, -INFINITY) : splat(INFINITY);
        save(gaps + i, gap);
        save(weights + i, exp_nonpositive(gap * sharpness));
    }

    float limit = FLT_MAX;
    if (sampling->top_k >= 1 && sampling->top_k < size)
        limit = least_limit(gaps, NULL, padded, limit, sampling->top_k);
    if (sampling->top_p < 1) {
        double wanted = sampling->top_p * mass_within(gaps, weights, padded, limit);
        limit = least_limit(gaps, weights, padded, limit, wanted);
    }
    if (sampling->min_p > 0)
        limit = fminf(limit, (float)(-sampling->temperature * log(sampling->min_p)));

    double remaining = sampling->draw * mass_within(gaps, weights, padded, limit);
    int chosen_run = 0;
    double into_run = 0;
    for (int first = 0; first < padded && remaining >= 0; first += RUN) {
        int count = smaller(RUN, padded - first);
        double mass = mass_within(gaps + first, weights + first, count, limit);
        if (mass > 0) chosen_run = first, into_run = remaining;
        remaining -= mass;
    }
    int token = -1;
    for (int id = chosen_run; id < smaller(chosen_run + RUN, size) && into_run >= 0; id++)
        if (gaps[id] <= limit && weights[id] > 0) token = id, into_run -= weights[id];
    return token;
}
