"""The interface through which every checkpoint is read, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from berth.checkpoints.control_tokens import NO_CONTROL_TOKENS, ControlTokens
from berth.checkpoints.encoders import EmbeddingPrompts
from berth.checkpoints.hub import HubRepository
from berth.checkpoints.preset import NO_PRESET, ModelPreset
from berth.checkpoints.remote_code import RemoteCode
from berth.checkpoints.schemes import WeightScheme
from berth.checkpoints.shape import CheckpointFormat, ModelShape
from berth.checkpoints.templates import ChatTemplates
from berth.errors import InputError
from berth.utils.files import Schema, validate_file
from berth.utils.validation import JsonSection

if TYPE_CHECKING:  # Planning needs neither library, and starts faster without them.
    from tokenizers import Tokenizer

    from berth.checkpoints.tensors import Tensor

CONFIG_FILE = "config.json"


class GenerationDefaults(JsonSection):
    """The keys of generation_config.json that apply when a request does not set them."""

    eos_token_id: list[int] = Field(default_factory=list)
    suppress_tokens: list[int] = Field(default_factory=list)  # No request can generate these.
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


@dataclass(frozen=True)
class StoredType:
    """The tensors that a checkpoint stores in one type.

    Attributes:
        name: The format's name for the type, such as `Q4_K` or `BF16`.
        stored_bytes: The size of those tensors in the files, with their scales.
        scheme: How the built-in engine holds them, or None if it cannot decode the type.
        is_widened: No scheme describes the type exactly, so `scheme` is `WIDENED`.
    """

    name: str
    num_weights: int
    stored_bytes: int
    scheme: WeightScheme | None
    is_widened: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint(ABC):
    """A model's files, on disk or on the Hugging Face hub. Each format has one subclass.

    The fields are read when the checkpoint is opened and need no weights. A pickled checkpoint can
    therefore be planned on a machine that lacks its files, such as the driver of a Ray cluster.
    The abstract methods read files, which for a hub model exist only after `download`.

    Attributes:
        path: The model's folder, or its first GGUF shard.
        config: The hyperparameters: the content of config.json, or a GGUF header's key-values.
        shape: The sizes that memory estimates are made from.
        shape_source: A phrase that names what `shape` was read from.
        stored_types: The types of the model's tensors, with the one that takes most bytes first.
        draft_types: The same for its head for multi-token prediction, if the headers list one.
        chat_templates: The source text of the model's chat templates.
        control_tokens: The tokens that give a chat's prompt its structure.
        embedding_prompts: The prompts of a sentence-transformers model.
        repository: The hub repository, or None for a local model.
        projector: The multimodal projector of a GGUF model, if it has one.
        draft: The draft model that it is served with. It is pulled and held with this one.
        has_vision: The model has an image encoder, in its weights or in `projector`.
        remote_code: The Python code that the checkpoint brings, if any. Berth never runs it.
        preset: The settings that another program, such as Ollama, keeps for the model.
        warnings: A sentence for each assumption that was made while reading the checkpoint.
        unservable_reason: Why the model can be planned but not served, or None.
        unsupported_reason: Why Berth's own readers cannot supply the model, in a clause to follow
            "because", or None. An external engine may still run it.
    """

    path: Path
    config: Mapping[str, Any] = field(repr=False)
    shape: ModelShape = field(repr=False)
    shape_source: str = CONFIG_FILE
    stored_types: tuple[StoredType, ...] = field(default=(), repr=False)
    draft_types: tuple[StoredType, ...] = field(default=(), repr=False)
    chat_templates: ChatTemplates = field(default=ChatTemplates(), repr=False)
    control_tokens: ControlTokens = field(default=NO_CONTROL_TOKENS, repr=False)
    embedding_prompts: EmbeddingPrompts = field(default_factory=EmbeddingPrompts, repr=False)
    repository: HubRepository | None = None
    projector: Path | None = None
    draft: "Checkpoint | None" = field(default=None, repr=False)
    has_vision: bool = False
    remote_code: RemoteCode | None = None
    preset: ModelPreset = field(default=NO_PRESET, repr=False)
    warnings: tuple[str, ...] = ()
    unservable_reason: str | None = None
    unsupported_reason: str | None = None

    @property
    def format(self) -> CheckpointFormat:
        return self.shape.format

    @property
    def name(self) -> str:
        """The hub id, or the path of a local model."""
        return self.repository.name if self.repository else str(self.path)

    @property
    def is_remote(self) -> bool:
        """Whether any of the files comes from the hub, even if it is already cached."""
        return self.repository is not None

    @property
    def with_draft(self) -> "tuple[Checkpoint, ...]":
        """This checkpoint, followed by its draft model if it has one."""
        return (self, self.draft) if self.draft else (self,)

    @property
    def model_config(self) -> Mapping[str, Any]:
        """The hyperparameters under the keys of transformers' config.json, whatever the format."""
        return self.config

    def parse_config(self, schema: type[Schema]) -> Schema:
        """Validate `model_config`. An error names the file."""
        path = self.path / CONFIG_FILE if self.format == "safetensors" else self.path
        config = self.model_config
        return validate_file(schema, config, path, section=config.get("text_config"))

    def verify(self) -> None:
        """Raise InputError if the checkpoint cannot be served. Nothing is downloaded."""
        if self.unservable_reason:
            raise InputError(self.unservable_reason, code="weights_missing")

    @abstractmethod
    def download(self) -> None:
        """Download the files that are missing, and check that the checkpoint is complete."""

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Return the files that determine the tensors, for a cache that must notice changes."""

    @property
    @abstractmethod
    def generation_defaults(self) -> GenerationDefaults:
        """The sampling defaults and end-of-sequence tokens that the model's authors chose."""

    @property
    @abstractmethod
    def special_tokens(self) -> dict[str, str]:
        """The text of the tokens that a chat template refers to by name, such as `bos_token`."""

    @property
    def implies_chat_bos(self) -> bool:
        """Whether a chat starts with the tokenizer's BOS, even if its template leaves that out."""
        return False

    @abstractmethod
    def tokenizer(self) -> "Tokenizer":
        """Load the tokenizer, with truncation and padding turned off."""

    @abstractmethod
    def has_tensor(self, name: str) -> bool:
        """Whether the checkpoint has a tensor with this Hugging Face name."""

    def list_unchecked_tensors(self) -> Iterable[str]:
        """Name the tensors that opening the checkpoint did not already match with its model."""
        return ()

    @abstractmethod
    def tensor_shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape, from the headers alone. Packed codes may add a few inputs."""

    @abstractmethod
    def weight_scheme(self, name: str) -> WeightScheme:
        """Say how a tensor is stored, from the headers alone. A widened one has `WIDENED`."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> "Tensor":
        """Read a tensor by its Hugging Face name. Raise InputError unless it has `shape`."""
