"""The table of options, derived from the fields in `berth.config.settings`."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from berth.config.settings import (
    Alias,
    LemonadeAliases,
    LimitOptions,
    ModelOptions,
    ServerConfig,
    Usage,
)
from berth.config.syntax import SIZE, Syntax
from berth.utils.units import format_exact_size
from berth.utils.validation import Json


@dataclass(frozen=True)
class Option:
    """One option, with its name in each place where it can be given."""

    key: str
    """Its name as a Python keyword, in a file and in a load request."""
    flag: str
    variable: str
    field_name: str
    """The field of `DeploymentConfig` or `ServerConfig` that holds its value."""
    group: str
    help: str
    default_text: str
    """The default as help shows it. It is empty if the option is off or automatic by default."""
    json_schema: Json
    syntax: Syntax
    usage: Usage
    alias: Alias | None

    @property
    def metavar(self) -> str:
        return self.syntax.metavar

    @property
    def repeatable(self) -> bool:
        return self.syntax.repeatable

    @property
    def in_recipe(self) -> bool:
        return Usage.IN_RECIPE in self.usage

    @property
    def in_deployment(self) -> bool:
        return Usage.NOT_IN_FILES not in self.usage


def _derive_options(declaration: type, group: str) -> Iterator[Option]:
    """Yield an option for each field that the dataclass declares and does not inherit."""
    properties = TypeAdapter(declaration).json_schema()["properties"]
    for name, annotation in inspect.get_annotations(declaration).items():
        field = FieldInfo.from_annotation(annotation)
        markers = {type(marker): marker for marker in field.metadata}
        key, syntax = field.alias or name, markers[Syntax]
        description = properties[key]["description"]
        yield Option(
            key=key,
            flag=f"--{key.replace('_', '-')}",
            variable=f"BERTH_{key.upper()}",
            field_name=name,
            group=group,
            help=f"{description} Give {syntax.expected}." if syntax.choices else description,
            default_text=_format_default(getattr(declaration, name, None), syntax),
            json_schema=syntax.json_schema | {"description": description},
            syntax=syntax,
            usage=Usage(sum(m.value for m in field.metadata if isinstance(m, Usage))),
            alias=markers.get(Alias),
        )


def _format_default(default: Any, syntax: Syntax) -> str:
    if not default:
        return ""
    if syntax is SIZE:
        return format_exact_size(default)
    return ",".join(map(str, default)) if syntax.repeatable else str(default)


MODEL_OPTIONS = (
    *_derive_options(ModelOptions, "Model options"),
    *_derive_options(LemonadeAliases, "Lemonade aliases"),
)
SERVER_OPTIONS = (
    *_derive_options(ServerConfig, "Server options"),
    *_derive_options(LimitOptions, "Limits"),
)
LOAD_OPTIONS = tuple(option for option in MODEL_OPTIONS if Usage.STARTUP_ONLY not in option.usage)
OPTIONS = {option.key: option for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)}
