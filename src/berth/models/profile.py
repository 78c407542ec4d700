"""Counts a model's weights, KV cache and activations by tracing it, with no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from berth.models.base import VOCABULARY_MIN_BITS, Model
from berth.models.layers import AttentionSpec, EmbeddingSpec, LinearSpec, MoESpec, NormSpec
from berth.models.rope import RopeSpec


class KVCacheShape(NamedTuple):
    """What one layer's paged cache holds for each token: a key and a value of this shape."""

    num_kv_heads: int
    head_size: int


@dataclass
class ModelProfile:
    """The sizes that decide how much memory a model needs in the built-in engine.

    Attributes:
        linear_layers: Every weight matrix, the token embedding included, in order of first use.
        num_parameters: All that the engine loads. A tied embedding and LM head count once.
        num_vocabulary_parameters: Those of the token embedding and the LM head.
        max_activation_width: The widest input of a linear layer outside the encoder.
        encoder_positions: The length of the encoder's output, or 0 if there is no encoder.
        cross_kv_values: The values in all layers' cross-attention caches, for one encoder output.
    """

    linear_layers: list[LinearSpec] = field(default_factory=list)
    num_parameters: int = 0
    num_vocabulary_parameters: int = 0
    kv_caches: tuple[KVCacheShape, ...] = ()
    hidden_size: int = 0
    max_activation_width: int = 0
    encoder_positions: int = 0
    max_encoder_activation_width: int = 0
    cross_kv_values: int = 0


def profile_model(model: Model) -> ModelProfile:
    model.forward(tracer := _Tracer())
    return tracer.profile


class _Tracer:
    """Implements `Operations` by counting. Its handle to a tensor is that tensor's width."""

    def __init__(self) -> None:
        self.profile = ModelProfile()
        self._in_encoder = False

    def _count_matrix(self, spec: LinearSpec) -> None:
        self.profile.linear_layers.append(spec)
        if spec.tied_with and any(s.name == spec.tied_with for s in self.profile.linear_layers):
            return
        num_weights = spec.num_experts * spec.out_features * spec.in_features
        num_biases = sum(size for name, size in spec.parts.items() if spec.has_bias(name))
        self.profile.num_parameters += num_weights + num_biases
        if spec.min_bits == VOCABULARY_MIN_BITS:
            self.profile.num_vocabulary_parameters += num_weights

    def embed(self, spec: LinearSpec) -> int:
        self._count_matrix(spec)
        self.profile.hidden_size = spec.in_features
        return spec.in_features

    def add_embeddings(self, x: int, spec: EmbeddingSpec) -> int:
        self.profile.num_parameters += spec.num_rows * spec.width
        return x

    def linear(self, x: int, spec: LinearSpec, residual: int | None = None) -> int:
        self._count_matrix(spec)
        profile = self.profile
        if self._in_encoder:
            profile.max_encoder_activation_width = max(profile.max_encoder_activation_width, x)
        else:
            profile.max_activation_width = max(profile.max_activation_width, x)
        return spec.output_width

    def fused_moe(self, x: int, router_logits: int, spec: MoESpec, residual: int) -> int:
        return self.linear(self.linear(x, spec.gate_up_proj), spec.down_proj)

    def norm(self, x: int, spec: NormSpec, residual: int | None = None) -> int:
        self.profile.num_parameters += 2 * spec.size if spec.kind == "layer" else spec.size
        return x

    def split(self, x: int, widths: Sequence[int]) -> list[int]:
        return list(widths)

    def apply_rope(self, x: int, spec: RopeSpec) -> int:
        return x

    def attention(self, spec: AttentionSpec, query: int, key: int = 0, value: int = 0) -> int:
        if spec.kind == "causal":
            self.write_kv(spec, key, value)
        return query

    def write_kv(self, spec: AttentionSpec, key: int, value: int) -> None:
        if spec.kind == "cross":
            self.profile.cross_kv_values += self.profile.encoder_positions * (key + value)
        else:
            self.profile.kv_caches += (KVCacheShape(spec.num_kv_heads, spec.head_size),)

    def select_logits_rows(self, x: int) -> int:
        return x

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> int:
        self._in_encoder, self.profile.encoder_positions = True, num_positions
        return num_channels

    def next_encoder_stage(self) -> None:
        pass

    def conv1d(self, x: int, spec: LinearSpec, stride: int) -> int:
        return self.linear(x, spec)

    def end_encoder(self) -> None:
        self._in_encoder = False
