"""A Whisper checkpoint's config, and its shape."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from berth.checkpoints.config import CONFIG_FILE
from berth.checkpoints.generation import GENERATION_FILE
from berth.checkpoints.shape import AttentionShape, LayerShape, MatrixShape, ModelShape, SpeechShape
from berth.utils.files import drop_nulls, read_json, validate_file

FAMILY = "whisper"
_FIRST_MULTILINGUAL_VOCABULARY = 51865

Size = Annotated[int, Field(gt=0, le=2**20)]
Few = Annotated[int, Field(gt=0, le=256)]


class _Alignment(BaseModel):
    alignment_heads: list[tuple[NonNegativeInt, NonNegativeInt]] = []


class WhisperConfig(_Alignment):
    model_config = ConfigDict(frozen=True)

    vocab_size: Size
    num_mel_bins: Few
    d_model: Size
    encoder_layers: Few
    encoder_attention_heads: Few
    encoder_ffn_dim: Size
    decoder_layers: Few
    decoder_attention_heads: Few
    decoder_ffn_dim: Size
    max_source_positions: Literal[1500] = 1500
    max_target_positions: int = Field(448, ge=16, le=4096)
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            if self.d_model % heads or self.d_model // heads > 256:
                raise ValueError("d_model should divide into heads of up to 256")
        return self

    @property
    def is_multilingual(self) -> bool:
        return self.vocab_size >= _FIRST_MULTILINGUAL_VOCABULARY

    def watched_heads(self, layer: int) -> list[int]:
        """Those whose attention follows the audio. Failing a list, all in the later half."""
        layers, heads = self.decoder_layers, range(self.decoder_attention_heads)
        # A distilled model may keep the list of its deeper teacher.
        listed = self.alignment_heads
        if listed and all(at < layers and head in heads for at, head in listed):
            return sorted({head for at, head in listed if at == layer})
        return list(heads) if layer >= layers // 2 else []


def read_whisper_config(folder: Path) -> WhisperConfig:
    path = folder / GENERATION_FILE
    alignment = validate_file(_Alignment, drop_nulls(read_json(path, optional=True)), path)
    content = read_json(folder / CONFIG_FILE) | dict(alignment)
    return validate_file(WhisperConfig, drop_nulls(content), folder / CONFIG_FILE)


def whisper_shape(config: WhisperConfig) -> ModelShape:
    size, heads = config.d_model, config.decoder_attention_heads
    matrices = (
        MatrixShape("attention", size, size, "outputs", 8),
        MatrixShape("mlp", config.decoder_ffn_dim, size, "outputs", 2),
    )
    layers = []
    for index in range(config.decoder_layers):
        # The queries of watched heads are cached as if they were more keys and values.
        watched = config.watched_heads(index)
        cached_heads = heads + (watched[-1] + 1 - watched[0] if watched else 0)
        layers.append(
            LayerShape(
                AttentionShape(heads, cached_heads, size // heads, size // heads), None, matrices
            )
        )
    encoder_weights = config.encoder_layers * size * (4 * size + 2 * config.encoder_ffn_dim)
    encoder_weights += 3 * size * (size + config.num_mel_bins)
    positions = config.max_source_positions
    speech = SpeechShape(
        cross_kv_values=2 * config.decoder_layers * positions * size,
        encoder_values=positions * (16 * size + 2 * config.encoder_ffn_dim),
        multilingual=config.is_multilingual,
    )
    return ModelShape(
        "safetensors",
        FAMILY,
        config.max_target_positions,
        config.vocab_size,
        size,
        tuple(layers),
        tied_embeddings=True,
        encoder_params=encoder_weights,
        speech=speech,
    )
