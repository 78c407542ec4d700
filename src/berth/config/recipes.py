"""Berth's own files: a recipe describes one model, and a deployment places several."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from berth.config.documents import DocumentNode, Section
from berth.config.flags import Flags
from berth.config.options import MODEL_OPTIONS, OPTIONS, SERVER_OPTIONS
from berth.config.precedence import ConfigSource, Priority, Setting, make_config_source
from berth.config.settings import ENGINE_NAMES, OptionScope
from berth.config.syntax import ENGINE_FLAGS, MODEL, PATHS, count
from berth.errors import InputError
from berth.protocol.errors import ApiError
from berth.protocol.requests import ChatRequest
from berth.protocol.sampling_fields import STANDARD_RANGES
from berth.utils.validation import describe_error

FORMAT_VERSION = 1

_HEADER_KEYS = ("version", "$schema")
_MODEL_KEYS = ("source", "mmproj", "name", "description", "sampling")
_RECIPE_OPTION_KEYS = tuple(o.key for o in MODEL_OPTIONS if OptionScope.IN_RECIPE in o.scope)
_MODEL_OPTION_KEYS = tuple(o.key for o in MODEL_OPTIONS if OptionScope.NOT_IN_FILES not in o.scope)
_SERVER_OPTION_KEYS = tuple(
    o.key for o in SERVER_OPTIONS if OptionScope.NOT_IN_FILES not in o.scope
)
RECIPE_KEYS = (*_HEADER_KEYS, *_MODEL_KEYS, *_RECIPE_OPTION_KEYS)
DEPLOYMENT_KEYS = (*_HEADER_KEYS, "models", *_MODEL_OPTION_KEYS, *_SERVER_OPTION_KEYS)
ENTRY_KEYS = ("recipe", *_MODEL_KEYS, *_MODEL_OPTION_KEYS)  # for each of a deployment's `models`
SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("num_beams", "length_penalty", "early_stopping", "chat_template_kwargs"),
    "continue_final_message",
)


@dataclass(frozen=True)
class Recipe:
    """One model to serve, with every source of settings that applies to it."""

    source: str
    """A hub id, `org/repo:QUANT`, a folder or a GGUF file."""
    names: tuple[str, ...]
    projector: str | None = None
    """The vision projector of a GGUF model, which llama.cpp calls `mmproj`."""
    sampling: Mapping[str, Setting] = field(default_factory=dict)
    """Defaults for the fields of requests."""
    config_sources: tuple[ConfigSource, ...] = ()
    """The lowest priority comes first."""
    warnings: tuple[str, ...] = ()
    stored_name: str | None = None
    """The name of another program's copy of `source`, which is served instead if it is complete."""

    def with_sources(self, *sources: ConfigSource) -> "Recipe":
        """Return a copy with more sources of settings, which override those that it has."""
        return replace(self, config_sources=(*self.config_sources, *sources))


@dataclass(frozen=True)
class ParsedModels:
    """The models and server settings that one MODEL argument stands for."""

    recipes: tuple[Recipe, ...]
    server_settings: Mapping[str, Setting] = field(default_factory=dict)


ModelReader = Callable[[str], ParsedModels]
"""Reads a source or recipe that a deployment names."""


def is_deployment(document: DocumentNode) -> bool:
    models = document.get("models")
    return models is not None and models.content is not None


def read_recipe(document: DocumentNode) -> Recipe:
    _check_version(document)
    for key in _MODEL_OPTION_KEYS:
        if key not in RECIPE_KEYS and (node := document.get(key)):
            raise node.error(
                f"A recipe has no key {key!r}. "
                f"Set that option in a deployment file, or give --{key.replace('_', '-')}.",
                "unknown_key",
            )
    section = document.as_section("A recipe", RECIPE_KEYS)
    if "source" not in section:
        problem = "A recipe needs a source: a hub id, a folder or a .gguf file."
        raise document.error(problem, "missing_key")
    recipe = Recipe(section["source"].as_path("source"), (document.path.stem,))
    return _apply_section(recipe, section, Priority.RECIPE)


def read_deployment(document: DocumentNode, read_model: ModelReader) -> ParsedModels:
    _check_version(document)
    section = document.as_section("A deployment", DEPLOYMENT_KEYS)
    models = section["models"]
    if not isinstance(models.content, list) or not models.content:
        raise models.error("models must be a list, and each entry needs a source or a recipe.")
    shared = make_config_source(Priority.DEPLOYMENT, _read_options(section, _MODEL_OPTION_KEYS))
    from_list = {"from_model_list": Setting(True, models.location)}
    shared = replace(shared, settings={**shared.settings, **from_list})
    recipes = tuple(_read_entry(entry, shared, read_model) for entry in models.content)
    return ParsedModels(recipes, _read_options(section, _SERVER_OPTION_KEYS))


def _check_version(document: DocumentNode) -> None:
    """Refuse a later format. This comes first, because such a file may have unknown keys."""
    if (node := document.get("version")) is None or node.content is None:
        return
    if (version := node.as_text("version")).removesuffix(".0") != str(FORMAT_VERSION):
        raise node.error(
            f"The file has format version {version[:20]!r}, but this release of Berth reads only "
            f"version {FORMAT_VERSION}. Upgrade Berth, or correct the version.",
            "unsupported_version",
        )


def _read_entry(entry: DocumentNode, shared: ConfigSource, read_model: ModelReader) -> Recipe:
    """Read one of a deployment's models. `shared` has the options at the top of the file."""
    if isinstance(entry.content, str):
        entry = replace(entry, content={"source": entry})
    section = entry.as_section("A model", ENTRY_KEYS)
    if ("source" in section) == ("recipe" in section):
        raise entry.error("A model needs either a source or a recipe, and may not have both.")
    key = "source" if "source" in section else "recipe"
    reference = section[key]
    model = reference.as_path(key)
    try:
        recipes = read_model(model).recipes
    except InputError as error:
        raise reference.error(str(error), error.code or "file_invalid") from error
    if len(recipes) != 1:
        raise reference.error(f"{key} must name one model, but it holds {len(recipes)}.")
    (recipe,) = recipes
    if not recipe.config_sources:  # No recipe has named the model, so it is served as written.
        recipe = replace(recipe, names=(reference.as_text(key),))
    return _apply_section(recipe.with_sources(shared), section, Priority.DEPLOYMENT)


def _apply_section(recipe: Recipe, section: Section, priority: Priority) -> Recipe:
    """Apply the keys of a recipe, or of a deployment's entry, on top of `recipe`."""
    if node := section.get("mmproj"):
        recipe = replace(recipe, projector=node.as_path("mmproj"))
    if node := section.get("name"):
        names = node.as_texts("name")
        if isinstance(node.content, str):
            names = [name.strip() for name in node.content.split(",")]
        if not names or not all(names):
            raise node.error("name is empty. Give a name, or remove the key.")
        recipe = replace(recipe, names=tuple(names))
    if node := section.get("sampling"):
        entries = node.as_section("sampling", SAMPLING_KEYS).items()
        sampling = {key: read_sampling_default(key, value) for key, value in entries}
        recipe = replace(recipe, sampling={**recipe.sampling, **sampling})
    options = _read_options(section, _MODEL_OPTION_KEYS)
    return recipe.with_sources(make_config_source(priority, options))


def _read_options(section: Section, keys: tuple[str, ...]) -> dict[str, Setting]:
    return {key: read_setting(key, section[key]) for key in keys if key in section}


def read_setting(key: str, node: DocumentNode, written_key: str | None = None) -> Setting:
    """Read the value of the option `key`, which the file may call `written_key`."""
    syntax, name = OPTIONS[key].syntax, written_key or key
    if syntax is ENGINE_FLAGS:
        return Setting(_read_flags(node, name), node.location)
    if syntax is MODEL:
        return Setting(node.as_path(name), node.location)
    if syntax is PATHS:
        return Setting(tuple(item.as_path(name) for item in node.as_list()), node.location)
    return Setting(node.parse(name, syntax), node.location)


def _read_flags(node: DocumentNode, key: str, engine: str | None = None) -> Flags:
    """Read a string, a list, a mapping of flags to values, or one of those for each engine."""
    if isinstance(node.content, list):
        words = []
        for item in node.as_texts(key):
            has_value = re.match(r"--?[\w.-]+ ", item)  # as in `[--temp 0.6, --no-mmap]`
            words += Flags.split(item, node.location) if has_value else [item]
        return Flags.parse(words, node.location, engine)
    if not isinstance(node.content, dict):
        return Flags.parse(node.as_text(key), node.location, engine)
    flags = Flags()
    for name, value in node.content.items():
        if engine or name not in ENGINE_NAMES:
            flags += Flags.parse(_to_flag_words(name, value), value.location, engine)
        elif value.content is not None:
            flags += _read_flags(value, key, engine=name)
    return flags


def _to_flag_words(name: str, node: DocumentNode) -> list[str]:
    """Turn an entry such as `top_k: 20` or `mmap: false` into command-line words."""
    value = node.to_python()
    flag = name if name.startswith("-") else f"--{name.replace('_', '-')}"
    if value is None:
        return [flag]
    if isinstance(value, dict):
        return [flag, json.dumps(value)]
    # `on` and `off` are values in their own right, as in llama.cpp's `--flash-attn off`.
    if isinstance(value, bool) and node.as_text(name).lower() not in ("on", "off"):
        return [flag if value else f"--no-{flag.lstrip('-')}"]
    return [flag, *node.as_texts(name)]


def read_sampling_default(key: str, node: DocumentNode) -> Setting:
    """Read one key of `sampling`, and check it by the rules for the same field in a request."""
    value: Any
    if key == "stop":  # A stop string is text even if it looks like a number, and keeps its spaces.
        value = [item.content for item in node.as_list()]
    elif not isinstance(node.content, str):
        value = node.to_python()
    elif key == "max_tokens":
        value = node.parse(key, count())
    else:  # A number in quotes is still a number.
        value = replace(node, content=node.as_text(key), quoted=False).to_python()
    body = {"messages": [{"role": "user", "content": ""}], key: value}
    try:
        checked = getattr(ChatRequest.model_validate(body), key)
    except ValidationError as error:
        _, problem = describe_error(error, body)
        raise node.error(f"{key} {problem}.", "invalid_value") from error
    except ApiError as error:
        raise node.error(str(error), "invalid_value") from error
    if checked is not None and key in STANDARD_RANGES:
        low, high = STANDARD_RANGES[key]
        if not low <= checked <= high:
            raise node.error(f"{key} should be from {low} to {high}.", "invalid_value")
    return Setting(checked, node.location)
