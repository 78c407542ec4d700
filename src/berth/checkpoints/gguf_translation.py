"""The interface that turns a GGUF architecture's keys and tensors into transformers' names.

A definition takes what it understands from a `GgufContents`. A key or a tensor that is left over
may change what the model computes, so the file is then unsupported, and is left to llama.cpp.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from berth.checkpoints.gguf_header import GgufHeader, GgufTensorInfo
from berth.checkpoints.shape import MAX_LAYERS
from berth.utils.validation import Json

_LAST_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.)(?!.*\.[0-9]+\.)")  # of an expert, or of a head
# These keys describe a model and do not change its arithmetic. `ModelShape.task` reflects the last
# two, and the model registry refuses a task that a family does not have.
_INERT_KEYS = {
    "vocab_size",
    "tensor_data_layout",
    "rope.scaling.finetuned",
    "classifier.output_labels",
    "attention.causal",
    "pooling_type",
}
# These keys describe an image encoder. If its tensors are in the file too, they are left over.
_ENCODER_KEY_PREFIXES = ("vision.", "mm.")
# Some files write 0 for these features, in place of leaving the key out.
_OFF_AT_ZERO = {
    "expert_count",
    "expert_used_count",
    "attention.sliding_window",
    "attention.max_alibi_bias",
    "final_logit_softcapping",
    "nextn_predict_layers",
}
# Keys outside the architecture's prefix are free for anyone's notes, except for these, which say
# that the weights are stored in a rotated basis.
_TRANSFORM_PREFIX = "prism.hadamard."


class UnsupportedGguf(Exception):
    """Berth cannot supply a file's model. The message is a clause to follow "because"."""


@dataclass(frozen=True)
class TensorSource:
    """Where one of transformers' tensors is in a GGUF, and how the converter changed it.

    Attributes:
        name: The GGUF tensor that holds it.
        shard: The index of that tensor's file.
        shape: Its shape in NumPy's order, which for stacked experts has their count first.
        first_row: Where it starts, if the GGUF tensor stacks several. A vector's rows are values.
        interleaved_head_size: The two halves of each head of this many rows were interleaved, since
            llama.cpp's RoPE pairs adjacent values. It is 0 if the rows were not reordered.
        added: What was added to each value of a vector.
        is_negated_exp: Each value `x` of a vector is stored as `-exp(x)`.
    """

    name: str
    shard: int
    info: GgufTensorInfo
    shape: tuple[int, ...]
    first_row: int = 0
    interleaved_head_size: int = 0
    added: float = 0
    is_negated_exp: bool = False

    def select(self, first_row: int, shape: tuple[int, ...]) -> "TensorSource":
        """Return the part of a stacked tensor that starts at `first_row`."""
        return TensorSource(self.name, self.shard, self.info, shape, first_row)


@dataclass(frozen=True)
class GgufTranslation:
    """A GGUF's model as transformers would have saved it. It is made from the headers alone.

    Attributes:
        config: The content of config.json, without the values of `rope_factors`.
        tensors: Each tensor's source. Stacked experts have one entry, with `*` for the index.
        rope_factors: The keys of `rope_parameters` whose lists the file keeps in tensors.
        warnings: A sentence for each assumption that was made.
    """

    config: Json
    tensors: Mapping[str, TensorSource]
    rope_factors: Mapping[str, TensorSource]
    warnings: tuple[str, ...] = ()

    def find_tensor(self, name: str) -> TensorSource | None:
        if name in self.tensors or not (match := _LAST_INDEX.search(name)):
            return self.tensors.get(name)
        stack, index = self.tensors.get(_LAST_INDEX.sub("*", name)), int(match[0])
        if not stack or index >= stack.shape[0]:
            return None
        return stack.select(index * stack.shape[1], stack.shape[1:])

    def complete_config(self, read: Callable[[TensorSource], Sequence[float]]) -> Json:
        """Return the whole config, given a function that reads a vector."""
        factors = {key: read(source) for key, source in self.rope_factors.items()}
        if not factors:
            return self.config
        return self.config | {"rope_parameters": self.config["rope_parameters"] | factors}


class GgufContents:
    """A model's keys and tensors, with a record of those that have been taken.

    Keys are named without their architecture's prefix. Every method raises UnsupportedGguf for
    something that is missing or has the wrong type.
    """

    def __init__(self, shards: Sequence[GgufHeader]) -> None:
        self.metadata = shards[0].metadata
        self.architecture: str = self.metadata["general.architecture"]
        self._tensors = {
            name: TensorSource(name, index, info, info.shape[::-1])
            for index, shard in enumerate(shards)
            for name, info in shard.tensors.items()
        }
        self._taken_keys = set(_INERT_KEYS)
        self._taken_tensors: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        self._taken_keys.add(key)
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def take_int(self, key: str, default: int | None = None) -> int:
        """Take a count, which must be present and positive unless it has a default."""
        value = self.take(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # It is the same in every layer.
            value = value[0]
        if type(value) is not int or value < (0 if default == 0 else 1):
            self.refuse(key)
        return value

    def take_per_layer(self, key: str, num_layers: int) -> tuple[int, list[bool]]:
        """Take a count that is 0 in the layers that lack something, and the same in the others.

        Return that count, and whether each of the first `num_layers` layers has it.
        """
        value = self.take(key)
        if not isinstance(value, list):
            value = [value] * min(num_layers, MAX_LAYERS)
        counts = value[:num_layers]
        are_counts = all(type(count) is int and count >= 0 for count in counts)
        if len(counts) < num_layers or not are_counts or len(set(counts) - {0}) > 1:
            self.refuse(key)
        return max(counts), [count > 0 for count in counts]

    def take_float(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            self.refuse(key)
        return float(value)

    def expect(self, key: str, value: object) -> None:
        """Take a key that must have this value, or be absent."""
        if self.take(key, value) != value:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        name = f"{self.architecture}.{key}"
        if name not in self.metadata:
            raise UnsupportedGguf(f"it has no {name}")
        value = repr(self.metadata[name])[:60]
        raise UnsupportedGguf(f"it sets {name[:80]} to {value}, which Berth does not implement")

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def take_tensor(self, name: str, *shape: int | None) -> TensorSource:
        """Take a tensor. If `shape` is given, the tensor must have it, with None for any size."""
        if not (source := self._tensors.get(name)):
            raise UnsupportedGguf(f"it has no tensor {name}")
        sizes = zip(shape, source.shape, strict=False)
        if shape and (len(shape) != len(source.shape) or any(a not in (None, b) for a, b in sizes)):
            problem = f"has the shape {list(source.shape)}, which does not fit its other sizes"
            raise UnsupportedGguf(f"its tensor {name} {problem}")
        self._taken_tensors.add(name)
        return source

    def skip_tensors(self, prefix: str) -> None:
        """Take every tensor of a part that is not loaded, such as a layer that drafts tokens."""
        self._taken_tensors.update(name for name in self._tensors if name.startswith(prefix))

    def check_all_taken(self) -> None:
        prefix = f"{self.architecture}."
        for name, value in self.metadata.items():
            key = name.removeprefix(prefix)
            if name.startswith(_TRANSFORM_PREFIX):
                raise UnsupportedGguf(f"its weights need the transform that {name[:80]} describes")
            is_off = key in _OFF_AT_ZERO and value == 0
            is_inert = is_off or key.startswith(_ENCODER_KEY_PREFIXES)
            if name.startswith(prefix) and key not in self._taken_keys and not is_inert:
                self.refuse(key)
        if unknown := sorted(self._tensors.keys() - self._taken_tensors):
            raise UnsupportedGguf(
                f"it has the tensor {unknown[0][:80]}, which Berth's {self.architecture} lacks"
            )


class GgufArchitecture(ABC):
    """The definition of one value of `general.architecture`. An instance translates one file.

    Attributes:
        tensors: The sources that `map_tensors` has found, by transformers' names.
        rope_factors: As in `GgufTranslation`. `read_config` fills this and `warnings`.
    """

    def __init__(self, contents: GgufContents) -> None:
        self.contents = contents
        self.tensors: dict[str, TensorSource] = {}
        self.rope_factors: dict[str, TensorSource] = {}
        self.warnings: list[str] = []

    @abstractmethod
    def read_config(self) -> Json:
        """Return config.json's keys, with the values that llama.cpp assumes for the rest."""

    @abstractmethod
    def map_tensors(self) -> None:
        """Fill `tensors` with every tensor that the model of that config loads."""

    def translate(self) -> GgufTranslation:
        config = self.read_config()
        self.map_tensors()
        self.contents.check_all_taken()
        return GgufTranslation(config, self.tensors, self.rope_factors, tuple(self.warnings))

    def map_module(self, module: str, gguf_name: str, *shape: int, bias: bool = False) -> None:
        """Map a module's weight, which must have `shape`, and its bias if it has one."""
        self.tensors[f"{module}.weight"] = self.contents.take_tensor(f"{gguf_name}.weight", *shape)
        if bias:
            source = self.contents.take_tensor(f"{gguf_name}.bias", *shape[:-1] or shape)
            self.tensors[f"{module}.bias"] = source

    def map_qkv(self, block: str, modules: Mapping[str, int], width: int, *, bias: bool) -> None:
        """Map the query, key and value projections, which the file may have stacked.

        `modules` has the name and the number of rows of each, in that order.
        """
        if not self.contents.has_tensor(f"{block}.attn_qkv.weight"):
            for (module, rows), letter in zip(modules.items(), "qkv", strict=True):
                self.map_module(module, f"{block}.attn_{letter}", rows, width, bias=bias)
            return
        self.map_stack(f"{block}.attn_qkv", modules, width, bias=bias)

    def map_stack(
        self, gguf_name: str, modules: Mapping[str, int], width: int, *, bias: bool = False
    ) -> None:
        """Map modules whose rows follow one another in one tensor."""
        for part, row_shape in [("weight", (width,)), ("bias", ())][: 1 + bias]:
            name, first_row = f"{gguf_name}.{part}", 0
            stack = self.contents.take_tensor(name, sum(modules.values()), *row_shape)
            for module, rows in modules.items():
                self.tensors[f"{module}.{part}"] = stack.select(first_row, (rows, *row_shape))
                first_row += rows

    def count_tokens(self) -> int:
        """Return the rows of the token embedding, which must cover the vocabulary."""
        rows = self.contents.take_tensor("token_embd.weight", None, None).shape[0]
        tokens = self.contents.metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list | range) and len(tokens) > rows:
            raise UnsupportedGguf(f"it has {len(tokens)} tokens, and embeddings for only {rows}")
        return rows
