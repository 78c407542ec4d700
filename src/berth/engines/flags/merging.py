"""Layers of flags become one list, option by option."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from berth.config.flags import Flag, Flags
from berth.config.precedence import DEVICE_CHOICE_KEYS, ConfigSource, Priority, Setting
from berth.config.settings import EngineName
from berth.engines.base.flags import FlagTable
from berth.engines.estimators import SIZERS

# llama-server takes each of these once, as a list with commas. Entries are told apart by what comes
# before this separator.
_LISTS = {"--override-tensor": "=", "--override-kv": "=", "--lora": ",", "--control-vector": ","}
_LISTS |= {"--lora-scaled": ":", "--control-vector-scaled": ":"}
_REPEATABLE = ("--logit-bias", "--dry-sequence-breaker", "--reverse-prompt", "--middleware")
_ON_OR_OFF = ("--flash-attn", "--fit", "--reasoning")
_DEVICE = ("-dev", "--device")
_ABOUT_DEVICES = ("--tensor-split", "--main-gpu", "--split-mode")
# Those of llama-server's variables that change what it takes.
_INHERITED = {"CTX_SIZE": "-c", "N_PARALLEL": "-np", "N_GPU_LAYERS": "-ngl", "BATCH": "-b"}
_INHERITED |= {"UBATCH": "-ub", "CACHE_TYPE_K": "-ctk", "CACHE_TYPE_V": "-ctv", "FLASH_ATTN": "-fa"}
_INHERITED |= {"SPLIT_MODE": "-sm", "TENSOR_SPLIT": "-ts", "N_CPU_MOE": "-ncmoe"}
_INHERITED |= {"CACHE_RAM": "-cram", "DEVICE": "-dev"}


def merge(layers: Sequence[Flags], table: FlagTable) -> Flags:
    """The lowest first. A later flag replaces an earlier one of its option, in any spelling."""
    merged: dict[str, list[Flag]] = {}
    for flags in layers:
        fresh: set[str] = set()
        for flag in flags.items:
            option = table.identity(flag)
            earlier = merged.pop(option, [])
            if option in _LISTS and earlier:
                flag = _joined(earlier[0], flag, _LISTS[option])
            merged[option] = [*earlier, flag] if option in fresh & set(_REPEATABLE) else [flag]
            fresh.add(option)
    # Turning off a switch that has no negation is leaving it out.
    every = (flag for flags_of_option in merged.values() for flag in flags_of_option)
    return Flags(tuple(flag for flag in every if not table.lacks_only_negation(flag)))


def as_meant(flags: Iterable[Flag], table: FlagTable) -> Iterator[Flag]:
    """Mends what a mapping of flags cannot say: one dash, `on` for true, and lists."""
    for flag in flags:
        if not table.knows(flag.key) and table.knows(flag.key[1:]):
            flag = replace(flag, name=flag.key[1:])
        elif not table.knows(flag.key) and table.knows(short := flag.key.removeprefix("--no")):
            flag = replace(flag, name=f"--no-{table.identity(Flag(short))[2:]}")
        option = table.identity(flag)
        if option in _ON_OR_OFF and not flag.values:
            flag = replace(
                flag, name=option, values=("off" if flag.key.startswith("--no-") else "on",)
            )
        if option in _REPEATABLE:
            yield from (replace(flag, values=(value,)) for value in flag.values)
        else:
            yield replace(flag, values=(",".join(flag.values),)) if option in _LISTS else flag


def _joined(lower: Flag, higher: Flag, separator: str) -> Flag:
    """The higher's entries come first, since of tensor overrides the first match wins."""
    entries: dict[str, str] = {}
    for entry in ",".join([*higher.values, *lower.values]).split(","):
        entries.setdefault(entry.partition(separator)[0], entry)
    origin = " and ".join(dict.fromkeys([higher.origin, lower.origin]))
    return replace(higher, values=(",".join(entries.values()),), origin=origin)


def inherited(engine: EngineName, environ: Mapping[str, str]) -> ConfigSource:
    variables = {f"LLAMA_ARG_{key}": name for key, name in _INHERITED.items()}
    flags = [
        Flag(name, (environ[key],), key) for key, name in variables.items() if environ.get(key)
    ]
    return ConfigSource(
        Priority.INHERITED, flags=Flags(tuple(flags) if engine == "llamacpp" else ())
    )


def reconciled(
    layers: Sequence[ConfigSource], engine: EngineName, table: FlagTable
) -> tuple[list[ConfigSource], list[str]]:
    """Where a flag and an option of Berth's say the same thing, only the higher layer's remains."""
    if engine == "llamacpp":
        layers = [_with_device_setting(layer) for layer in layers]
    result, warnings = [], []
    for index, layer in enumerate(layers):
        above, flags, settings = layers[index + 1 :], layer.flags, dict(layer.settings)
        for spellings, key in SIZERS[engine].twin_flags.items():
            if any(key in higher.settings for higher in above):
                flags = flags.without(*spellings)
            if any(higher.flags.find(*spellings) for higher in above):
                settings.pop(key, None)
        overruling = (h for h in above if h.priority > max(layer.priority, Priority.RECIPE))
        keys = ["device"] if layer.priority == Priority.DEPLOYMENT else DEVICE_CHOICE_KEYS
        if layer.priority <= Priority.DEPLOYMENT and any(
            h.chooses_devices(keys) for h in overruling
        ):
            for flag in [flag for flag in flags.items if _picks_devices(flag, table)]:
                flags = flags.without(flag.key)
                warnings.append(
                    f"{flag.origin} has {flag}, which is left out as you chose the devices."
                )
        result.append(replace(layer, flags=flags, settings=settings))
    return result, warnings


def _picks_devices(flag: Flag, table: FlagTable) -> bool:
    option = table.identity(flag)
    if option == "--override-tensor":
        return any(not entry.upper().endswith("=CPU") for entry in ",".join(flag.values).split(","))
    return option in _ABOUT_DEVICES or (option == "--gpu-layers" and flag.values == ("0",))


def _with_device_setting(layer: ConfigSource) -> ConfigSource:
    """`--device` among llama-server's flags is `--llamacpp-device`."""
    flag = layer.flags.find(*_DEVICE)
    if not flag or "device" in layer.settings:  # both at once are refused later
        return layer
    devices = tuple(str(layer.flags.text(*_DEVICE)).split(","))
    own = {"device": Setting(devices, flag.origin), "spread": Setting(True, flag.origin)}
    return replace(layer, settings={**layer.settings, **own}, flags=layer.flags.without(*_DEVICE))
