"""FP8 with a scale for each tensor or each block, as transformers, DeepSeek and AutoFP8 write it.

`weight` is [outputs, inputs] of E4M3. It is multiplied by its scales, even though their usual name
is `weight_scale_inv`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from berth.checkpoints.prequantized.matrix import WHOLE, Encoding, StoredArray, StoredMatrix
from berth.checkpoints.prequantized.method import SCALE_TYPES, BlockSize, Module, QuantMethod
from berth.checkpoints.safetensors_files import FLOAT_DTYPES


class Fp8(QuantMethod):
    """A matrix with a single scale needs no block size. The default size is transformers'."""

    other_keys = """activation_scheme kv_cache_scheme dequantize ignored_layers modules_to_convert
    modules_to_not_convert weight_per_tensor act_per_tensor"""

    weight_block_size: tuple[BlockSize, BlockSize] = (128, 128)
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"

    @property
    def encoding(self) -> Encoding:
        return Encoding("FP8", "float", 8, self.weight_block_size, "float32")

    def find_matrices(self, module: Module) -> Iterator[tuple[str, StoredMatrix]]:
        key = "weight_scale" if "weight_scale" in module.tensors else "weight_scale_inv"
        weight = module.tensors.get("weight")
        if key not in module.tensors and (not weight or weight.dtype in FLOAT_DTYPES):
            return
        codes, scales = module.take("weight", "F8_E4M3", ndim=2), module.take(key, *SCALE_TYPES)
        outputs, inputs = codes.shape
        block = self.weight_block_size
        if math.prod(scales.shape) == 1:
            block = (WHOLE, WHOLE)
        elif scales.shape in ((outputs,), (outputs, 1)):
            block = (1, WHOLE)
        encoding = replace(self.encoding, block=block, scale_type=SCALE_TYPES[scales.dtype])
        matrix = StoredMatrix(encoding, (outputs, inputs), StoredArray(codes), StoredArray(scales))
        yield module.name, matrix
