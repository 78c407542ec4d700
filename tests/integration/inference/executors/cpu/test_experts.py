"""The kernels for mixtures of experts, and for a matrix for each head."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from berth.checkpoints.tensors import ALL_ROWS, DenseTensor
from berth.inference.executors.cpu import _kernels, packing
from tests.support import numpy_kernels
from tests.support.kernels import (
    ACTIVATIONS,
    product_tolerance,
    quantize,
    random_normal,
    run_kernel,
)

pytestmark = pytest.mark.parametrize("isa", _kernels.instruction_sets())
fewer_examples = settings(max_examples=settings().max_examples // 4)


def pack_experts(weights, precision="float32"):
    method = packing.LINEAR_METHODS[precision]
    return method.as_matrix(
        np.concatenate([method.pack(DenseTensor(w), ALL_ROWS) for w in weights])
    )


def route(logits, top_k, num_groups, top_k_groups, uses_sigmoid, renormalize, eps, bias, scales):
    logits = logits.astype(float)
    scores = numpy_kernels.sigmoid(logits) if uses_sigmoid else numpy_kernels.softmax(logits)
    keys = (scores + bias).reshape(num_groups, -1)
    keys[np.argsort(-np.sort(keys)[:, -2:].sum(1))[top_k_groups:]] = -np.inf
    chosen = np.argsort(-keys.ravel())[:top_k]
    total = scores[chosen].sum() + eps if renormalize else 1
    return zip(chosen, scores[chosen] / total * scales[chosen], strict=True)


@fewer_examples
@given(
    sizes=st.tuples(st.integers(1, 90), st.integers(1, 40), st.integers(1, 70)),
    groups=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    activation=st.sampled_from([*numpy_kernels.GATED, "RELU_SQUARED"]),
    flags=st.tuples(st.booleans(), st.booleans()),
    threads=st.integers(1, 5),
)
@example((150, 512, 64), (1, 4), "SILU_AND_MUL", (False, True), 1)  # tasks of several panels
@example((250, 600, 9), (1, 1), "SWIGLU_OAI", (False, True), 2)  # one expert fills several passes
def test_fused_moe_matches_the_reference_and_is_batch_invariant(
    isa, sizes, groups, activation, flags, threads
):
    _kernels.set_threads(threads)
    (rows, width, inner_size), (num_groups, group_size) = sizes, groups
    num_experts, top_k_groups = num_groups * group_size, (num_groups + 1) // 2
    (x, residual), logits = random_normal(2, rows, width), random_normal(rows, num_experts, seed=1)
    # The first layer's outputs are large enough to reach the limits of SWIGLU_OAI.
    gates, ups = random_normal(2, num_experts, inner_size, width, seed=2) * (6 / width**0.5)
    downs = random_normal(num_experts, width, inner_size, seed=3) / 50
    gate_biases, up_biases = random_normal(2, num_experts, inner_size, seed=4)
    down_biases = random_normal(num_experts, width, seed=5)
    top_k = (top_k_groups * group_size + 1) // 2
    routing = (top_k, num_groups, top_k_groups, *flags, 0.01, *random_normal(2, num_experts) / 4)
    first = (pack_experts(gates), None, packing.pack_bias(*gate_biases))
    if is_gated := activation in numpy_kernels.GATED:
        first = (first[0], pack_experts(ups), packing.pack_bias(*gate_biases, *up_biases))
    second = (pack_experts(downs), None, packing.pack_bias(*down_biases), 0)

    def run(part):
        out = np.empty_like(x[part])
        layers = ((*first, ACTIVATIONS[activation]), second, inner_size, routing)
        run_kernel(isa, "fused_moe", len(out), out, x[part], logits[part], residual[part], *layers)
        return out

    together, expected = run(slice(None)), residual.astype(float)
    for row in range(rows):
        for e, weight in route(logits[row], *routing):
            gate, up = gates[e] @ x[row] + gate_biases[e], ups[e] @ x[row] + up_biases[e]
            if is_gated:
                inner = numpy_kernels.GATED[activation](gate, up)
            else:
                inner = numpy_kernels.UNGATED[activation](gate)
            expected[row] += weight * (downs[e] @ inner + down_biases[e])
    np.testing.assert_allclose(together, expected, atol=1e-4, rtol=1e-5)
    np.testing.assert_array_equal(together[-1:], run(slice(-1, None)))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(("rows", "heads"), [(1, 5), (100, 3), (2, 200)])
def test_linear_per_head_matches_the_reference(isa, precision, rows, heads):
    x, weights = random_normal(rows, heads, 37), random_normal(heads, 41, 37)
    out = np.empty((rows, heads * 41), np.float32)
    layer = (pack_experts(weights, precision), None, None, 0)
    run_kernel(isa, "linear_per_head", rows, out, x.reshape(rows, -1), layer, heads)
    expected = np.einsum("rhi,hoi->rho", x, [quantize(each, precision) for each in weights])
    np.testing.assert_allclose(
        out, expected.reshape(rows, -1), atol=product_tolerance(precision, 37)
    )
