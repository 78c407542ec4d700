"""What the planner needs to know of a model, whichever file it came from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

CheckpointFormat = Literal["safetensors", "gguf"]
Task = Literal["text", "speech", "embedding"]
MatrixRole = Literal["attention", "recurrent", "mlp", "shared_expert", "expert"]
# How tensor parallelism divides a matrix. `kv` is by outputs, down to one KV head.
ShardAxis = Literal["outputs", "inputs", "kv", "none"]


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int  # 1 under MLA, whose latent all heads share; 0 if it reads another layer's cache
    key_size: int  # what one KV head caches for one token
    value_size: int
    window: int | None = None
    chunked: bool = False  # the window restarts, and does not slide


@dataclass(frozen=True)
class RecurrentShape:
    """A layer that keeps a state of fixed size for each sequence, in place of a cache."""

    heads: int
    conv_values: int
    state_values: int
    float32_state: bool = False


@dataclass(frozen=True)
class MatrixShape:
    role: MatrixRole
    out_features: int
    in_features: int
    shard_axis: ShardAxis
    count: int = 1
    unquantized: bool = False  # from the checkpoint's quantisation

    @property
    def num_params(self) -> int:
        return self.count * self.out_features * self.in_features


@dataclass(frozen=True)
class LayerShape:
    attention: AttentionShape | None = None
    recurrence: RecurrentShape | None = None
    # From a config:
    matrices: tuple[MatrixShape, ...] = ()
    other_params: int = 0  # norms, biases and routers, which are never quantised
    # From a GGUF header:
    stored_bytes: int = 0
    expert_bytes: int = 0  # a part of stored_bytes


@dataclass(frozen=True)
class Quantization:
    method: str  # `fp8`, `awq`, `gptq`, `mxfp4`, or whatever else the checkpoint says
    bits: float  # for a weight, with its share of scales and zero points
    # A device's part of a matrix must be a multiple of these.
    input_multiple: int = 1
    output_multiple: int = 1


@dataclass(frozen=True)
class SpeechShape:
    cross_kv_values: int  # the keys and values of one window of audio, for all of the decoder
    encoder_values: int  # in the encoder's buffers
    multilingual: bool


@dataclass(frozen=True)
class ModelShape:
    format: CheckpointFormat
    family: str
    context: int
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    tied_embeddings: bool = False
    mlp_width: int = 0  # the widest that a token passes through, outside the routed experts
    num_experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    is_embedding: bool = False  # it gives vectors, and writes no text
    # From a config:
    dtype: str = "bfloat16"
    quantization: Quantization | None = None
    cache_dtype: str | None = None  # if the checkpoint asks for one
    stated_context: int = 0  # below `context` where YaRN was added by hand
    rope_values: int = 0  # in the tables of cosines and sines
    other_embedding_params: int = 0
    encoder_params: int = 0  # vision and audio encoders, with their projectors
    layer_scale: float = 1  # the layers' size in the safetensors headers, over that in `matrices`
    speech: SpeechShape | None = None
    # From a GGUF header:
    embedding_bytes: int = 0
    output_bytes: int = 0
    tied_bytes: int = 0  # counted in both of those
    projector_bytes: int = 0

    @property
    def task(self) -> Task:
        return "speech" if self.speech else "embedding" if self.is_embedding else "text"

    @cached_property
    def num_params(self) -> int:
        """Their number. A GGUF's shape does not tell it."""
        layers = sum(x.other_params + sum(m.num_params for m in x.matrices) for x in self.layers)
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        outside = self.other_embedding_params + self.encoder_params + self.hidden_size
        return layers + embeddings + outside

    @property
    def stored_bytes(self) -> int:
        """A GGUF's, with its projector."""
        outside = self.embedding_bytes + self.output_bytes - self.tied_bytes + self.projector_bytes
        return outside + sum(layer.stored_bytes for layer in self.layers)

    def bytes_per_param(self, matrix: MatrixShape, dtype_bytes: int) -> float:
        if matrix.unquantized or not self.quantization:
            return dtype_bytes
        return self.quantization.bits / 8

    def scale_weights(self, share: float) -> "ModelShape":
        """A GGUF's shape with fewer bits for each weight."""
        layers = [
            replace(
                layer,
                stored_bytes=int(layer.stored_bytes * share),
                expert_bytes=int(layer.expert_bytes * share),
            )
            for layer in self.layers
        ]
        return replace(
            self,
            layers=tuple(layers),
            embedding_bytes=int(self.embedding_bytes * share),
            output_bytes=int(self.output_bytes * share),
            tied_bytes=int(self.tied_bytes * share),
        )
