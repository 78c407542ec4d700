"""A YAML or JSON file as values that remember their lines."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from berth.errors import InputError
from berth.utils.files import read_text

_MAX_FILE_BYTES = 2**20
_MAX_VALUES = 50_000  # YAML's aliases can multiply a few lines into billions
_YAML = "tag:yaml.org,2002:"
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "off", "0"], False)


@dataclass(frozen=True)
class DocumentNode:
    """A scalar is kept as its text, so that `0-3`, `no` and `1.10` mean what each key takes."""

    content: "str | list[DocumentNode] | dict[str, DocumentNode] | None"
    path: Path
    line: int
    quoted: bool = False

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.location}: {problem}")

    def entries(self, what: str) -> "dict[str, DocumentNode]":
        """Without those that are null."""
        if not isinstance(self.content, dict):
            raise self.error(f"{what} should be a mapping of keys to values.")
        return {key: value for key, value in self.content.items() if value.content is not None}

    def section(self, what: str, keys: Collection[str]) -> "dict[str, DocumentNode]":
        """Refuses any other key. `Tensor-Parallel` is `tensor_parallel`."""
        self.entries(what)
        assert isinstance(self.content, dict)
        section: dict[str, DocumentNode] = {}
        for written, value in self.content.items():
            key = normalize_key(written)
            if key not in keys:
                near = find_closest_key(key, keys)
                fix = f"Did you mean {near}?" if near else f"It takes {', '.join(keys)}."
                raise value.error(f"{what} has no key {written[:60]!r}. {fix}")
            if key in section:
                raise value.error(f"{key} is given twice.")
            if value.content is not None:
                section[key] = value
        return section

    def text(self, key: str) -> str:
        if not isinstance(self.content, str):
            raise self.error(f"{key} should be one value, not a list or a mapping.")
        return self.content.strip()

    def texts(self, key: str) -> list[str]:
        """One value, or a list of them."""
        return (
            [each.text(key) for each in self.content]
            if isinstance(self.content, list)
            else [self.text(key)]
        )

    def as_bool(self, key: str) -> bool:
        if (word := self.text(key).lower()) not in _BOOLEANS:
            raise self.error(f"{key} should be true or false.")
        return _BOOLEANS[word]

    def to_python(self) -> Any:
        """As JSON would have it."""
        if isinstance(self.content, dict):
            return {key: value.to_python() for key, value in self.content.items()}
        if isinstance(self.content, list):
            return [value.to_python() for value in self.content]
        if self.content is None or self.quoted:
            return self.content
        if re.fullmatch(r"-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?", self.content):
            return json.loads(self.content)
        return _BOOLEANS.get(self.content.lower(), self.content)


def document_from_python(content: object, title: str) -> DocumentNode:
    """What a program gives in place of a file. `title` stands for the file's name."""
    path = Path(title)
    if isinstance(content, Mapping):
        return DocumentNode(
            {str(k): document_from_python(v, title) for k, v in content.items()}, path, 0
        )
    if isinstance(content, list | tuple):
        return DocumentNode([document_from_python(part, title) for part in content], path, 0)
    content = content.value if isinstance(content, Enum) else content
    return DocumentNode(
        None if content is None else str(content), path, 0, isinstance(content, str)
    )


def normalize_key(written: str) -> str:
    return re.sub(r"[-\s]+", "_", written.strip().lower())


def find_closest_key(key: str, keys: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(key, keys, 1, cutoff)), None)


def read_document(path: Path) -> DocumentNode:
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is not a GGUF file, and is too large to be a recipe.")
    text = read_text(path)
    is_json = text.lstrip().startswith("{")
    if is_json:  # YAML reads JSON, bar its tabs
        text = text.replace("\t", " ")
    # Text from a web page is indented with no-break spaces.
    text = re.sub("(?m)(?:^|(?<=:))[ \xa0]+", lambda match: " " * len(match[0]), text)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            raise InputError(f"{path} is empty.")
        return _Converter(path).convert(root, root.start_mark.line + 1)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"not valid {'JSON' if is_json else 'YAML'}: {error.problem}"
        raise InputError(f"{path}:{line}: {problem}.") from error
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        raise InputError(f"{path} is not a GGUF file, or a recipe in YAML or JSON.") from error


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0

    def convert(self, node: yaml.Node, line: int) -> DocumentNode:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise InputError(f"{self._path} holds more than {_MAX_VALUES} values.")
        if isinstance(node, yaml.MappingNode):
            return DocumentNode(self._mapping(node), self._path, line)
        if isinstance(node, yaml.SequenceNode):
            items = [self.convert(item, item.start_mark.line + 1) for item in node.value]
            return DocumentNode(items, self._path, line)
        assert isinstance(node, yaml.ScalarNode)
        # JSON writes a character beyond the first plane as two escapes.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        if "\0" in text:
            raise InputError(f"{self._path}:{line}: a value holds a NUL character.")
        return DocumentNode(
            None if node.tag == f"{_YAML}null" else text, self._path, line, bool(node.style)
        )

    def _mapping(self, node: yaml.MappingNode) -> dict[str, DocumentNode]:
        merged: dict[str, DocumentNode] = {}
        own: dict[str, DocumentNode] = {}
        for key, child in node.value:
            value = self.convert(child, key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise value.error("a key should be a word.")
            if key.tag == f"{_YAML}merge":
                for part in value.content if isinstance(value.content, list) else [value]:
                    merged = part.entries("<<") | merged
            elif key.value in own:
                raise value.error(
                    f"{key.value[:60]} is given twice, first on line {own[key.value].line}."
                )
            else:
                own[key.value] = value
        return merged | own
