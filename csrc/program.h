/* The Program type: a list of operations that is recorded once, on fixed arrays, and then run
 * many times without the GIL. In the record_*.c files, each operation has a `record_*` function,
 * which checks its shapes, and a `run_*` function. Row counts and indices change between runs, so
 * every run checks them.
 *
 * Consecutive operations that treat each row alone are fused: one task takes a row through all of
 * them. So two arrays that such operations use may overlap only in rows of the same index. */
#ifndef BERTH_PROGRAM_H
#define BERTH_PROGRAM_H

#include "buffers.h"

typedef struct Program Program;
typedef struct Operation Operation;

typedef enum { EMBED, GATHER, GATHER_ADD, ROPE_COS_SIN } LookupKind;

/* An operation with one index for each output row: a token id, a source row or a position. */
typedef struct {
    LookupKind kind;
    Rows out;
    const int32_t *indices;
    int limit;           /* every index must be below this */
    PackedMatrix matrix; /* for EMBED */
    Rows source;         /* for GATHER and GATHER_ADD */
    Vector frequencies;  /* for ROPE_COS_SIN, as the rest are */
    float scale, growth; /* the scale grows with the logarithm of position / growth_length */
    int growth_length;
} Lookup;

typedef struct {
    KVCache cache;
    const int32_t *pairs;
} BlockCopies;

struct Operation {
    /* Returns NULL, or a message that says what is wrong with this run's indices. */
    const char *(*run)(const Program *, const Operation *, int num_rows);
    /* Moves the operation's arrays on by some rows. It is NULL unless each row is independent. */
    void (*skip_rows)(Operation *, int count);
    bool is_linear;
    int num_joined; /* for a linear layer: how many before it share its parallel region */
    const int32_t *counter; /* each run reads its number of rows from here */
    int capacity;
    int max_tokens, num_slots; /* for a recurrent layer, whose `counter` counts runs */
    union {
        LinearOp linear;
        PerHeadLinearOp per_head;
        MoEOp moe;
        MultiplyOp multiply;
        SoftcapOp softcap;
        CopyColumnsOp columns;
        CausalConvOp conv;
        RecurrenceOp recurrence;
        NormOp norm;
        RopeOp rope;
        WriteKVOp write_kv;
        AttentionOp attention;
        EncoderAttentionOp encoder;
        Lookup lookup;
        BlockCopies copies;
    };
};

struct Program {
    PyObject_HEAD
    const Kernels *kernels;
    BufferSet buffers;
    Operation *operations;
    size_t count;
    void *scratch;
    size_t scratch_bytes;
    bool running;
};

bool all_below(const int32_t *indices, int count, int limit);

Operation begin_operation(Program *, PyObject *counter);

/* These two lower the operation's capacity to the argument's length. */
Rows rows_argument(Program *, Operation *, PyObject *array, const char *name, Access);
const int32_t *indices_argument(Program *, Operation *, PyObject *array, const char *name);

/* Like `rows_argument`, for an array that must be as wide as `out`, or else None. */
Rows residual_argument(Program *, Operation *, PyObject *array, Rows out);

const float *floats_argument(Program *, PyObject *array, const char *name, int64_t length);

/* Returns None, or NULL if an exception has been set since `begin_operation`. */
PyObject *append_operation(Program *, const Operation *, size_t scratch_bytes);

/* `record_NAME` is the Python method `Program.NAME`. */
#define FOR_EACH_OPERATION(X)                                                                    \
    X(linear) X(linear_per_head) X(fused_moe)                                                    \
    X(embed) X(gather) X(gather_add) X(copy_columns) X(multiply) X(softcap) X(norm)              \
    X(rope_cos_sin) X(apply_rope)                                                                \
    X(write_kv) X(copy_blocks) X(paged_attention) X(encoder_attention)                           \
    X(causal_conv1d) X(recurrence)

#define DECLARE_RECORDER(name) PyObject *record_##name(Program *, PyObject *args);
FOR_EACH_OPERATION(DECLARE_RECORDER)

#endif
