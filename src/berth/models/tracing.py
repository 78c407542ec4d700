"""Lists a model's layers by tracing its forward pass, and computes its sizes from that list."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from berth.models.base import Model
from berth.models.draft_head import DraftHead
from berth.models.layers import (
    AttentionSpec,
    EmbeddingSpec,
    LinearSpec,
    MoESpec,
    NormSpec,
    ParameterSpec,
)
from berth.models.operations import Operations
from berth.models.recurrent import CausalConvSpec, RecurrentSpec

LayerSpec = LinearSpec | NormSpec | EmbeddingSpec | ParameterSpec | AttentionSpec | RecurrentSpec


@dataclass
class ModelSizes:
    """The sizes that decide how much memory a model needs in the built-in engine.

    Attributes:
        num_parameters: All that the engine loads. A tied embedding and LM head count once.
        num_vocabulary_parameters: Those of the token embeddings and the LM head.
        matrices: The specs of the matrices, with only one of a tied pair.
        kv_caches: The spec of each layer that has a paged KV cache.
        states: The spec of each layer that has a recurrent state.
        max_activation_width: The widest input of a linear layer outside the encoder.
        activation_widths: The distinct widths of those layers' inputs and outputs, except logits.
        max_expert_width: The most values that one token's experts produce in one product.
        encoder_positions: The length of the encoder's output, or 0 if there is no encoder.
        cross_kv_caches: The spec of each layer that caches keys and values of the encoder's output.
    """

    num_parameters: int = 0
    num_vocabulary_parameters: int = 0
    matrices: list[LinearSpec] = field(default_factory=list)
    kv_caches: tuple[AttentionSpec, ...] = ()
    states: tuple[RecurrentSpec, ...] = ()
    hidden_size: int = 0
    max_activation_width: int = 0
    activation_widths: set[int] = field(default_factory=set)
    max_expert_width: int = 0
    encoder_positions: int = 0
    max_encoder_activation_width: int = 0
    cross_kv_caches: tuple[AttentionSpec, ...] = ()


class _Tracer:
    """Stands in for `Operations`. It computes nothing, and keeps each spec that it is given.

    Attributes:
        specs: Every layer's spec, in order of first use. The dictionary serves as an ordered set.
        encoder_specs: Those that were given before `end_encoder`.
        top_k: For each matrix of a mixture of experts, how many experts a token uses.
    """

    def __init__(self, model: Model, head: DraftHead | None) -> None:
        self.specs: dict[LayerSpec, None] = {}
        self.encoder_specs: set[LayerSpec] = set()
        self.top_k: dict[LinearSpec, int] = {}
        self.encoder_positions = 0
        ops = cast(Operations, self)
        model.forward(ops)
        if head:
            head.write_kv(ops, None)
            head.forward(ops, None)

    def __getattr__(self, operation: str) -> Callable[..., None]:
        """Handle every operation that has no method below."""
        return self._keep_specs

    def _keep_specs(self, *args: object, **kwargs: object) -> None:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, LayerSpec) and argument not in self.specs:
                self.specs[argument] = None
            elif isinstance(argument, MoESpec):
                matrices = (argument.gate_up_proj, argument.down_proj)
                self.top_k |= dict.fromkeys(matrices, argument.top_k)
            else:
                continue
            self._keep_specs(*vars(argument).values())  # a spec may hold others

    def split(self, x: None, widths: Sequence[int]) -> list[None]:
        return [None] * len(widths)

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> None:
        self.encoder_positions = num_positions

    def end_encoder(self) -> None:
        self.encoder_specs = set(self.specs)


def collect_layer_specs(model: Model, head: DraftHead | None = None) -> list[LayerSpec]:
    """List the spec of every layer that the model and `head` use, in order of first use."""
    return list(_Tracer(model, head).specs)


def compute_model_sizes(model: Model, head: DraftHead | None = None) -> ModelSizes:
    """Add up a model's weights, KV cache and activations. This reads no weights."""
    tracer = _Tracer(model, head)
    sizes = ModelSizes(encoder_positions=tracer.encoder_positions)
    for spec in tracer.specs:
        if isinstance(spec, RecurrentSpec):
            sizes.states += (spec,)
        match spec:
            case LinearSpec():
                _count_weights(sizes, spec)
                _count_activations(sizes, spec, tracer)
            case ParameterSpec():
                sizes.num_parameters += math.prod(spec.shape)
            case CausalConvSpec():
                sizes.num_parameters += spec.num_channels * (spec.kernel_size + spec.bias)
            case NormSpec(has_weight=True):
                sizes.num_parameters += 2 * spec.size if spec.kind == "layer" else spec.size
            case EmbeddingSpec():
                sizes.num_parameters += spec.num_rows * spec.width
            case AttentionSpec(kind="causal"):
                sizes.kv_caches += (spec,)
            case AttentionSpec(kind="cross"):
                sizes.cross_kv_caches += (spec,)
    return sizes


def _count_weights(sizes: ModelSizes, spec: LinearSpec) -> None:
    if spec.tied_with and any(other.name == spec.tied_with for other in sizes.matrices):
        return
    sizes.matrices.append(spec)
    num_biases = sum(size for name, size in spec.parts.items() if spec.has_bias(name))
    sizes.num_parameters += spec.num_weights + spec.num_experts * num_biases
    if spec.is_vocabulary:
        sizes.num_vocabulary_parameters += spec.num_weights
        sizes.hidden_size = sizes.hidden_size or spec.in_features  # the token embedding comes first


def _count_activations(sizes: ModelSizes, spec: LinearSpec, tracer: _Tracer) -> None:
    width = spec.in_features // spec.kernel_size
    if spec in tracer.encoder_specs:
        sizes.max_encoder_activation_width = max(sizes.max_encoder_activation_width, width)
    elif top_k := tracer.top_k.get(spec):
        sizes.max_expert_width = max(sizes.max_expert_width, top_k * spec.out_features)
    else:  # here, `num_experts` counts the heads that each have a matrix
        sizes.max_activation_width = max(sizes.max_activation_width, spec.num_experts * width)
        sizes.activation_widths.add(spec.num_experts * width)
        if not spec.is_vocabulary:
            sizes.activation_widths.add(spec.num_experts * spec.output_width)
