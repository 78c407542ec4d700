"""The shapes of OpenAI's responses.

The gateway builds only the model cards. The rest describe, for the OpenAPI document, the fields
that every engine writes; an engine may add others.
"""

from pydantic import BaseModel


class ModelCard(BaseModel):
    """A served model. `max_model_len` is its context length in tokens."""

    id: str
    object: str = "model"
    created: int
    owned_by: str = "berth"
    max_model_len: int


class ModelList(BaseModel):
    """The served models."""

    object: str = "list"
    data: list[ModelCard]


class TokenUsage(BaseModel):
    """The number of tokens that a request used."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Choice(BaseModel):
    index: int
    finish_reason: str | None


class _Generation(BaseModel):
    id: str
    object: str
    model: str
    usage: TokenUsage


class CompletionChoice(_Choice):
    """One continuation of a prompt."""

    text: str


class Completion(_Generation):
    """The response to a completion request that is not streamed."""

    choices: list[CompletionChoice]


class AssistantMessage(BaseModel):
    """A generated message, with any of `content`, `tool_calls` and `reasoning_content`."""

    role: str


class ChatChoice(_Choice):
    """One reply to a conversation."""

    message: AssistantMessage


class ChatCompletion(_Generation):
    """The response to a chat request that is not streamed."""

    choices: list[ChatChoice]


class Embedding(BaseModel):
    """The embedding of one input, as numbers or as base64 of float32 values."""

    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    """The response to an embedding request."""

    data: list[Embedding]


class Transcription(BaseModel):
    """A transcript. `verbose_json` adds the language, the duration and the segments."""

    text: str
