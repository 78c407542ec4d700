"""The process that runs chat templates, with the helpers that they expect.

Jinja's sandbox keeps a template from Python's objects, but not from looping or allocating without
end. A process can be held to a time and a size. It answers each line of JSON with another.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from berth.utils.units import GIB, MIB

# Each is a fixed allowance, and one for each MiB of the request.
_CPU_SECONDS = (2, 1)
_MEMORY_BYTES = (GIB // 2, 32 * MIB)
_PROMPT_CHARACTERS = (MIB, 8 * MIB)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


def _answer(line: bytes) -> dict[str, str]:
    seconds, memory_bytes, characters = (
        fixed + each * len(line) / MIB
        for fixed, each in (_CPU_SECONDS, _MEMORY_BYTES, _PROMPT_CHARACTERS)
    )
    signal.setitimer(signal.ITIMER_PROF, seconds)  # which ends the process, even in native code
    with contextlib.suppress(ValueError, OSError):  # not every system has this limit
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (int(memory_bytes), hard))
    try:
        source, variables = json.loads(line)
        template = _compile(source)
        prompt = "" if variables is None else template.render(variables)
        prompt.encode()  # a template can write half a character
    except MemoryError:
        return {"error": "it takes too much memory"}
    except Exception as error:  # a template is a program, and can fail like one
        return {"error": str(error)[:1000]}
    return {"prompt": prompt} if len(prompt) <= characters else {"error": "it writes too much"}


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin.buffer:
        print(json.dumps(_answer(request)), flush=True)
