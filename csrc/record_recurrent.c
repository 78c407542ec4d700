/* The operations with a recurrent state. Their `counter` counts runs of tokens, and not rows. */
#include "program.h"

/* Acquires the tuple (slots, runs, request_start_per_token), after all of the operation's rows. */
static States states_argument(Program *self, Operation *op, PyObject *tuple, int64_t slot_size) {
    PyObject *slots, *runs, *starts;
    States states = {0};
    if (PyErr_Occurred() || !PyArg_Parse(tuple, "(OOO)", &slots, &runs, &starts)) return states;
    states.request_start_per_token = indices_argument(self, op, starts, "request_start_per_token");
    op->max_tokens = op->capacity, op->num_slots = INT_MAX;
    states.slots = acquire_rows(&self->buffers, slots, "slots", WRITE, &op->num_slots);
    require(states.slots.width >= slot_size, "a slot is too small for the state");
    Vector numbers = acquire_vector(&self->buffers, runs, "runs", 'i', READ);
    states.runs = numbers.data;
    op->capacity = min_int(op->max_tokens, numbers.length / 4);
    return states;
}

static const char *check_runs(const Operation *op, const StateRun *runs, int num_runs) {
    for (const StateRun *run = runs; run < runs + num_runs; run++) {
        if (run->first_token < 0 || run->num_tokens < 1 ||
            run->num_tokens > op->max_tokens - run->first_token)
            return "a run is outside the batch";
        if (run->source_slot < NO_STATE || run->source_slot >= op->num_slots ||
            !all_below(&run->target_slot, 1, op->num_slots))
            return "a state slot is out of range";
    }
    return NULL;
}

static const char *run_causal_conv1d(const Program *self, const Operation *op, int num_runs) {
    const char *problem = check_runs(op, op->conv.states.runs, num_runs);
    if (!problem) self->kernels->causal_conv1d(&op->conv, num_runs);
    return problem;
}

PyObject *record_causal_conv1d(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *states, *weight, *bias;
    int activation;
    if (!PyArg_ParseTuple(args, "OOOOOOi", &counter, &out, &x, &states, &weight, &bias,
                          &activation))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_causal_conv1d;
    CausalConvOp *conv = &op.conv;
    require(activation >= 0 && !is_gated(activation), "the activation must have no gate");
    *conv = (CausalConvOp){.kernel_size = INT_MAX, .activation = activation};
    conv->out = rows_argument(self, &op, out, "out", WRITE);
    conv->x = rows_argument(self, &op, x, "x", READ);
    conv->weight = acquire_rows(&self->buffers, weight, "weight", READ, &conv->kernel_size);
    int64_t width = conv->x.width;
    conv->bias = floats_argument(self, bias, "bias", width);
    require(conv->kernel_size > 0 && conv->out.width == width && conv->weight.width == width,
            "out, x and weight must have one width");
    conv->states = states_argument(self, &op, states, (conv->kernel_size - 1) * width);
    return append_operation(self, &op, 0);
}

static const char *run_recurrence(const Program *self, const Operation *op, int num_runs) {
    const char *problem = check_runs(op, op->recurrence.states.runs, num_runs);
    if (!problem) self->kernels->recurrence(&op->recurrence, num_runs);
    return problem;
}

PyObject *record_recurrence(Program *self, PyObject *args) {
    PyObject *counter, *out, *queries, *keys, *values, *steps, *betas, *states;
    PyObject *decay_rates, *step_biases, *skip_weights;
    RecurrenceOp scan = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOOOiOOO(ff)", &counter, &out, &queries, &keys, &values,
                          &steps, &betas, &states, &scan.key_size, &decay_rates, &step_biases,
                          &skip_weights, &scan.min_step, &scan.max_step))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_recurrence;
    scan.out = rows_argument(self, &op, out, "out", WRITE);
    scan.queries = rows_argument(self, &op, queries, "queries", READ);
    scan.keys = rows_argument(self, &op, keys, "keys", READ);
    scan.values = rows_argument(self, &op, values, "values", READ);
    scan.steps = rows_argument(self, &op, steps, "steps", READ);
    int num_heads = scan.steps.width, key_width = scan.keys.width;
    scan.decay_rates = floats_argument(self, decay_rates, "decay_rates", num_heads);
    scan.step_biases = floats_argument(self, step_biases, "step_biases", num_heads);
    if (betas != Py_None) scan.betas = rows_argument(self, &op, betas, "betas", READ);
    else scan.skip_weights = floats_argument(self, skip_weights, "skip_weights", num_heads);
    if (PyErr_Occurred() ||
        !require(scan.key_size > 0 && key_width % scan.key_size == 0 &&
                     scan.queries.width == key_width &&
                     num_heads % (key_width / scan.key_size) == 0,
                 "queries and keys must have one width, of heads that the value heads share") ||
        !require(scan.values.width % num_heads == 0 && scan.out.width == scan.values.width &&
                     (betas == Py_None || scan.betas.width == num_heads),
                 "out, values, steps and betas must have the same heads"))
        return NULL;
    scan.value_size = scan.values.width / num_heads;
    scan.states = states_argument(self, &op, states, num_heads * head_state_size(&scan));
    require((uintptr_t)scan.states.slots.data % 64 == 0 && scan.states.slots.stride % 16 == 0,
            "each slot must be aligned to 64 bytes");
    op.recurrence = scan;
    return append_operation(self, &op, 0);
}
