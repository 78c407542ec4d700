/* RoPE tables and copies of columns and blocks, which are the same for every instruction set. */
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

static void copy_row_columns(const void *context, int row) {
    const CopyColumnsOp *op = context;
    for (const ColumnRange *range = op->ranges; range < op->ranges + op->num_ranges; range++) {
        float *target = row_at(op->out, row) + range->target;
        const float *source = row_at(op->x, row) + range->source;
        if (range->length == 1) *target = *source;
        else memmove(target, source, range->length * sizeof(float));
    }
}

void copy_columns(const CopyColumnsOp *op, int num_rows) {
    pool_run(copy_row_columns, op, num_rows);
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
        memmove(block_at(cache, head, job->pairs[2 * i + 1]),
                block_at(cache, head, job->pairs[2 * i]), block_bytes(cache));
}

void copy_blocks(const KVCache *cache, const int32_t *source_target_pairs, int count) {
    if (count) pool_run(copy_head, &(CopyJob){cache, source_target_pairs, count}, cache->num_heads);
}
