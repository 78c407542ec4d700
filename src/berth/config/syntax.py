"""How the values of options are written: counts such as `32k`, sizes, durations and lists.

The command line, environment variables and files all give text, and Python callers may give
numbers or lists, so every syntax accepts all of these.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, ValidationInfo

from berth.config.flags import Flags
from berth.errors import InputError
from berth.utils.units import parse_ranges
from berth.utils.validation import Json

BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_PORTS = 256
_SCALAR_SCHEMA = {"type": ["string", "number"]}
_LIST_SCHEMA = {"type": ["string", "integer", "array"], "items": _SCALAR_SCHEMA}


@dataclass(frozen=True, eq=False)
class Syntax:
    """One way to write an option's value."""

    metavar: str
    """The placeholder in `--help`. It is empty for a switch, which takes no value."""
    expected: str
    """What a valid value is, in words that complete "It must be ..."."""
    convert: Callable[..., object]
    """Turns what was written into a plain value, or raises ValueError."""
    value_type: Any = tuple[str, ...]
    """The type, with its constraints, that pydantic validates the converted value as."""
    schema: Json | None = None
    """Its JSON Schema, if it is not simply a scalar or a list of scalars."""
    accepts_auto: bool = False
    repeatable: bool = False
    is_secret: bool = False
    choices: tuple[str, ...] = ()

    @property
    def json_schema(self) -> Json:
        return self.schema or (_LIST_SCHEMA if self.repeatable else _SCALAR_SCHEMA)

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
        annotation: Any = Annotated[self.value_type, BeforeValidator(self.convert)]
        return TypeAdapter(annotation)


def _normalize_word(value: object) -> str:
    return str(value).strip().lower()


def _normalize_name(value: object) -> str:
    """Accept `llama.cpp`, `llama-cpp` and `built-in` for the names without punctuation."""
    return re.sub(r"^(llama|built)[-._]", r"\1", _normalize_word(value))


def _to_strings(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple | range) else [value])]


def _parse_switch(value: object) -> bool | None:
    return (BOOLEAN_WORDS | {"1": True, "0": False}).get(_normalize_word(value))


def _parse_count(value: object) -> int:
    """Parse `8192`, `8,192`, `8192.0` or `8k`. As is usual for context lengths, `k` is 1,024."""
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


def _parse_seconds(value: object) -> float:
    return float(str(value).strip().removesuffix("s"))


def _parse_ports(value: object) -> list[int]:
    if len(text := ",".join(_to_strings(value))) >= 4096:
        raise ValueError("too long to expand")
    return list(dict.fromkeys(parse_ranges(text)))


def _parse_port_or_off(value: object) -> int | str:
    return "off" if _normalize_word(value) == "off" else _parse_count(value)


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
    expected = f"auto or a whole number from {minimum} to {maximum}"
    value_type = Annotated[int, Field(ge=minimum, le=maximum)]
    schema = {"type": ["integer", "string"], "pattern": "^(auto|-?[0-9]+[kK]?)$"}
    return Syntax("N", expected, _parse_count, value_type, schema, accepts_auto=True)


def choice(metavar: str, *names: str) -> Syntax:
    """Return the syntax of one of some names, or `auto`."""
    choices = ("auto", *names)
    expected = f"{', '.join(choices[:-1])} or {choices[-1]}"
    syntax = Syntax(metavar, expected, _normalize_name, Literal[names], {"enum": list(choices)})
    return replace(syntax, accepts_auto=True, choices=choices)


_Text = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=1e7)]
_Size = Annotated[int, Field(ge=1024)]
_Ports = Annotated[tuple[int, ...], Field(min_length=1, max_length=_MAX_PORTS)]
_PortOrOff = Annotated[int, Field(ge=0, le=65535)] | Literal["off"]
_FLAGS_SCHEMA = {"type": ["string", "array", "object"]}

SWITCH = Syntax("", "true or false", _parse_switch, bool, {"type": "boolean"})
ADDRESS = Syntax("ADDRESS", "a host name or an address", lambda value: str(value).strip(), _Text)
MODEL = Syntax(
    "MODEL", "a hub id, a folder or a GGUF file", lambda value: str(value).strip(), _Text
)
BACKEND = Syntax("BACKEND", "auto or a backend's name", _normalize_name, _Text, accepts_auto=True)
SECONDS = Syntax("SECONDS", "a number of seconds above 0", _parse_seconds, _Seconds)
SIZE = Syntax("SIZE", "a size of 1KiB or more, such as 64MiB", _parse_size, _Size)
PORTS = Syntax(
    "PORTS",
    f"1 to {_MAX_PORTS} ports, such as 8000 or 6001-6008",
    _parse_ports,
    _Ports,
    repeatable=True,
)
PORT_OR_OFF = Syntax(
    "PORT", "a port, auto or off", _parse_port_or_off, _PortOrOff, accepts_auto=True
)
KEY = Syntax("KEY", "one line of printable ASCII", _parse_key, str, is_secret=True)
KEYS = Syntax("KEY", "printable ASCII", _parse_keys, repeatable=True, is_secret=True)
DEVICES = Syntax("DEVICES", "auto or devices such as cpu or 0-3", _parse_devices, repeatable=True)
PATHS = Syntax("PATH", "a path", _to_strings, repeatable=True)
HOSTS = Syntax("HOST", "a list of host names", _parse_hosts, repeatable=True)
ORIGINS = Syntax("URL", "a list of origins", _parse_hosts, repeatable=True)
FLAG_NAMES = Syntax("FLAGS", "a list of flags", _parse_names, repeatable=True)
ENGINE_FLAGS = Syntax("FLAGS", "flags", _parse_engine_flags, Flags, _FLAGS_SCHEMA)
