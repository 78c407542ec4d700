"""The models that this machine can reach: finding one by name, pulling, listing and removing."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from berth.checkpoints import converted, gguf_files, hub_cache, removal, usage
from berth.checkpoints.checkpoint import CONFIG_FILE, Checkpoint
from berth.checkpoints.gguf_checkpoint import GgufCheckpoint
from berth.checkpoints.hub import HubRepository
from berth.checkpoints.hub_names import HubName, parse_hub_name
from berth.checkpoints.progress import ProgressCallback, reporting_to
from berth.checkpoints.read_only_stores import (
    check_has_no_scheme,
    find_behind_hub,
    read_only_stores,
)
from berth.checkpoints.removal import Removal
from berth.checkpoints.safetensors_checkpoint import SafetensorsCheckpoint
from berth.checkpoints.stored import HUB_STORE, StoredModel
from berth.errors import InputError
from berth.utils.files import file_starts_with, unreadable_file_error

_EXAMPLES = "HuggingFaceTB/SmolLM2-360M-Instruct, org/repo:Q4_K_M or org/repo@REVISION"


class ModelStore:
    """Local paths, the hub through its usual cache, and the stores of other programs."""

    def __init__(self) -> None:
        self._read_only = {store.name: store for store in read_only_stores(os.environ)}

    def resolve(self, model: str, projector: str | None = None) -> Checkpoint:
        """Find a model and read its metadata, without downloading any weights.

        `model` is a folder, its config.json, a GGUF file, a name in another program's store, or
        `org/repo[@REVISION][:QUANT or :file.gguf]`. `projector` applies to GGUF models, and is a
        path, `org/repo:file` or the name of a file in the model's own repository.
        """
        if path := _find_local_path(model):
            return open_checkpoint(path, projector)
        if stored := self._find_read_only(model):
            return self.open(stored, projector)
        check_has_no_scheme(self._read_only.values(), model)
        if not (name := parse_hub_name(model)):
            raise InputError(
                f"There is no folder or file {model!r}, and it is not a hub id such as "
                f"{_EXAMPLES}.",
                code="model_not_found",
            )
        try:
            return _open_hub_model(name, projector)
        except InputError as error:
            if error.code not in ("model_not_found", "not_cached"):
                raise
            if stored := find_behind_hub(self._read_only.values(), model):
                return self.open(stored, projector)
            if "/" in model:
                raise
            hint = (
                "If it is another program's name, download it there: Berth pulls only from the "
                "hub, by names such as org/repo:Q4_K_M. `berth list` shows the stored models."
            )
            raise InputError(f"{error} {hint}", code=error.code) from error

    def resolve_hub(self, model: str, projector: str | None = None) -> Checkpoint:
        """Like `resolve`, but never take `model` for a path or for another program's model."""
        if not (name := parse_hub_name(model)):
            message = f"{model!r} is not a hub id such as {_EXAMPLES}."
            raise InputError(message, code="model_not_found")
        return _open_hub_model(name, projector)

    def open(self, model: StoredModel, projector: str | None = None) -> Checkpoint:
        """Read a stored model's metadata. Neither this nor a `pull` of the result asks the hub."""
        if model.store != HUB_STORE:
            return self._read_only[model.store].open(model, projector)
        if model.problem:
            raise InputError(f"{model.name}: {model.problem}", code="weights_missing")
        name = parse_hub_name(model.name) or HubName(model.name)
        return _open_hub_model(name, projector, offline=True)

    def list_models(self) -> list[StoredModel]:
        """List the hub's cache and the read-only stores, from directory listings alone."""
        cached = [m for each in hub_cache.list_cached_repositories() for m in each.models]
        by_path: dict[Path, StoredModel] = {model.path: model for model in cached}
        others = []
        for model in self._list_read_only():
            if twin := by_path.pop(model.path, None):  # That program keeps it in the hub's cache.
                model = replace(model, aliases=(*model.aliases, twin.name, *twin.aliases))
            others.append(model)
        return [*by_path.values(), *others]

    def find(self, model: str) -> StoredModel | None:
        """Return the one stored model that a name means, in any spelling. A path is not a name."""
        if stored := self._find_read_only(model):
            return stored
        name = parse_hub_name(model)
        found = hub_cache.find_cached_repository(name.repo_id).select(name) if name else []
        if not found:
            return find_behind_hub(self._read_only.values(), model)
        return found[0] if len(found) == 1 else None

    def pull(
        self,
        checkpoint: Checkpoint,
        *,
        engine_downloads: bool = False,
        for_any_engine: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        """Make a checkpoint ready to serve, or raise BerthError.

        `engine_downloads` is for an engine that fetches hub models itself, because it knows best
        which files it needs. Nothing is downloaded then, and only local files are checked.
        `for_any_engine` fetches what such an engine may read, so that it can start offline.

        `on_progress` is called once for each missing file of weights before any is fetched, and
        then as their bytes arrive. If it raises, the download stops and can be resumed.
        """
        checkpoint.verify()
        if checkpoint.draft:
            self.pull(checkpoint.draft, on_progress=on_progress)
        with reporting_to(on_progress), usage.hold([checkpoint.path]):
            if repository := checkpoint.repository:
                repository.prepare_download([] if engine_downloads else checkpoint.weight_files())
            if engine_downloads:
                return
            if repository and for_any_engine and checkpoint.path.is_dir():
                beside = sorted(file for file in repository.files if "/" not in file)
                repository.fetch_optional(filter(hub_cache.is_metadata, beside))
                for path in checkpoint.weight_files():
                    repository.require(path.name)
            else:
                checkpoint.download()

    @contextlib.contextmanager
    def hold(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Refuse every process's removal of a downloaded model, and record that it was used."""
        path = checkpoint.path
        is_stored = checkpoint.repository or any(m.path == path for m in self.list_models())
        record_use = usage.record_use if is_stored else lambda _: None
        hold_draft = self.hold(checkpoint.draft) if checkpoint.draft else contextlib.nullcontext()
        with usage.hold([path, *filter(None, [checkpoint.projector])]), hold_draft:
            record_use(path)
            try:
                yield
            finally:
                record_use(path)

    def plan_removal(self, model: str | StoredModel, after: Sequence[Removal] = ()) -> Removal:
        """Work out what removing a model would delete, once the removals in `after` are done.

        Raise InputError if the model is not stored, is in use, or is not Berth's to delete.
        """
        planned = self._plan_removal(model, after)
        planned.check_unused()
        return planned

    def plan_removals(self, models: Sequence[str]) -> list[Removal]:
        """Plan several removals in turn. A model that is named twice is removed once."""
        planned: list[Removal] = []
        for model in {self.plan_removal(model).name: model for model in models}.values():
            planned.append(self.plan_removal(model, planned))
        return planned

    def remove(self, planned: Removal) -> int:
        """Remove a model, and return the bytes that this freed. It raises like `plan_removal`."""
        if planned.cache:  # Since the plan was made, a new model may have come to share its files.
            planned = self._plan_removal(parse_hub_name(planned.name) or planned.name)
        freed_bytes = planned.freed_bytes
        planned.run()
        return freed_bytes

    def _plan_removal(
        self, model: str | StoredModel | HubName, after: Sequence[Removal] = ()
    ) -> Removal:
        if isinstance(model, HubName):
            return removal.plan_for_hub_model(model, self._list_read_only(), after)
        if isinstance(model, StoredModel):
            if model.store != HUB_STORE:
                return removal.plan_for_copies(model.name, model.path, model.store)
            model = model.name
        elif path := _find_local_path(model):
            return removal.plan_for_copies(model, _find_checkpoint_path(path), None)
        elif (stored := self.find(model)) and stored.store != HUB_STORE:
            return self._plan_removal(stored)
        elif model and converted.find_converted_files(deleted := Path(model).expanduser()):
            return removal.plan_for_copies(model, deleted, None)
        if not (name := parse_hub_name(model)):
            raise removal.not_stored_error(model, self._list_read_only())
        return self._plan_removal(name, after)

    def _list_read_only(self) -> list[StoredModel]:
        return [model for store in self._read_only.values() for model in store.list_models()]

    def _find_read_only(self, model: str) -> StoredModel | None:
        return next(filter(None, (store.find(model) for store in self._read_only.values())), None)


def _find_local_path(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        return path if model and path.exists() else None
    except (OSError, RuntimeError) as error:
        raise unreadable_file_error(model, error) from error


def _find_checkpoint_path(path: Path) -> Path:
    """Return the `Checkpoint.path` of a local model, even of one that can no longer be opened."""
    with contextlib.suppress(InputError):
        return open_checkpoint(path).path
    return path.resolve()


def _open_hub_model(name: HubName, projector: str | None, *, offline: bool = False) -> Checkpoint:
    repository = HubRepository(name, offline=offline)
    if not name.variant and not gguf_files.has_only_gguf(repository.files):
        return SafetensorsCheckpoint.open(repository.require(CONFIG_FILE).parent, repository)
    if repository.offline_reason and not any(map(gguf_files.is_gguf, repository.files)):
        raise repository.missing_file_error(f"The GGUF {name.variant}")
    first_shard = gguf_files.choose_model(repository.files, name.variant, name.repo_id)
    projector = projector or gguf_files.choose_projector(repository.files)
    return GgufCheckpoint.open(first_shard, projector, repository)


def open_checkpoint(path: Path, projector: str | None = None) -> Checkpoint:
    """Open a local model: a folder, its config.json or a GGUF file."""
    if path.is_dir():
        path, names = path.resolve(), [entry.name for entry in path.glob("*")]
        if gguf_files.has_only_gguf(names):
            if not projector and (name := gguf_files.choose_projector(names)):
                projector = str(path / name)
            first_shard = gguf_files.choose_model(names, None, str(path))
            return GgufCheckpoint.open(str(path / first_shard), projector, None)
        if CONFIG_FILE in names:
            return SafetensorsCheckpoint.open(path)
        problem = f"has no {CONFIG_FILE}"
    else:
        path = path.parent.resolve() / path.name  # In the hub's cache, the file itself is a link.
        if path.name == CONFIG_FILE:
            return SafetensorsCheckpoint.open(path.parent)
        if gguf_files.is_gguf(path.name) or file_starts_with(path, b"GGUF"):
            return GgufCheckpoint.open(str(path), projector, None)
        problem = "is not a GGUF file"
    message = f"{path} {problem}. Name the folder that holds the model, or a GGUF file."
    raise InputError(message, code="not_a_model")
