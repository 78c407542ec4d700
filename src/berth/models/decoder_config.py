"""The config that decoder-only families share, as transformers 4 or 5 saves it."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from berth.checkpoints.normalize import normalize_config
from berth.models.base import MAX_HEAD_SIZE, ModelConfig
from berth.models.layers import NormSpec
from berth.models.rope import ROPE_TYPES, RopeConfig
from berth.utils.validation import Json, drop_nulls


class DecoderConfig(ModelConfig):
    """A decoder-only model's config. A family subclasses it to add keys and change defaults.

    Attributes:
        default_rope: The family's `rope_parameters`, for a file that has no RoPE section.
        default_trained_len: The family's default for `original_max_position_embeddings`.
        final_logit_softcapping: This and the next three are features that the shared decoder lacks.
            They are read so that the model can be refused.
    """

    supported_activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    supports_partial_rotary: ClassVar[bool] = False
    supports_final_softcapping: ClassVar[bool] = False
    default_rope: ClassVar[Json] = {}
    default_rope_theta: ClassVar[float] = 10_000
    default_trained_len: ClassVar[int | None] = None

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=4096)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: RopeConfig
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None
    is_causal: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, content: Json) -> Json:
        """Apply the defaults, and gather the RoPE keys that transformers 4 kept apart."""
        content = normalize_config(content, {"rope_theta": cls.default_rope_theta})
        default = {} if content.get("rope_scaling") else cls.default_rope
        saved = content.get("rope_parameters") or default
        # transformers 5 may save a section for each layer type.
        if isinstance(saved, dict) and saved.keys() & {"full_attention", "sliding_attention"}:
            content["sliding_rope"] = saved.get("sliding_attention") or None
            saved = saved.get("full_attention") or {}
        scaling = content.get("rope_scaling") or saved
        if not isinstance(saved, dict) or not isinstance(scaling, dict):
            raise ValueError("rope_scaling and rope_parameters should each be an object or null")
        # People add rope_scaling by hand to a file that keeps its theta in rope_parameters.
        rope = {k: saved.get(k, content.get(k)) for k in ("rope_theta", "partial_rotary_factor")}
        rope |= scaling
        if trained_len := content.get("original_max_position_embeddings", cls.default_trained_len):
            rope["original_max_position_embeddings"] = trained_len
        return content | {"rope_parameters": drop_nulls(rope)}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types should have num_hidden_layers entries")
        rope, num_pairs = self.rope_parameters, self.rotary_size // 2
        lengths = {len(rope.short_factor), len(rope.long_factor)}
        if rope.rope_type == "longrope" and lengths != {num_pairs}:
            raise ValueError(f"short_factor and long_factor should each have {num_pairs} entries")
        return self

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope_parameters.rotary_fraction)

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    def build_norm(self, name: str, size: int) -> NormSpec:
        return NormSpec(name, size, self.rms_norm_eps)

    def layer_rope(self, index: int) -> RopeConfig | None:
        """Return a layer's RoPE settings, or None if it has no position embedding."""
        return self.rope_parameters

    def layer_sliding_window(self, index: int) -> int | None:
        """Return how many positions a layer attends to, or None if it attends to all."""
        if self.layer_types:
            is_sliding = self.layer_types[index] == "sliding_attention"
        else:
            is_sliding = self.is_sliding_by_default(index)
        window = self.sliding_window or 0
        return window if self.use_sliding_window and is_sliding and window > 0 else None

    def is_sliding_by_default(self, index: int) -> bool:
        """Say whether a layer uses the sliding window, when the config has no `layer_types`."""
        return index >= self.max_window_layers

    def unsupported_reason(self) -> str | None:
        rope, head_size, rotary_size = self.rope_parameters, self.head_size, self.rotary_size
        if rope.rope_type not in ROPE_TYPES:
            return f"its rope_type is {rope.rope_type!r}, not one of {', '.join(ROPE_TYPES)}"
        if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
            return f"its head_dim is {head_size}, not an even number up to {MAX_HEAD_SIZE}"
        if rotary_size % 2 or not 0 < rotary_size <= head_size:
            return f"its partial_rotary_factor gives RoPE {rotary_size} of {head_size} dimensions"
        if rope.rotary_fraction != 1 and not self.supports_partial_rotary:
            return f"its partial_rotary_factor is {rope.partial_rotary_factor}, not 1"
        if self.hidden_act not in self.supported_activations:
            alias = type(self).model_fields["hidden_act"].validation_alias
            key = alias if isinstance(alias, str) else "hidden_act"
            return f"its {key} is {self.hidden_act!r}, not {self.supported_activations[0]}"
        if self.final_logit_softcapping and not self.supports_final_softcapping:
            return "it uses logit softcapping (final_logit_softcapping)"
        if self.attn_logit_softcapping:
            return "it uses logit softcapping (attn_logit_softcapping)"
        if self.is_causal is False:  # transformers then makes any decoder bidirectional
            return "its is_causal is false"
        return "it sets use_bidirectional_attention" if self.use_bidirectional_attention else None
