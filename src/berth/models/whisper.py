"""Whisper: an encoder over 30 seconds of log-mel frames, and a decoder that attends to it."""

from dataclasses import replace
from functools import partial

from berth.checkpoints.encoders import WhisperDimensions
from berth.models.base import Model, ModelConfig, build_vocabulary_layers
from berth.models.layers import Activation, AttentionSpec, EmbeddingSpec, LinearSpec, NormSpec
from berth.models.operations import Operations, Tensor

_CROSS_KV_LAYERS_PER_STAGE = 6  # about as much work as one encoder layer


class WhisperConfig(WhisperDimensions, ModelConfig):
    """Whisper's config, with the alignment heads from its generation config."""

    activation_function: str = "gelu"
    scale_embedding: bool = False

    def unsupported_reason(self) -> str | None:
        if self.activation_function != "gelu":
            return f"its activation_function is {self.activation_function!r}, not gelu"
        return "it sets scale_embedding" if self.scale_embedding else None


def _build_layer_norm(name: str, size: int) -> NormSpec:
    return NormSpec(name, size, 1e-5, "layer")


def _build_projections(prefix: str, size: int, *names: str) -> LinearSpec:
    """Stack some of an attention block's projections. All but `k_proj` have a bias."""
    parts = {f"{prefix}.{name}": size for name in names}
    return LinearSpec(parts, size, bias=True, parts_without_bias=[f"{prefix}.k_proj"])


def _build_attention(size: int, num_heads: int) -> AttentionSpec:
    return AttentionSpec(num_heads, num_heads, size // num_heads, (size // num_heads) ** -0.5)


class WhisperLayer:
    """Self-attention and an MLP, each after a LayerNorm. This is the whole of an encoder layer."""

    def __init__(self, prefix: str, size: int, inner_size: int, attention: AttentionSpec) -> None:
        self.size, self.attention, self_attn = size, attention, f"{prefix}.self_attn"
        self.attention_norm = _build_layer_norm(f"{self_attn}_layer_norm", size)
        self.qkv_proj = _build_projections(self_attn, size, "q_proj", "k_proj", "v_proj")
        self.out_proj = _build_projections(self_attn, size, "out_proj")
        self.mlp_norm = _build_layer_norm(f"{prefix}.final_layer_norm", size)
        fc1 = {f"{prefix}.fc1": inner_size}
        self.fc1 = LinearSpec(fc1, size, bias=True, activation=Activation.GELU)
        self.fc2 = LinearSpec({f"{prefix}.fc2": size}, inner_size, bias=True)

    def attend(self, ops: Operations, hidden: Tensor) -> Tensor:
        qkv = ops.linear(ops.norm(hidden, self.attention_norm), self.qkv_proj)
        attended = ops.attention(self.attention, *ops.split(qkv, [self.size] * 3))
        return ops.linear(attended, self.out_proj, residual=hidden)

    def feed_forward(self, ops: Operations, hidden: Tensor) -> Tensor:
        inner = ops.linear(ops.norm(hidden, self.mlp_norm), self.fc1)
        return ops.linear(inner, self.fc2, residual=hidden)


class WhisperDecoderLayer(WhisperLayer):
    """A layer with cross-attention between its causal self-attention and its MLP."""

    def __init__(self, config: WhisperConfig, index: int) -> None:
        prefix, size = f"model.decoder.layers.{index}", config.d_model
        attention = _build_attention(size, config.decoder_attention_heads)
        super().__init__(prefix, size, config.decoder_ffn_dim, attention)
        cross = f"{prefix}.encoder_attn"
        self.cross_norm = _build_layer_norm(f"{cross}_layer_norm", size)
        self.cross_q_proj = _build_projections(cross, size, "q_proj")
        self.cross_kv_proj = _build_projections(cross, size, "k_proj", "v_proj")
        self.cross_out_proj = _build_projections(cross, size, "out_proj")
        heads = config.layer_alignment_heads(index)
        query_cache = replace(attention, num_kv_heads=heads[-1] + 1 - heads[0]) if heads else None
        self.cross_attention = replace(
            attention, kind="cross", alignment_heads=heads, query_cache=query_cache
        )

    def compute_cross_kv(self, ops: Operations, encoder_output: Tensor) -> None:
        key, value = ops.split(ops.linear(encoder_output, self.cross_kv_proj), [self.size] * 2)
        ops.write_kv(self.cross_attention, key, value)

    def cross_attend(self, ops: Operations, hidden: Tensor) -> Tensor:
        query = ops.linear(ops.norm(hidden, self.cross_norm), self.cross_q_proj)
        spec = self.cross_attention
        if cache := spec.query_cache:
            widths = [spec.alignment_heads[0] * spec.head_size, cache.num_kv_heads * spec.head_size]
            _, alignment_queries = ops.split(query, widths)
            ops.write_kv(cache, alignment_queries, alignment_queries)
        return ops.linear(ops.attention(spec, query), self.cross_out_proj, residual=hidden)


class WhisperEncoder:
    """Two convolutions that halve the number of frames, and then bidirectional layers."""

    def __init__(self, config: WhisperConfig) -> None:
        prefix, size = "model.encoder", config.d_model
        conv = partial(LinearSpec, bias=True, activation=Activation.GELU, kernel_size=3)
        self.conv1 = conv({f"{prefix}.conv1": size}, 3 * config.num_mel_bins)
        self.conv2 = conv({f"{prefix}.conv2": size}, 3 * size)
        num_positions, inner_size = config.max_source_positions, config.encoder_ffn_dim
        self.positions = EmbeddingSpec(f"{prefix}.embed_positions", num_positions, size)
        attention = _build_attention(size, config.encoder_attention_heads)
        attention = replace(attention, kind="bidirectional")  # it has no cache, so layers share it
        self.layers = [
            WhisperLayer(f"{prefix}.layers.{index}", size, inner_size, attention)
            for index in range(config.encoder_layers)
        ]
        self.norm = _build_layer_norm(f"{prefix}.layer_norm", size)

    def forward(self, ops: Operations, features: Tensor) -> Tensor:
        hidden = ops.conv1d(ops.conv1d(features, self.conv1, stride=1), self.conv2, stride=2)
        hidden = ops.add_embeddings(hidden, self.positions)
        for layer in self.layers:
            ops.next_encoder_stage()
            hidden = layer.feed_forward(ops, layer.attend(ops, hidden))
        return ops.norm(hidden, self.norm)


class WhisperModel(Model):
    """The encoder, which runs once for each window of audio, and the text decoder."""

    task = "speech"
    config_class = WhisperConfig
    config: WhisperConfig

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__(config)
        prefix, size = "model.decoder", config.d_model
        self.encoder = WhisperEncoder(config)
        self.embed_tokens, self.lm_head = build_vocabulary_layers(
            f"{prefix}.embed_tokens", "proj_out", config.vocab_size, size, tied=True
        )
        self.positions = EmbeddingSpec(
            f"{prefix}.embed_positions", config.max_target_positions, size
        )
        self.layers = [WhisperDecoderLayer(config, index) for index in range(config.decoder_layers)]
        self.norm = _build_layer_norm(f"{prefix}.layer_norm", size)

    def forward(self, ops: Operations) -> Tensor:
        self._encode(ops)
        hidden = ops.add_embeddings(ops.embed(self.embed_tokens), self.positions)
        for layer in self.layers:
            hidden = layer.cross_attend(ops, layer.attend(ops, hidden))
            hidden = layer.feed_forward(ops, hidden)
        return ops.linear(ops.norm(ops.select_logits_rows(hidden), self.norm), self.lm_head)

    def _encode(self, ops: Operations) -> None:
        """Run the encoder, and fill every decoder layer's cross-attention cache from its output."""
        num_positions = self.config.max_source_positions
        features = ops.begin_encoder(2 * num_positions, self.config.num_mel_bins, num_positions)
        encoder_output = self.encoder.forward(ops, features)
        for index, layer in enumerate(self.layers):
            if index % _CROSS_KV_LAYERS_PER_STAGE == 0:
                ops.next_encoder_stage()
            layer.compute_cross_kv(ops, encoder_output)
        ops.end_encoder()
