/* Quantizes and packs weights, in the layouts of weights.h. This is the same for every
 * instruction set. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"
#include "thread_pool.h"

/* Rounds a scale up, so that no weight divided by it exceeds 127. */
static uint16_t ceil_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0xFFFF) >> 16);
}

static inline float clamp(float x, float lowest, float highest) {
    x = x > lowest ? x : lowest;
    return x < highest ? x : highest;
}

/* Encodes the qparam that is closest to `level * scale + offset` around the middle level. */
static inline uint16_t encode_qparam(float scale, float offset) {
    float bounded = clamp(scale, qparam_scale(0), qparam_scale(0xFFFF));
    uint32_t bits;
    memcpy(&bits, &bounded, sizeof bits);
    uint16_t qparam = (uint16_t)((bits - QPARAM_BIAS + (1 << 17)) >> 18 << 6);
    float zero = 7.5f - (offset + 7.5f * scale) / qparam_scale(qparam);
    return qparam | (scale > 0 ? (int)(clamp(4 * zero, 0, 63) + 0.5f) : 0);
}

/* A panel's weights for one input. With these as rows, the loops over columns are vectorized. */
typedef float Columns[PANEL_WIDTH];
typedef int8_t GroupCodes[PANEL_WIDTH][ROTATION_SIZE];

/* For each column of a panel, a quantized level stands for level * scale + offset. */
typedef struct {
    float scale[PANEL_WIDTH], offset[PANEL_WIDTH];
} AffineFit;

static inline float quantize_int4(float weight, float offset, float inverse) {
    float level = (weight - offset) * inverse;
    level = level > 0 ? level : 0;
    return (level < 15 ? level : 15) + 0x1.8p23f - 0x1.8p23f;
}

/* Quantizes with the fit, and then replaces it with the least-squares line through those levels. */
static void refit(AffineFit *fit, const Columns *weights, int count) {
    float inverse[PANEL_WIDTH];
    /* Sums of the levels (q), the weights (w) and their products. */
    float sum_q[PANEL_WIDTH] = {0}, sum_qq[PANEL_WIDTH] = {0};
    float sum_w[PANEL_WIDTH] = {0}, sum_qw[PANEL_WIDTH] = {0};
    for (int c = 0; c < PANEL_WIDTH; c++) inverse[c] = 1 / (fit->scale[c] + 1e-30f);
    for (int i = 0; i < count; i++)
        for (int c = 0; c < PANEL_WIDTH; c++) {
            float weight = weights[i][c], level = quantize_int4(weight, fit->offset[c], inverse[c]);
            sum_q[c] += level, sum_qq[c] += level * level;
            sum_w[c] += weight, sum_qw[c] += level * weight;
        }
    for (int c = 0; c < PANEL_WIDTH; c++) {
        float variance = (float)count * sum_qq[c] - sum_q[c] * sum_q[c];
        float slope = ((float)count * sum_qw[c] - sum_q[c] * sum_w[c]) / (variance + 1e-30f);
        fit->scale[c] = variance > 0.5f ? slope : fit->scale[c];
        fit->offset[c] = (sum_w[c] - fit->scale[c] * sum_q[c]) / (float)count;
    }
}

/* Encodes the fit, and keeps it for each column where its squared error is the lowest so far. */
static void keep_if_better(uint16_t *best, float *min_error, const AffineFit *fit,
                           const Columns *weights, int count) {
    uint16_t qparams[PANEL_WIDTH];
    float scale[PANEL_WIDTH], inverse[PANEL_WIDTH], offset[PANEL_WIDTH], error[PANEL_WIDTH] = {0};
    for (int c = 0; c < PANEL_WIDTH; c++) {
        qparams[c] = encode_qparam(fit->scale[c], fit->offset[c]);
        scale[c] = qparam_scale(qparams[c]), inverse[c] = 1 / scale[c];
        offset[c] = -qparam_zero_point(qparams[c]) * scale[c];
    }
    for (int i = 0; i < count; i++)
        for (int c = 0; c < PANEL_WIDTH; c++) {
            float weight = weights[i][c];
            float residual =
                quantize_int4(weight, offset[c], inverse[c]) * scale[c] + offset[c] - weight;
            error[c] += residual * residual;
        }
    for (int c = 0; c < PANEL_WIDTH; c++)
        if (error[c] < min_error[c]) min_error[c] = error[c], best[c] = qparams[c];
}

/* Quantizes one group to int4. It tries several ranges, since a little clipping or slack at
 * either end often lowers the total error. */
static void round_to_int4(uint16_t *qparams, GroupCodes codes, const Columns *weights, int count) {
    static const float clips[][2] = {{0, 0},      {.4f, 0},    {0, .4f},    {.4f, .4f},
                                     {-.3f, .3f}, {.3f, -.3f}, {-.3f, -.3f}};
    float low[PANEL_WIDTH] = {0}, high[PANEL_WIDTH] = {0}; /* the range always includes 0 */
    float min_error[PANEL_WIDTH];
    for (int i = 0; i < count; i++)
        for (int c = 0; c < PANEL_WIDTH; c++) {
            low[c] = weights[i][c] < low[c] ? weights[i][c] : low[c];
            high[c] = weights[i][c] > high[c] ? weights[i][c] : high[c];
        }
    for (int c = 0; c < PANEL_WIDTH; c++) min_error[c] = INFINITY;
    for (size_t trial = 0; trial < sizeof clips / sizeof *clips; trial++) {
        AffineFit fit;
        for (int c = 0; c < PANEL_WIDTH; c++) {
            fit.scale[c] = (high[c] - low[c]) / (15 + clips[trial][0] + clips[trial][1]);
            fit.offset[c] = low[c] + clips[trial][0] * fit.scale[c];
        }
        if (!trial) keep_if_better(qparams, min_error, &fit, weights, count);
        refit(&fit, weights, count);
        keep_if_better(qparams, min_error, &fit, weights, count);
    }

    for (int c = 0; c < PANEL_WIDTH; c++) {
        float inverse = 1 / qparam_scale(qparams[c]);
        float offset = -qparam_zero_point(qparams[c]) / inverse;
        for (int i = 0; i < count; i++)
            codes[c][i] = (int8_t)quantize_int4(weights[i][c], offset, inverse);
    }
}

/* Quantizes one group to codes from -127 to 127. */
static void round_to_int8(uint16_t *scales, GroupCodes codes, const Columns *weights, int count) {
    float abs_max[PANEL_WIDTH] = {0}, steps[PANEL_WIDTH];
    for (int i = 0; i < count; i++)
        for (int c = 0; c < PANEL_WIDTH; c++)
            abs_max[c] = fabsf(weights[i][c]) > abs_max[c] ? fabsf(weights[i][c]) : abs_max[c];
    for (int c = 0; c < PANEL_WIDTH; c++) {
        scales[c] = ceil_bfloat16(clamp(abs_max[c] / 127, 1e-30f, INFINITY));
        steps[c] = float_from_bits((uint32_t)scales[c] << 16);
    }
    for (int i = 0; i < count; i++) {
        int32_t levels[PANEL_WIDTH];
        for (int c = 0; c < PANEL_WIDTH; c++)
            levels[c] = (int32_t)(weights[i][c] / steps[c] + 0x1.8p23f - 0x1.8p23f);
        for (int c = 0; c < PANEL_WIDTH; c++) codes[c][i] = (int8_t)levels[c];
    }
}

static void pack_group(const PackedMatrix *matrix, char *target, const Columns *weights) {
    NumberType type = matrix->scheme.code_type;
    GroupCodes codes;
    if (type == U4) round_to_int4((uint16_t *)target, codes, weights, matrix->group_size);
    else round_to_int8((uint16_t *)target, codes, weights, matrix->group_size);
    target += header_bytes(&matrix->scheme);
    for (int i = 0; i < matrix->group_size; i += CHUNK)
        target = pack_codes(target, (const char *)codes + i, sizeof *codes, type);
}

/* Applies the Hadamard transform, without normalization, down each column of [size][width]. */
static inline void rotate(float *values, int size, int width) {
    for (int distance = width; distance < size * width; distance *= 2)
        for (float *low = values; low < values + size * width; low += 2 * distance)
            for (int i = 0; i < distance; i++) {
                float a = low[i], b = low[i + distance];
                low[i] = a + b, low[i + distance] = a - b;
            }
}

static bool all_finite(const float *values, int count) {
    int finite = 1;
    for (int i = 0; i < count; i++) finite &= fabsf(values[i]) < INFINITY;
    return finite;
}

typedef struct {
    const PackedMatrix *matrix;
    Rows source;
    int num_outputs;
    atomic_bool *finite;
} PackJob;

/* Reads `size` inputs of a panel from input `first` on, with zeros beyond the matrix. */
static void read_inputs(Columns *out, const PackJob *job, int panel, int first, int size) {
    int num_columns = min_int(PANEL_WIDTH, job->num_outputs - panel * PANEL_WIDTH);
    int count = min_int(size, job->source.width - first);
    if (num_columns < PANEL_WIDTH || count < size) memset(out, 0, size * sizeof *out);
    for (int c = 0; c < num_columns; c++) {
        const float *weights = row_at(job->source, panel * PANEL_WIDTH + c) + first;
        for (int i = 0; i < count; i++) out[i][c] = weights[i];
    }
}

static void pack_float_panel(const void *context, int panel) {
    const PackJob *job = context;
    int size = job->matrix->group_size;
    for (int group_index = 0; group_index < job->matrix->num_groups; group_index++) {
        Columns *target = (Columns *)group_at(job->matrix, panel, group_index);
        read_inputs(target, job, panel, group_index * size, size);
        if (!all_finite((float *)target, size * PANEL_WIDTH)) *job->finite = false;
    }
}

static void pack_integer_panel(const void *context, int panel) {
    const PackJob *job = context;
    const PackedMatrix *matrix = job->matrix;
    for (int first = 0; first < padded_inputs(matrix); first += ROTATION_SIZE) {
        int size = rotation_size_at(matrix, first);
        Columns block[ROTATION_SIZE];
        read_inputs(block, job, panel, first, size);
        for (int i = 0; i < size; i++) {
            float factor = 1 / (matrix->column_scales[first + i] * (float)size);
            for (int c = 0; c < PANEL_WIDTH; c++) block[i][c] *= factor;
        }
        rotate((float *)block, size, PANEL_WIDTH);
        if (!all_finite((float *)block, size * PANEL_WIDTH)) {
            *job->finite = false;
            return;
        }
        for (int i = 0; i < size; i += matrix->group_size) {
            char *target = group_at(matrix, panel, (first + i) / matrix->group_size);
            pack_group(matrix, target, block + i);
        }
    }
}

bool can_pack(const PackedMatrix *matrix) {
    static const Scheme int8 = {I8, BF16}, int4 = {U4, QPARAM};
    bool is_own = !memcmp(&matrix->scheme, &int8, sizeof int8) ||
                  !memcmp(&matrix->scheme, &int4, sizeof int4);
    return matrix->format == FLOAT32 ||
           (is_own && matrix->column_scales && matrix->group_size <= ROTATION_SIZE);
}

bool pack_matrix(const PackedMatrix *matrix, Rows source, int num_outputs) {
    atomic_bool finite = true;
    TaskFunction pack_panel = matrix->format == FLOAT32 ? pack_float_panel : pack_integer_panel;
    pool_run(pack_panel, &(PackJob){matrix, source, num_outputs, &finite}, matrix->num_panels);
    return finite;
}

void unpack_row(float *out, int width, const PackedMatrix *matrix, int row) {
    if (matrix->format == FLOAT32) {
        const Columns *weights = (const Columns *)group_at(matrix, row / PANEL_WIDTH, 0);
        for (int i = 0; i < width; i++) out[i] = weights[i][row % PANEL_WIDTH];
    } else if (!matrix->column_scales) {
        unpack_stored_row(out, matrix, row, 0, width);
    } else {
        for (int first = 0; first < width; first += ROTATION_SIZE) {
            int size = rotation_size_at(matrix, first);
            float block[ROTATION_SIZE];
            unpack_stored_row(block, matrix, row, first, first + size);
            rotate(block, size, 1);
            for (int i = first; i < min_int(first + size, width); i++)
                out[i] = block[i - first] * matrix->column_scales[i];
        }
    }
}
