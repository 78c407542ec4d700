"""What Berth learns about a model's tokenizer by asking vLLM.

The gateway may not have the model's files, as on a Ray cluster. Each answer is remembered.
"""

import re
from collections.abc import Iterable

from pydantic_core import to_json

from berth.engines.base.translate import PostJson
from berth.engines.vllm.overflow import CHAT_PROMPT_FIELDS
from berth.protocol.fill_in_middle import (
    FIM_TOKENS,
    FimFormat,
    find_fim_format,
    no_fim_tokens_error,
)
from berth.utils.validation import Json

_MAX_REMEMBERED_PROMPTS = 64
_PROMPT_END_TOKENS = 32
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 upward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_LEVEL_SPACE = "\u0120"
_SENTENCEPIECE_SPACE = "\u2581"


class RemoteTokenizer:
    """Asks about one model through vLLM's /tokenize and /detokenize."""

    def __init__(self) -> None:
        self._known_tokens: dict[str, int] | None = None
        self._prompt_ends: dict[int, str] = {}  # by a hash of the template's variables

    async def find_fim_format(
        self, model: str | None, post: PostJson
    ) -> tuple[FimFormat, list[int]]:
        """Return the fill-in-the-middle format, and the ids of the tokens that end a middle."""
        tokens = await self._probe_vocabulary(model, post)
        if not (fim := find_fim_format(tokens.__contains__)):
            raise no_fim_tokens_error()
        return fim, [tokens[token] for token in fim.end_tokens]

    async def is_byte_level(self, model: str | None, post: PostJson) -> bool:
        tokens = await self._probe_vocabulary(model, post)
        return any(_BYTE_LEVEL_SPACE in token for token in tokens)

    async def find_usual_prompt_end(self, body: Json, post: PostJson) -> str:
        """Return how the prompt of a short chat ends, given the template variables of `body`."""
        variables = body.get("chat_template_kwargs", {})
        if (end := self._prompt_ends.get(key := hash(to_json(variables)))) is None:
            chat = {"messages": [{"role": "user", "content": "Hi"}], "model": body.get("model")}
            end = await find_prompt_end(chat | {"chat_template_kwargs": variables}, post)
            if len(self._prompt_ends) >= _MAX_REMEMBERED_PROMPTS:
                self._prompt_ends.clear()
            self._prompt_ends[key] = end
        return end

    async def _probe_vocabulary(self, model: str | None, post: PostJson) -> dict[str, int]:
        """Tokenize a space and every known FIM token. One that the model lacks falls apart."""
        if self._known_tokens is None:
            question = {"model": model, "prompt": "\n".join(["a b", *FIM_TOKENS])}
            answer = await post("/tokenize", question | {"return_token_strs": True})
            self._known_tokens = dict(zip(answer["token_strs"], answer["tokens"], strict=True))
        return self._known_tokens


async def find_prompt_end(body: Json, post: PostJson) -> str:
    """Return the last few tokens of a chat's prompt, as text."""
    tokenized = await post("/tokenize", {k: body[k] for k in CHAT_PROMPT_FIELDS if k in body})
    question = {"model": body.get("model"), "tokens": tokenized["tokens"][-_PROMPT_END_TOKENS:]}
    return str((await post("/detokenize", question))["prompt"])


def decode_pieces(token_strs: Iterable[str], is_byte_level: bool) -> list[str | list[int]]:
    """Turn a vocabulary's spellings into each token's text, or its bytes if they are not UTF-8."""
    pieces: list[str | list[int]] = []
    for token in token_strs:
        if is_byte_level:  # An added token may be spelled as plain text.
            is_spelled = all(char in _BYTES for char in token)
            data = bytes(_BYTES[char] for char in token) if is_spelled else token.encode()
        elif byte := _BYTE_TOKEN.fullmatch(token):
            data = bytes.fromhex(byte[1])
        else:
            data = token.replace(_SENTENCEPIECE_SPACE, " ").encode()
        try:
            pieces.append(data.decode())
        except UnicodeDecodeError:
            pieces.append(list(data))
    return pieces
