/* The Program type, and what all of its operations share. program.h describes it. */
#include "program.h"

#include <stdlib.h>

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

static PyObject *run(Program *self, PyObject *unused) {
    (void)unused;
    if (!require(!self->running, "the program is running")) return NULL;
    self->running = true;
    const char *problem = NULL;
    Py_BEGIN_ALLOW_THREADS
    for (const Operation *op = self->operations; !problem && op < self->operations + self->count;
         op++) {
        int num_rows = *op->counter;
        if (num_rows < 0 || num_rows > op->capacity)
            problem = "a row count does not fit its arrays";
        else if (num_rows) problem = op->run(self, op, num_rows);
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
