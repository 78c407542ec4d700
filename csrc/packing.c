/* Rounding weights and laying them out: the same on every instruction set. */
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
    return (uint16_t *)(group + matrix->group * STRIP / (matrix->format == INT4 ? 2 : 1));
}

static float grid_scale(uint16_t grid) {
    uint32_t bits = ((uint32_t)(grid >> 6) << 18) + GRID_BIAS;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

static float grid_zero(uint16_t grid) { return (float)(grid & 63) / 4; }

static inline float within(float x, float least, float most) {
    x = x > least ? x : least;
    return x < most ? x : most;
}

/* The nearest to level * scale + offset, about the middle level. */
static inline uint16_t nearest_grid(float scale, float offset) {
    float bounded = within(scale, grid_scale(0), grid_scale(0xFFFF));
    uint32_t bits;
    memcpy(&bits, &bounded, sizeof bits);
    uint16_t grid = (uint16_t)((bits - GRID_BIAS + (1 << 17)) >> 18 << 6);
    float zero = 7.5f - (offset + 7.5f * scale) / grid_scale(grid);
    return grid | (scale > 0 ? (int)(within(4 * zero, 0, 63) + 0.5f) : 0);
}

static uint16_t *nibble_word(char *group, int input, int column) {
    return (uint16_t *)group + ((size_t)(input / 8) * STRIP + column) * 2 + input % 2;
}

static int nibble_shift(int input) { return input % 8 / 2 * 4; }

/* A group's weights as [input][column], so that each loop over columns can be vectorised. */
typedef float Block[MAX_GROUP][STRIP];

/* For each column of a strip, a value is level * scale + offset. */
typedef struct {
    float scale[STRIP], offset[STRIP];
} Fit;

static inline float level_of(float weight, float offset, float inverse) {
    float level = (weight - offset) * inverse;
    level = level > 0 ? level : 0;
    return (level < 15 ? level : 15) + 0x1.8p23f - 0x1.8p23f;
}

/* Rounds to the fit's levels, and moves it to the least squares line through those. */
static void refit(Fit *fit, const Block weights, int count) {
    float inverse[STRIP], q[STRIP] = {0}, qq[STRIP] = {0}, w[STRIP] = {0}, qw[STRIP] = {0};
    for (int c = 0; c < STRIP; c++) inverse[c] = 1 / (fit->scale[c] + 1e-30f);
    for (int i = 0; i < count; i++)
        for (int c = 0; c < STRIP; c++) {
            float weight = weights[i][c], level = level_of(weight, fit->offset[c], inverse[c]);
            q[c] += level, qq[c] += level * level, w[c] += weight, qw[c] += level * weight;
        }
    for (int c = 0; c < STRIP; c++) {
        float spread = (float)count * qq[c] - q[c] * q[c];
        float slope = ((float)count * qw[c] - q[c] * w[c]) / (spread + 1e-30f);
        fit->scale[c] = spread > 0.5f ? slope : fit->scale[c];
        fit->offset[c] = (w[c] - fit->scale[c] * q[c]) / (float)count;
    }
}

/* Takes the grid nearest to the fit, in each column where that beats the `least` error so far. */
static void try_fit(uint16_t *best, float *least, const Fit *fit, const Block weights, int count) {
    uint16_t grids[STRIP];
    float scale[STRIP], inverse[STRIP], offset[STRIP], error[STRIP] = {0};
    for (int c = 0; c < STRIP; c++) {
        grids[c] = nearest_grid(fit->scale[c], fit->offset[c]);
        scale[c] = grid_scale(grids[c]), inverse[c] = 1 / scale[c];
        offset[c] = -grid_zero(grids[c]) * scale[c];
    }
    for (int i = 0; i < count; i++)
        for (int c = 0; c < STRIP; c++) {
            float weight = weights[i][c];
            float miss = level_of(weight, offset[c], inverse[c]) * scale[c] + offset[c] - weight;
            error[c] += miss * miss;
        }
    for (int c = 0; c < STRIP; c++)
        if (error[c] < least[c]) least[c] = error[c], best[c] = grids[c];
}

/* Starts from several ranges, since a little clipping or slack often rounds the rest better. */
static void pack_nibbles(const Matrix *matrix, char *packed, const Block weights, int count) {
    static const float clips[][2] = {{0, 0},      {.4f, 0},    {0, .4f},    {.4f, .4f},
                                     {-.3f, .3f}, {.3f, -.3f}, {-.3f, -.3f}};
    float low[STRIP] = {0}, high[STRIP] = {0}, least[STRIP]; /* a grid always spans zero */
    for (int i = 0; i < count; i++)
        for (int c = 0; c < STRIP; c++) {
            low[c] = weights[i][c] < low[c] ? weights[i][c] : low[c];
            high[c] = weights[i][c] > high[c] ? weights[i][c] : high[c];
        }
    for (int c = 0; c < STRIP; c++) least[c] = INFINITY;
    uint16_t *grids = scales_of(matrix, packed);
    for (size_t trial = 0; trial < sizeof clips / sizeof *clips; trial++) {
        Fit fit;
        for (int c = 0; c < STRIP; c++) {
            fit.scale[c] = (high[c] - low[c]) / (15 + clips[trial][0] + clips[trial][1]);
            fit.offset[c] = low[c] + clips[trial][0] * fit.scale[c];
        }
        if (!trial) try_fit(grids, least, &fit, weights, count);
        refit(&fit, weights, count);
        try_fit(grids, least, &fit, weights, count);
    }

    for (int c = 0; c < STRIP; c++) {
        float inverse = 1 / grid_scale(grids[c]), offset = -grid_zero(grids[c]) / inverse;
        for (int i = 0; i < count; i++) {
            int level = (int)level_of(weights[i][c], offset, inverse);
            *nibble_word(packed, i, c) |= (uint16_t)(level << nibble_shift(i));
        }
    }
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
        Block block;
        if (matrix->format == INT4) memset(block, 0, count * sizeof *block);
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
            } else if (matrix->format == INT4) {
                for (int i = 0; i < count; i++) block[i][column] = weights[i];
            } else if (matrix->format == FLOAT32) {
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
        if (matrix->format == INT4) pack_nibbles(matrix, packed, block, count);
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
        if (matrix->format == INT4) {
            uint16_t grid = scales_of(matrix, packed)[column];
            for (int i = 0; i < count; i++) {
                float level = (float)(*nibble_word(packed, i, column) >> nibble_shift(i) & 15);
                out[first + i] = (level - grid_zero(grid)) * grid_scale(grid);
            }
        } else if (matrix->format == INT8) {
            float scale = from_bfloat16(scales_of(matrix, packed)[column]);
            for (int i = 0; i < count; i++)
                out[first + i] = scale * ((int8_t *)packed)[int8_offset(i, column)];
        } else {
            for (int i = 0; i < count; i++) out[first + i] = ((float *)packed)[i * STRIP + column];
        }
    }
}
