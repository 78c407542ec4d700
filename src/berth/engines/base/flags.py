"""An engine's command-line flags: their spellings, how they merge, and which a file may set."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from berth.config.flags import Flag, Flags
from berth.config.precedence import DEVICE_CHOICE_KEYS, ConfigSource, Priority
from berth.config.settings import DeploymentConfig
from berth.engines.base.install import EngineInstall
from berth.errors import BerthError, InputError
from berth.hardware.probes.host import run_command
from berth.utils.units import pluralize

# A wildcard in `safe_flags` must not admit a flag that reads a file or loads code.
_UNSAFE_WORDS = re.compile("file|path|dir(?!ect-io)|url|repo|plugin|cls")
_SPELLING = r"--?[A-Za-z][\w.-]*"
# An option's first line, and then the more deeply indented lines that continue its description.
_OPTION_ENTRY = re.compile(rf"(?m)^ {{0,2}}({_SPELLING}.*)((?:\n {{3,}}.*)*)")
_MIN_OPTIONS = 8  # Help with fewer options is a wrapper script's, and not the engine's.
_HELP_TIMEOUT_SECONDS = 120  # An engine may import PyTorch before it answers.


@dataclass(frozen=True)
class EngineOption:
    """One command-line option of an engine."""

    spellings: tuple[str, ...]  # Short and long forms, and their negations.
    removal_note: str | None = None  # Set if the help lists the option only to say that it is gone.
    num_values: int | None = None  # None if the help does not show how many values it takes.


def run_help(install: EngineInstall, environ: Mapping[str, str], *arguments: str) -> str:
    """Return what the engine prints for the arguments, or an empty string if it fails."""
    try:
        command = [install.program, *arguments]
        return run_command(command, {**environ, **install.env}, _HELP_TIMEOUT_SECONDS)
    except BerthError:
        return ""


def parse_help(text: str, *, shows_values: bool = False) -> list[EngineOption]:
    """Return the options in a help text, or none if there are too few to be an engine's.

    `shows_values` says that the help has a placeholder, such as `N`, for each value of an option.
    """
    options = []
    for first_line, continuation in _OPTION_ENTRY.findall(text):
        # Two spaces end the usage, such as `-c, --ctx-size N`, and begin the description.
        usage = re.split(r"(?<!,) {2,}(?! )", re.sub(", +", ", ", first_line))[0]
        spellings = tuple(re.findall(rf"(?:^|, )({_SPELLING})", usage))
        description = " ".join((first_line + continuation).split())
        removal_note = None
        if removal := re.search(r"has been removed(?:\. (.*?))?(?: \(env: |$)", description):
            removal_note = "it has been removed" + (f"; {removal[1]}" if removal[1] else "")
        placeholders = usage.rpartition(", -")[2].split()[1:]
        num_values = 2 if placeholders == ["START", "END"] else min(1, len(placeholders))
        options.append(EngineOption(spellings, removal_note, num_values if shows_values else None))
    return options if len(options) >= _MIN_OPTIONS else []


class FlagTable:
    """The flags of one engine. A subclass declares them, and an installation's help adds more.

    Attributes:
        engine: The name of the engine whose flags these are.
        common_spellings: Groups of equivalent spellings, such as `-c,--ctx-size`, separated by
            white space. They let Berth plan for a machine on which the engine is not installed.
        safe_flags: Regular expressions, separated by white space, for the flags that an untrusted
            file may set. This is an allowlist because engines keep gaining flags that open ports,
            write files, fetch from the network or import code.
        option_flags: Flags that duplicate a Berth option, with its `DeploymentConfig` field.
        reserved_flags: Flags that Berth must set itself, with what to use instead.
        template_flags: Flags with which the user takes charge of how tools reach the model.
        repeatable_flags: Flags that may be given several times, each with one value.
        list_flags: Flags that are given once, with a comma-separated list. Each is mapped to the
            separator that ends an entry's key.
        on_off_flags: Flags that take `on` or `off`, where a YAML file would say true or false.
        variable_flags: The engine's environment variables that affect memory, with their flags.
    """

    engine: ClassVar[str]
    common_spellings: ClassVar[str] = ""
    safe_flags: ClassVar[str] = ""
    option_flags: ClassVar[Mapping[tuple[str, ...], str]] = {}
    reserved_flags: ClassVar[Mapping[tuple[str, ...], str]] = {}
    template_flags: ClassVar[tuple[str, ...]] = ()
    repeatable_flags: ClassVar[tuple[str, ...]] = ()
    list_flags: ClassVar[Mapping[str, str]] = {}
    on_off_flags: ClassVar[tuple[str, ...]] = ()
    variable_flags: ClassVar[Mapping[str, str]] = {}

    def __init__(self, installed_options: Iterable[EngineOption] = ()) -> None:
        self._installed = {name: opt for opt in installed_options for name in opt.spellings}
        common = (EngineOption(tuple(group.split(","))) for group in self.common_spellings.split())
        self._known = {name: opt for opt in common for name in opt.spellings} | self._installed

    @classmethod
    def read_options(cls, install: EngineInstall, environ: Mapping[str, str]) -> list[EngineOption]:
        """Ask an installed engine which options it has."""
        return []

    def spellings(self, flag: Flag) -> tuple[str, ...]:
        """Return every spelling of the flag's option."""
        if option := self._known.get(flag.key):
            return option.spellings
        name, dot, json_key = flag.key.partition(".")  # As in `--hf-overrides.rope_theta 1`.
        option = self._known.get(name) or self._known.get(_strip_negation(name))
        names = option.spellings if option else (_strip_negation(name),)
        return tuple(spelling + dot + json_key for spelling in names)

    def canonical_name(self, flag: Flag) -> str:
        """Return one name for every spelling of the flag's option, and for its negation."""
        spellings = self.spellings(flag)
        return next((name for name in spellings if name.startswith("--")), spellings[0])

    def unsupported_reason(self, flag: Flag) -> str | None:
        """Return why the installation would refuse the flag. Without its help, none is refused."""
        option = self._installed.get(flag.key) or self._installed.get(flag.key.partition(".")[0])
        if option:
            if option.removal_note or option.num_values in (None, len(flag.values)):
                return option.removal_note
            expected = pluralize(option.num_values or 0, "value")
            return f"it takes {expected}, and has {len(flag.values)}"
        if not self._installed:
            return None
        similar = difflib.get_close_matches(flag.key, self._installed, 1, 0.8)
        return "there is no such flag" + (f"; the closest is {similar[0]}" if similar else "")

    def is_safe(self, flag: Flag) -> bool:
        """Return whether the flag only tunes the engine, so that an untrusted file may set it."""
        name = self.canonical_name(flag).lstrip("-").partition(".")[0]
        if not re.fullmatch("|".join(self.safe_flags.split()), name) or _UNSAFE_WORDS.search(name):
            return False
        # In `--switch=--other`, the value would reach the engine as a flag of its own.
        return not any(re.match(r"-(?![0-9.]|inf$)", value) for value in flag.values)

    def normalize(self, flags: Iterable[Flag]) -> Iterator[Flag]:
        """Restore what a YAML mapping of flags cannot express: single dashes, `on`, and lists."""
        for flag in flags:
            short_name = flag.key.removeprefix("--no")
            if flag.key not in self._known and flag.key[1:] in self._known:
                flag = replace(flag, name=flag.key[1:])
            elif flag.key not in self._known and short_name in self._known:
                flag = replace(flag, name=f"--no-{self.canonical_name(Flag(short_name))[2:]}")
            name = self.canonical_name(flag)
            if name in self.on_off_flags and not flag.values:
                value = "off" if flag.key.startswith("--no-") else "on"
                yield replace(flag, name=name, values=(value,))
            elif name in self.repeatable_flags:
                yield from (replace(flag, values=(value,)) for value in flag.values)
            elif name in self.list_flags:
                yield replace(flag, values=(",".join(flag.values),))
            else:
                yield flag

    def merge(self, sources: Sequence[Flags]) -> Flags:
        """Merge flags, lowest priority first. A flag replaces an earlier one in any spelling."""
        merged: dict[str, list[Flag]] = {}
        for flags in sources:
            names_in_source: set[str] = set()
            for flag in flags.items:
                name = self.canonical_name(flag)
                earlier = merged.pop(name, [])
                if earlier and name in self.list_flags:
                    flag = _merge_lists(earlier[0], flag, self.list_flags[name])
                is_repeated = name in self.repeatable_flags and name in names_in_source
                merged[name] = [*earlier, flag] if is_repeated else [flag]
                names_in_source.add(name)
        all_flags = (flag for flags_of_option in merged.values() for flag in flags_of_option)
        return Flags(tuple(flag for flag in all_flags if not self._is_missing_negation(flag)))

    def _is_missing_negation(self, flag: Flag) -> bool:
        """Detect `--no-x` where the engine has only `--x`, which is turned off by omitting it."""
        has_switch = _strip_negation(flag.key) in self._installed
        return has_switch and flag.key not in self._installed and not flag.values

    def inherited_source(self, environ: Mapping[str, str]) -> ConfigSource:
        """Return the engine's own environment variables that affect memory, as flags."""
        variables = filter(environ.get, self.variable_flags)
        flags = tuple(Flag(self.variable_flags[name], (environ[name],), name) for name in variables)
        return ConfigSource(Priority.INHERITED, flags=Flags(flags))

    def selects_devices(self, flag: Flag) -> bool:
        """Return whether the flag assumes a particular set of devices."""
        return False

    def reconcile(self, sources: Sequence[ConfigSource]) -> tuple[list[ConfigSource], list[str]]:
        """Resolve conflicts between flags and Berth's options in favor of the higher source.

        `sources` come lowest priority first. The result has the edited sources, and warnings.
        """
        reconciled, warnings = [], []
        for index, source in enumerate(sources):
            above, flags, settings = sources[index + 1 :], source.flags, dict(source.settings)
            for spellings, key in self.option_flags.items():
                if any(key in higher.settings for higher in above):
                    flags = flags.without(*spellings)
                if any(higher.flags.find(*spellings) for higher in above):
                    settings.pop(key, None)
            if _has_devices_overridden(source, above):
                for flag in filter(self.selects_devices, flags.items):
                    flags = flags.without(flag.key)
                    warnings.append(
                        f"{flag.origin} sets {flag}, which is left out as you chose the devices."
                    )
            reconciled.append(replace(source, flags=flags, settings=settings))
        return reconciled, warnings

    @classmethod
    def absorb(cls, config: DeploymentConfig) -> DeploymentConfig:
        """Move each of `option_flags` into its option, and refuse `reserved_flags`."""
        flags = config.engine_args
        for spellings, alternative in cls.reserved_flags.items():
            if flag := flags.find(*spellings):
                message = f"{flag.title} is one that Berth sets itself. {alternative}."
                raise InputError(message, code="reserved_flag")
        options: dict[str, Any] = {}
        for spellings, key in cls.option_flags.items():
            if not (flag := flags.find(*spellings)):
                continue
            value = 0 if flags.text(*spellings) == "auto" else flags.count(*spellings, minimum=-1)
            if value and value > 0:  # Engines read 0 and -1 as `auto`.
                if (current := getattr(config, key)) not in (None, value):
                    option = f"--{key.replace('_', '-')} {current}"
                    message = f"{flag.title} {value} contradicts {option}. Give only one of them."
                    raise InputError(message, code="conflicting_options")
                options[key] = value
            flags = flags.without(*spellings)
        return replace(config, engine_args=flags, **options)


def has_command_line_flags(flags: Flags) -> bool:
    """Return whether the user gave any flag directly, and not through a file that may be shared."""
    return not all(flag.from_file for flag in flags.items)


def _strip_negation(name: str) -> str:
    return re.sub("^--no-", "--", name)


def _merge_lists(lower: Flag, higher: Flag, separator: str) -> Flag:
    """Merge two lists by key. The higher one goes first, as an engine applies the first match."""
    entries: dict[str, str] = {}
    for entry in ",".join([*higher.values, *lower.values]).split(","):
        entries.setdefault(entry.partition(separator)[0], entry)
    origin = " and ".join(dict.fromkeys([higher.origin, lower.origin]))
    return replace(higher, values=(",".join(entries.values()),), origin=origin)


def _has_devices_overridden(source: ConfigSource, above: Sequence[ConfigSource]) -> bool:
    """Return whether the operator chose devices in place of those that a file may assume."""
    if source.priority > Priority.DEPLOYMENT:
        return False
    keys = ["device"] if source.priority == Priority.DEPLOYMENT else DEVICE_CHOICE_KEYS
    threshold = max(source.priority, Priority.RECIPE)
    return any(higher.priority > threshold and higher.chooses_devices(keys) for higher in above)
