"""The built-in engine on a CPU."""

from collections.abc import Sequence

from berth.checkpoints.shape import ModelShape, Speech
from berth.errors import InputError
from berth.planner.inputs import Build
from berth.planner.memory.sizer import DEFAULT_HOST_KV_TOKENS, Demand, Fit, Room, Sizer, shortfall
from berth.planner.plan import Memory, Split
from berth.settings.flags import Flags
from berth.settings.runtime import Runtime
from berth.units import MIB, counted, round_up

_BLOCK_TOKENS = 16
_SLOTS = 192  # sequences that decode in one step
_USUAL_BEAMS = 5
_USUAL_WINDOWS = 16
_OVERHEAD_BYTES = 300 * MIB
_WEIGHT_BYTES = {"float32": 4, "int8": 1 + 2 / 64}  # int8 has a bfloat16 scale for each 64
_CACHE_BYTES = {"float32": 4, "int8": 2}


class BuiltinSizer(Sizer):
    def __init__(self, shape: ModelShape, runtime: Runtime, build: Build) -> None:
        super().__init__(shape, runtime, build)
        # A file's flags are vLLM's. Of those, only a dtype means something here.
        dtype = self.flags.find("--dtype")
        as_given = dtype and dtype.values != ("auto",) and not runtime.precision
        self._precision = runtime.precision or ("float32" if as_given else "int8")
        if dtype and as_given and dtype.values not in (("float32",), ("float",)):
            self.warnings.append(
                f"{dtype.origin}: dtype {' '.join(dtype.values)} runs as float32, as the built-in "
                "engine has no 16-bit arithmetic on a CPU. --precision int8 is faster."
            )
        if idle := [flag for flag in self.flags.items if flag.key != "--dtype"]:
            self.warnings.append(
                f"The engine flags in {idle[0].origin} are for vLLM, and do not apply here: "
                f"{', '.join(flag.name for flag in idle)}."
            )
        if self._precision not in _WEIGHT_BYTES:
            raise InputError(
                f"--precision is {self._precision!r}; on a CPU it is auto, int8 or float32."
            )
        if any(not flag.from_file for flag in self.flags.items):
            raise InputError(
                "The built-in engine takes no --engine-args. Leave them out, or choose the "
                "--engine that they are for."
            )
        if runtime.kv_tokens and (runtime.context or 0) > runtime.kv_tokens:
            raise InputError(
                f"--kv-tokens {runtime.kv_tokens} cannot hold one --context of {runtime.context}."
            )
        rounded = "Weights are rounded to int8; --precision float32 keeps them exact."
        self._reasons = () if runtime.precision or as_given else (rounded,)
        self._weights_bytes = int(shape.weights * _WEIGHT_BYTES[self._precision])
        attentions = [layer.attention for layer in shape.layers if layer.attention]
        values = sum(2 * each.kv_heads * round_up(each.key_size, 16) for each in attentions)
        self._token_bytes = max(1, values) * _CACHE_BYTES[self._precision]

    def splits(self) -> list[Split]:
        if (self.runtime.tensor_parallel or 1) * (self.runtime.pipeline_parallel or 1) > 1:
            raise InputError(
                "The built-in engine does not split a model. Leave out --tensor-parallel and "
                "--pipeline-parallel; --replicas makes more copies."
            )
        return [Split()]

    def fit(self, rooms: Sequence[Room], demand: Demand) -> Fit:
        if self.shape.speech:
            return self._fit_speech(rooms, demand, self.shape.speech)
        context_tokens = round_up(demand.context, _BLOCK_TOKENS)
        needed_tokens = tokens = demand.contexts * context_tokens
        if self.runtime.kv_tokens:
            tokens = round_up(self.runtime.kv_tokens, _BLOCK_TOKENS)
        elif demand.fill:
            # Half of what remains is left to everything else on the machine.
            spare_bytes = (rooms[0].free_bytes - self._weights_bytes - _OVERHEAD_BYTES) // 2
            spare_tokens = spare_bytes // self._token_bytes // _BLOCK_TOKENS * _BLOCK_TOKENS
            tokens = max(tokens, min(DEFAULT_HOST_KV_TOKENS, spare_tokens))
        shares = (Memory(self._weights_bytes, _OVERHEAD_BYTES, tokens * self._token_bytes),)
        lacking_bytes = max(0, needed_tokens - tokens) * self._token_bytes
        return Fit(
            shares,
            shortfall(shares, rooms) + lacking_bytes,
            tokens,
            tokens / context_tokens,
            _SLOTS,
            Flags().plus("--precision", self._precision).plus("--kv-tokens", tokens),
            reasons=self._reasons,
        )

    def _fit_speech(self, rooms: Sequence[Room], demand: Demand, speech: Speech) -> Fit:
        """A context is a window of audio, with the tokens of a search of the usual width."""
        overhead_bytes = _OVERHEAD_BYTES + 4 * speech.encoder_values
        window_bytes = speech.window_values * _CACHE_BYTES[self._precision]
        search_tokens = _USUAL_BEAMS * round_up(demand.context, _BLOCK_TOKENS)
        windows = demand.contexts
        if demand.fill:
            spare_bytes = (rooms[0].free_bytes - self._weights_bytes - overhead_bytes) // 2
            each_bytes = window_bytes + search_tokens * self._token_bytes
            windows = max(windows, min(_USUAL_WINDOWS, spare_bytes // each_bytes))
        tokens = round_up(self.runtime.kv_tokens or windows * search_tokens, _BLOCK_TOKENS)
        cache_bytes = windows * window_bytes + tokens * self._token_bytes
        shares = (Memory(self._weights_bytes, overhead_bytes, cache_bytes),)
        lacking_bytes = max(0, search_tokens - tokens) * self._token_bytes
        flags = Flags().plus("--precision", self._precision).plus("--kv-tokens", tokens)
        reasons = [
            f"It hears {counted(windows, 'window')} of 30 s at once; --concurrency asks for more."
        ]
        return Fit(
            shares,
            shortfall(shares, rooms) + lacking_bytes,
            tokens,
            windows,
            2 * windows,  # so that the next is ready as one ends
            flags.plus("--windows", windows),
            reasons=(*reasons, *self._reasons),
        )
