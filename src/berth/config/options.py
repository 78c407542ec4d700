"""The table of options, derived from the fields in `berth.config.settings`."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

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
    """One option, with its name in each place that it can be given."""

    key: str
    """Its name as a Python keyword, in a file and in a load request."""
    field_name: str
    """The field of `DeploymentConfig` or `ServerConfig` that holds its value."""
    group: str
    description: str
    default: Any
    syntax: Syntax
    usage: Usage
    alias: Alias | None

    @property
    def flag(self) -> str:
        return f"--{self.key.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"BERTH_{self.key.upper()}"

    @property
    def metavar(self) -> str:
        return self.syntax.metavar

    @property
    def repeatable(self) -> bool:
        return self.syntax.repeatable

    @property
    def is_common(self) -> bool:
        return Usage.COMMON in self.usage

    @property
    def in_recipe(self) -> bool:
        return Usage.IN_RECIPE in self.usage

    @property
    def in_deployment(self) -> bool:
        return Usage.NOT_IN_FILES not in self.usage

    @property
    def in_load(self) -> bool:
        return self in LOAD_OPTIONS

    @property
    def help(self) -> str:
        """The description, followed by the valid choices if it has a fixed set."""
        choices = f" One of {self.syntax.expected}." if self.syntax.choices else ""
        return self.description + choices

    @property
    def default_text(self) -> str:
        """The default as help shows it. It is empty if the option is off or automatic."""
        if not self.default:
            return ""
        if self.syntax is SIZE:
            return format_exact_size(self.default)
        return ",".join(map(str, self.default if self.repeatable else [self.default]))

    @property
    def json_schema(self) -> Json:
        return self.syntax.json_schema | {"description": self.description}


def _derive_options(declaration: type, group: str) -> Iterator[Option]:
    """Yield an option for each field that the dataclass itself declares."""
    properties = TypeAdapter(declaration).json_schema()["properties"]
    for name, annotation in inspect.get_annotations(declaration).items():
        key = FieldInfo.from_annotation(annotation).alias or name
        markers = get_args(annotation)[1:]
        by_type = {type(marker): marker for marker in markers}
        yield Option(
            key=key,
            field_name=name,
            group=group,
            description=properties[key]["description"],
            default=getattr(declaration, name, None),
            syntax=by_type[Syntax],
            usage=Usage(sum(marker.value for marker in markers if isinstance(marker, Usage))),
            alias=by_type.get(Alias),
        )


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


def read_deployment_config(given: Mapping[str, object], environ: Mapping[str, str]) -> Any:
    from berth.config import precedence

    return precedence.read_deployment_config(given, environ)
