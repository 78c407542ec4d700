"""What the built-in engine takes under PyTorch, beside its weights and its cache.

These are allowances, from the tensors that a step holds. None has been measured on a GPU.
"""

from berth.checkpoints.shape import ModelShape
from berth.hardware.inventory import Device
from berth.utils.units import GIB, MIB

VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
HOST_BYTES = 2 * GIB  # PyTorch and a driver's libraries

_STEP_ROWS = 2048
_SEQUENCES = 192
_SCORE_COPIES = 12  # of float32 logits, while they are filtered, sorted and sampled
_ATTENTION_VALUES = 4 * 2**26  # gathered keys and values, and masks
_RUNTIME_BYTES = 1024 * MIB  # the driver's context, workspaces and graphs


def usual_precision(shape: ModelShape, device: Device) -> str:
    """Whisper was trained in float16. Language models overflow it more easily than bfloat16."""
    if device.backend == "cpu":
        return "float32"
    lacks_bfloat16 = device.backend == "metal" or (device.compute_capability or 80) < 80
    return "float16" if shape.speech or lacks_bfloat16 else "bfloat16"


def overhead_bytes(shape: ModelShape, value_bytes: int) -> int:
    widest = max(
        (matrix.out_features for layer in shape.layers for matrix in layer.matrices),
        default=shape.hidden_size,
    )
    values = _STEP_ROWS * (4 * widest + 8 * shape.hidden_size) + _ATTENTION_VALUES
    values += shape.speech.encoder_values if shape.speech else 0
    return _RUNTIME_BYTES + values * value_bytes + _SEQUENCES * shape.vocab_size * 4 * _SCORE_COPIES
