/* The Program type, and what all of its operations share. program.h describes it. */
#include "program.h"

#include <stdlib.h>

#include "thread_pool.h"

bool all_below(const int32_t *indices, int count, int limit) {
    bool outside = false;
    for (int i = 0; i < count; i++) outside |= (unsigned)indices[i] >= (unsigned)limit;
    return !outside;
}

Operation begin_operation(Program *self, PyObject *counter) {
    require(!self->running, "the program is running");
    Vector vector = acquire_vector(&self->buffers, counter, "counter", 'i', READ);
    require(vector.length == 1, "counter must hold one integer");
    return (Operation){.counter = vector.data, .capacity = INT_MAX};
}

Rows rows_argument(Program *self, Operation *op, PyObject *array, const char *name, Access access) {
    return acquire_rows(&self->buffers, array, name, access, &op->capacity);
}

const int32_t *indices_argument(Program *self, Operation *op, PyObject *array, const char *name) {
    Vector indices = acquire_vector(&self->buffers, array, name, 'i', READ);
    op->capacity = min_int(op->capacity, indices.length);
    return indices.data;
}

Rows residual_argument(Program *self, Operation *op, PyObject *array, Rows out) {
    if (array == Py_None) return (Rows){0};
    Rows residual = rows_argument(self, op, array, "residual", READ);
    require(residual.width == out.width, "residual must be as wide as out");
    return residual;
}

const float *floats_argument(Program *self, PyObject *array, const char *name, int64_t length) {
    Vector vector = acquire_vector(&self->buffers, array, name, 'f', READ);
    if (!PyErr_Occurred() && vector.length != length)
        PyErr_Format(PyExc_ValueError, "%s must hold %lld numbers", name, (long long)length);
    return vector.data;
}

PyObject *append_operation(Program *self, const Operation *op, size_t scratch_bytes) {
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

/* Consecutive operations that treat each row alone. Those with no rows in this run are skipped. */
typedef struct {
    const Program *program;
    const Operation *first, *end;
    const char *_Atomic *problem;
} FusedRows;

static void run_fused_row(const void *context, int row) {
    const FusedRows *fused = context;
    for (const Operation *op = fused->first; op < fused->end; op++) {
        if (!*op->counter) continue;
        Operation shifted = *op;
        op->skip_rows(&shifted, row);
        const char *problem = op->run(fused->program, &shifted, 1);
        if (problem) *fused->problem = problem;
    }
}

/* Runs a linear layer, those that are joined to it, and the row operations that lead to it. Returns
 * the next operation. */
static const Operation *run_linear_layers(const Program *self, const FusedRows *before) {
    const Operation *op = before->end, *end = self->operations + self->count;
    LinearOp layers[MAX_JOINED_LAYERS];
    int count = 0;
    do {
        layers[count] = op[count].linear;
        if (count) layers[count - 1].next = &layers[count];
    } while (op + ++count < end && op[count].num_joined);
    layers->prepare_row = run_fused_row, layers->prepare_context = before;
    self->kernels->linear(layers, *op->counter, self->scratch);
    return op + count;
}

static const char *run_operations(const Program *self) {
    const Operation *op = self->operations, *end = op + self->count;
    for (const Operation *each = op; each < end; each++)
        if (*each->counter < 0 || *each->counter > each->capacity)
            return "a row count does not fit its arrays";
    const char *_Atomic problem = NULL;
    while (op < end && !problem) {
        const int32_t *counter = op->counter;
        if (!*counter) {
            op++;
            continue;
        }
        FusedRows fused = {self, op, op, &problem};
        while (op < end && (!*op->counter || (op->skip_rows && op->counter == counter))) op++;
        fused.end = op;
        /* A convolution's rows overlap, so none of them is ready until all are. */
        if (op < end && op->is_linear && op->counter == counter &&
            (op == fused.first || op->linear.x.stride >= op->linear.x.width)) {
            op = run_linear_layers(self, &fused);
        } else if (op > fused.first) {
            pool_run(run_fused_row, &fused, *counter);
        } else {
            problem = op->run(self, op, *counter);
            op++;
        }
    }
    return problem;
}

static PyObject *run(Program *self, PyObject *unused) {
    (void)unused;
    if (!require(!self->running, "the program is running")) return NULL;
    self->running = true;
    const char *problem;
    Py_BEGIN_ALLOW_THREADS
    problem = run_operations(self);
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
    release_buffers(&self->buffers);
    PyMem_Free(self->operations);
    free(self->scratch);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define RECORD_METHOD(name) {#name, (PyCFunction)record_##name, METH_VARARGS, NULL},

static PyMethodDef methods[] = {
    FOR_EACH_OPERATION(RECORD_METHOD)
    {"run", (PyCFunction)run, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec program_spec = {
    .name = "berth.inference.executors.cpu._kernels.Program",
    .basicsize = sizeof(Program),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
