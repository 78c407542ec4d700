"""A forward pass, recorded once as calls on handles and played for each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False)
class Handle:
    value: Tensor | None = None  # from the call that makes it until the last that reads it
    last_reader: "_Call | None" = None
    is_constant: bool = False


class _Call(NamedTuple):
    function: Callable[..., Tensor | None]
    inputs: tuple[Handle, ...]
    output: Handle


class Tape:
    """Tapes that hand values on to each other are played in the order of their recording."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def record(self, function: Callable[..., Tensor | None], *inputs: Handle) -> Handle:
        call = _Call(function, inputs, Handle())
        for handle in inputs:
            handle.last_reader = call
        self._calls.append(call)
        return call.output

    def play(self) -> None:
        for call in self._calls:
            call.output.value = call.function(*[handle.value for handle in call.inputs])
            for handle in call.inputs:
                if handle.last_reader is call and not handle.is_constant:
                    handle.value = None

    def forget(self) -> None:
        """Frees what a play that failed has left."""
        for call in self._calls:
            call.output.value = None
