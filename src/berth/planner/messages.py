"""Messages with stable codes, so that programs and tests need not match their wording."""

from collections.abc import Sequence
from typing import Self

from berth.errors import InputError


class Message(str):
    """A reason, warning or remedy. It is an ordinary string that also has a `code`."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        message = super().__new__(cls, text)
        message.code = code
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


class DoesNotFitError(InputError):
    """A model does not fit. `code` says what it lacks, and each of `remedies` would make it fit."""

    remedies: Sequence[Message] = ()


def join_names(names: Sequence[str], limit: int = 4) -> str:
    """Lists up to `limit` names and counts the rest, as in "a, b and 3 more"."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
