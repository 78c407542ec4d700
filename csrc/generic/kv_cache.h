/* Writes to the KV cache, whose layouts kernels.h describes.
 *
 * A few channels of a key are often far larger than the rest, and would take all of int8's range.
 * So an int8 cache multiplies each head by a Hadamard matrix H, which spreads every channel evenly
 * over the others. As H x H = n x I, a query that is multiplied by H / n has the same scores, and
 * the same product turns a sum of stored values back. A token's codes and scales depend on that
 * token alone, so they are the same in any batch. */

/* The order n of H, which multiplies each run of n columns. It is the largest power of two that
 * divides the padded head. */
INLINE int rotation_size(const KVCache *cache) { return cache->padded_head & -cache->padded_head; }

/* Multiplies the first `width` columns of a head by H, in place. These are only additions, in one
 * order, so every instruction set gives the same bits. */
INLINE void rotate_head(float *head, int width, const KVCache *cache) {
    for (int i = 0; i < width; i += LANES) store(head + i, hadamard_lanes(load(head + i)));
    for (int distance = LANES, size = rotation_size(cache); distance < size; distance *= 2)
        for (float *run = head; run < head + width; run += 2 * distance)
            for (float *x = run; x < run + distance; x += LANES) {
                Floats low = load(x), high = load(x + distance);
                store(x, low + high);
                store(x + distance, low - high);
            }
}

/* Copies a head, times `factor`, and pads it with zeros. */
INLINE void load_padded_head(float *head, const float *source, float factor, const KVCache *cache) {
    int size = cache->head_size, padded_head = cache->padded_head;
    for (int i = 0; i < padded_head; i += LANES)
        store(head + i, i < size ? load_partial(source + i, size - i, 0) * factor : splat(0));
}

/* Returns the scale for codes from -127 to 127, which is NaN unless every value is finite. */
INLINE float choose_scale(const float *values, int count) {
    ValueRange range = empty_range();
    for (int i = 0; i < count; i += LANES) extend_range(&range, load(values + i));
    return spread_maximum(range.abs_max)[0] * (1.f / 127) + sum_lanes(range.nan_probe);
}

/* Rounds whole vectors, perhaps in place. The lanes of the result add up to the codes' sum. */
INLINE Floats round_to_codes(int8_t *codes, const float *values, int count, float scale) {
    Floats inverse = splat(1 / scale);
    Ints sums = {0};
    for (int i = 0; i < count; i += LANES) {
        Ints levels = (Ints)((Bits)(load(values + i) * inverse + ROUNDING_MAGIC) << 24) >> 24;
        store_low_bytes(codes + i, levels);
        sums += levels;
    }
    return __builtin_convertvector(sums, Floats);
}

/* Rotates and rounds a head, with a scale for each `group_size` columns. */
static void encode_head(int8_t *codes, float *scales, const float *source, int group_size,
                        const KVCache *cache) {
    _Alignas(64) float head[MAX_HEAD_SIZE];
    load_padded_head(head, source, 1, cache);
    rotate_head(head, cache->padded_head, cache);
    for (int i = 0; i < cache->padded_head; i += group_size, scales++) {
        int count = min_int(group_size, cache->padded_head - i);
        *scales = choose_scale(head + i, count);
        round_to_codes(codes + i, head + i, count, *scales);
    }
}

/* `codes` is a block's array of keys or of values. */
INLINE float *scales_after(const char *codes, int padded_head) {
    return (float *)(codes + BLOCK_SIZE * padded_head);
}

static void write_int8_token(char *block, int offset, const float *key, const float *value,
                             const KVCache *cache) {
    int padded_head = cache->padded_head;
    if (cache->is_latent) {
        /* The part that RoPE rotates is not normalized as the rest is, and needs its own scale. */
        float *scales = scales_after(block, padded_head) + offset * scales_per_head(cache);
        encode_head((int8_t *)block + offset * padded_head, scales, value, LATENT_GROUP, cache);
        return;
    }
    _Alignas(64) int8_t key_codes[MAX_HEAD_SIZE], value_codes[MAX_HEAD_SIZE];
    float key_scale = 0, value_scale = 0;
    encode_head(key_codes, &key_scale, key, padded_head, cache);
    encode_head(value_codes, &value_scale, value, padded_head, cache);
    for (int i = 0; i < padded_head; i += 4)
        memcpy(block + i * BLOCK_SIZE + offset * 4, key_codes + i, 4);
    char *values = block + keys_bytes(cache), *pairs = values + offset / 2 * 2 * padded_head;
    for (int i = 0; i < padded_head; i++) pairs[2 * i + offset % 2] = value_codes[i];
    /* Masked slots' value scales get multiplied by zero, so the key's scale carries any NaN. */
    scales_after(block, padded_head)[offset] = key_scale + value_scale * 0;
    scales_after(values, padded_head)[offset] = isnan(value_scale) ? 0 : value_scale;
}

/* Writes `count` values, `step` elements apart. In float16, large values saturate. */
INLINE void write_elements(char *target, int step, const float *source, int count, CacheType type) {
    if (type == CACHE_FLOAT32) {
        for (int i = 0; i < count; i++) ((float *)target)[i * step] = source[i];
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        Floats values = load_partial(source + i, count - i, 0);
        Shorts halves = to_halves(at_least(at_most(values, 65504), -65504));
        int16_t lanes[LANES];
        memcpy(lanes, &halves, sizeof lanes);
        if (step == 1) memcpy((int16_t *)target + i, lanes, sizeof lanes); /* heads are padded */
        else UNROLL for (int j = 0; j < LANES; j++) ((int16_t *)target)[(i + j) * step] = lanes[j];
    }
}

typedef struct {
    const WriteKVOp *op;
    int num_rows;
} WriteKVJob;

/* Each task takes a head and not a row, since neighboring tokens' keys share cache lines. */
static void write_kv_head(const void *context, int head) {
    const WriteKVJob *job = context;
    const WriteKVOp *op = job->op;
    const KVCache *cache = &op->cache;
    int size = cache->head_size, bytes = element_bytes(cache->type);
    for (int row = 0; row < job->num_rows; row++) {
        int offset = op->slot_mapping[row] % BLOCK_SIZE;
        char *block = block_at(cache, head, op->slot_mapping[row] / BLOCK_SIZE);
        const float *key = row_at(op->keys, row) + head * size;
        const float *value = row_at(op->values, row) + head * size;
        /* A key has an element in every cache line of its block's keys. A row that is fused with
         * other operations comes alone, and its heads follow one another. */
        const char *next = block;
        if (row + 1 < job->num_rows)
            next = block_at(cache, head, op->slot_mapping[row + 1] / BLOCK_SIZE);
        else if (head + 1 < cache->num_heads)
            next = block_at(cache, head + 1, op->slot_mapping[0] / BLOCK_SIZE);
        for (size_t i = 0; next != block && i < keys_bytes(cache); i += 64)
            __builtin_prefetch(next + i, 1);
        if (cache->type == CACHE_INT8) {
            write_int8_token(block, offset, key, value, cache);
            continue;
        }
        if (!cache->is_latent)
            write_elements(block + offset * bytes, BLOCK_SIZE, key, size, cache->type);
        write_elements(block + keys_bytes(cache) + offset * cache->padded_head * bytes, 1, value,
                       size, cache->type);
    }
}

static void write_kv(const WriteKVOp *op, int num_rows) {
    pool_run(write_kv_head, &(WriteKVJob){op, num_rows}, op->cache.num_heads);
}
