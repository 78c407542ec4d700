"""What vLLM takes on a GPU beside weights and cache. docs/memory.md gives the evidence."""

from dataclasses import dataclass

from berth.checkpoints.shape import ModelShape
from berth.hardware.inventory import Device
from berth.planner.inputs import Version
from berth.utils.units import GIB, MIB


@dataclass(frozen=True)
class MeasuredOverheads:
    """Measured, where the rest follows from tensor shapes. All are in GiB."""

    workspace: float = 0.115  # of cuBLAS and compiled kernels, during the profiling run
    libraries: float = 0.07  # outside PyTorch's allocator
    newer_libraries: float = 0.25  # from 0.18
    rocm_libraries: float = 2.7
    nvlink_buffers: float = 1.82  # NCCL's, under tensor parallelism
    encoder: float = 0.3  # the outputs of a vision tower


MEASURED = MeasuredOverheads()
_PCIE_BUFFER_BYTES = 600 * MIB
_DRIVER_CONTEXT_BYTES = 512 * MIB
_HOST_PROCESS_BYTES = 4 * GIB  # counts where the GPU has no memory of its own
_NVLINK_CAPABILITIES = (70, 80, 90, 100, 103)
_MOST_CAPTURED_TOKENS = 512


@dataclass(frozen=True)
class Batch:
    tokens: int
    sequences: int
    dtype_bytes: int
    tensor: int
    eager: bool


@dataclass(frozen=True)
class Overhead:
    inside_bytes: int  # vLLM takes this from its share of the card before it sizes the cache
    outside_bytes: int  # and this from beyond its share


def is_v0(version: Version, device: Device) -> bool:
    """The older engine, which also stood in on older cards until it was removed."""
    return version < (0, 8) or (version < (0, 11) and (device.compute_capability or 80) < 80)


def default_batch(version: Version, device: Device, context: int) -> tuple[int, int]:
    """Tokens and sequences in a step."""
    if is_v0(version, device):
        return (max(context, 2048) if context <= 32768 else 2048), 256
    if device.memory_bytes < 70 * GIB or "a100" in device.name.lower():
        return 2048, 256
    return 16384 if version >= (0, 35) and device.memory_bytes >= 160 * GIB else 8192, 1024


def sampler_bytes(shape: ModelShape, version: Version, sequences: int, dtype_bytes: int) -> int:
    """Logits and three float32 copies. Before 0.17, top-p sorted them, with int64 indices."""
    return sequences * shape.vocab_size * (dtype_bytes + (12 if version >= (0, 17) else 36))


def overhead(
    shape: ModelShape, version: Version, device: Device, batch: Batch, measured: MeasuredOverheads
) -> Overhead:
    value_bytes = batch.tokens * batch.dtype_bytes  # for one column of activations
    sampling = sampler_bytes(shape, version, batch.sequences, batch.dtype_bytes)
    forward = 3 * (shape.mlp_width // batch.tensor + shape.hidden_size) * value_bytes
    # Fused experts hold two buffers with a row for each choice of expert.
    width = shape.expert_width // batch.tensor
    columns = max(width, shape.hidden_size) + max(2 * width, shape.hidden_size)
    routing = shape.active_experts * columns * value_bytes
    own_kernels = shape.quantization is not None and shape.quantization.method == "mxfp4"
    held = routing if version >= (0, 13) and not own_kernels else 0  # else freed before sampling
    inside = held + max(sampling + shape.hidden_size * value_bytes, forward + routing - held)

    gib = measured.newer_libraries if version >= (0, 18) else measured.libraries
    gib += measured.workspace * (not is_v0(version, device))
    gib += measured.encoder * bool(shape.encoder_params)
    if device.backend == "rocm":
        gib += measured.rocm_libraries - measured.libraries
    elif batch.tensor > 1 and _has_nvlink(device):
        gib += measured.nvlink_buffers
    elif batch.tensor > 1:
        inside += _PCIE_BUFFER_BYTES
    inside += int(gib * GIB)

    graphs = (
        (600 + 16 * len(shape.layers) + 600 * bool(shape.num_experts)) * MIB * (not batch.eager)
    )
    # The sampler warms up again once the cache has taken all of the share.
    outside = _DRIVER_CONTEXT_BYTES + sampling + _HOST_PROCESS_BYTES * device.shared_memory
    if version < (0, 21):
        return Overhead(inside, outside + graphs)
    captured = min(1, max(0.25, 2 * batch.sequences / _MOST_CAPTURED_TOKENS))
    return Overhead(inside + int(graphs * captured), outside)


def _has_nvlink(device: Device) -> bool:
    """A card that is only described is taken for a data-centre one by its size."""
    if device.compute_capability is None:
        return device.memory_bytes >= 70 * GIB
    return device.compute_capability in _NVLINK_CAPABILITIES
