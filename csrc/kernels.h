/* The kernels' arguments and memory layouts, and the table of kernels that each instruction set
 * provides. Kernels trust their arguments, which the Python bindings have checked. */
#ifndef BERTH_KERNELS_H
#define BERTH_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "weights.h"

#define BLOCK_SIZE 16 /* tokens in a block of the KV cache */
#define HEAD_ALIGN 16 /* the KV cache pads each head to a multiple of this */
#define MAX_HEAD_SIZE 576

static inline int ceil_div(int value, int step) { return (value + step - 1) / step; }
static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int pad_head(int size) { return ceil_div(size, HEAD_ALIGN) * HEAD_ALIGN; }

/* A float32 matrix with a row for each token. Each call says how many rows are in use. */
typedef struct {
    float *data;
    ptrdiff_t stride; /* floats from one row to the next */
    int width;
} Rows;

static inline float *row_at(Rows x, int row) { return x.data + row * x.stride; }

/* Returns the matrix from one of its rows on. A matrix with no data stays as it is. */
static inline Rows skip_rows(Rows x, int count) {
    return (Rows){x.data ? row_at(x, count) : NULL, x.stride, x.width};
}

typedef enum { CACHE_FLOAT32, CACHE_FLOAT16, CACHE_INT8 } CacheType;

#define LATENT_GROUP 64 /* columns of an int8 latent that share a scale */

/* One layer's paged KV cache is [heads][blocks]. Each block holds its keys as
 * [padded head][BLOCK_SIZE], and then its values as [BLOCK_SIZE][padded head]. A latent cache has
 * only the second array, whose rows serve as both keys and values.
 *
 * An int8 cache holds rotated heads, as generic/kv_cache.h describes. Its keys are
 * [padded head / 4][BLOCK_SIZE][4] and its values [BLOCK_SIZE / 2][padded head][2], and each array
 * is followed by a float32 scale for each token. Its latents are [BLOCK_SIZE][padded head],
 * followed by [BLOCK_SIZE][groups] scales. */
typedef struct {
    char *data;
    int num_heads, num_blocks, head_size, padded_head;
    CacheType type;
    bool is_latent;
} KVCache;

static inline int element_bytes(CacheType type) { return 4 >> type; }

static inline int scales_per_head(const KVCache *cache) {
    if (cache->type != CACHE_INT8) return 0;
    return cache->is_latent ? ceil_div(cache->padded_head, LATENT_GROUP) : 1;
}

static inline size_t values_bytes(const KVCache *cache) {
    return BLOCK_SIZE * ((size_t)cache->padded_head * element_bytes(cache->type) +
                         scales_per_head(cache) * sizeof(float));
}

static inline size_t keys_bytes(const KVCache *cache) {
    return cache->is_latent ? 0 : values_bytes(cache);
}

static inline size_t block_bytes(const KVCache *cache) {
    return keys_bytes(cache) + values_bytes(cache);
}

static inline char *block_at(const KVCache *cache, int head, int block) {
    return cache->data + ((size_t)head * cache->num_blocks + block) * block_bytes(cache);
}

/* `Activation` in models/layers.py defines these. */
typedef enum {
    NO_ACTIVATION,
    GELU,
    GELU_TANH,
    SILU,
    SIGMOID,
    RELU_SQUARED,
    SILU_AND_MUL,
    GELU_TANH_AND_MUL,
    SWIGLU_OAI,
    NUM_ACTIVATIONS
} Activation;

static inline bool is_gated(Activation activation) { return activation >= SILU_AND_MUL; }

#define MAX_JOINED_LAYERS 4

/* out = activation(x @ matrix.T + bias) + residual. A gated activation multiplies its result by
 * x @ up.T + up's bias. Rows of x may overlap, as the patches of a convolution do. */
typedef struct LinearOp {
    Rows out, x, residual;
    PackedMatrix matrix, up;
    const float *bias; /* [num_panels * PANEL_WIDTH] for each matrix, or NULL */
    Activation activation;
    /* If this is not NULL, it computes a row of x, in the task that then packs that row. */
    void (*prepare_row)(const void *context, int row);
    const void *prepare_context;
    /* NULL, or another layer of the same x, which shares the parallel region. Its scratch memory
     * follows this layer's. The list has at most MAX_JOINED_LAYERS. */
    const struct LinearOp *next;
} LinearOp;

#define MIN_INPUT_BYTES 512

/* The most that the packed inputs of one matrix take, in any format. It is a multiple of 64. */
static inline size_t input_bytes(const PackedMatrix *matrix, int num_rows) {
    size_t row_bytes = (size_t)matrix->num_groups * (matrix->group_size + 2) * sizeof(float);
    return num_rows * (row_bytes / 64 * 64 + MIN_INPUT_BYTES);
}

static inline size_t linear_scratch_bytes(const LinearOp *op, int num_rows) {
    return input_bytes(&op->matrix, num_rows) + input_bytes(&op->up, num_rows);
}

#define BAND_ROWS 72 /* the most input rows that one task multiplies */

/* The rows that go through one expert. The matrices and biases of `linear` hold those of every
 * expert, one after another, and of its rows only the widths are used. */
typedef struct {
    const LinearOp *linear;
    int expert, num_rows;
    char *inputs; /* linear_scratch_bytes(linear, num_rows), for the packed rows */
    Rows out;
} ExpertProduct;

/* out = x * activation(gate) + residual. The gate is as wide as x, or has one column. */
typedef struct {
    Rows out, x, gate, residual;
    Activation activation;
} MultiplyOp;

/* x = cap * tanh(x / cap) */
typedef struct {
    Rows x;
    float cap;
} SoftcapOp;

/* Normalizes each run of `size` columns: a whole row, or each head. With a bias this is
 * LayerNorm, which first subtracts the mean. Without one it is RMSNorm. */
typedef struct {
    Rows out, x;
    const float *weight, *bias;
    int size;
    float eps;
    Rows residual; /* is added to the result, if it has data */
} NormOp;

/* Rotary embedding. A row of `cos_sin` holds the cosines and then the sines. Any columns of a
 * head beyond their number are copied unchanged. */
typedef struct {
    Rows out, x, cos_sin;
    int head_size;
} RopeOp;

typedef struct {
    KVCache cache;
    Rows keys, values; /* a latent cache takes only `values` */
    const int32_t *slot_mapping; /* for each row: block * BLOCK_SIZE + offset */
} WriteKVOp;

/* Paged attention. Row r attends to the positions (positions[r] - sliding_window, positions[r]]
 * of the block table that begins at block_tables[table_starts[r]]. Adjacent rows with the same
 * `request_start_per_token` read the blocks that they share only once. */
typedef struct {
    Rows out, queries;
    KVCache cache;
    const int32_t *positions, *request_start_per_token, *table_starts, *block_tables;
    int num_table_entries;
    int sliding_window; /* 0 for no limit */
    float scale;
    int value_size;     /* less than the head size only in a latent cache */
    const float *sinks; /* one for each query head, or NULL */
} AttentionOp;

#define PARTIALS_BYTES (8 << 20) /* for partial results that are merged across threads */
#define SPAN_BYTES 32            /* for the plan of each span of queries, and its counters */

static inline size_t attention_scratch_bytes(const AttentionOp *attention, int num_rows) {
    size_t query_heads = (size_t)(attention->queries.width / attention->cache.head_size);
    return PARTIALS_BYTES + ((size_t)num_rows * query_heads + 1) * SPAN_BYTES;
}

static inline int first_visible(const AttentionOp *attention, int position) {
    return attention->sliding_window ? max_int(0, position - attention->sliding_window + 1) : 0;
}

/* Bidirectional attention over one sequence, with keys and values quantized to int16. */
typedef struct {
    Rows out, queries, keys, values;
    int head_size;
    float scale;
} EncoderAttentionOp;

#define ENCODER_TILE 64 /* tokens whose keys and values are packed together */

static inline size_t packed_tile_bytes(int padded_head) {
    return 2 * ENCODER_TILE * padded_head * sizeof(int16_t) +
           (ENCODER_TILE + padded_head) * sizeof(float);
}

static inline size_t encoder_attention_scratch_bytes(const EncoderAttentionOp *attention,
                                                     int num_rows) {
    size_t num_heads = (size_t)(attention->queries.width / attention->head_size);
    return num_heads * ceil_div(num_rows, ENCODER_TILE) *
           packed_tile_bytes(pad_head(attention->head_size));
}

#define NO_STATE -1
#define STATE_ALIGN 16 /* a recurrence's state pads each head's columns to a multiple of this */

/* `StateRun` in inference/executor_interface.py defines these. */
typedef struct {
    int32_t first_token, num_tokens, source_slot, target_slot;
} StateRun;

/* One recurrent layer's states, with a row for each slot, and the runs that update them. */
typedef struct {
    Rows slots;
    const StateRun *runs;
    const int32_t *request_start_per_token;
} States;

/* A depthwise causal convolution. A slot is the last `kernel_size - 1` rows of x. */
typedef struct {
    Rows out, x;
    States states;
    Rows weight; /* [kernel_size][channels] */
    const float *bias;
    int kernel_size;
    Activation activation;
} CausalConvOp;

/* The recurrence of Gated DeltaNet if `betas` is given, and otherwise that of Mamba-2, in which c
 * is the query, b the key and x the value. models/recurrent.py has their formulas. A slot is
 * [value heads][key_size x padded value_size], in an order that the kernel chooses. */
typedef struct {
    Rows out, queries, keys, values;
    Rows steps, betas; /* a column for each value head, before the softplus and the sigmoid */
    States states;
    const float *decay_rates, *step_biases; /* for each value head: -exp(a_log), and dt_bias */
    const float *skip_weights;              /* Mamba-2's d, or NULL */
    float min_step, max_step;
    int key_size, value_size;
} RecurrenceOp;

static inline size_t head_state_size(const RecurrenceOp *op) {
    return (size_t)op->key_size * ceil_div(op->value_size, STATE_ALIGN) * STATE_ALIGN;
}

/* One row's settings, in the order of the Python tuple of the same name. */
typedef struct {
    double temperature, top_k, top_p, min_p;
    double uniform; /* uniform in [0, 1) */
} RandomSamplingParams;

/* One instruction set's kernels. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*linear)(const LinearOp *, int num_rows, void *scratch);
    /* Packs `x` as one row. `packed` is NULL, or the inputs of a product whose only row is `x`,
     * from which the row is then copied. */
    void (*pack_expert_row)(const ExpertProduct *, int row, float *x, const char *packed);
    /* A task multiplies one panel by one band. The tasks are numbered panel by panel. */
    void (*run_expert_tasks)(const ExpertProduct *, int first, int count);
    void (*multiply)(const MultiplyOp *, int num_rows);
    void (*softcap)(const SoftcapOp *, int num_rows);
    void (*causal_conv1d)(const CausalConvOp *, int num_runs);
    void (*recurrence)(const RecurrenceOp *, int num_runs);
    void (*norm)(const NormOp *, int num_rows);
    void (*apply_rope)(const RopeOp *, int num_rows);
    void (*write_kv)(const WriteKVOp *, int num_rows);
    void (*paged_attention)(const AttentionOp *, int num_rows, void *scratch);
    void (*encoder_attention)(const EncoderAttentionOp *, int num_rows, void *scratch);
    float (*logsumexp)(const float *logits, int size);
    /* Fills `ids` best first. Ties go to the lower id, and -1 pads the end if too few logits are
     * finite. */
    void (*top_k)(int32_t *ids, int count, const float *logits, int size);
    /* Returns a token, or -1 if no logit is finite. `scratch` holds 2 * (size + 64) floats. */
    int (*sample)(const float *logits, int size, const RandomSamplingParams *, float *scratch);
} Kernels;

/* Older assemblers do not support AVX-VNNI. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define HAS_AVX_VNNI 1
#else
#define HAS_AVX_VNNI 0
#endif

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, neon_kernels,
    neon_dotprod_kernels, neon_i8mm_kernels;
/* The instruction sets that were compiled, fastest first, and then NULL. self_check.c defines
 * this list. */
extern const Kernels *const instruction_sets[];

/* Runs each kernel on small problems. Returns the name of one whose results differ from the
 * portable kernel's, or NULL if all agree. */
const char *find_faulty_kernel(const Kernels *);

/* How a row's experts are chosen and weighted. `MoESpec` in models/layers.py has these fields. */
typedef struct {
    int top_k, num_groups, top_k_groups;
    int uses_sigmoid, renormalize;
    float renormalize_eps;
    const float *selection_bias, *scales; /* one of each for every expert */
} Routing;

/* A mixture of experts: out = residual + the weighted outputs of each row's chosen experts. `up`
 * and `down` are as in `ExpertProduct`. */
typedef struct {
    Rows out, x, router_logits, residual;
    LinearOp up, down;
    Routing routing;
} MoEOp;

size_t moe_scratch_bytes(const MoEOp *, int num_rows);
void fused_moe(const Kernels *, const MoEOp *, int num_rows, void *scratch);

/* Multiplies each head of x by its own matrix. `linear` is as in `ExpertProduct`. */
typedef struct {
    Rows out, x;
    LinearOp linear;
} PerHeadLinearOp;

size_t per_head_scratch_bytes(const PerHeadLinearOp *);
void linear_per_head(const Kernels *, const PerHeadLinearOp *, int num_rows, void *scratch);

/* Consecutive columns that are copied from each row of one matrix to another. */
typedef struct {
    int32_t target, source, length;
} ColumnRange;

typedef struct {
    Rows out, x;
    const ColumnRange *ranges;
    int num_ranges;
} CopyColumnsOp;

/* These are the same for every instruction set. See packing.c and scalar.c. */

/* Whether `pack_matrix` writes this format: float32, or Berth's int8 or int4. */
bool can_pack(const PackedMatrix *matrix);
/* Packs `source`, which has a row for each output. Returns false if a weight is not finite. */
bool pack_matrix(const PackedMatrix *matrix, Rows source, int num_outputs);
void unpack_row(float *out, int width, const PackedMatrix *matrix, int row);
void rope_cos_sin(float *out, int position, const float *frequencies, int count, float scale);
void copy_columns(const CopyColumnsOp *, int num_rows);
void copy_blocks(const KVCache *cache, const int32_t *source_target_pairs, int count);

#endif
