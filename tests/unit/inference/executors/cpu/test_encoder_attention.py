import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels
from tests.support import reference_kernels
from tests.unit.inference.executors.cpu.test_linear import normal


def attend_all(name, queries, keys, values):
    """Each is [rows, heads, size]."""
    rows, _, size = queries.shape
    out, program = np.empty_like(queries), _kernels.Program(name)
    flat = (array.reshape(rows, -1) for array in (out, queries, keys, values))
    program.attend_all(np.int32([rows]), *flat, size, size**-0.5)
    program.run()
    return out


def exact(queries, keys, values):
    return np.stack([reference_kernels.attend(query, keys, values) for query in queries])


@pytest.mark.parametrize("sharpness", [0, 1, 8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (301, 2, 64), (64, 3, 6), (70, 1, 256)])
def test_is_close_to_exact_attention(instruction_set, shape, sharpness):
    queries, keys, values = normal(3, *shape)
    arrays = queries * sharpness, keys, values
    expected = exact(*arrays)
    error = attend_all(instruction_set, *arrays) - expected
    # Values in 12 bits err by about 4e-4. The scores add an error that grows with their spread.
    assert np.linalg.norm(error) < 1e-3 * (1 + sharpness / 8) * np.linalg.norm(expected)


@pytest.mark.parametrize("size", [16, 64, 80, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(instruction_set, size, sign):
    ones = np.ones((128, 1, size), np.float32)
    keys = ones * sign
    keys[64:] *= -1
    arrays = ones, keys, keys * 3
    np.testing.assert_allclose(attend_all(instruction_set, *arrays), exact(*arrays), rtol=1e-4)


def test_a_long_tail_of_small_weights_counts(instruction_set):
    queries, keys, values = np.ones((3, 1500, 1, 1), np.float32)
    keys[0], values[0] = 12, 0
    found = attend_all(instruction_set, queries, keys, values)
    np.testing.assert_allclose(
        found[0], reference_kernels.attend(queries[0], keys, values), rtol=0.05
    )


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_number_that_is_not_finite_reaches_its_own_head(instruction_set, which, fault):
    arrays = normal(3, 70, 2, 20)
    arrays[which, 65, 0, 3] = fault
    found = attend_all(instruction_set, *arrays)
    assert np.isnan(found[65, 0, 3]) and np.isfinite(found[:, 1]).all()
