"""Estimates the built-in engine's memory, on its CPU kernels or under PyTorch.

The sizes of the KV cache and the activations come from tracing the model (`ModelProfile`). The
allowances for PyTorch follow from the tensors of one step, and have not been measured on a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.config.flags import Flags
from berth.engines import base
from berth.engines.base import CapacityRequest, DeviceBudget, MemoryUsage, ParallelConfig
from berth.engines.base.memory import DEFAULT_HOST_KV_TOKENS, count_shortfall
from berth.engines.builtin.flags import read_precision
from berth.engines.builtin.install import TORCH, BuiltinFinder
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.models.profile import profile_model
from berth.models.registry import load_model
from berth.protocol.engine_limits import BLOCK_SIZE, GPU_MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS
from berth.protocol.speech import DEFAULT_SPEECH_BEAM_WIDTH
from berth.utils.units import GIB, MIB, pluralize, round_up

_DEFAULT_HOST_WINDOWS, _DEFAULT_GPU_WINDOWS = 16, 48  # Audio windows that are decoded at once.
_HOST_EMBEDDING_BATCH_TOKENS, _GPU_EMBEDDING_BATCH_TOKENS = 512, 8192
_CPU_OVERHEAD_BYTES = 300 * MIB
_CPU_PARAM_BYTES = {"float32": 4, "int8": 1 + 2 / 64, "int4": 1 / 2 + 2 / 32}  # With the scales.
_CPU_HEAD_PADDING = 16  # The CPU kernels pad each cached head to a multiple of this.
_TORCH_HOST_BYTES = 2 * GIB  # PyTorch and the driver's libraries, in host memory.
_TORCH_RUNTIME_BYTES = 1 * GIB  # The driver's context, workspaces and CUDA graphs.
_TORCH_LOGITS_COPIES = 12  # Float32 copies, while the logits are filtered, sorted and sampled.
_TORCH_ATTENTION_VALUES = 4 * 2**26  # Gathered keys and values, and masks.


@dataclass(frozen=True)
class _Costs:
    """What the model costs on one device, before the size of its KV cache is chosen."""

    precision: str
    weights_bytes: int
    overhead_bytes: int
    token_bytes: int  # One token in the KV cache. For an embedding model, one token in a batch.
    window_bytes: int  # The cross-attention keys and values of one audio window.
    spare_bytes: int  # The memory into which the KV cache may grow.


class BuiltinMemoryEstimator(base.MemoryEstimator):
    """Sizes one replica on one device, and writes the engine's `--precision` and `--kv-tokens`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        config, install = self.config, self.install
        self._uses_torch = config.executor == "torch" or "cpu" not in install.backends
        if self._uses_torch and TORCH in install.missing_components:
            message = f"--executor torch needs PyTorch. {BuiltinFinder().install_advice('cpu')}."
            raise InputError(message, code="engine_not_installed")
        self._precision, self.warnings = read_precision(config, self._uses_torch)
        if config.kv_tokens and (config.context or 0) > config.kv_tokens:
            raise InputError(
                f"--kv-tokens {config.kv_tokens} cannot hold one --context of {config.context}. "
                "Raise --kv-tokens, or lower --context.",
                code="conflicting_options",
            )
        self._profile = profile_model(load_model(self.checkpoint))

    def parallel_configs(self) -> list[ParallelConfig]:
        if (self.config.tensor_parallel or 1) * (self.config.pipeline_parallel or 1) > 1:
            raise InputError(
                "The built-in engine does not split a model. Leave out --tensor-parallel and "
                "--pipeline-parallel, and use --replicas for more copies.",
                code="invalid_parallelism",
            )
        return [ParallelConfig()]

    def estimate(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest
    ) -> base.MemoryEstimate:
        costs, device = self._compute_costs(budgets[0]), budgets[0].device
        context_tokens, num_windows = round_up(request.context, BLOCK_SIZE), 0
        if self.shape.is_speech:
            min_tokens, num_windows = self._size_speech(costs, request, device, context_tokens)
            kv_tokens = num_windows * min_tokens
        elif self.shape.is_embedding:  # It has no KV cache, so `kv_tokens` is the size of a batch.
            is_host = device.shared_memory
            batch_tokens = _HOST_EMBEDDING_BATCH_TOKENS if is_host else _GPU_EMBEDDING_BATCH_TOKENS
            min_tokens, kv_tokens = context_tokens, max(context_tokens, batch_tokens)
        else:
            min_tokens = kv_tokens = request.contexts * context_tokens
            if request.fill:
                spare_tokens = costs.spare_bytes // costs.token_bytes // BLOCK_SIZE * BLOCK_SIZE
                max_gpu_tokens = MAX_NUM_SEQS * context_tokens
                max_tokens = DEFAULT_HOST_KV_TOKENS if device.shared_memory else max_gpu_tokens
                kv_tokens = max(kv_tokens, min(max_tokens, spare_tokens))
        kv_tokens = round_up(self.config.kv_tokens or kv_tokens, BLOCK_SIZE)
        kv_bytes = num_windows * costs.window_bytes + kv_tokens * costs.token_bytes
        usages = (MemoryUsage(costs.weights_bytes, costs.overhead_bytes, kv_bytes),)
        missing_bytes = max(0, min_tokens - kv_tokens) * costs.token_bytes

        flags = Flags().plus("--precision", costs.precision).plus("--kv-tokens", kv_tokens)
        if num_windows:
            flags = flags.plus("--windows", num_windows)
        if self._uses_torch:
            flags = flags.plus("--executor", "torch")
        elif self.config.speculation == "off":
            flags = flags.plus("--no-speculation")
        return base.MemoryEstimate(
            device_memory=usages,
            shortfall_bytes=count_shortfall(usages, budgets) + missing_bytes,
            kv_tokens=kv_tokens,
            full_contexts=num_windows or kv_tokens / context_tokens,
            # Twice as many audio requests are admitted, so that one is ready when a window ends.
            max_num_seqs=2 * num_windows or MAX_NUM_SEQS,
            flags=flags,
            host_bytes=0 if device.backend == "cpu" else _TORCH_HOST_BYTES,
            reasons=self._explain(costs.precision, num_windows),
        )

    def _size_speech(
        self, costs: _Costs, request: CapacityRequest, device: Device, context_tokens: int
    ) -> tuple[int, int]:
        """Return the KV tokens of one window's beam search, and the number of windows.

        For a speech model, each of the request's contexts is one audio window.
        """
        search_tokens = DEFAULT_SPEECH_BEAM_WIDTH * context_tokens
        if (self.config.kv_tokens or search_tokens) < search_tokens:
            raise InputError(
                f"--kv-tokens {self.config.kv_tokens} cannot hold one beam search of a speech "
                f"model. Give at least {search_tokens}, or leave the option out.",
                code="conflicting_options",
            )
        if not request.fill:
            return search_tokens, request.contexts
        default = _DEFAULT_HOST_WINDOWS if device.shared_memory else _DEFAULT_GPU_WINDOWS
        fitting = costs.spare_bytes // (costs.window_bytes + search_tokens * costs.token_bytes)
        return search_tokens, max(request.contexts, min(default, fitting))

    def _explain(self, precision: str, num_windows: int) -> tuple[str, ...]:
        reasons = []
        if num_windows:
            reasons.append(
                f"The engine decodes up to {pluralize(num_windows, 'audio window')} of 30 s at "
                "once. Raise --concurrency for more."
            )
        if not self._precision and precision == "int8":
            reasons.append("Weights are quantized to int8. --precision float32 keeps them exact.")
        elif not self._precision:
            reasons.append(f"The model runs in {precision}. --precision chooses another type.")
        return tuple(reasons)

    def _default_precision(self, device: Device) -> str:
        if not self._uses_torch:
            # Stored embeddings get compared with those of other servers, so they must be exact.
            return "float32" if self.shape.is_embedding else "int8"
        if device.backend == "cpu":
            return "float32"
        # Whisper was trained in float16, but language models may overflow it.
        has_bfloat16 = device.backend != "metal" and (device.compute_capability or 80) >= 80
        return "bfloat16" if has_bfloat16 and not self.shape.is_speech else "float16"

    def _compute_costs(self, budget: DeviceBudget) -> _Costs:
        profile, num_params = self._profile, self.shape.num_params
        precision = self._precision or self._default_precision(budget.device)
        value_bytes = 4 if precision == "float32" else 2  # Quantized models cache in float16.
        encoder_width = 16 * profile.hidden_size + 2 * profile.max_encoder_activation_width
        encoder_values = profile.encoder_positions * encoder_width
        if self._uses_torch:
            weights_bytes = num_params * value_bytes
            step_width = 4 * profile.max_activation_width + 8 * profile.hidden_size
            step_values = GPU_MAX_NUM_BATCHED_TOKENS * step_width + _TORCH_ATTENTION_VALUES
            logits_bytes = MAX_NUM_SEQS * self.shape.vocab_size * 4 * _TORCH_LOGITS_COPIES
            overhead_bytes = _TORCH_RUNTIME_BYTES + logits_bytes
            overhead_bytes += (step_values + encoder_values) * value_bytes
        else:
            # The embedding and the LM head are never quantized below int8.
            param_bytes = _CPU_PARAM_BYTES[precision]
            extra_bytes = max(0, _CPU_PARAM_BYTES["int8"] - param_bytes)
            vocabulary_params = profile.num_vocabulary_parameters
            weights_bytes = int(num_params * param_bytes + vocabulary_params * extra_bytes)
            overhead_bytes = _CPU_OVERHEAD_BYTES + 4 * encoder_values

        if self.shape.is_embedding:
            token_values = 2 * (12 * profile.hidden_size + profile.max_activation_width)
        else:
            padding = 1 if self._uses_torch else _CPU_HEAD_PADDING
            token_values = sum(
                2 * cache.num_kv_heads * round_up(cache.head_size, padding)
                for cache in profile.kv_caches
            )
        # In host memory, half of what remains is left to the machine's other programs.
        fraction = 0.5 if budget.device.shared_memory else 0.9
        return _Costs(
            precision=precision,
            weights_bytes=weights_bytes,
            overhead_bytes=overhead_bytes,
            token_bytes=max(1, token_values) * value_bytes,
            window_bytes=profile.cross_kv_values * value_bytes,
            spare_bytes=int((budget.free_bytes - weights_bytes - overhead_bytes) * fraction),
        )
