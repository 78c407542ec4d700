/* Program: operations recorded once against fixed arrays, then run many times without the GIL.
 * Shapes are checked when an operation is recorded. Row counts and indices live in arrays that
 * change between runs, so they are checked on every run. */
#include "arrays.h"

#include <stdlib.h>
#include <string.h>

typedef struct Program Program;
typedef struct Operation Operation;

/* Rows picked by number from a matrix or from other rows, or angles picked by position. */
typedef struct {
    Rows out, source;
    Matrix matrix;
    Vector frequencies;
    float scale;
    const int32_t *indices;
    int limit;
    bool adds; /* source rows are added to out */
} Lookup;

typedef struct {
    Cache cache;
    const int32_t *pairs;
} BlockCopies;

struct Operation {
    /* Returns NULL, or what is wrong with this run's indices. */
    const char *(*run)(const Program *, const Operation *, int rows);
    const int32_t *rows;
    int capacity;
    union {
        Linear linear;
        Mixture mixture;
        Norm norm;
        Rotation rotation;
        Store store;
        Attention attention;
        FullAttention full;
        Lookup lookup;
        BlockCopies copies;
    };
};

struct Program {
    PyObject_HEAD
    const Kernels *kernels;
    Loans loans;
    Operation *operations;
    size_t count;
    void *scratch;
    size_t scratch_bytes;
    bool running;
};

static bool all_below(const int32_t *indices, int count, int limit) {
    bool outside = false;
    for (int i = 0; i < count; i++) outside |= (unsigned)indices[i] >= (unsigned)limit;
    return !outside;
}

static Operation begin(Program *self, PyObject *row_count) {
    require(!self->running, "the program is running");
    Vector cell = borrow_vector(&self->loans, row_count, "row_count", 'i', READ);
    require(cell.length == 1, "row_count must hold one integer");
    return (Operation){.rows = cell.data, .capacity = INT_MAX};
}

static Rows rows_for(Program *self, Operation *op, PyObject *array, const char *name,
                     Access access) {
    return borrow_rows(&self->loans, array, name, access, &op->capacity);
}

static const int32_t *indices_for(Program *self, Operation *op, PyObject *array,
                                  const char *name) {
    Vector indices = borrow_vector(&self->loans, array, name, 'i', READ);
    op->capacity = smaller(op->capacity, indices.length);
    return indices.data;
}

static PyObject *record(Program *self, const Operation *op, size_t scratch_bytes) {
    if (PyErr_Occurred()) return NULL;
    if (scratch_bytes > self->scratch_bytes) {
        void *scratch;
        if (posix_memalign(&scratch, 64, scratch_bytes)) return PyErr_NoMemory();
        free(self->scratch);
        self->scratch = scratch;
        self->scratch_bytes = scratch_bytes;
    }
    Operation *grown = PyMem_Realloc(self->operations, (self->count + 1) * sizeof *grown);
    if (!grown) return PyErr_NoMemory();
    self->operations = grown;
    grown[self->count++] = *op;
    Py_RETURN_NONE;
}

static const char *run_linear(const Program *self, const Operation *op, int rows) {
    self->kernels->linear(&op->linear, rows, self->scratch);
    return NULL;
}

static PyObject *add_linear(Program *self, PyObject *args) {
    PyObject *count, *out, *x, *matrix, *bias, *residual;
    int kind;
    if (!PyArg_ParseTuple(args, "OOOOOOi", &count, &out, &x, &matrix, &bias, &residual, &kind))
        return NULL;
    Operation op = begin(self, count);
    op.run = run_linear;
    Linear *linear = &op.linear;
    require(kind >= PLAIN && kind <= GATED_GELU, "there is no such activation");
    *linear = (Linear){.activation = kind};
    linear->out = rows_for(self, &op, out, "out", WRITE);
    linear->x = rows_for(self, &op, x, "x", READ);
    linear->matrix = borrow_matrix(&self->loans, matrix, linear->x.width, READ);
    require(linear->matrix.strips == divide_up(linear->out.width, strip_outputs(kind)),
            "the matrix was packed for another number of outputs");
    if (bias != Py_None) {
        Vector vector = borrow_vector(&self->loans, bias, "bias", 'f', READ);
        require(vector.length == (int64_t)linear->matrix.strips * STRIP,
                "bias must be padded like the matrix");
        linear->bias = vector.data;
    }
    if (residual != Py_None) {
        linear->residual = rows_for(self, &op, residual, "residual", READ);
        require(linear->residual.width == linear->out.width, "residual must be as wide as out");
    }
    return record(self, &op, linear_scratch_bytes(&linear->matrix, op.capacity));
}

static const char *run_mixture(const Program *self, const Operation *op, int rows) {
    mix_experts(self->kernels, &op->mixture, rows, self->scratch);
    return NULL;
}

static PyObject *add_mix_experts(Program *self, PyObject *args) {
    PyObject *count, *out, *x, *scores, *residual, *gate_up, *down;
    int inner, active, among_chosen;
    if (!PyArg_ParseTuple(args, "OOOOOOOiip", &count, &out, &x, &scores, &residual, &gate_up, &down,
                          &inner, &active, &among_chosen) ||
        !require(inner > 0 && inner <= 1 << 26, "an expert's width is out of range"))
        return NULL;
    Operation op = begin(self, count);
    op.run = run_mixture;
    Mixture *mixture = &op.mixture;
    *mixture = (Mixture){.inner = inner, .active = active, .among_chosen = among_chosen};
    mixture->out = rows_for(self, &op, out, "out", WRITE);
    mixture->x = rows_for(self, &op, x, "x", READ);
    mixture->scores = rows_for(self, &op, scores, "scores", READ);
    mixture->residual = rows_for(self, &op, residual, "residual", READ);
    int width = mixture->x.width;
    int64_t experts = mixture->scores.width;
    mixture->gate_up = borrow_matrix(&self->loans, gate_up, width, READ);
    mixture->down = borrow_matrix(&self->loans, down, inner, READ);
    require(active > 0 && active <= experts, "active must be from 1 to the number of experts");
    require(mixture->out.width == width && mixture->residual.width == width,
            "out, x and residual must have one width");
    require(mixture->gate_up.strips == experts * divide_up(inner, STRIP / 2) &&
                mixture->down.strips == experts * divide_up(width, STRIP),
            "the matrices were packed for other experts");
    return record(self, &op, mixture_scratch_bytes(mixture, op.capacity));
}

static const char *run_norm(const Program *self, const Operation *op, int rows) {
    self->kernels->normalise(&op->norm, rows);
    return NULL;
}

static PyObject *add_normalise(Program *self, PyObject *args) {
    PyObject *count, *out, *x, *weight, *bias;
    float epsilon;
    if (!PyArg_ParseTuple(args, "OOOOOf", &count, &out, &x, &weight, &bias, &epsilon)) return NULL;
    Operation op = begin(self, count);
    op.run = run_norm;
    Vector weights = borrow_vector(&self->loans, weight, "weight", 'f', READ);
    op.norm = (Norm){.weight = weights.data, .size = weights.length, .epsilon = epsilon};
    if (bias != Py_None) {
        Vector biases = borrow_vector(&self->loans, bias, "bias", 'f', READ);
        require(biases.length == weights.length, "bias must be as long as the weight");
        op.norm.bias = biases.data;
    }
    op.norm.out = rows_for(self, &op, out, "out", WRITE);
    op.norm.x = rows_for(self, &op, x, "x", READ);
    require(weights.length && op.norm.x.width % weights.length == 0 &&
                op.norm.out.width == op.norm.x.width,
            "out and x must have one width, a multiple of the weight's");
    return record(self, &op, 0);
}

static const char *run_rotate(const Program *self, const Operation *op, int rows) {
    self->kernels->rotate(&op->rotation, rows);
    return NULL;
}

static PyObject *add_rotate(Program *self, PyObject *args) {
    PyObject *count, *out, *x, *angles;
    int head;
    if (!PyArg_ParseTuple(args, "OOOOi", &count, &out, &x, &angles, &head)) return NULL;
    Operation op = begin(self, count);
    op.run = run_rotate;
    op.rotation.out = rows_for(self, &op, out, "out", WRITE);
    op.rotation.x = rows_for(self, &op, x, "x", READ);
    op.rotation.angles = rows_for(self, &op, angles, "angles", READ);
    op.rotation.head_size = head;
    int turning = op.rotation.angles.width, width = op.rotation.x.width;
    require(turning && turning % 2 == 0 && head >= turning && width % head == 0 &&
                op.rotation.out.width == width,
            "out and x must have one width, of whole heads that cover the angles' even width");
    return record(self, &op, 0);
}

static const char *run_store(const Program *self, const Operation *op, int rows) {
    if (!all_below(op->store.slots, rows, op->store.cache.blocks * BLOCK_TOKENS))
        return "a slot is outside the cache";
    self->kernels->store(&op->store, rows);
    return NULL;
}

static PyObject *add_store(Program *self, PyObject *args) {
    PyObject *count, *cache, *keys, *values, *slots;
    int head_size;
    if (!PyArg_ParseTuple(args, "OOiOOO", &count, &cache, &head_size, &keys, &values, &slots))
        return NULL;
    Operation op = begin(self, count);
    op.run = run_store;
    op.store.cache = borrow_cache(&self->loans, cache, head_size);
    op.store.keys = rows_for(self, &op, keys, "keys", READ);
    op.store.values = rows_for(self, &op, values, "values", READ);
    op.store.slots = indices_for(self, &op, slots, "slots");
    int64_t width = (int64_t)op.store.cache.heads * head_size;
    require(op.store.keys.width == width && op.store.values.width == width,
            "keys and values must match the cache's heads");
    return record(self, &op, 0);
}

static const char *run_attend(const Program *self, const Operation *op, int rows) {
    const Attention *attention = &op->attention;
    for (int row = 0; row < rows; row++) {
        int position = attention->positions[row], start = attention->table_starts[row];
        int last = position / BLOCK_TOKENS;
        if (position < 0 || start < 0 || last >= attention->block_id_count - start)
            return "a position is outside its block table";
        int first = first_visible(attention, position) / BLOCK_TOKENS;
        if (!all_below(attention->block_ids + start + first, last - first + 1,
                       attention->cache.blocks))
            return "a block is outside the cache";
    }
    self->kernels->attend(attention, rows, self->scratch);
    return NULL;
}

static PyObject *add_attend(Program *self, PyObject *args) {
    PyObject *count, *out, *queries, *cache, *positions, *requests, *table_starts, *block_ids;
    int head_size, window;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOOiOOOOif", &count, &out, &queries, &cache, &head_size,
                          &positions, &requests, &table_starts, &block_ids, &window, &scale))
        return NULL;
    Operation op = begin(self, count);
    op.run = run_attend;
    Attention *attention = &op.attention;
    Vector ids = borrow_vector(&self->loans, block_ids, "block_ids", 'i', READ);
    *attention = (Attention){
        .block_ids = ids.data, .block_id_count = ids.length, .window = window, .scale = scale};
    attention->out = rows_for(self, &op, out, "out", WRITE);
    attention->queries = rows_for(self, &op, queries, "queries", READ);
    attention->cache = borrow_cache(&self->loans, cache, head_size);
    attention->positions = indices_for(self, &op, positions, "positions");
    attention->requests = indices_for(self, &op, requests, "requests");
    attention->table_starts = indices_for(self, &op, table_starts, "table_starts");
    if (!require(window >= 0, "window must not be negative") ||
        !require(attention->queries.width % ((int64_t)attention->cache.heads * head_size) == 0 &&
                     attention->out.width == attention->queries.width,
                 "out and queries must have one width, a multiple of the cache's heads"))
        return NULL;
    return record(self, &op, attention_scratch_bytes(attention, op.capacity));
}

static const char *run_attend_all(const Program *self, const Operation *op, int rows) {
    self->kernels->attend_all(&op->full, rows, self->scratch);
    return NULL;
}

static PyObject *add_attend_all(Program *self, PyObject *args) {
    PyObject *count, *out, *queries, *keys, *values;
    int head_size;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOOOif", &count, &out, &queries, &keys, &values, &head_size,
                          &scale) ||
        !require(head_size > 0 && head_size <= MAX_HEAD, "head size must be 1 to 256"))
        return NULL;
    Operation op = begin(self, count);
    op.run = run_attend_all;
    FullAttention *full = &op.full;
    *full = (FullAttention){.head_size = head_size, .scale = scale};
    full->out = rows_for(self, &op, out, "out", WRITE);
    full->queries = rows_for(self, &op, queries, "queries", READ);
    full->keys = rows_for(self, &op, keys, "keys", READ);
    full->values = rows_for(self, &op, values, "values", READ);
    int width = full->out.width;
    if (!require(width % head_size == 0 && full->queries.width == width &&
                     full->keys.width == width && full->values.width == width,
                 "out, queries, keys and values must have one width, of whole heads"))
        return NULL;
    return record(self, &op, full_attention_scratch_bytes(full, op.capacity));
}

static const char *run_lookup(const Program *self, const Operation *op, int rows) {
    (void)self;
    const Lookup *lookup = &op->lookup;
    if (!all_below(lookup->indices, rows, lookup->limit)) return "an index is out of range";
    for (int row = 0; row < rows; row++) {
        float *out = row_at(lookup->out, row);
        int index = lookup->indices[row], width = lookup->out.width;
        if (lookup->matrix.data) unpack_row(out, width, &lookup->matrix, index);
        else if (lookup->adds)
            for (int i = 0; i < width; i++) out[i] += row_at(lookup->source, index)[i];
        else if (lookup->source.data) memmove(out, row_at(lookup->source, index), width * 4);
        else rotary_angles(out, index, lookup->frequencies.data, width / 2, lookup->scale);
    }
    return NULL;
}

static Operation begin_lookup(Program *self, PyObject *count, PyObject *out, PyObject *indices) {
    Operation op = begin(self, count);
    op.run = run_lookup;
    op.lookup = (Lookup){.limit = INT_MAX};
    op.lookup.out = rows_for(self, &op, out, "out", WRITE);
    op.lookup.indices = indices_for(self, &op, indices, "indices");
    return op;
}

static PyObject *add_embed(Program *self, PyObject *args) {
    PyObject *count, *out, *tokens, *matrix;
    if (!PyArg_ParseTuple(args, "OOOO", &count, &out, &tokens, &matrix)) return NULL;
    Operation op = begin_lookup(self, count, out, tokens);
    op.lookup.matrix = borrow_matrix(&self->loans, matrix, op.lookup.out.width, READ);
    op.lookup.limit = smaller(op.lookup.matrix.strips, INT_MAX / STRIP) * STRIP;
    return record(self, &op, 0);
}

static PyObject *record_gather(Program *self, PyObject *args, bool adds) {
    PyObject *count, *out, *indices, *x;
    if (!PyArg_ParseTuple(args, "OOOO", &count, &out, &indices, &x)) return NULL;
    Operation op = begin_lookup(self, count, out, indices);
    op.lookup.adds = adds;
    op.lookup.source = borrow_rows(&self->loans, x, "x", READ, &op.lookup.limit);
    require(op.lookup.source.width == op.lookup.out.width, "out must be as wide as x");
    return record(self, &op, 0);
}

static PyObject *add_gather(Program *self, PyObject *args) {
    return record_gather(self, args, false);
}

static PyObject *add_add_rows(Program *self, PyObject *args) {
    return record_gather(self, args, true);
}

static PyObject *add_angles(Program *self, PyObject *args) {
    PyObject *count, *out, *positions, *frequencies;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOOf", &count, &out, &positions, &frequencies, &scale))
        return NULL;
    Operation op = begin_lookup(self, count, out, positions);
    op.lookup.scale = scale;
    op.lookup.frequencies = borrow_vector(&self->loans, frequencies, "frequencies", 'f', READ);
    require(op.lookup.frequencies.length * 2 == op.lookup.out.width,
            "out must have two columns for each frequency");
    return record(self, &op, 0);
}

static const char *run_copy_blocks(const Program *self, const Operation *op, int rows) {
    (void)self;
    if (!all_below(op->copies.pairs, rows * 2, op->copies.cache.blocks))
        return "a block is outside the cache";
    copy_blocks(&op->copies.cache, op->copies.pairs, rows);
    return NULL;
}

static PyObject *add_copy_blocks(Program *self, PyObject *args) {
    PyObject *count, *cache, *pairs;
    int head_size;
    if (!PyArg_ParseTuple(args, "OOiO", &count, &cache, &head_size, &pairs)) return NULL;
    Operation op = begin(self, count);
    op.run = run_copy_blocks;
    op.copies.cache = borrow_cache(&self->loans, cache, head_size);
    op.copies.pairs = indices_for(self, &op, pairs, "pairs");
    op.capacity /= 2;
    return record(self, &op, 0);
}

static PyObject *run(Program *self, PyObject *unused) {
    (void)unused;
    if (!require(!self->running, "the program is running")) return NULL;
    self->running = true;
    const char *problem = NULL;
    Py_BEGIN_ALLOW_THREADS
    for (const Operation *op = self->operations; !problem && op < self->operations + self->count;
         op++) {
        int rows = *op->rows;
        if (rows < 0 || rows > op->capacity) problem = "a row count does not fit its arrays";
        else if (rows) problem = op->run(self, op, rows);
    }
    Py_END_ALLOW_THREADS
    self->running = false;
    if (!require(!problem, problem)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    const Kernels *kernels = find_kernels(name);
    Program *self = kernels ? (Program *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) self->kernels = kernels;
    return (PyObject *)self;
}

static void destroy(Program *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    return_loans(&self->loans);
    PyMem_Free(self->operations);
    free(self->scratch);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define RECORDER(name) {#name, (PyCFunction)add_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    RECORDER(linear), RECORDER(normalise), RECORDER(rotate), RECORDER(store),
    RECORDER(attend), RECORDER(embed),     RECORDER(gather), RECORDER(angles),
    RECORDER(add_rows), RECORDER(copy_blocks), RECORDER(mix_experts), RECORDER(attend_all),
    {"run", (PyCFunction)run, METH_NOARGS, NULL}, {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0},
};

PyType_Spec program_spec = {
    .name = "berth.inference.executors.cpu._kernels.Program",
    .basicsize = sizeof(Program),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
