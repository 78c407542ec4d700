"""The sizes and side files of the two architectures that are not decoder-only: BERT and Whisper.

`berth.models` extends `BertDimensions` and `WhisperDimensions` with the keys that affect only the
computation.
"""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from berth.checkpoints.shape import AttentionShape, LayerShape, MatrixShape, ModelShape
from berth.errors import InputError
from berth.utils.files import damaged_file_error, is_present, read_json, read_text, validate_file
from berth.utils.validation import Json, JsonSection

BERT_FAMILIES = ("bert", "roberta", "xlm-roberta")
MODULES_FILE = "modules.json"
_POOLING_FILE = "1_Pooling/config.json"
_SENTENCE_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES_FILE, _POOLING_FILE, _SENTENCE_FILE, _PROMPTS_FILE)
_POOLING_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_MIN_MULTILINGUAL_VOCAB_SIZE = 51865

Size = Annotated[int, Field(gt=0, le=2**22)]
SmallSize = Annotated[int, Field(gt=0, le=256)]


class SentenceConfig(JsonSection):
    """A model's sentence-transformers settings. The defaults are what that library assumes.

    Attributes:
        modules: The class name of each stage of the pipeline in modules.json.
        pooling_mode: `cls`, `mean`, `max`, or the checkpoint's name for any other mode.
        include_prompt: Whether the tokens of a prompt take part in pooling.
        pipeline_error: Why modules.json or the pooling file could not be read, or None.
    """

    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modules: tuple[str, ...] = ("Transformer", "Pooling")
    pooling_mode: str = "mean"
    include_prompt: bool = True
    pipeline_error: str | None = None

    @property
    def normalize(self) -> bool:
        """Whether embeddings are scaled to unit length."""
        return "Normalize" in self.modules


def read_sentence_config(folder: Path) -> SentenceConfig:
    """Read the settings. A damaged pipeline is not an error, since another engine may accept it."""
    content = read_json(folder / _SENTENCE_FILE, optional=True)
    if is_present(folder / MODULES_FILE):
        try:
            content |= _read_pipeline(folder)
        except InputError as error:
            content |= {"modules": (), "pipeline_error": str(error).rstrip(".")}
    return validate_file(SentenceConfig, content, folder / _SENTENCE_FILE)


def _read_pipeline(folder: Path) -> Json:
    """Return the modules and the pooling settings of a model that has a modules.json."""
    path = folder / MODULES_FILE
    try:
        modules = [module["type"].rpartition(".")[2] for module in json.loads(read_text(path))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged_file_error(path, "it should list modules, each with a type") from error
    # Newer files name the pooling mode, and older ones have a boolean for each mode.
    pooling = read_json(folder / _POOLING_FILE, optional="Pooling" not in modules)
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    modes = pooling.get("pooling_mode") or [flag for flag in flags if flag != "include_prompt"]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    pipeline = {"modules": modules, "pooling_mode": _POOLING_MODES.get(mode, mode)}
    return pipeline | {"include_prompt": pooling.get("include_prompt") is not False}


class EmbeddingPrompts(JsonSection):
    """The texts that a model expects before its inputs, such as `query: `, by name."""

    prompts: dict[str, str | None] = Field(default={})
    default_prompt_name: str | None = None

    @model_validator(mode="after")
    def _check_default(self) -> Self:
        if self.default_prompt_name and self.default_prompt_name not in self.prompts:
            raise ValueError("default_prompt_name should be one of the keys of prompts")
        return self


def read_embedding_prompts(folder: Path, warnings: list[str]) -> EmbeddingPrompts:
    """Read the prompts. The model runs without them, so a bad file only adds to `warnings`."""
    path = folder / _PROMPTS_FILE
    try:
        return validate_file(EmbeddingPrompts, read_json(path, optional=True), path)
    except InputError as error:
        warnings.append(f"{error} Until the file is corrected, texts are embedded with no prompt.")
        return EmbeddingPrompts()


class BertDimensions(JsonSection):
    """The keys of a BERT or RoBERTa config that determine its size."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: SmallSize
    num_attention_heads: Size
    max_position_embeddings: int = Field(512, ge=8, le=2**16)
    pad_token_id: int = Field(1, ge=0, le=4096)
    sentence: SentenceConfig = SentenceConfig()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size should be a multiple of num_attention_heads")
        if self.context < 2:
            raise ValueError("max_position_embeddings and max_seq_length should allow two tokens")
        return self

    @property
    def first_position(self) -> int:
        """The position id of the first token. RoBERTa starts counting after its padding id."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def context(self) -> int:
        """The most tokens that one input may have."""
        num_positions = self.max_position_embeddings - self.first_position
        return min(num_positions, self.sentence.max_seq_length or num_positions)


def _build_layer(hidden: int, heads: int, mlp_width: int, num_attentions: int = 1) -> LayerShape:
    """Build a layer with four projections for each attention, and an MLP without a gate."""
    projections = MatrixShape("attention", hidden, hidden, "outputs", count=4 * num_attentions)
    mlp = MatrixShape("mlp", mlp_width, hidden, "outputs", count=2)
    attention = AttentionShape(heads, heads, hidden // heads, hidden // heads)
    return LayerShape(attention, matrices=(projections, mlp))


def bert_shape(dims: BertDimensions) -> ModelShape:
    hidden = dims.hidden_size
    layer = _build_layer(hidden, dims.num_attention_heads, dims.intermediate_size)
    return ModelShape(
        format="safetensors",
        family=dims.model_type,
        context=dims.context,
        vocab_size=dims.vocab_size,
        hidden_size=hidden,
        layers=(layer,) * dims.num_hidden_layers,
        tied_embeddings=True,
        mlp_width=dims.intermediate_size,
        is_embedding=True,
        dtype="float32",
        stated_context=dims.context,
        other_embedding_params=dims.max_position_embeddings * hidden,
    )


class _AlignmentConfig(JsonSection):
    alignment_heads: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()


def read_alignment_heads(path: Path) -> tuple[tuple[int, int], ...]:
    """Read Whisper's (layer, head) pairs for word timestamps from its generation config."""
    return validate_file(_AlignmentConfig, read_json(path, optional=True), path).alignment_heads


class WhisperDimensions(_AlignmentConfig):
    """The keys of a Whisper config that determine its size."""

    vocab_size: Size
    num_mel_bins: SmallSize
    d_model: Size
    encoder_layers: SmallSize
    encoder_attention_heads: SmallSize
    encoder_ffn_dim: Size
    decoder_layers: SmallSize
    decoder_attention_heads: SmallSize
    decoder_ffn_dim: Size
    max_source_positions: Literal[1500] = 1500
    max_target_positions: int = Field(448, ge=16, le=4096)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            if self.d_model % heads or self.d_model // heads > 256:
                raise ValueError("d_model should divide into heads of up to 256 dimensions")
        return self

    @property
    def is_multilingual(self) -> bool:
        return self.vocab_size >= _MIN_MULTILINGUAL_VOCAB_SIZE

    def layer_alignment_heads(self, layer: int) -> list[int]:
        """Return the heads of a decoder layer whose cross-attention gives word timestamps.

        Without a usable list, these are all heads of the later half of the layers. A list is
        unusable if a distilled model has kept that of its deeper teacher.
        """
        pairs, all_heads = self.alignment_heads, range(self.decoder_attention_heads)
        if pairs and all(index < self.decoder_layers and h in all_heads for index, h in pairs):
            return sorted({head for index, head in pairs if index == layer})
        return list(all_heads) if layer >= self.decoder_layers // 2 else []


def whisper_shape(dims: WhisperDimensions) -> ModelShape:
    """Describe the decoder's layers, and count the encoder in `encoder_params`."""
    hidden, heads = dims.d_model, dims.decoder_attention_heads
    layer = _build_layer(hidden, heads, dims.decoder_ffn_dim, num_attentions=2)  # self and cross
    encoder_layer_params = hidden * (4 * hidden + 2 * dims.encoder_ffn_dim)
    convolution_params = 3 * hidden * (hidden + dims.num_mel_bins)
    return ModelShape(
        format="safetensors",
        family="whisper",
        context=dims.max_target_positions,
        vocab_size=dims.vocab_size,
        hidden_size=hidden,
        layers=(layer,) * dims.decoder_layers,
        tied_embeddings=True,
        encoder_params=dims.encoder_layers * encoder_layer_params + convolution_params,
        is_speech=True,
    )
