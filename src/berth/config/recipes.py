"""Berth's recipe and deployment files."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from berth.config.documents import DocumentNode, normalize_key
from berth.config.flags import Flags
from berth.config.options import MODEL_OPTIONS, SERVER_OPTIONS, parse_count
from berth.config.precedence import ConfigSource, Priority, Setting, make_config_source
from berth.config.settings import ENGINE_TITLES
from berth.errors import InputError
from berth.protocol.errors import ApiError
from berth.protocol.requests import ChatRequest

FORMAT_VERSION = 1
_ANY_MESSAGE = {"role": "user", "content": ""}
_BY_KEY = {option.key: option for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)}
_MODEL_KEYS = ("source", "mmproj", "name", "description", "sampling")
_FILE_KEYS = ("version", "$schema")
_RECIPE_OPTIONS = (
    "engine",
    "engine_args",
    "context",
    "precision",
    "backend",
    "device",
    "split_reasoning",
)
PLACEMENT_KEYS = tuple(o.key for o in MODEL_OPTIONS if o.key not in ("drop_flags", "trust_files"))
SERVER_KEYS = tuple(o.key for o in SERVER_OPTIONS if o.key not in ("api_key", "admin_key", "ray"))
RECIPE_KEYS = (*_FILE_KEYS, *_MODEL_KEYS, *_RECIPE_OPTIONS)
ENTRY_KEYS = ("recipe", *_MODEL_KEYS, *PLACEMENT_KEYS)
DEPLOYMENT_KEYS = (*_FILE_KEYS, "models", *PLACEMENT_KEYS, *SERVER_KEYS)
SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("num_beams", "length_penalty", "early_stopping", "chat_template_kwargs"),
)


@dataclass(frozen=True)
class Recipe:
    """One model, with what files have said of it."""

    source: str
    names: tuple[str, ...]
    projector: str | None = None
    sampling: Mapping[str, Setting] = field(default_factory=dict)
    config_sources: tuple[ConfigSource, ...] = ()  # the lowest first
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ParsedModels:
    """What one MODEL argument stands for."""

    recipes: tuple[Recipe, ...]
    server_settings: Mapping[str, Setting] = field(default_factory=dict)


def read_recipe(document: DocumentNode) -> Recipe:
    section = document.section("a recipe", RECIPE_KEYS)
    _check_version(section)
    if "source" not in section:
        raise document.error("a recipe needs a source: a hub id, a folder or a .gguf file.")
    return _apply_section(Recipe("", (document.path.stem,)), section, Priority.RECIPE)


def read_deployment(
    document: DocumentNode, read_model: Callable[[str], ParsedModels]
) -> ParsedModels:
    """`read_model` opens the recipes that it names."""
    section = document.section("a deployment", DEPLOYMENT_KEYS)
    _check_version(section)
    listed = section["models"]
    if not isinstance(listed.content, list) or not listed.content:
        raise listed.error("models should be a list, each with a source or a recipe.")
    common = _read_config_source(section, Priority.DEPLOYMENT)
    common = replace(common, settings={**common.settings, "listed": Setting(True, listed.location)})
    recipes = []
    for entry in listed.content:
        if isinstance(entry.content, str):
            entry = replace(entry, content={"source": entry})
        own = entry.section("a model", ENTRY_KEYS)
        if ("source" in own) == ("recipe" in own):
            raise entry.error("give a model either a source or a recipe.")
        key = "source" if "source" in own else "recipe"
        named = own.pop(key)
        try:
            found = read_model(resolve_relative_path(named, key)).recipes
        except InputError as error:
            raise named.error(str(error)) from error
        if len(found) != 1:
            raise named.error(f"{key} should be one model, and it holds {len(found)}.")
        recipe = replace(found[0], config_sources=(*found[0].config_sources, common))
        if not found[0].config_sources:  # it is no file, and so is called as it is written
            recipe = replace(recipe, names=(named.text(key),))
        recipes.append(_apply_section(recipe, own, Priority.DEPLOYMENT))
    service = {key: read_setting(key, section[key]) for key in SERVER_KEYS if key in section}
    return ParsedModels(tuple(recipes), service)


def is_deployment(document: DocumentNode) -> bool:
    return isinstance(document.content, dict) and any(
        normalize_key(key) == "models" and value.content is not None
        for key, value in document.content.items()
    )


def _check_version(section: Mapping[str, DocumentNode]) -> None:
    version = section.get("version")
    if version and version.text("version").removesuffix(".0") != str(FORMAT_VERSION):
        raise version.error(
            f"this Berth reads files of version {FORMAT_VERSION}. A later one may read this."
        )


def _apply_section(recipe: Recipe, section: Mapping[str, DocumentNode], rank: Priority) -> Recipe:
    if "source" in section:
        recipe = replace(recipe, source=resolve_relative_path(section["source"], "source"))
    if "mmproj" in section:
        recipe = replace(recipe, projector=resolve_relative_path(section["mmproj"], "mmproj"))
    if "name" in section:
        names = section["name"].texts("name")
        if isinstance(section["name"].content, str):
            names = [name.strip() for name in names[0].split(",")]
        if not names or not all(names):
            raise section["name"].error("name is empty.")
        recipe = replace(recipe, names=tuple(names))
    sampling = _sampling(section["sampling"]) if "sampling" in section else {}
    layers = (*recipe.config_sources, _read_config_source(section, rank))
    return replace(recipe, sampling={**recipe.sampling, **sampling}, config_sources=layers)


def resolve_relative_path(value: DocumentNode, key: str) -> str:
    """A path in a file is relative to that file. Anything else is left as it is."""
    if not (text := value.text(key)):
        raise value.error(f"{key} is empty.")
    path = os.path.join(value.path.parent, os.path.expanduser(text))  # noqa: PTH111, PTH118
    return path if text.startswith((".", "~")) or os.path.exists(path) else text  # noqa: PTH110


def _read_config_source(section: Mapping[str, DocumentNode], rank: Priority) -> ConfigSource:
    given = {key: read_setting(key, section[key]) for key in PLACEMENT_KEYS if key in section}
    return make_config_source(rank, given)


def read_setting(key: str, value: DocumentNode) -> Setting:
    option, label = _BY_KEY[key], f"{value.location}: {key}"
    if key.endswith("_args"):
        return Setting(read_flags(value, key), value.location)
    if key in ("engine_path", "env_file"):
        parts = value.content if isinstance(value.content, list) else [value]
        return Setting(
            option.parse(label, [resolve_relative_path(part, key) for part in parts]),
            value.location,
        )
    given = value.texts(key) if option.repeatable else value.text(key)
    return Setting(option.parse(label, given), value.location)


def read_flags(value: DocumentNode, key: str, engine: str | None = None) -> Flags:
    """A string, a list, a mapping of flags to values, or one of those for each engine."""
    content = value.content
    if not isinstance(content, dict):
        words = value.texts(key)
        if isinstance(content, list):  # an item may be a flag with its value
            pieces = (
                Flags.split(w, value.location) if re.match(r"--?[\w.-]+ ", w) else [w]
                for w in words
            )
            return Flags.parse([word for piece in pieces for word in piece], value.location, engine)
        return Flags.parse(words[0], value.location, engine)
    flags = Flags()
    for name, inner in content.items():
        if name in ENGINE_TITLES and not engine:
            flags += Flags() if inner.content is None else read_flags(inner, key, name)
        else:
            flags += Flags.parse(_flag_words(name, inner), inner.location, engine)
    return flags


def _flag_words(name: str, value: DocumentNode) -> list[str]:
    plain = value.to_python()
    flag = name if name.startswith("-") else f"--{name.replace('_', '-')}"
    if plain is None:
        return [flag]
    if isinstance(value.content, dict):
        return [flag, json.dumps(plain)]
    if isinstance(plain, bool) and value.text(name).lower() not in ("on", "off"):
        return [flag if plain else f"--no-{flag.lstrip('-')}"]
    return [flag, *value.texts(name)]


def _sampling(value: DocumentNode) -> dict[str, Setting]:
    settings = {}
    for key, given in value.section("sampling", SAMPLING_KEYS).items():
        plain: Any = given.to_python()
        if key == "stop":
            plain = (
                [p.content for p in given.content]
                if isinstance(given.content, list)
                else given.content
            )
        elif isinstance(given.content, str):  # a number is one in quotes too
            plain = replace(given, content=given.text(key), quoted=False).to_python()
            if key == "max_tokens":
                plain = parse_count(f"{given.location}: {key}", given.text(key))
        try:
            request = ChatRequest.model_validate({"messages": [_ANY_MESSAGE], key: plain})
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise given.error(f"{key} {problem}.") from error
        except ApiError as error:
            raise given.error(str(error)) from error
        settings[key] = Setting(getattr(request, key), given.location)
    return settings
