"""Reading the small files that people supply, with errors that name the file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from berth.errors import InputError
from berth.utils.validation import Json, describe_error

Schema = TypeVar("Schema", bound=BaseModel)


def damaged_file_error(path: Path, problem: object) -> InputError:
    """Build the error for a file whose content cannot be parsed."""
    is_weights = path.suffix.lower() in (".gguf", ".safetensors")
    fix = "Download it again, or replace it" if is_weights else "Repair or replace it"
    if path.is_symlink():  # The hub's cache holds links, and the target is what must be deleted.
        fix = f"Delete {path.resolve()} to download it again"
    return InputError(f"{path} is damaged or incomplete ({problem}). {fix}.", code="file_damaged")


def unreadable_file_error(path: Path | str, error: Exception) -> InputError:
    """Build the error for a file that the operating system cannot open."""
    reason = getattr(error, "strerror", error)
    return InputError(f"Cannot read {path}: {reason}.", code="file_unreadable")


def default_cache_dir(environ: Mapping[str, str]) -> Path:
    """Return Berth's folder under `$XDG_CACHE_HOME`, or else under `~/.cache`."""
    return Path(environ.get("XDG_CACHE_HOME") or Path(environ.get("HOME", "/")) / ".cache", "berth")


def is_present(path: Path) -> bool:
    """Like `Path.exists`, but a broken link counts, so that a lost file is reported as an error."""
    return path.is_symlink() or path.exists()


def file_starts_with(path: Path, prefix: bytes) -> bool:
    """Whether the file begins with `prefix`. Raise InputError if it cannot be read."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would block forever.
            raise InputError(f"{path} is not a regular file.", code="file_unreadable")
        with path.open("rb") as file:
            return file.read(len(prefix)) == prefix
    except OSError as error:
        raise unreadable_file_error(path, error) from error


def read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    This is the only place where a user's file is turned into text. `json.detect_encoding` is what
    `json.loads` uses for bytes. It is undocumented, but no documented call accepts the same files.
    PyYAML's `Reader` refuses UTF-32, UTF-16 without a byte order mark, and the control characters
    that a tokenizer.json may hold. charset-normalizer and chardet guess wrongly on short files.
    """
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise unreadable_file_error(path, error) from error
    except UnicodeDecodeError as error:
        raise damaged_file_error(path, "it is not UTF-8 or UTF-16 text") from error


def read_json(path: Path, *, optional: bool = False) -> Json:
    """Read a file that holds a JSON object. An `optional` file that is absent reads as `{}`."""
    if optional and not is_present(path):
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged_file_error(path, f"it is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged_file_error(path, "it should hold a JSON object")
    return content


def validate_file(
    schema: type[Schema], content: object, path: Path, *, section: object = None
) -> Schema:
    """Validate `content`, which was read from `path`. An error names the file and the field.

    `section` is a nested part of `content`, if the schema takes its fields from there.
    """
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        field, problem = describe_error(error, section or content)
        location = f"{path}: {field}" if field else path
        raise InputError(f"{location}: {problem}.", code="file_invalid") from error
