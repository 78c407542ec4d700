"""The language model of Qwen3.5 and Qwen3.6, dense or with experts.

Three layers in four mix tokens with Gated DeltaNet, and the others with gated attention. The vision
tower is not loaded. Multimodal RoPE gives a text token the same position on all three axes, so it
is ordinary RoPE here, whatever `mrope_section` says.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from berth.models.decoder import DecoderModel, FeedForward, GatedMLP, SelfAttention, TokenMixer
from berth.models.decoder_config import DecoderConfig
from berth.models.draft_head import DraftHead
from berth.models.layers import Activation, FusedRows, LinearSpec, NormSpec, ParameterSpec
from berth.models.moe import declare_router
from berth.models.operations import Operations, Tensor
from berth.models.qwen3_moe import Qwen3MoeConfig, build_moe_block
from berth.models.recurrent import DECAY_MIN_BITS, CausalConvSpec, DeltaRuleSpec

_LayerType = Literal["full_attention", "linear_attention"]
_GATE_TYPES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}


class Qwen35Config(DecoderConfig):
    """Qwen3.5's config.

    Attributes:
        output_gate_type: The activation of Gated DeltaNet's output gate.
        tiled_value_heads: Only a GGUF sets this. llama.cpp's converter reorders the value heads, so
            that head `h` uses the key head `h % linear_num_key_heads`. The order stays, since it
            reaches the columns of `out_proj`, which quantized blocks tie together.
        attn_output_gate: This and the next two are variants that only vLLM implements. They are
            read so that the model can be refused.
    """

    supports_partial_rotary = True

    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt
    linear_conv_kernel_dim: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    output_gate_type: str = "silu"
    tiled_value_heads: bool = False
    attn_output_gate: bool = True
    layer_scale: bool = False
    qkv_bias: bool = False

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads should be a multiple of linear_num_key_heads")
        return self

    def build_norm(self, name: str, size: int) -> NormSpec:
        """Declare a norm whose weight is 1 plus the stored value."""
        return NormSpec(name, size, self.rms_norm_eps, weight_offset=1)

    def has_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0

    def layer_sliding_window(self, index: int) -> None:
        """No implementation of this family reads `sliding_window`."""

    def unsupported_reason(self) -> str | None:
        if self.output_gate_type not in _GATE_TYPES:
            known = ", ".join(_GATE_TYPES)
            return f"its output_gate_type is {self.output_gate_type!r}, not one of {known}"
        for key in ("attn_output_gate", "layer_scale", "qkv_bias"):
            if (value := getattr(self, key)) != Qwen35Config.model_fields[key].default:
                return f"it sets {key} to {str(value).lower()}"
        return super().unsupported_reason()


class Qwen35MoeConfig(Qwen35Config, Qwen3MoeConfig):
    """Qwen3.5-MoE's config, which adds a shared expert to Qwen3-MoE's keys."""

    norm_topk_prob: bool = True
    shared_expert_intermediate_size: PositiveInt


def locate_parts(module: str, parts: Mapping[str, int], num_heads: int) -> dict[str, FusedRows]:
    """Locate the parts of a matrix that stores, head after head, that head's rows of each part.

    The loader then gathers each part's rows, so that the forward pass need not copy any columns.
    """
    sizes = [size // num_heads for size in parts.values()]
    runs = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    fused = (FusedRows(module, sum(sizes), run, num_groups=num_heads) for run in runs)
    return dict(zip(parts, fused, strict=True))


class GatedAttention(SelfAttention):
    """Qwen3's attention, times a sigmoid gate. `q_proj` has each head's query and then its gate."""

    def __init__(self, config: Qwen35Config, index: int) -> None:
        bias = config.attention_bias
        super().__init__(config, index, qkv_bias=bias, o_bias=bias, qk_norm=True)
        (q_proj, size), *key_and_value = self.qkv_proj.parts.items()
        halves = {f"{q_proj}.query": size, f"{q_proj}.gate": size}
        fused = locate_parts(q_proj, halves, config.num_attention_heads)
        self.qkv_proj = replace(self.qkv_proj, parts=halves | dict(key_and_value), fused=fused)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        assert self.q_norm and self.k_norm and self.rope
        sizes = list(self.qkv_proj.parts.values())
        query, gate, key, value = ops.split(ops.linear(x, self.qkv_proj), sizes)
        query = ops.apply_rope(ops.norm(query, self.q_norm), self.rope)
        key = ops.apply_rope(ops.norm(key, self.k_norm), self.rope)
        return ops.multiply(ops.attention(self.spec, query, key, value), gate, Activation.SIGMOID)


class GatedDeltaNet:
    """A short convolution and the delta rule, with a gated norm on each head of the result."""

    def __init__(self, config: Qwen35Config, index: int) -> None:
        prefix, num_heads = f"model.layers.{index}.linear_attn", config.linear_num_value_heads
        key_size = config.linear_num_key_heads * config.linear_key_head_dim
        value_size = num_heads * config.linear_value_head_dim
        self.qkv_sizes = [key_size, key_size, value_size]
        self.in_proj, gates = self.declare_projections(config, f"{prefix}.in_proj")
        self.gates_proj = replace(gates, min_bits=DECAY_MIN_BITS)
        self.conv = CausalConvSpec(
            f"{prefix}.conv1d",
            sum(self.qkv_sizes),
            config.linear_conv_kernel_dim,
            activation=Activation.SILU,
        )
        self.spec = DeltaRuleSpec(
            config.linear_num_key_heads,
            num_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            a_log=ParameterSpec(f"{prefix}.A_log", (num_heads,)),
            dt_bias=ParameterSpec(f"{prefix}.dt_bias", (num_heads,)),
        )
        # The spec shares a key head among consecutive value heads, so tiled ones each get a copy.
        self.num_copies = num_heads // self.spec.num_key_heads if config.tiled_value_heads else 1
        self.spec = replace(self.spec, num_key_heads=self.spec.num_key_heads * self.num_copies)
        # This is the family's only norm that does not add 1 to its weight.
        self.norm = NormSpec(f"{prefix}.norm", config.linear_value_head_dim, config.rms_norm_eps)
        self.gate_activation = _GATE_TYPES[config.output_gate_type]
        self.o_proj = LinearSpec({f"{prefix}.out_proj": config.hidden_size}, value_size)

    def declare_projections(self, config: Qwen35Config, name: str) -> tuple[LinearSpec, LinearSpec]:
        """Declare the product that gives q, k, v and z, and the one that gives b and a."""
        qkvz = {f"{name}_qkv": sum(self.qkv_sizes), f"{name}_z": self.qkv_sizes[-1]}
        ba = {f"{name}_{letter}": config.linear_num_value_heads for letter in "ba"}
        return LinearSpec(qkvz, config.hidden_size), LinearSpec(ba, config.hidden_size)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        widths = [self.conv.num_channels, self.qkv_sizes[-1]]
        qkv, gate = ops.split(ops.linear(x, self.in_proj), widths)
        b, a = ops.split(ops.linear(x, self.gates_proj), list(self.gates_proj.parts.values()))
        query, key, value = ops.split(ops.causal_conv1d(qkv, self.conv), self.qkv_sizes)
        if self.num_copies > 1:
            columns = [*range(self.qkv_sizes[0])] * self.num_copies
            query, key = ops.take_columns([query], columns), ops.take_columns([key], columns)
        output = ops.gated_delta_rule(self.spec, query, key, value, a, b)
        return ops.multiply(ops.norm(output, self.norm), gate, self.gate_activation)


@dataclass
class GatedSharedExpert:
    """The expert that every token goes to, weighted by a sigmoid gate with one value a token."""

    mlp: GatedMLP
    gate: LinearSpec

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor:
        output = self.mlp.forward(ops, x, residual=None)
        return ops.multiply(output, ops.linear(x, self.gate), Activation.SIGMOID, residual)


class Qwen35Model(DecoderModel):
    """The shared decoder, with Gated DeltaNet in place of most attention."""

    config_class: ClassVar[type[Qwen35Config]] = Qwen35Config
    config: Qwen35Config

    def build_attention(self, index: int) -> TokenMixer:
        mixer = GatedAttention if self.config.has_attention(index) else GatedDeltaNet
        return mixer(self.config, index)

    def build_draft_head(self) -> DraftHead:
        config, index = self.config, self.config.num_hidden_layers
        prefix = f"model.layers.{index}"
        renames = (
            (f"{prefix}.enorm", "mtp.pre_fc_norm_embedding"),
            (f"{prefix}.hnorm", "mtp.pre_fc_norm_hidden"),
            (f"{prefix}.eh_proj", "mtp.fc"),
            (f"{prefix}.shared_head.norm", "mtp.norm"),
            (f"{prefix}.", "mtp.layers.0."),
            ("mtp.", "model.mtp."),
        )
        attention, mlp = GatedAttention(config, index), self.build_mlp(index)
        return DraftHead(self, prefix, attention, mlp, config.build_norm, renames)


class Qwen35MoeModel(Qwen35Model):
    """Qwen3.5, with Qwen3-MoE's experts and a shared one in place of the MLP."""

    config_class = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def build_mlp(self, index: int) -> FeedForward:
        config = self.config
        if not config.has_experts(index):
            return super().build_mlp(index)
        size = config.shared_expert_intermediate_size
        mlp = GatedMLP(config, index, module="mlp.shared_expert", inner_size=size)
        gate = declare_router(f"model.layers.{index}.mlp.shared_expert_gate", 1, config.hidden_size)
        return replace(build_moe_block(config, index), shared_expert=GatedSharedExpert(mlp, gate))
