/* The list of instruction sets, and the start-up check that compares each one with the portable
 * kernels before it is used. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

const Kernels *const instruction_sets[] = {
#if defined(__x86_64__)
    &avx512_kernels,
#if HAS_AVX_VNNI
    &avx_vnni_kernels,
#endif
    &avx2_kernels,
#elif defined(__aarch64__)
    &neon_i8mm_kernels,
    &neon_dotprod_kernels,
    &neon_kernels,
#endif
    &portable_kernels, NULL,
};

/* No size is a multiple of a vector, a tile or a group, so that every remainder path runs. */
enum { ROWS = 13, WIDTH = 72, OUTPUTS = 40, GROUP = 64, HEAD = 36, PADDED = 48, BLOCKS = 36 };
enum { TOKENS = BLOCKS * BLOCK_SIZE, VALUES = ROWS * WIDTH };

typedef struct {
    _Alignas(64) char scratch[PARTIALS_BYTES + 4096];
    _Alignas(64) char matrix[2 * 2 * GROUP * PANEL_WIDTH * 4];
    _Alignas(64) char cache[BLOCKS * 2 * PADDED * BLOCK_SIZE * 4];
    float random[TOKENS * HEAD], results[2][VALUES];
    int32_t iota[TOKENS], zeros[ROWS];
} CheckData;

typedef void (*KernelCheck)(const Kernels *, CheckData *, int variant, float *out);

static void multiply(const Kernels *kernels, CheckData *data, PackedMatrix matrix, int num_rows,
                     Activation activation, float *out) {
    Rows output = {out, OUTPUTS, OUTPUTS}, random = {data->random, WIDTH, WIDTH};
    LinearOp op = {output, random, random, matrix, matrix, data->random, activation};
    kernels->linear(&op, num_rows, data->scratch);
}

static PackedMatrix empty_matrix(CheckData *data, WeightFormat format) {
    int num_panels = ceil_div(OUTPUTS, PANEL_WIDTH);
    return (PackedMatrix){data->matrix, num_panels, ceil_div(WIDTH, GROUP), GROUP, format};
}

static void check_linear(const Kernels *kernels, CheckData *data, int variant, float *out) {
    PackedMatrix matrix = empty_matrix(data, variant % 3 ? STORED : FLOAT32);
    float column_scales[2 * GROUP];
    for (int i = 0; i < 2 * GROUP; i++) column_scales[i] = data->random[i] < 0 ? -0.1f : 0.2f;
    if (variant % 3) matrix.column_scales = column_scales;
    if (variant % 3 == 1) matrix.scheme = (Scheme){I8, BF16};
    if (variant % 3 == 2) {
        matrix.scheme = (Scheme){U4, QPARAM};
        matrix.group_size = CHUNK, matrix.num_groups = ceil_div(WIDTH, CHUNK);
    }
    pack_matrix(&matrix, (Rows){data->random + VALUES, WIDTH, WIDTH}, OUTPUTS);
    multiply(kernels, data, matrix, variant / 3 + 1, variant % NUM_ACTIVATIONS, out);
}

/* Together, these have every type of code and every term. */
static const Scheme schemes[] = {
    {U4, F16, 32, .has_offsets = true},
    {U4, F32, .has_zero_points = true},
    {U4, BF16, .has_levels = true, .levels = {-128, -90, -9, 0, 1, 2, 3, 5, 8, 13, 21, 55, 127}},
    {U5, F16, .zero_point = 16},
    {U6, F16, 16, .zero_point = 32},
    {I8, F16},
    {F8, F32},
    {F16, NO_TYPE},
    {BF16, NO_TYPE},
};
enum { NUM_SCHEMES = sizeof schemes / sizeof *schemes };

static void check_stored_linear(const Kernels *kernels, CheckData *data, int variant, float *out) {
    PackedMatrix matrix = empty_matrix(data, STORED);
    matrix.scheme = schemes[variant % NUM_SCHEMES];
    /* Codes and subgroups are random bytes. The other terms are random bytes too, with the top byte
     * of each 16 bits set so that they are small numbers, in any float type. */
    const char *bytes = (const char *)data->random;
    uint16_t small[2][2 * PANEL_WIDTH * 2 * GROUP];
    for (size_t i = 0; i < sizeof *small / sizeof **small; i++) {
        small[0][i] = (uint8_t)bytes[4 * i + 1] | 0x0400;
        small[1][i] = (uint8_t)bytes[4 * i + 1] | 0x3A00;
    }
    const char *scales = (char *)small[matrix.scheme.scale_type != F16];
    const char *codes = matrix.scheme.code_type >= F16 ? scales : bytes;
    const char *terms[NUM_TERMS] = {codes, scales, scales + 8, bytes, bytes, bytes + 1};
    pack_stored_matrix(&matrix, terms);
    multiply(kernels, data, matrix, variant / NUM_SCHEMES + 1, NO_ACTIVATION, out);
}

static void check_paged_attention(const Kernels *kernels, CheckData *data, int variant,
                                  float *out) {
    KVCache cache = {data->cache, 1, BLOCKS, HEAD, PADDED, variant / 14 ? CACHE_INT8 : variant % 2,
                     variant % 5 == 4};
    Rows stored = {data->random, HEAD, HEAD};
    int num_rows = variant < 14 ? variant / 2 + 1 : variant - 13;
    memset(data->cache, 0, sizeof data->cache);
    kernels->write_kv(&(WriteKVOp){cache, stored, stored, data->iota}, TOKENS);
    int width = variant % 4 < 2 ? HEAD : WIDTH;
    AttentionOp op = {{out, width, width},
                      {data->random + 1, width, width},
                      cache,
                      data->iota + TOKENS - num_rows,
                      data->zeros,
                      data->zeros,
                      data->iota,
                      BLOCKS,
                      variant % 3 * 50,
                      0.5f,
                      HEAD,
                      variant % 3 == 1 ? data->random : NULL};
    kernels->paged_attention(&op, num_rows, data->scratch);
}

static void check_encoder_attention(const Kernels *kernels, CheckData *data, int variant,
                                    float *out) {
    int num_rows = variant ? 150 : ROWS, size = variant ? VALUES / num_rows : WIDTH;
    Rows keys = {data->random + 1, size, size}, values = {data->random + VALUES, size, size};
    EncoderAttentionOp op = {
        {out, size, size}, {data->random, size, size}, keys, values, size, 0.25f};
    kernels->encoder_attention(&op, num_rows, data->scratch);
}

static void check_row_operations(const Kernels *kernels, CheckData *data, int variant, float *out) {
    Rows output = {out, WIDTH, WIDTH}, random = {data->random, WIDTH, WIDTH};
    const float *bias = variant ? data->random : NULL;
    if (variant < 2)
        kernels->norm(&(NormOp){output, random, data->random, bias, HEAD, 1e-5f}, ROWS);
    else kernels->apply_rope(&(RopeOp){output, random, {data->random + 1, 22, 22}, HEAD}, ROWS);
}

static void check_elementwise(const Kernels *kernels, CheckData *data, int variant, float *out) {
    Rows output = {out, WIDTH, WIDTH}, random = {data->random, WIDTH, WIDTH};
    Rows gate = {data->random + 1, WIDTH, variant % 2 ? WIDTH : 1};
    kernels->multiply(&(MultiplyOp){output, random, gate, random, variant}, ROWS);
    kernels->softcap(&(SoftcapOp){output, 2}, ROWS);
}

static void check_recurrent(const Kernels *kernels, CheckData *data, int variant, float *out) {
    static const StateRun runs[] = {{0, 9, NO_STATE, 0}, {9, 1, 0, 1}, {10, ROWS - 10, 1, 1}};
    static const float decay_rate = -0.5f;
    enum { KEY = 10, SLOT = KEY * (WIDTH + 8) };
    States states = {{(float *)data->cache, SLOT, SLOT}, runs, data->zeros};
    Rows output = {out, WIDTH, WIDTH}, x = {data->random, WIDTH, WIDTH};
    Rows queries = {data->random + 1, KEY, KEY}, keys = {data->random + VALUES, KEY, KEY};
    Rows steps = {data->random, 1, 1}, betas = {variant ? data->random + 1 : NULL, 1, 1};
    CausalConvOp conv = {output, x, states, x, data->random, 4, SILU};
    RecurrenceOp scan = {output, queries, keys, x, steps, betas, states, &decay_rate,
                         data->random, data->random, 0, 1, KEY, WIDTH};
    if (variant == 2) kernels->causal_conv1d(&conv, 3);
    else kernels->recurrence(&scan, 3);
}

static void check_sampling(const Kernels *kernels, CheckData *data, int variant, float *out) {
    int32_t ids[8];
    int size = 1001 + variant;
    kernels->top_k(ids, 8, data->random, size);
    for (int i = 0; i < 8; i++) out[i] = (float)ids[i];
    out[8] = kernels->logsumexp(data->random, size);
    RandomSamplingParams sampling = {0.7, 20, 0.9, 0.01, 0.1 + 0.2 * variant};
    out[9] = (float)kernels->sample(data->random, size, &sampling, (float *)data->scratch);
}

static const struct {
    const char *name;
    KernelCheck run;
    int num_variants;
} checks[] = {
    {"matrix product", check_linear, 3 * ROWS},
    {"matrix product of stored weights", check_stored_linear, NUM_SCHEMES * 9},
    {"paged attention", check_paged_attention, 21},
    {"encoder attention", check_encoder_attention, 2},
    {"norm or RoPE", check_row_operations, 3},
    {"elementwise operation", check_elementwise, SILU_AND_MUL},
    {"recurrent layer", check_recurrent, 3},
    {"sampling", check_sampling, 4},
};

static bool matches_portable(const Kernels *kernels, CheckData *data, KernelCheck check,
                             int num_variants) {
    for (int variant = 0; variant < num_variants; variant++) {
        memset(data->results, 0, sizeof data->results);
        check(kernels, data, variant, data->results[0]);
        check(&portable_kernels, data, variant, data->results[1]);
        for (int i = 0; i < VALUES; i++) {
            float actual = data->results[0][i], expected = data->results[1][i];
            if (!(fabsf(actual - expected) <= 1e-4f * (1 + fabsf(expected)))) return false;
        }
    }
    return true;
}

const char *find_faulty_kernel(const Kernels *kernels) {
    if (kernels == &portable_kernels) return NULL;
    CheckData *data = aligned_alloc(64, sizeof *data);
    if (!data) return "out of memory for the check";
    uint32_t state = 1;
    for (int i = 0; i < TOKENS * HEAD; i++)
        data->random[i] = (float)((state = state * 1664525 + 1013904223) >> 8) * 0x1p-23f - 1;
    for (int i = 0; i < TOKENS; i++) data->iota[i] = i;
    memset(data->zeros, 0, sizeof data->zeros);
    const char *faulty = NULL;
    for (size_t i = 0; !faulty && i < sizeof checks / sizeof *checks; i++)
        if (!matches_portable(kernels, data, checks[i].run, checks[i].num_variants))
            faulty = checks[i].name;
    free(data);
    return faulty;
}
