"""The engine to try first for a model, and where the built-in one could run it."""

from collections.abc import Sequence

from berth.config.settings import ENGINE_TITLES, EngineName
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.inputs import EngineInstall, ModelRequest

_MOST_OF_A_CARD = 0.75  # that 16-bit weights may take, and leave beams a cache


def first_choice(
    request: ModelRequest, builds: Sequence[EngineInstall], devices: Sequence[Device]
) -> EngineName:
    runtime = request.config
    if request.shape.speech:
        if runtime.engine not in (None, "builtin"):
            raise InputError(
                f"{request.name} is a speech model, which only the built-in engine runs."
            )
        return "builtin"
    asked, is_gguf = runtime.engine, request.shape.format == "gguf"
    if asked and is_gguf != (asked == "llamacpp"):
        has, needs = ("GGUF", "safetensors") if is_gguf else ("safetensors", "GGUF")
        raise InputError(
            f"{request.name} is in {has}, and Berth runs {ENGINE_TITLES[asked]} on {needs}. Name "
            "a copy in that format, or leave the engine to Berth."
        )
    if asked or is_gguf:
        return asked or "llamacpp"
    if request.shape.is_embedding and not request.builtin_objection and not runtime.engine_args:
        return "builtin"  # vLLM would take a whole card for it
    return "builtin" if runtime.executor or _suits_beams(request, builds, devices) else "vllm"


def _suits_beams(
    request: ModelRequest, builds: Sequence[EngineInstall], devices: Sequence[Device]
) -> bool:
    """vLLM makes a request for each beam and token, so it is second where beams are the default."""
    runtime = request.config
    is_split = (runtime.tensor_parallel or 1) * (runtime.pipeline_parallel or 1) > 1
    has_own_flags = any(not flag.from_file for flag in runtime.engine_args.items)
    if not request.uses_beam_search or is_split or has_own_flags:
        return False
    cards = builtin_cards(request, builds, devices)
    return any(2 * request.shape.num_params < _MOST_OF_A_CARD * card.free_bytes for card in cards)


def builtin_cards(
    request: ModelRequest, builds: Sequence[EngineInstall], devices: Sequence[Device]
) -> list[Device]:
    """Those on which the built-in engine could run the model."""
    if request.builtin_objection or held_to_the_cpu(request):
        return []
    backends = {name for build in builds if build.engine == "builtin" for name in build.backends}
    return [device for device in devices if device.backend in backends]


def held_to_the_cpu(request: ModelRequest) -> str | None:
    """The option that keeps the built-in engine off the GPUs, if any."""
    runtime = request.config
    if runtime.executor == "cpu":
        return "--executor cpu"
    is_integer = runtime.precision in ("int8", "int4") and not runtime.executor
    return f"--precision {runtime.precision}" if is_integer else None
