/* Multiplies by a matrix of each scheme with each instruction set, and prints a line of JSON for
 * each product, which emulated.py judges. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../csrc/kernels.h"

/* There is more than one band of rows, slab of inputs and panel of outputs. */
enum { ROWS = BAND_ROWS + 3, WIDTH = 300, OUTPUTS = 36, PADDED_WIDTH = 512, PADDED_OUTPUTS = 64 };

static const struct {
    const char *name;
    int group_size;
    Scheme scheme;
    bool is_transformed;
} layouts[] = {
    {"Q4_0", 32, {U4, F16, .zero_point = 8}},
    {"Q4_1", 32, {U4, F16, .has_offsets = true}},
    {"Q5_0", 32, {U5, F16, .zero_point = 16}},
    {"Q5_1", 32, {U5, F16, .has_offsets = true}},
    {"Q8_0", 32, {I8, F16}},
    {"Q2_K", 256, {U4, F16, 16, .has_offsets = true}},
    {"Q3_K", 256, {U4, F16, 16, .zero_point = 4}},
    {"Q4_K", 256, {U4, F16, 32, .has_offsets = true}},
    {"Q5_K", 256, {U5, F16, 32, .has_offsets = true}},
    {"Q6_K", 256, {U6, F16, 16, .zero_point = 32}},
    {"IQ4_XS", 256, {U4, F16, 32, .has_levels = true, .levels = {-128, -90, -9, 1, [15] = 127}}},
    {"MXFP4", 32, {U4, BF16, .has_levels = true, .levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -12}}},
    {"AWQ", 128, {U4, F32, .has_zero_points = true}},
    {"8 bits with zero points", 128, {I8, F16, .has_zero_points = true}},
    {"int8", 64, {I8, BF16}, .is_transformed = true},
    {"int4", 32, {U4, QPARAM}, .is_transformed = true},
};

static float x[ROWS][WIDTH], column_scales[PADDED_WIDTH];
static _Alignas(64) char terms[NUM_TERMS][PADDED_OUTPUTS * PADDED_WIDTH];

static int random_below(int limit) {
    static uint32_t state = 1;
    return (int)(((state = state * 1664525 + 1013904223) >> 8) % limit);
}

/* Fills a term with floats from 1/8 to 2, which are powers of two if `is_exact`. */
static void fill_scales(char *term, NumberType type, bool is_exact) {
    int size = type_bits(type) / 8, bias = type == F16 ? 15 : type == QPARAM ? 24 : 127;
    int fraction_bits = type == F16 ? 10 : type == QPARAM ? 11 : type == BF16 ? 7 : 23;
    for (size_t i = 0; i < sizeof *terms; i += size) {
        uint32_t bits = (bias - random_below(4)) << fraction_bits;
        if (!is_exact) bits |= random_below(1 << fraction_bits);
        if (type == QPARAM) bits |= random_below(64); /* the zero point */
        memcpy(term + i, &bits, size);
    }
}

/* If `is_exact`, all scales are powers of two, so that no float product is rounded, and a fused
 * multiply-add gives the same result as a multiplication and an addition. */
static void fill_problem(const PackedMatrix *matrix, bool is_exact) {
    const Scheme *scheme = &matrix->scheme;
    int num_codes = 1 << type_bits(scheme->code_type);
    for (size_t i = 0; i < sizeof *terms; i++) {
        terms[CODES][i] = (char)random_below(num_codes);
        terms[ZERO_POINTS][i] = (char)random_below(16);
        terms[SUBGROUP_SCALES][i] = (char)(random_below(64) - (scheme->has_offsets ? 0 : 32));
        terms[SUBGROUP_OFFSETS][i] = (char)random_below(64);
    }
    fill_scales(terms[SCALES], scheme->scale_type, is_exact);
    fill_scales(terms[OFFSETS], scheme->scale_type, is_exact);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0, exponent = 0; i < WIDTH; i++) {
            if (i % 16 == 0) exponent = random_below(3);
            float value = i % 16 == row % 12 ? 127 : random_below(255) - 127;
            x[row][i] = ldexpf(is_exact ? value : value * 0.01f * random_below(100), exponent);
        }
    for (int i = 0; i < PADDED_WIDTH; i++) column_scales[i] = 0.01f * (random_below(200) - 100);
    /* The first output of the first two rows has the largest integer sums of either sign. */
    memset(terms[CODES], scheme->code_type == I8 ? -128 : num_codes - 1, WIDTH);
    for (int i = 0; i < WIDTH; i++) x[0][i] = 127, x[1][i] = -127;
    const char *arrays[NUM_TERMS];
    for (Term term = 0; term < NUM_TERMS; term++) arrays[term] = terms[term];
    pack_stored_matrix(matrix, arrays);
}

typedef float Results[ROWS][OUTPUTS];

/* Multiplies the last `num_rows` rows, so that each count puts a row at another place in a tile. */
static void multiply(Results out, const Kernels *kernels, PackedMatrix matrix, int num_rows) {
    LinearOp op = {.out = {out[ROWS - num_rows], OUTPUTS, OUTPUTS},
                   .x = {x[ROWS - num_rows], WIDTH, WIDTH},
                   .matrix = matrix,
                   .up = matrix};
    size_t size = linear_scratch_bytes(&op, num_rows);
    void *scratch = memset(aligned_alloc(64, size), 0xFF, size);
    memset(out, 0xFF, sizeof(Results));
    kernels->linear(&op, num_rows, scratch);
    free(scratch);
}

/* Returns the first number of rows whose results differ from those of the whole batch, or 0. */
static int find_varying_count(Results whole, const Kernels *kernels, PackedMatrix matrix) {
    for (int count = 1; count < ROWS; count++) {
        Results part;
        multiply(part, kernels, matrix, count);
        if (memcmp(part[ROWS - count], whole[ROWS - count], count * sizeof *part)) return count;
    }
    return 0;
}

static void print_bits(Results results) {
    printf(", \"bits\": \"");
    for (size_t i = 0; i < ROWS * OUTPUTS; i++) {
        uint32_t bits;
        memcpy(&bits, &results[i / OUTPUTS][i % OUTPUTS], sizeof bits);
        printf("%08x", bits);
    }
    printf("\"");
}

int main(void) {
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        for (int is_exact = 0; is_exact < 2; is_exact++) {
            PackedMatrix matrix = {.num_panels = ceil_div(OUTPUTS, PANEL_WIDTH),
                                   .num_groups = ceil_div(WIDTH, layouts[i].group_size),
                                   .group_size = layouts[i].group_size,
                                   .format = STORED,
                                   .scheme = layouts[i].scheme};
            /* A transformed input is never exact. */
            if (layouts[i].is_transformed && !is_exact) matrix.column_scales = column_scales;
            size_t size = group_bytes(&matrix) * matrix.num_groups * matrix.num_panels;
            matrix.data = aligned_alloc(64, size);
            fill_problem(&matrix, is_exact);
            for (const Kernels *const *kernels = instruction_sets; *kernels; kernels++) {
                if (!(*kernels)->is_supported()) continue;
                Results results;
                multiply(results, *kernels, matrix, ROWS);
                printf("{\"layout\": \"%s\", \"kernels\": \"%s\", \"is_exact\": %d",
                       layouts[i].name, (*kernels)->name, is_exact);
                print_bits(results);
                if (!is_exact && *kernels != &portable_kernels) {
                    int count = find_varying_count(results, *kernels, matrix);
                    printf(", \"varying_count\": %d", count);
                }
                printf("}\n");
            }
            free(matrix.data);
        }
}
