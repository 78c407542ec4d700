"""The kernels for norms, RoPE, activations and other elementwise functions."""

import numpy as np
import pytest

from tests.support import numpy_kernels
from tests.support.kernels import ACTIVATIONS, pack, random_normal, run_kernel

NUM_ROWS = 20


@pytest.mark.parametrize(("width", "size"), [(960, 960), (72, 24), (7, 7)])
def test_rms_norm_matches_the_reference(instruction_set, width, size):
    x, weight = random_normal(NUM_ROWS, width), random_normal(size)
    x[3] = 0
    out = np.empty_like(x)
    run_kernel(instruction_set, "norm", NUM_ROWS, out, x, weight, None, 1e-5)
    np.testing.assert_allclose(out, numpy_kernels.rms_norm(x, weight, 1e-5), rtol=2e-6)


@pytest.mark.parametrize("size", [7, 384])
def test_layer_norm_matches_the_reference_with_a_large_mean(instruction_set, size):
    x, (weight, bias) = random_normal(NUM_ROWS, size) + 30, random_normal(2, size)
    out = np.empty_like(x)
    run_kernel(instruction_set, "norm", NUM_ROWS, out, x, weight, bias, 1e-5)
    centered = x - x.mean(-1, keepdims=True, dtype=float)
    expected = numpy_kernels.rms_norm(centered, weight, 1e-5) + bias
    np.testing.assert_allclose(out, expected, atol=3e-5)


@pytest.mark.parametrize("head_size", [2, 24, 128])
def test_rope_matches_the_reference(instruction_set, head_size):
    rng, x = np.random.default_rng(0), random_normal(NUM_ROWS, 3 * head_size)
    frequencies = rng.random(head_size // 2, np.float32)
    positions = rng.integers(0, 131072, NUM_ROWS, np.int32)
    out, cos_sin = np.empty_like(x), np.empty((NUM_ROWS, head_size), np.float32)
    run_kernel(instruction_set, "rope_cos_sin", NUM_ROWS, cos_sin, positions, frequencies, 1.25)
    run_kernel(instruction_set, "apply_rope", NUM_ROWS, out, x, cos_sin, head_size)
    expected = numpy_kernels.apply_rope(x, positions, frequencies, 1.25)
    np.testing.assert_allclose(out, expected, atol=2e-6)


def test_gelu_matches_the_reference(instruction_set):
    x = np.linspace(-12, 12, NUM_ROWS * 33, dtype=np.float32).reshape(NUM_ROWS, 33)
    x[0, :2] = -1e30, 1e30
    out, identity = np.empty_like(x), pack(np.eye(33), "float32")
    run_kernel(
        instruction_set, "linear", NUM_ROWS, out, x, identity, None, None, ACTIVATIONS["GELU"]
    )
    np.testing.assert_allclose(out, numpy_kernels.gelu(x), atol=5e-7, rtol=3e-7)


@pytest.mark.parametrize("activation", numpy_kernels.UNGATED)
@pytest.mark.parametrize("gate_width", [1, 37])
def test_multiply_matches_the_reference(instruction_set, activation, gate_width):
    (x, residual), gate = random_normal(2, NUM_ROWS, 37), random_normal(NUM_ROWS, gate_width) * 4
    out = np.empty_like(x)
    arguments = (out, x, gate, residual, ACTIVATIONS[activation])
    run_kernel(instruction_set, "multiply", NUM_ROWS, *arguments)
    expected = x * numpy_kernels.UNGATED[activation](gate.astype(float)) + residual
    np.testing.assert_allclose(out, expected, atol=3e-6, rtol=1e-6)


def test_softcap_matches_the_reference_and_keeps_nan(instruction_set):
    x = random_normal(NUM_ROWS, 37) * 40
    x[0, :4] = 0, -1e30, 1e30, np.nan
    expected = 30 * np.tanh(x.astype(float) / 30)
    run_kernel(instruction_set, "softcap", NUM_ROWS, x, 30.0)
    np.testing.assert_allclose(x, expected, atol=1e-5)


def test_the_rope_table_grows_with_the_position(instruction_set):
    positions, cos_sin = np.int32([0, 15, 16, 50]), np.empty((4, 2), np.float32)
    arguments = (cos_sin, positions, np.float32([0]), 2.0, 0.1, 16)
    run_kernel(instruction_set, "rope_cos_sin", 4, *arguments)
    np.testing.assert_allclose(cos_sin[:, 0], 2 * (1 + 0.1 * np.log([1, 1, 2, 4])), rtol=1e-6)
