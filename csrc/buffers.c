/* buffers.h documents these functions. */
#include "buffers.h"

#include <string.h>

/* This limit keeps the product of an axis and a small constant within an int. */
#define MAX_AXIS (1 << 26)

bool require(bool condition, const char *message) {
    if (PyErr_Occurred()) return false;
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

bool require_head_size(int head_size) {
    return require(head_size > 0 && head_size <= MAX_HEAD_SIZE, "head size must be 1 to 576");
}

static const Py_buffer *acquire_buffer(BufferSet *buffers, PyObject *object, const char *name,
                                       const char *formats, int num_axes, Access access,
                                       bool contiguous) {
    if (PyErr_Occurred()) return NULL;
    Py_buffer *views = PyMem_Realloc(buffers->views, (buffers->count + 1) * sizeof *views);
    if (!views) return PyErr_NoMemory(), NULL;
    buffers->views = views;
    Py_buffer *view = views + buffers->count;
    if (PyObject_GetBuffer(object, view, access == WRITE ? PyBUF_RECORDS : PyBUF_RECORDS_RO) < 0)
        return NULL;
    buffers->count++;

    bool fits = view->ndim == num_axes && strlen(view->format) == 1 &&
                strchr(formats, view->format[0]) && (uintptr_t)view->buf % view->itemsize == 0;
    for (int axis = 0; fits && axis < num_axes; axis++) fits = view->shape[axis] <= MAX_AXIS;
    if (fits && contiguous) fits = PyBuffer_IsContiguous(view, 'C');
    if (fits && !contiguous)
        fits = view->strides[0] % view->itemsize == 0 &&
               (view->shape[1] == 1 || view->strides[1] == view->itemsize);
    if (fits) return view;
    PyErr_Format(PyExc_ValueError, "%s must be a contiguous array with %d axes, of a type in '%s'",
                 name, num_axes, formats);
    return NULL;
}

Vector acquire_vector(BufferSet *buffers, PyObject *object, const char *name, char format,
                      Access access) {
    const Py_buffer *view =
        acquire_buffer(buffers, object, name, (char[]){format, 0}, 1, access, true);
    return view ? (Vector){view->buf, (int)view->shape[0]} : (Vector){0};
}

Rows acquire_rows(BufferSet *buffers, PyObject *object, const char *name, Access access,
                  int *capacity) {
    const Py_buffer *view = acquire_buffer(buffers, object, name, "f", 2, access, false);
    if (!view || !require(view->shape[1] > 0, "rows must not be empty")) return (Rows){0};
    *capacity = min_int(*capacity, (int)view->shape[0]);
    return (Rows){view->buf, view->strides[0] / view->itemsize, (int)view->shape[1]};
}

const char *acquire_bytes(BufferSet *buffers, PyObject *object, const char *name, size_t *size) {
    const Py_buffer *view = acquire_buffer(buffers, object, name, "B", 2, READ, true);
    *size = view ? (size_t)view->len : 0;
    return view ? view->buf : NULL;
}

static bool is_supported_scheme(const Scheme *scheme) {
    if (scheme->code_type > BF16 || scheme->scale_type < F16 || scheme->scale_type > NO_TYPE)
        return false;
    bool has_subgroups = scheme->subgroup_size != 0;
    if (!has_integer_codes(scheme))
        return !(has_subgroups || scheme->zero_point || scheme->has_zero_points ||
                 scheme->has_offsets || scheme->has_levels || scheme->scale_type == QPARAM);
    bool is_signed = scheme->code_type == I8 || scheme->has_levels;
    return scheme->scale_type != NO_TYPE && has_subgroups == (subgroups_per_chunk(scheme) > 0) &&
           (!scheme->has_levels || scheme->code_type == U4) &&
           scheme->zero_point >= 0 && scheme->zero_point <= (is_signed ? 0 : 64) &&
           !(scheme->scale_type == QPARAM &&
             (has_subgroups || scheme->has_offsets || scheme->has_zero_points)) &&
           !(scheme->has_zero_points && (has_subgroups || scheme->has_offsets));
}

static PackedMatrix acquire_stored_matrix(BufferSet *buffers, PyObject *pair, int num_inputs,
                                          Access access) {
    PackedMatrix matrix = {.format = STORED};
    Scheme *scheme = &matrix.scheme;
    PyObject *array, *column_scales = NULL;
    const char *levels;
    Py_ssize_t num_levels;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(pair, "O(iiiiippy#)|O", &array, &scheme->code_type, &scheme->scale_type,
                          &matrix.group_size, &scheme->subgroup_size, &scheme->zero_point,
                          &scheme->has_zero_points, &scheme->has_offsets, &levels, &num_levels,
                          &column_scales))
        return (PackedMatrix){0};
    scheme->has_levels = num_levels == sizeof scheme->levels;
    if (scheme->has_levels) memcpy(scheme->levels, levels, sizeof scheme->levels);
    const Py_buffer *view = acquire_buffer(buffers, array, "matrix", "B", 3, access, true);
    if (!require(is_supported_scheme(scheme) && (scheme->has_levels || !num_levels),
                 "the scheme is not supported") ||
        !require(matrix.group_size > 0 && matrix.group_size % CHUNK == 0 &&
                     matrix.group_size <= MAX_AXIS && (uintptr_t)view->buf % 4 == 0 &&
                     (size_t)view->shape[2] == group_bytes(&matrix),
                 "the matrix was packed for another scheme") ||
        !require(view->shape[1] == ceil_div(num_inputs, matrix.group_size),
                 "the matrix was packed for another number of inputs"))
        return (PackedMatrix){0};
    matrix.data = view->buf;
    matrix.num_panels = (int)view->shape[0], matrix.num_groups = (int)view->shape[1];
    if (column_scales) {
        Vector scales = acquire_vector(buffers, column_scales, "column_scales", 'f', READ);
        require(has_integer_codes(scheme) && scales.length == padded_inputs(&matrix),
                "column scales need integer codes, and there must be one for each padded input");
        matrix.column_scales = scales.data;
    }
    return matrix;
}

PackedMatrix acquire_matrix(BufferSet *buffers, PyObject *object, int num_inputs, Access access) {
    if (PyTuple_Check(object)) return acquire_stored_matrix(buffers, object, num_inputs, access);
    const Py_buffer *view = acquire_buffer(buffers, object, "matrix", "f", 3, access, true);
    if (!view) return (PackedMatrix){0};
    int group_size = (int)view->shape[2] / PANEL_WIDTH;
    PackedMatrix matrix = {view->buf, (int)view->shape[0], (int)view->shape[1], group_size};
    if (require(view->shape[2] % PANEL_WIDTH == 0 && group_size > 0 && group_size % CHUNK == 0,
                "a matrix's group size must be a multiple of 32"))
        require(matrix.num_groups == ceil_div(num_inputs, matrix.group_size),
                "the matrix was packed for another number of inputs");
    return matrix;
}

KVCache acquire_cache(BufferSet *buffers, PyObject *object, int head_size) {
    const Py_buffer *view = acquire_buffer(buffers, object, "cache", "bef", 4, WRITE, true);
    if (!view || !require_head_size(head_size)) return (KVCache){0};
    CacheType type = view->itemsize == 1   ? CACHE_INT8
                     : view->itemsize == 2 ? CACHE_FLOAT16
                                           : CACHE_FLOAT32;
    KVCache cache = {view->buf, (int)view->shape[0], (int)view->shape[1],
                     head_size, pad_head(head_size), type, view->shape[2] == 1};
    require(type != CACHE_INT8 || (uintptr_t)view->buf % sizeof(float) == 0,
            "an int8 cache must be aligned for its scales");
    require(cache.num_heads > 0 && cache.num_blocks > 0 && view->shape[2] == 2 - cache.is_latent &&
                (size_t)(view->shape[3] * view->itemsize) == values_bytes(&cache),
            "the cache's shape does not match the head size");
    return cache;
}

void release_buffers(BufferSet *buffers) {
    for (size_t i = 0; i < buffers->count; i++) PyBuffer_Release(buffers->views + i);
    PyMem_Free(buffers->views);
    *buffers = (BufferSet){0};
}
