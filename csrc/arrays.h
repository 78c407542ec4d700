/* Python buffers, checked and turned into the kernels' arguments.
 * Each `borrow_*` does nothing once an exception is set, so callers check once, at the end. */
#ifndef BERTH_ARRAYS_H
#define BERTH_ARRAYS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

/* Buffers that stay alive and in place until `return_loans`. */
typedef struct {
    Py_buffer *views;
    size_t count;
} Loans;

typedef struct {
    void *data;
    int length;
} Vector;

typedef enum { READ, WRITE } Access;

/* Sets ValueError unless `condition` holds. True if no exception is set. */
bool require(bool condition, const char *message);

/* A contiguous vector whose struct format is `format`: 'f', 'd' or 'i'. */
Vector borrow_vector(Loans *, PyObject *, const char *name, char format, Access);

/* A float32 matrix with contiguous rows. Lowers `*capacity` to its number of rows. */
Rows borrow_rows(Loans *, PyObject *, const char *name, Access, int *capacity);

/* An int8, uint8 (for int4) or float32 array [strips][groups][one group], which must fit `inputs` columns. */
Matrix borrow_matrix(Loans *, PyObject *, int inputs, Access);

/* A float16 or float32 array [heads][blocks][2][BLOCK_TOKENS * padded head]. */
Cache borrow_cache(Loans *, PyObject *, int head_size);

void return_loans(Loans *);

/* The named instruction set's kernels, or NULL with an exception. */
const Kernels *find_kernels(const char *name);

extern PyType_Spec program_spec;

#endif
