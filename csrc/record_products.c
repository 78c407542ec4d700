/* The operations that multiply by packed matrices. */
#include "program.h"

/* A layer's weights, as Python gives them. `up` and `bias` may be None. */
typedef struct {
    PyObject *matrix, *up, *bias;
    int activation;
} LayerArguments;

/* Acquires the weights of a layer with `num_experts` matrices of the given size. */
static LinearOp layer_argument(Program *self, LayerArguments layer, int in_features,
                               int out_features, int num_experts) {
    LinearOp linear = {.out.width = out_features, .x.width = in_features,
                       .activation = layer.activation};
    bool has_up = layer.up != Py_None;
    require(layer.activation >= 0 && layer.activation < NUM_ACTIVATIONS, "the activation is unknown");
    require(is_gated(layer.activation) == has_up, "up must be given if the activation is gated");
    linear.matrix = acquire_matrix(&self->buffers, layer.matrix, in_features, READ);
    if (has_up) linear.up = acquire_matrix(&self->buffers, layer.up, in_features, READ);
    int64_t num_panels = (int64_t)num_experts * ceil_div(out_features, PANEL_WIDTH);
    require(linear.matrix.num_panels == num_panels && linear.up.num_panels == has_up * num_panels,
            "the matrix was packed for another number of outputs");
    if (layer.bias != Py_None)
        linear.bias =
            floats_argument(self, layer.bias, "bias", (1 + has_up) * num_panels * PANEL_WIDTH);
    return linear;
}

static bool overlap(Rows a, Rows b) {
    return a.data && b.data && a.data < b.data + b.width && b.data < a.data + a.width;
}

/* Says whether a layer reads the same rows as an earlier one, and neither needs the other. */
static bool can_join(const Operation *earlier, const Operation *op) {
    const LinearOp *a = &earlier->linear, *b = &op->linear;
    return earlier->is_linear && earlier->counter == op->counter && a->x.data == b->x.data &&
           a->x.width == b->x.width && a->x.stride == b->x.stride && !overlap(a->out, b->x) &&
           !overlap(a->out, b->out) && !overlap(a->out, b->residual) &&
           !overlap(a->residual, b->out);
}

/* Joins a layer to the previous ones if it can. Returns the scratch bytes of all that are joined. */
static size_t join_layers(const Program *self, Operation *op) {
    size_t own_bytes = linear_scratch_bytes(&op->linear, op->capacity), bytes = own_bytes;
    int count = self->count ? self->operations[self->count - 1].num_joined + 1 : 0;
    if (count == MAX_JOINED_LAYERS) return own_bytes;
    for (int i = 1; i <= count; i++) {
        const Operation *earlier = &self->operations[self->count - i];
        if (!can_join(earlier, op)) return own_bytes;
        bytes += linear_scratch_bytes(&earlier->linear, op->capacity);
    }
    op->num_joined = count;
    return bytes;
}

PyObject *record_linear(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *residual;
    LayerArguments layer = {.up = Py_None};
    if (!PyArg_ParseTuple(args, "OOOOOOi|O", &counter, &out, &x, &layer.matrix, &layer.bias,
                          &residual, &layer.activation, &layer.up))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.is_linear = true; /* so `run_linear_layers` in program.c runs it */
    Rows outputs = rows_argument(self, &op, out, "out", WRITE);
    Rows inputs = rows_argument(self, &op, x, "x", READ);
    op.linear = layer_argument(self, layer, inputs.width, outputs.width, 1);
    op.linear.out = outputs, op.linear.x = inputs;
    op.linear.residual = residual_argument(self, &op, residual, outputs);
    return append_operation(self, &op, join_layers(self, &op));
}

static const char *run_linear_per_head(const Program *self, const Operation *op, int num_rows) {
    linear_per_head(self->kernels, &op->per_head, num_rows, self->scratch);
    return NULL;
}

PyObject *record_linear_per_head(Program *self, PyObject *args) {
    PyObject *counter, *out, *x;
    LayerArguments layer;
    int num_heads;
    if (!PyArg_ParseTuple(args, "OOO(OOOi)i", &counter, &out, &x, &layer.matrix, &layer.up,
                          &layer.bias, &layer.activation, &num_heads))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_linear_per_head;
    Rows outputs = op.per_head.out = rows_argument(self, &op, out, "out", WRITE);
    Rows inputs = op.per_head.x = rows_argument(self, &op, x, "x", READ);
    if (!require(num_heads > 0 && inputs.width % num_heads == 0 && outputs.width % num_heads == 0,
                 "out and x must each be whole heads"))
        return NULL;
    op.per_head.linear =
        layer_argument(self, layer, inputs.width / num_heads, outputs.width / num_heads, num_heads);
    return append_operation(self, &op, per_head_scratch_bytes(&op.per_head));
}

static const char *run_fused_moe(const Program *self, const Operation *op, int num_rows) {
    fused_moe(self->kernels, &op->moe, num_rows, self->scratch);
    return NULL;
}

PyObject *record_fused_moe(Program *self, PyObject *args) {
    PyObject *counter, *out, *x, *router_logits, *residual, *selection_bias, *scales;
    LayerArguments up, down;
    Routing routing;
    int inner_size;
    if (!PyArg_ParseTuple(args, "OOOOO(OOOi)(OOOi)i(iiippfOO)", &counter, &out, &x, &router_logits,
                          &residual, &up.matrix, &up.up, &up.bias, &up.activation, &down.matrix,
                          &down.up, &down.bias, &down.activation, &inner_size, &routing.top_k,
                          &routing.num_groups, &routing.top_k_groups, &routing.uses_sigmoid,
                          &routing.renormalize, &routing.renormalize_eps, &selection_bias,
                          &scales) ||
        !require(inner_size > 0 && inner_size <= 1 << 26, "an expert's width is out of range"))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_fused_moe;
    MoEOp *moe = &op.moe;
    moe->out = rows_argument(self, &op, out, "out", WRITE);
    moe->x = rows_argument(self, &op, x, "x", READ);
    moe->router_logits = rows_argument(self, &op, router_logits, "router_logits", READ);
    moe->residual = residual_argument(self, &op, residual, moe->out);
    int num_experts = moe->router_logits.width, num_groups = routing.num_groups;
    moe->up = layer_argument(self, up, moe->x.width, inner_size, num_experts);
    moe->down = layer_argument(self, down, inner_size, moe->out.width, num_experts);
    routing.selection_bias = floats_argument(self, selection_bias, "selection_bias", num_experts);
    routing.scales = floats_argument(self, scales, "scales", num_experts);
    moe->routing = routing;
    if (!require(num_groups > 0 && num_groups <= 4096 && num_experts % num_groups == 0 &&
                     routing.top_k_groups > 0 && routing.top_k_groups <= num_groups,
                 "the experts must form equal groups, of which some are chosen") ||
        !require(routing.top_k > 0 &&
                     routing.top_k <= num_experts / num_groups * routing.top_k_groups,
                 "top_k must be from 1 to the number of experts in the chosen groups"))
        return NULL;
    op.capacity = min_int(op.capacity, INT_MAX / routing.top_k);
    return append_operation(self, &op, moe_scratch_bytes(moe, op.capacity));
}
