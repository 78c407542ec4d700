"""Replacements for Ray Serve LLM's config classes. They validate themselves, without Ray."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from berth.config.documents import document_from_python
from berth.config.importers.ray_configs import read_llm_config
from berth.errors import InputError


class ModelLoadingConfig(BaseModel):
    """The name that clients use for a model, and where it comes from if that is not its hub id."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_id: str
    model_source: Any = None


class LLMConfig(BaseModel):
    """One model and its deployment. A field that Berth cannot honor is refused by name."""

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
    def _validate(self) -> Self:
        try:
            read_llm_config(document_from_python(self.model_dump(), "LLMConfig"))
        except InputError as error:
            raise ValueError(str(error)) from None
        return self
