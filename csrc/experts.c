/* A mixture of experts, over any instruction set's matrix product. Each expert takes all of its
 * rows at once. They take turns in order of number, so a row's sum never depends on its batch. */
#include <math.h>
#include <string.h>

#include "kernels.h"

static size_t aligned(size_t bytes) { return (bytes + 63) / 64 * 64; }

static size_t product_bytes(const Mixture *op, int rows) {
    size_t up = linear_scratch_bytes(&op->gate_up, rows);
    size_t down = linear_scratch_bytes(&op->down, rows);
    return aligned(up > down ? up : down);
}

size_t mixture_scratch_bytes(const Mixture *op, int rows) {
    size_t row_floats = (size_t)op->scores.width + op->x.width + op->inner;
    return product_bytes(op, rows) + rows * row_floats * sizeof(float);
}

/* Each expert's share of a row, which is negative for those that are not chosen. */
static void route(float *shares, const float *scores, const Mixture *op) {
    int experts = op->scores.width;
    float peak = -INFINITY, total = 0;
    for (int e = 0; e < experts; e++) shares[e] = -1, peak = fmaxf(peak, scores[e]);
    for (int place = 0; place < op->active; place++) {
        int best = -1;
        for (int e = 0; e < experts; e++)
            if (shares[e] < 0 && (best < 0 || scores[e] > scores[best])) best = e;
        shares[best] = expf(scores[best] - peak);
    }
    for (int e = 0; e < experts; e++)
        if (!op->among_chosen || !(shares[e] < 0)) total += expf(scores[e] - peak);
    for (int e = 0; e < experts; e++)
        if (!(shares[e] < 0)) shares[e] /= total;
}

static Matrix of_expert(Matrix all, int expert, int experts) {
    all.strips /= experts;
    all.data = group_at(&all, expert * all.strips, 0);
    return all;
}

void mix_experts(const Kernels *kernels, const Mixture *op, int rows, void *scratch) {
    int experts = op->scores.width, width = op->x.width;
    Rows shares = {(float *)((char *)scratch + product_bytes(op, rows)), experts, experts};
    Rows taken = {row_at(shares, rows), width, width};
    Rows inner = {row_at(taken, rows), op->inner, op->inner};
    for (int row = 0; row < rows; row++) {
        route(row_at(shares, row), row_at(op->scores, row), op);
        memmove(row_at(op->out, row), row_at(op->residual, row), width * sizeof(float));
    }
    for (int expert = 0; expert < experts; expert++) {
        int count = 0;
        for (int row = 0; row < rows; row++)
            if (!(row_at(shares, row)[expert] < 0))
                memcpy(row_at(taken, count++), row_at(op->x, row), width * sizeof(float));
        if (!count) continue;
        Linear up = {inner, taken, .matrix = of_expert(op->gate_up, expert, experts),
                     .activation = GATED};
        Linear down = {taken, inner, .matrix = of_expert(op->down, expert, experts)};
        kernels->linear(&up, count, scratch);
        kernels->linear(&down, count, scratch);
        for (int row = 0, next = 0; row < rows; row++) {
            float share = row_at(shares, row)[expert], *out = row_at(op->out, row);
            if (share < 0) continue;
            const float *result = row_at(taken, next++);
            for (int i = 0; i < width; i++) out[i] += share * result[i];
        }
    }
}
