/* Mixtures of experts, and other layers with a matrix for each group of rows.
 *
 * A choice is one row's use of one expert. The choices are sorted by expert, and computed in
 * passes of up to PASS_ROWS. A pass is one parallel region with no barrier in it: each task waits
 * only for the earlier tasks of its own expert. A row's results are added in order of expert, so
 * its sum never depends on its batch. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "thread_pool.h"

#define PASS_ROWS 256   /* bounds the scratch memory; in a step, no expert has more rows */
#define MIN_TASK_BYTES (48 << 10)
#define SUM_COLUMNS 256 /* output columns that one task adds up */

typedef struct {
    int row, expert;
    float weight;
} Choice;

/* One expert's choices in a pass. They are consecutive. */
typedef struct {
    _Alignas(64) atomic_int num_done; /* the expert's finished tasks, in all phases */
    int expert, first_row, num_rows, first_band;
} ExpertRows;

typedef struct {
    ExpertRows experts[PASS_ROWS];
    ExpertRows *expert_of_row[PASS_ROWS], *expert_of_band[PASS_ROWS];
    int num_experts, num_rows, num_bands;
} Pass;

static void clear_pass(Pass *pass) { pass->num_experts = pass->num_rows = pass->num_bands = 0; }

static void add_to_pass(Pass *pass, int expert) {
    if (!pass->num_experts || pass->experts[pass->num_experts - 1].expert != expert)
        pass->experts[pass->num_experts++] =
            (ExpertRows){0, expert, pass->num_rows, 0, pass->num_bands};
    ExpertRows *last = &pass->experts[pass->num_experts - 1];
    if (last->num_rows++ % BAND_ROWS == 0) pass->expert_of_band[pass->num_bands++] = last;
    pass->expert_of_row[pass->num_rows++] = last;
}

/* One linear layer of a pass. It takes two phases: a task for each row packs that row, and then a
 * task for each panel and band multiplies. Those of one panel are adjacent, so that the panel is
 * read from memory once. */
typedef struct Layer {
    const Kernels *kernels;
    const LinearOp *linear;
    Pass *pass;
    char *inputs;                 /* for the packed rows */
    Rows out;                     /* a row for each of the pass's rows */
    const struct Layer *previous; /* the layer whose output this one reads, or NULL */
    int panels_per_task;
} Layer;

static int count_panels(const Layer *layer) {
    return ceil_div(layer->linear->out.width, PANEL_WIDTH);
}

/* Returns how many tasks an expert has in a layer and in those before it. */
static int count_tasks(const Layer *layer, const ExpertRows *rows) {
    if (!layer) return 0;
    return count_tasks(layer->previous, rows) + rows->num_rows +
           count_panels(layer) * ceil_div(rows->num_rows, BAND_ROWS);
}

static ExpertProduct describe_product(const Layer *layer, const ExpertRows *rows) {
    char *inputs = layer->inputs + linear_scratch_bytes(layer->linear, rows->first_row);
    return (ExpertProduct){layer->linear, rows->expert, rows->num_rows, inputs,
                           skip_rows(layer->out, rows->first_row)};
}

static void pack_row(const Layer *layer, int row, float *x, const char *packed) {
    ExpertRows *rows = layer->pass->expert_of_row[row];
    ExpertProduct product = describe_product(layer, rows);
    pool_wait(&rows->num_done, count_tasks(layer->previous, rows), NULL);
    layer->kernels->pack_expert_row(&product, row - rows->first_row, x, packed);
    rows->num_done++;
}

static void multiply_panel(const void *context, int task) {
    const Layer *layer = context;
    int num_panels = count_panels(layer), count = layer->panels_per_task;
    task *= count;
    ExpertRows *rows = layer->pass->expert_of_band[task / num_panels];
    task -= rows->first_band * num_panels;
    int panel = rows->expert * num_panels + task / ceil_div(rows->num_rows, BAND_ROWS);
    ExpertProduct product = describe_product(layer, rows);
    pool_wait(&rows->num_done, count_tasks(layer->previous, rows) + rows->num_rows,
              group_at(&layer->linear->matrix, panel, 0));
    layer->kernels->run_expert_tasks(&product, task, count);
    rows->num_done += count;
}

/* A small expert's panel takes under a microsecond to read, so a task takes several of them as long
 * as every thread still has many tasks. */
static Phase plan_multiply_phase(Layer *layer) {
    int num_panels = count_panels(layer), total = layer->pass->num_bands * num_panels, count = 1;
    size_t panel_bytes = layer->linear->matrix.num_groups * group_bytes(&layer->linear->matrix);
    while (num_panels % (2 * count) == 0 && count * panel_bytes < MIN_TASK_BYTES &&
           total >= 32 * count * pool_threads())
        count *= 2;
    layer->panels_per_task = count;
    return (Phase){multiply_panel, layer, total / count};
}

/* A pass over some heads of a few rows. Every head has the same rows, so no sorting is needed. */
typedef struct {
    Layer layer;
    Rows out, x; /* from the pass's first row on */
} PerHeadJob;

static void pack_head_row(const void *context, int row) {
    const PerHeadJob *job = context;
    const ExpertRows *rows = job->layer.pass->expert_of_row[row];
    float *x = row_at(job->x, row - rows->first_row) + rows->expert * job->layer.linear->x.width;
    pack_row(&job->layer, row, x, NULL);
}

static void multiply_head_panel(const void *context, int task) {
    const PerHeadJob *job = context;
    int num_panels = count_panels(&job->layer), width = job->layer.linear->out.width;
    const ExpertRows *rows = job->layer.pass->expert_of_band[task / num_panels];
    ExpertProduct product = describe_product(&job->layer, rows);
    product.out = (Rows){job->out.data + rows->expert * width, job->out.stride, width};
    pool_wait(&rows->num_done, rows->num_rows, NULL);
    job->layer.kernels->run_expert_tasks(&product, task - rows->first_band * num_panels, 1);
}

size_t per_head_scratch_bytes(const PerHeadLinearOp *op) {
    return sizeof(Pass) + linear_scratch_bytes(&op->linear, PASS_ROWS);
}

void linear_per_head(const Kernels *kernels, const PerHeadLinearOp *op, int num_rows,
                     void *scratch) {
    Pass *pass = scratch;
    int num_heads = op->x.width / op->linear.x.width;
    for (int first = 0; first < num_rows; first += PASS_ROWS) {
        int height = min_int(PASS_ROWS, num_rows - first);
        PerHeadJob job = {{kernels, &op->linear, pass, (char *)(pass + 1)},
                          skip_rows(op->out, first), skip_rows(op->x, first)};
        for (int head = 0; head < num_heads;) {
            for (clear_pass(pass); head < num_heads && pass->num_rows + height <= PASS_ROWS; head++)
                for (int row = 0; row < height; row++) add_to_pass(pass, head);
            int num_tasks = pass->num_bands * count_panels(&job.layer);
            Phase phases[] = {{pack_head_row, &job, pass->num_rows},
                              {multiply_head_panel, &job, num_tasks}};
            pool_run_phases(phases, 2);
        }
    }
}

/* The parts of a mixture's scratch memory. */
typedef struct {
    const MoEOp *op;
    Layer up, down;
    char *packed_rows;    /* each row of x, packed once for all of its experts */
    Rows scores;          /* for each row: every expert's score, and then its rank key */
    Choice *by_row;       /* [rows][top_k] */
    Choice *by_expert;    /* the same, sorted */
    int *expert_ends;     /* the end of each expert's choices in `by_expert` */
    const Choice *chosen; /* the present pass's part of `by_expert` */
    int num_row_sets;     /* a task adds up the rows that are equal modulo this power of two */
} MoEJob;

size_t moe_scratch_bytes(const MoEOp *op, int num_rows) {
    size_t num_experts = op->router_logits.width;
    size_t floats = PASS_ROWS * ((size_t)op->up.out.width + op->out.width);
    return sizeof(Pass) + linear_scratch_bytes(&op->up, PASS_ROWS + num_rows) +
           linear_scratch_bytes(&op->down, PASS_ROWS) +
           (floats + num_rows * 2 * num_experts) * sizeof(float) +
           (size_t)num_rows * 2 * op->routing.top_k * sizeof(Choice) + num_experts * sizeof(int);
}

static char *find_packed_row(const MoEJob *job, int row) {
    return job->packed_rows + linear_scratch_bytes(&job->op->up, row);
}

static void compute_scores(float *scores, const float *logits, int count, bool uses_sigmoid) {
    if (uses_sigmoid) {
        for (int e = 0; e < count; e++) scores[e] = 1 / (1 + expf(-logits[e]));
        return;
    }
    float max_logit = -INFINITY, total = 0;
    for (int e = 0; e < count; e++) max_logit = logits[e] > max_logit ? logits[e] : max_logit;
    for (int e = 0; e < count; e++) total += scores[e] = expf(logits[e] - max_logit);
    for (int e = 0; e < count; e++) scores[e] /= total;
}

static float sum_best_two(const float *keys, int count) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = 0; e < count; e++) {
        if (keys[e] > best) second = best, best = keys[e];
        else if (keys[e] > second) second = keys[e];
    }
    return count > 1 ? best + second : best;
}

/* Lowers the keys of the experts outside the best groups to minus infinity. */
static void mask_groups(float *keys, int num_experts, const Routing *routing) {
    int num_groups = routing->num_groups, size = num_experts / num_groups;
    float sums[num_groups];
    for (int g = 0; g < num_groups; g++) sums[g] = sum_best_two(keys + g * size, size);
    for (int g = 0; g < num_groups; g++) {
        int rank = 0;
        for (int other = 0; other < num_groups; other++)
            rank += sums[other] > sums[g] || (sums[other] == sums[g] && other < g);
        for (int e = 0; rank >= routing->top_k_groups && e < size; e++)
            keys[g * size + e] = -INFINITY;
    }
}

/* Chooses one row's experts, packs it and starts its output. A NaN score makes the weights NaN. */
static void route_row(const void *context, int row) {
    const MoEJob *job = context;
    const MoEOp *op = job->op;
    const Routing *routing = &op->routing;
    int num_experts = op->router_logits.width;
    float *scores = row_at(job->scores, row), *keys = scores + num_experts, total = 0;
    compute_scores(scores, row_at(op->router_logits, row), num_experts, routing->uses_sigmoid);
    for (int e = 0; e < num_experts; e++) keys[e] = scores[e] + routing->selection_bias[e];
    if (routing->top_k_groups < routing->num_groups) mask_groups(keys, num_experts, routing);

    Choice *choices = job->by_row + (size_t)row * routing->top_k;
    for (int rank = 0; rank < routing->top_k; rank++) {
        int best = 0;
        for (int e = 1; e < num_experts; e++) best = keys[e] > keys[best] ? e : best;
        choices[rank] = (Choice){row, best, scores[best]};
        total += scores[best];
        keys[best] = -INFINITY;
    }
    for (Choice *choice = choices; choice < choices + routing->top_k; choice++) {
        if (routing->renormalize) choice->weight /= total + routing->renormalize_eps;
        choice->weight *= routing->scales[choice->expert];
    }

    ExpertProduct alone = {&op->up, .num_rows = 1, .inputs = find_packed_row(job, row)};
    job->up.kernels->pack_expert_row(&alone, 0, row_at(op->x, row), NULL);
    size_t row_bytes = op->out.width * sizeof(float);
    if (op->residual.data) memmove(row_at(op->out, row), row_at(op->residual, row), row_bytes);
    else memset(row_at(op->out, row), 0, row_bytes);
}

/* A counting sort, which keeps each expert's rows in order. */
static void sort_by_expert(const MoEJob *job, size_t num_choices) {
    int num_experts = job->op->router_logits.width, *ends = job->expert_ends;
    memset(ends, 0, num_experts * sizeof *ends);
    for (size_t i = 0; i < num_choices; i++) ends[job->by_row[i].expert]++;
    for (int e = 0, start = 0; e < num_experts; e++) start += ends[e], ends[e] = start - ends[e];
    for (size_t i = 0; i < num_choices; i++)
        job->by_expert[ends[job->by_row[i].expert]++] = job->by_row[i];
}

static void gather_row(const void *context, int row) {
    const MoEJob *job = context;
    int source = job->chosen[row].row;
    pack_row(&job->up, row, row_at(job->op->x, source), find_packed_row(job, source));
}

static void pack_inner_row(const void *context, int row) {
    const Layer *down = context;
    pack_row(down, row, row_at(down->previous->out, row), NULL);
}

static void add_results(const void *context, int task) {
    const MoEJob *job = context;
    const Layer *down = &job->down;
    int num_parts = ceil_div(down->out.width, SUM_COLUMNS), row_set = task / num_parts;
    int first = task % num_parts * SUM_COLUMNS;
    int count = min_int(SUM_COLUMNS, down->out.width - first);
    for (int i = 0; i < down->pass->num_rows; i++) {
        if ((job->chosen[i].row & (job->num_row_sets - 1)) != row_set) continue;
        const ExpertRows *rows = down->pass->expert_of_row[i];
        pool_wait(&rows->num_done, count_tasks(down, rows), NULL);
        float *restrict out = row_at(job->op->out, job->chosen[i].row) + first;
        const float *result = row_at(down->out, i) + first, weight = job->chosen[i].weight;
        for (int column = 0; column < count; column++) out[column] += weight * result[column];
    }
}

/* Returns how many choices the next pass takes. It ends with an expert's last choice if it can,
 * so that the expert's weights are read only once. */
static int count_pass_rows(const Choice *choices, size_t num_left) {
    if (num_left <= PASS_ROWS) return (int)num_left;
    int count = PASS_ROWS;
    while (count && choices[count - 1].expert == choices[PASS_ROWS].expert) count--;
    return count ? count : PASS_ROWS / BAND_ROWS * BAND_ROWS;
}

static MoEJob divide_scratch(const Kernels *kernels, const MoEOp *op, int num_rows, Pass *pass) {
    int num_experts = op->router_logits.width, width = op->out.width, inner = op->up.out.width;
    size_t num_choices = (size_t)num_rows * op->routing.top_k;
    MoEJob job = {op, {kernels, &op->up, pass, (char *)(pass + 1)}, {kernels, &op->down, pass}};
    job.down.inputs = job.up.inputs + linear_scratch_bytes(&op->up, PASS_ROWS);
    job.packed_rows = job.down.inputs + linear_scratch_bytes(&op->down, PASS_ROWS);
    job.up.out = (Rows){(float *)find_packed_row(&job, num_rows), inner, inner};
    job.down.out = (Rows){row_at(job.up.out, PASS_ROWS), width, width};
    job.scores = (Rows){row_at(job.down.out, PASS_ROWS), 2 * num_experts, 2 * num_experts};
    job.by_row = (Choice *)row_at(job.scores, num_rows);
    job.by_expert = job.by_row + num_choices;
    job.expert_ends = (int *)(job.by_expert + num_choices);
    return job;
}

void fused_moe(const Kernels *kernels, const MoEOp *op, int num_rows, void *scratch) {
    Pass *pass = scratch;
    MoEJob job = divide_scratch(kernels, op, num_rows, pass);
    job.down.previous = &job.up;
    int num_parts = ceil_div(op->out.width, SUM_COLUMNS);
    job.num_row_sets = 1;
    while (2 * job.num_row_sets <= num_rows && job.num_row_sets * num_parts < pool_threads())
        job.num_row_sets *= 2;
    size_t num_choices = (size_t)num_rows * op->routing.top_k;
    pool_run(route_row, &job, num_rows);
    sort_by_expert(&job, num_choices);

    for (size_t done = 0; done < num_choices; done += pass->num_rows) {
        job.chosen = job.by_expert + done;
        int count = count_pass_rows(job.chosen, num_choices - done);
        clear_pass(pass);
        for (int i = 0; i < count; i++) add_to_pass(pass, job.chosen[i].expert);
        Phase phases[] = {{gather_row, &job, count},
                          plan_multiply_phase(&job.up),
                          {pack_inner_row, &job.down, count},
                          plan_multiply_phase(&job.down),
                          {add_results, &job, job.num_row_sets * num_parts}};
        pool_run_phases(phases, 5);
    }
}
