"""The sampling defaults that a checkpoint's authors chose."""

from typing import Literal

from pydantic import Field, field_validator

from berth.utils.validation import JsonSection

GENERATION_FILE = "generation_config.json"


class GenerationDefaults(JsonSection):
    """The keys of generation_config.json that apply when a request does not set them."""

    eos_token_id: list[int] = Field(default_factory=list)
    do_sample: bool = True  # OpenAI's API samples by default, unlike transformers.
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = 0
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    num_beams: int = Field(1, ge=1, le=64)
    length_penalty: float = Field(1, ge=-10, le=10)
    early_stopping: bool | Literal["never"] = False

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]
