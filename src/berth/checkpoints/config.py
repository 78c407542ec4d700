"""A decoder's `config.json`, in the spellings of transformers 4 and 5."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

from berth.utils.files import read_json, validate_file

CONFIG_FILE = "config.json"

# What transformers assumes for a key that the file leaves out, where families differ.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {**_QWEN, "max_window_layers": 28},
    "qwen3": {**_QWEN, "max_window_layers": 28, "head_dim": 128},
    "qwen3_moe": {**_QWEN, "num_key_value_heads": 4, "intermediate_size": 6144},
    "phi3": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
}
# Keys that a family's model never reads, whatever the file says.
_FAMILY_CONSTANTS: dict[str, dict[str, Any]] = {
    "llama": {"sliding_window": None},
    **{
        family: {"use_sliding_window": True, "max_window_layers": 0}
        for family in ("mistral", "phi3", "gemma3_text")
    },
    "qwen3_moe": {"max_window_layers": 0},
}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class RopeConfig(_Section):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float = Field(10000, gt=1)
    partial_rotary_factor: PositiveFloat = 1
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    # Llama 3
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    # YaRN
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    # LongRoPE
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()


class ModelConfig(_Section):
    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=4096)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = Field(
        "silu", validation_alias=AliasChoices("hidden_activation", "hidden_act")
    )
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: RopeConfig
    sliding_window: int | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    served_context: int = 0  # not from the file
    # Gemma 3
    sliding_window_pattern: NonNegativeInt = 0  # every so many layers, one sees everything
    sliding_rope: RopeConfig | None = None
    query_pre_attn_scalar: PositiveFloat = 256
    # Qwen3-MoE
    num_experts: int = Field(
        128, ge=0, le=4096, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: Annotated[list[int], BeforeValidator(lambda given: given or [])] = []

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = text_section(raw)
        family = str(raw.get("model_type"))
        content = _FAMILY_DEFAULTS.get(family, {}) | raw | _FAMILY_CONSTANTS.get(family, {})
        saved, sliding = content.get("rope_parameters"), None
        if isinstance(saved, dict) and saved.keys() & {"full_attention", "sliding_attention"}:
            saved, sliding = map(saved.get, ("full_attention", "sliding_attention"))
        if family == "gemma3_text":
            content["sliding_rope"] = sliding or {"rope_theta": content["rope_local_base_freq"]}
        rope = content.get("rope_scaling") or saved or {}
        if not isinstance(rope, dict):
            raise ValueError("rope_scaling should be an object or null")
        outer = {key: content.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        # People add rope_scaling by hand to a file that keeps its theta in rope_parameters.
        if isinstance(saved, dict):
            outer |= {key: saved[key] for key in outer if key in saved}
        merged = outer | rope
        if trained := content.get("original_max_position_embeddings"):
            merged["original_max_position_embeddings"] = trained
        if family == "phi3" and "long_factor" in merged:  # once called su, and once yarn
            merged["rope_type"] = "longrope"
        content["rope_parameters"] = {k: v for k, v in merged.items() if v is not None}
        return content

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types should have num_hidden_layers entries")
        if self.model_type == "qwen3_moe" and 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok should be at most num_experts")
        rope = self.rope_parameters
        counts = {len(rope.short_factor), len(rope.long_factor), self.rotary_size // 2}
        if rope.rope_type == "longrope" and len(counts) > 1:
            raise ValueError("short_factor and long_factor should each have an entry for each pair")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope_parameters.partial_rotary_factor)

    def rope(self, layer: int) -> RopeConfig:
        return (self.sliding_rope if self.window(layer) else None) or self.rope_parameters

    @property
    def context(self) -> int:
        """Qwen's users turn YaRN on to lengthen the context, and leave the stated one as it is."""
        rope = self.rope_parameters
        if rope.rope_type == "yarn" and rope.factor and rope.original_max_position_embeddings:
            stretched = int(rope.factor * rope.original_max_position_embeddings)
            return max(self.max_position_embeddings, stretched)
        return self.max_position_embeddings

    def window(self, layer: int) -> int | None:
        """How many positions a layer's attention sees, or None for all."""
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        elif self.sliding_window_pattern:
            slides = (layer + 1) % self.sliding_window_pattern > 0
        else:
            slides = layer >= self.max_window_layers
        size = self.sliding_window or 0
        return size if size > 0 and slides and self.use_sliding_window else None


def text_section(raw: dict[str, Any]) -> dict[str, Any]:
    """The larger Gemma 3 models have a vision tower too, which is left unread."""
    if raw.get("model_type") != "gemma3" or not isinstance(raw.get("text_config"), dict):
        return raw
    return {**raw["text_config"], "model_type": "gemma3_text"}


def read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG_FILE
    return validate_file(ModelConfig, read_json(path), path)
