/* Checks Python buffers and turns them into kernel arguments. Each `acquire_*` function does
 * nothing once an exception is set, so a caller needs to check only once, at the end. */
#ifndef BERTH_BUFFERS_H
#define BERTH_BUFFERS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

/* Python buffers that stay alive, at the same addresses, until `release_buffers`. */
typedef struct {
    Py_buffer *views;
    size_t count;
} BufferSet;

typedef struct {
    void *data;
    int length;
} Vector;

typedef enum { READ, WRITE } Access;

/* Raises ValueError unless `condition` holds. Returns true if no exception is set. */
bool require(bool condition, const char *message);

/* Like `require`, for a head size that the attention kernels support. */
bool require_head_size(int head_size);

/* Acquires a contiguous vector whose struct format is `format`: 'f', 'd' or 'i'. */
Vector acquire_vector(BufferSet *, PyObject *, const char *name, char format, Access);

/* Acquires a float32 matrix with contiguous rows, and lowers `*capacity` to its row count. */
Rows acquire_rows(BufferSet *, PyObject *, const char *name, Access, int *capacity);

/* Acquires the bytes of a contiguous array, and sets `*size` to their number. */
const char *acquire_bytes(BufferSet *, PyObject *, const char *name, size_t *size);

/* Acquires packed weights for `num_inputs` inputs, as [panels][groups][one group]. A FLOAT32
 * matrix is a float32 array. A STORED one is a tuple of a uint8 array, its scheme, and perhaps its
 * column scales. */
PackedMatrix acquire_matrix(BufferSet *, PyObject *, int num_inputs, Access);

/* Acquires a float16 or float32 array [heads][blocks][2][BLOCK_SIZE * padded head]. A latent
 * cache has 1 in place of 2. */
KVCache acquire_cache(BufferSet *, PyObject *, int head_size);

void release_buffers(BufferSet *);

/* Returns the named instruction set's kernels, or NULL with an exception set. */
const Kernels *find_kernels(const char *name);

extern PyType_Spec program_spec;

#endif
