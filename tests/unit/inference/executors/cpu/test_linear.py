import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels, packing
from tests.support import reference_kernels
from tests.support.engines import pack

each_precision = pytest.mark.parametrize("precision", ["float32", "int8", "int4"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def multiply(name, x, weights, precision, *, group=0, bias=None, residual=None, gated=0):
    out = np.full((len(x) + 1, (gated or len(weights)) + 3), 7, np.float32)
    packed = pack(weights, precision, group)
    program = _kernels.Program(name)
    count = np.array([len(x)], np.int32)
    program.linear(count, out[:, :-3], x, packed, bias, residual, bool(gated))
    program.run()
    assert (out[-1] == 7).all() and (out[:, -3:] == 7).all(), "wrote outside its rows"
    return out[:-1, :-3]


def held(weights, precision, group=0):
    if precision == "int4":
        return reference_kernels.unpack_nibbles(pack(weights, precision, group), *weights.shape)
    return (
        reference_kernels.round_weights(weights, group or 64)
        if precision == "int8"
        else weights.astype(float)
    )


@each_precision
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group"),
    [
        (1, 1, 1, 64),
        (5, 240, 51865, 64),
        (13, 961, 33, 32),
        (150, 300, 70, 128),
        (3, 1024, 40, 512),
    ],
)
def test_matches_its_twin(instruction_set, precision, rows, inputs, outputs, group):
    x, weights = normal(rows, inputs), normal(outputs, inputs, seed=1)
    bias, residual = normal(outputs), normal(rows, outputs, seed=2)
    extras = {"group": group, "bias": packing.pad_bias(bias), "residual": residual}
    result = multiply(instruction_set, x, weights, precision, **extras)
    expected = x @ held(weights, precision, group).T + bias + residual
    tolerance = (2e-4 if precision != "float32" else 5e-6) * inputs**0.5
    np.testing.assert_allclose(result, expected, atol=tolerance, rtol=0)


@each_precision
def test_gated(instruction_set, precision):
    x, gate, up = normal(9, 70) * 5, normal(41, 70, seed=1), normal(41, 70, seed=2)
    result = multiply(instruction_set, x, packing.interleave(gate, up), precision, gated=41)
    expected = reference_kernels.silu(x @ held(gate, precision).T) * (x @ held(up, precision).T)
    np.testing.assert_allclose(result, expected, atol=0.5 if precision != "float32" else 0.005)


@each_precision
def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(instruction_set, precision):
    x, weights = normal(160, 200), normal(100, 200)
    _kernels.set_threads(1)
    alone = np.concatenate([multiply(instruction_set, row[None], weights, precision) for row in x])
    for threads, rows in [(2, range(1, 27)), (5, (71, 72, 73, 160))]:
        _kernels.set_threads(threads)
        for count in rows:
            together = multiply(instruction_set, x[:count], weights, precision)
            np.testing.assert_array_equal(together, alone[:count])


def test_an_outlier_costs_only_its_own_group(instruction_set):
    x, weights = normal(4, 2560), normal(64, 2560)
    x[:, 5] = 10_000
    weights[:, 5] = 0  # so that the outlier cannot hide the error in the rest
    expected = x @ held(weights, "int8").T
    error = multiply(instruction_set, x, weights, "int8") - expected
    assert error.std() < 0.02 * expected.std()


def test_the_largest_group_does_not_overflow(instruction_set):
    x, weights = np.ones((1, 512), np.float32), np.full((1, 512), 127, np.float32)
    assert multiply(instruction_set, x, weights, "int8", group=512) == pytest.approx(512 * 127)


@each_precision
def test_zeros_stay_zero_and_nan_stays_in_its_row(instruction_set, precision):
    x, weights = normal(3, 100), normal(40, 100)
    x[0], x[1, 70], weights[3] = 0, np.nan, 0
    result = multiply(instruction_set, x, weights, precision)
    assert (result[0] == 0).all() and np.isnan(result[1]).all()
    assert np.isfinite(result[2]).all() and result[2, 3] == 0


@each_precision
def test_embedding_reads_the_packed_rows(precision):
    table, tokens = normal(70, 100), np.array([69, 0, 33], np.int32)
    out, program = np.zeros((3, 100), np.float32), _kernels.Program("portable")
    packed = pack(table, precision)
    program.embed(np.array([3], np.int32), out, tokens, packed)
    program.run()
    np.testing.assert_array_equal(out, held(table, precision)[tokens])


def test_int4_rounds_better_than_a_plain_grid_and_keeps_constants():
    weights = normal(64, 640)
    groups = weights.reshape(-1, 32)
    plain_error = (np.ptp(groups, axis=1) / 15 / 12**0.5).mean()
    assert (held(weights, "int4") - weights).std() < 0.95 * plain_error
    flat = np.repeat(np.float32([[0], [0.5], [-3]]), 70, axis=1)
    np.testing.assert_allclose(held(flat, "int4"), flat, rtol=0.02)
