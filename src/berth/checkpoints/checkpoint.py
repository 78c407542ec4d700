"""From the MODEL that the user typed to its files and its shape, with no weights downloaded."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from berth.checkpoints import bert, gguf_files, hub, safetensors_files, whisper
from berth.checkpoints.config import CONFIG_FILE
from berth.checkpoints.config_shape import refined, shape_from_config
from berth.checkpoints.generation import GENERATION_FILE
from berth.checkpoints.gguf_header import Header, read_header
from berth.checkpoints.gguf_shape import shape_from_gguf
from berth.checkpoints.shape import ModelShape
from berth.checkpoints.templates import TEMPLATE_FILES, read_templates
from berth.errors import BerthError, InputError
from berth.utils.files import damaged_file_error, file_starts_with, read_json

TOKENIZER_FILE = "tokenizer.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_OPTIONAL_FILES = (GENERATION_FILE, SPECIAL_TOKENS_FILE, *TEMPLATE_FILES)
_HEADERS_AT_ONCE = 8
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the model's folder, or its first GGUF file; in the hub's cache, perhaps not yet
    shape: ModelShape
    shape_source: str  # what the shape was read from
    repository: hub.HubRepository | None = None
    downloads: tuple[tuple[hub.HubRepository, str], ...] = ()  # a GGUF's files on the hub
    projector: Path | None = None
    warnings: tuple[str, ...] = ()
    unservable_reason: str | None = None  # why it can be planned and not served
    builtin_objection: str | None = None  # noted where its files are, for a planner elsewhere
    tool_template: str = ""  # the chat template that a request with tools would get

    def download(self) -> None:
        """Downloads whatever is missing, and checks that the weights are whole."""
        if self.unservable_reason:
            raise InputError(self.unservable_reason)
        for owner, name in self.downloads:
            owner.require(name)
        if self.shape.format == "gguf":
            return
        if repository := self.repository:
            # Weights last, so that a cache which has them has everything.
            repository.require(TOKENIZER_FILE)
            for name in _OPTIONAL_FILES:
                repository.fetch(name)
            if not repository.fetch(safetensors_files.SINGLE_FILE):
                repository.fetch(safetensors_files.INDEX_FILE)
                for name in safetensors_files.shard_names(self.path):
                    repository.require(name)
        elif not (self.path / TOKENIZER_FILE).is_file():
            raise InputError(
                f"{self.path} has no {TOKENIZER_FILE}. Loading its tokenizer with transformers "
                "and calling save_pretrained writes one."
            )
        safetensors_files.list_tensors(self.path)


def locate(model: str, projector: str | None = None) -> Checkpoint:
    """A GGUF's `projector` is a path, `org/repo:file`, or a file in the model's own repository."""
    try:
        path = Path(model).expanduser()
        is_folder, exists = bool(model) and path.is_dir(), bool(model) and path.exists()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read {model}: {reason}.") from error
    if exists:
        path = path.resolve() if is_folder else path.parent.resolve() / path.name
        return _local(path, is_folder, projector)

    name, _, wanted = model.partition(":")
    if gguf_files.is_gguf(name) or not hub.is_repository_id(name):
        raise InputError(
            f"There is no folder or file {model!r}, and it is not a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct or org/repo:Q4_K_M."
        )
    repository = hub.HubRepository(name)
    files = repository.files
    has_gguf = any(map(gguf_files.is_gguf, files))
    if wanted or (has_gguf and not any(file.endswith(".safetensors") for file in files)):
        if not has_gguf and repository.offline_reason:
            repository.require(f"The GGUF {wanted}")
        return _hub_gguf(repository, gguf_files.choose(files, wanted, name), projector)
    return _from_config(repository.require(CONFIG_FILE), repository)


def _local(path: Path, is_folder: bool, projector: str | None) -> Checkpoint:
    if is_folder:
        names = [entry.name for entry in path.glob("*")]
        has_weights = any(name.endswith(".safetensors") for name in names)
        if any(map(gguf_files.is_gguf, names)) and not has_weights:
            beside = gguf_files.projector_among(names)
            projector = projector or (str(path / beside) if beside else None)
            return _local_gguf(path / gguf_files.choose(names, None, str(path)), projector)
        if CONFIG_FILE not in names:
            raise InputError(f"{path} has no {CONFIG_FILE}. Name the folder that holds the model.")
        return _from_config(path / CONFIG_FILE, None)
    if path.name == CONFIG_FILE:
        return _from_config(path, None)
    if gguf_files.is_gguf(path.name) or file_starts_with(path, b"GGUF"):
        return _local_gguf(path, projector)
    raise InputError(f"{path} is not a GGUF file. Name one, or the folder that holds the model.")


def _from_config(path: Path, repository: hub.HubRepository | None) -> Checkpoint:
    folder = path.parent
    config = read_json(path)
    if config.get("model_type") == whisper.FAMILY:
        if repository:
            repository.fetch(GENERATION_FILE)
        shape = whisper.whisper_shape(whisper.read_whisper_config(folder))
        return Checkpoint(folder, shape, CONFIG_FILE, repository)
    if repository:
        for name in bert.SENTENCE_FILES:
            repository.fetch(name)
    has_modules = (folder / bert.MODULES_FILE).exists()
    if config.get("model_type") in bert.FAMILIES:
        guess = f"It has no {bert.MODULES_FILE}, so an embedding is the mean of its tokens' states."
        shape = bert.bert_shape(bert.read_bert_config(folder))
        return Checkpoint(
            folder, shape, CONFIG_FILE, repository, warnings=(guess,) * (not has_modules)
        )
    shape, warnings = shape_from_config(config, path)
    shape = replace(shape, is_embedding=has_modules)
    tensors: dict[str, safetensors_files.TensorEntry] = {}
    if repository and safetensors_files.SINGLE_FILE not in repository.files:
        repository.fetch(safetensors_files.INDEX_FILE)
    names = safetensors_files.shard_names(folder)
    if all(safetensors_files.is_here(folder / name) for name in names):
        tensors = safetensors_files.list_tensors(folder)
    elif repository and not repository.offline_reason and repository.files.issuperset(names):
        try:
            with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
                parts = pool.map(
                    lambda n: repository.read_start(n, safetensors_files.parse_header), names
                )
                tensors = {name: entry for part in parts for name, entry in part.items()}
        except BerthError as error:
            warnings.append(f"{error} Its size is from {CONFIG_FILE} alone.")
    basis = f"{CONFIG_FILE} and the safetensors headers" if tensors else f"{CONFIG_FILE} alone"
    if repository:
        for name in TEMPLATE_FILES:
            repository.fetch(name)
    return Checkpoint(
        folder,
        refined(shape, tensors),
        basis,
        repository,
        warnings=tuple(warnings),
        unservable_reason=_only_pickled(folder, repository),
        tool_template=read_templates(folder).tool_use,
    )


def _only_pickled(folder: Path, repository: hub.HubRepository | None) -> str | None:
    """vLLM would fall back on such files."""
    names = repository.files if repository else {entry.name for entry in folder.glob("*")}
    suffixes = {Path(name).suffix for name in names if "/" not in name}
    if ".safetensors" in suffixes or suffixes.isdisjoint(_PICKLE_SUFFIXES):
        return None
    return (
        f"{repository.name if repository else folder} has its weights only as pickles, which can "
        "run code as they load. Name a copy in safetensors, as transformers' save_pretrained makes."
    )


@dataclass(frozen=True)
class _Part:
    path: Path
    header: Header
    download: tuple[hub.HubRepository, str] | None = None


def _local_part(path: Path) -> _Part:
    return _Part(path, _file_header(path))


def _hub_part(repository: hub.HubRepository, name: str) -> _Part:
    if name not in repository.files:
        repository.require(name)
    path = repository.cache_path(name)
    header = _file_header(path) if path.exists() else repository.read_start(name, read_header)
    return _Part(path, header, (repository, name))


def _projector_part(given: str, own: hub.HubRepository | None) -> _Part:
    name, colon, file = given.partition(":")
    if colon and hub.is_repository_id(name):
        return _hub_part(own if own and own.name == name else hub.HubRepository(name), file)
    return (
        _hub_part(own, given) if own and given in own.files else _local_part(Path(given).absolute())
    )


def _hub_gguf(repository: hub.HubRepository, first: str, projector: str | None) -> Checkpoint:
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        shards = list(pool.map(lambda n: _hub_part(repository, n), gguf_files.shards_of(first)))
    projector = projector or gguf_files.projector_among(repository.files)
    return _from_parts(shards, projector, repository)


def _local_gguf(path: Path, projector: str | None) -> Checkpoint:
    shards = [_local_part(path.with_name(name)) for name in gguf_files.shards_of(path.name)]
    return _from_parts(shards, projector, None)


def _from_parts(
    shards: list[_Part], projector: str | None, repository: hub.HubRepository | None
) -> Checkpoint:
    vision = _projector_part(projector, repository) if projector else None
    parts, first = [*shards, vision] if vision else shards, shards[0].path
    shape = _gguf_shape(first, [part.header for part in shards], vision.header if vision else None)
    empty = [part.path for part in parts if not part.header.has_data]
    lacks = f"{empty[0]} has a header and no weights. Download it whole." if empty else None
    metadata = shards[0].header.metadata
    templates = (metadata.get(f"tokenizer.chat_template{name}") for name in (".tool_use", ""))
    return Checkpoint(
        first,
        shape,
        f"the header of {first.name}",
        repository,
        tuple(part.download for part in parts if part.download),
        vision.path if vision else None,
        (lacks,) if lacks else (),
        lacks,
        tool_template=next((text for text in templates if isinstance(text, str)), ""),
    )


def _gguf_shape(path: Path, shards: list[Header], projector: Header | None) -> ModelShape:
    metadata = shards[0].metadata
    if metadata.get("general.architecture") == "clip" or metadata.get("general.type") == "adapter":
        raise InputError(f"{path} is a projector or an adapter. Name the model that it goes with.")
    if (count := metadata.get("split.count", 1)) not in (0, len(shards)):
        raise InputError(
            f"{path} is one of {count} parts. Put them in one folder, with names that end as "
            "-00001-of-00002.gguf does."
        )
    try:
        return shape_from_gguf(shards, projector)
    except ValueError as error:
        raise damaged_file_error(path, error) from error


def _file_header(path: Path) -> Header:
    safetensors_files.refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            return read_header(file, path.stat().st_size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise damaged_file_error(path, error) from error
