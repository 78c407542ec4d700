"""The options of an engine, as its `--help` lists them."""

import contextlib
import difflib
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from berth.config.flags import Flag
from berth.config.settings import EngineName
from berth.errors import BerthError
from berth.hardware.probes.host import run_command
from berth.planner.inputs import EngineInstall
from berth.utils.files import default_cache_dir
from berth.utils.units import pluralize

_SPELLING = r"--?[A-Za-z][\w.-]*"
_OPTION_LINE = re.compile(rf"(?m)^ {{0,2}}({_SPELLING}.*)((?:\n {{3,}}.*)*)")
_LEAST_OPTIONS = 8  # with fewer it is a wrapper's help, and says nothing of the engine's flags
_HELP_SECONDS = 120  # vLLM imports PyTorch first
# For planning where the engine is not installed. An installed one's help adds to these.
_COMMON: dict[EngineName, str] = {
    "llamacpp": """-c,--ctx-size -n,--predict,--n-predict -b,--batch-size -ub,--ubatch-size
    -t,--threads -tb,--threads-batch -np,--parallel -dev,--device -ngl,--gpu-layers,--n-gpu-layers
    -sm,--split-mode -ts,--tensor-split -mg,--main-gpu -fa,--flash-attn -ctk,--cache-type-k
    -ctv,--cache-type-v -ot,--override-tensor -cmoe,--cpu-moe -ncmoe,--n-cpu-moe -cram,--cache-ram
    -mm,--mmproj -md,--model-draft,--spec-draft-model -s,--seed --temp,--temperature -l,--logit-bias
    -kvu,--kv-unified,-no-kvu -kvo,--kv-offload,-nkvo -cb,--cont-batching,-nocb
    -dio,--direct-io,-ndio
    --repack,-nr --mmproj-auto,--no-mmproj -r,--reverse-prompt -lv,--verbosity -v,--verbose
    -rea,--reasoning -fit,--fit -ctxcp,--ctx-checkpoints -sps,--slot-prompt-similarity""",
    "vllm": """-tp,--tensor-parallel-size -pp,--pipeline-parallel-size -q,--quantization
    -ep,--enable-expert-parallel -cc,--compilation-config -sc,--speculative-config""",
}


@dataclass(frozen=True)
class Listed:
    spellings: tuple[str, ...]  # with its negations
    removal: str | None = None  # what the engine says of one that it no longer takes
    values: int | None = None  # how many it takes, if that is known


class FlagTable:
    def __init__(self, engine: EngineName, listed: Iterable[Listed] = ()) -> None:
        self._engine = engine
        self.listed = {name: option for option in listed for name in option.spellings}
        common = (Listed(tuple(group.split(","))) for group in _COMMON.get(engine, "").split())
        self._known = {name: option for option in common for name in option.spellings} | self.listed

    def spellings(self, flag: Flag) -> tuple[str, ...]:
        """All those of its option."""
        key = flag.key
        name, dot, path = key.partition(".")  # vLLM's `--hf-overrides.key value`
        positive = re.sub("^--no-", "--", name)
        known = self._known.get(key) or self._known.get(name) or self._known.get(positive)
        if key in self._known:
            dot = path = ""
        return tuple(each + dot + path for each in (known.spellings if known else (positive,)))

    def knows(self, spelling: str) -> bool:
        return spelling in self._known

    def lacks_only_negation(self, flag: Flag) -> bool:
        positive = self.listed.get(re.sub("^--no-", "--", flag.key))
        return flag.key not in self.listed and positive is not None and not flag.values

    def identity(self, flag: Flag) -> str:
        """The same for every spelling of an option, and for its negation."""
        spellings = self.spellings(flag)
        return next((name for name in spellings if name.startswith("--")), spellings[0])

    def unsupported_reason(self, flag: Flag) -> str | None:
        """Why this build would refuse it. None too if the build's options are not known."""
        option = self.listed.get(flag.key) or self.listed.get(flag.key.partition(".")[0])
        if option and not option.removal and option.values not in (None, len(flag.values)):
            return f"it takes {pluralize(option.values or 0, 'value')}, and has {len(flag.values)}"
        if option or not self.listed or (self._engine == "vllm" and flag.key.startswith("-O")):
            return option.removal if option else None
        near = difflib.get_close_matches(flag.key, self.listed, 1, 0.8)
        return "it has no such flag" + (f"; it has {near[0]}" if near else "")


def parse_help(text: str, counts_values: bool = False) -> list[Listed]:
    options = []
    for line, rest in _OPTION_LINE.findall(text):
        head = re.split(r"(?<!,) {2,}(?! )", re.sub(", +", ", ", line))[0]
        spellings = tuple(re.findall(rf"(?:^|, )({_SPELLING})", head))
        about = " ".join((line + rest).split())
        removal = re.search(r"has been removed(?:\. (.*?))?(?: \(env: |$)", about)
        note = removal and "it has been removed" + (f"; {removal[1]}" if removal[1] else "")
        # llama.cpp shows a word for each value, between the spellings and the description.
        shown = head.rpartition(", -")[2].split()[1:]
        values = 2 if shown == ["START", "END"] else min(1, len(shown))
        options.append(Listed(spellings, note or None, values if counts_values else None))
    return options if len(options) >= _LEAST_OPTIONS else []


def installed_table(build: EngineInstall, environ: Mapping[str, str]) -> FlagTable:
    if build.assumed or build.engine == "builtin":
        return FlagTable(build.engine)
    return FlagTable(build.engine, parse_help(_help(build, environ), build.engine == "llamacpp"))


def _help(build: EngineInstall, environ: Mapping[str, str]) -> str:
    def ask(*arguments: str) -> str:
        with contextlib.suppress(BerthError):
            return run_command([build.program, *arguments], {**environ, **build.env}, _HELP_SECONDS)
        return ""

    if build.engine != "vllm":
        return ask("--help")
    # vLLM takes many seconds to answer, so its answer is kept.
    stamp = f"{build.program} {build.version} {os.stat(build.program).st_mtime_ns}"  # noqa: PTH116
    path = default_cache_dir(environ) / "help" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with contextlib.suppress(OSError, UnicodeError):
        return path.read_text("utf-8")
    text = ask("serve", "--help=all")
    if not parse_help(text) or "--max-model-len" not in text:  # before help came in groups
        text = ask("serve", "--help")
    if "--max-model-len" not in text:
        return ""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(text, "utf-8")
        partial.replace(path)
    return text
