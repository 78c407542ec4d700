"""A YAML or JSON file as a tree whose nodes remember their line numbers."""

import difflib
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from berth.config.syntax import BOOLEAN_WORDS, Syntax
from berth.errors import InputError
from berth.utils.files import read_text

_MAX_FILE_BYTES = 2**20
_MAX_NODES = 50_000  # YAML aliases can expand a few lines into billions of nodes.
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class DocumentNode:
    """A mapping, list, scalar or null in a configuration file.

    A scalar stays text until the key that it belongs to is known. Otherwise YAML would decide
    what `no` and `1.10` mean. In each method, `name` is what errors call the node.
    """

    content: "str | list[DocumentNode] | dict[str, DocumentNode] | None"
    path: Path
    line: int
    """It is 0 for a document that was built in Python."""
    quoted: bool = False

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def error(self, problem: str, code: str = "file_invalid") -> InputError:
        """Return an error that begins with the node's file and line."""
        return InputError(f"{self.location}: {problem}", code=code)

    def get(self, key: str) -> "DocumentNode | None":
        """Look up a key in any spelling, without checking the node's type or its other keys."""
        entries = self.content.items() if isinstance(self.content, dict) else ()
        return next((node for written, node in entries if normalize_key(written) == key), None)

    def as_mapping(self, name: str) -> "dict[str, DocumentNode]":
        """Return the entries that are not null, with their keys as written."""
        if not isinstance(self.content, dict):
            raise self.error(f"{name} must be a mapping of keys to values.")
        return {key: node for key, node in self.content.items() if node.content is not None}

    def as_section(self, name: str, keys: Collection[str]) -> "dict[str, DocumentNode]":
        """Return the entries that are not null under normalized keys, refusing any other key."""
        self.as_mapping(name)
        assert isinstance(self.content, dict)
        section: dict[str, DocumentNode] = {}
        for written, node in self.content.items():
            key = normalize_key(written)
            if key not in keys:
                closest = find_closest_key(key, keys)
                fix = f"Did you mean {closest}?" if closest else f"Its keys are {', '.join(keys)}."
                raise node.error(f"{name} has no key {written[:60]!r}. {fix}", "unknown_key")
            if key in section:
                raise node.error(f"{key} is given twice. Remove one.", "duplicate_key")
            if node.content is not None:
                section[key] = node
        return section

    def as_list(self) -> "list[DocumentNode]":
        """Return the items of a list. Any other node counts as a list of one."""
        return self.content if isinstance(self.content, list) else [self]

    def as_text(self, name: str) -> str:
        if not isinstance(self.content, str):
            raise self.error(f"{name} must be a single value, not a list or a mapping.")
        return self.content.strip()

    def as_texts(self, name: str) -> list[str]:
        return [item.as_text(name) for item in self.as_list()]

    def as_path(self, name: str) -> str:
        """Resolve a path against the file's own folder. Other text, such as a hub id, is kept."""
        if not (text := self.as_text(name)):
            raise self.error(f"{name} is empty. Give a value, or remove the key.")
        # pathlib would raise for an unknown `~user` or a very long name, and os.path does not.
        path = os.path.join(self.path.parent, os.path.expanduser(text))  # noqa: PTH111, PTH118
        return path if text.startswith((".", "~")) or os.path.exists(path) else text  # noqa: PTH110

    def parse(self, name: str, syntax: Syntax) -> Any:
        """Parse the node as the value of an option with this syntax."""
        written = self.as_texts(name) if syntax.repeatable else self.as_text(name)
        return syntax.parse(f"{self.location}: {name}", written)

    def to_python(self) -> Any:
        """Convert the node to plain data, reading unquoted numbers and booleans as such."""
        if isinstance(self.content, dict):
            return {key: node.to_python() for key, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.to_python() for node in self.content]
        if self.content is None or self.quoted:
            return self.content
        if _JSON_NUMBER.fullmatch(self.content):
            return json.loads(self.content)
        return BOOLEAN_WORDS.get(self.content.lower(), self.content)


Section = Mapping[str, DocumentNode]
"""The entries of a mapping whose keys have been checked."""


def normalize_key(written: str) -> str:
    """Turn `Tensor-Parallel` or `tensor parallel` into `tensor_parallel`."""
    return re.sub(r"[-\s]+", "_", written.strip().lower())


def find_closest_key(key: str, keys: Collection[str], min_similarity: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(key, keys, 1, min_similarity)), None)


def document_from_python(content: object, title: str) -> DocumentNode:
    """Wrap data that a program gives instead of a file. Errors use `title` as its file name."""
    path = Path(title)
    if isinstance(content, Mapping):
        entries = {str(key): document_from_python(value, title) for key, value in content.items()}
        return DocumentNode(entries, path, 0)
    if isinstance(content, list | tuple):
        return DocumentNode([document_from_python(item, title) for item in content], path, 0)
    scalar = content.value if isinstance(content, Enum) else content
    return DocumentNode(None if scalar is None else str(scalar), path, 0, isinstance(scalar, str))


def read_document(path: Path) -> DocumentNode:
    """Read a YAML or JSON file. PyYAML reads both, because `json` gives no line numbers."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        message = f"{path} is not a GGUF file, and is too large to be a recipe."
        raise InputError(message, code="file_too_large")
    text = read_text(path)
    is_json = text.lstrip().startswith("{")
    if is_json:  # JSON is valid YAML, except that it may be indented with tabs.
        text = text.replace("\t", " ")
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub("(?m)(?:^|(?<=:))[ \xa0]+", lambda match: " " * len(match[0]), text)
    try:
        if (root := yaml.compose(text, yaml.SafeLoader)) is None:
            raise InputError(f"{path} is empty. A recipe needs a source.", code="file_invalid")
        return _TreeBuilder(path).build(root, root.start_mark.line + 1)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"The file is not valid {'JSON' if is_json else 'YAML'}: {error.problem}"
        raise InputError(f"{path}:{line}: {problem}.", code="file_damaged") from error
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        message = f"{path} is neither a GGUF file nor a recipe in YAML or JSON."
        raise InputError(message, code="file_damaged") from error


class _TreeBuilder:
    """Converts PyYAML's node graph to document nodes, expanding aliases and merge keys."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._num_nodes = 0

    def build(self, node: yaml.Node, line: int) -> DocumentNode:
        self._num_nodes += 1
        if self._num_nodes > _MAX_NODES:
            message = f"{self._path} holds more than {_MAX_NODES:,} values, too many for a recipe."
            raise InputError(message, code="file_too_large")
        if isinstance(node, yaml.MappingNode):
            return DocumentNode(self._build_mapping(node), self._path, line)
        if isinstance(node, yaml.SequenceNode):
            items = [self.build(item, item.start_mark.line + 1) for item in node.value]
            return DocumentNode(items, self._path, line)
        assert isinstance(node, yaml.ScalarNode)
        # JSON escapes a character above U+FFFF as a surrogate pair, which PyYAML does not join.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        content = None if node.tag == _NULL_TAG else text
        scalar = DocumentNode(content, self._path, line, quoted=bool(node.style))
        if "\0" in text:
            raise scalar.error("A value contains a NUL character. Remove it.")
        return scalar

    def _build_mapping(self, node: yaml.MappingNode) -> dict[str, DocumentNode]:
        inherited: dict[str, DocumentNode] = {}
        entries: dict[str, DocumentNode] = {}
        for key, child in node.value:
            value = self.build(child, key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise value.error("A key must be a word, not a list or a mapping.")
            if key.tag == _MERGE_TAG:
                for base in value.as_list():
                    inherited = base.as_mapping("<<") | inherited
            elif first := entries.get(key.value):
                problem = f"{key.value[:60]} is given twice, first on line {first.line}."
                raise value.error(problem, "duplicate_key")
            else:
                entries[key.value] = value
        return inherited | entries
