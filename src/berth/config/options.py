"""The options, which the command line, `BERTH_*` variables and Python spell alike."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from berth.config.flags import Flags
from berth.config.precedence import (
    ConfigSource,
    Priority,
    Setting,
    make_config_source,
    merge_settings,
    to_deployment_config,
)
from berth.config.settings import DeploymentConfig
from berth.errors import InputError
from berth.utils.units import parse_ranges

_MAX_PORTS = 256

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
    def subject(self) -> str:
        if self in SERVER_OPTIONS:
            return "Limits" if self in LIMIT_OPTIONS else "Service"
        return "Lemonade's spellings" if self.name.startswith(("llama", "ctx")) else "Placement"

    @property
    def variable(self) -> str:
        return f"BERTH_{self.key.upper()}"


def parse_count(option: str, given: object, *, least: int = 1, most: int = 2**30) -> int | None:
    """`auto`, or a whole number; `32k` is 32 x 1024, as contexts are named."""
    word = re.sub(r"(?<=[0-9])[,_\s](?=[0-9]{3}(?![0-9]))", "", str(given).strip().lower())
    if word == "auto":
        return None
    if match := re.fullmatch(r"(-?[0-9]{1,12})(?:\.0+)? ?(k?)", word):
        count = int(match[1]) * (1024 if match[2] else 1)
        if least <= count <= most:
            return count
    raise InputError(f"{option} is {given!r}; give auto or a whole number from {least} to {most}.")


def _word(option: str, given: object, *, among: Sequence[str] = ()) -> str | None:
    word = re.sub(r"^(llama|built)[-._]", r"\1", str(given).strip().lower())
    if word == "auto":
        return None
    if not word or (among and word not in among):
        choices = f"{', '.join(['auto', *among[:-1]])} or {among[-1]}" if among else "a name"
        raise InputError(f"{option} is {given!r}; give {choices}.")
    return word


def _several(given: object) -> list[str]:
    return [str(part) for part in (given if isinstance(given, list | tuple | range) else [given])]


def _selectors(option: str, given: object) -> tuple[str, ...]:
    words = [word.strip() for part in _several(given) for word in part.split(",") if word.strip()]
    if not words:  # an unset shell variable must not mean every device
        raise InputError(f"{option} is empty. Name a device, or leave the option out.")
    return () if [word.lower() for word in words] == ["auto"] else tuple(words)


def _paths(option: str, given: object) -> tuple[str, ...]:
    return tuple(_several(given))


def _flags(option: str, given: Any) -> Flags:
    return Flags.parse(given, option)


def _flag_names(option: str, given: object) -> tuple[str, ...]:
    return tuple(
        word.lstrip("-") for part in _several(given) for word in re.findall(r"[^\s,]+", part)
    )


def _switch(option: str, given: object) -> bool:
    word = str(given).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise InputError(f"{option} is {given!r}; give true or false.")
    return word in ("1", "true", "yes", "on")


def _names(option: str, given: object) -> tuple[str, ...]:
    return tuple(word.lower().rstrip("/") for word in _flag_names(option, given))


def _text(option: str, given: object) -> str:
    if not str(given).strip():
        raise InputError(f"{option} is empty. Give a value, or leave the option out.")
    return str(given).strip()


def _keys(option: str, given: object) -> tuple[str, ...]:
    """A variable holds one on each line. No message repeats a key."""
    lines = [line.strip() for part in _several(given) for line in _text(option, part).splitlines()]
    if not all(line.isascii() and line.isprintable() for line in lines):
        raise InputError(f"{option} has a character that clients cannot send. Keep to ASCII.")
    return tuple(dict.fromkeys(filter(None, lines)))


def _key(option: str, given: object) -> str:
    key, *more = _keys(option, given)
    if more:
        raise InputError(f"{option} has several lines. Give one key.")
    return key


def _size(option: str, given: object) -> int:
    pattern = r"([0-9]{1,13}(?:\.[0-9]{1,6})?) ?(?:([kmgt])(ib?|b|)|b?)"
    if match := re.fullmatch(
        pattern, re.sub("(?<=[0-9])[,_](?=[0-9]{3})", "", str(given).strip().lower())
    ):
        base = 1000 if match[3] == "b" else 1024
        if (size_bytes := int(float(match[1]) * base ** " kmgt".index(match[2] or " "))) >= 1024:
            return size_bytes
    raise InputError(f"{option} is {given!r}; give a size of 1KiB or more, such as 64MiB.")


def _ports(option: str, given: object) -> tuple[int, ...]:
    text = ",".join(_several(given))
    with contextlib.suppress(ValueError):
        if len(text) < 4096 and 0 < len(ports := dict.fromkeys(parse_ranges(text))) <= _MAX_PORTS:
            return tuple(ports)
    raise InputError(f"{option} is {text!r}; give up to {_MAX_PORTS} ports, as 8000 or 6001-6008.")


def _grpc_port(option: str, given: object) -> int | str | None:
    return (
        "off"
        if str(given).strip().lower() == "off"
        else parse_count(option, given, least=0, most=65535)
    )


def _seconds(option: str, given: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(str(given).strip().removesuffix("s"))) <= 10**7:
            return seconds
    raise InputError(f"{option} is {given!r}; give a number of seconds above 0.")


_ENGINES = partial(_word, among=("builtin", "vllm", "llamacpp"))
_PRECISIONS = partial(_word, among=("float32", "bfloat16", "float16", "int8", "int4"))
_EXECUTORS = partial(_word, among=("cpu", "torch"))
_SPECULATIONS = partial(_word, among=("off",))
_SMALL = partial(parse_count, most=16384)
MODEL_OPTIONS = (
    Option("device", "LIST", "Candidates, as in cpu, 0-3, cuda:1, integrated.", _selectors, True),
    Option("exclude-device", "LIST", "Devices to leave alone.", _selectors, True),
    Option("engine", "auto|builtin|vllm|llamacpp", "What runs the model.", _ENGINES),
    Option("engine-path", "PATH", "A vllm or llama-server program, or its folder.", _paths, True),
    Option("engine-args", "FLAGS", "The engine's own flags, in one string.", _flags),
    Option("drop-flags", "LIST", "Engine flags to take out of recipes.", _flag_names, True),
    Option("trust-files", "", "Let files set any engine flag, program or address.", _switch),
    Option("backend", "NAME", "The driver stack: cpu, cuda, rocm, xpu, metal, vulkan.", _word),
    Option("replicas", "N", "Copies of each model; auto is as many as fit.", _SMALL),
    Option("min-replicas", "N", "With --ray, the fewest as load falls.", partial(_SMALL, least=0)),
    Option("max-replicas", "N", "With --ray, the most as load rises.", _SMALL),
    Option("tensor-parallel", "N", "Devices that share each layer.", _SMALL),
    Option("pipeline-parallel", "N", "Stages that the layers are divided into.", _SMALL),
    Option("context", "N", "Tokens in a prompt and its answer.", partial(parse_count, least=2)),
    Option("concurrency", "N", "Full contexts that a model's replicas hold at once.", _SMALL),
    Option("threads", "N", "Threads for each replica.", partial(parse_count, most=512)),
    Option("precision", "TYPE", "How weights are held; on a CPU, auto is int8.", _PRECISIONS),
    Option("executor", "auto|cpu|torch", "What the built-in engine computes with.", _EXECUTORS),
    Option("kv-tokens", "N", "Tokens in each built-in replica's cache.", parse_count),
    Option("speculation", "auto|off", "Guessing tokens from the prompt, on a CPU.", _SPECULATIONS),
    Option("split-reasoning", "", "Give <think> text as reasoning_content.", _switch),
    Option("on-demand", "", "Load at the first request, and unload when idle.", _switch),
    Option("pinned", "", "Never unload, unless asked to.", _switch),
    Option("idle-seconds", "S", "Unload after so long unused; 300 if on demand.", _seconds),
    Option("llamacpp", "BACKEND", "Lemonade's --engine llamacpp --backend BACKEND.", _word),
    Option("llamacpp-device", "LIST", "One replica, spread over these.", _selectors, True),
    Option("llamacpp-args", "FLAGS", "Lemonade's --engine-args.", _flags),
    Option(
        "ctx-size", "N", "Lemonade's --context; 0 is the model's.", partial(parse_count, least=-1)
    ),
)
LIMIT_OPTIONS = (
    Option("max-body-bytes", "SIZE", "A JSON request.", _size),
    Option("max-upload-bytes", "SIZE", "An audio file with its form.", _size),
    Option("max-tensor-bytes", "SIZE", "A request of Triton's, over HTTP or gRPC.", _size),
    Option("max-held-bytes", "SIZE", "All large HTTP bodies in memory at once.", _size),
    Option("max-json-depth", "N", "Levels of nesting.", partial(parse_count, least=4, most=200)),
    Option("max-json-values", "N", "Values and keys in a body.", parse_count),
    Option("max-messages", "N", "Messages in a chat.", parse_count),
    Option("max-prompts", "N", "Prompts, or texts to embed, in a request.", parse_count),
    Option("max-stop-strings", "N", "Stop strings in a request.", parse_count),
    Option("max-request-tokens", "N", "Prompts x choices or beams x max_tokens.", parse_count),
    Option("max-audio-seconds", "S", "The length of a recording.", _seconds),
    Option("max-queue", "N", "Requests that may wait for a model.", partial(parse_count, least=0)),
    Option("client-seconds", "S", "How long a client may neither send nor read.", _seconds),
)
SERVER_OPTIONS = (
    Option("host", "HOST", "The address to listen on; 127.0.0.1 by default.", _text),
    Option("port", "PORTS", "8000 by default; also 6001-6008, or 0 for any.", _ports, True),
    Option(
        "grpc-port", "PORT", "8001 if a speech model is served and it is free; or off.", _grpc_port
    ),
    Option("api-key", "KEY", "Required of clients on every route but health.", _keys, True),
    Option("admin-key", "KEY", "Required to load other models, or with options.", _key),
    Option("allow-anonymous", "", "Listen beyond loopback with no key.", _switch),
    Option("allow-host", "NAME", "A public name that leads to this server.", _names, True),
    Option("allow-origin", "URL", "A site whose pages may call this server.", _names, True),
    Option("max-loaded", "N", "Models that may be loaded at once.", _SMALL),
    Option("env-file", "FILE", "Variables for the engines, and for run's command.", _paths, True),
    Option("start-seconds", "S", "How long a starting engine may be silent.", _seconds),
    Option("stall-seconds", "S", "How long an engine with work may produce nothing.", _seconds),
    Option("drain-seconds", "S", "How long SIGTERM waits for requests to end.", _seconds),
    Option("ray", "auto|ADDRESS", "Place the replicas on this Ray cluster.", _text),
    Option("ray-seconds", "S", "How long Ray may take to answer, or to find room.", _seconds),
    *LIMIT_OPTIONS,
)
_STARTUP_ONLY = ("engine_path", "trust_files", "min_replicas", "max_replicas", "on_demand")
LOAD_OPTIONS = tuple(
    option for option in MODEL_OPTIONS if option.key not in _STARTUP_ONLY
)  # `berth load`'s


def read_operator_sources(
    given: Mapping[str, object], environ: Mapping[str, str]
) -> list[ConfigSource]:
    """The variables' and the command line's. `given` is keyed as Python spells the options."""
    options = {option.key: option for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)}
    if unknown := given.keys() - options.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(options)}")
    variables, typed = {}, {}
    for key, option in options.items():
        value = given.get(key)
        is_given = value is not None and value is not False and value not in ([], ())
        if is_given:
            typed[key] = Setting(option.parse(f"--{option.name}", value), f"--{option.name}")
        # Flags merge, where any other variable is simply overridden.
        if (text := environ.get(option.variable)) and (not is_given or key.endswith("_args")):
            variables[key] = Setting(option.parse(option.variable, text), option.variable)
    return [
        make_config_source(Priority.ENVIRONMENT, variables),
        make_config_source(Priority.COMMAND_LINE, typed),
    ]


def read_deployment_config(
    given: Mapping[str, object], environ: Mapping[str, str]
) -> DeploymentConfig:
    """Where there are no files."""
    lower, higher = read_operator_sources(given, environ)
    return to_deployment_config(merge_settings([lower, higher])[0], lower.flags + higher.flags)
