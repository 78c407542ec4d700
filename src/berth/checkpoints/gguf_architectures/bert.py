"""The `bert` GGUF architecture."""

import math
from typing import ClassVar

from berth.checkpoints.gguf_translation import GgufArchitecture, GgufContents
from berth.utils.validation import Json


class Bert(GgufArchitecture):
    """BERT, RoBERTa and XLM-RoBERTa, which are alike once the converter has cut the position table.

    Embeddings are normalized, as llama-server's are: the file does not say whether the model's
    sentence-transformers pipeline did that.
    """

    _POOLING_MODES: ClassVar = {1: "mean", 2: "cls"}

    def __init__(self, contents: GgufContents) -> None:
        super().__init__(contents)
        self.num_layers = contents.take_int("block_count")
        self.context = contents.take_int("context_length")
        self.hidden_size = contents.take_int("embedding_length")
        self.mlp_width = contents.take_int("feed_forward_length")
        self.vocab_size = self.count_tokens()

    def read_config(self) -> Json:
        contents = self.contents
        num_heads = contents.take_int("attention.head_count")
        contents.expect("attention.head_count_kv", num_heads)
        for key in ("attention.key_length", "attention.value_length"):
            contents.expect(key, self.hidden_size // num_heads)
        if not (pooling := contents.take_int("pooling_type", 0)):
            self.warnings.append(
                "The GGUF names no pooling type, so the built-in engine uses mean pooling for it."
            )
        if not (pooling_mode := self._POOLING_MODES.get(pooling or 1)):
            contents.refuse("pooling_type")
        token_types = contents.take_tensor("token_types.weight").shape
        return {
            "model_type": "bert",
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": num_heads,
            "max_position_embeddings": self.context,
            "type_vocab_size": math.prod(token_types[:-1]),
            "layer_norm_eps": contents.take_float("attention.layer_norm_epsilon"),
            "sentence": {
                "modules": ("Transformer", "Pooling", "Normalize"),
                "pooling_mode": pooling_mode,
            },
        }

    def map_tensors(self) -> None:
        size, width = self.hidden_size, self.mlp_width
        self.map_module("embeddings.word_embeddings", "token_embd", self.vocab_size, size)
        self.map_module("embeddings.position_embeddings", "position_embd", self.context, size)
        self.map_module("embeddings.token_type_embeddings", "token_types")
        self.map_module("embeddings.LayerNorm", "token_embd_norm", size, bias=True)
        for index in range(self.num_layers):
            layer, block = f"encoder.layer.{index}", f"blk.{index}"
            qkv = {f"{layer}.attention.self.{part}": size for part in ("query", "key", "value")}
            self.map_qkv(block, qkv, size, bias=True)
            for module, name, *shape in (
                ("attention.output.dense", "attn_output", size, size),
                ("attention.output.LayerNorm", "attn_output_norm", size),
                ("intermediate.dense", "ffn_up", width, size),
                ("output.dense", "ffn_down", size, width),
                ("output.LayerNorm", "layer_output_norm", size),
            ):
                self.map_module(f"{layer}.{module}", f"{block}.{name}", *shape, bias=True)
