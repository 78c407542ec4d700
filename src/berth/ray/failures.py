"""Ray gives a replica's failure as the text of a traceback. Marks set the message apart."""

import re

from berth.errors import BerthError, InputError

_MARKED = re.compile(r"\[berth ([12])\] (.*?) \[end\]", re.DOTALL)
_MOST_LINES = 12


def marked(error: BerthError, where: str) -> RuntimeError:
    return RuntimeError(f"[berth {error.exit_status}] {where}: {error} [end]")


def recovered(message: str) -> BerthError:
    if found := _MARKED.findall(message):
        status, text = found[-1]
        return (InputError if int(status) == InputError.exit_status else BerthError)(text)
    lines = message.strip().splitlines()
    shown = lines if len(lines) <= _MOST_LINES else [lines[0], *lines[-_MOST_LINES:]]
    return BerthError("\n".join(["Ray could not start it:", *shown]))
