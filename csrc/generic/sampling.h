/* Log-sum-exp, top-k and random sampling, each on one row of logits.
 *
 * Each pass over the row has a task for each part of it, so that one client's row does not leave
 * the other threads idle. The parts depend only on the row's size, and are combined in order. */

/* Short runs are summed in float and the runs in double, which is accurate for any vocabulary. */
#define RUN_LENGTH (32 * LANES)
#define MIN_PART_SIZE 8192
#define MAX_PARTS 64
#define BRACKET_TOKENS 2048 /* a search for a limit copies its candidates once they are so few */

typedef struct {
    int size, part_size, num_parts;
} RowParts;

INLINE RowParts divide_row(int size) {
    int part_size = max_int(1, ceil_div(size, MAX_PARTS * MIN_PART_SIZE)) * MIN_PART_SIZE;
    return (RowParts){size, part_size, ceil_div(size, part_size)};
}

INLINE int part_end(RowParts parts, int part) {
    return min_int(parts.size, (part + 1) * parts.part_size);
}

typedef struct {
    const float *logits;
    RowParts parts;
    float maxima[MAX_PARTS];
    double exp_sums[MAX_PARTS]; /* each is relative to its part's maximum */
} LogitsSummary;

static void find_part_max(const void *context, int part) {
    LogitsSummary *row = (LogitsSummary *)context;
    Floats maxima = splat(-INFINITY);
    for (int i = part * row->parts.part_size, end = part_end(row->parts, part); i < end; i += LANES)
        maxima = maximum(load_partial(row->logits + i, end - i, -INFINITY), maxima);
    row->maxima[part] = max_lanes(maxima);
}

static void sum_part_exps(const void *context, int part) {
    LogitsSummary *row = (LogitsSummary *)context;
    find_part_max(row, part);
    float top = row->maxima[part] == -INFINITY ? 0 : row->maxima[part];
    double total = 0;
    int end = part_end(row->parts, part);
    for (int first = part * row->parts.part_size; first < end; first += RUN_LENGTH) {
        Floats sum = splat(0);
        for (int i = first; i < min_int(first + RUN_LENGTH, end); i += LANES)
            sum += exp_nonpositive(load_partial(row->logits + i, end - i, -INFINITY) - top);
        total += sum_lanes(sum);
    }
    row->exp_sums[part] = total;
}

/* Runs one of the two functions above on every part, and returns the largest logit. */
static float summarize(LogitsSummary *row, TaskFunction function) {
    pool_run(function, row, row->parts.num_parts);
    float top = -INFINITY;
    for (int part = 0; part < row->parts.num_parts; part++) top = fmaxf(top, row->maxima[part]);
    return top;
}

static float logsumexp(const float *logits, int size) {
    LogitsSummary row = {logits, divide_row(size)};
    double top = summarize(&row, sum_part_exps), total = 0;
    for (int part = 0; part < row.parts.num_parts; part++)
        total += row.exp_sums[part] * exp(row.maxima[part] - top);
    return (float)(top + log(total));
}

static void top_k(int32_t *ids, int count, const float *logits, int size) {
    if (!count) return;
    LogitsSummary row = {logits, divide_row(size)};
    summarize(&row, find_part_max);
    int num_found = 0;
    float worst = -INFINITY;
    for (int part = 0; part < row.parts.num_parts; part++) {
        int num_better_parts = 0, end = part_end(row.parts, part);
        for (int other = 0; other < row.parts.num_parts; other++)
            num_better_parts += row.maxima[other] > row.maxima[part];
        if (num_better_parts >= count) continue;
        for (int first = part * row.parts.part_size; first < end; first += LANES) {
            if (!any_greater(load_partial(logits + first, end - first, -INFINITY), splat(worst)))
                continue;
            for (int id = first; id < min_int(first + LANES, end); id++) {
                if (!(logits[id] > worst)) continue;
                int rank = num_found < count ? num_found++ : count - 1;
                for (; rank > 0 && logits[ids[rank - 1]] < logits[id]; rank--)
                    ids[rank] = ids[rank - 1];
                ids[rank] = id;
                if (num_found == count) worst = logits[ids[count - 1]];
            }
        }
    }
    while (num_found < count) ids[num_found++] = -1;
}

/* Each token's gap below the best logit, and its weight. Both are padded to four vectors. */
typedef struct {
    const float *logits;
    int size;
    float top, neg_inverse_temperature;
    float *gaps, *weights;
    RowParts parts; /* of the padded size */
} Distribution;

static void weigh_part(const void *context, int part) {
    const Distribution row = *(const Distribution *)context;
    for (int i = part * row.parts.part_size, end = part_end(row.parts, part); i < end; i += LANES) {
        Floats gap = splat(INFINITY);
        if (i < row.size) gap = row.top - load_partial(row.logits + i, row.size - i, -INFINITY);
        store(row.gaps + i, gap);
        store(row.weights + i, exp_nonpositive(gap * row.neg_inverse_temperature));
    }
}

/* Some tokens' total weight, and their number. */
typedef struct {
    double mass;
    int count;
} Tally;

/* Tallies the tokens whose gap is at most `limit`. `size` is a multiple of four vectors. */
static Tally tally_within(const float *gaps, const float *weights, int size, float limit) {
    Tally total = {0};
    Ints counts = {0};
    for (int first = 0; first < size; first += RUN_LENGTH) {
        Floats sums[4] = {{0}};
        for (int i = first; i < min_int(first + RUN_LENGTH, size); i += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++) {
                Ints is_within = load(gaps + i + v * LANES) <= limit;
                sums[v] += blend(is_within, load(weights + i + v * LANES), splat(0));
                counts -= is_within;
            }
        total.mass += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    for (int lane = 0; lane < LANES; lane++) total.count += counts[lane];
    return total;
}

/* The tokens of a row that are within a limit. */
typedef struct {
    const Distribution *row;
    float limit;
    Tally total, parts[MAX_PARTS];
} Cutoff;

static void tally_part(const void *context, int part) {
    Cutoff *cutoff = (Cutoff *)context;
    const Distribution *row = cutoff->row;
    int first = part * row->parts.part_size, size = part_end(row->parts, part) - first;
    cutoff->parts[part] = tally_within(row->gaps + first, row->weights + first, size, cutoff->limit);
}

static Cutoff cut_at(const Distribution *row, float limit) {
    Cutoff cutoff = {row, limit};
    pool_run(tally_part, &cutoff, row->parts.num_parts);
    for (const Tally *part = cutoff.parts; part < cutoff.parts + row->parts.num_parts; part++)
        cutoff.total.mass += part->mass, cutoff.total.count += part->count;
    return cutoff;
}

/* The tokens that `high` keeps and `low` does not, in token order. */
typedef struct {
    Cutoff low, high;
    float gaps[BRACKET_TOKENS], weights[BRACKET_TOKENS];
} Bracket;

static void copy_bracket_part(const void *context, int part) {
    Bracket *bracket = (Bracket *)context;
    const Distribution *row = bracket->high.row;
    const Tally *lows = bracket->low.parts, *highs = bracket->high.parts;
    float low = bracket->low.limit, high = bracket->high.limit;
    int at = 0;
    for (int earlier = 0; earlier < part; earlier++) at += highs[earlier].count - lows[earlier].count;
    int end = at + highs[part].count - lows[part].count;
    for (int i = part * row->parts.part_size; at < end; i += LANES) {
        Floats gaps = load(row->gaps + i);
        Floats is_inside = blend(gaps <= low, splat(0), blend(gaps <= high, splat(1), splat(0)));
        if (!any_greater(is_inside, splat(0))) continue;
        for (int lane = 0; lane < LANES && at < end; lane++) {
            bracket->gaps[at] = row->gaps[i + lane], bracket->weights[at] = row->weights[i + lane];
            at += is_inside[lane] > 0;
        }
    }
}

/* Non-negative floats compare as their bits do. This returns the float halfway between two in that
 * order, or `low` if they are neighbors. A negative `low` precedes 0. */
static float bisect_bits(float low, float high) {
    int32_t low_bits = -1, high_bits;
    if (low >= 0) memcpy(&low_bits, &low, sizeof low);
    memcpy(&high_bits, &high, sizeof high);
    int32_t middle = low_bits + (high_bits - low_bits) / 2;
    if (middle != low_bits) memcpy(&low, &middle, sizeof low);
    return low;
}

/* Finds the smallest limit within `start` whose tokens reach `target`, in number or else in mass.
 * The bisection is exact, and needs no sort. Only its first few steps read the whole row. */
static float find_gap_limit(const Cutoff *start, double target, bool by_count) {
    const Distribution *row = start->row;
    Bracket bracket;
    Cutoff *low = &bracket.low, *high = &bracket.high;
    *low = (Cutoff){row, NAN}, *high = *start; /* no gap is within a limit of NaN */
    float too_low = -1;
    for (int step = 0; high->total.count - low->total.count > BRACKET_TOKENS; step++) {
        /* Most gaps are below 32, where halving the value is faster than halving the bits. */
        float middle = (fmaxf(too_low, 0) + fminf(high->limit, 32)) / 2;
        if (step >= 10 || middle <= too_low || middle >= high->limit)
            middle = bisect_bits(too_low, high->limit);
        if (middle == too_low) return high->limit;
        Cutoff cutoff = cut_at(row, middle);
        if ((by_count ? cutoff.total.count : cutoff.total.mass) >= target) *high = cutoff;
        else *low = cutoff, too_low = middle;
    }

    pool_run(copy_bracket_part, &bracket, row->parts.num_parts);
    int size = high->total.count - low->total.count;
    for (; size % (4 * LANES); size++) bracket.gaps[size] = INFINITY, bracket.weights[size] = 0;
    target -= by_count ? low->total.count : low->total.mass;
    float limit = high->limit;
    for (float middle; (middle = bisect_bits(too_low, limit)) != too_low;) {
        Tally tally = tally_within(bracket.gaps, bracket.weights, size, middle);
        if ((by_count ? tally.count : tally.mass) >= target) limit = middle;
        else too_low = middle;
    }
    return limit;
}

/* Inverts the cumulative distribution in token order: first by parts, then by runs, then by tokens.
 * Where rounding leaves the draw beyond a range's end, it takes the range's last token. */
static int draw_token(const Cutoff *kept, double uniform) {
    const Distribution *row = kept->row;
    double remaining = uniform * kept->total.mass, in_part = 0, in_run = 0;
    int part = 0;
    for (int next = 0; next < row->parts.num_parts && remaining >= 0; next++) {
        if (kept->parts[next].mass > 0) part = next, in_part = remaining;
        remaining -= kept->parts[next].mass;
    }
    int run = part * row->parts.part_size, end = part_end(row->parts, part), token = -1;
    for (int first = run; first < end && in_part >= 0; first += RUN_LENGTH) {
        int size = min_int(RUN_LENGTH, end - first);
        double mass = tally_within(row->gaps + first, row->weights + first, size, kept->limit).mass;
        if (mass > 0) run = first, in_run = in_part;
        in_part -= mass;
    }
    for (int id = run; id < min_int(run + RUN_LENGTH, row->size) && in_run >= 0; id++)
        if (row->gaps[id] <= kept->limit && row->weights[id] > 0)
            token = id, in_run -= row->weights[id];
    return token;
}

/* Applies top-k, top-p and min-p in that order, each as a limit on a logit's gap below the best,
 * so that ties stay together. */
static int sample(const float *logits, int size, const RandomSamplingParams *params,
                  float *scratch) {
    float top = summarize(&(LogitsSummary){logits, divide_row(size)}, find_part_max);
    if (!isfinite(top)) return -1;
    int padded = ceil_div(size, 4 * LANES) * 4 * LANES;
    Distribution row = {logits, size, top, (float)-fmin(1 / params->temperature, FLT_MAX),
                        scratch, scratch + padded, divide_row(padded)};
    pool_run(weigh_part, &row, row.parts.num_parts);

    Cutoff kept = cut_at(&row, FLT_MAX);
    if (params->top_k >= 1 && params->top_k < kept.total.count)
        kept = cut_at(&row, find_gap_limit(&kept, params->top_k, true));
    float limit = kept.limit;
    if (params->top_p < 1) limit = find_gap_limit(&kept, params->top_p * kept.total.mass, false);
    if (params->min_p > 0)
        limit = fminf(limit, (float)(-params->temperature * log(params->min_p)));
    if (limit != kept.limit) kept = cut_at(&row, limit);
    return draw_token(&kept, params->uniform);
}
