"""The integer kernel for bidirectional attention."""

import numpy as np
import pytest

from tests.support import numpy_kernels
from tests.support.kernels import random_normal, run_encoder_attention


@pytest.mark.parametrize("query_std", [0, 1, 8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (301, 2, 64), (64, 3, 6), (70, 1, 256)])
def test_the_output_is_close_to_exact_attention(instruction_set, shape, query_std):
    queries, keys, values = random_normal(3, *shape)
    arrays = queries * query_std, keys, values
    expected = numpy_kernels.encoder_attention(*arrays)
    error = run_encoder_attention(instruction_set, *arrays) - expected
    # Values in 12 bits are off by about 4e-4. The scores add an error that grows with their spread.
    assert np.linalg.norm(error) < 1e-3 * (1 + query_std / 8) * np.linalg.norm(expected)


@pytest.mark.parametrize("head_size", [16, 64, 80, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(instruction_set, head_size, sign):
    ones = np.ones((128, 1, head_size), np.float32)
    keys = ones * sign
    keys[64:] *= -1
    arrays = ones, keys, keys * 3
    expected = numpy_kernels.encoder_attention(*arrays)
    np.testing.assert_allclose(run_encoder_attention(instruction_set, *arrays), expected, rtol=1e-4)


def test_a_long_tail_of_small_weights_is_not_rounded_away(instruction_set):
    queries, keys, values = np.ones((3, 1500, 1, 1), np.float32)
    keys[0], values[0] = 12, 0
    actual = run_encoder_attention(instruction_set, queries, keys, values)
    expected = numpy_kernels.attention(queries[0], keys, values)
    np.testing.assert_allclose(actual[0], expected, rtol=0.05)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("array_index", range(3))
def test_a_non_finite_input_gives_nan_in_its_own_head_only(instruction_set, array_index, value):
    arrays = random_normal(3, 70, 2, 20)
    arrays[array_index, 65, 0, 3] = value
    actual = run_encoder_attention(instruction_set, *arrays)
    assert np.isnan(actual[65, 0, 3]) and np.isfinite(actual[:, 1]).all()
