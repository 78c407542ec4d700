"""All that was asked for: the models, told apart by their content, and the options over them."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from berth.config.documents import DocumentNode, read_document
from berth.config.importers import lemonade, ray_configs
from berth.config.options import MODEL_OPTIONS, read_operator_sources
from berth.config.precedence import (
    ConfigSource,
    Priority,
    Setting,
    make_config_source,
    merge_settings,
)
from berth.config.recipes import ParsedModels, Recipe, is_deployment, read_deployment, read_recipe
from berth.config.settings import ServerConfig
from berth.errors import InputError
from berth.utils.files import file_starts_with, read_text

_DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
_KEY_VARIABLES = ("BERTH_API_KEY", "BERTH_ADMIN_KEY")
_SAFE_ENV_VARIABLES = re.compile(
    r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|HF_HUB_(OFFLINE|ENABLE_HF_TRANSFER)|NCCL_DEBUG"
    r"|VLLM_(USE_\w+|DISABLE_COMPILE_CACHE|ATTENTION_BACKEND|CPU_\w+|LOGGING_LEVEL)"
)


@dataclass(frozen=True)
class ServeConfig:
    recipes: tuple[Recipe, ...]  # each with the operator's layers on top
    server: ServerConfig
    environ: Mapping[str, str]  # that engines inherit
    trusts_files: bool
    operator_sources: tuple[ConfigSource, ...] = ()  # for models that are loaded later


def read_serve_config(
    models: Sequence[str | DocumentNode], names: Sequence[str], options: Mapping[str, object]
) -> ServeConfig:
    """A model may also be a document that a program has made."""
    if not models:
        raise InputError("Name a model.")
    operator = read_operator_sources(options, os.environ)
    chosen = merge_settings(operator)[0]
    trusts_files = bool("trust_files" in chosen and chosen["trust_files"].value)
    contents = [_read_model(m) if isinstance(m, str) else _parse_document(m) for m in models]
    recipes = _apply_names([recipe for each in contents for recipe in each.recipes], names)
    from_files = {
        key: setting for each in contents for key, setting in each.server_settings.items()
    }
    if not trusts_files:
        layers = [layer for recipe in recipes for layer in recipe.config_sources]
        _check_untrusted_settings({k: s for k, s in from_files.items() if k not in chosen}, layers)

    service = _make_server_config(from_files | chosen)
    environ = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
    for path in service.env_file:
        _read_env_file(Path(path).expanduser(), environ)
    recipes = [
        replace(recipe, config_sources=(*recipe.config_sources, *operator)) for recipe in recipes
    ]
    return ServeConfig(tuple(recipes), service, environ, trusts_files, tuple(operator))


def recipe_for_load(
    order: ServeConfig, model: str, name: str | None, options: Mapping[str, object]
) -> Recipe:
    """For a model that is asked of a running server."""
    contents = _read_model(model)
    if len(contents.recipes) != 1:
        raise InputError(f"{model} holds {len(contents.recipes)} models. Load one at a time.")
    (recipe,) = _apply_names(list(contents.recipes), [name] if name else [])
    if not order.trusts_files:
        _check_untrusted_settings({}, recipe.config_sources)
    return apply_load_options(
        replace(recipe, config_sources=(*recipe.config_sources, *order.operator_sources)), options
    )


def apply_load_options(recipe: Recipe, options: Mapping[str, object]) -> Recipe:
    """A request's options go over all else, and in place of an earlier request's."""
    if not options:
        return recipe
    parsers = {option.key: option.parse for option in MODEL_OPTIONS}
    given = {key: Setting(parsers[key](key, value), key) for key, value in options.items()}
    kept = (layer for layer in recipe.config_sources if layer.priority != Priority.LOAD_REQUEST)
    return replace(recipe, config_sources=(*kept, make_config_source(Priority.LOAD_REQUEST, given)))


def make_discovery_config(options: Mapping[str, object]) -> ServeConfig:
    """For looking at machines. Its one recipe has no source, and only carries the options."""
    operator = read_operator_sources(options, os.environ)
    recipe = Recipe("", ("",), config_sources=tuple(operator))
    return ServeConfig(
        (recipe,),
        _make_server_config(merge_settings(operator)[0]),
        dict(os.environ),
        trusts_files=False,
    )


def _make_server_config(settings: Mapping[str, Setting]) -> ServerConfig:
    given = {f.name: settings[f.name].value for f in fields(ServerConfig) if f.name in settings}
    return ServerConfig(**{key: value for key, value in given.items() if value is not None})


def _read_model(model: str, within_deployment: bool = False) -> ParsedModels:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (the method can raise)
    if not os.path.isfile(path):  # noqa: PTH113 (likewise)
        if not os.path.exists(path) and path.suffix.lower() in _DOCUMENT_SUFFIXES:  # noqa: PTH110
            raise InputError(f"There is no file {model}.")
        known = "/" not in model and not os.path.exists(path)  # noqa: PTH110
        recipe = lemonade.find_installed_recipe(model, os.environ) if known else None
        return ParsedModels((recipe or Recipe(model, (model,)),))
    if path.suffix.lower() == ".gguf" or file_starts_with(path, b"GGUF"):
        return ParsedModels((Recipe(model, (model,)),))
    if path.name == "config.json" and '"model_type"' in read_text(path):
        return ParsedModels((Recipe(model, (model,)),))

    return _parse_document(read_document(path), within_deployment)


def _parse_document(document: DocumentNode, within_deployment: bool = False) -> ParsedModels:
    path = document.path
    if ray_configs.is_ray_config(document):
        return ray_configs.read_ray_file(document)
    if is_deployment(document):
        if within_deployment:
            raise InputError(f"{path} is a deployment, and one cannot hold another.")
        return read_deployment(document, lambda inner: _read_model(inner, within_deployment=True))
    if lemonade.is_recipe(document):
        return ParsedModels((lemonade.read_recipe(document),))
    if lemonade.is_table(document):
        return ParsedModels(tuple(lemonade.read_table(document)))
    if not isinstance(document.content, dict):
        raise InputError(f"{path} is not a GGUF file or a recipe. Name one, or a model's folder.")
    return ParsedModels((read_recipe(document),))


def _apply_names(recipes: list[Recipe], names: Sequence[str]) -> list[Recipe]:
    if any(not name.strip() for name in names):
        raise InputError("--name is empty. Give a name, or leave the option out.")
    if names and len(recipes) == 1:
        recipes = [replace(recipes[0], names=tuple(dict.fromkeys(names)))]
    elif names:
        if len(names) != len(recipes):
            raise InputError(
                f"With {len(recipes)} models, give --name once for each, or not at all."
            )
        recipes = [replace(r, names=(name,)) for r, name in zip(recipes, names, strict=True)]
    taken = [name for recipe in recipes for name in recipe.names]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise InputError(
            f"Two models are called {repeated[0]!r}. Give each a --name, or use --replicas."
        )
    return recipes


def _check_untrusted_settings(
    service: Mapping[str, Setting], layers: Sequence[ConfigSource]
) -> None:
    """Nothing marks a file as the operator's own, so none may open ports or run programs."""
    risky = [("engine_path", layer.settings.get("engine_path")) for layer in layers]
    opening = ("env_file", "allow_host", "allow_origin", "allow_anonymous")
    risky += [(key, service.get(key)) for key in opening]
    if "host" in service and not ServerConfig(host=service["host"].value).is_loopback:
        risky.append(("host", service["host"]))
    for hosting in (layer.settings["hosting"] for layer in layers if "hosting" in layer.settings):
        names = [key for key in hosting.value.runtime_env if key != "env_vars"]
        names += [
            name for name in hosting.value.variables if not _SAFE_ENV_VARIABLES.fullmatch(name)
        ]
        if names:
            raise InputError(
                f"{hosting.origin}: a file may not set {names[0]!r} in runtime_env by itself, as "
                "that can run code. Add --trust-files if the file is yours."
            )
    for key, setting in risky:
        if setting:
            raise InputError(
                f"{setting.origin}: a file may not set {key} by itself. Give it as "
                f"--{key.replace('_', '-')}, or add --trust-files if the file is yours."
            )


def _read_env_file(path: Path, environ: dict[str, str]) -> None:
    """As `source` would, but running nothing."""
    for binding in parse_stream(io.StringIO(read_text(path), newline=None)):
        key, value, text = binding.key, binding.value, binding.original.string
        if binding.error or "\0" in text or (key and value is None and "export" not in text):
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise InputError(f"{path}:{line}: this line should be NAME=value.")
        if key and value is not None:
            if not re.search(r"=\s*'", text):
                braced = re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", value)
                value = "".join(atom.resolve(environ) for atom in parse_variables(braced))
            environ[key] = value
