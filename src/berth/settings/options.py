"""The placement options, which the command line, `BERTH_*` variables and Python spell alike."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from berth.errors import InputError
from berth.settings.flags import Flags
from berth.settings.runtime import Runtime

Parser = Callable[[str, Any], Any]  # from the option's name, for errors, and what was given


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str
    help: str
    parse: Parser
    repeatable: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"BERTH_{self.key.upper()}"


def parse_count(option: str, given: object, *, least: int = 1, most: int = 2**30) -> int | None:
    """`auto`, or a whole number; `32k` is 32 x 1024, as contexts are named."""
    word = str(given).strip().lower()
    if word == "auto":
        return None
    if match := re.fullmatch(r"(-?[0-9]{1,12})(k?)", word):
        count = int(match[1]) * (1024 if match[2] else 1)
        if least <= count <= most:
            return count
    raise InputError(f"{option} is {given!r}; give auto or a whole number from {least} to {most}.")


def _word(option: str, given: object, *, among: Sequence[str] = ()) -> str | None:
    word = re.sub(r"^(llama|built)[-._]", r"\1", str(given).strip().lower())
    if word == "auto":
        return None
    if not word or (among and word not in among):
        choices = f"auto, {', '.join(among[:-1])} or {among[-1]}" if among else "a name"
        raise InputError(f"{option} is {given!r}; give {choices}.")
    return word


def _several(given: object) -> list[str]:
    return [str(part) for part in (given if isinstance(given, list | tuple) else [given])]


def _selectors(option: str, given: object) -> tuple[str, ...]:
    words = [word.strip() for part in _several(given) for word in part.split(",") if word.strip()]
    if not words:  # an unset shell variable must not mean every device
        raise InputError(f"{option} is empty. Name a device, or leave the option out.")
    return () if [word.lower() for word in words] == ["auto"] else tuple(words)


def _paths(option: str, given: object) -> tuple[str, ...]:
    return tuple(_several(given))


def _flags(option: str, given: Any) -> Flags:
    return Flags.parse(given, option)


_ENGINES = partial(_word, among=("builtin", "vllm", "llamacpp"))
_PRECISIONS = partial(_word, among=("float32", "bfloat16", "float16", "int8", "int4"))
_SMALL = partial(parse_count, most=16384)
OPTIONS = (
    Option("device", "LIST", "Candidates, as in cpu, 0-3, cuda:1, integrated.", _selectors, True),
    Option("exclude-device", "LIST", "Devices to leave alone.", _selectors, True),
    Option("engine", "auto|builtin|vllm|llamacpp", "What runs the model.", _ENGINES),
    Option("engine-path", "PATH", "A vllm or llama-server program, or its folder.", _paths, True),
    Option("engine-args", "FLAGS", "The engine's own flags, in one string.", _flags),
    Option("backend", "NAME", "The driver stack: cpu, cuda, rocm, xpu, metal, vulkan.", _word),
    Option("replicas", "N", "Copies of each model; auto is as many as fit.", _SMALL),
    Option("tensor-parallel", "N", "Devices that share each layer.", _SMALL),
    Option("pipeline-parallel", "N", "Stages that the layers are divided into.", _SMALL),
    Option("context", "N", "Tokens in a prompt and its answer.", partial(parse_count, least=2)),
    Option("concurrency", "N", "Full contexts that a model's replicas hold at once.", _SMALL),
    Option("threads", "N", "Threads for each replica.", partial(parse_count, most=512)),
    Option("precision", "TYPE", "How weights are held; on a CPU, auto is int8.", _PRECISIONS),
    Option("kv-tokens", "N", "Tokens in each built-in replica's cache.", parse_count),
    Option("llamacpp", "BACKEND", "Lemonade's --engine llamacpp --backend BACKEND.", _word),
    Option("llamacpp-device", "LIST", "One replica, spread over these.", _selectors, True),
    Option("llamacpp-args", "FLAGS", "Lemonade's --engine-args.", _flags),
    Option(
        "ctx-size", "N", "Lemonade's --context; 0 is the model's.", partial(parse_count, least=-1)
    ),
)
_LEMONADE_TWINS = {
    "llamacpp": "backend",
    "llamacpp_device": "device",
    "llamacpp_args": "engine_args",
    "ctx_size": "context",
}


def runtime_from(given: Mapping[str, object], environ: Mapping[str, str]) -> Runtime:
    """`given` is keyed as Python spells the options. A value of None was not given."""
    options = {option.key: option for option in OPTIONS}
    if unknown := given.keys() - options.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(options)}")
    named = {key for key, value in given.items() if value not in (None, [], ())}
    twins = _LEMONADE_TWINS | {ours: theirs for theirs, ours in _LEMONADE_TWINS.items()}
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for key, option in options.items():
        if key in named:
            origins[key] = f"--{option.name}"
            values[key] = option.parse(origins[key], given[key])
        elif environ.get(option.variable) and twins.get(key) not in named:
            origins[key] = option.variable
            values[key] = option.parse(origins[key], environ[option.variable])

    if lemonade := [key for key in _LEMONADE_TWINS if key != "ctx_size" and values.get(key)]:
        if values.get("engine") not in (None, "llamacpp"):
            raise InputError(f"{origins[lemonade[0]]} contradicts --engine {values['engine']}.")
        values["engine"] = "llamacpp"
    for theirs, ours in _LEMONADE_TWINS.items():
        if theirs in values:
            if values.get(ours, values[theirs]) != values[theirs]:
                raise InputError(
                    f"{origins[theirs]} and {origins[ours]} are one setting; give one."
                )
            values[ours] = values[theirs]
    context = values.get("context")
    return Runtime(
        engine=values.get("engine"),
        engine_paths=values.get("engine_path", ()),
        engine_args=values.get("engine_args", Flags()),
        backend=None if values.get("backend") == "system" else values.get("backend"),
        devices=values.get("device", ()),
        excluded=values.get("exclude_device", ()),
        spread=bool(values.get("llamacpp_device")),
        replicas=values.get("replicas"),
        tensor_parallel=values.get("tensor_parallel"),
        pipeline_parallel=values.get("pipeline_parallel"),
        context=context if context and context > 0 else None,
        own_context=context == 0,
        concurrency=values.get("concurrency"),
        threads=values.get("threads"),
        precision=values.get("precision"),
        kv_tokens=values.get("kv_tokens"),
    )
