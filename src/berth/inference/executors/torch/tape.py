"""A forward pass, recorded once as calls on handles, and played for every batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False)
class Handle:
    """Holds an activation from the call that computes it until the last call that reads it.

    Attributes:
        has_logits_rows: Whether it has a row only for each token that needs logits.
        unrounded: The float32 activation that this one was rounded from, if there is one.
    """

    value: Tensor | None = None
    last_reader: "_Call | None" = None
    has_logits_rows: bool = False
    unrounded: "Handle | None" = None


class _Call(NamedTuple):
    function: Callable[..., Tensor | None]
    inputs: tuple[Handle, ...]
    output: Handle


class Tape:
    """A list of calls. Tapes that share handles must be played in the order they were recorded."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def record(self, function: Callable[..., Tensor | None], *inputs: Handle) -> Handle:
        output = Handle(has_logits_rows=any(handle.has_logits_rows for handle in inputs))
        call = _Call(function, inputs, output)
        for handle in inputs:
            handle.last_reader = call
        self._calls.append(call)
        return output

    def play(self) -> None:
        for call in self._calls:
            call.output.value = call.function(*[handle.value for handle in call.inputs])
            for handle in call.inputs:
                if handle.last_reader is call:
                    handle.value = None

    def release(self) -> None:
        """Free the activations that are left over, as they are after a call has failed."""
        for call in self._calls:
            call.output.value = None
