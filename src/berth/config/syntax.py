"""How the values of options are written: counts such as `32k`, sizes, durations and lists.

The command line, environment variables and files all give text, and Python callers may give
numbers or lists, so every syntax accepts all of these.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import CoreSchema

from berth.config.flags import Flags
from berth.errors import InputError
from berth.utils.units import parse_ranges
from berth.utils.validation import Json

_MAX_PORTS = 256
_SCALAR_SCHEMA = {"type": ["string", "number"]}
_LIST_SCHEMA = {"type": ["string", "integer", "array"], "items": _SCALAR_SCHEMA}


@dataclass(frozen=True, eq=False)
class Syntax:
    """One way to write an option's value. It annotates the option's field for pydantic."""

    metavar: str
    """The placeholder in `--help`. It is empty for a switch, which takes no value."""
    expected: str
    """What a valid value is, in words that complete "it must be ..."."""
    annotation: Any
    """The pydantic type that converts and checks a written value."""
    json_schema: Json
    accepts_auto: bool = False
    repeatable: bool = False
    is_secret: bool = False
    choices: tuple[str, ...] = ()

    def parse(self, label: str, value: object) -> Any:
        """Return the typed value, or None for `auto`. Errors name the value by `label`."""
        if self.accepts_auto and _normalize_word(value) == "auto":
            return None
        try:
            return self._adapter.validate_python(value, context=label)
        except ValidationError:
            shown = "not valid" if self.is_secret else repr(value)
            if not "".join(_to_strings(value)).strip():
                shown = "empty"
            message = f"{label} is {shown}. It must be {self.expected}."
            # The chained error would repeat the value, which may be a key.
            raise InputError(message, code="invalid_value") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return handler.generate_schema(self.annotation)

    def __get_pydantic_json_schema__(self, _: CoreSchema, __: GetJsonSchemaHandler) -> Json:
        return dict(self.json_schema)


def _make_type(kind: Any, convert: Callable[[object], object], **constraints: Any) -> Any:
    """Return a pydantic type that calls `convert` and then checks the result."""
    return Annotated[kind, Field(**constraints), BeforeValidator(convert)]


def _normalize_word(value: object) -> str:
    return str(value).strip().lower()


def _normalize_name(value: object) -> str:
    """Accept `llama.cpp`, `llama-cpp` and `built-in` for the names without punctuation."""
    return re.sub(r"^(llama|built)[-._]", r"\1", _normalize_word(value))


def _to_strings(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple | range) else [value])]


def _parse_count(value: object) -> int:
    """Parse `8192`, `8,192`, `8192.0` or `8k`. As in the names of contexts, `k` is 1,024."""
    text = re.sub(r"(?<=[0-9])[,_\s](?=[0-9]{3}(?![0-9]))", "", _normalize_word(value))
    if not (match := re.fullmatch(r"(-?[0-9]{1,12})(?:\.0+)? ?(k?)", text)):
        raise ValueError("not a count")
    return int(match[1]) * (1024 if match[2] else 1)


def _parse_size(value: object) -> int:
    """Parse a number of bytes. `M` and `MiB` are binary, and `MB` is decimal."""
    text = re.sub("(?<=[0-9])[,_](?=[0-9]{3})", "", _normalize_word(value))
    match = re.fullmatch(r"([0-9]{1,13}(?:\.[0-9]{1,6})?) ?(?:([kmgt])(ib?|b|)|b?)", text)
    if not match:
        raise ValueError("not a size")
    number, prefix, suffix = match.groups()
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** exponent)


def _parse_ports(value: object) -> list[int]:
    if len(text := ",".join(_to_strings(value))) >= 4096:
        raise ValueError("too long to expand")
    return list(dict.fromkeys(parse_ranges(text)))


def _parse_devices(value: object) -> list[str]:
    selectors = [word.strip() for word in ",".join(_to_strings(value)).split(",") if word.strip()]
    if not selectors:  # An unset shell variable must not select every device.
        raise ValueError("empty")
    return [] if [selector.lower() for selector in selectors] == ["auto"] else selectors


def _parse_names(value: object) -> list[str]:
    """Split at commas and spaces, and drop leading dashes so that `--top-k` equals `top-k`."""
    return [word.lstrip("-") for word in re.findall(r"[^\s,]+", ",".join(_to_strings(value)))]


def _parse_hosts(value: object) -> list[str]:
    return [name.lower().rstrip("/") for name in _parse_names(value)]


def _parse_keys(value: object) -> list[str]:
    """Parse API keys. An environment variable holds one on each line."""
    texts = [text.strip() for text in _to_strings(value)]
    keys = [line.strip() for text in texts for line in text.splitlines() if line.strip()]
    if not all(texts) or not all(key.isascii() and key.isprintable() for key in keys):
        raise ValueError("a client could not send this in a header")
    return list(dict.fromkeys(keys))


def _parse_key(value: object) -> str:
    (key,) = _parse_keys(value)
    return key


def _parse_engine_flags(value: object, info: ValidationInfo) -> Flags:
    words = _to_strings(value) if isinstance(value, list | tuple) else str(value)
    return Flags.parse(words, origin=str(info.context))


@cache
def count(minimum: int = 1, maximum: int = 2**30) -> Syntax:
    """Return the syntax of a whole number in a range, or `auto`."""
    return Syntax(
        "N",
        f"auto or a whole number from {minimum} to {maximum}",
        _make_type(int, _parse_count, ge=minimum, le=maximum),
        {"type": ["integer", "string"], "pattern": "^(auto|-?[0-9]+[kK]?)$"},
        accepts_auto=True,
    )


def choice(metavar: str, *names: str) -> Syntax:
    """Return the syntax of one of some names, or `auto`."""
    choices = ("auto", *names)
    expected = f"{', '.join(choices[:-1])} or {choices[-1]}"
    annotation = _make_type(Literal[names], _normalize_name)
    schema = {"enum": list(choices)}
    return Syntax(metavar, expected, annotation, schema, accepts_auto=True, choices=choices)


def _make_scalar(metavar: str, expected: str, annotation: Any, **traits: Any) -> Syntax:
    return Syntax(metavar, expected, annotation, _SCALAR_SCHEMA, **traits)


def _make_list(
    metavar: str, expected: str, convert: Callable[[object], object], **limits: int
) -> Syntax:
    annotation = _make_type(tuple[Any, ...], convert, **limits)
    return Syntax(metavar, expected, annotation, _LIST_SCHEMA, repeatable=True)


_TEXT = _make_type(str, lambda value: str(value).strip(), min_length=1)
_SECONDS = _make_type(
    float, lambda value: float(str(value).strip().removesuffix("s")), gt=0, le=1e7
)
_PORT_OR_OFF = _make_type(Literal["off"], _normalize_word) | count(0, 65535).annotation
_BACKEND = _make_type(str, _normalize_name, min_length=1)
_SIZE = _make_type(int, _parse_size, ge=1024)

SWITCH = Syntax("", "true or false", _make_type(bool, _normalize_word), {"type": "boolean"})
ADDRESS = _make_scalar("ADDRESS", "a host name or an address", _TEXT)
BACKEND = _make_scalar("BACKEND", "auto or the name of a backend", _BACKEND, accepts_auto=True)
SECONDS = _make_scalar("SECONDS", "a number of seconds above 0", _SECONDS)
SIZE = _make_scalar("SIZE", "a size of 1KiB or more, such as 64MiB", _SIZE)
PORT_OR_OFF = _make_scalar("PORT", "auto, off or a port number", _PORT_OR_OFF, accepts_auto=True)
KEY = _make_scalar(
    "KEY", "one line of printable ASCII", _make_type(str, _parse_key), is_secret=True
)
KEYS = replace(_make_list("KEY", "printable ASCII", _parse_keys), is_secret=True)
DEVICES = _make_list("DEVICES", "auto or a list of devices, such as cpu or 0-3", _parse_devices)
PATHS = _make_list("PATH", "a path", _to_strings)
FLAG_NAMES = _make_list("FLAGS", "a list of flags", _parse_names)
HOSTS = _make_list("HOST", "a list of host names", _parse_hosts)
ORIGINS = _make_list("URL", "a list of origins", _parse_hosts)
PORTS = _make_list(
    "PORTS",
    f"up to {_MAX_PORTS} ports, such as 8000 or 6001-6008",
    _parse_ports,
    min_length=1,
    max_length=_MAX_PORTS,
)
ENGINE_FLAGS = Syntax(
    "FLAGS",
    "command-line flags",
    Annotated[Any, PlainValidator(_parse_engine_flags)],
    {"type": ["string", "array", "object"]},
)
