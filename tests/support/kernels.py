"""Helpers that call the C kernels on plain arrays."""

from dataclasses import replace

import gguf
import numpy as np

from berth.checkpoints.tensors import DenseTensor
from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.kv_cache import allocate_kv_cache
from berth.protocol.engine_limits import BLOCK_SIZE
from tests.support import numpy_kernels

NUM_BLOCKS = 40
# The relative error from rounding normal inputs is the span's limit / 127 / sqrt(12). That limit is
# about 2.4, the largest of 32 inputs, and for int8 about 3.1, the largest of 16 sums of pairs.
INPUT_ERRORS = {"float32": 6e-7, "int8": 0.007, "int4": 0.0055}
ACTIVATIONS = {activation.name: code for activation, code in packing.KERNEL_ACTIVATIONS.items()}


def int32(values):
    return np.array(values, np.int32)


def random_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run_kernel(instruction_set, name, num_rows, *arguments):
    program = _kernels.Program(instruction_set)
    getattr(program, name)(int32([num_rows]), *arguments)
    program.run()


def pack(weights, precision, **fields):
    method = replace(packing.LINEAR_METHODS[precision], **fields)
    return method.as_matrix(method.pack(DenseTensor(weights), slice(None)))


def random_ggml_bytes(name, outputs, inputs, seed=0):
    """Return a GGUF tensor of random bytes, drawn again wherever a block's weights are extreme."""
    ggml_type = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    rng, blocks = np.random.default_rng(seed), np.empty((0, block_bytes), np.uint8)
    count = outputs * inputs // block_size
    if block_size == 1:
        return gguf.quantize(random_normal(outputs, inputs, seed=seed), ggml_type).view(np.uint8)
    while len(blocks) < count:
        drawn = rng.integers(0, 256, (2 * count, block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(drawn, ggml_type)).max(axis=1)
        blocks = np.concatenate([blocks, drawn[(largest > 1e-4) & (largest < 10)]])
    return blocks[:count].reshape(outputs, -1)


def quantize(weights, precision, **fields):
    """Return the values that packed weights stand for."""
    if precision == "float32":
        return weights.astype(float)
    matrix = pack(weights, precision, **fields)
    rotated = numpy_kernels.unpack_integers(matrix, packing.LINEAR_METHODS[precision].bits)
    values = rotated @ numpy_kernels.rotation_matrix(rotated.shape[1]) * matrix[2]
    return values[: len(weights), : weights.shape[1]]


def product_tolerance(precision, inputs):
    """Bound the largest of a million errors in products of standard normal numbers."""
    return 8 * INPUT_ERRORS[precision] * inputs**0.5


def run_encoder_attention(instruction_set, queries, keys, values):
    """Each array is [rows, heads, head size]."""
    num_rows, _, head_size = queries.shape
    out = np.empty_like(queries)
    flat = (array.reshape(num_rows, -1) for array in (out, queries, keys, values))
    run_kernel(instruction_set, "encoder_attention", num_rows, *flat, head_size, head_size**-0.5)
    return out


class RandomKVCache:
    """A paged cache in which every slot holds a random key and value."""

    def __init__(self, instruction_set, dtype, num_kv_heads, head_size, std=1, latent_size=0):
        self.instruction_set, self.head_size = instruction_set, head_size
        self.value_size, sizes = latent_size or head_size, (num_kv_heads, head_size, NUM_BLOCKS)
        self.data = allocate_kv_cache(*sizes, dtype, is_latent=latent_size > 0)
        shape = (2, NUM_BLOCKS * BLOCK_SIZE, num_kv_heads, head_size)
        self.keys, self.values = np.random.default_rng(0).standard_normal(shape, np.float32) * std
        if latent_size:
            self.values = self.keys
        self.write(range(NUM_BLOCKS * BLOCK_SIZE))

    def write(self, slots):
        slots = int32(slots)
        keys, values = (a[slots].reshape(len(slots), -1) for a in (self.keys, self.values))
        arguments = (self.data, self.head_size, keys, values, slots)
        run_kernel(self.instruction_set, "write_kv", len(slots), *arguments)

    def attend(self, queries, rows, window=0, sinks=None):
        """Run the kernel. Each of `rows` is a request's number, a block table and a position."""
        requests, tables, positions = zip(*rows, strict=True)
        distinct = list(dict.fromkeys(tables))
        starts = [sum(map(len, distinct[: distinct.index(table)])) for table in tables]
        flat = queries.reshape(len(rows), -1)
        out = np.zeros((len(rows), queries.shape[1] * self.value_size), np.float32)
        indices = map(int32, (positions, requests, starts, sum(distinct, ())))
        arguments = (out, flat, self.data, self.head_size, *indices, window, self.head_size**-0.5)
        run_kernel(self.instruction_set, "paged_attention", len(rows), *arguments, sinks)
        return out.reshape(*queries.shape[:2], -1)

    def attend_with_reference(self, query, table, position, window=0, sinks=None):
        visible = range(max(0, position - window + 1) if window else 0, position + 1)
        slots = [table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in visible]
        dtype = np.float16 if self.data.dtype == np.float16 else np.float32
        stored = (a[slots].astype(dtype) for a in (self.keys, self.values))
        return numpy_kernels.attention(query, *stored, sinks)[:, : self.value_size]
