"""Whisper: an encoder over 30 seconds of log-mel frames, and a decoder that attends to it."""

from functools import partial

from berth.checkpoints.whisper import WhisperConfig
from berth.inference.executor_interface import KVCacheSpec
from berth.models.operations import EncoderOperations, LayerNorm, Tensor

_CROSS_LAYERS_IN_A_STAGE = 6  # about the work of one encoder layer


class Block:
    """What the encoder's layers and the decoder's have in common."""

    def __init__(self, ops: EncoderOperations, name: str, size: int, inner: int) -> None:
        self.ops, self.size = ops, size
        attention = f"{name}.self_attn"
        self.attention_norm = LayerNorm(ops, f"{attention}_layer_norm", size)
        qkv = {f"{attention}.{part}_proj": size for part in "qkv"}
        self.qkv = ops.load_biased(qkv, size, unbiased=f"{attention}.k_proj")
        self.output = ops.load_biased({f"{attention}.out_proj": size}, size)
        self.mlp_norm = LayerNorm(ops, f"{name}.final_layer_norm", size)
        self.up = ops.load_biased({f"{name}.fc1": inner}, size, gelu=True)
        self.down = ops.load_biased({f"{name}.fc2": size}, inner)

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stacked = self.ops.linear(self.attention_norm(hidden), self.qkv)
        queries, keys, values = self.ops.split(stacked, [self.size] * 3)
        return queries, keys, values

    def feed_forward(self, hidden: Tensor) -> Tensor:
        ops = self.ops
        return ops.linear(ops.linear(self.mlp_norm(hidden), self.up), self.down, add=hidden)


class DecoderLayer(Block):
    def __init__(self, config: WhisperConfig, ops: EncoderOperations, index: int) -> None:
        name, size, heads = (
            f"model.decoder.layers.{index}",
            config.d_model,
            config.decoder_attention_heads,
        )
        super().__init__(ops, name, size, config.decoder_ffn_dim)
        cross = f"{name}.encoder_attn"
        self.cache = ops.new_cache(KVCacheSpec(), heads, size // heads)
        self.cross_cache = ops.new_cross_cache(heads, size // heads)
        self.cross_norm = LayerNorm(ops, f"{cross}_layer_norm", size)
        self.cross_query = ops.load_biased({f"{cross}.q_proj": size}, size)
        self.cross_output = ops.load_biased({f"{cross}.out_proj": size}, size)
        both = {f"{cross}.{part}_proj": size for part in "kv"}
        self.cross_keys_values = ops.load_biased(both, size, unbiased=f"{cross}.k_proj")
        self.watched = config.watched_heads(index)

    def listen(self, encoded: Tensor) -> None:
        ops = self.ops
        keys, values = ops.split(ops.linear(encoded, self.cross_keys_values), [self.size] * 2)
        ops.store_cross(keys, values, self.cross_cache)

    def forward(self, hidden: Tensor) -> Tensor:
        ops = self.ops
        hidden = ops.linear(ops.attend(*self.project(hidden), self.cache), self.output, add=hidden)
        queries = ops.linear(self.cross_norm(hidden), self.cross_query)
        heard = ops.attend_cross(queries, self.cross_cache, self.watched)
        return self.feed_forward(ops.linear(heard, self.cross_output, add=hidden))


class Whisper:
    def __init__(self, config: WhisperConfig, ops: EncoderOperations) -> None:
        self.ops = ops
        size, vocabulary = config.d_model, config.vocab_size
        self.layers = [DecoderLayer(config, ops, index) for index in range(config.decoder_layers)]
        self.norm = LayerNorm(ops, "model.decoder.layer_norm", size)
        ends = ("model.decoder.embed_tokens", "proj_out")
        tied = ops.tied_name(ends, vocabulary, size)
        load_table = partial(ops.load_matrix, inputs=size, least_bits=8)
        self.embedding = load_table({tied or ends[0]: vocabulary})
        self.head = self.embedding if tied else load_table({ends[1]: vocabulary})
        self.positions = ops.load_table(
            "model.decoder.embed_positions.weight", config.max_target_positions, size
        )
        encoded = _encode(config, ops)
        for index, layer in enumerate(self.layers):
            if index % _CROSS_LAYERS_IN_A_STAGE == 0:
                ops.next_stage()
            layer.listen(encoded)
        ops.end_encoder()

    def forward(self) -> Tensor:
        ops = self.ops
        hidden = ops.embed_at_positions(self.embedding, self.positions)
        for layer in self.layers:
            hidden = layer.forward(hidden)
        return ops.linear(self.norm(ops.output_rows(hidden)), self.head)


def _encode(config: WhisperConfig, ops: EncoderOperations) -> Tensor:
    size, count, name = config.d_model, config.max_source_positions, "model.encoder"
    first = ops.load_convolution(f"{name}.conv1", size, config.num_mel_bins)
    second = ops.load_convolution(f"{name}.conv2", size, size)
    positions = ops.load_table(f"{name}.embed_positions.weight", count, size)
    features = ops.features(2 * count, config.num_mel_bins)
    hidden = ops.convolve(ops.convolve(features, first, 1), second, 2, add=positions)
    for index in range(config.encoder_layers):
        ops.next_stage()
        block = Block(ops, f"{name}.layers.{index}", size, config.encoder_ffn_dim)
        attended = ops.attend_all(*block.project(hidden), config.encoder_attention_heads)
        hidden = block.feed_forward(ops.linear(attended, block.output, add=hidden))
    return LayerNorm(ops, f"{name}.layer_norm", size)(hidden)
