/* The extension module. _kernels.pyi describes it for Python. */
#include "arrays.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"

/* Each is checked once, when it is first asked about. */
static bool is_usable(const Kernels *const *kernels) {
    static enum { UNTRIED, GOOD, BAD } verdicts[8];
    ptrdiff_t index = kernels - all_kernels;
    if (verdicts[index] == UNTRIED && (*kernels)->supported()) {
        const char *kernel = disagreement(*kernels);
        verdicts[index] = kernel ? BAD : GOOD;
        if (kernel)
            PySys_FormatStderr("WARNING: The %s kernels are not used, as their %s is wrong here.\n",
                               (*kernels)->name, kernel);
    }
    return verdicts[index] == GOOD;
}

const Kernels *find_kernels(const char *name) {
    for (const Kernels *const *kernels = all_kernels; *kernels; kernels++)
        if (!strcmp((*kernels)->name, name) && is_usable(kernels)) return *kernels;
    PyErr_Format(PyExc_ValueError, "this CPU has no kernels named '%s'", name);
    return NULL;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = all_kernels; names && *kernels; kernels++) {
        if (!is_usable(kernels)) continue;
        PyObject *name = PyUnicode_FromString((*kernels)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *set_threads(PyObject *module, PyObject *args) {
    (void)module;
    int threads, error;
    if (!PyArg_ParseTuple(args, "i", &threads) ||
        !require(threads >= 1 && threads <= MAX_THREADS, "threads must be 1 to 512"))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = pool_resize(threads);
    Py_END_ALLOW_THREADS
    if (error) return errno = error, PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *finish(Loans *loans) {
    return_loans(loans);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *packed, *weights;
    if (!PyArg_ParseTuple(args, "OO", &packed, &weights)) return NULL;
    Loans loans = {0};
    int outputs = INT_MAX;
    Rows source = borrow_rows(&loans, weights, "weights", READ, &outputs);
    Matrix matrix = borrow_matrix(&loans, packed, source.width, WRITE);
    if (!PyErr_Occurred() &&
        require(matrix.strips == divide_up(outputs, STRIP), "wrong number of strips")) {
        bool finite;
        Py_BEGIN_ALLOW_THREADS
        finite = pack_matrix(&matrix, source, outputs);
        Py_END_ALLOW_THREADS
        if (!finite) PyErr_SetString(PyExc_FloatingPointError, "a weight is NaN or infinite");
    }
    return finish(&loans);
}

/* Rows of logits that lie anywhere, each with its own settings and its own place for results. */
typedef struct {
    const Kernels *kernels;
    Vector *rows, *top_ids;
    float *normalisers;
    const Sampling *sampling;
    int32_t *tokens;
} LogitJob;

static Vector *borrow_vectors(Loans *loans, PyObject *list, int count, const char *name,
                              char format, Access access) {
    if (!require(PyList_Size(list) == count, "every list must have an entry for each result"))
        return NULL;
    Vector *vectors = PyMem_Malloc((count + 1) * sizeof *vectors);
    if (!vectors) return PyErr_NoMemory(), NULL;
    for (int i = 0; i < count; i++)
        vectors[i] = borrow_vector(loans, PyList_GetItem(list, i), name, format, access);
    return vectors;
}

static PyObject *run_logit_job(TaskFunction task, LogitJob *job, int count, Loans *loans) {
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        pool_run(task, job, count);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(job->rows);
    PyMem_Free(job->top_ids);
    return finish(loans);
}

static void rank_row(const void *context, int index) {
    const LogitJob *job = context;
    Vector row = job->rows[index], ids = job->top_ids[index];
    job->normalisers[index] = job->kernels->log_sum_exp(row.data, row.length);
    job->kernels->top_k(ids.data, ids.length, row.data, row.length);
}

static PyObject *rank(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *normalisers, *top_ids, *rows;
    if (!PyArg_ParseTuple(args, "sOO!O!", &name, &normalisers, &PyList_Type, &top_ids,
                          &PyList_Type, &rows))
        return NULL;
    Loans loans = {0};
    LogitJob job = {.kernels = find_kernels(name)};
    Vector out = borrow_vector(&loans, normalisers, "normalisers", 'f', WRITE);
    job.normalisers = out.data;
    job.top_ids = borrow_vectors(&loans, top_ids, out.length, "top_ids", 'i', WRITE);
    job.rows = borrow_vectors(&loans, rows, out.length, "rows", 'f', READ);
    return run_logit_job(rank_row, &job, out.length, &loans);
}

static void sample_row(const void *context, int index) {
    const LogitJob *job = context;
    Vector row = job->rows[index];
    float *scratch = malloc(2 * ((size_t)row.length + 64) * sizeof(float));
    job->tokens[index] =
        scratch ? job->kernels->sample(row.data, row.length, job->sampling + index, scratch) : -1;
    free(scratch);
}

static PyObject *sample(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *tokens, *rows, *settings;
    if (!PyArg_ParseTuple(args, "sOO!O", &name, &tokens, &PyList_Type, &rows, &settings))
        return NULL;
    Loans loans = {0};
    LogitJob job = {.kernels = find_kernels(name)};
    Vector out = borrow_vector(&loans, tokens, "tokens", 'i', WRITE);
    Vector numbers = borrow_vector(&loans, settings, "settings", 'd', READ);
    require(numbers.length * sizeof(double) == out.length * sizeof(Sampling),
            "settings must hold five numbers for each row");
    job.tokens = out.data;
    job.sampling = numbers.data;
    job.rows = borrow_vectors(&loans, rows, out.length, "rows", 'f', READ);
    return run_logit_job(sample_row, &job, out.length, &loans);
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"rank", rank, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *program = module ? PyType_FromSpec(&program_spec) : NULL;
    if (!program || PyModule_AddObjectRef(module, "Program", program) < 0 ||
        PyModule_AddIntMacro(module, STRIP) < 0 ||
        PyModule_AddIntMacro(module, BLOCK_TOKENS) < 0 ||
        PyModule_AddIntMacro(module, HEAD_ALIGN) < 0)
        Py_CLEAR(module);
    Py_XDECREF(program);
    return module;
}
