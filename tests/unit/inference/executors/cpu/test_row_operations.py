import numpy as np
import pytest

from berth.inference.executors.cpu import _kernels, packing
from tests.support import reference_kernels
from tests.support.engines import pack

COUNT = np.array([20], np.int32)


@pytest.mark.parametrize(("width", "size"), [(960, 960), (72, 24), (7, 7)])
def test_rms_norm(instruction_set, width, size):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((20, width), np.float32), rng.standard_normal(size, np.float32)
    x[3] = 0
    out, program = np.empty_like(x), _kernels.Program(instruction_set)
    program.normalise(COUNT, out, x, weight, None, 1e-5)
    program.run()
    np.testing.assert_allclose(out, reference_kernels.rms_norm(x, weight, 1e-5), rtol=2e-6)


@pytest.mark.parametrize("size", [2, 24, 128])
def test_rotation(instruction_set, size):
    rng = np.random.default_rng(0)
    x, frequencies = rng.standard_normal((20, 3 * size), np.float32), rng.random(size // 2, "f")
    positions = rng.integers(0, 131072, 20, np.int32)
    out, angles = np.empty_like(x), np.empty((20, size), np.float32)
    program = _kernels.Program(instruction_set)
    program.angles(COUNT, angles, positions, frequencies, 1.25)
    program.rotate(COUNT, out, x, angles, angles.shape[1])
    program.run()
    np.testing.assert_allclose(
        out, reference_kernels.rotate(x, positions, frequencies, 1.25), atol=2e-6
    )


@pytest.mark.parametrize("size", [7, 384])
def test_layer_norm(instruction_set, size):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in [(20, size), size, size])
    x += 30
    out, program = np.empty_like(x), _kernels.Program(instruction_set)
    program.normalise(COUNT, out, x, weight, bias, 1e-5)
    program.run()
    centred = x - x.mean(-1, keepdims=True, dtype=float)
    np.testing.assert_allclose(
        out, reference_kernels.rms_norm(centred, weight, 1e-5) + bias, atol=3e-5
    )


def test_gelu(instruction_set):
    x = np.linspace(-12, 12, 20 * 33, dtype=np.float32).reshape(20, 33)
    x[0, :2] = -1e30, 1e30
    out, program = np.empty_like(x), _kernels.Program(instruction_set)
    identity = pack(np.eye(33), "float32")
    program.linear(COUNT, out, x, identity, None, None, packing.Activation.GELU)
    program.run()
    np.testing.assert_allclose(out, reference_kernels.gelu(x), atol=5e-7, rtol=3e-7)
