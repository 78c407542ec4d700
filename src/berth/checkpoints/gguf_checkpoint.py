"""A checkpoint in one or more GGUF files."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from berth.checkpoints import gguf_files
from berth.checkpoints.checkpoint import Checkpoint, GenerationDefaults, StoredType
from berth.checkpoints.config_shape import is_draft_tensor, is_own_draft_tensor
from berth.checkpoints.gguf_architectures import translate
from berth.checkpoints.gguf_header import GgufHeader, read_header
from berth.checkpoints.gguf_sampling import check_sampling_keys, read_generation_defaults
from berth.checkpoints.gguf_shape import shape_from_gguf
from berth.checkpoints.gguf_tokenizer import (
    GgufVocabulary,
    find_tokenizer_problem,
    supply_pre_tokenizer,
)
from berth.checkpoints.gguf_translation import GgufTranslation, TensorSource, UnsupportedGguf
from berth.checkpoints.hub import MAX_PARALLEL_READS, HubRepository, is_repository_id
from berth.checkpoints.ollama_layouts import check_standard_gguf
from berth.checkpoints.safetensors_files import reject_lfs_pointer
from berth.checkpoints.schemes import GGML_SCHEMES, WIDENED, WeightScheme
from berth.checkpoints.templates import ChatTemplates
from berth.errors import InputError
from berth.utils.files import damaged_file_error, is_present, unreadable_file_error

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from berth.checkpoints.tensors import Tensor


@dataclass(frozen=True)
class _GgufFile:
    """A shard or a projector. `name` is a path, or the name of a file in `repository`."""

    name: str
    repository: HubRepository | None = None

    @property
    def path(self) -> Path:
        return self.repository.cache_path(self.name) if self.repository else Path(self.name)

    @property
    def exists(self) -> bool:
        return self.name in self.repository.files if self.repository else is_present(self.path)

    def read_header(self, *, keep_vocabulary: bool = False) -> GgufHeader:
        parse = partial(read_header, keep_vocabulary=keep_vocabulary)
        if self.repository and not self.exists:
            self.repository.require(self.name)
        if self.repository and not self.path.exists():
            return self.repository.read_header(parse, self.name)
        reject_lfs_pointer(self.path)
        try:
            with self.path.open("rb") as file:
                return parse(file, self.path.stat().st_size)
        except OSError as error:
            raise unreadable_file_error(self.path, error) from error
        except ValueError as error:
            raise damaged_file_error(self.path, error) from error


@dataclass(frozen=True, eq=False, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF model: its shards and, if it has one, its multimodal projector.

    Any GGUF can be planned, and passed to an engine that reads the format. Its tensors can be read
    only if it has no `unsupported_reason`.

    Attributes:
        files: The shards in order, and then the projector.
        translation: The model under transformers' names, or None if it is unsupported.
    """

    files: tuple[_GgufFile, ...]
    translation: GgufTranslation | None = field(default=None, repr=False)

    @classmethod
    def open(cls, name: str, projector: str | None, repository: HubRepository | None) -> Self:
        """Read the headers of the model that has the shard `name`, on disk or in `repository`."""
        shards = [_GgufFile(shard, repository) for shard in gguf_files.list_shards(name)]
        _check_shards_exist(shards)
        projector_file = _find_projector(projector, repository) if projector else None
        files = (*shards, projector_file) if projector_file else tuple(shards)
        with ThreadPoolExecutor(MAX_PARALLEL_READS) as pool:
            headers = list(pool.map(_GgufFile.read_header, files))

        path, (metadata, warnings) = shards[0].path, supply_pre_tokenizer(headers[0])
        model_headers = headers[: len(shards)]
        _check_is_whole_model(shards, model_headers)
        check_standard_gguf(path, headers[0])
        try:
            shape = shape_from_gguf(model_headers, *headers[len(shards) :])
        except ValueError as error:
            raise damaged_file_error(path, error) from error
        unservable = [
            f"{file.path} has a header and no weights. Download the whole file."
            for file, header in zip(files, headers, strict=True)
            if not header.has_data
        ]
        templates = {
            key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": text
            for key, text in metadata.items()
            if key.startswith("tokenizer.chat_template") and isinstance(text, str)
        }
        stored_types = _list_types(model_headers, lambda name: not is_draft_tensor(name, shape))
        try:
            translation, unsupported_reason = translate(model_headers), None
            _check_is_runnable(metadata, stored_types)
        except UnsupportedGguf as reason:
            translation, unsupported_reason = None, str(reason)
        return cls(
            path=path,
            config=metadata,
            shape=shape,
            shape_source=f"the header of {path.name}",
            stored_types=stored_types,
            draft_types=_list_types(model_headers, partial(is_own_draft_tensor, shape=shape)),
            chat_templates=ChatTemplates.from_named(templates, path.name),
            control_tokens=headers[0].control_tokens,
            repository=repository,
            projector=projector_file.path if projector_file else None,
            has_vision=bool(projector_file) and _encodes_images(headers[-1]),
            warnings=(*unservable[:1], *warnings, *(translation.warnings if translation else ())),
            unservable_reason=unservable[0] if unservable else None,
            unsupported_reason=unsupported_reason,
            files=files,
            translation=translation,
        )

    @property
    def is_remote(self) -> bool:
        return any(file.repository for file in self.files)

    def download(self) -> None:
        self.verify()
        for file in self.files:
            if file.repository:
                file.repository.require(file.name)

    def weight_files(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def model_config(self) -> Mapping[str, Any]:
        """The config. Its RoPE factors are tensors, and read as 1 where the files are absent."""
        if not self.translation:
            return {}
        has_weights = not self.unservable_reason and all(
            self.files[source.shard].path.exists()
            for source in self.translation.rope_factors.values()
        )

        def read_factors(source: TensorSource) -> Sequence[float]:
            (size,) = source.shape
            return self._read(source, (size,)).values().tolist() if has_weights else [1] * size

        return self.translation.complete_config(read_factors)

    def _read_vocabulary(self) -> GgufVocabulary:
        """Read the header again. A vocabulary is not kept, since it can take tens of megabytes."""
        metadata, _ = supply_pre_tokenizer(self.files[0].read_header(keep_vocabulary=True))
        return GgufVocabulary(metadata, self.path)

    @cached_property
    def _named_tokens(self) -> tuple[dict[str, str], list[int]]:
        """The special tokens by name, and the ids of the tokens that end generation."""
        vocabulary = self._read_vocabulary()
        return vocabulary.special_tokens, vocabulary.end_token_ids

    @property
    def generation_defaults(self) -> GenerationDefaults:
        return read_generation_defaults(self.config, self._named_tokens[1])

    @property
    def special_tokens(self) -> dict[str, str]:
        return self._named_tokens[0]

    @property
    def implies_chat_bos(self) -> bool:
        return True  # llama.cpp adds it, and so some exporters remove it from the template.

    def tokenizer(self) -> "Tokenizer":
        return self._read_vocabulary().build_tokenizer()

    def has_tensor(self, name: str) -> bool:
        return bool(self.translation and self.translation.find_tensor(name))

    def tensor_shape(self, name: str) -> tuple[int, ...]:
        return self._find_source(name).shape

    def weight_scheme(self, name: str) -> WeightScheme:
        return GGML_SCHEMES.get(self._find_source(name).info.type_name, WIDENED)

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> "Tensor":
        source = self._find_source(name)
        shape = shape or source.shape
        # The converter drops axes of size 1, as in a single row or a depthwise convolution.
        if [size for size in shape if size != 1] != [size for size in source.shape if size != 1]:
            problem = f"{source.name} has the shape {list(source.shape)}, not {list(shape)}"
            raise damaged_file_error(self.files[source.shard].path, problem)
        return self._read(source, shape)

    def _read(self, source: TensorSource, shape: tuple[int, ...]) -> "Tensor":
        from berth.checkpoints.gguf_tensors import open_tensor

        return open_tensor(self.files[source.shard].path, source, shape)

    def _find_source(self, name: str) -> TensorSource:
        if not self.translation:
            raise InputError(
                f"Berth cannot read the weights of {self.path}, because {self.unsupported_reason}. "
                "Serve it with llama.cpp, or use the model's safetensors checkpoint.",
                code="unsupported_format",
            )
        if source := self.translation.find_tensor(name):
            return source
        raise InputError(f"{self.path} has no tensor for {name}.", code="tensor_mismatch")


def _list_types(
    shards: Sequence[GgufHeader], is_counted: Callable[[str], bool]
) -> tuple[StoredType, ...]:
    from berth.checkpoints.gguf_tensors import can_decode

    named = (item for shard in shards for item in shard.tensors.items())
    tensors = [tensor for name, tensor in named if is_counted(name)]
    stored_types = []
    for name in {tensor.type_name for tensor in tensors}:
        of_type = [tensor for tensor in tensors if tensor.type_name == name]
        num_weights = sum(math.prod(tensor.shape) for tensor in of_type)
        stored_bytes = sum(tensor.size_bytes for tensor in of_type)
        is_widened = name not in GGML_SCHEMES and can_decode(name)
        scheme = WIDENED if is_widened else GGML_SCHEMES.get(name)
        stored_types.append(StoredType(name, num_weights, stored_bytes, scheme, is_widened))
    return tuple(sorted(stored_types, key=lambda stored: (-stored.stored_bytes, stored.name)))


def _check_is_runnable(metadata: Mapping[str, Any], stored_types: Sequence[StoredType]) -> None:
    """Raise UnsupportedGguf for a type, a tokenizer or a sampler that only llama.cpp has."""
    for stored in stored_types:
        if not stored.scheme:
            raise UnsupportedGguf(f"it has tensors in {stored.name}, which Berth cannot decode")
    if problem := find_tokenizer_problem(metadata):
        raise UnsupportedGguf(problem)
    check_sampling_keys(metadata)


def _find_projector(projector: str, repository: HubRepository | None) -> _GgufFile:
    """Interpret `org/repo:file`, the name of a file in the model's repository, or a path."""
    repo_id, colon, name = projector.partition(":")
    if colon and is_repository_id(repo_id):
        is_same = repository and repository.name == repo_id
        return _GgufFile(name, repository if is_same else HubRepository(repo_id))
    if repository and projector in repository.files:
        return _GgufFile(projector, repository)
    return _GgufFile(str(Path(projector).absolute()))


def _encodes_images(projector: GgufHeader) -> bool:
    is_for_audio = projector.metadata.get("clip.has_audio_encoder")
    return bool(projector.metadata.get("clip.has_vision_encoder", not is_for_audio))


def _check_shards_exist(shards: Sequence[_GgufFile]) -> None:
    """Explain a gap in a set of shards. If none exists, reading the first reports that."""
    missing = [shard for shard in shards if not shard.exists]
    if not 0 < len(missing) < len(shards):
        return
    problem = f"is missing, and the model needs all of its {len(shards)} shards"
    if not (repository := missing[0].repository):
        message = f"{missing[0].path} {problem}. Download that file into the same folder."
        raise InputError(message, code="file_unreadable")
    if not repository.offline_reason:
        message = f"{missing[0].name} of {repository.name} {problem}. Choose another quantization."
        raise InputError(message, code="file_missing")


def _check_is_whole_model(shards: Sequence[_GgufFile], headers: Sequence[GgufHeader]) -> None:
    path, metadata = shards[0].path, headers[0].metadata
    if metadata.get("general.architecture") == "clip" or metadata.get("general.type") == "adapter":
        message = f"{path} is a projector or an adapter. Name the model that it belongs to."
        raise InputError(message, code="not_a_model")
    if (count := metadata.get("split.count", 1)) not in (0, len(shards)):
        raise InputError(
            f"{path} is one of {count} shards. Put all of them in one folder, with names that end "
            "like -00001-of-00002.gguf.",
            code="weights_missing",
        )
    names = [name for header in headers for name in header.tensors]
    expected_count = metadata.get("split.tensors.count", len(names)) if count else len(names)
    is_in_order = all(h.metadata.get("split.no", i) == i for i, h in enumerate(headers))
    if not is_in_order or not len(names) == len(set(names)) == expected_count:
        raise InputError(
            f"{path} and the shards beside it are not the parts of one model, in order. Download "
            "all of them again, and keep their names.",
            code="weights_missing",
        )
