"""The decoding defaults that a checkpoint's authors chose."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from berth.checkpoints.config import CONFIG_FILE
from berth.utils.files import read_json, validate_file

GENERATION_FILE = "generation_config.json"


class GenerationDefaults(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    eos_token_id: list[int] = []
    do_sample: bool = True  # as OpenAI's API does, unless the file says otherwise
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
    def _listed(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / GENERATION_FILE
    fallback = {"eos_token_id": read_json(folder / CONFIG_FILE).get("eos_token_id")}
    given = [*fallback.items(), *read_json(path, optional=True).items()]
    content = {key: value for key, value in given if value is not None}
    return validate_file(
        GenerationDefaults, content, path if path.exists() else folder / CONFIG_FILE
    )
