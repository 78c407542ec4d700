import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels
from tests.inference.executors.cpu import twins

COUNT = np.array([20], np.int32)


@pytest.mark.parametrize(("width", "size"), [(960, 960), (72, 24), (7, 7)])
def test_rms_norm(instruction_set, width, size):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((20, width), np.float32), rng.standard_normal(size, np.float32)
    x[3] = 0
    out, program = np.empty_like(x), _kernels.Program(instruction_set)
    program.rms_norm(COUNT, out, x, weight, 1e-5)
    program.run()
    np.testing.assert_allclose(out, twins.rms_norm(x, weight, 1e-5), rtol=2e-6)


@pytest.mark.parametrize("size", [2, 24, 128])
def test_rotation(instruction_set, size):
    rng = np.random.default_rng(0)
    x, frequencies = rng.standard_normal((20, 3 * size), np.float32), rng.random(size // 2, "f")
    positions = rng.integers(0, 131072, 20, np.int32)
    out, angles = np.empty_like(x), np.empty((20, size), np.float32)
    program = _kernels.Program(instruction_set)
    program.angles(COUNT, angles, positions, frequencies, 1.25)
    program.rotate(COUNT, out, x, angles)
    program.run()
    np.testing.assert_allclose(out, twins.rotate(x, positions, frequencies, 1.25), atol=2e-6)
