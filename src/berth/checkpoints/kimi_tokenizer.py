"""Builds the tokenizer of Moonshot's models, which ship a tiktoken file and no tokenizer.json.

Each line of the file is a token's bytes in base64, and its rank, which is also its id. The pattern
that splits a text is in the checkpoint's Python code, so Berth knows only Moonshot's.
"""

import base64
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from berth.checkpoints.gguf_tokenizer import GgufVocabulary
from berth.checkpoints.gguf_vocabulary import TokenType
from berth.checkpoints.templates import TOKENIZER_CONFIG_FILE
from berth.utils.files import damaged_file_error, read_json, read_text, validate_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TIKTOKEN_FILE = "tiktoken.model"
_TOKENIZER_CLASS = "TikTokenTokenizer"
_NUM_RESERVED = 258  # the ids after the file's last that added tokens may have


class _AddedToken(BaseModel):
    content: str
    special: bool = False


class _TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[int, _AddedToken] = Field(default_factory=dict)


def names_kimi_tokenizer(folder: Path) -> bool:
    config = read_json(folder / TOKENIZER_CONFIG_FILE, optional=True)
    return config.get("tokenizer_class") == _TOKENIZER_CLASS


def build_kimi_tokenizer(folder: Path) -> "Tokenizer":
    """Describe the vocabulary as a GGUF of the same model does, and build that."""
    path, config_path = folder / TIKTOKEN_FILE, folder / TOKENIZER_CONFIG_FILE
    tokens = _read_tokens(path)
    # tiktoken joins the neighbors that form the token of the lowest rank, however they divide it.
    known = set(tokens)
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    types = [TokenType.NORMAL] * len(tokens)
    added = validate_file(_TokenizerConfig, read_json(config_path), config_path)
    reserved = range(len(tokens), len(tokens) + _NUM_RESERVED)
    if any(token_id not in reserved for token_id in added.added_tokens_decoder):
        problem = f"its {len(tokens)} tokens do not fit the ids in {TOKENIZER_CONFIG_FILE}"
        raise damaged_file_error(path, problem)
    for token_id in reserved:
        token = added.added_tokens_decoder.get(token_id)
        tokens.append(token.content if token else "")
        kind = TokenType.CONTROL if token and token.special else TokenType.USER_DEFINED
        types.append(kind if token else TokenType.UNUSED)
    keys = {"model": "gpt2", "pre": "kimi-k2"}
    arrays = {"tokens": tokens, "token_type": types, "merges": merges}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in {**keys, **arrays}.items()}
    return GgufVocabulary(metadata, path).build_tokenizer()


def _read_tokens(path: Path) -> list[str]:
    """Return the tokens in the order of their ids, with a character for each byte as in GPT-2."""
    from tokenizers.pre_tokenizers import ByteLevel

    unprintable = sorted(set(range(256)) - set(map(ord, ByteLevel.alphabet())))
    letters = {byte: 256 + index for index, byte in enumerate(unprintable)}
    words = read_text(path).split()
    try:
        pairs = zip(words[::2], words[1::2], strict=True)
        tokens = {int(rank): base64.b64decode(text, validate=True) for text, rank in pairs}
        return [tokens[rank].decode("latin-1").translate(letters) for rank in range(len(tokens))]
    except (ValueError, KeyError) as error:
        raise damaged_file_error(path, "it does not list a token for each rank") from error
