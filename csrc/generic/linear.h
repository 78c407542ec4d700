/* Linear layers. For an M x K input times K x N weights:
 *
 *   a band is BAND_ROWS of M,
 *   a panel is PANEL_WIDTH of N,
 *   a chunk is CHUNK of K (it is unrelated to a prefill chunk),
 *   a group is the chunks that share one quantization scale,
 *   a slab is SLAB_CHUNKS chunks, which a stored matrix decodes at once,
 *   a tile is the part of a band and a panel whose accumulators fit in registers.
 *
 * The input is first packed, band by band, in the form that the matrix's format multiplies. A task
 * is one panel times one band. It reads the panel once, and keeps its float accumulators in the L1
 * cache. */

#define PREFETCH_BYTES 4096
/* A tile with few rows has enough registers to span a whole panel. */
#define PANEL_VECTORS (PANEL_WIDTH / LANES)
#define IS_WIDE(num_rows) ((num_rows) * PANEL_VECTORS <= 8 && (num_rows) <= 2)
#define TILE_VECTORS(num_rows) (IS_WIDE(num_rows) ? PANEL_VECTORS : LINEAR_VECTORS)

/* The product of `x` and one matrix. `inputs` is scratch memory for the packed rows of `x`. */
typedef struct {
    const PackedMatrix *matrix;
    Rows x;
    int num_rows;
    char *inputs;
} Product;

INLINE int band_height(const Product *product, int band) {
    return min_int(BAND_ROWS, product->num_rows - band * BAND_ROWS);
}

#include "converted_product.h"
#include "stored_product.h"

/* How one kind of matrix is multiplied. `multiply` adds to [band's rows][PANEL_WIDTH] floats. */
typedef struct {
    void (*pack_inputs)(const Product *, int row);
    void (*multiply)(const Product *, int panel, int band, float *accumulators);
} ProductKernel;

INLINE ProductKernel choose_product_kernel(const PackedMatrix *matrix) {
    if (matrix->format == FLOAT32) return (ProductKernel){pack_float_inputs, multiply_float32};
    if (matrix->format == INT8) return (ProductKernel){pack_short_inputs, multiply_int8};
    if (matrix->format == INT4) return (ProductKernel){pack_short_inputs, multiply_int4};
    if (has_integer_codes(&matrix->scheme))
        return (ProductKernel){pack_byte_inputs, multiply_integer_codes};
    return (ProductKernel){pack_float_inputs, multiply_float_codes};
}

/* A gated layer has a second product, with `up`. Two matrices of one format share their inputs. */
typedef struct {
    const LinearOp *op;
    int num_products, num_panels;
    Product products[2];
    ProductKernel kernels[2];
} LinearJob;

INLINE bool have_one_format(const PackedMatrix *a, const PackedMatrix *b) {
    return a->format == b->format && a->group_size == b->group_size &&
           !memcmp(&a->scheme, &b->scheme, sizeof a->scheme);
}

INLINE LinearJob plan_products(const LinearOp *op, int num_rows, char *scratch) {
    LinearJob job = {op, .num_products = 1, .num_panels = ceil_div(op->out.width, PANEL_WIDTH)};
    job.products[0] = (Product){&op->matrix, op->x, num_rows, scratch};
    job.kernels[0] = choose_product_kernel(&op->matrix);
    if (is_gated(op->activation)) {
        if (!have_one_format(&op->matrix, &op->up)) scratch += input_bytes(&op->matrix, num_rows);
        job.products[job.num_products] = (Product){&op->up, op->x, num_rows, scratch};
        job.kernels[job.num_products++] = choose_product_kernel(&op->up);
    }
    return job;
}

static void pack_input_row(const void *context, int row) {
    const LinearJob *job = context;
    for (int i = 0; i < job->num_products; i++)
        if (!i || job->products[i].inputs != job->products[0].inputs)
            job->kernels[i].pack_inputs(&job->products[i], row);
}

typedef struct {
    _Alignas(64) float sums[2][BAND_ROWS * PANEL_WIDTH];
} BandSums;

/* With experts, `panel` counts the panels of all of them. */
static void multiply_band(BandSums *out, const LinearJob *job, int panel, int band) {
    int height = band_height(job->products, band);
    for (int i = 0; i < job->num_products; i++) {
        for (int j = 0; j < height * PANEL_WIDTH; j += LANES) store(out->sums[i] + j, splat(0));
        job->kernels[i].multiply(&job->products[i], panel, band, out->sums[i]);
    }
}

/* Applies the bias, the activation and any residual to one row of a panel's sums. */
static void finish_row(float *out, const float *residual, const LinearJob *job, int panel,
                       const BandSums *band, int band_row) {
    const LinearOp *op = job->op;
    int first = panel % job->num_panels * PANEL_WIDTH;
    int count = min_int(PANEL_WIDTH, op->out.width - first);
    for (int i = 0; i < count; i += LANES) {
        size_t bias_index = (size_t)panel * PANEL_WIDTH + i;
        Floats result = load(band->sums[0] + band_row * PANEL_WIDTH + i);
        if (op->bias) result += load(op->bias + bias_index);
        if (is_gated(op->activation)) {
            Floats up = load(band->sums[1] + band_row * PANEL_WIDTH + i);
            if (op->bias) up += load(op->bias + op->matrix.num_panels * PANEL_WIDTH + bias_index);
            result = activate_gated(result, up, op->activation);
        } else {
            result = activate(result, op->activation);
        }
        if (residual) result += load_partial(residual + first + i, count - i, 0);
        store_partial(out + first + i, result, count - i);
    }
}

static void linear_task(const void *context, int task) {
    const LinearJob *job = context;
    const LinearOp *op = job->op;
    int num_bands = ceil_div(job->products->num_rows, BAND_ROWS);
    int panel = task / num_bands, band = task % num_bands;
    BandSums sums;
    multiply_band(&sums, job, panel, band);
    for (int i = 0, row = band * BAND_ROWS; i < band_height(job->products, band); i++, row++) {
        const float *residual = op->residual.data ? row_at(op->residual, row) : NULL;
        finish_row(row_at(op->out, row), residual, job, panel, &sums, i);
    }
}

static void linear(const LinearOp *op, int num_rows, void *scratch) {
    LinearJob job = plan_products(op, num_rows, scratch);
    for_each_row(pack_input_row, &job, num_rows);
    pool_run(linear_task, &job, job.num_panels * ceil_div(num_rows, BAND_ROWS));
}

/* In a grouped product, each band is a product of its own, with its own part of `scratch`. */
typedef struct {
    const GroupedLinearOp *op;
    char *scratch;
    int num_panels; /* for each expert */
} GroupedJob;

INLINE LinearJob plan_band(const GroupedJob *job, const Band *band) {
    const LinearOp *op = job->op->linear;
    char *scratch = job->scratch + linear_scratch_bytes(op, band->first_row);
    return plan_products(op, band->num_rows, scratch);
}

static void pack_grouped_row(const void *context, int row) {
    const GroupedJob *job = context;
    const Band *band = job->op->bands;
    while (row >= band->first_row + band->num_rows) band++;
    LinearJob own = plan_band(job, band);
    /* With a stride of 0, the row is found at its own address whatever its index. */
    own.products[0].x = own.products[1].x = (Rows){job->op->rows[row].x, 0, own.op->x.width};
    pack_input_row(&own, row - band->first_row);
}

static void grouped_task(const void *context, int task) {
    const GroupedJob *job = context;
    const Band *band = job->op->bands + task / job->num_panels;
    int panel = band->expert * job->num_panels + task % job->num_panels;
    LinearJob own = plan_band(job, band);
    BandSums sums;
    multiply_band(&sums, &own, panel, 0);
    for (int i = 0; i < band->num_rows; i++)
        finish_row(job->op->rows[band->first_row + i].out, NULL, &own, panel, &sums, i);
}

static void grouped_linear(const GroupedLinearOp *op, void *scratch) {
    GroupedJob job = {op, scratch, ceil_div(op->linear->out.width, PANEL_WIDTH)};
    const Band *last = op->bands + op->num_bands - 1;
    for_each_row(pack_grouped_row, &job, last->first_row + last->num_rows);
    pool_run(grouped_task, &job, op->num_bands * job.num_panels);
}
