"""Weight packing and the matrix product, in each precision."""

import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels, packing
from tests.support import numpy_kernels
from tests.support.kernels import (
    ACTIVATIONS,
    INPUT_ERRORS,
    int32,
    pack,
    product_tolerance,
    quantize,
    random_normal,
    run_kernel,
)

each_precision = pytest.mark.parametrize("precision", packing.LINEAR_METHODS)
each_integer_precision = pytest.mark.parametrize("precision", ["int8", "int4"])


def run_linear(instruction_set, x, weights, precision, bias=None, residual=None, **fields):
    """Also check that the kernel writes nothing beyond the rows and columns of its output."""
    out = np.full((len(x) + 1, len(weights) + 3), 7, np.float32)
    packed = pack(weights, precision, **fields)
    arguments = (out[:, :-3], x, packed, bias, residual, ACTIVATIONS["NONE"])
    run_kernel(instruction_set, "linear", len(x), *arguments)
    assert (out[-1] == 7).all() and (out[:, -3:] == 7).all()
    return out[:-1, :-3]


@each_precision
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (13, 961, 33), (150, 300, 70), (3, 1024, 40)]
)
def test_the_product_matches_the_reference(instruction_set, precision, rows, inputs, outputs):
    x, weights = random_normal(rows, inputs), random_normal(outputs, inputs, seed=1)
    bias, residual = random_normal(outputs), random_normal(rows, outputs, seed=2)
    packed_bias = packing.pack_bias(bias)
    actual = run_linear(instruction_set, x, weights, precision, packed_bias, residual)
    expected = x @ quantize(weights, precision).T + bias + residual
    np.testing.assert_allclose(actual, expected, atol=product_tolerance(precision, inputs), rtol=0)
    if inputs > 1:
        assert (actual - expected).std() < 1.2 * INPUT_ERRORS[precision] * expected.std()


@pytest.mark.parametrize(("precision", "inputs"), [("int8", 320), ("int4", 320), ("int4", 288)])
@pytest.mark.parametrize("rows", [1, 13])
def test_rounding_the_transformed_inputs_is_the_only_error(
    instruction_set, precision, inputs, rows
):
    rng, weights = np.random.default_rng(0), random_normal(40, inputs)
    scales = np.float32(rng.uniform(0.05, 1, inputs) * rng.choice([-1, 1], inputs))
    levels = rng.integers(-63, 64, (rows, inputs))
    levels[:, ::32], levels[:, 1::32] = 127, -100  # No input or sum of a pair exceeds 127.
    x = np.float32(levels @ np.linalg.inv(numpy_kernels.rotation_matrix(inputs)) / scales)
    expected = x @ quantize(weights, precision, column_scales=scales).T
    actual = run_linear(instruction_set, x, weights, precision, column_scales=scales)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.std(), rtol=0)


@each_precision
def test_a_gated_product_is_silu_of_the_gate_times_up(instruction_set, precision):
    x, stacked = random_normal(9, 70) * 5, random_normal(82, 70, seed=1)
    out = np.full((10, 44), 7, np.float32)
    gate, up = (pack(half, precision) for half in np.split(stacked, 2))
    arguments = (out[:, :41], x, gate, None, None, ACTIVATIONS["SILU_AND_MUL"], up)
    run_kernel(instruction_set, "linear", 9, *arguments)
    gate, up = (run_linear(instruction_set, x, half, precision) for half in np.split(stacked, 2))
    np.testing.assert_allclose(
        out[:9, :41], numpy_kernels.silu(gate.astype(float)) * up, atol=0.005
    )
    assert (out[9] == 7).all() and (out[:, 41:] == 7).all()


@each_precision
def test_a_row_does_not_depend_on_its_batch_or_the_thread_count(instruction_set, precision):
    x, packed = random_normal(160, 200), pack(random_normal(100, 200), precision)

    def multiply(rows):
        out = np.empty((len(rows), 100), np.float32)
        run_kernel(instruction_set, "linear", len(rows), out, rows, packed, None, None, 0)
        return out

    _kernels.set_threads(1)
    alone = np.concatenate([multiply(row[None]) for row in x])
    for threads, batch_sizes in [(2, range(1, 27)), (5, (71, 72, 73, 160))]:
        _kernels.set_threads(threads)
        for size in batch_sizes:
            np.testing.assert_array_equal(multiply(x[:size]), alone[:size])


@pytest.mark.parametrize("rows", [2, 14])
def test_the_largest_int8_products_do_not_saturate(instruction_set, rows):
    """After the rotation, all codes are 127 or -127, and all inputs of a row are equal."""
    scales, x = np.ones(64, np.float32), np.zeros((rows, 64), np.float32)
    weights = np.zeros((2, 64), np.float32)
    x[:, 0], weights[:, 0] = [1, -1] * (rows // 2), [127 * 64, -127 * 64]
    actual = run_linear(instruction_set, x, weights, "int8", column_scales=scales)
    np.testing.assert_allclose(actual, x @ weights.T, rtol=1 / 126)  # 63.5 is rounded to 64


def test_the_rotation_spreads_an_outlier_input(instruction_set):
    """Without it, all other inputs of the outlier's group would have errors of 100 / 127 / 3.5."""
    x, weights = random_normal(16, 64), random_normal(64, 64)
    x[:, 5] = 100
    error = run_linear(instruction_set, x, weights, "int8") - x @ quantize(weights, "int8").T
    assert error.std() < 0.4 * (100 / 127 / 12**0.5) * 31**0.5


@each_integer_precision
def test_a_constant_row_is_as_accurate_as_a_random_one(precision):
    weights = np.stack([np.ones(640, np.float32), random_normal(640)])
    constant, random = (quantize(weights, precision) - weights).std(axis=1)
    assert constant < 1.2 * random


@each_precision
def test_zeros_stay_zero_and_nan_stays_in_its_row(instruction_set, precision):
    x, weights = random_normal(3, 100), random_normal(40, 100)
    x[0], x[1, 70], weights[3] = 0, np.nan, 0
    actual = run_linear(instruction_set, x, weights, precision)
    assert (actual[0] == 0).all() and np.isnan(actual[1]).all()
    assert np.isfinite(actual[2]).all() and actual[2, 3] == 0


@each_precision
def test_embedding_unpacks_the_rows_of_a_packed_table(precision):
    table, token_ids = random_normal(70, 100), int32([69, 0, 33])
    out = np.zeros((3, 100), np.float32)
    run_kernel("portable", "embed", 3, out, token_ids, pack(table, precision))
    np.testing.assert_allclose(out, quantize(table, precision)[token_ids], atol=1e-6, rtol=0)


def test_int4_beats_min_max_quantization():
    weights = random_normal(64, 640)
    min_max_error = (np.ptp(weights.reshape(-1, 32), axis=1) / 15 / 12**0.5).mean()
    assert (quantize(weights, "int4") - weights).std() < 0.95 * min_max_error


@pytest.mark.parametrize(
    ("precision", "min_bits", "expected"),
    [("int4", 4, "int4"), ("int4", 8, "int8"), ("int8", 32, "float32"), ("float32", 4, "float32")],
)
def test_a_layer_keeps_its_minimum_bits(precision, min_bits, expected):
    assert packing.choose_converted_method(precision, min_bits) == packing.LINEAR_METHODS[expected]
