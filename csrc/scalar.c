/* Packing, look-ups and copies: the same on every instruction set. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"
#include "pool.h"

static float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounded up, so that no weight divided by its scale passes 127. */
static uint16_t bfloat16_above(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0xFFFF) >> 16);
}

static size_t int8_offset(int input, int column) {
    return ((size_t)(input / 2) * STRIP + column) * 2 + input % 2;
}

static uint16_t *scales_of(const Matrix *matrix, char *group) {
    return (uint16_t *)(group + matrix->group * STRIP);
}

typedef struct {
    const Matrix *matrix;
    Rows source;
    int outputs;
    atomic_bool *finite;
} Packing;

static void pack_strip(const void *context, int strip) {
    const Packing *packing = context;
    const Matrix *matrix = packing->matrix;
    int columns = smaller(STRIP, packing->outputs - strip * STRIP);
    for (int group = 0; group < matrix->groups; group++) {
        char *packed = group_at(matrix, strip, group);
        memset(packed, 0, group_bytes(matrix));
        int first = group * matrix->group;
        int count = smaller(matrix->group, packing->source.width - first);
        for (int column = 0; column < columns; column++) {
            const float *weights = row_at(packing->source, strip * STRIP + column) + first;
            /* Magnitudes order as their bits do, and NaN comes above infinity. */
            uint32_t peak_bits = 0;
            for (int i = 0; i < count; i++) {
                uint32_t bits;
                memcpy(&bits, weights + i, sizeof bits);
                bits &= 0x7FFFFFFF;
                if (bits > peak_bits) peak_bits = bits;
            }
            float peak;
            memcpy(&peak, &peak_bits, sizeof peak);
            if (!isfinite(peak)) {
                *packing->finite = false;
            } else if (!matrix->quantized) {
                for (int i = 0; i < count; i++) ((float *)packed)[i * STRIP + column] = weights[i];
            } else if (peak > 0) {
                uint16_t scale = bfloat16_above(fmaxf(peak / 127, 1e-30f));
                scales_of(matrix, packed)[column] = scale;
                float step = from_bfloat16(scale);
                for (int i = 0; i < count; i++) {
                    float rounded = weights[i] / step + 0x1.8p23f - 0x1.8p23f;
                    ((int8_t *)packed)[int8_offset(i, column)] = (int8_t)rounded;
                }
            }
        }
    }
}

bool pack_matrix(const Matrix *matrix, Rows source, int outputs) {
    atomic_bool finite = true;
    pool_run(pack_strip, &(Packing){matrix, source, outputs, &finite}, matrix->strips);
    return finite;
}

void unpack_row(float *out, int width, const Matrix *matrix, int row) {
    int column = row % STRIP;
    for (int first = 0; first < width; first += matrix->group) {
        char *packed = group_at(matrix, row / STRIP, first / matrix->group);
        int count = smaller(matrix->group, width - first);
        if (matrix->quantized) {
            float scale = from_bfloat16(scales_of(matrix, packed)[column]);
            for (int i = 0; i < count; i++)
                out[first + i] = scale * ((int8_t *)packed)[int8_offset(i, column)];
        } else {
            for (int i = 0; i < count; i++) out[first + i] = ((float *)packed)[i * STRIP + column];
        }
    }
}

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
