"""A BERT-style embedding model: its config, its sentence-transformers files, and its shape."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from berth.checkpoints.config import CONFIG_FILE
from berth.checkpoints.shape import AttentionShape, LayerShape, MatrixShape, ModelShape
from berth.errors import InputError
from berth.utils.files import (
    damaged_file_error,
    drop_nulls,
    is_present,
    read_json,
    read_text,
    validate_file,
)

FAMILIES = ("bert", "roberta", "xlm-roberta")
MODULES_FILE = "modules.json"
_POOLING_FILE = "1_Pooling/config.json"
_SENTENCE_FILE = "sentence_bert_config.json"
SENTENCE_FILES = (MODULES_FILE, _POOLING_FILE, _SENTENCE_FILE)
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}

Size = Annotated[int, Field(gt=0, le=2**22)]


class _Sentence(BaseModel):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class BertConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=256)
    num_attention_heads: Size
    max_position_embeddings: int = Field(512, ge=8, le=2**16)
    type_vocab_size: Size = 2
    pad_token_id: int = Field(1, ge=0, le=4096)
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    architectures: list[str] = []
    sentence: _Sentence = _Sentence()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % self.num_attention_heads or self.context < 2:
            raise ValueError("hidden_size should divide into heads, and leave room for a text")
        return self

    @property
    def first_position(self) -> int:
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def context(self) -> int:
        positions = self.max_position_embeddings - self.first_position
        return min(positions, self.sentence.max_seq_length or positions)


class Pooling(BaseModel):
    """With no modules.json, what sentence-transformers assumes."""

    mode: Literal["cls", "mean", "max"] = "mean"
    normalises: bool = False


def read_bert_config(folder: Path) -> BertConfig:
    path = folder / _SENTENCE_FILE
    sentence = validate_file(_Sentence, drop_nulls(read_json(path, optional=True)), path)
    content = read_json(folder / CONFIG_FILE) | {"sentence": sentence}
    return validate_file(BertConfig, drop_nulls(content), folder / CONFIG_FILE)


def read_pooling(folder: Path) -> Pooling:
    if not is_present(path := folder / MODULES_FILE):
        return Pooling()
    try:
        kinds = [module["type"].rpartition(".")[2] for module in json.loads(read_text(path))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged_file_error(path, "it should list modules, each with a type") from error
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(f"its modules are {', '.join(kinds)[:200]}, and not a pooling alone.")
    settings = read_json(folder / _POOLING_FILE)
    flagged = [k.removeprefix("pooling_mode_") for k, on in settings.items() if on is True]
    modes: Any = settings.get("pooling_mode") or [k for k in flagged if k != "include_prompt"]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    content = {"mode": _POOLINGS.get(mode, mode), "normalises": "Normalize" in kinds}
    return validate_file(Pooling, content, folder / _POOLING_FILE)


def bert_shape(config: BertConfig) -> ModelShape:
    size, heads = config.hidden_size, config.num_attention_heads
    matrices = (
        MatrixShape("attention", size, size, "outputs", 4),
        MatrixShape("mlp", config.intermediate_size, size, "outputs", 2),
    )
    layer = LayerShape(AttentionShape(heads, heads, size // heads, size // heads), None, matrices)
    return ModelShape(
        "safetensors",
        config.model_type,
        config.context,
        config.vocab_size,
        size,
        (layer,) * config.num_hidden_layers,
        tied_embeddings=True,
        mlp_width=config.intermediate_size,
        dtype="float32",
        stated_context=config.context,
        other_embedding_params=config.max_position_embeddings * size,
        is_embedding=True,
    )
