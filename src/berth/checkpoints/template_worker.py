"""The child process that renders chat templates, with the helpers that transformers gives them.

A template is an untrusted program. Jinja's sandbox keeps it away from Python's objects, but does
not stop it from looping or allocating forever. Only a process can be limited in time and memory.

Each input line is the JSON array `[source, variables, max_seconds]`. Null variables mean "only
compile", and `max_seconds`, unless it is null, is a lower limit on the time for rendering.
Each output line is a JSON object with either a "prompt" or an "error".
"""

import contextlib
import json
import resource
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from berth.utils.units import GIB, MIB

# Each limit is a fixed allowance, and an extra allowance for each MiB of input.
_MAX_CPU_SECONDS = (2, 1)
_MAX_MEMORY_BYTES = (GIB // 2, 32 * MIB)
_MAX_PROMPT_CHARS = (MIB, 8 * MIB)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks text for training and has no effect here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _list_items(value: object) -> list[object]:
    """Let `tojson` follow a lazy filter such as `map`, as it may in llama.cpp's templates."""
    if not isinstance(value, Iterator):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return list(value)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson`, whose HTML escapes are not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_list_items, **options)


@cache
def compile_template(source: str) -> jinja2.Template:
    # Unlike in transformers, a template may change lists, as Kimi's do. It has its own copies.
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["from_json"] = json.loads
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(line: bytes) -> dict[str, str]:
    max_seconds, max_memory_bytes, max_chars = (
        fixed + per_mib * len(line) / MIB
        for fixed, per_mib in (_MAX_CPU_SECONDS, _MAX_MEMORY_BYTES, _MAX_PROMPT_CHARS)
    )
    # SIGPROF ends the process even while it is in native code.
    signal.setitimer(signal.ITIMER_PROF, max_seconds)
    with contextlib.suppress(ValueError, OSError):  # Not every system has this limit.
        hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (int(max_memory_bytes), hard_limit))
    try:
        source, variables, max_render_seconds = json.loads(line)
        template = compile_template(source)
        if max_render_seconds:
            signal.setitimer(signal.ITIMER_PROF, max_render_seconds)
        prompt = "" if variables is None else template.render(variables)
        prompt.encode()  # This raises if the template wrote a lone surrogate.
    except MemoryError:
        return {"error": "it takes too much memory"}
    except Exception as error:  # A template can raise any exception.
        return {"error": str(error)[:1000]}
    return {"prompt": prompt} if len(prompt) <= max_chars else {"error": "it writes too much text"}


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin.buffer:
        print(json.dumps(_render(request)), flush=True)
