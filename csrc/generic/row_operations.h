/* Elementwise operations, normalization and RoPE. */

static void multiply_row(const void *context, int row) {
    const MultiplyOp *op = context;
    const float *x = row_at(op->x, row), *gates = row_at(op->gate, row);
    Floats factor = activate(splat(gates[0]), op->activation);
    for (int i = 0, left = op->x.width; left > 0; i += LANES, left -= LANES) {
        if (op->gate.width > 1) factor = activate(load_partial(gates + i, left, 0), op->activation);
        Floats result = load_partial(x + i, left, 0) * factor;
        if (op->residual.data) result += load_partial(row_at(op->residual, row) + i, left, 0);
        store_partial(row_at(op->out, row) + i, result, left);
    }
}

static void multiply(const MultiplyOp *op, int num_rows) {
    pool_run(multiply_row, op, num_rows);
}

#define SOFTCAP_COLUMNS 4096 /* a row is a whole vocabulary, which is work for many tasks */

static void softcap_part(const void *context, int task) {
    const SoftcapOp *op = context;
    int num_parts = ceil_div(op->x.width, SOFTCAP_COLUMNS);
    int first = task % num_parts * SOFTCAP_COLUMNS;
    int left = min_int(SOFTCAP_COLUMNS, op->x.width - first);
    float *x = row_at(op->x, task / num_parts) + first;
    for (int i = 0; left > 0; i += LANES, left -= LANES) {
        Floats values = load_partial(x + i, left, 0);
        Floats decay = exp_nonpositive(absolute(values) * (-2 / op->cap));
        Floats magnitude = op->cap * (1 - decay) / (1 + decay);
        store_partial(x + i, blend(values < 0, -magnitude, magnitude), left);
    }
}

static void softcap(const SoftcapOp *op, int num_rows) {
    pool_run(softcap_part, op, num_rows * ceil_div(op->x.width, SOFTCAP_COLUMNS));
}

static void norm_row(const void *context, int row) {
    const NormOp *op = context;
    int size = op->size;
    for (int first = 0; first < op->x.width; first += size) {
        const float *x = row_at(op->x, row) + first;
        float *out = row_at(op->out, row) + first;
        Floats sums = splat(0), squares = splat(0);
        for (int i = 0; op->bias && i < size; i += LANES) sums += load_partial(x + i, size - i, 0);
        float mean = sum_lanes(sums) / (float)size;
        for (int i = 0; i < size; i += LANES) {
            Floats values = load_partial(x + i, size - i, mean) - mean;
            squares = multiply_add(values, values, squares);
        }
        float inverse = 1 / sqrtf(sum_lanes(squares) / (float)size + op->eps);
        for (int i = 0; i < size; i += LANES) {
            Floats values = (load_partial(x + i, size - i, 0) - mean) * inverse;
            values *= load_partial(op->weight + i, size - i, 0);
            if (op->bias) values += load_partial(op->bias + i, size - i, 0);
            if (op->residual.data)
                values += load_partial(row_at(op->residual, row) + first + i, size - i, 0);
            store_partial(out + i, values, size - i);
        }
    }
}

static void norm(const NormOp *op, int num_rows) { pool_run(norm_row, op, num_rows); }

static void apply_rope_row(const void *context, int row) {
    const RopeOp *op = context;
    const float *cos_sin = row_at(op->cos_sin, row);
    int num_pairs = op->cos_sin.width / 2;
    for (int first = 0; first < op->x.width; first += op->head_size) {
        const float *x = row_at(op->x, row) + first;
        float *out = row_at(op->out, row) + first;
        for (int i = 0; i < num_pairs; i += LANES) {
            int remaining = num_pairs - i;
            Floats cosine = load_partial(cos_sin + i, remaining, 0);
            Floats sine = load_partial(cos_sin + num_pairs + i, remaining, 0);
            Floats low = load_partial(x + i, remaining, 0);
            Floats high = load_partial(x + num_pairs + i, remaining, 0);
            store_partial(out + i, low * cosine - high * sine, remaining);
            store_partial(out + num_pairs + i, high * cosine + low * sine, remaining);
        }
        for (int i = 2 * num_pairs; i < op->head_size; i++) out[i] = x[i];
    }
}

static void apply_rope(const RopeOp *op, int num_rows) {
    pool_run(apply_rope_row, op, num_rows);
}
