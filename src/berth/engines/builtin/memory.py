"""The built-in engine: on its own kernels on a CPU, or under PyTorch anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.checkpoints.shape import ModelShape
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.memory import (
    DEFAULT_HOST_KV_TOKENS,
    CapacityRequest,
    DeviceBudget,
    MemoryEstimate,
    MemoryEstimator,
    shortfall,
)
from berth.engines.builtin import memory_torch
from berth.engines.installing import torch_advice
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.inputs import EngineInstall
from berth.planner.plan import MemoryUsage, ParallelConfig
from berth.utils.units import MIB, pluralize, round_up

_BLOCK_TOKENS = 16
_SLOTS = 192  # sequences that decode in one step
_USUAL_BEAMS = 5
_HOST_WINDOWS = 16
_CARD_WINDOWS = 48
_HOST_TEXT_ROWS = 512
_CARD_TEXT_ROWS = 8192
_OVERHEAD_BYTES = 300 * MIB
_WEIGHT_BYTES = {"float32": 4, "int8": 1 + 2 / 64, "int4": 1 / 2 + 2 / 32}  # with their scales
_CACHE_BYTES = {"float32": 4, "int8": 2, "int4": 2}
_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}


@dataclass(frozen=True)
class _Costs:
    """On one device."""

    precision: str
    weights_bytes: int
    overhead_bytes: int
    value_bytes: int  # in the cache
    token_bytes: int
    spare_bytes: int  # that the cache may grow into


class BuiltinMemoryEstimator(MemoryEstimator):
    def __init__(self, shape: ModelShape, runtime: DeploymentConfig, build: EngineInstall) -> None:
        super().__init__(shape, runtime, build)
        self._on_torch = runtime.executor == "torch" or "cpu" not in build.backends
        if self._on_torch and not build.has_torch:
            raise InputError(f"--executor torch needs PyTorch. {torch_advice('cpu')}.")
        if any(not flag.from_file for flag in self.flags.items):
            raise InputError(
                "The built-in engine takes no --engine-args. Leave them out, or choose the "
                "--engine that they are for."
            )
        self._precision = runtime.precision or self._from_dtype()
        if self._on_torch and self._precision not in (None, *memory_torch.VALUE_BYTES):
            raise InputError(
                f"--precision is {self._precision!r}; under PyTorch it is auto, bfloat16, float16 "
                "or float32."
            )
        if not self._on_torch and self._precision not in (None, *_WEIGHT_BYTES):
            raise InputError(
                f"--precision is {self._precision!r}; on a CPU it is auto, int8, int4 or float32."
            )
        if idle := [flag for flag in self.flags.items if flag.key != "--dtype"]:
            self.warnings.append(
                f"The engine flags in {idle[0].origin} are for vLLM, and do not apply here: "
                f"{', '.join(flag.name for flag in idle)}."
            )
        if runtime.kv_tokens and (runtime.context or 0) > runtime.kv_tokens:
            raise InputError(
                f"--kv-tokens {runtime.kv_tokens} cannot hold one --context of {runtime.context}."
            )

    def _from_dtype(self) -> str | None:
        """A file's flags are vLLM's. Of those, only this one means something here."""
        flag = self.flags.find("--dtype")
        given = self.flags.choice(
            "--dtype", among=("auto", *_DTYPE_SPELLINGS, *memory_torch.VALUE_BYTES)
        )
        if not flag or given in (None, "auto"):
            return None
        dtype = _DTYPE_SPELLINGS.get(given or "", given)
        if self._on_torch or dtype == "float32":
            return dtype
        self.warnings.append(
            f"{flag.origin}: dtype {given} runs as float32, as the built-in engine has no 16-bit "
            "arithmetic on a CPU. --precision int8 is faster."
        )
        return "float32"

    def parallel_configs(self) -> list[ParallelConfig]:
        if (self.runtime.tensor_parallel or 1) * (self.runtime.pipeline_parallel or 1) > 1:
            raise InputError(
                "The built-in engine does not split a model. Leave out --tensor-parallel and "
                "--pipeline-parallel; --replicas makes more copies."
            )
        return [ParallelConfig()]

    def objection(self, device: Device) -> str | None:
        if self._precision == "bfloat16" and (capability := device.compute_capability or 80) < 80:
            return f"bfloat16 needs compute capability 8.0, and it has {capability / 10}"
        return None

    def _costs(self, room: DeviceBudget) -> _Costs:
        shape, device = self.shape, room.device
        if self._on_torch:
            precision = self._precision or memory_torch.usual_precision(shape, device)
            value_bytes = memory_torch.VALUE_BYTES[precision]
            weights_bytes = int(shape.num_params * value_bytes)
            overhead_bytes = memory_torch.overhead_bytes(shape, value_bytes)
        else:
            # Stored embeddings are compared with those of other servers, so they stay exact.
            precision = self._precision or ("float32" if shape.is_embedding else "int8")
            value_bytes = _CACHE_BYTES[precision]
            each_bytes = _WEIGHT_BYTES[precision]
            tables = (
                shape.vocab_size * shape.hidden_size * (1 if shape.tied_embeddings else 2)
            )  # never int4
            more_bytes = max(0, _WEIGHT_BYTES["int8"] - each_bytes)
            weights_bytes = int(shape.num_params * each_bytes + tables * more_bytes)
            overhead_bytes = _OVERHEAD_BYTES + (
                4 * shape.speech.encoder_values if shape.speech else 0
            )
        lanes = 1 if self._on_torch else 16
        attentions = [layer.attention for layer in shape.layers if layer.attention]
        values = sum(2 * each.kv_heads * round_up(each.key_size, lanes) for each in attentions)
        # Of the host's memory, half of what remains is left to everything else on the machine.
        share = 0.5 if device.shared_memory else 0.9
        spare_bytes = int((room.free_bytes - weights_bytes - overhead_bytes) * share)
        if shape.is_embedding:  # a token's activations
            values = 2 * (12 * shape.hidden_size + shape.mlp_width)
        token_bytes = max(1, values) * value_bytes
        return _Costs(
            precision, weights_bytes, overhead_bytes, value_bytes, token_bytes, spare_bytes
        )

    def estimate(self, rooms: Sequence[DeviceBudget], demand: CapacityRequest) -> MemoryEstimate:
        costs, device = self._costs(rooms[0]), rooms[0].device
        context_tokens = round_up(demand.context, _BLOCK_TOKENS)
        reasons, flags, window_bytes, windows = [], Flags(), 0, 0
        if speech := self.shape.speech:
            # A context is a window of audio, with the tokens of a search of the usual width.
            needed_tokens = _USUAL_BEAMS * context_tokens
            if (self.runtime.kv_tokens or needed_tokens) < needed_tokens:
                raise InputError(
                    f"--kv-tokens {self.runtime.kv_tokens} cannot hold one search of a speech "
                    f"model. Give at least {needed_tokens}, or leave it out."
                )
            window_bytes = speech.cross_kv_values * costs.value_bytes
            windows = self._windows(costs, demand, device, window_bytes, needed_tokens)
            tokens = windows * needed_tokens
            flags = flags.plus("--windows", windows)
            heard = pluralize(windows, "window")
            reasons.append(f"It hears {heard} of 30 s at once; --concurrency asks for more.")
        elif (
            self.shape.is_embedding
        ):  # it keeps nothing between steps, and one layer's keys within one
            needed_tokens = context_tokens
            tokens = max(
                context_tokens, _HOST_TEXT_ROWS if device.shared_memory else _CARD_TEXT_ROWS
            )
        else:
            needed_tokens = tokens = demand.contexts * context_tokens
            if demand.fill:
                spare_tokens = (
                    costs.spare_bytes // costs.token_bytes // _BLOCK_TOKENS * _BLOCK_TOKENS
                )
                most = DEFAULT_HOST_KV_TOKENS if device.shared_memory else _SLOTS * context_tokens
                tokens = max(tokens, min(most, spare_tokens))
        tokens = round_up(self.runtime.kv_tokens or tokens, _BLOCK_TOKENS)
        cache_bytes = windows * window_bytes + tokens * costs.token_bytes
        shares = (MemoryUsage(costs.weights_bytes, costs.overhead_bytes, cache_bytes),)
        if not self._precision and costs.precision == "int8":
            reasons.append("Weights are rounded to int8; --precision float32 keeps them exact.")
        elif not self._precision:
            reasons.append(f"It computes in {costs.precision}; --precision chooses another type.")
        flags = Flags().plus("--precision", costs.precision).plus("--kv-tokens", tokens) + flags
        if self.runtime.speculation == "off" and not self._on_torch:
            flags = flags.plus("--no-speculation")
        return MemoryEstimate(
            shares,
            shortfall(shares, rooms) + max(0, needed_tokens - tokens) * costs.token_bytes,
            tokens,
            windows or tokens / context_tokens,
            2 * windows or _SLOTS,  # so that the next window is ready as one ends
            flags.plus("--executor", "torch") if self._on_torch else flags,
            host_bytes=memory_torch.HOST_BYTES if device.backend != "cpu" else 0,
            reasons=tuple(reasons),
        )

    def _windows(
        self,
        costs: _Costs,
        demand: CapacityRequest,
        device: Device,
        window_bytes: int,
        search_tokens: int,
    ) -> int:
        if not demand.fill:
            return demand.contexts
        usual = _HOST_WINDOWS if device.shared_memory else _CARD_WINDOWS
        each_bytes = window_bytes + search_tokens * costs.token_bytes
        return max(demand.contexts, min(usual, costs.spare_bytes // each_bytes))
