/* The kernels' arguments and memory layouts, and the table that each instruction set fills.
 * Kernels trust their arguments: the bindings check them. */
#ifndef BERTH_KERNELS_H
#define BERTH_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define STRIP 32        /* output columns packed together */
#define CHUNK 32        /* inputs packed together; a group is a whole number of chunks */
#define MAX_GROUP 512   /* 512 x 127 x 32767 still fits an int32 */
#define BLOCK_TOKENS 16 /* positions in a cache block */
#define HEAD_ALIGN 16   /* the cache pads heads to a multiple of this */
#define MAX_HEAD 256

static inline int divide_up(int value, int step) { return (value + step - 1) / step; }
static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline int larger(int a, int b) { return a > b ? a : b; }
static inline int pad_head(int size) { return divide_up(size, HEAD_ALIGN) * HEAD_ALIGN; }

typedef struct {
    float *data;
    ptrdiff_t stride; /* floats from one row to the next */
    int width;
} Rows;

static inline float *row_at(Rows rows, int row) { return rows.data + row * rows.stride; }

/* Weights, as [strips][groups] of
 *   float32: float [group][STRIP]
 *   int8:    int8 [group / 2][STRIP][2], then a bfloat16 scale for each of the STRIP columns.
 *   int4:    uint16 [group / 8][STRIP][2], then a grid for each column. Nibble n of word w is
 *            input 2n + w of its eight, and stands for (nibble - zero) * scale.
 * Both axes are padded with zeros. */
typedef enum { FLOAT32, INT8, INT4 } Format;

typedef struct {
    char *data;
    int strips, groups, group;
    Format format;
} Matrix;

/* A grid is 16 bits: a scale, with five of exponent and five of fraction; then four times the zero
 * point. This is what to add to the scale's bits, moved to a float's places, to make it a float. */
#define GRID_BIAS (103u << 23)

static inline size_t group_bytes(const Matrix *matrix) {
    int group = matrix->group;
    return (size_t)STRIP * (matrix->format == INT4 ? group / 2 + 2
                            : matrix->format == INT8 ? group + 2
                                                     : group * 4);
}

static inline char *group_at(const Matrix *matrix, int strip, int group) {
    return matrix->data + ((size_t)strip * matrix->groups + group) * group_bytes(matrix);
}

/* One layer's keys and values, as [heads][blocks] of
 *   keys [padded head][BLOCK_TOKENS], then values [BLOCK_TOKENS][padded head]. */
typedef struct {
    char *data;
    int heads, blocks, head_size, padded_head;
    bool half; /* float16, else float32 */
} Cache;

static inline size_t keys_bytes(const Cache *cache) {
    return (size_t)cache->padded_head * BLOCK_TOKENS * (cache->half ? 2 : 4);
}

static inline char *keys_at(const Cache *cache, int head, int block) {
    return cache->data + ((size_t)head * cache->blocks + block) * 2 * keys_bytes(cache);
}

/* When GATED, each strip is 16 gate columns and then their 16 partners, and gives 16 outputs:
 * silu(gate) * partner. GATED_GELU has the tanh form of GELU in place of silu. */
typedef enum { PLAIN, GATED, GELU, GATED_GELU } Activation;

static inline int strip_outputs(Activation kind) {
    return kind == GATED || kind == GATED_GELU ? STRIP / 2 : STRIP;
}

/* out = activation(x @ matrix.T + bias) + residual. Rows of x may overlap, as a convolution's do. */
typedef struct {
    Rows out, x, residual;
    Matrix matrix;
    const float *bias; /* [strips * STRIP] or NULL */
    Activation activation;
} Linear;

static inline size_t linear_scratch_bytes(const Matrix *matrix, int rows) {
    return (size_t)rows * matrix->groups * (matrix->group + 2) * sizeof(float);
}

/* Normalises each run of `size` columns: a whole row, or each head. With a bias it is a layer
 * norm, and first takes away the mean; without, an RMS norm. */
typedef struct {
    Rows out, x;
    const float *weight, *bias;
    int size;
    float epsilon;
} Norm;

/* A row of `angles` is cosines and then sines. The columns of a head beyond them do not turn. */
typedef struct {
    Rows out, x, angles;
    int head_size;
} Rotation;

typedef struct {
    Cache cache;
    Rows keys, values;
    const int32_t *slots; /* block * BLOCK_TOKENS + offset */
} Store;

/* Row r sees positions (positions[r] - window, positions[r]] of the block table that begins at
 * block_ids[table_starts[r]]. Adjacent rows of one request read the blocks they share once. */
typedef struct {
    Rows out, queries;
    Cache cache;
    const int32_t *positions, *requests, *table_starts, *block_ids;
    int block_id_count;
    int window; /* 0 for no limit */
    float scale;
} Attention;

#define PARTIALS_BYTES (4 << 20) /* for results that several threads contribute to */

static inline size_t attention_scratch_bytes(const Attention *attention, int rows) {
    size_t query_heads = (size_t)(attention->queries.width / attention->cache.head_size);
    return PARTIALS_BYTES + ((size_t)rows * query_heads + 1) * sizeof(int);
}

static inline int first_visible(const Attention *attention, int position) {
    return attention->window ? larger(0, position - attention->window + 1) : 0;
}

/* Every row sees every row, through integer products. */
typedef struct {
    Rows out, queries, keys, values;
    int head_size;
    float scale;
} FullAttention;

#define FULL_TILE 64 /* keys and values packed together */

static inline size_t packed_tile_bytes(int padded_head) {
    return 2 * FULL_TILE * padded_head * sizeof(int16_t) + (FULL_TILE + padded_head) * sizeof(float);
}

static inline size_t full_attention_scratch_bytes(const FullAttention *attention, int rows) {
    size_t heads = (size_t)(attention->queries.width / attention->head_size);
    return heads * divide_up(rows, FULL_TILE) * packed_tile_bytes(pad_head(attention->head_size));
}

typedef struct {
    double temperature, top_k, top_p, min_p;
    double draw; /* uniform in [0, 1) */
} Sampling;

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*linear)(const Linear *, int rows, void *scratch);
    void (*normalise)(const Norm *, int rows);
    void (*rotate)(const Rotation *, int rows);
    void (*store)(const Store *, int rows);
    void (*attend)(const Attention *, int rows, void *scratch);
    void (*attend_all)(const FullAttention *, int rows, void *scratch);
    float (*log_sum_exp)(const float *logits, int size);
    /* Fills `ids` best first, lower id first among equals, and with -1 past the finite ones. */
    void (*top_k)(int32_t *ids, int count, const float *logits, int size);
    /* Returns a token, or -1 if no logit is finite. `scratch` holds 2 * (size + 64) floats. */
    int (*sample)(const float *logits, int size, const Sampling *, float *scratch);
} Kernels;

/* Older assemblers do not know it. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define HAS_AVX_VNNI 1
#else
#define HAS_AVX_VNNI 0
#endif

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, neon_kernels;
/* Those that were compiled, fastest first, and then NULL. */
extern const Kernels *const all_kernels[];

/* Runs each kernel on a small problem. Returns one that differs from the portable one, or NULL. */
const char *disagreement(const Kernels *);

/* out = residual + the `active` experts with the best scores, weighted by their softmax: over all
 * experts, or `among_chosen`. Each matrix holds every expert's strips, one after another. */
typedef struct {
    Rows out, x, scores, residual;
    Matrix gate_up, down;
    int inner, active;
    bool among_chosen;
} Mixture;

size_t mixture_scratch_bytes(const Mixture *, int rows);
void mix_experts(const Kernels *, const Mixture *, int rows, void *scratch);

/* Work that gains nothing from vectors, in packing.c and scalar.c. */

/* Fills `matrix` from `source`'s rows, one for each output. False if a weight is not finite. */
bool pack_matrix(const Matrix *matrix, Rows source, int outputs);
void unpack_row(float *out, int width, const Matrix *matrix, int row);
void rotary_angles(float *out, int position, const float *frequencies, int count, float scale);
void copy_blocks(const Cache *cache, const int32_t *source_target_pairs, int count);

#endif
