"""Ray Serve LLM's config classes. They are checked as they are made, and need no Ray."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from berth.config.documents import document_from_python
from berth.config.importers.ray_configs import read_llm_config
from berth.errors import InputError


class ModelLoadingConfig(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_id: str
    model_source: Any = None


class LLMConfig(BaseModel):
    """Any other field is refused by name, as in a file."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_loading_config: ModelLoadingConfig
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)
    use_cpu: bool | None = None
    accelerator_type: str | None = None
    accelerator_config: dict[str, Any] | None = None
    placement_group_config: dict[str, Any] | None = None
    deployment_config: dict[str, Any] = Field(default_factory=dict)
    runtime_env: dict[str, Any] | None = None

    @property
    def model_id(self) -> str:
        return self.model_loading_config.model_id

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            read_llm_config(document_from_python(self.model_dump(), "LLMConfig"))
        except InputError as error:
            raise ValueError(str(error)) from None
        return self
