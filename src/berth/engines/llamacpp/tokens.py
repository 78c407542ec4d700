"""Tokenizes, detokenizes and truncates with llama-server's own tokenizer."""

from typing import Any

from berth.engines.base import TranslatedRequest
from berth.engines.base.translate import PostJson
from berth.engines.llamacpp.errors import unknown_token_error
from berth.protocol.tokenization import TokenizeRequest
from berth.utils.validation import Json

_MAX_ADDED_TOKENS = 4  # A tokenizer may add BOS, EOS, a separator and a leading space.


def build_tokenize(text: str, request: TokenizeRequest) -> TranslatedRequest:
    """Tokenize `text`, which is the request's own or the prompt of its conversation."""
    is_chat = request.chat is not None  # llama-server tokenizes a chat's prompt with both options.
    body = {
        "content": text,
        "add_special": is_chat or request.add_special_tokens,
        "parse_special": is_chat or request.parse_special,
        "with_pieces": request.with_pieces,
    }

    def rewrite(response: Json) -> Json:
        tokens = response["tokens"]
        if not request.with_pieces:
            return {"tokens": tokens, "count": len(tokens)}
        pieces = [token["piece"] for token in tokens]
        return {"tokens": [token["id"] for token in tokens], "count": len(tokens), "pieces": pieces}

    return TranslatedRequest(body, rewrite, route="/tokenize")


def build_detokenize(tokens: list[int]) -> TranslatedRequest:
    if not all(0 <= token < 2**31 for token in tokens):  # llama-server would wrap it around.
        raise unknown_token_error()
    return TranslatedRequest({"tokens": tokens}, lambda response: {"prompt": response["content"]})


async def fetch_tokens(post: PostJson, text: str, *, add_special: bool) -> list[int]:
    response = await post("/tokenize", {"content": text, "add_special": add_special})
    return list(response["tokens"])


async def fetch_text(post: PostJson, tokens: list[int]) -> str:
    return str((await post("/detokenize", build_detokenize(tokens).body))["content"])


def truncate_inputs(body: Json, max_tokens: int) -> TranslatedRequest:
    """Cut each input of an embedding request to `max_tokens`. Short texts are never tokenized."""
    inputs = [item if isinstance(item, str) else item[:max_tokens] for item in body["input"]]

    def could_overflow(item: Any) -> bool:  # No token stands for less than a byte.
        return isinstance(item, str) and len(item.encode()) + _MAX_ADDED_TOKENS > max_tokens

    async def prepare(post: PostJson) -> TranslatedRequest:
        added_tokens = await fetch_tokens(post, "", add_special=True)

        async def truncate(text: str) -> list[int]:
            tokens = await fetch_tokens(post, text, add_special=True)
            # Pooling needs the special token that closes a text, if the model has one.
            if len(tokens) > max_tokens and tokens[-1:] == added_tokens[-1:]:
                return [*tokens[: max_tokens - 1], tokens[-1]]
            return tokens[:max_tokens]

        truncated = [await truncate(item) if could_overflow(item) else item for item in inputs]
        return TranslatedRequest(body | {"input": truncated})

    if any(map(could_overflow, inputs)):
        return TranslatedRequest({}, prepare=prepare)
    return TranslatedRequest(body | {"input": inputs})
