"""The three kinds of case that a family defines for the tests in `tests/integration/models`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Random:
    """A tiny checkpoint with odd sizes, which is compared with transformers.

    Attributes:
        settings: Arguments of transformers' config, over `checkpoints.SHAPE`. `ABSENT` drops one.
        draws: A mean and a deviation for the tensors whose names in transformers' model match a
            pattern, where those of `checkpoints.randomize` would leave a term without effect.
        wrappers: The `model_type` of each multimodal model that has this one as its `text_config`.
        spellings: Functions that rewrite `(config, tensors)` in place, as some publisher has them.
            The logits must keep every bit.
        unused: A pattern for the saved tensors that the engine rightly does not load.
        generate_options: More arguments for transformers' `generate`.
        differing_keys: Each config key on which Berth departs from transformers, and the reason.
        is_thorough: Run every kind of search, and check determinism at every precision on every
            instruction set. That is slow, so it is only for a new kernel or kind of cache.
    """

    model_type: str
    settings: Mapping
    _: KW_ONLY
    draws: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    spellings: Mapping[str, Callable] = field(default_factory=dict)
    unused: str = "^$"
    generate_options: Mapping = field(default_factory=dict)
    differing_keys: Mapping[str, str] = field(default_factory=dict)
    is_thorough: bool = False


@dataclass(frozen=True)
class Converted:
    """A checkpoint for llama.cpp's converter, which is compared with transformers and llama-server.

    Attributes:
        settings: As in `Random`, over `gguf_conversion.SHAPE`.
        quantization: llama-quantize's file type and its overrides, such as `Q4_K_M attn_q=q4_1`.
        types: The tensor types that `quantization` must produce.
        tokenizer: `sentencepiece` or `bpe`, whichever the family's converter reads.
        prepare: A function that changes the saved folder before it is converted.
        edit_gguf: A function that gives the converted file an older layout. It changes the GGUF's
            arrays by name in place, and is also given those of the saved checkpoint.
        tolerance: The largest difference from llama-server's log-probabilities in float32.
        llama_cpp_difference: Why llama.cpp's answers differ from transformers', if they do. The
            file is then compared only with transformers.
    """

    model_type: str
    settings: Mapping
    quantization: str = ""
    types: str = ""
    _: KW_ONLY
    draws: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    tokenizer: str = "sentencepiece"
    prepare: Callable | None = None
    edit_gguf: Callable | None = None
    converter_flags: tuple[str, ...] = ()
    tolerance: float = 2e-4
    llama_cpp_difference: str = ""


@dataclass(frozen=True)
class Published:
    """A real model's config, over a sparse file that has the tensors that transformers would save.

    Attributes:
        config: The sizes in its config.json, or the name of its folder in the reference data.
        billions: The parameters of its language model, to the digits that are given.
        is_stacked: Its experts are in the 3-D tensors that transformers keeps in memory.
        edit: A function that changes the shapes by name in place, where the publisher's differ.
        unused: A pattern for the tensors that the engine rightly does not load.
    """

    config: Mapping | str
    billions: float
    _: KW_ONLY
    is_stacked: bool = False
    edit: Callable | None = None
    unused: str = "^$"


ABSENT = object()
GELU_TOLERANCE = 0.01  # llama.cpp looks GELU up in a table of float16.
TIED = {"tie_word_embeddings": True}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 128}


def rope(rope_type, theta=5e3, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **parameters}}
