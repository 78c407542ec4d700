"""The sizes of a model that memory estimates need, independent of its checkpoint's format."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

MAX_LAYERS = 4096

CheckpointFormat = Literal["safetensors", "gguf"]
Task = Literal["text", "speech", "embedding"]
MatrixRole = Literal["attention", "recurrent", "mlp", "shared_expert", "expert"]
ShardAxis = Literal["outputs", "inputs", "kv", "none"]
"""How tensor parallelism splits a matrix. `kv` splits the outputs, but never within a KV head."""


@dataclass(frozen=True)
class AttentionShape:
    """The attention of one layer, and what it stores in the KV cache.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of cached heads. It is 1 for MLA, whose heads share one latent
            vector, and 0 for a layer that reads the cache of another layer.
        key_size: The key values that one KV head caches for one token.
        value_size: The same for values. It is 0 for MLA.
        window: The number of positions that a token attends to, or None for all of them.
        chunked: Whether the window restarts at fixed boundaries instead of sliding.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = None
    chunked: bool = False


@dataclass(frozen=True)
class RecurrentShape:
    """A layer, such as Mamba, that keeps a fixed-size state for each sequence and no KV cache.

    `conv_values` and `state_values` count the values of one sequence's convolution and SSM state.
    """

    heads: int
    conv_values: int
    state_values: int
    float32_state: bool = False


@dataclass(frozen=True)
class MatrixShape:
    """`count` weight matrices of one size. `unquantized` ones are exempt from quantization."""

    role: MatrixRole
    out_features: int
    in_features: int
    shard_axis: ShardAxis
    count: int = 1
    unquantized: bool = False

    @property
    def num_params(self) -> int:
        return self.count * self.out_features * self.in_features


@dataclass(frozen=True)
class LayerShape:
    """One transformer layer. A config gives its parameters, and a GGUF header gives its bytes.

    Attributes:
        matrices: The weight matrices, from a config.
        other_params: The norms, biases and routers, which are never quantized, from a config.
        stored_bytes: The size of the layer's tensors, from a GGUF header.
        expert_bytes: The part of `stored_bytes` that belongs to routed experts.
    """

    attention: AttentionShape | None = None
    recurrence: RecurrentShape | None = None
    matrices: tuple[MatrixShape, ...] = ()
    other_params: int = 0
    stored_bytes: int = 0
    expert_bytes: int = 0


@dataclass(frozen=True)
class Quantization:
    """The scheme of a pre-quantized safetensors checkpoint.

    Attributes:
        method: `fp8`, `awq`, `gptq`, `mxfp4`, or whatever else the checkpoint declares.
        bits: The bits of one parameter, including its share of the scales and zero points.
        input_multiple: Each rank's share of a matrix's inputs must be a multiple of this.
    """

    method: str
    bits: float
    input_multiple: int = 1


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a whole model.

    Attributes:
        family: The config's `model_type`, or the GGUF architecture.
        context: The longest sequence that the model supports, in tokens.
        mlp_width: The largest intermediate size outside the routed experts.
        active_experts: The routed experts that each token uses.
        expert_width: The intermediate size of one routed expert.
        is_embedding: Whether the model returns embeddings instead of generating text.
        is_speech: Whether the model transcribes audio.

    Attributes that only a config gives:
        cache_dtype: The KV cache type that the checkpoint asks for, if any.
        stated_context: The config's own limit, which is below `context` if YaRN was added by hand.
        rope_values: The values in the RoPE tables of cosines and sines.
        other_embedding_params: Position embeddings and per-layer embeddings.
        encoder_params: Vision and audio encoders, with their projectors.
        layer_scale: The layers' size in the safetensors headers, divided by their estimated size.

    Attributes that only a GGUF header gives:
        embedding_bytes: The token and position embeddings.
        output_bytes: The LM head and the other tensors outside the layers.
        tied_bytes: A tied embedding table, which both of the above include.
        projector_bytes: The multimodal projector.
    """

    format: CheckpointFormat
    family: str
    context: int
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    tied_embeddings: bool = False
    mlp_width: int = 0
    num_experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    is_embedding: bool = False
    is_speech: bool = False

    dtype: str = "bfloat16"
    quantization: Quantization | None = None
    cache_dtype: str | None = None
    stated_context: int = 0
    rope_values: int = 0
    other_embedding_params: int = 0
    encoder_params: int = 0
    layer_scale: float = 1

    embedding_bytes: int = 0
    output_bytes: int = 0
    tied_bytes: int = 0
    projector_bytes: int = 0

    @property
    def task(self) -> Task:
        return "speech" if self.is_speech else "embedding" if self.is_embedding else "text"

    @cached_property
    def num_params(self) -> int:
        """The number of parameters. It is meaningful only for a shape made from a config."""
        layers = sum(x.other_params + sum(m.num_params for m in x.matrices) for x in self.layers)
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        final_norm = self.hidden_size
        return layers + embeddings + self.other_embedding_params + self.encoder_params + final_norm

    @property
    def stored_bytes(self) -> int:
        """The size of a GGUF model's tensors, including its projector."""
        outside = self.embedding_bytes + self.output_bytes - self.tied_bytes + self.projector_bytes
        return outside + sum(layer.stored_bytes for layer in self.layers)

    def bytes_per_param(self, matrix: MatrixShape, dtype_bytes: int) -> float:
        """Return the size of one parameter of `matrix`, which is `dtype_bytes` if unquantized."""
        if matrix.unquantized or not self.quantization:
            return dtype_bytes
        return self.quantization.bits / 8

    def scale_weights(self, factor: float) -> "ModelShape":
        """Return the shape that a GGUF model would have with `factor` times the bits per weight."""
        layers = [
            replace(
                layer,
                stored_bytes=int(layer.stored_bytes * factor),
                expert_bytes=int(layer.expert_bytes * factor),
            )
            for layer in self.layers
        ]
        return replace(
            self,
            layers=tuple(layers),
            embedding_bytes=int(self.embedding_bytes * factor),
            output_bytes=int(self.output_bytes * factor),
            tied_bytes=int(self.tied_bytes * factor),
        )
