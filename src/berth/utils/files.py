"""Small files that people supply, with errors that name the file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from berth.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)


def damaged_file_error(path: Path, problem: object) -> InputError:
    """Files in the hub's cache are links, and it is their target that must go."""
    fix = (
        f"Delete {path.resolve()} to download it again"
        if path.is_symlink()
        else "Mend or replace it"
    )
    return InputError(f"{path} is damaged or incomplete ({problem}). {fix}.")


def default_cache_dir(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CACHE_HOME") or Path(environ.get("HOME", "/")) / ".cache", "berth")


def is_present(path: Path) -> bool:
    """A link that leads nowhere is a file that went missing, not one that the model never had."""
    return path.is_symlink() or path.exists()


def file_starts_with(path: Path, prefix: bytes) -> bool:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            return file.read(len(prefix)) == prefix
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def drop_nulls(content: object) -> object:
    """For a model's validator: a key that is null is one that was left out."""
    if isinstance(content, dict):
        return {key: value for key, value in content.items() if value is not None}
    return content


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise damaged_file_error(path, "it is not UTF-8 or UTF-16 text") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not is_present(path):
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged_file_error(path, f"not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged_file_error(path, "it should hold a JSON object")
    return content


def validate_file(schema: type[Schema], content: object, path: Path) -> Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = _field_name(first["loc"], content)
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{path}: {field + ': ' if field else ''}{problem}.") from error


def _field_name(location: tuple[int | str, ...], content: Any) -> str:
    """`devices[2].name`. pydantic also lists a union's member, which no file has."""
    name = ""
    for part in location:
        if isinstance(content, list) and isinstance(part, int):
            name, content = f"{name}[{part}]", content[part]
        elif isinstance(content, dict):
            name, content = f"{name}.{part}", content.get(part)
    return name.lstrip(".")
