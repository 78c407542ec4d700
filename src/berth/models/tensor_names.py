"""Matches the tensors that a model's specs name with those that a checkpoint stores."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from berth.checkpoints.checkpoint import Checkpoint
from berth.errors import InputError
from berth.models.base import Model
from berth.models.draft_head import DraftHead
from berth.models.layers import FusedRows, LinearSpec, NormSpec, ParameterSpec
from berth.models.recurrent import CausalConvSpec
from berth.models.tracing import collect_layer_specs

# Other tensors, such as RoPE's frequencies or a KV cache's scales, are commonly saved and unused.
_LEARNED_SUFFIXES = ("weight", "bias", "sinks")
_LAYER = re.compile(r".*?\.[0-9]+\.")


@dataclass(frozen=True)
class TensorNames:
    """The names under which one checkpoint has one model's tensors. Only headers are read."""

    checkpoint: Checkpoint
    model: Model
    head: DraftHead | None = None

    def find(self, name: str) -> str | None:
        """Return the spelling of a name that the checkpoint has, if any."""
        spellings = [name]
        for ours, theirs in (*self.model.renames, *(self.head.renames if self.head else ())):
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
        stack = fused.module.replace("*.", "")
        # The second is what a checkpoint calls one expert of a quantized stack.
        for alone in (fused.module.replace("*", str(expert)), f"{stack}.{expert}"):
            if name := self.find(f"{alone}.{kind}"):
                return name, fused
        # transformers keeps stacks as parameters, such as `down_proj` and `down_proj_bias`.
        parameter = stack if kind == "weight" else f"{stack}_bias"
        if name := self.find(parameter) or self.find(f"{stack}.{kind}"):
            return name, replace(fused, module=stack)
        return own_name, None

    def check_nothing_is_left_over(self) -> None:
        """Raise InputError if a layer that the model runs has a weight that it would not load.

        Whole layers and heads outside its forward pass, such as a draft head, do not change its
        answers. Nor do the biases of zeros that GPTQ's tools write.
        """
        loaded = set(self._list_loaded())
        scopes = set(map(_find_scope, loaded))
        for name in self.checkpoint.list_unchecked_tensors():
            if name in loaded or not name.endswith(_LEARNED_SUFFIXES):
                continue
            if _find_scope(name) not in scopes or name.startswith(self.model.unused_modules):
                continue
            if not name.endswith("bias") or self.checkpoint.tensor(name).values().any():
                raise InputError(
                    f"{self.checkpoint.path} has the tensor {name[:200]}, which the model that its "
                    "config.json describes does not use, so its answers would be wrong. Check that "
                    "its weights and config.json belong to the same model, or remove the tensor.",
                    code="tensor_mismatch",
                )

    def check_head_is_whole(self) -> None:
        """Raise InputError if a matrix of the draft head is missing, before any is converted."""
        num_model_specs = len(collect_layer_specs(self.model))
        for spec in collect_layer_specs(self.model, self.head)[num_model_specs:]:
            if isinstance(spec, LinearSpec):
                for module, expert in product(spec.parts, range(spec.num_experts)):
                    self.checkpoint.tensor_shape(self.locate(spec, module, expert)[0])

    def _list_loaded(self) -> Iterator[str]:
        for spec in collect_layer_specs(self.model):
            names: list[str] = []
            match spec:
                case LinearSpec():
                    names = [f"{spec.tied_with}.weight"] if spec.tied_with else []
                    for module, expert in product(spec.parts, range(spec.num_experts)):
                        yield self.locate(spec, module, expert)[0]
                        if spec.has_bias(module):
                            yield self.locate(spec, module, expert, "bias")[0]
                case NormSpec(has_weight=True):
                    names = [f"{spec.name}.weight", *[f"{spec.name}.bias"] * (spec.kind == "layer")]
                case CausalConvSpec():
                    names = [each.name for each in (spec.weight_spec, spec.bias_spec) if each]
                case ParameterSpec():
                    names = [spec.name]
            yield from filter(None, map(self.find, names))


def _find_scope(name: str) -> str:
    """Return a tensor's layer or, outside the layers, its module."""
    layer = _LAYER.match(name)
    return layer[0] if layer else name.rpartition(".")[0]
