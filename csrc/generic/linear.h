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

#include "float_product.h"
#include "stored_product.h"

/* How one kind of matrix is multiplied. `multiply` adds to [band's rows][PANEL_WIDTH] floats. */
typedef struct {
    void (*pack_inputs)(const Product *, int row);
    void (*multiply)(const Product *, int panel, int band, float *accumulators);
} ProductKernel;

INLINE ProductKernel choose_product_kernel(const PackedMatrix *matrix) {
    if (matrix->format == FLOAT32) return (ProductKernel){pack_float_inputs, multiply_float32};
    if (has_integer_codes(&matrix->scheme))
        return (ProductKernel){pack_byte_inputs, multiply_integer_codes};
    return (ProductKernel){pack_float_inputs, multiply_float_codes};
}

/* A gated layer has a second product, with `up`. Two matrices of one format share their inputs. */
typedef struct {
    const LinearOp *op;
    int num_products, num_panels; /* the panels are those of one expert */
    int first_panel;              /* the expert's first */
    Rows out;
    Product products[2];
    ProductKernel kernels[2];
} LinearJob;

INLINE bool have_one_format(const PackedMatrix *a, const PackedMatrix *b) {
    return a->format == b->format && a->group_size == b->group_size &&
           a->column_scales == b->column_scales && !memcmp(&a->scheme, &b->scheme, sizeof a->scheme);
}

INLINE LinearJob plan_products(const LinearOp *op, int num_rows, char *scratch) {
    LinearJob job = {op, .num_products = 1, .num_panels = ceil_div(op->out.width, PANEL_WIDTH)};
    job.out = op->out;
    job.products[0] = (Product){&op->matrix, op->x, num_rows, scratch};
    job.kernels[0] = choose_product_kernel(&op->matrix);
    if (is_gated(op->activation)) {
        if (!have_one_format(&op->matrix, &op->up)) scratch += input_bytes(&op->matrix, num_rows);
        job.products[job.num_products] = (Product){&op->up, op->x, num_rows, scratch};
        job.kernels[job.num_products++] = choose_product_kernel(&op->up);
    }
    return job;
}

static void pack_input_row(const LinearJob *job, int row) {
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

static void linear_task(const LinearJob *job, int task) {
    const LinearOp *op = job->op;
    int num_bands = ceil_div(job->products->num_rows, BAND_ROWS);
    int panel = job->first_panel + task / num_bands, band = task % num_bands;
    BandSums sums;
    multiply_band(&sums, job, panel, band);
    for (int i = 0, row = band * BAND_ROWS; i < band_height(job->products, band); i++, row++) {
        const float *residual = op->residual.data ? row_at(op->residual, row) : NULL;
        finish_row(row_at(job->out, row), residual, job, panel, &sums, i);
    }
}

/* The layers that read one x. Their tasks are numbered through, one layer after another. */
typedef struct {
    LinearJob jobs[MAX_JOINED_LAYERS];
    int num_jobs, num_bands;
} JoinedJobs;

static void pack_joined_row(const void *context, int row) {
    const JoinedJobs *joined = context;
    const LinearJob *first = joined->jobs;
    if (first->op->prepare_row) first->op->prepare_row(first->op->prepare_context, row);
    for (const LinearJob *job = first; job < first + joined->num_jobs; job++)
        if (job == first || job->products->inputs != first->products->inputs)
            pack_input_row(job, row);
}

/* Returns a task's layer, and changes `task` to its number within that layer. */
INLINE const LinearJob *find_job(const JoinedJobs *joined, int *task) {
    const LinearJob *job = joined->jobs;
    while (*task >= job->num_panels * joined->num_bands)
        *task -= job++->num_panels * joined->num_bands;
    return job;
}

static void joined_task(const void *context, int task) {
    const LinearJob *job = find_job(context, &task);
    linear_task(job, task);
}

static const char *find_panel(const void *context, int task) {
    const JoinedJobs *joined = context;
    const LinearJob *job = find_job(joined, &task);
    return group_at(&job->op->matrix, task / joined->num_bands, 0);
}

static void linear(const LinearOp *first, int num_rows, void *scratch) {
    JoinedJobs joined = {.num_bands = ceil_div(num_rows, BAND_ROWS)};
    int num_panels = 0;
    char *inputs = scratch;
    for (const LinearOp *op = first; op; op = op->next) {
        bool shares_inputs =
            !is_gated(op->activation) && have_one_format(&op->matrix, &first->matrix);
        LinearJob *job = &joined.jobs[joined.num_jobs++];
        *job = plan_products(op, num_rows, shares_inputs ? scratch : inputs);
        inputs += linear_scratch_bytes(op, num_rows);
        num_panels += job->num_panels;
    }
    Phase phases[] = {{pack_joined_row, &joined, num_rows},
                      {joined_task, &joined, num_panels * joined.num_bands, true, find_panel}};
    pool_run_phases(phases, 2);
}

INLINE LinearJob plan_expert(const ExpertProduct *product) {
    LinearJob job = plan_products(product->linear, product->num_rows, product->inputs);
    job.first_panel = product->expert * job.num_panels;
    job.out = product->out;
    return job;
}

/* Copies the rounded inputs of a product of one row to a row of a larger product. */
static void copy_byte_inputs(const Product *product, int row, const char *packed) {
    int num_slabs = ceil_div(count_chunks(product->matrix), SLAB_CHUNKS);
    int height = band_height(product, row / BAND_ROWS), band_row = row % BAND_ROWS;
    ByteInputs *out = (ByteInputs *)product->inputs + (size_t)(row - band_row) * num_slabs;
    for (int slab = 0; slab < num_slabs; slab++)
        out[(size_t)slab * height + band_row] = ((const ByteInputs *)packed)[slab];
}

static void pack_expert_row(const ExpertProduct *expert, int row, float *x, const char *packed) {
    LinearJob job = plan_expert(expert);
    for (int i = 0; i < job.num_products; i++) {
        Product *product = &job.products[i];
        if (i && product->inputs == job.products->inputs) break;
        /* With a stride of 0, the row is found at its own address whatever its index. */
        product->x = (Rows){x, 0, product->x.width};
        if (packed && job.kernels[i].pack_inputs == pack_byte_inputs)
            copy_byte_inputs(product, row, packed + i * input_bytes(&job.op->matrix, 1));
        else job.kernels[i].pack_inputs(product, row);
    }
}

static void run_expert_tasks(const ExpertProduct *product, int first, int count) {
    LinearJob job = plan_expert(product);
    for (int task = first; task < first + count; task++) linear_task(&job, task);
}
