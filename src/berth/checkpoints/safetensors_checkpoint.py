"""A checkpoint as transformers saves it: config.json, tokenizer files and safetensors shards."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from berth.checkpoints import encoders, templates
from berth.checkpoints import safetensors_files as shards
from berth.checkpoints.checkpoint import CONFIG_FILE, Checkpoint, GenerationDefaults, StoredType
from berth.checkpoints.config_shape import (
    ENCODER_TENSOR,
    read_quantization,
    refine_shape,
    shape_from_config,
)
from berth.checkpoints.control_tokens import NO_CONTROL_TOKENS, TOKENIZER_FILE, read_control_tokens
from berth.checkpoints.hub import MAX_PARALLEL_READS, HubRepository
from berth.checkpoints.kimi_tokenizer import (
    TIKTOKEN_FILE,
    build_kimi_tokenizer,
    names_kimi_tokenizer,
)
from berth.checkpoints.normalize import normalize_config
from berth.checkpoints.prequantized.matrix import StoredMatrix
from berth.checkpoints.prequantized.registry import Weight, find_weights, read_method
from berth.checkpoints.remote_code import RemoteCode, find_remote_code
from berth.checkpoints.safetensors_types import (
    count_draft_types,
    count_types,
    estimate_types,
    get_scheme,
)
from berth.checkpoints.schemes import WeightScheme
from berth.checkpoints.shape import ModelShape
from berth.errors import BerthError, InputError
from berth.utils.files import damaged_file_error, read_json, read_text, validate_file
from berth.utils.validation import Json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from berth.checkpoints.tensors import Tensor

GENERATION_FILE = "generation_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_VISION_KEYS = (
    "vision_config",
    "vision_tower_config",
    "mm_vision_tower",
    "img_processor",
    "visual",
)
# These undo the names that tensors get inside a larger model, or from an older library.
_TENSOR_RENAMES = (
    (r"^(language_model|bert|roberta)\.", ""),
    (r"^model\.language_model\.(model\.)?", "model."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class SafetensorsCheckpoint(Checkpoint):
    """A checkpoint in the Hugging Face layout, in a local folder or in the hub's cache.

    Two architectures keep settings in other files, which are added to `config`: Whisper gains
    `alignment_heads`, and BERT gains `sentence`, its sentence-transformers settings.
    """

    @classmethod
    def open(cls, folder: Path, repository: HubRepository | None = None) -> Self:
        """Read the config and the headers. Only small files are fetched from `repository`."""
        config_path = folder / CONFIG_FILE
        config = read_json(config_path)
        is_whisper = config.get("model_type") == "whisper"
        if repository:
            repository.fetch_optional([GENERATION_FILE] if is_whisper else encoders.SENTENCE_FILES)
        has_modules = (folder / encoders.MODULES_FILE).exists()
        shape_source, chat_templates, warnings = CONFIG_FILE, templates.ChatTemplates(), []
        control_tokens, tensors = NO_CONTROL_TOKENS, {}
        if is_whisper:
            config["alignment_heads"] = encoders.read_alignment_heads(folder / GENERATION_FILE)
            dims = validate_file(encoders.WhisperDimensions, config, config_path)
            shape = encoders.whisper_shape(dims)
        elif config.get("model_type") in encoders.BERT_FAMILIES:
            config["sentence"] = encoders.read_sentence_config(folder)
            shape = encoders.bert_shape(validate_file(encoders.BertDimensions, config, config_path))
            if not has_modules:
                warnings = ["The model has no modules.json, so its embeddings use mean pooling."]
        else:
            shape, warnings = shape_from_config(config, config_path)
            tensors = _read_headers(folder, repository, warnings)
            if _is_tied_by_outer_config(config, tensors):
                config["text_config"]["tie_word_embeddings"] = True
                shape = replace(shape, tied_embeddings=True)
            shape = replace(refine_shape(shape, tensors), is_embedding=has_modules)
            shape_source += " and the safetensors headers" if tensors else " alone"
            if repository:
                repository.fetch_optional(templates.FILES)
            chat_templates = templates.read_templates(folder)
            control_tokens = read_control_tokens(folder, repository)
        if not shape.quantization and (quantization := read_quantization(config, config_path)):
            shape = replace(shape, quantization=quantization)  # Whisper and BERT get theirs here.
            tensors = _read_headers(folder, repository, warnings)
        stored_types, draft_types, unsupported_reason = _describe_weights(config, shape, tensors)
        embedding_prompts = encoders.read_embedding_prompts(folder, warnings)
        return cls(
            path=folder,
            config=config,
            shape=shape,
            shape_source=shape_source,
            stored_types=stored_types,
            draft_types=draft_types,
            chat_templates=chat_templates,
            control_tokens=control_tokens,
            embedding_prompts=embedding_prompts,
            repository=repository,
            has_vision=_has_vision(config),
            remote_code=None if is_whisper else _read_remote_code(folder, repository, config),
            warnings=tuple(warnings),
            unservable_reason=_pickle_only_reason(folder, repository),
            unsupported_reason=unsupported_reason,
        )

    def verify(self) -> None:
        super().verify()
        if not self.repository and any(self.path.glob("*.safetensors*")):
            shards.list_tensors(self.path)

    def download(self) -> None:
        super().verify()
        if repository := self.repository:
            # The weights come last, so that a cache that has them has every other file too.
            repository.require(self._tokenizer_file)
            repository.fetch_optional([GENERATION_FILE, SPECIAL_TOKENS_FILE, *templates.FILES])
            if not repository.fetch(shards.SINGLE_FILE):
                repository.fetch(shards.INDEX_FILE)
                for name in shards.list_shards(self.path):
                    repository.require(name)
        elif not (self.path / self._tokenizer_file).is_file():
            raise InputError(
                f"{self.path} has no {TOKENIZER_FILE}. To write one, load the tokenizer with "
                "transformers and call save_pretrained.",
                code="file_missing",
            )
        shards.list_tensors(self.path)

    def weight_files(self) -> list[Path]:
        return [self.path / name for name in (CONFIG_FILE, *shards.list_shards(self.path))]

    @property
    def generation_defaults(self) -> GenerationDefaults:
        path = self.path / GENERATION_FILE
        content = read_json(path, optional=True)
        if content.get("eos_token_id") is None:
            ends = (
                each.get("eos_token_id") for each in (self.config, normalize_config(self.config))
            )
            content["eos_token_id"] = next((each for each in ends if each is not None), None)
        source = path if path.exists() else self.path / CONFIG_FILE
        return validate_file(GenerationDefaults, content, source)

    @property
    def special_tokens(self) -> dict[str, str]:
        tokens = {}
        for file in (SPECIAL_TOKENS_FILE, templates.TOKENIZER_CONFIG_FILE):  # The latter wins.
            for name, value in read_json(self.path / file, optional=True).items():
                text = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(text, str):
                    tokens[name] = text
        return tokens

    @property
    def _tokenizer_file(self) -> str:
        files = self.repository.files if self.repository else {x.name for x in self.path.iterdir()}
        is_kimi = TIKTOKEN_FILE in files and names_kimi_tokenizer(self.path)
        return TIKTOKEN_FILE if is_kimi and TOKENIZER_FILE not in files else TOKENIZER_FILE

    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        if self._tokenizer_file == TIKTOKEN_FILE:
            return build_kimi_tokenizer(self.path)
        text = read_text(self.path / TOKENIZER_FILE)
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise damaged_file_error(self.path / TOKENIZER_FILE, error) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        """Each plain tensor and each quantized matrix, by its canonical name."""
        weights = {}
        tensors = _drop_encoders(shards.list_tensors(self.path))
        for name, weight in find_weights(read_method(self.config), tensors).items():
            for pattern, replacement in _TENSOR_RENAMES:
                name = re.sub(pattern, replacement, name)
            weights[name] = weight
        # A model that was saved without its LM head has no "model." prefix in its names.
        if not any(name.startswith("model.") for name in weights):
            weights |= {f"model.{name}": weight for name, weight in weights.items()}
        return weights

    def has_tensor(self, name: str) -> bool:
        return name in self._weights

    def list_unchecked_tensors(self) -> Iterable[str]:
        return self._weights.keys()

    def tensor_shape(self, name: str) -> tuple[int, ...]:
        return self._find_weight(name).shape

    def weight_scheme(self, name: str) -> WeightScheme:
        weight = self._find_weight(name)
        return get_scheme(weight.encoding if isinstance(weight, StoredMatrix) else weight.dtype)

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> "Tensor":
        from berth.checkpoints.prequantized.unpack import read_matrix
        from berth.checkpoints.tensors import LazyTensor

        weight = self._find_weight(name)
        if isinstance(weight, StoredMatrix):
            tensor = read_matrix(weight)
        else:
            tensor = LazyTensor(weight.shape, partial(shards.read_rows, weight))
        if shape is not None and tensor.shape != shape:
            raise self._mismatch(f"has {name} of shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def _find_weight(self, name: str) -> Weight:
        weight = self._weights.get(name)
        if weight is None:
            raise self._mismatch(f"has no tensor {name}")
        if not isinstance(weight, StoredMatrix) and weight.dtype not in shards.FLOAT_DTYPES:
            raise self._mismatch(f"stores {name} as {weight.dtype}, not as 16- or 32-bit floats")
        return weight

    def _mismatch(self, problem: str) -> InputError:
        fix = "Check that its weights and config.json belong to the same model"
        return InputError(f"{self.path} {problem}. {fix}.", code="tensor_mismatch")


def _is_tied_by_outer_config(config: Json, tensors: dict[str, shards.TensorEntry]) -> bool:
    """transformers saves no LM head if a multimodal config ties it, whatever `text_config` says."""
    is_tied = config.get("tie_word_embeddings") and isinstance(config.get("text_config"), dict)
    return bool(is_tied) and not any("lm_head." in name for name in tensors)


def _drop_encoders(tensors: dict[str, shards.TensorEntry]) -> dict[str, shards.TensorEntry]:
    """Leave out a multimodal model's encoders, which the built-in engine does not load."""
    return {name: entry for name, entry in tensors.items() if not ENCODER_TENSOR.search(name)}


def _describe_weights(
    config: Json, shape: ModelShape, tensors: dict[str, shards.TensorEntry]
) -> tuple[tuple[StoredType, ...], tuple[StoredType, ...], str | None]:
    """Return the model's and the draft head's types, or else why Berth cannot read them."""
    try:
        method = read_method(config)
        if weights := find_weights(method, _drop_encoders(tensors)):
            return count_types(weights, shape), count_draft_types(weights, shape), None
        return estimate_types(shape, method.encoding if method else None), (), None
    except InputError as error:  # Another engine may read them.
        return (), (), str(error).rstrip(".")


def _read_headers(
    folder: Path, repository: HubRepository | None, warnings: list[str]
) -> dict[str, shards.TensorEntry]:
    """List the tensors from the disk or the hub, or return `{}` if neither has every shard.

    If the hub fails to deliver a header, a sentence is added to `warnings`.
    """
    if repository and shards.SINGLE_FILE not in repository.files:
        repository.fetch(shards.INDEX_FILE)
    names = shards.list_shards(folder)
    if all(shards.is_downloaded(folder / name) for name in names):
        return shards.list_tensors(folder)
    if repository and not repository.offline_reason and repository.files.issuperset(names):
        try:
            with ThreadPoolExecutor(MAX_PARALLEL_READS) as pool:
                headers = pool.map(partial(repository.read_header, shards.parse_header), names)
                return {name: entry for header in headers for name, entry in header.items()}
        except BerthError as error:
            warnings.append(f"{error} The model's size is estimated from config.json alone.")
    return {}


def _has_vision(config: Json) -> bool:
    parts = (config, config.get("thinker_config"))  # Qwen's omni models nest their encoders.
    return any(isinstance(part, dict) and part.get(key) for part in parts for key in _VISION_KEYS)


def _read_remote_code(
    folder: Path, repository: HubRepository | None, config: Json
) -> RemoteCode | None:
    tokenizer_config = read_json(folder / templates.TOKENIZER_CONFIG_FILE, optional=True)
    is_listed = bool(repository and TOKENIZER_FILE in repository.files)
    has_file = is_listed or (folder / TOKENIZER_FILE).exists()
    return find_remote_code(config, tokenizer_config, has_tokenizer_file=has_file)


def _pickle_only_reason(folder: Path, repository: HubRepository | None) -> str | None:
    """Explain why a model with only pickled weights is refused, since vLLM would load them."""
    names = repository.files if repository else {entry.name for entry in folder.glob("*")}
    suffixes = {Path(name).suffix for name in names if "/" not in name}
    if ".safetensors" in suffixes or suffixes.isdisjoint(_PICKLE_SUFFIXES):
        return None
    return (
        f"{repository.name if repository else folder} has its weights only as pickles, which can "
        "run code when loaded. Use a safetensors copy, which transformers' save_pretrained writes."
    )
