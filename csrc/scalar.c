/* RoPE tables and block copies, which are the same for every instruction set. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "thread_pool.h"

void rope_cos_sin(float *out, int position, const float *frequencies, int count, float scale) {
    for (int i = 0; i < count; i++) {
        float angle = (float)position * frequencies[i];
        out[i] = cosf(angle) * scale;
        out[count + i] = sinf(angle) * scale;
    }
}

typedef struct {
    const KVCache *cache;
    const int32_t *pairs;
    int count;
} CopyJob;

static void copy_head(const void *context, int head) {
    const CopyJob *job = context;
    const KVCache *cache = job->cache;
    for (int i = 0; i < job->count; i++)
        memmove(keys_at(cache, head, job->pairs[2 * i + 1]),
                keys_at(cache, head, job->pairs[2 * i]), 2 * keys_bytes(cache));
}

void copy_blocks(const KVCache *cache, const int32_t *source_target_pairs, int count) {
    if (count) pool_run(copy_head, &(CopyJob){cache, source_target_pairs, count}, cache->num_heads);
}
