"""The request for embeddings."""

from typing import ClassVar, Literal

from pydantic import Field

from berth.protocol.fields import Integer, Prompts, RequestModel


class EmbeddingRequest(RequestModel):
    """The body of `/v1/embeddings`."""

    route: ClassVar[str] = "/v1/embeddings"

    model: str | None = None
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, le=2**20)
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1, le=2**30)  # -1: the context length
    user: str | None = None
