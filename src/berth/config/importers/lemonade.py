"""Lemonade's recipe files, and its `user_models.json` and `recipe_options.json`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from berth.config.documents import DocumentNode, find_closest_key, read_document
from berth.config.options import MODEL_OPTIONS
from berth.config.precedence import ConfigSource, Priority, Setting, make_config_source
from berth.config.recipes import Recipe, read_flags, resolve_relative_path
from berth.errors import InputError

_MODELS_FILE = "user_models.json"
_OPTIONS_FILE = "recipe_options.json"
_PREFIX = "user."
_ENGINES = ("llamacpp", "vllm")
_RECIPE_KEYS = (
    "model_name",
    "id",
    "recipe",
    "checkpoint",
    "checkpoints",
    "recipe_options",
    "mmproj",
    "labels",
    "size",
    "source",
    "suggested",
    "components",
    "image_defaults",
)
_OPTIONS = {
    "ctx_size": "ctx_size",
    "llamacpp_backend": "llamacpp",
    "llamacpp_device": "llamacpp_device",
}
_OPTION_KEYS: tuple[str, ...] = (*_OPTIONS, "llamacpp_args", "vllm_args", "merge_args")
_OPTION_KEYS += ("pinned", "auto_evict", "evict_idle_timeout")
_IDLE_SECONDS = 300
# For other engines, or for ways to evict that Berth lacks.
_IDLE_KEYS = (
    "whispercpp_backend",
    "whispercpp_args",
    "vllm_backend",
    "downsize_idle_timeout",
    "evict_weight_factor",
)


def is_recipe(document: DocumentNode) -> bool:
    content = document.content
    telling = {"model_name", "checkpoint", "checkpoints", "recipe_options"}
    return isinstance(content, dict) and bool(telling & content.keys())


def is_table(document: DocumentNode) -> bool:
    """Of models, or of their options."""
    rows = document.content.values() if isinstance(document.content, dict) else ()
    known = {"recipe", "checkpoint", "checkpoints", *_OPTION_KEYS, *_IDLE_KEYS}
    contents = [row.content for row in rows]
    return all(isinstance(row, dict) for row in contents) and any(
        known & row.keys() for row in contents if isinstance(row, dict)
    )


def read_recipe(
    document: DocumentNode, name: str | None = None, saved: DocumentNode | None = None
) -> Recipe:
    """`saved` is its row in `recipe_options.json`."""
    warnings: list[str] = []
    section = _known(document, "a Lemonade recipe", _RECIPE_KEYS, warnings)
    if named := section.get("model_name") or section.get("id"):
        name = name or named.text("model_name")
    engine = section["recipe"].text("recipe").lower() if "recipe" in section else "llamacpp"
    if engine not in _ENGINES:
        raise section["recipe"].error(f"it is for {engine}; Berth runs {' and '.join(_ENGINES)}.")
    files = section["checkpoints"].entries("checkpoints") if "checkpoints" in section else {}
    if not (main := files.get("main") or section.get("checkpoint")):
        raise document.error("a Lemonade recipe needs a checkpoint, or checkpoints.main.")
    source, projector = resolve_relative_path(main, "checkpoint"), None
    if (given := files.get("mmproj") or section.get("mmproj")) and given.text("mmproj"):
        projector = resolve_relative_path(given, "mmproj")
    warnings += [
        f"{value.location}: the {role} checkpoint is not used."
        for role, value in files.items()
        if role not in ("main", "mmproj")
    ]
    layers = [
        ConfigSource(
            Priority.RECIPE, {"engine": Setting(engine, section.get("recipe", main).location)}
        )
    ]
    layers += [
        _options(each, engine, warnings) for each in (section.get("recipe_options"), saved) if each
    ]
    names = (name or document.path.stem,)
    return Recipe(source, names, projector, config_sources=tuple(layers), warnings=tuple(warnings))


def read_table(document: DocumentNode, only: str | None = None) -> list[Recipe]:
    """Either file brings in the other from beside it."""
    folder, rows = document.path.parent, document.entries("it")
    if any(map(is_recipe, rows.values())):
        models, saved = rows, _rows(folder / _OPTIONS_FILE)
    elif models := _rows(folder / _MODELS_FILE):
        saved = rows
    else:
        raise document.error(f"it holds options alone. Put {_MODELS_FILE} beside it.")
    recipes, passed_over = [], []
    for key, row in models.items():
        bare = key.removeprefix(_PREFIX)
        kind = row.entries(key).get("recipe")
        if only is None and kind and kind.text("recipe").lower() not in _ENGINES:
            passed_over.append(
                f"{row.location}: {key} is for {kind.text('recipe')}, and is left out."
            )
        elif only in (None, bare):
            recipes.append(
                read_recipe(row, _PREFIX + bare, saved.get(_PREFIX + bare) or saved.get(bare))
            )
    if not recipes and only is None:
        raise InputError(
            "\n".join([f"{document.path} has no model that Berth runs.", *passed_over[:4]])
        )
    listed = ConfigSource(Priority.RECIPE, {"listed": Setting(only is None, document.location)})
    return [
        replace(
            recipe,
            config_sources=(listed, *recipe.config_sources),
            warnings=(*recipe.warnings, *passed_over),
        )
        for recipe in recipes
    ]


def parse_load_options(fields: Mapping[str, object]) -> dict[str, object]:
    """From a request to load a model, in either spelling."""
    renamed = {"llamacpp_backend": "llamacpp", "vllm_args": "engine_args"}
    renamed["evict_idle_timeout"] = "idle_seconds"
    defaults = {"save_options": False, "merge_args": True}  # all that Berth does
    return {
        renamed.get(key, key): value
        for key, value in fields.items()
        if value != "" and (key not in defaults or value != defaults[key])
    }


def find_installed_recipe(name: str, environ: Mapping[str, str]) -> Recipe | None:
    """A model that this user has registered with Lemonade."""
    home = Path(environ.get("HOME", "/"))
    folders = [Path(environ.get("XDG_CONFIG_HOME") or home / ".config") / "lemonade"]
    folders.append(Path(environ.get("LEMONADE_CACHE_DIR") or home / ".cache/lemonade"))
    for path in (folder / _MODELS_FILE for folder in folders):
        if _rows(path) and (found := read_table(read_document(path), name.removeprefix(_PREFIX))):
            return found[0]
    return None


def toggle_user_prefix(name: str) -> str:
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else _PREFIX + name


def _rows(path: Path) -> dict[str, DocumentNode]:
    return read_document(path).entries("it") if path.is_file() else {}


def _known(
    value: DocumentNode, what: str, keys: tuple[str, ...], warnings: list[str]
) -> dict[str, DocumentNode]:
    """Lemonade gains keys, so only one that looks misspelt is an error."""
    entries = value.entries(what)
    for key, entry in entries.items():
        if key not in keys:
            if near := find_closest_key(key.lower(), keys, 0.85):
                raise entry.error(f"{what} has no key {key!r}. Did you mean {near}?")
            warnings.append(f"{entry.location}: {key[:60]!r} means nothing to Berth.")
    return entries


def _options(value: DocumentNode, engine: str, warnings: list[str]) -> ConfigSource:
    entries = _known(value, "recipe_options", (*_OPTION_KEYS, *_IDLE_KEYS), warnings)
    entries = {key: entry for key, entry in entries.items() if entry.content not in ("", "auto")}
    parsers = {option.key: option.parse for option in MODEL_OPTIONS}
    given = {
        ours: Setting(
            parsers[ours](f"{entry.location}: {key}", ",".join(entry.texts(key))), entry.location
        )
        for key, ours in _OPTIONS.items()
        if (entry := entries.get(key)) and (engine == "llamacpp" or key == "ctx_size")
    }
    if flags := entries.get(f"{engine}_args"):
        given["engine_args"] = Setting(read_flags(flags, f"{engine}_args"), flags.location)
    if pinned := entries.get("pinned"):
        given["pinned"] = Setting(pinned.as_bool("pinned"), pinned.location)
    if (evicting := entries.get("auto_evict")) and evicting.as_bool("auto_evict"):
        after = entries.get("evict_idle_timeout")
        text = after.text("evict_idle_timeout") if after else _IDLE_SECONDS
        place = (after or evicting).location
        given["idle_seconds"] = Setting(parsers["idle_seconds"](f"{place}: it", text), place)
    if (merging := entries.get("merge_args")) and not merging.as_bool("merge_args"):
        warnings.append(f"{merging.location}: merge_args is false, but your own flags still apply.")
    return make_config_source(Priority.RECIPE, given)
