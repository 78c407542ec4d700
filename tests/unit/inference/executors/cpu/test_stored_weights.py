"""The matrix product on weights that stay as the checkpoint stores them."""

from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest

from berth.checkpoints.ggml_blocks import read_ggml_tensor
from berth.checkpoints.schemes import GGML_SCHEMES, WIDENED, WeightScheme
from berth.checkpoints.tensors import DenseTensor, QuantizedTensor, WeightTerms
from berth.inference.executors.cpu import _kernels, packing
from tests.support import numpy_kernels
from tests.support.kernels import ACTIVATIONS, int32, random_ggml_bytes, random_normal, run_kernel

QUANTIZED = [name for name, scheme in GGML_SCHEMES.items() if scheme.scale_type]
each_type = pytest.mark.parametrize("name", [*QUANTIZED, "F16", "BF16"])


def pack(tensor, scheme):
    method = packing.StoredMethod(scheme)
    return method.as_matrix(method.pack(tensor, slice(None)))


@cache
def random_matrix(name, outputs, inputs, seed=0):
    """Return packed weights, and their values as the `gguf` package decodes them."""
    data = random_ggml_bytes(name, outputs, inputs, seed)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    return pack(read_ggml_tensor(name, data), GGML_SCHEMES[name]), values.astype(float)


def int8_inputs(rows, inputs):
    """Return inputs that rounding to int8 leaves as they are, with a new scale every 32."""
    rng = np.random.default_rng(rows)
    levels = rng.integers(-127, 128, (rows, inputs))
    levels[:, ::16] = rng.choice([-127, 127], levels[:, ::16].shape)
    scales = 2.0 ** rng.integers(-10, -4, (rows, -(-inputs // 32)))
    return (levels * scales.repeat(32, axis=1)[:, :inputs]).astype(np.float32)


def multiply(instruction_set, x, matrix, outputs):
    out = np.full((len(x) + 1, outputs + 3), 7, np.float32)
    run_kernel(instruction_set, "linear", len(x), out[:, :-3], x, matrix, None, None, 0)
    assert (out[-1] == 7).all() and (out[:, -3:] == 7).all()
    return out[:-1, :-3]


def assert_is_product(actual, x, weights):
    """Allow only for the order of float32 sums."""
    assert (np.abs(actual - x @ weights.T) <= 1e-6 * (np.abs(x) @ np.abs(weights).T)).all()


@each_type
def test_the_product_equals_ggufs_decoding_and_a_float_product(instruction_set, name):
    matrix, weights = random_matrix(name, 70, 768)
    for rows in (1, 2, 13, 75):
        x = int8_inputs(rows, 768)
        assert_is_product(multiply(instruction_set, x, matrix, 70), x, weights)


@each_type
def test_rounding_the_inputs_is_the_only_error(instruction_set, name):
    (matrix, weights), x = random_matrix(name, 64, 512), random_normal(8, 512)
    error = multiply(instruction_set, x, matrix, 64) - x @ weights.T
    assert error.std() < (0.007 if name in QUANTIZED else 1e-6) * (x @ weights.T).std()


@each_type
def test_an_embedding_has_exactly_the_stored_values(name):
    (matrix, weights), out = random_matrix(name, 70, 512), np.zeros((70, 512), np.float32)
    run_kernel("portable", "embed", 70, out, int32(range(70)), matrix)
    np.testing.assert_array_equal(out, weights)


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q6_K", "IQ4_XS", "Q8_0", "BF16"])
def test_a_row_does_not_depend_on_its_batch_or_the_thread_count(instruction_set, name):
    (matrix, _), x = random_matrix(name, 70, 256), random_normal(150, 256)
    _kernels.set_threads(1)
    alone = np.concatenate([multiply(instruction_set, row[None], matrix, 70) for row in x])
    _kernels.set_threads(3)
    for size in (*range(2, 18), 71, 72, 73, 150):
        np.testing.assert_array_equal(multiply(instruction_set, x[:size], matrix, 70), alone[:size])


@pytest.mark.parametrize(
    ("code_type", "code"), [("uint4", 15), ("uint5", 31), ("uint6", 63), ("int8", -128)]
)
def test_the_largest_products_do_not_saturate(instruction_set, code_type, code):
    scheme = WeightScheme(code_type, "float32")
    codes = np.full((1, 32), code, np.int8 if code < 0 else np.uint8)
    terms = WeightTerms(codes, np.ones((1, 1), np.float32))
    matrix = pack(QuantizedTensor((1, 32), scheme, lambda rows: terms), scheme)
    x = np.float32([[127] * 32, [-127] * 32])
    assert multiply(instruction_set, x, matrix, 1).ravel().tolist() == [4064 * code, -4064 * code]


@pytest.mark.parametrize(
    "scheme",
    [
        WeightScheme("uint4", "float16", 128, has_zero_points=True),
        WeightScheme("uint4", "bfloat16", 64, zero_point=8),
        WeightScheme("int8", "float32", 256, has_zero_points=True),
        WeightScheme("float8_e4m3fn", "float32", 128),
    ],
    ids=lambda scheme: f"{scheme.code_type}-{scheme.group_size}",
)
def test_the_schemes_of_safetensors_with_a_short_last_group(instruction_set, scheme):
    rng, shape = np.random.default_rng(0), (40, 300)
    stored = rng.integers(0, 16 if scheme.code_type == "uint4" else 256, shape, np.uint8)
    stored[stored % 128 == 127] = 1  # float8's NaN
    codes = stored if scheme.code_type == "uint4" else stored.view(scheme.code_type)
    groups = (40, -(-300 // scheme.group_size))
    scales = rng.uniform(0.01, 1, groups).astype(scheme.scale_type)
    zero_points = rng.integers(0, 16, groups, np.int8) if scheme.has_zero_points else None
    terms = WeightTerms(codes, scales, zero_points=zero_points)
    group = np.arange(300) // scheme.group_size
    zero_point = scheme.zero_point if zero_points is None else zero_points[:, group]
    weights = (codes.astype(float) - zero_point) * scales.astype(float)[:, group]

    matrix, x = (
        pack(QuantizedTensor(shape, scheme, lambda rows: terms), scheme),
        int8_inputs(5, 300),
    )
    assert_is_product(multiply(instruction_set, x, matrix, 40), x, weights)
    out = np.zeros(shape, np.float32)
    run_kernel("portable", "embed", 40, out, int32(range(40)), matrix)
    np.testing.assert_array_equal(out, weights.astype(np.float32))


@pytest.mark.parametrize(("gate", "up"), [("Q4_K", "Q4_K"), ("Q4_0", "Q6_K"), ("F16", "Q8_0")])
def test_a_gate_and_its_up_projection_may_have_different_types(instruction_set, gate, up):
    (gate, gate_weights), (up, up_weights) = (
        random_matrix(name, 41, 256, seed) for seed, name in enumerate((gate, up))
    )
    x, out, bias = int8_inputs(9, 256), np.empty((9, 41), np.float32), random_normal(2, 41)
    arguments = (out, x, gate, packing.pack_bias(*bias), None, ACTIVATIONS["SILU_AND_MUL"], up)
    run_kernel(instruction_set, "linear", 9, *arguments)
    expected = numpy_kernels.silu(x @ gate_weights.T + bias[0]) * (x @ up_weights.T + bias[1])
    np.testing.assert_allclose(out, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "F16"])
def test_zeros_stay_zero_and_nan_stays_in_its_row(instruction_set, name):
    (matrix, _), x = random_matrix(name, 40, 256), random_normal(4, 256)
    x[0], x[1, 70], x[2, 3] = 0, np.nan, np.inf
    actual = multiply(instruction_set, x, matrix, 40)
    assert (actual[0] == 0).all() and not np.isfinite(actual[1:3]).any()
    assert np.isfinite(actual[3]).all()


@pytest.mark.parametrize("name", sorted(set(QUANTIZED) - {"Q2_K", "Q3_K"}))
def test_packed_weights_take_at_most_a_tenth_more_than_the_file(name):
    (packed, _), _ = random_matrix(name, 64, 512)
    assert packed.nbytes <= 1.1 * random_ggml_bytes(name, 64, 512).nbytes


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_S", "IQ1_M", "TQ2_0"])
def test_other_types_are_widened_to_int8(name):
    data = random_ggml_bytes(name, 8, 256)
    tensor, out = read_ggml_tensor(name, data), np.zeros((8, 256), np.float32)
    weights = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(tensor.values(), weights)
    run_kernel("portable", "embed", 8, out, int32(range(8)), pack(tensor, WIDENED))
    assert (np.abs(out - weights) <= np.abs(weights).max(axis=1, keepdims=True) / 250).all()


def test_a_scale_or_a_weight_that_is_not_finite_is_refused():
    data = random_ggml_bytes("Q8_0", 2, 64)
    data[1, 34:36] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(FloatingPointError):
        pack(read_ggml_tensor("Q8_0", data), GGML_SCHEMES["Q8_0"])
    with pytest.raises(FloatingPointError):
        pack(DenseTensor(np.full((2, 8), np.nan, ml_dtypes.bfloat16)), GGML_SCHEMES["BF16"])
