/* The Python extension module. _kernels.pyi documents its interface. */
#include "buffers.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "thread_pool.h"

/* Says whether this CPU supports an instruction set and its kernels pass the start-up check,
 * which runs only the first time. */
static bool is_usable(const Kernels *const *kernels) {
    static enum { UNCHECKED, PASSED, FAILED } statuses[8];
    ptrdiff_t index = kernels - instruction_sets;
    if (statuses[index] == UNCHECKED && (*kernels)->is_supported()) {
        const char *faulty = find_faulty_kernel(*kernels);
        statuses[index] = faulty ? FAILED : PASSED;
        if (faulty)
            PySys_FormatStderr("WARNING: The %s kernels failed a check (%s) and are not used.\n",
                               (*kernels)->name, faulty);
    }
    return statuses[index] == PASSED;
}

const Kernels *find_kernels(const char *name) {
    for (const Kernels *const *kernels = instruction_sets; *kernels; kernels++)
        if (!strcmp((*kernels)->name, name) && is_usable(kernels)) return *kernels;
    PyErr_Format(PyExc_ValueError, "this CPU has no kernels named '%s'", name);
    return NULL;
}

static PyObject *list_instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = instruction_sets; names && *kernels; kernels++) {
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

static PyObject *bind_thread(PyObject *module, PyObject *args) {
    (void)module;
    int thread, error;
    const char *mask;
    Py_ssize_t mask_bytes;
    if (!PyArg_ParseTuple(args, "iy#", &thread, &mask, &mask_bytes)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = pool_bind(thread, mask, mask_bytes);
    Py_END_ALLOW_THREADS
    if (error) return errno = error, PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *profile_threads(PyObject *module, PyObject *args) {
    (void)module;
    int enable;
    if (!PyArg_ParseTuple(args, "p", &enable)) return NULL;
    PoolProfile totals = pool_profile(enable);
    return Py_BuildValue("LLdd", (long long)totals.regions, (long long)totals.waiting_phases,
                         totals.region_nanoseconds * 1e-9, totals.task_nanoseconds * 1e-9);
}

static PyObject *release_and_return(BufferSet *buffers) {
    release_buffers(buffers);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *packed, *weights;
    if (!PyArg_ParseTuple(args, "OO", &packed, &weights)) return NULL;
    BufferSet buffers = {0};
    int num_outputs = INT_MAX;
    Rows source = acquire_rows(&buffers, weights, "weights", READ, &num_outputs);
    PackedMatrix matrix = acquire_matrix(&buffers, packed, source.width, WRITE);
    if (require(can_pack(&matrix), "a stored matrix is packed from its terms") &&
        require(matrix.num_panels == ceil_div(num_outputs, PANEL_WIDTH),
                "wrong number of panels")) {
        bool finite;
        Py_BEGIN_ALLOW_THREADS
        finite = pack_matrix(&matrix, source, num_outputs);
        Py_END_ALLOW_THREADS
        if (!finite) PyErr_SetString(PyExc_FloatingPointError, "a weight is NaN or infinite");
    }
    return release_and_return(&buffers);
}

static PyObject *pack_stored(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *packed, *arrays;
    int num_inputs;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyTuple_Type, &packed, &num_inputs, &PyList_Type,
                          &arrays))
        return NULL;
    BufferSet buffers = {0};
    require(num_inputs > 0 && num_inputs <= 1 << 26, "the number of inputs is out of range");
    require(PyList_Size(arrays) == NUM_TERMS, "there must be an entry for each term");
    PackedMatrix matrix = acquire_matrix(&buffers, packed, num_inputs, WRITE);
    const char *terms[NUM_TERMS] = {0};
    for (Term term = 0; term < NUM_TERMS && !PyErr_Occurred(); term++) {
        PyObject *array = PyList_GetItem(arrays, term);
        size_t size = 0, num_groups = (size_t)matrix.num_panels * PANEL_WIDTH * matrix.num_groups;
        if (array != Py_None) terms[term] = acquire_bytes(&buffers, array, "a term", &size);
        require(size == num_groups * term_bytes(&matrix, term), "a term does not fit the scheme");
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        pack_stored_matrix(&matrix, terms);
        Py_END_ALLOW_THREADS
    }
    return release_and_return(&buffers);
}

/* Rows of logits at unrelated addresses, each with its own settings and outputs. */
typedef struct {
    const Kernels *kernels;
    Vector *logits, *top_ids;
    float *logsumexp;
    const RandomSamplingParams *sampling;
    int32_t *tokens;
} LogitsJob;

static Vector *acquire_vectors(BufferSet *buffers, PyObject *list, int count, const char *name,
                               char format, Access access) {
    if (!require(PyList_Size(list) == count, "every list must have an entry for each result"))
        return NULL;
    Vector *vectors = PyMem_Malloc((count + 1) * sizeof *vectors);
    if (!vectors) return PyErr_NoMemory(), NULL;
    for (int i = 0; i < count; i++)
        vectors[i] = acquire_vector(buffers, PyList_GetItem(list, i), name, format, access);
    return vectors;
}

static PyObject *run_logits_job(TaskFunction task, LogitsJob *job, int count, BufferSet *buffers) {
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        pool_run(task, job, count);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(job->logits);
    PyMem_Free(job->top_ids);
    return release_and_return(buffers);
}

static void top_k_row(const void *context, int index) {
    const LogitsJob *job = context;
    Vector row = job->logits[index], ids = job->top_ids[index];
    if (job->logsumexp) job->logsumexp[index] = job->kernels->logsumexp(row.data, row.length);
    job->kernels->top_k(ids.data, ids.length, row.data, row.length);
}

static PyObject *top_k(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *logsumexp, *top_ids, *logits;
    if (!PyArg_ParseTuple(args, "sOO!O!", &name, &logsumexp, &PyList_Type, &top_ids, &PyList_Type,
                          &logits))
        return NULL;
    BufferSet buffers = {0};
    LogitsJob job = {.kernels = find_kernels(name)};
    Vector out = {NULL, (int)PyList_Size(logits)};
    if (logsumexp != Py_None) out = acquire_vector(&buffers, logsumexp, "logsumexp", 'f', WRITE);
    job.logsumexp = out.data;
    job.top_ids = acquire_vectors(&buffers, top_ids, out.length, "top_ids", 'i', WRITE);
    job.logits = acquire_vectors(&buffers, logits, out.length, "logits", 'f', READ);
    return run_logits_job(top_k_row, &job, out.length, &buffers);
}

static void sample_row(const void *context, int index) {
    const LogitsJob *job = context;
    Vector row = job->logits[index];
    float *scratch = malloc(2 * ((size_t)row.length + 64) * sizeof(float));
    job->tokens[index] =
        scratch ? job->kernels->sample(row.data, row.length, job->sampling + index, scratch) : -1;
    free(scratch);
}

static PyObject *sample(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *tokens, *logits, *settings;
    if (!PyArg_ParseTuple(args, "sOO!O", &name, &tokens, &PyList_Type, &logits, &settings))
        return NULL;
    BufferSet buffers = {0};
    LogitsJob job = {.kernels = find_kernels(name)};
    Vector out = acquire_vector(&buffers, tokens, "tokens", 'i', WRITE);
    Vector numbers = acquire_vector(&buffers, settings, "settings", 'd', READ);
    require(numbers.length * sizeof(double) == out.length * sizeof(RandomSamplingParams),
            "settings must hold five numbers for each row");
    job.tokens = out.data;
    job.sampling = numbers.data;
    job.logits = acquire_vectors(&buffers, logits, out.length, "logits", 'f', READ);
    return run_logits_job(sample_row, &job, out.length, &buffers);
}

#define COPY_PART_SIZE 8192 /* logits that one task copies; a multiple of 8 */

typedef struct {
    Rows out;
    Vector *logits, *bitmasks;
    const float *offsets;
} CopyLogitsJob;

static void copy_logits_part(const void *context, int task) {
    const CopyLogitsJob *job = context;
    int num_parts = ceil_div(job->out.width, COPY_PART_SIZE), row = task / num_parts;
    int first = task % num_parts * COPY_PART_SIZE;
    int end = min_int(first + COPY_PART_SIZE, job->out.width);
    const float *logits = job->logits[row].data, offset = job->offsets[row];
    float *out = row_at(job->out, row);
    for (int i = first; i < end; i++) out[i] = logits[i] - offset;
    Vector bitmask = job->bitmasks[row];
    for (int i = first; i < end && i / 8 < bitmask.length; i += 8) {
        int32_t allowed = ((const uint8_t *)bitmask.data)[i / 8];
        if (allowed == 0xff) continue;
        for (int bit = 0; bit < min_int(8, end - i); bit++) /* a branch would be mispredicted */
            out[i + bit] = (float[]){-INFINITY, out[i + bit]}[allowed >> bit & 1];
    }
}

static PyObject *copy_logits(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *out, *logits, *offsets, *bitmasks;
    if (!PyArg_ParseTuple(args, "OO!OO!", &out, &PyList_Type, &logits, &offsets, &PyList_Type,
                          &bitmasks))
        return NULL;
    BufferSet buffers = {0};
    int count = INT_MAX;
    CopyLogitsJob job = {acquire_rows(&buffers, out, "out", WRITE, &count)};
    Vector numbers = acquire_vector(&buffers, offsets, "offsets", 'f', READ);
    require(numbers.length == count, "offsets must hold a number for each row");
    job.offsets = numbers.data;
    job.logits = acquire_vectors(&buffers, logits, count, "logits", 'f', READ);
    job.bitmasks = acquire_vectors(&buffers, bitmasks, count, "bitmasks", 'B', READ);
    for (int row = 0; !PyErr_Occurred() && row < count; row++)
        require(job.logits[row].length == job.out.width, "out must be as wide as logits");
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        pool_run(copy_logits_part, &job, count * ceil_div(job.out.width, COPY_PART_SIZE));
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(job.logits);
    PyMem_Free(job.bitmasks);
    return release_and_return(&buffers);
}

static PyMethodDef functions[] = {
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"bind_thread", bind_thread, METH_VARARGS, NULL},
    {"profile_threads", profile_threads, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"pack_stored", pack_stored, METH_VARARGS, NULL},
    {"copy_logits", copy_logits, METH_VARARGS, NULL},
    {"top_k", top_k, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *program = module ? PyType_FromSpec(&program_spec) : NULL;
    if (!program || PyModule_AddObjectRef(module, "Program", program) < 0 ||
        PyModule_AddIntMacro(module, PANEL_WIDTH) < 0 ||
        PyModule_AddIntMacro(module, BLOCK_SIZE) < 0 ||
        PyModule_AddIntMacro(module, HEAD_ALIGN) < 0 ||
        PyModule_AddIntMacro(module, STATE_ALIGN) < 0)
        Py_CLEAR(module);
    Py_XDECREF(program);
    return module;
}
