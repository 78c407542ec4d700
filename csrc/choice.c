/* The instruction sets, and the check that each passes before it is used. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

const Kernels *const all_kernels[] = {
#if defined(__x86_64__)
    &avx512_kernels,
#if HAS_AVX_VNNI
    &avx_vnni_kernels,
#endif
    &avx2_kernels,
#elif defined(__aarch64__)
    &neon_kernels,
#endif
    &portable_kernels,
    NULL,
};

/* No size is a whole number of vectors, tiles or groups. */
enum { ROWS = 13, WIDTH = 72, OUTPUTS = 40, GROUP = 64, HEAD = 36, PADDED = 48, BLOCKS = 36 };
enum { TOKENS = BLOCKS * BLOCK_TOKENS, VALUES = ROWS * WIDTH };

typedef struct {
    _Alignas(64) char scratch[PARTIALS_BYTES + 4096];
    _Alignas(64) char matrix[3 * 2 * GROUP * STRIP * 4];
    _Alignas(64) char cache[BLOCKS * 2 * PADDED * BLOCK_TOKENS * 4];
    float noise[TOKENS * HEAD], results[2][VALUES];
    int32_t in_order[TOKENS], zeros[ROWS];
} Bench;

typedef void (*Trial)(const Kernels *, Bench *, int variant, float *out);

static void try_linear(const Kernels *kernels, Bench *bench, int variant, float *out) {
    Activation activation = variant % 4;
    int rows = variant / 3 + 1, strips = divide_up(OUTPUTS, strip_outputs(activation));
    Matrix matrix = {bench->matrix, strips, divide_up(WIDTH, GROUP), GROUP, variant % 3};
    Rows noise = {bench->noise, WIDTH, WIDTH};
    pack_matrix(&matrix, (Rows){bench->noise + VALUES, WIDTH, WIDTH}, strips * STRIP);
    Linear op = {{out, OUTPUTS, OUTPUTS}, noise, noise, matrix, bench->noise, activation};
    kernels->linear(&op, rows, bench->scratch);
}

static void try_attention(const Kernels *kernels, Bench *bench, int variant, float *out) {
    Cache cache = {bench->cache, 1, BLOCKS, HEAD, PADDED, variant % 2};
    Rows stored = {bench->noise, HEAD, HEAD};
    int rows = variant / 2 + 1;
    memset(bench->cache, 0, sizeof bench->cache);
    kernels->store(&(Store){cache, stored, stored, bench->in_order}, TOKENS);
    int width = variant % 4 < 2 ? HEAD : WIDTH;
    Attention op = {{out, width, width}, {bench->noise + 1, width, width}, cache,
                    bench->in_order + TOKENS - rows, bench->zeros, bench->zeros, bench->in_order,
                    BLOCKS, variant % 3 * 50, 0.5f};
    kernels->attend(&op, rows, bench->scratch);
}

static void try_full_attention(const Kernels *kernels, Bench *bench, int variant, float *out) {
    int rows = variant ? 150 : ROWS, size = variant ? VALUES / rows : WIDTH;
    Rows keys = {bench->noise + 1, size, size}, values = {bench->noise + VALUES, size, size};
    FullAttention op = {{out, size, size}, {bench->noise, size, size}, keys, values, size, 0.25f};
    kernels->attend_all(&op, rows, bench->scratch);
}

static void try_rows(const Kernels *kernels, Bench *bench, int variant, float *out) {
    Rows rows = {out, WIDTH, WIDTH}, noise = {bench->noise, WIDTH, WIDTH};
    const float *bias = variant ? bench->noise : NULL;
    if (variant < 2) kernels->normalise(&(Norm){rows, noise, bench->noise, bias, HEAD, 1e-5f}, ROWS);
    else kernels->rotate(&(Rotation){rows, noise, {bench->noise + 1, 22, 22}, HEAD}, ROWS);
}

static void try_logits(const Kernels *kernels, Bench *bench, int variant, float *out) {
    int32_t ids[8];
    int size = 1001 + variant;
    kernels->top_k(ids, 8, bench->noise, size);
    for (int i = 0; i < 8; i++) out[i] = (float)ids[i];
    out[8] = kernels->log_sum_exp(bench->noise, size);
    Sampling sampling = {0.7, 20, 0.9, 0.01, 0.1 + 0.2 * variant};
    out[9] = (float)kernels->sample(bench->noise, size, &sampling, (float *)bench->scratch);
}

static bool agrees(const Kernels *kernels, Bench *bench, Trial trial, int variants) {
    for (int variant = 0; variant < variants; variant++) {
        memset(bench->results, 0, sizeof bench->results);
        trial(kernels, bench, variant, bench->results[0]);
        trial(&portable_kernels, bench, variant, bench->results[1]);
        for (int i = 0; i < VALUES; i++) {
            float found = bench->results[0][i], expected = bench->results[1][i];
            if (!(fabsf(found - expected) <= 1e-4f * (1 + fabsf(expected)))) return false;
        }
    }
    return true;
}

const char *disagreement(const Kernels *kernels) {
    if (kernels == &portable_kernels) return NULL;
    Bench *bench = aligned_alloc(64, sizeof *bench);
    if (!bench) return "check, for which there is no memory,";
    uint32_t state = 1;
    for (int i = 0; i < TOKENS * HEAD; i++)
        bench->noise[i] = (float)((state = state * 1664525 + 1013904223) >> 8) * 0x1p-23f - 1;
    for (int i = 0; i < TOKENS; i++) bench->in_order[i] = i;
    memset(bench->zeros, 0, sizeof bench->zeros);
    const char *wrong = !agrees(kernels, bench, try_linear, 3 * ROWS) ? "matrix product"
                        : !agrees(kernels, bench, try_attention, 14)  ? "attention"
                        : !agrees(kernels, bench, try_full_attention, 2) ? "encoder's attention"
                        : !agrees(kernels, bench, try_rows, 3)        ? "norm or rotation"
                        : !agrees(kernels, bench, try_logits, 4)      ? "choice of tokens"
                                                                      : NULL;
    free(bench);
    return wrong;
}
