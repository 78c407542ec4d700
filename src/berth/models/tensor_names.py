"""Matches the tensors that a model's specs name with those that a checkpoint stores."""

from dataclasses import dataclass, replace
from typing import Literal

from berth.checkpoints.checkpoint import Checkpoint
from berth.models.base import Model
from berth.models.layers import FusedRows, LinearSpec


@dataclass(frozen=True)
class TensorNames:
    """The names under which one checkpoint has one model's tensors. Only headers are read."""

    checkpoint: Checkpoint
    model: Model

    def find(self, name: str) -> str | None:
        """Return the spelling of a name that the checkpoint has, if any."""
        spellings = [name]
        for ours, theirs in self.model.renames:
            spellings += [each.replace(ours, theirs) for each in spellings if ours in each]
        return next(filter(self.checkpoint.has_tensor, spellings), None)

    def locate(
        self, spec: LinearSpec, module: str, expert: int, kind: Literal["weight", "bias"] = "weight"
    ) -> tuple[str, FusedRows | None]:
        """Return the tensor that holds a part's weight or bias and, if it is fused, its rows there.

        The rows' module keeps its `*` only if the tensor is that expert's alone. A part that the
        checkpoint lacks gets its own name, for the error that reading it raises.
        """
        own_name = f"{module.replace('*', str(expert))}.{kind}"
        if (name := self.find(own_name)) or not (fused := spec.fused.get(module)):
            return name or own_name, None
        if name := self.find(f"{fused.module.replace('*', str(expert))}.{kind}"):
            return name, fused
        # transformers keeps stacks as parameters, such as `down_proj` and `down_proj_bias`.
        stack = fused.module.replace("*.", "")
        parameter = stack if kind == "weight" else f"{stack}_bias"
        if name := self.find(parameter) or self.find(f"{stack}.{kind}"):
            return name, replace(fused, module=stack)
        return own_name, None
