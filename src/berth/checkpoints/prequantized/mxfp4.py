"""MXFP4 as gpt-oss stores it, with the experts of a layer stacked in two tensors.

`NAME_blocks` is [experts, outputs, inputs / 32, 16] of bytes with two E2M1 codes each, and
`NAME_scales` is [experts, outputs, inputs / 32] of E8M0.
"""

from collections.abc import Iterator
from dataclasses import replace

from berth.checkpoints.prequantized.matrix import (
    MAX_EXPERTS,
    Encoding,
    StoredArray,
    StoredMatrix,
    mismatch_error,
)
from berth.checkpoints.prequantized.method import Module, QuantMethod


class Mxfp4(QuantMethod):
    """Expert `i` of `experts.down_proj_blocks` is given the usual name, `experts.i.down_proj`."""

    other_keys = "dequantize modules_to_not_convert"

    @property
    def encoding(self) -> Encoding:
        return Encoding("MXFP4", "float", 4, (1, 32), "bfloat16")

    def find_matrices(self, module: Module) -> Iterator[tuple[str, StoredMatrix]]:
        for name in (x.removesuffix("_blocks") for x in module.tensors if x.endswith("_blocks")):
            blocks = module.take(f"{name}_blocks", "U8", ndim=4)
            scales = module.take(f"{name}_scales", "U8", "F8_E8M0", ndim=3)
            num_experts, outputs, num_blocks = scales.shape
            if blocks.shape != (*scales.shape, 16) or num_experts > MAX_EXPERTS:
                problem = f"has the shape {list(blocks.shape)}, for scales of {list(scales.shape)}"
                raise mismatch_error(blocks, problem)
            for expert in range(num_experts):
                codes = replace(blocks.select(expert), shape=(outputs, num_blocks * 16))
                matrix = StoredMatrix(
                    self.encoding,
                    (outputs, num_blocks * 32),
                    StoredArray(codes, bits=4),
                    StoredArray(scales.select(expert)),
                )
                yield f"{module.name}.{expert}.{name}", matrix
