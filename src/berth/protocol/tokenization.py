"""Requests to turn a prompt into token ids, and token ids into text.

Engines reply in vLLM's shapes: `{"tokens": [...], "count": N}` and `{"prompt": TEXT}`. On request,
the first also has `token_strs` or `pieces`, with an item for each token.
"""

from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from berth.protocol.fields import Integer, TolerantModel, is_mixed_prompt
from berth.protocol.requests import ChatRequest


def _validate_text(value: object) -> object:
    if not (isinstance(value, str) or is_mixed_prompt(value)):
        raise ValueError("should be a string")
    return value


TextToTokenize = Annotated[Any, PlainValidator(_validate_text, str)]


class TokenizeRequest(TolerantModel):
    """A text or a conversation to tokenize. The result may be longer than the context.

    Attributes:
        prompt: The text, which is unused if there is a `chat`.
        chat: A chat request, whose prompt is rendered just as it would be for generation.
        add_special_tokens: Add the tokens that the model puts around a `prompt`, such as BOS.
        parse_special: Read the text of a special token in a `prompt` as that token.
        return_token_strs: Also return `token_strs`, the tokens as the vocabulary spells them.
        with_pieces: Also return `pieces`: each token's text, or its bytes if they are not UTF-8.
    """

    route: ClassVar[str] = "/tokenize"

    model: str | None = None
    prompt: TextToTokenize = ""
    chat: ChatRequest | None = None
    add_special_tokens: bool = True
    parse_special: bool = True
    return_token_strs: bool = False
    with_pieces: bool = False


class DetokenizeRequest(TolerantModel):
    """Token ids to turn into text. Special tokens are written out."""

    route: ClassVar[str] = "/detokenize"

    model: str | None = None
    tokens: list[Integer] = Field([], fail_fast=True)
