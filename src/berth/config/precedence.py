"""Settings from several places, and how one place's give way to another's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from berth.config.flags import Flags
from berth.config.ray_options import RayOptions
from berth.config.settings import DeploymentConfig
from berth.errors import InputError

DEVICE_CHOICE_KEYS = ("device", "exclude_device", "backend")
_FIXED_COUNT = ("replicas",)
_SCALING = ("min_replicas", "max_replicas")


class Priority(IntEnum):
    INHERITED = 0  # an engine's own variables
    RECIPE = 1
    DEPLOYMENT = 2
    ENVIRONMENT = 3
    COMMAND_LINE = 4
    LOAD_REQUEST = 5  # to load a model


@dataclass(frozen=True)
class Setting:
    value: Any  # None is an `auto` that was asked for
    origin: str  # `--context`, `BERTH_CONTEXT` or `qwen.yaml:4`


@dataclass(frozen=True)
class ConfigSource:
    """`settings` is keyed by option. `spread` goes with `device`, and context 0 is the model's."""

    priority: Priority
    settings: Mapping[str, Setting] = field(default_factory=dict)
    flags: Flags = field(default_factory=Flags)

    @property
    def is_file(self) -> bool:
        return self.priority in (Priority.RECIPE, Priority.DEPLOYMENT)

    def chooses_devices(self, keys: Sequence[str] = DEVICE_CHOICE_KEYS) -> bool:
        return any(key in self.settings and self.settings[key].value for key in keys)


def merge_settings(layers: Sequence[ConfigSource]) -> tuple[dict[str, Setting], list[str]]:
    """The highest layer's value of each setting, and warnings. The lowest comes first."""
    settings: dict[str, Setting] = {}
    warnings = []
    for index, layer in enumerate(layers):
        own = dict(layer.settings)
        above = [higher for higher in layers[index + 1 :] if higher.priority > layer.priority]
        # Exclusions narrow a deployment's list. A recipe's would be left with nothing.
        keys = DEVICE_CHOICE_KEYS if layer.priority == Priority.RECIPE else ("device", "backend")
        overruled = layer.is_file and any(higher.chooses_devices(keys) for higher in above)
        if overruled and not _keeps_devices(layer, above) and (device := own.pop("device", None)):
            own.pop("spread", None)
            chosen = [h.settings["device"].value for h in above if "device" in h.settings]
            if device.value and [device.value] != chosen[-1:]:
                named = ",".join(device.value)
                warnings.append(f"{device.origin} names the device {named}; your choice stands.")
        # A recipe travels between machines, so its back end is only a wish.
        backend = own.get("backend")
        if backend and (
            overruled or (layer.priority == Priority.RECIPE and backend.value != "cpu")
        ):
            own["preferred_backend"] = own.pop("backend")
        if "device" in own:
            settings.pop("spread", None)
        for ours, theirs in ((_FIXED_COUNT, _SCALING), (_SCALING, _FIXED_COUNT)):
            if not own.keys().isdisjoint(ours):  # either way to count replaces the other
                settings = {key: setting for key, setting in settings.items() if key not in theirs}
        if (more := own.get("exclude_device")) and (excluded := settings.get("exclude_device")):
            origin = f"{more.origin} and {excluded.origin}"
            own["exclude_device"] = Setting((*excluded.value, *more.value), origin)
        settings |= own
    return settings, warnings


def _keeps_devices(layer: ConfigSource, above: Sequence[ConfigSource]) -> bool:
    """A deployment's devices stand under a back end that is chosen later, if it can reach them."""
    if layer.priority != Priority.DEPLOYMENT or any(h.chooses_devices(["device"]) for h in above):
        return False
    backend = [h.settings["backend"].value for h in above if "backend" in h.settings][-1]
    words = layer.settings["device"].value if "device" in layer.settings else ()
    named = (re.match("cpu|cuda|rocm|vulkan|metal|xpu", word.lower()) for word in words)
    return all(match[0] == backend if match else backend != "cpu" for match in named)


def to_deployment_config(settings: Mapping[str, Setting], flags: Flags) -> DeploymentConfig:
    values = {key: setting.value for key, setting in settings.items()}
    context = values.get("context")
    least, most = values.get("min_replicas"), values.get("max_replicas")
    if least is not None and (most or 0) < max(1, least):
        origin = settings["min_replicas"].origin
        raise InputError(f"{origin} needs a --max-replicas of at least {max(1, least)}.")
    if most and values.get("replicas"):
        origins = f"{settings['replicas'].origin} and {settings['max_replicas'].origin}"
        raise InputError(f"{origins} both set the number of replicas; give one.")
    return DeploymentConfig(
        engine=values.get("engine"),
        engine_paths=values.get("engine_path") or (),
        engine_args=flags,
        backend=values.get("backend"),
        preferred_backend=values.get("preferred_backend"),
        devices=values.get("device") or (),
        excluded=values.get("exclude_device") or (),
        spread=bool(values.get("spread")),
        replicas=values.get("replicas"),
        min_replicas=least,
        max_replicas=most,
        tensor_parallel=values.get("tensor_parallel"),
        pipeline_parallel=values.get("pipeline_parallel"),
        context=context or None,
        own_context=context == 0,
        concurrency=values.get("concurrency"),
        threads=values.get("threads"),
        precision=values.get("precision"),
        executor=values.get("executor"),
        speculation=values.get("speculation"),
        kv_tokens=values.get("kv_tokens"),
        ray_options=values.get("hosting") or RayOptions(),
        splits_reasoning=bool(values.get("split_reasoning")),
        on_demand=bool(values.get("on_demand")),
        pinned=bool(values.get("pinned")),
        idle_seconds=values.get("idle_seconds"),
        from_model_list=bool(values.get("listed")),
    )


def make_config_source(rank: Priority, given: Mapping[str, Setting]) -> ConfigSource:
    """From parsed options, among which may be Lemonade's spellings."""
    settings = dict(given)
    twins = {"llamacpp": "backend", "llamacpp_device": "device", "ctx_size": "context"}
    lemonade = [settings.get(key) for key in ("llamacpp", "llamacpp_device", "llamacpp_args")]
    if first := next((setting for setting in lemonade if setting and setting.value), None):
        if (engine := settings.get("engine")) and engine.value not in (None, "llamacpp"):
            raise InputError(f"{first.origin} contradicts --engine {engine.value}.")
        settings["engine"] = Setting("llamacpp", first.origin)
    if (spread := settings.get("llamacpp_device")) and spread.value:
        settings["spread"] = replace(spread, value=True)
    for theirs, ours in twins.items():
        if setting := settings.pop(theirs, None):
            if setting.value in (-1, "system"):  # Lemonade's words for `auto`
                setting = replace(setting, value=None)
            if settings.setdefault(ours, setting).value != setting.value:
                raise InputError(
                    f"{setting.origin} and {settings[ours].origin} are one setting; give one."
                )
    lists = [settings.pop(key).value for key in ("engine_args", "llamacpp_args") if key in settings]
    return ConfigSource(
        rank, settings, Flags(tuple(flag for flags in lists for flag in flags.items))
    )
