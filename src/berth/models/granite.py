"""IBM's Granite: Llama with four multipliers, to which later models add experts and Mamba-2.

Granite 4.0 is `granitemoehybrid`, even in the sizes that have neither experts nor Mamba layers.
"""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from berth.models.decoder import DecoderLayer, FeedForward, GatedMLP, TokenMixer
from berth.models.layers import FusedRows, MoESpec
from berth.models.llama import LlamaConfig, LlamaModel
from berth.models.mamba2 import Mamba2Config, Mamba2Mixer
from berth.models.moe import SparseMoeBlock, declare_experts, declare_router
from berth.models.operations import Operations, Tensor
from berth.models.rope import RopeConfig

_LayerType = Literal["mamba", "attention", "linear_attention", "full_attention"]


class GraniteConfig(LlamaConfig):
    """The dense models' config. `logits_scaling` is a divisor."""

    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    def layer_sliding_window(self, index: int) -> None:
        """The models with a window have another `model_type`."""


class GraniteMoeConfig(GraniteConfig):
    """A config with experts of `intermediate_size`, a shared MLP, or both."""

    num_local_experts: int = Field(8, ge=0, le=4096)
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if not self.num_local_experts and not self.shared_intermediate_size:
            raise ValueError("num_local_experts and shared_intermediate_size should not both be 0")
        if self.num_local_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError("num_experts_per_tok should be from 1 to num_local_experts")
        return self


class GraniteHybridConfig(GraniteMoeConfig, Mamba2Config):
    """Granite 4.0's config. transformers 5 renames the layer types as it saves them."""

    shared_intermediate_size: NonNegativeInt = 1024
    layer_types: list[_LayerType] | None = Field(  # type: ignore[assignment]
        None, validation_alias=AliasChoices("layer_types", "layers_block_type")
    )
    position_embedding_type: str | None = None
    normalization_function: str = "rmsnorm"
    mamba_expand: PositiveInt = 2
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _check_mamba_heads(self) -> Self:
        if self.mamba_head_size * self.mamba_n_heads != self.mamba_expand * self.hidden_size:
            raise ValueError("mamba_n_heads * mamba_d_head should be mamba_expand * hidden_size")
        return self

    @property
    def mamba_head_size(self) -> int:
        if self.mamba_d_head == "auto":
            return self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return self.mamba_d_head

    def has_attention(self, index: int) -> bool:
        return bool(self.layer_types and self.layer_types[index] in ("attention", "full_attention"))

    def layer_rope(self, index: int) -> RopeConfig | None:
        return self.rope_parameters if self.position_embedding_type == "rope" else None

    def unsupported_reason(self) -> str | None:
        if (positions := self.position_embedding_type) not in ("rope", "nope", None):
            return f"its position_embedding_type is {positions!r}, not rope or nope"
        if self.normalization_function != "rmsnorm":
            return f"its normalization_function is {self.normalization_function!r}, not rmsnorm"
        if not any(map(self.has_attention, range(self.num_hidden_layers))):
            return "its layer_types has no attention layer"
        return super().unsupported_reason()


class GraniteLayer(DecoderLayer):
    """A layer that scales what each of its blocks adds to the residual stream."""

    def __init__(
        self, config: GraniteConfig, index: int, self_attn: TokenMixer, mlp: FeedForward
    ) -> None:
        super().__init__(config, index, self_attn, mlp)
        self.multiplier = config.residual_multiplier

    def feed_forward(self, ops: Operations, hidden: Tensor, attended: Tensor) -> Tensor:
        projected = ops.linear(attended, self.self_attn.o_proj)
        hidden = ops.scale(projected, self.multiplier, residual=hidden)
        mlp_output = self.mlp.forward(ops, ops.norm(hidden, self.mlp_norm), residual=None)
        return ops.scale(mlp_output, self.multiplier, residual=hidden)


class GraniteModel(LlamaModel):
    """The dense models, such as Granite 3.3 and 4.1. The last norm divides the logits."""

    config_class: ClassVar[type[GraniteConfig]] = GraniteConfig
    layer_class = GraniteLayer
    config: GraniteConfig

    def __init__(self, config: GraniteConfig) -> None:
        super().__init__(config)
        self.norm = replace(self.norm, weight_scale=1 / config.logits_scaling)

    def embed(self, ops: Operations) -> Tensor:
        return ops.scale(super().embed(ops), self.config.embedding_multiplier)


def _build_shared_mlp(config: GraniteMoeConfig, index: int) -> GatedMLP:
    """Declare the shared MLP. Its `input_linear` has the gate and up, which a GGUF keeps apart."""
    width, names = config.shared_intermediate_size, ("gate_proj", "up_proj", "output_linear")
    mlp = GatedMLP(config, index, module="shared_mlp", names=names, inner_size=width)
    module, rows = f"model.layers.{index}.shared_mlp.input_linear", range(2 * width)
    gate, up = mlp.gate_up_proj.parts
    fused = {
        gate: FusedRows(module, len(rows), rows[:width]),
        up: FusedRows(module, len(rows), rows[width:]),
    }
    mlp.gate_up_proj = replace(mlp.gate_up_proj, fused=fused)
    return mlp


class GraniteMoeModel(GraniteModel):
    """The models with experts. A softmax over the chosen logits is a renormalized one over all."""

    config_class: ClassVar[type[GraniteMoeConfig]] = GraniteMoeConfig
    config: GraniteMoeConfig
    renames = (
        ("experts.gate_up_proj", "input_linear"),
        ("experts.down_proj", "output_linear"),
        ("router.layer.", "router."),
    )

    def build_mlp(self, index: int) -> FeedForward:
        config, prefix = self.config, f"model.layers.{index}.block_sparse_moe"
        count, size = config.num_local_experts, config.hidden_size
        if not count:
            return _build_shared_mlp(config, index)
        matrices = declare_experts(f"{prefix}.experts", count, size, config.intermediate_size)
        return SparseMoeBlock(
            declare_router(f"{prefix}.router.layer", count, size),
            MoESpec(*matrices, config.num_experts_per_tok, renormalize=True),
            _build_shared_mlp(config, index) if config.shared_intermediate_size else None,
        )


class GraniteHybridModel(GraniteMoeModel):
    """Granite 4.0, in which a layer may have a Mamba-2 mixer in place of attention."""

    config_class = GraniteHybridConfig
    config: GraniteHybridConfig

    def build_attention(self, index: int) -> TokenMixer:
        if self.config.has_attention(index):
            return super().build_attention(index)
        return Mamba2Mixer(self.config, f"model.layers.{index}.mamba", self.config.mamba_head_size)
