"""The embedding request, with every check that does not depend on the model."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from berth.protocol.errors import FieldError
from berth.protocol.fields import Integer, Prompts, TolerantModel
from berth.protocol.spellings import (
    EMBEDDING_SPELLINGS,
    apply_spellings,
)
from berth.utils.validation import Json


class EmbeddingRequest(TolerantModel):
    """The body of `/v1/embeddings`."""

    route: ClassVar[str] = "/v1/embeddings"

    model: str | None = None
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, le=2**20)
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1, le=2**30)  # -1: the context length
    user: Any = None
    prompt_name: str | None = None
    """Which of the model's prompts to put before each text. An empty name chooses none."""

    @classmethod
    def respell(cls, content: Json) -> tuple[Json, dict[str, str]]:
        return apply_spellings(EMBEDDING_SPELLINGS, content)

    def with_prompt(self, prompts: Mapping[str, str | None], default_name: str | None) -> Self:
        """Put the chosen prompt before each text, as sentence-transformers does."""
        name = default_name if self.prompt_name is None else self.prompt_name
        if name and name not in prompts:
            choices = f"Use one of {', '.join(prompts)}" if prompts else "It has none"
            raise FieldError("prompt_name", f"is not one of this model's prompts. {choices}.")
        prompt = name and prompts[name]
        items = [prompt + i if prompt and isinstance(i, str) else i for i in self.input]
        request = self.model_copy(update={"input": items})
        request.model_fields_set.discard("prompt_name")  # so that it is not sent to the engine
        return request
