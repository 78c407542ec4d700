/* Angles and copies: the same on every instruction set. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "pool.h"

void rotary_angles(float *out, int position, const float *frequencies, int count, float scale) {
    for (int i = 0; i < count; i++) {
        float angle = (float)position * frequencies[i];
        out[i] = cosf(angle) * scale;
        out[count + i] = sinf(angle) * scale;
    }
}

typedef struct {
    const Cache *cache;
    const int32_t *pairs;
    int count;
} Copies;

static void copy_head(const void *context, int head) {
    const Copies *copies = context;
    const Cache *cache = copies->cache;
    for (int i = 0; i < copies->count; i++)
        memmove(keys_at(cache, head, copies->pairs[2 * i + 1]),
                keys_at(cache, head, copies->pairs[2 * i]), 2 * keys_bytes(cache));
}

void copy_blocks(const Cache *cache, const int32_t *source_target_pairs, int count) {
    if (count) pool_run(copy_head, &(Copies){cache, source_target_pairs, count}, cache->heads);
}
