"""The sources of settings, and the rules by which one source overrides another."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from berth.config.flags import Flags
from berth.config.options import OPTIONS, SERVER_OPTIONS
from berth.config.settings import DeploymentConfig, ServerConfig
from berth.config.syntax import ENGINE_FLAGS
from berth.errors import InputError

DEVICE_CHOICE_KEYS = ("device", "exclude_device", "backend")
_SERVER_KEYS = frozenset(option.key for option in SERVER_OPTIONS)


class Priority(IntEnum):
    """The kinds of source. A setting from a higher one overrides the same from a lower one."""

    INHERITED = 0
    """An engine's own environment variables, such as `LLAMA_ARG_CTX_SIZE`."""
    RECIPE = 1
    DEPLOYMENT = 2
    ENVIRONMENT = 3
    COMMAND_LINE = 4
    LOAD_REQUEST = 5


@dataclass(frozen=True)
class Setting:
    """A value, and where it was given."""

    value: Any
    """None is an explicit `auto`, which overrides the value of a lower source."""
    origin: str
    """For example `--context`, `BERTH_CONTEXT` or `qwen.yaml:4`."""


@dataclass(frozen=True)
class ConfigSource:
    """The settings and engine flags that one file, the environment or the command line gives."""

    priority: Priority
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """Keyed by option, or by the name of a `DeploymentConfig` field that has no option."""
    flags: Flags = field(default_factory=Flags)

    @property
    def is_file(self) -> bool:
        return self.priority in (Priority.RECIPE, Priority.DEPLOYMENT)

    def chooses_devices(self, keys: Sequence[str] = DEVICE_CHOICE_KEYS) -> bool:
        """Return whether the source gives any of `keys` a value other than `auto`."""
        return any(key in self.settings and self.settings[key].value for key in keys)


def make_config_source(priority: Priority, options: Mapping[str, Setting]) -> ConfigSource:
    """Build a source from parsed options, rewriting each alias to the option it stands for."""
    settings = {key: setting for key, setting in options.items() if not OPTIONS[key].alias}
    flags: Flags = settings.pop("engine_args").value if "engine_args" in settings else Flags()
    implied_engine = None
    for key, option in OPTIONS.items():
        if not (alias := option.alias) or not (setting := options.get(key)):
            continue
        if alias.engine and setting.value:
            if (engine := settings.get("engine")) and engine.value not in (None, alias.engine):
                message = f"{setting.origin} contradicts --engine {engine.value}. Remove one."
                raise InputError(message, code="conflicting_options")
            implied_engine = implied_engine or Setting(alias.engine, setting.origin)
            settings["engine"] = implied_engine
        if alias.spread and setting.value:
            settings["spread"] = replace(setting, value=True)
        if setting.value == alias.auto_value:
            setting = replace(setting, value=None)
        if option.syntax is ENGINE_FLAGS:
            flags += setting.value
        elif (target := settings.setdefault(alias.target, setting)).value != setting.value:
            message = f"{setting.origin} and {target.origin} both set {alias.target}. Remove one."
            raise InputError(message, code="conflicting_options")
    return ConfigSource(priority, settings, flags)


def read_operator_sources(
    keywords: Mapping[str, object], environ: Mapping[str, str]
) -> list[ConfigSource]:
    """Read the `BERTH_*` variables, then the command line's options, given as Python keywords."""
    if unknown := keywords.keys() - OPTIONS.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {', '.join(OPTIONS)}.")
    variables, arguments = {}, {}
    for key, option in OPTIONS.items():
        value = keywords.get(key)
        if value is not None and value is not False and value not in ([], ()):
            arguments[key] = Setting(option.syntax.parse(option.flag, value), option.flag)
        # An overridden variable is not read at all, but engine flags from both places are merged.
        is_needed = key not in arguments or option.syntax is ENGINE_FLAGS
        if is_needed and (text := environ.get(option.variable)):
            variables[key] = Setting(option.syntax.parse(option.variable, text), option.variable)
    return [
        make_config_source(Priority.ENVIRONMENT, variables),
        make_config_source(Priority.COMMAND_LINE, arguments),
    ]


def merge_settings(sources: Sequence[ConfigSource]) -> tuple[dict[str, Setting], list[str]]:
    """Return the winning value of each setting, and warnings. `sources` go from low to high."""
    merged: dict[str, Setting] = {}
    warnings: list[str] = []
    for index, source in enumerate(sources):
        higher = [later for later in sources[index + 1 :] if later.priority > source.priority]
        settings = _drop_overridden_devices(source, higher, warnings)
        if "device" in settings:  # `spread` belongs to the device list that is being replaced.
            merged.pop("spread", None)
        # A fixed number of replicas and an autoscaling range replace each other.
        if "replicas" in settings:
            merged.pop("min_replicas", None)
            merged.pop("max_replicas", None)
        if "min_replicas" in settings or "max_replicas" in settings:
            merged.pop("replicas", None)
        # Exclusions add up.
        if (new := settings.get("exclude_device")) and (old := merged.get("exclude_device")):
            origin = f"{new.origin} and {old.origin}"
            settings["exclude_device"] = Setting((*old.value, *new.value), origin)
        merged |= settings
    return merged, warnings


def _drop_overridden_devices(
    source: ConfigSource, higher: Sequence[ConfigSource], warnings: list[str]
) -> dict[str, Setting]:
    """Return a source's settings without a device choice that a higher source overrides."""
    settings = dict(source.settings)
    is_recipe = source.priority == Priority.RECIPE
    # An exclusion only narrows a deployment's devices, but it could leave a recipe with none.
    keys = DEVICE_CHOICE_KEYS if is_recipe else ("device", "backend")
    is_overridden = source.is_file and any(other.chooses_devices(keys) for other in higher)
    if is_overridden and "device" in settings and not _keeps_devices(source, higher):
        ignored = settings.pop("device")
        settings.pop("spread", None)
        if ignored.value and ignored.value != _find_winning_value(higher, "device"):
            warnings.append(
                f"{ignored.origin} names the device {','.join(ignored.value)}, which is ignored "
                "because your own choice of devices takes precedence."
            )
    # A recipe is shared between machines, so its GPU backend is only a preference.
    backend = settings.get("backend")
    if backend and (is_overridden or (is_recipe and backend.value != "cpu")):
        settings["preferred_backend"] = settings.pop("backend")
    return settings


def _keeps_devices(source: ConfigSource, higher: Sequence[ConfigSource]) -> bool:
    """Return whether a deployment's devices stay valid under a higher source's backend."""
    if source.priority != Priority.DEPLOYMENT or any(h.chooses_devices(["device"]) for h in higher):
        return False
    backend = _find_winning_value(higher, "backend")
    selectors = source.settings["device"].value
    prefixes = (re.match("cpu|cuda|rocm|vulkan|metal|xpu", word.lower()) for word in selectors)
    # A selector with no backend in it, such as `0`, suits any GPU backend.
    return all(prefix[0] == backend if prefix else backend != "cpu" for prefix in prefixes)


def _find_winning_value(sources: Sequence[ConfigSource], key: str) -> Any:
    return next((s.settings[key].value for s in reversed(sources) if key in s.settings), None)


def to_deployment_config(settings: Mapping[str, Setting], flags: Flags) -> DeploymentConfig:
    """Build one model's configuration from its merged settings and merged engine flags."""
    values = {
        OPTIONS[key].field_name if key in OPTIONS else key: setting.value
        for key, setting in settings.items()
        if key not in _SERVER_KEYS and setting.value is not None
    }
    if values.get("context") == 0:  # As in llama.cpp, 0 means the model's full length.
        values |= {"context": None, "own_context": True}
    config = DeploymentConfig(engine_args=flags, **values)
    minimum, maximum = config.min_replicas, config.max_replicas
    if minimum is not None and (maximum or 0) < max(1, minimum):
        problem = f"needs a --max-replicas of at least {max(1, minimum)}."
        raise InputError(f"{settings['min_replicas'].origin} {problem}", code="conflicting_options")
    if maximum and config.replicas:
        origins = f"{settings['replicas'].origin} and {settings['max_replicas'].origin}"
        message = f"{origins} both set the number of replicas. Remove one."
        raise InputError(message, code="conflicting_options")
    return config


def to_server_config(settings: Mapping[str, Setting]) -> ServerConfig:
    """Build the server's configuration from merged settings, ignoring those of models."""
    values = {key: settings[key].value for key in _SERVER_KEYS & settings.keys()}
    return ServerConfig(**{key: value for key, value in values.items() if value is not None})


def read_deployment_config(
    keywords: Mapping[str, object], environ: Mapping[str, str]
) -> DeploymentConfig:
    """Build a model's configuration from Python keywords and the environment, with no files."""
    variables, arguments = sources = read_operator_sources(keywords, environ)
    return to_deployment_config(merge_settings(sources)[0], variables.flags + arguments.flags)
