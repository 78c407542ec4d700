"""The table of options, derived from the fields in `berth.config.settings`."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import Field, dataclass, fields
from itertools import pairwise
from typing import Any

from pydantic.fields import FieldInfo

from berth.config import settings
from berth.config.settings import Alias, OptionScope
from berth.config.syntax import SECONDS, SIZE, Syntax, count
from berth.protocol.limits import RequestLimits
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
    scope: OptionScope
    alias: Alias | None


def _derive_options(declaration: type, group: str) -> Iterator[Option]:
    """Yield an option for each field that the dataclass declares and does not inherit."""
    docstrings = _read_field_docstrings(declaration)
    for field in fields(declaration):
        if not (annotation := inspect.get_annotations(declaration).get(field.name)):
            continue
        info = FieldInfo.from_annotation(annotation)
        markers = {type(marker): marker for marker in info.metadata}
        key, description = info.alias or field.name, docstrings.get(field.name, "")
        syntax = markers.get(Syntax) or _infer_limit_syntax(field)
        yield Option(
            key=key,
            flag=f"--{key.replace('_', '-')}",
            variable=f"BERTH_{key.upper()}",
            field_name=field.name,
            group=group,
            help=f"{description} Give {syntax.expected}." if syntax.choices else description,
            default_text=_format_default(getattr(declaration, field.name, None), syntax),
            json_schema=syntax.json_schema | {"description": description},
            syntax=syntax,
            scope=OptionScope(sum(m.value for m in info.metadata if isinstance(m, OptionScope))),
            alias=markers.get(Alias),
        )


def _read_field_docstrings(declaration: type) -> dict[str, str]:
    """Read the string under each field from the source, since Python does not keep those.

    pydantic can do this too, but only by building a schema, which would slow every command's start.
    """
    try:
        statements = ast.iter_child_nodes(ast.parse(inspect.getsource(declaration)).body[0])
    except OSError:  # An installation with only compiled files still works, without help texts.
        return {}
    return {
        ast.unparse(field.target): ast.literal_eval(following.value)
        for field, following in pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _infer_limit_syntax(field: Field[Any]) -> Syntax:
    """Choose by the unit in the field's name, because `RequestLimits` cannot import a syntax."""
    if field.name.endswith("_bytes"):
        return SIZE
    return SECONDS if field.name.endswith("_seconds") else count(**field.metadata)


def _format_default(default: Any, syntax: Syntax) -> str:
    if not default:
        return ""
    if syntax is SIZE:
        return format_exact_size(default)
    return ",".join(map(str, default)) if syntax.repeatable else str(default)


MODEL_OPTIONS = (
    *_derive_options(settings.ModelOptions, "Model options"),
    *_derive_options(settings.LemonadeAliases, "Lemonade aliases"),
)
SERVER_OPTIONS = (
    *_derive_options(settings.ServerConfig, "Server options"),
    *_derive_options(RequestLimits, "Limits"),
    *_derive_options(settings.LimitOptions, "Limits"),
)
LOAD_OPTIONS = tuple(
    option for option in MODEL_OPTIONS if OptionScope.STARTUP_ONLY not in option.scope
)
OPTIONS = {option.key: option for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)}
