"""Gemma 4's language model, in all its sizes. The vision and audio encoders are not loaded.

Most layers use a sliding window. The others have wider heads, and may take their values from the
key projection. E2B and E4B give each layer an embedding of its own, and their later layers read
the KV caches of earlier ones. 26B-A4B has experts beside each MLP.
"""

from dataclasses import replace
from typing import Annotated, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from berth.models.base import Model, build_vocabulary_layers, declare_vocabulary
from berth.models.decoder import GatedMLP
from berth.models.decoder_config import DecoderConfig
from berth.models.layers import Activation, AttentionSpec, LinearSpec, MoESpec, ParameterSpec
from berth.models.moe import declare_experts, declare_router
from berth.models.operations import Operations, Tensor
from berth.models.rope import RopeConfig, RopeSpec
from berth.utils.validation import Json

_GELU_GATE = Activation.GELU_TANH_AND_MUL


class LayerOverrides(BaseModel):
    """The keys that may differ in one layer."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(DecoderConfig):
    """Gemma 4's config. `for_layer` gives the sizes and the RoPE settings of one layer.

    Attributes:
        per_layer_config: What transformers now saves in place of the two keys that follow, which
            the published configs have.
        use_bidirectional_attention: The value "vision" changes nothing for text.
    """

    supported_activations = ("gelu_pytorch_tanh",)
    supports_final_softcapping = True
    default_rope: ClassVar[Json] = {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    }

    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    sliding_window: PositiveInt
    sliding_rope: RopeConfig = RopeConfig()
    per_layer_config: dict[int, LayerOverrides] | None = None
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt
    enable_moe_block: bool = False
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Annotated[
        bool | None, BeforeValidator(lambda value: value not in (None, False, "vision"))
    ] = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types should have num_hidden_layers entries")
        if self.num_kv_shared_layers > self.num_hidden_layers:
            raise ValueError("num_kv_shared_layers should be at most num_hidden_layers")
        has_experts = 0 < (self.top_k_experts or 0) <= (self.num_experts or 0)
        if self.enable_moe_block and not (has_experts and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs moe_intermediate_size, and a top_k_experts from 1 to "
                "num_experts"
            )
        for index in range(self.num_hidden_layers):
            DecoderConfig._check_sizes(self.for_layer(index))  # type: ignore[operator]
        return self

    @property
    def num_cached_layers(self) -> int:
        """The number of leading layers that have a KV cache of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    def is_sliding_by_default(self, index: int) -> bool:
        return (index + 1) % 6 > 0

    def layer_sliding_window(self, index: int) -> int | None:
        is_last = index == self.num_hidden_layers - 1  # which transformers never lets slide
        return None if is_last else super().layer_sliding_window(index)

    def for_layer(self, index: int) -> Self:
        """Return a copy with one layer's own heads, MLP width and `rope_parameters`."""
        is_sliding = self.layer_sliding_window(index)
        overrides = (self.per_layer_config or {}).get(index, LayerOverrides())
        if self.per_layer_config is None and not is_sliding:
            num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            overrides = LayerOverrides(
                head_dim=self.global_head_dim, num_key_value_heads=num_kv_heads
            )
        changes = overrides.model_dump(exclude_none=True)
        if is_sliding:
            changes["rope_parameters"] = self.sliding_rope
        if self.use_double_wide_mlp and index >= self.num_cached_layers:
            changes["intermediate_size"] = 2 * self.intermediate_size
        return self.model_copy(update=changes)

    def unsupported_reason(self) -> str | None:
        if reason := super().unsupported_reason():
            return reason
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            return "its vocab_size_per_layer_input is less than its vocab_size"
        cached_heads = {}  # of the latest layer with a cache, for each window
        for index in range(self.num_hidden_layers):
            layer, window = self.for_layer(index), self.layer_sliding_window(index)
            if reason := DecoderConfig.unsupported_reason(layer):
                return f"{reason}, in its {'sliding' if window else 'full'}_attention layers"
            if index < self.num_cached_layers:
                cached_heads[window] = (layer.num_kv_heads, layer.head_size)
            elif cached_heads.get(window) != (layer.num_kv_heads, layer.head_size):
                return f"its num_kv_shared_layers leaves layer {index} no KV cache of its kind"
        return None


class Gemma4Attention:
    """Attention with an RMSNorm on each query, key and value head, and unscaled scores.

    Args:
        config: The result of `for_layer`.
        shared: The attention of the earlier layer whose KV cache this one reads.
    """

    def __init__(self, config: Gemma4Config, index: int, shared: AttentionSpec | None) -> None:
        prefix, size = f"model.layers.{index}.self_attn", config.head_size
        window, bias = config.layer_sliding_window(index), config.attention_bias
        q_size, kv_size = config.num_attention_heads * size, config.num_kv_heads * size
        letters = "q" if shared else "qk" if config.attention_k_eq_v and not window else "qkv"
        parts = {f"{prefix}.{x}_proj": q_size if x == "q" else kv_size for x in letters}
        self.qkv_proj = LinearSpec(parts, config.hidden_size, bias=bias)
        self.o_proj = LinearSpec({f"{prefix}.o_proj": config.hidden_size}, q_size, bias=bias)
        self.q_norm = config.build_norm(f"{prefix}.q_norm", size)
        self.k_norm = config.build_norm(f"{prefix}.k_norm", size)
        self.v_norm = replace(config.build_norm(f"{prefix}.v_norm", size), has_weight=False)
        self.rope = RopeSpec(config.rope_parameters, size, size, config.max_position_embeddings)
        self.spec = shared or AttentionSpec(
            config.num_attention_heads, config.num_kv_heads, size, scale=1, sliding_window=window
        )

    def project(self, ops: Operations, x: Tensor) -> Tensor:
        """Write the layer's KV cache, if it has one, and return the queries."""
        query, *kv = ops.split(ops.linear(x, self.qkv_proj), list(self.qkv_proj.parts.values()))
        if kv:  # with no value projection, both are the keys
            key = ops.apply_rope(ops.norm(kv[0], self.k_norm), self.rope)
            ops.write_kv(self.spec, key, ops.norm(kv[-1], self.v_norm))
        return query

    def attend(self, ops: Operations, query: Tensor) -> Tensor:
        query = ops.apply_rope(ops.norm(query, self.q_norm), self.rope)
        return ops.linear(ops.attention(self.spec, query), self.o_proj)


class Gemma4Moe:
    """The experts beside an MLP. They and their router each normalize the residual stream."""

    def __init__(self, config: Gemma4Config, index: int) -> None:
        assert config.num_experts and config.top_k_experts and config.moe_intermediate_size
        prefix, size, num_experts = f"model.layers.{index}", config.hidden_size, config.num_experts
        router_norm = config.build_norm(f"{prefix}.router.norm", size)
        self.router_norm = replace(router_norm, has_weight=False, weight_scale=size**-0.5)
        self.router_scale = ParameterSpec(f"{prefix}.router.scale", (size,))
        self.router = declare_router(f"{prefix}.router.proj", num_experts, size)
        width = config.moe_intermediate_size
        self.experts = MoESpec(
            *declare_experts(f"{prefix}.experts", num_experts, size, width, activation=_GELU_GATE),
            top_k=config.top_k_experts,
            renormalize=True,
            expert_scales=ParameterSpec(f"{prefix}.router.per_expert_scale", (num_experts,)),
        )
        self.pre_norm = config.build_norm(f"{prefix}.pre_feedforward_layernorm_2", size)
        self.post_norm = config.build_norm(f"{prefix}.post_feedforward_layernorm_2", size)
        self.post_mlp_norm = config.build_norm(f"{prefix}.post_feedforward_layernorm_1", size)

    def forward(self, ops: Operations, hidden: Tensor, mlp_output: Tensor) -> Tensor:
        """Return the sum of the experts' output and the MLP's, each normalized."""
        router_input = ops.scale(ops.norm(hidden, self.router_norm), self.router_scale)
        router_logits = ops.linear(router_input, self.router)
        routed = ops.fused_moe(ops.norm(hidden, self.pre_norm), router_logits, self.experts)
        return ops.norm(routed, self.post_norm, residual=ops.norm(mlp_output, self.post_mlp_norm))


class PerLayerEmbeddings:
    """Makes each layer's own input from the token, for all layers at once.

    Gemma's input is `(sqrt(size) * looked_up + norm(projected)) / sqrt(2)`. This one is smaller by
    `sqrt(size / 2)`, which saves two passes over a very wide activation. The factor reaches an
    RMSNorm in `PerLayerInput`, where it changes only the epsilon.
    """

    def __init__(self, config: Gemma4Config) -> None:
        size = config.hidden_size_per_layer_input
        width = config.num_hidden_layers * size
        vocab_size = config.vocab_size_per_layer_input
        self.table = declare_vocabulary("model.embed_tokens_per_layer", vocab_size, width)
        self.proj = LinearSpec(
            {"model.per_layer_model_projection": width}, config.hidden_size, min_bits=8
        )
        norm = config.build_norm("model.per_layer_projection_norm", size)
        self.norm = replace(norm, weight_scale=size**-0.5)

    def forward(self, ops: Operations, embedded: Tensor) -> Tensor:
        """Take the token embeddings before they are scaled, since Gemma undoes that scale here."""
        return ops.norm(ops.linear(embedded, self.proj), self.norm, residual=ops.embed(self.table))


class PerLayerInput:
    """Adds a layer's own input to the residual stream, which gates it."""

    def __init__(self, config: Gemma4Config, index: int) -> None:
        prefix, hidden_size = f"model.layers.{index}", config.hidden_size
        size = config.hidden_size_per_layer_input
        self.gate = LinearSpec({f"{prefix}.per_layer_input_gate": size}, hidden_size)
        self.proj = LinearSpec({f"{prefix}.per_layer_projection": hidden_size}, size)
        norm = config.build_norm(f"{prefix}.post_per_layer_input_norm", hidden_size)
        self.norm = replace(norm, eps=norm.eps / (size / 2))

    def forward(self, ops: Operations, hidden: Tensor, own_input: Tensor) -> Tensor:
        gated = ops.multiply(own_input, ops.linear(hidden, self.gate), Activation.GELU_TANH)
        return ops.norm(ops.linear(gated, self.proj), self.norm, residual=hidden)


class Gemma4Layer:
    """A layer with a norm before and after each block, and a learned scale on its output."""

    def __init__(self, config: Gemma4Config, index: int, shared: AttentionSpec | None) -> None:
        prefix, size = f"model.layers.{index}", config.hidden_size
        self.input_norm = config.build_norm(f"{prefix}.input_layernorm", size)
        self.self_attn = Gemma4Attention(config, index, shared)
        self.post_attention_norm = config.build_norm(f"{prefix}.post_attention_layernorm", size)
        self.mlp_norm = config.build_norm(f"{prefix}.pre_feedforward_layernorm", size)
        self.mlp = GatedMLP(config, index, activation=_GELU_GATE)
        self.moe = Gemma4Moe(config, index) if config.enable_moe_block else None
        self.post_mlp_norm = config.build_norm(f"{prefix}.post_feedforward_layernorm", size)
        has_input = config.hidden_size_per_layer_input
        self.per_layer_input = PerLayerInput(config, index) if has_input else None
        self.scalar = ParameterSpec(f"{prefix}.layer_scalar", (1,))

    def project(self, ops: Operations, hidden: Tensor) -> Tensor:
        """Run the half that writes the KV cache, and return the queries."""
        return self.self_attn.project(ops, ops.norm(hidden, self.input_norm))

    def finish(self, ops: Operations, hidden: Tensor, query: Tensor, own_input: Tensor) -> Tensor:
        """Run the half that writes no cache, and so may be given only some of the rows."""
        attended = self.self_attn.attend(ops, query)
        hidden = ops.norm(attended, self.post_attention_norm, residual=hidden)
        output = self.mlp.forward(ops, ops.norm(hidden, self.mlp_norm), residual=None)
        if self.moe:
            output = self.moe.forward(ops, hidden, output)
        hidden = ops.norm(output, self.post_mlp_norm, residual=hidden)
        if self.per_layer_input:
            hidden = self.per_layer_input.forward(ops, hidden, own_input)
        return ops.scale(hidden, self.scalar)


class Gemma4Model(Model):
    """Gemma 4. Once the last KV cache is written, only the rows that need logits go on."""

    task = "text"
    config_class = Gemma4Config
    config: Gemma4Config

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        vocab_size, tied = config.vocab_size, config.tie_word_embeddings
        self.embed_tokens, self.lm_head = build_vocabulary_layers(
            "model.embed_tokens", "lm_head", vocab_size, config.hidden_size, tied=tied
        )
        has_inputs = config.hidden_size_per_layer_input
        self.per_layer_embeddings = PerLayerEmbeddings(config) if has_inputs else None
        self.layers: list[Gemma4Layer] = []
        latest: dict[int | None, AttentionSpec] = {}  # for each window
        for index in range(config.num_hidden_layers):
            window = config.layer_sliding_window(index)
            shared = latest[window] if index >= config.num_cached_layers else None
            self.layers.append(Gemma4Layer(config.for_layer(index), index, shared))
            latest[window] = self.layers[-1].self_attn.spec
        self.norm = config.build_norm("model.norm", config.hidden_size)
        self.unused_modules = tuple(  # which the published checkpoints have all the same
            f"model.layers.{index}.self_attn.{module}."
            for index in range(config.num_cached_layers, config.num_hidden_layers)
            for module in ("k_proj", "v_proj", "k_norm")
        )

    def forward(self, ops: Operations) -> Tensor:
        hidden = ops.embed(self.embed_tokens)
        own_inputs = self._embed_per_layer(ops, hidden)
        hidden = ops.scale(hidden, self.config.hidden_size**0.5)
        for index, layer in enumerate(self.layers):
            query = layer.project(ops, hidden)
            if index == self.config.num_cached_layers - 1:
                hidden, query = ops.select_logits_rows(hidden), ops.select_logits_rows(query)
            hidden = layer.finish(ops, hidden, query, own_inputs[index])
        logits = ops.linear(ops.norm(hidden, self.norm), self.lm_head)
        cap = self.config.final_logit_softcapping
        return ops.softcap(logits, cap) if cap else logits

    def _embed_per_layer(self, ops: Operations, embedded: Tensor) -> list[Tensor]:
        """Return each layer's own input, with the rows that the layer's second half runs on."""
        if not self.per_layer_embeddings:
            return [None] * len(self.layers)
        size, num_early = self.config.hidden_size_per_layer_input, self.config.num_cached_layers - 1
        num_late = len(self.layers) - num_early
        inputs = self.per_layer_embeddings.forward(ops, embedded)
        *early, late = ops.split(inputs, [size] * num_early + [size * num_late])
        return early + ops.split(ops.select_logits_rows(late), [size] * num_late)
