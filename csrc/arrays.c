#include "arrays.h"

#include <string.h>

/* Keeps products of an axis and a small constant inside an int. */
#define MAX_AXIS (1 << 26)

bool require(bool condition, const char *message) {
    if (PyErr_Occurred()) return false;
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static const Py_buffer *borrow(Loans *loans, PyObject *object, const char *name,
                               const char *formats, int axes, Access access, bool contiguous) {
    if (PyErr_Occurred()) return NULL;
    Py_buffer *views = PyMem_Realloc(loans->views, (loans->count + 1) * sizeof *views);
    if (!views) return PyErr_NoMemory(), NULL;
    loans->views = views;
    Py_buffer *view = views + loans->count;
    if (PyObject_GetBuffer(object, view, access == WRITE ? PyBUF_RECORDS : PyBUF_RECORDS_RO) < 0)
        return NULL;
    loans->count++;

    bool fits = view->ndim == axes && strlen(view->format) == 1 &&
                strchr(formats, view->format[0]) && (uintptr_t)view->buf % view->itemsize == 0;
    for (int axis = 0; fits && axis < axes; axis++) fits = view->shape[axis] <= MAX_AXIS;
    if (fits && contiguous) fits = PyBuffer_IsContiguous(view, 'C');
    if (fits && !contiguous)
        fits = view->strides[0] % view->itemsize == 0 &&
               (view->shape[1] == 1 || view->strides[1] == view->itemsize);
    if (fits) return view;
    PyErr_Format(PyExc_ValueError, "%s must be a contiguous array with %d axes, of a type in '%s'",
                 name, axes, formats);
    return NULL;
}

Vector borrow_vector(Loans *loans, PyObject *object, const char *name, char format,
                     Access access) {
    const Py_buffer *view = borrow(loans, object, name, (char[]){format, 0}, 1, access, true);
    return view ? (Vector){view->buf, (int)view->shape[0]} : (Vector){0};
}

Rows borrow_rows(Loans *loans, PyObject *object, const char *name, Access access, int *capacity) {
    const Py_buffer *view = borrow(loans, object, name, "f", 2, access, false);
    if (!view || !require(view->shape[1] > 0, "rows must not be empty")) return (Rows){0};
    *capacity = smaller(*capacity, (int)view->shape[0]);
    return (Rows){view->buf, view->strides[0] / view->itemsize, (int)view->shape[1]};
}

Matrix borrow_matrix(Loans *loans, PyObject *object, int inputs, Access access) {
    const Py_buffer *view = borrow(loans, object, "matrix", "bBf", 3, access, true);
    if (!view) return (Matrix){0};
    Format format = view->format[0] == 'B' ? INT4 : view->format[0] == 'b' ? INT8 : FLOAT32;
    int column = (int)view->shape[2] / STRIP;
    int group = format == INT4 ? (column - 2) * 2 : format == INT8 ? column - 2 : column;
    Matrix matrix = {view->buf, (int)view->shape[0], (int)view->shape[1], group, format};
    if (require(view->shape[2] % STRIP == 0 && matrix.group > 0 && matrix.group % CHUNK == 0 &&
                    matrix.group <= MAX_GROUP && (uintptr_t)view->buf % 2 == 0,
                "a matrix's group size must be a multiple of 32, up to 512"))
        require(matrix.groups == divide_up(inputs, matrix.group),
                "the matrix was packed for another number of inputs");
    return matrix;
}

Cache borrow_cache(Loans *loans, PyObject *object, int head_size) {
    const Py_buffer *view = borrow(loans, object, "cache", "ef", 4, WRITE, true);
    if (!view || !require(head_size > 0 && head_size <= MAX_HEAD, "head size must be 1 to 256"))
        return (Cache){0};
    Cache cache = {view->buf, (int)view->shape[0], (int)view->shape[1], head_size,
                   pad_head(head_size), view->itemsize == 2};
    require(cache.heads > 0 && cache.blocks > 0 && view->shape[2] == 2 &&
                view->shape[3] == BLOCK_TOKENS * cache.padded_head,
            "the cache's shape does not match the head size");
    return cache;
}

void return_loans(Loans *loans) {
    for (size_t i = 0; i < loans->count; i++) PyBuffer_Release(loans->views + i);
    PyMem_Free(loans->views);
    *loans = (Loans){0};
}
