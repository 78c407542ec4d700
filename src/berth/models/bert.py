"""BERT and RoBERTa, as far as each token's last hidden state."""

from functools import partial

from berth.checkpoints.bert import BertConfig
from berth.models.operations import EmbedderOperations, LayerNorm, Tensor


def record(config: BertConfig, ops: EmbedderOperations) -> Tensor:
    size, inner = config.hidden_size, config.intermediate_size
    norm = partial(LayerNorm, ops, size=size, epsilon=config.layer_norm_eps)
    words = ops.load_matrix({"embeddings.word_embeddings": config.vocab_size}, size, least_bits=8)
    positions, types = (
        ops.load_table(f"embeddings.{name}_embeddings.weight", rows, size)
        for name, rows in (
            ("position", config.max_position_embeddings),
            ("token_type", config.type_vocab_size),
        )
    )
    hidden = norm("embeddings.LayerNorm")(ops.embed_texts(words, positions, types))
    for index in range(config.num_hidden_layers):
        name = f"encoder.layer.{index}"
        parts = {f"{name}.attention.self.{part}": size for part in ("query", "key", "value")}
        stacked = ops.linear(hidden, ops.load_biased(parts, size))
        queries, keys, values = ops.split(stacked, [size] * 3)
        attended = ops.attend_within(queries, keys, values, config.num_attention_heads)
        output = ops.load_biased({f"{name}.attention.output.dense": size}, size)
        hidden = ops.linear(attended, output, add=hidden)
        hidden = norm(f"{name}.attention.output.LayerNorm")(hidden)

        up = ops.load_biased({f"{name}.intermediate.dense": inner}, size, gelu=True)
        down = ops.load_biased({f"{name}.output.dense": size}, inner)
        hidden = ops.linear(ops.linear(hidden, up), down, add=hidden)
        hidden = norm(f"{name}.output.LayerNorm")(hidden)
    return hidden
