/* Mixtures of experts, and other layers with a matrix for each group of rows.
 *
 * A choice is one row's use of one expert. The choices are sorted by expert, and computed in
 * passes of up to PASS_ROWS, each of which is one grouped product for each of the experts' layers.
 * A row's results are added in order of expert, so its sum never depends on its batch. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "thread_pool.h"

#define PASS_ROWS 192 /* bounds the scratch memory, and keeps most of it in the L2 cache */
#define SUM_COLUMNS 512 /* output columns that one task adds up */

typedef struct {
    int row, expert;
    float weight;
} Choice;

/* The rows and bands of one grouped product. */
typedef struct {
    RowAddresses rows[PASS_ROWS];
    Band bands[PASS_ROWS];
    int num_rows, num_bands;
} Pass;

static void add_to_pass(Pass *pass, int expert, RowAddresses row) {
    Band *last = pass->num_bands ? &pass->bands[pass->num_bands - 1] : NULL;
    if (last && last->expert == expert && last->num_rows < BAND_ROWS) last->num_rows++;
    else pass->bands[pass->num_bands++] = (Band){expert, pass->num_rows, 1};
    pass->rows[pass->num_rows++] = row;
}

static void run_pass(const Kernels *kernels, const LinearOp *linear, const Pass *pass,
                     void *scratch) {
    GroupedLinearOp op = {linear, pass->rows, pass->bands, pass->num_bands};
    kernels->grouped_linear(&op, scratch);
}

size_t per_head_scratch_bytes(const PerHeadLinearOp *op) {
    return linear_scratch_bytes(&op->linear, PASS_ROWS);
}

void linear_per_head(const Kernels *kernels, const PerHeadLinearOp *op, int num_rows,
                     void *scratch) {
    int in_size = op->linear.x.width, out_size = op->linear.out.width;
    Pass pass = {.num_rows = 0};
    for (int head = 0; head < op->x.width / in_size; head++)
        for (int row = 0; row < num_rows; row++) {
            if (pass.num_rows == PASS_ROWS) {
                run_pass(kernels, &op->linear, &pass, scratch);
                pass.num_rows = pass.num_bands = 0;
            }
            float *out = row_at(op->out, row) + head * out_size;
            add_to_pass(&pass, head, (RowAddresses){out, row_at(op->x, row) + head * in_size});
        }
    run_pass(kernels, &op->linear, &pass, scratch);
}

/* The parts of a mixture's scratch memory. */
typedef struct {
    const MoEOp *op;
    Rows inner, results;  /* for one pass */
    Rows scores;          /* for each row: every expert's score, and then its rank key */
    Choice *by_row;       /* [rows][top_k] */
    Choice *by_expert;    /* the same, sorted */
    int *expert_ends;     /* the end of each expert's choices in `by_expert` */
    const Choice *chosen; /* the present pass's part of `by_expert` */
    int num_chosen;
} MoEJob;

static size_t linear_bytes(const MoEOp *op) {
    size_t up = linear_scratch_bytes(&op->up, PASS_ROWS);
    size_t down = linear_scratch_bytes(&op->down, PASS_ROWS);
    return up > down ? up : down;
}

size_t moe_scratch_bytes(const MoEOp *op, int num_rows) {
    size_t num_experts = op->router_logits.width;
    size_t floats = PASS_ROWS * ((size_t)op->up.out.width + op->out.width);
    return linear_bytes(op) + (floats + num_rows * 2 * num_experts) * sizeof(float) +
           (size_t)num_rows * 2 * op->routing.top_k * sizeof(Choice) + num_experts * sizeof(int);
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

/* Chooses one row's experts, and starts its output. A score that is NaN makes the weights NaN. */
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

static void add_results(const void *context, int task) {
    const MoEJob *job = context;
    int first = task * SUM_COLUMNS, count = min_int(SUM_COLUMNS, job->results.width - first);
    for (int i = 0; i < job->num_chosen; i++) {
        float *restrict out = row_at(job->op->out, job->chosen[i].row) + first;
        const float *result = row_at(job->results, i) + first, weight = job->chosen[i].weight;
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

void fused_moe(const Kernels *kernels, const MoEOp *op, int num_rows, void *scratch) {
    int num_experts = op->router_logits.width, width = op->out.width, inner = op->up.out.width;
    size_t num_choices = (size_t)num_rows * op->routing.top_k;
    MoEJob job = {op, .inner = {(float *)((char *)scratch + linear_bytes(op)), inner, inner}};
    job.results = (Rows){row_at(job.inner, PASS_ROWS), width, width};
    job.scores = (Rows){row_at(job.results, PASS_ROWS), 2 * num_experts, 2 * num_experts};
    job.by_row = (Choice *)row_at(job.scores, num_rows);
    job.by_expert = job.by_row + num_choices;
    job.expert_ends = (int *)(job.by_expert + num_choices);
    pool_run(route_row, &job, num_rows);
    sort_by_expert(&job, num_choices);

    for (size_t done = 0; done < num_choices; done += job.num_chosen) {
        job.chosen = job.by_expert + done;
        job.num_chosen = count_pass_rows(job.chosen, num_choices - done);
        Pass pass;
        pass.num_rows = pass.num_bands = 0;
        for (int i = 0; i < job.num_chosen; i++) {
            RowAddresses row = {row_at(job.inner, i), row_at(op->x, job.chosen[i].row)};
            add_to_pass(&pass, job.chosen[i].expert, row);
        }
        run_pass(kernels, &op->up, &pass, scratch);
        for (int i = 0; i < job.num_chosen; i++)
            pass.rows[i] = (RowAddresses){row_at(job.results, i), row_at(job.inner, i)};
        run_pass(kernels, &op->down, &pass, scratch);
        pool_run(add_results, &job, ceil_div(width, SUM_COLUMNS));
    }
}
