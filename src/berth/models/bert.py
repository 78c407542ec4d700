"""BERT, RoBERTa and XLM-RoBERTa as embedding models, up to each token's last hidden state."""

from pydantic import PositiveFloat, PositiveInt

from berth.checkpoints.encoders import BertDimensions
from berth.models.base import MAX_HEAD_SIZE, Model, ModelConfig, declare_vocabulary
from berth.models.layers import Activation, AttentionSpec, EmbeddingSpec, LinearSpec, NormSpec
from berth.models.operations import Operations, Tensor

_SUPPORTED_MODULES = (("Transformer", "Pooling"), ("Transformer", "Pooling", "Normalize"))
_POOLING_MODES = ("cls", "mean", "max")


class BertConfig(BertDimensions, ModelConfig):
    """BERT's config, with the settings that sentence-transformers saves beside it."""

    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    architectures: tuple[str, ...] = ()

    def unsupported_reason(self) -> str | None:
        if self.sentence.pipeline_error:
            return self.sentence.pipeline_error
        modules, pooling = self.sentence.modules, self.sentence.pooling_mode
        if modules not in _SUPPORTED_MODULES:
            return f"its modules are {', '.join(modules)[:200]}, and only pooling is supported"
        if pooling not in _POOLING_MODES:
            return f"its pooling mode is {pooling!r}, not one of {', '.join(_POOLING_MODES)}"
        if any("Classification" in a or "QuestionAnswering" in a for a in self.architectures):
            return "it is a classifier, not an embedding model"
        if self.is_decoder:
            return "it sets is_decoder, which makes its attention causal"
        if self.hidden_act != "gelu":
            return f"its hidden_act is {self.hidden_act!r}, not gelu"
        if self.position_embedding_type != "absolute":
            return f"its position_embedding_type is {self.position_embedding_type!r}, not absolute"
        if self.hidden_size > self.num_attention_heads * MAX_HEAD_SIZE:
            return f"its attention heads are wider than {MAX_HEAD_SIZE}"
        return None


def _build_layer_norm(config: BertConfig, prefix: str) -> NormSpec:
    return NormSpec(f"{prefix}.LayerNorm", config.hidden_size, config.layer_norm_eps, "layer")


class BertLayer:
    """A post-norm transformer layer with bidirectional attention."""

    def __init__(self, config: BertConfig, index: int) -> None:
        prefix, heads = f"encoder.layer.{index}", config.num_attention_heads
        size, inner_size = config.hidden_size, config.intermediate_size
        head_size = size // heads
        qkv = {f"{prefix}.attention.self.{part}": size for part in ("query", "key", "value")}
        self.qkv_proj = LinearSpec(qkv, size, bias=True)
        self.attention = AttentionSpec(heads, heads, head_size, head_size**-0.5, "bidirectional")
        self.o_proj = LinearSpec({f"{prefix}.attention.output.dense": size}, size, bias=True)
        self.attention_norm = _build_layer_norm(config, f"{prefix}.attention.output")
        up = {f"{prefix}.intermediate.dense": inner_size}
        self.up_proj = LinearSpec(up, size, bias=True, activation=Activation.GELU)
        self.down_proj = LinearSpec({f"{prefix}.output.dense": size}, inner_size, bias=True)
        self.mlp_norm = _build_layer_norm(config, f"{prefix}.output")

    def forward(self, ops: Operations, hidden: Tensor) -> Tensor:
        qkv = ops.split(ops.linear(hidden, self.qkv_proj), list(self.qkv_proj.parts.values()))
        hidden = ops.linear(ops.attention(self.attention, *qkv), self.o_proj, residual=hidden)
        hidden = ops.norm(hidden, self.attention_norm)
        hidden = ops.linear(ops.linear(hidden, self.up_proj), self.down_proj, residual=hidden)
        return ops.norm(hidden, self.mlp_norm)


class BertModel(Model):
    """An encoder that takes whole texts. The engine pools its hidden states into embeddings."""

    task = "embedding"
    config_class = BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        size, num_positions = config.hidden_size, config.max_position_embeddings
        self.words = declare_vocabulary("embeddings.word_embeddings", config.vocab_size, size)
        self.positions = EmbeddingSpec(
            "embeddings.position_embeddings", num_positions, size, first_row=config.first_position
        )
        self.token_types = EmbeddingSpec(
            "embeddings.token_type_embeddings", config.type_vocab_size, size, index="token_type"
        )
        self.norm = _build_layer_norm(config, "embeddings")
        self.layers = [BertLayer(config, index) for index in range(config.num_hidden_layers)]

    def forward(self, ops: Operations) -> Tensor:
        hidden = ops.add_embeddings(ops.embed(self.words), self.positions)
        hidden = ops.norm(ops.add_embeddings(hidden, self.token_types), self.norm)
        for layer in self.layers:
            hidden = layer.forward(ops, hidden)
        return hidden
