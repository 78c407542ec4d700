/* Operations on one row at a time. */

static void normalise_row(const void *context, int row) {
    const Norm *op = context;
    int size = op->size;
    for (int first = 0; first < op->x.width; first += size) {
        const float *x = row_at(op->x, row) + first;
        float *out = row_at(op->out, row) + first;
        Floats sums = splat(0), squares = splat(0);
        for (int i = 0; op->bias && i < size; i += LANES) sums += load_some(x + i, size - i, 0);
        float mean = sum_lanes(sums) / (float)size;
        for (int i = 0; i < size; i += LANES) {
            Floats values = load_some(x + i, size - i, mean) - mean;
            squares = multiply_add(values, values, squares);
        }
        float inverse = 1 / sqrtf(sum_lanes(squares) / (float)size + op->epsilon);
        for (int i = 0; i < size; i += LANES) {
            Floats values = (load_some(x + i, size - i, 0) - mean) * inverse;
            values *= load_some(op->weight + i, size - i, 0);
            if (op->bias) values += load_some(op->bias + i, size - i, 0);
            save_some(out + i, values, size - i);
        }
    }
}

static void normalise(const Norm *op, int rows) { for_each_row(normalise_row, op, rows); }

static void rotate_row(const void *context, int row) {
    const Rotation *op = context;
    const float *angles = row_at(op->angles, row);
    int half = op->angles.width / 2;
    for (int first = 0; first < op->x.width; first += op->head_size) {
        const float *x = row_at(op->x, row) + first;
        float *out = row_at(op->out, row) + first;
        for (int i = 0; i < half; i += LANES) {
            int left = half - i;
            Floats cosine = load_some(angles + i, left, 0);
            Floats sine = load_some(angles + half + i, left, 0);
            Floats low = load_some(x + i, left, 0), high = load_some(x + half + i, left, 0);
            save_some(out + i, low * cosine - high * sine, left);
            save_some(out + half + i, high * cosine + low * sine, left);
        }
        for (int i = 2 * half; i < op->head_size; i++) out[i] = x[i];
    }
}

static void rotate(const Rotation *op, int rows) { for_each_row(rotate_row, op, rows); }

/* Writes `count` values, `step` elements apart. float16 saturates instead of overflowing. */
INLINE void cache_values(char *target, int step, const float *source, int count, bool half) {
    if (!half) {
        for (int i = 0; i < count; i++) ((float *)target)[i * step] = source[i];
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        Floats values = load_some(source + i, count - i, 0);
        values = choose(values > 65504, splat(65504), values);
        Shorts halves = to_halves(choose(values < -65504, splat(-65504), values));
        int16_t lanes[LANES];
        memcpy(lanes, &halves, sizeof lanes);
        if (step == 1) memcpy((int16_t *)target + i, lanes, sizeof lanes); /* heads are padded */
        else UNROLL for (int j = 0; j < LANES; j++) ((int16_t *)target)[(i + j) * step] = lanes[j];
    }
}

typedef struct {
    const Store *op;
    int rows;
} StoreJob;

/* By head, not by row: neighbouring tokens' keys share cache lines. */
static void store_head(const void *context, int head) {
    const StoreJob *job = context;
    const Store *op = job->op;
    const Cache *cache = &op->cache;
    int size = cache->head_size, element_bytes = cache->half ? 2 : 4;
    for (int row = 0; row < job->rows; row++) {
        int offset = op->slots[row] % BLOCK_TOKENS;
        char *keys = keys_at(cache, head, op->slots[row] / BLOCK_TOKENS);
        char *values = keys + keys_bytes(cache);
        cache_values(keys + offset * element_bytes, BLOCK_TOKENS,
                     row_at(op->keys, row) + head * size, size, cache->half);
        cache_values(values + offset * cache->padded_head * element_bytes, 1,
                     row_at(op->values, row) + head * size, size, cache->half);
    }
}

static void store(const Store *op, int rows) {
    pool_run(store_head, &(StoreJob){op, rows}, op->cache.heads);
}
