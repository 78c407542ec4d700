"""Carries Berth's errors through Ray Serve, which reports an actor's failure as traceback text."""

import re

from berth.errors import BerthError, InputError

_ENCODED_ERROR = re.compile(r"\[berth ([12])\] (.*?) \[end\]", re.DOTALL)
_MAX_TRACEBACK_LINES = 12


def encode_error(error: BerthError, location: str) -> RuntimeError:
    """Wrap an error's message and exit status in markers that `decode_error` can find."""
    return RuntimeError(f"[berth {error.exit_status}] {location}: {error} [end]")


def decode_error(status_message: str) -> BerthError:
    """Recover an error from a deployment's status. Without markers, keep the traceback's end."""
    if found := _ENCODED_ERROR.findall(status_message):
        exit_status, message = found[-1]
        return (InputError if int(exit_status) == InputError.exit_status else BerthError)(message)
    lines = status_message.strip().splitlines()
    del lines[1:-_MAX_TRACEBACK_LINES]
    return BerthError("\n".join(["Ray could not start the deployment:", *lines]))
