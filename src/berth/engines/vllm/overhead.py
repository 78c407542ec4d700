"""The GPU memory that vLLM uses beside the weights and the KV cache.

docs/design/memory-model.md gives the evidence for these formulas.
"""

from dataclasses import dataclass

from berth.checkpoints.shape import ModelShape
from berth.engines.base.install import Version
from berth.engines.vllm import versions
from berth.hardware.inventory import Device
from berth.utils.units import GIB, MIB

_PCIE_NCCL_BYTES = 600 * MIB
_DRIVER_CONTEXT_BYTES = 512 * MIB
_HOST_PROCESS_BYTES = 4 * GIB  # Counted only for a GPU that shares the host's memory.
_NVLINK_CAPABILITIES = (70, 80, 90, 100, 103)
_MAX_CUDA_GRAPH_TOKENS = 512


@dataclass(frozen=True)
class MeasuredOverheads:
    """The terms that are fitted to the logs of real starts. The rest follow from tensor shapes."""

    workspace_gib: float = 0.115  # Used by cuBLAS and compiled kernels in the profiling run.
    libraries_gib: float = 0.07  # Allocated outside PyTorch's allocator.
    larger_libraries_gib: float = 0.25  # Replaces it from `versions.LARGER_LIBRARIES` on.
    rocm_libraries_gib: float = 2.7
    nvlink_nccl_gib: float = 1.82  # NCCL's buffers under tensor parallelism.
    encoder_gib: float = 0.3  # The outputs of a vision encoder.


MEASURED = MeasuredOverheads()


@dataclass(frozen=True)
class BatchConfig:
    """The settings that decide how much memory one step uses."""

    max_num_batched_tokens: int
    max_num_seqs: int
    dtype_bytes: int
    tp_size: int
    enforce_eager: bool


@dataclass(frozen=True)
class Overhead:
    """One rank's overhead, divided by whether `--gpu-memory-utilization` covers it."""

    profiled_bytes: int  # vLLM measures this and subtracts it before it sizes the KV cache.
    unprofiled_bytes: int  # vLLM takes this on top of its share of the GPU.


def uses_v0_engine(version: Version, device: Device) -> bool:
    is_old_gpu = (device.compute_capability or 80) < 80
    return version < (versions.V0_ENGINE_REMOVED if is_old_gpu else versions.V1_ENGINE)


def default_batch_limits(version: Version, device: Device, context: int) -> tuple[int, int]:
    """Return vLLM's own defaults for `max_num_batched_tokens` and `max_num_seqs`."""
    if uses_v0_engine(version, device):  # It chunks the prefill only for a long context.
        return (max(context, 2048) if context <= 32768 else 2048), 256
    if device.memory_bytes < 70 * GIB or "a100" in device.name.lower():
        return 2048, 256
    is_large = version >= versions.LARGE_GPU_BATCHES and device.memory_bytes >= 160 * GIB
    return (16384 if is_large else 8192), 1024


def sampler_bytes(shape: ModelShape, version: Version, dtype_bytes: int) -> int:
    """Return the size of one sequence's logits, three float32 copies and any top-p sort buffers."""
    copy_bytes = 12 if version >= versions.SORT_FREE_TOP_P else 36
    return shape.vocab_size * (dtype_bytes + copy_bytes)


def estimate_overhead(
    shape: ModelShape, version: Version, device: Device, batch: BatchConfig
) -> Overhead:
    """Estimate the overhead on one GPU."""
    sampling_bytes = batch.max_num_seqs * sampler_bytes(shape, version, batch.dtype_bytes)
    profiled_bytes = _peak_activation_bytes(shape, version, batch, sampling_bytes)
    profiled_bytes += _library_bytes(shape, version, device, batch.tp_size)
    # The sampler warms up again after the KV cache has taken the rest of vLLM's share.
    unprofiled_bytes = _DRIVER_CONTEXT_BYTES + sampling_bytes
    if device.shared_memory:
        unprofiled_bytes += _HOST_PROCESS_BYTES

    graph_bytes = 0
    if not batch.enforce_eager:
        graph_bytes = ((1200 if shape.num_experts else 600) + 16 * len(shape.layers)) * MIB
    if version < versions.CUDA_GRAPHS_PROFILED:
        return Overhead(profiled_bytes, unprofiled_bytes + graph_bytes)
    captured_fraction = min(1, max(0.25, 2 * batch.max_num_seqs / _MAX_CUDA_GRAPH_TOKENS))
    return Overhead(profiled_bytes + int(graph_bytes * captured_fraction), unprofiled_bytes)


def _peak_activation_bytes(
    shape: ModelShape, version: Version, batch: BatchConfig, sampling_bytes: int
) -> int:
    """Return the peak of a step, which is either in the forward pass or in the sampler."""
    column_bytes = batch.max_num_batched_tokens * batch.dtype_bytes
    forward_bytes = 3 * (shape.mlp_width // batch.tp_size + shape.hidden_size) * column_bytes
    sampling_bytes += shape.hidden_size * column_bytes
    # The fused MoE kernel has two buffers, each with a row for every token and chosen expert.
    expert_width = shape.expert_width // batch.tp_size
    moe_columns = max(expert_width, shape.hidden_size) + max(2 * expert_width, shape.hidden_size)
    moe_bytes = shape.active_experts * moe_columns * column_bytes
    has_own_moe_kernel = shape.quantization is not None and shape.quantization.method == "mxfp4"
    if version >= versions.PERSISTENT_MOE_BUFFERS and not has_own_moe_kernel:
        return moe_bytes + max(sampling_bytes, forward_bytes)
    return max(sampling_bytes, forward_bytes + moe_bytes)


def _library_bytes(shape: ModelShape, version: Version, device: Device, tp_size: int) -> int:
    """Return the memory of libraries, workspaces and NCCL, which no tensor shape predicts."""
    has_larger_libraries = version >= versions.LARGER_LIBRARIES
    size_gib = MEASURED.larger_libraries_gib if has_larger_libraries else MEASURED.libraries_gib
    if not uses_v0_engine(version, device):
        size_gib += MEASURED.workspace_gib
    if shape.encoder_params:
        size_gib += MEASURED.encoder_gib
    if device.backend == "rocm":
        size_gib += MEASURED.rocm_libraries_gib - MEASURED.libraries_gib
    elif tp_size > 1 and _has_nvlink(device):
        size_gib += MEASURED.nvlink_nccl_gib
    elif tp_size > 1:
        return int(size_gib * GIB) + _PCIE_NCCL_BYTES
    return int(size_gib * GIB)


def _has_nvlink(device: Device) -> bool:
    if device.compute_capability is None:  # An unknown GPU this large is a data-center model.
        return device.memory_bytes >= 70 * GIB
    return device.compute_capability in _NVLINK_CAPABILITIES
