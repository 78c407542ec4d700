"""The choice of an int8 or int4 matrix's column scales."""

import numpy as np
import pytest

from berth.inference.executors.cpu.column_scales import choose_column_scales, make_uniform_scales
from tests.support.kernels import quantize, random_normal


def measure_error(x, weights, scales=None):
    return (x @ (quantize(weights, "int4", column_scales=scales) - weights).T).std()


def test_large_inputs_that_one_part_gives_small_weights_stop_causing_its_error():
    x, queries, values = random_normal(3, 128, 128)
    x[:, ::32] *= 12
    values[:, ::32] /= 12
    scales = choose_column_scales([queries, values], 128)
    assert measure_error(x, values, scales) < 0.5 * measure_error(x, values)


def test_one_large_row_does_not_decide_the_scales():
    weights = random_normal(256, 64)
    expected = choose_column_scales([weights], 64)
    weights[7] *= 1000
    np.testing.assert_allclose(choose_column_scales([weights], 64), expected, rtol=1e-4)


def test_a_column_that_one_part_ignores_costs_the_other_part_little():
    x, queries, values = random_normal(3, 128, 256)
    values[:, 5] = 0
    scales = choose_column_scales([queries, values], 256)
    assert measure_error(x, queries, scales) < 1.5 * measure_error(x, queries)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e30])
def test_weights_that_have_no_usable_sizes_get_uniform_scales(value):
    scales = choose_column_scales([np.full((64, 50), value, np.float32)], 64)
    np.testing.assert_array_equal(scales, make_uniform_scales(64))


def test_a_part_with_few_rows_is_not_consulted():
    scales = choose_column_scales([random_normal(2, 64)], 64)
    np.testing.assert_array_equal(scales, make_uniform_scales(64))
