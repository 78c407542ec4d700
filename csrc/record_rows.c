/* The operations that treat each row alone: lookups, elementwise functions, norms and RoPE. */
#include "program.h"

#include <math.h>
#include <string.h>

static const char *run_lookup(const Program *self, const Operation *op, int num_rows) {
    (void)self;
    const Lookup *lookup = &op->lookup;
    if (!all_below(lookup->indices, num_rows, lookup->limit)) return "an index is out of range";
    for (int row = 0; row < num_rows; row++) {
        float *out = row_at(lookup->out, row);
        int index = lookup->indices[row], width = lookup->out.width;
        switch (lookup->kind) {
        case EMBED:
            unpack_row(out, width, &lookup->matrix, index);
            break;
        case GATHER:
            memmove(out, row_at(lookup->source, index), width * sizeof(float));
            break;
        case GATHER_ADD:
            for (int i = 0; i < width; i++) out[i] += row_at(lookup->source, index)[i];
            break;
        case ROPE_COS_SIN: {
            float growth = 1 + lookup->growth * logf((float)(1 + index / lookup->growth_length));
            rope_cos_sin(out, index, lookup->frequencies.data, width / 2, lookup->scale * growth);
            break;
        }
        }
    }
    return NULL;
}

static void skip_lookup_rows(Operation *op, int count) {
    op->lookup.out = skip_rows(op->lookup.out, count);
    op->lookup.indices += count;
}

static Operation begin_lookup(Program *self, LookupKind kind, PyObject *counter, PyObject *out,
                              PyObject *indices) {
    Operation op = begin_operation(self, counter);
    op.run = run_lookup;
    if (kind != GATHER) op.skip_rows = skip_lookup_rows; /* a gather reads other rows */
    op.lookup = (Lookup){.kind = kind, .limit = INT_MAX};
    op.lookup.out = rows_argument(self, &op, out, "out", WRITE);
    op.lookup.indices = indices_argument(self, &op, indices, "indices");
    return op;
}

PyObject *record_embed(Program *self, PyObject *args) {
    PyObject *counter, *out, *tokens, *matrix;
    if (!PyArg_ParseTuple(args, "OOOO", &counter, &out, &tokens, &matrix)) return NULL;
    Operation op = begin_lookup(self, EMBED, counter, out, tokens);
    op.lookup.matrix = acquire_matrix(&self->buffers, matrix, op.lookup.out.width, READ);
    op.lookup.limit = min_int(op.lookup.matrix.num_panels, INT_MAX / PANEL_WIDTH) * PANEL_WIDTH;
    return append_operation(self, &op, 0);
}

static PyObject *record_row_lookup(Program *self, PyObject *args, LookupKind kind) {
    PyObject *counter, *out, *indices, *x;
    if (!PyArg_ParseTuple(args, "OOOO", &counter, &out, &indices, &x)) return NULL;
    Operation op = begin_lookup(self, kind, counter, out, indices);
    op.lookup.source = acquire_rows(&self->buffers, x, "x", READ, &op.lookup.limit);
    require(op.lookup.source.width == op.lookup.out.width, "out must be as wide as x");
    return append_operation(self, &op, 0);
}

PyObject *record_gather(Program *self, PyObject *args) {
    return record_row_lookup(self, args, GATHER);
}

PyObject *record_gather_add(Program *self, PyObject *args) {
    return record_row_lookup(self, args, GATHER_ADD);
}

PyObject *record_rope_cos_sin(Program *self, PyObject *args) {
    PyObject *counter, *out, *positions, *frequencies;
    float scale, growth = 0;
    int growth_length = 1;
    if (!PyArg_ParseTuple(args, "OOOOf|fi", &counter, &out, &positions, &frequencies, &scale,
                          &growth, &growth_length) ||
        !require(growth_length > 0, "growth_length must be positive"))
        return NULL;
    Operation op = begin_lookup(self, ROPE_COS_SIN, counter, out, positions);
    op.lookup.scale = scale, op.lookup.growth = growth, op.lookup.growth_length = growth_length;
    op.lookup.frequencies = acquire_vector(&self->buffers, frequencies, "frequencies", 'f', READ);
    require(op.lookup.frequencies.length * 2 == op.lookup.out.width,
            "out must have two columns for each frequency");
    return append_operation(self, &op, 0);
}

static const char *run_copy_columns(const Program *self, const Operation *op, int num_rows) {
    (void)self;
    const CopyColumnsOp *copy = &op->columns;
    for (const ColumnRange *range = copy->ranges; range < copy->ranges + copy->num_ranges; range++)
        if (range->target < 0 || range->source < 0 || range->length < 0 ||
            range->length > copy->out.width - range->target ||
            range->length > copy->x.width - range->source)
            return "a range of columns is outside its row";
    copy_columns(copy, num_rows);
    return NULL;
}

static void skip_columns_rows(Operation *op, int count) {
    op->columns.out = skip_rows(op->columns.out, count);
    op->columns.x = skip_rows(op->columns.x, count);
}

PyObject *record_copy_columns(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *ranges;
    if (!PyArg_ParseTuple(args, "OOOO", &counter, &out, &x, &ranges)) return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_copy_columns, op.skip_rows = skip_columns_rows;
    Vector numbers = acquire_vector(&self->buffers, ranges, "ranges", 'i', READ);
    op.columns = (CopyColumnsOp){.ranges = numbers.data, .num_ranges = numbers.length / 3};
    op.columns.out = rows_argument(self, &op, out, "out", WRITE);
    op.columns.x = rows_argument(self, &op, x, "x", READ);
    return append_operation(self, &op, 0);
}

static const char *run_multiply(const Program *self, const Operation *op, int num_rows) {
    self->kernels->multiply(&op->multiply, num_rows);
    return NULL;
}

static void skip_multiply_rows(Operation *op, int count) {
    op->multiply.out = skip_rows(op->multiply.out, count);
    op->multiply.x = skip_rows(op->multiply.x, count);
    op->multiply.gate = skip_rows(op->multiply.gate, count);
    op->multiply.residual = skip_rows(op->multiply.residual, count);
}

PyObject *record_multiply(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *gate, *residual;
    int activation;
    if (!PyArg_ParseTuple(args, "OOOOOi", &counter, &out, &x, &gate, &residual, &activation))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_multiply, op.skip_rows = skip_multiply_rows;
    MultiplyOp *multiply = &op.multiply;
    require(activation >= 0 && !is_gated(activation), "the activation must have no gate");
    multiply->activation = activation;
    multiply->out = rows_argument(self, &op, out, "out", WRITE);
    multiply->x = rows_argument(self, &op, x, "x", READ);
    multiply->gate = rows_argument(self, &op, gate, "gate", READ);
    multiply->residual = residual_argument(self, &op, residual, multiply->out);
    int width = multiply->out.width;
    require(multiply->x.width == width &&
                (multiply->gate.width == width || multiply->gate.width == 1),
            "x must be as wide as out, and so must a gate of more than one column");
    return append_operation(self, &op, 0);
}

static const char *run_softcap(const Program *self, const Operation *op, int num_rows) {
    self->kernels->softcap(&op->softcap, num_rows);
    return NULL;
}

PyObject *record_softcap(Program *self, PyObject *args) {
    PyObject *counter, *x;
    float cap;
    if (!PyArg_ParseTuple(args, "OOf", &counter, &x, &cap)) return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_softcap;
    require(cap > 0, "cap must be positive");
    op.softcap.cap = cap;
    op.softcap.x = rows_argument(self, &op, x, "x", WRITE);
    return append_operation(self, &op, 0);
}

static const char *run_norm(const Program *self, const Operation *op, int num_rows) {
    self->kernels->norm(&op->norm, num_rows);
    return NULL;
}

static void skip_norm_rows(Operation *op, int count) {
    op->norm.out = skip_rows(op->norm.out, count);
    op->norm.x = skip_rows(op->norm.x, count);
    op->norm.residual = skip_rows(op->norm.residual, count);
}

PyObject *record_norm(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *weight, *bias, *residual = Py_None;
    float eps;
    if (!PyArg_ParseTuple(args, "OOOOOf|O", &counter, &out, &x, &weight, &bias, &eps, &residual))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_norm, op.skip_rows = skip_norm_rows;
    Vector weights = acquire_vector(&self->buffers, weight, "weight", 'f', READ);
    op.norm = (NormOp){.weight = weights.data, .size = weights.length, .eps = eps};
    if (bias != Py_None) op.norm.bias = floats_argument(self, bias, "bias", weights.length);
    op.norm.out = rows_argument(self, &op, out, "out", WRITE);
    op.norm.x = rows_argument(self, &op, x, "x", READ);
    op.norm.residual = residual_argument(self, &op, residual, op.norm.out);
    require(weights.length && op.norm.x.width % weights.length == 0 &&
                op.norm.out.width == op.norm.x.width,
            "out and x must have one width, a multiple of the weight's");
    return append_operation(self, &op, 0);
}

static const char *run_apply_rope(const Program *self, const Operation *op, int num_rows) {
    self->kernels->apply_rope(&op->rope, num_rows);
    return NULL;
}

static void skip_rope_rows(Operation *op, int count) {
    op->rope.out = skip_rows(op->rope.out, count);
    op->rope.x = skip_rows(op->rope.x, count);
    op->rope.cos_sin = skip_rows(op->rope.cos_sin, count);
}

PyObject *record_apply_rope(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *cos_sin;
    int head_size;
    if (!PyArg_ParseTuple(args, "OOOOi", &counter, &out, &x, &cos_sin, &head_size)) return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_apply_rope, op.skip_rows = skip_rope_rows;
    op.rope.out = rows_argument(self, &op, out, "out", WRITE);
    op.rope.x = rows_argument(self, &op, x, "x", READ);
    op.rope.cos_sin = rows_argument(self, &op, cos_sin, "cos_sin", READ);
    op.rope.head_size = head_size;
    int rotary_size = op.rope.cos_sin.width, width = op.rope.x.width;
    require(rotary_size && rotary_size % 2 == 0 && head_size >= rotary_size &&
                width % head_size == 0 && op.rope.out.width == width,
            "out and x must have one width, of whole heads that cover cos_sin's even width");
    return append_operation(self, &op, 0);
}
