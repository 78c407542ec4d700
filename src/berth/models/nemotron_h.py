"""NVIDIA's Nemotron-H, Nemotron Nano 2 and Nemotron 3.

A layer has one block: Mamba-2, attention with no position embedding, an MLP or a mixture of
experts.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from berth.models.base import Model, build_vocabulary_layers
from berth.models.decoder import FeedForward, GatedMLP, SelfAttention, TokenMixer
from berth.models.draft_head import DraftHead, RowSelector
from berth.models.layers import Activation, LinearSpec, MoESpec, ParameterSpec
from berth.models.mamba2 import Mamba2Config, Mamba2Mixer, TimeStepLimit
from berth.models.moe import SparseMoeBlock, check_expert_groups, declare_experts, declare_router
from berth.models.operations import Operations, Tensor

_MLP_NAMES = ("up_proj", "down_proj")
_LayerType = Literal["mamba", "attention", "linear_attention", "full_attention", "mlp", "moe"]
_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
_LETTERS |= {"linear_attention": "M", "full_attention": "*"}


class NemotronHConfig(Mamba2Config):
    """Nemotron-H's config. NVIDIA ships `hybrid_override_pattern`, and transformers 5 a list."""

    supported_activations = ("relu2",)

    layer_types: list[_LayerType] | None = Field(  # type: ignore[assignment]
        None, validation_alias=AliasChoices("layers_block_type", "layer_types")
    )
    hybrid_override_pattern: str | None = Field(None, pattern=r"^[M*E-]+$")
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="layer_norm_epsilon")
    head_dim: PositiveInt | None = Field(
        128, validation_alias=AliasChoices("head_dim", "attention_head_dim")
    )
    hidden_act: str = Field("relu2", validation_alias="mlp_hidden_act")
    mlp_bias: bool = False
    # Mamba-2
    mamba_hidden_act: str = "silu"
    mamba_head_dim: PositiveInt = 64
    mamba_n_heads: PositiveInt = Field(128, validation_alias="mamba_num_heads")
    mamba_d_state: PositiveInt = Field(128, validation_alias="ssm_state_size")
    mamba_proj_bias: bool = Field(False, validation_alias="use_bias")
    mamba_n_groups: PositiveInt = Field(
        8, validation_alias=AliasChoices("mamba_n_groups", "n_groups")
    )
    mamba_d_conv: PositiveInt = Field(
        4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel")
    )
    mamba_conv_bias: bool = Field(
        True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias")
    )
    time_step_limit: TimeStepLimit | None = Field(
        None, validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )
    # Experts
    n_routed_experts: int = Field(8, ge=0, le=4096)
    num_experts_per_tok: NonNegativeInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_shared_experts: int = 1
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.pattern) != self.num_hidden_layers:
            raise ValueError("hybrid_override_pattern should have num_hidden_layers characters")
        if "E" in self.pattern:
            top_k = self.num_experts_per_tok
            check_expert_groups(self.n_routed_experts, self.n_group, self.topk_group, top_k)
        return self

    @property
    def pattern(self) -> str:
        """Each layer's block: M for Mamba-2, * for attention, - for an MLP and E for experts."""
        listed = "".join(_LETTERS[name] for name in self.layer_types or ())
        return listed or self.hybrid_override_pattern or ""

    def layer_rope(self, index: int) -> None:
        """No layer uses RoPE, although some configs have its keys."""

    def layer_sliding_window(self, index: int) -> None:
        """No layer has a window. A config that sets one is refused."""

    def unsupported_reason(self) -> str | None:
        if self.hidden_act not in self.supported_activations:
            return f"its mlp_hidden_act is {self.hidden_act!r}, not relu2"
        if self.mamba_hidden_act not in ("silu", "swish"):
            return f"its mamba_hidden_act is {self.mamba_hidden_act!r}, not silu"
        if "*" not in self.pattern:
            return "its hybrid_override_pattern or layers_block_type has no attention layer"
        # NVIDIA's code, transformers and vLLM disagree on the next four, which no release uses.
        if self.attention_bias:
            return "it sets attention_bias"
        if self.sliding_window:
            return "it sets sliding_window"
        if "E" in self.pattern and self.mlp_bias:
            return "it sets mlp_bias, and has experts"
        if "E" in self.pattern and self.n_shared_experts != 1:
            return f"its n_shared_experts is {self.n_shared_experts}, not 1"
        return super().unsupported_reason()


def _build_mlp(config: NemotronHConfig, index: int, module: str, inner_size: int) -> FeedForward:
    return GatedMLP(
        config,
        index,
        bias=config.mlp_bias,
        activation=Activation.RELU_SQUARED,
        module=module,
        names=_MLP_NAMES,
        inner_size=inner_size,
    )


@dataclass
class LatentMoeBlock:
    """Experts that work in a narrower space. The router and the shared expert see the full one."""

    router: LinearSpec
    experts: MoESpec
    shared_expert: FeedForward
    to_latent: LinearSpec
    from_latent: LinearSpec

    def forward(self, ops: Operations, x: Tensor, residual: Tensor | None) -> Tensor:
        residual = self.shared_expert.forward(ops, x, residual)
        latent, router_logits = ops.linear(x, self.to_latent), ops.linear(x, self.router)
        routed = ops.fused_moe(latent, router_logits, self.experts)
        return ops.linear(routed, self.from_latent, residual)


def _build_moe(config: NemotronHConfig, index: int) -> FeedForward:
    prefix, size = f"model.layers.{index}.mixer", config.hidden_size
    count, latent_size = config.n_routed_experts, config.moe_latent_size
    matrices = declare_experts(
        f"{prefix}.experts",
        count,
        latent_size or size,
        config.moe_intermediate_size,
        names=_MLP_NAMES,
        activation=Activation.RELU_SQUARED,
    )
    experts = MoESpec(
        *matrices,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        renormalize_eps=1e-20,
        scoring="sigmoid",
        selection_bias=ParameterSpec(f"{prefix}.gate.e_score_correction_bias", (count,)),
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
        routed_scale=config.routed_scaling_factor,
    )
    router = declare_router(f"{prefix}.gate", count, size)
    shared_width = config.moe_shared_expert_intermediate_size
    shared_expert = _build_mlp(config, index, "mixer.shared_experts", shared_width)
    if not latent_size:
        return SparseMoeBlock(router, experts, shared_expert)
    to_latent = LinearSpec({f"{prefix}.fc1_latent_proj": latent_size}, size)
    from_latent = LinearSpec({f"{prefix}.fc2_latent_proj": size}, latent_size)
    return LatentMoeBlock(router, experts, shared_expert, to_latent, from_latent)


class NemotronHModel(Model):
    """A stack of blocks, each with a norm before it and a residual connection around it."""

    task = "text"
    config_class = NemotronHConfig
    # NVIDIA ships the first spelling, and some versions of transformers 5 save the second.
    renames = (("model.", "backbone."), (".embeddings.", ".embedding."))
    config: NemotronHConfig

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        size, tied = config.hidden_size, config.tie_word_embeddings
        self.embed_tokens, self.lm_head = build_vocabulary_layers(
            "model.embeddings", "lm_head", config.vocab_size, size, tied=tied
        )
        indices = range(config.num_hidden_layers)
        self.norms = [config.build_norm(f"model.layers.{index}.norm", size) for index in indices]
        self.mixers: dict[int, TokenMixer] = {}
        self.feed_forwards: dict[int, FeedForward] = {}
        for index, letter in enumerate(config.pattern):
            if letter == "M":
                prefix = f"model.layers.{index}.mixer"
                self.mixers[index] = Mamba2Mixer(config, prefix, config.mamba_head_dim)
            elif letter == "*":
                self.mixers[index] = SelfAttention(config, index, module="mixer")
            elif letter == "-":
                width = config.intermediate_size
                self.feed_forwards[index] = _build_mlp(config, index, "mixer", width)
            else:
                self.feed_forwards[index] = _build_moe(config, index)
        self.norm = config.build_norm("model.norm_f", size)

    def forward(self, ops: Operations) -> Tensor:
        return ops.linear(self.compute_hidden_states(ops, ops.select_logits_rows), self.lm_head)

    def compute_hidden_states(self, ops: Operations, select_rows: RowSelector) -> Tensor:
        hidden, last_mixer = ops.embed(self.embed_tokens), max(self.mixers)
        for index, norm in enumerate(self.norms):
            x = ops.norm(hidden, norm)
            if mixer := self.mixers.get(index):
                mixed = mixer.forward(ops, x)
                if index == last_mixer:  # no later layer reads the other rows
                    hidden, mixed = select_rows(hidden), select_rows(mixed)
                hidden = ops.linear(mixed, mixer.o_proj, residual=hidden)
            else:
                hidden = self.feed_forwards[index].forward(ops, x, residual=hidden)
        return ops.norm(hidden, self.norm)

    def build_draft_head(self) -> DraftHead | None:
        """Declare Nemotron 3's head, which is a layer of attention and a layer of experts."""
        config, index = self.config, self.config.num_hidden_layers
        if "E" not in config.pattern:
            return None
        prefix, second = f"model.layers.{index}", f"model.layers.{index + 1}"
        renames = (
            (f"{prefix}.input_layernorm", "mtp.layers.0.norm"),
            (f"{prefix}.post_attention_layernorm", "mtp.layers.1.norm"),
            (f"{prefix}.shared_head.norm", "mtp.layers.1.final_layernorm"),
            (f"{prefix}.", "mtp.layers.0."),
            (f"{second}.", "mtp.layers.1."),
        )
        attention, mlp = SelfAttention(config, index, module="mixer"), _build_moe(config, index + 1)
        return DraftHead(self, prefix, attention, mlp, config.build_norm, renames)
