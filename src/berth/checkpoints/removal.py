"""Removing a stored model: what goes, what other models still need, and when to refuse."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from berth.checkpoints import converted, usage
from berth.checkpoints.hub_cache import find_cached_repository, list_cached_repositories
from berth.checkpoints.hub_names import HubName
from berth.checkpoints.hub_removal import CacheRemoval, plan_cache_removal, plan_leftover_removal
from berth.checkpoints.stored import StoredModel, total_size
from berth.errors import BerthError, InputError
from berth.utils.text import shell_quote
from berth.utils.units import format_file_size


@dataclass(frozen=True)
class Removal:
    """What removing one model would delete. Making one deletes nothing.

    Attributes:
        name: The model's name.
        sources: The `Checkpoint.path` of each copy of the model that goes.
        converted_files: The converted weights, with their locks and unfinished files.
        cache: What goes from the hub's cache, or None for a model whose own files stay.
        note: A sentence about what stays, or None.
        is_name_only: Another revision names the same snapshot, so only a ref goes.
    """

    name: str
    sources: tuple[Path, ...]
    converted_files: tuple[Path, ...]
    cache: CacheRemoval | None = None
    note: str | None = None
    is_name_only: bool = False

    @property
    def downloaded_bytes(self) -> int:
        return self.cache.freed_bytes if self.cache else 0

    @property
    def converted_bytes(self) -> int:
        return total_size(self.converted_files)

    @property
    def freed_bytes(self) -> int:
        return self.downloaded_bytes + self.converted_bytes

    def check_unused(self) -> None:
        """Raise InputError if a running process serves, downloads or converts the model."""
        with self._claim():
            pass

    def run(self) -> None:
        records = [usage.last_use_file(path) for path in self.sources if self.cache]
        with self._claim():
            try:
                for path in (*self.converted_files, *records):
                    path.unlink(missing_ok=True)
                if self.cache:
                    self.cache.run()
            except OSError as error:
                raise BerthError(
                    f"Cannot remove {error.filename}: {error.strerror}. Run the command as a user "
                    "who may change that folder.",
                    code="removal_failed",
                ) from error

    @contextlib.contextmanager
    def _claim(self) -> Iterator[None]:
        locks = [path for path in self.converted_files if path.suffix == ".lock"]
        try:
            with usage.claim([*self.sources, *locks, *(self.cache.guarded if self.cache else ())]):
                yield
        except usage.InUseError as error:
            ids = ", ".join(map(str, usage.find_holders(error.path)))
            raise InputError(
                f"{self.name} is in use by {f'process {ids}' if ids else 'another process'}, which "
                "is serving or downloading it. Stop that process, or free the model with "
                f"`berth unload {shell_quote(self.name)}`, and try again. If it is a draft model, "
                "unload the model that it drafts for.",
                code="model_in_use",
            ) from error


def plan_for_copies(name: str, path: Path, owner: str | None) -> Removal:
    """Plan for a model whose files belong to the program `owner`, or else to the user."""
    whose = f"belongs to {owner}" if owner else "is your own file or folder"
    if not (files := converted.find_converted_files(path)):
        fix = f"Remove it with {owner}." if owner else "To remove a pulled model, give its name."
        message = f"{name} {whose}, so Berth does not delete it. It has no converted copies."
        raise InputError(f"{message} {fix}", code="read_only_store")
    return Removal(name, (path,), tuple(files), note=f"The model {whose}, and stays.")


def plan_for_hub_model(
    name: HubName, others: Sequence[StoredModel], after: Sequence[Removal]
) -> Removal:
    """Plan for a model in the hub's cache. The files of `others` belong to other programs."""
    repository = find_cached_repository(name.repo_id)
    for earlier in after:
        if earlier.cache and earlier.cache.folder == repository.folder:
            earlier.cache.pretend(repository)
    found = repository.select(name)
    if len(found) > 1:
        choices = ", ".join(model.name for model in found)
        message = f"{name} is stored as {len(found)} models. Name each one to remove: {choices}."
        raise InputError(message, code="ambiguous_model")
    if not found:
        if not repository.models and (leftovers := plan_leftover_removal(repository)):
            return Removal(str(name), (), (), leftovers)
        raise not_stored_error(str(name), others, repository.models)

    (model,) = found
    shown = str(HubName(repository.repo_id, name.revision, model.variant))
    cache = plan_cache_removal(repository, model, name.revision)
    needed = {*cache.paths, *model.copies[0].files}
    if owner := next((other.store for other in others if needed.intersection(other.files)), None):
        return plan_for_copies(shown, model.path, owner)
    if not cache.copies:
        other = next(revision for revision in model.revisions if revision != name.revision)
        note = f"Its files stay, as {HubName(repository.repo_id, other, model.variant)}."
        return Removal(shown, (), (), cache, note, is_name_only=True)

    sources = tuple(copy.path for copy in cache.copies)
    # The converted weights of a GGUF file belong to its blob, which another revision may keep.
    unshared = [path for path in sources if Path(os.path.realpath(path)) not in cache.kept_blobs]
    files = tuple(file for path in unshared for file in converted.find_converted_files(path))
    shared = cache.kept_blobs.intersection(Path(os.path.realpath(path)) for path in model.files)
    note = f"{format_file_size(total_size(shared))} stays, which another model or revision uses."
    return Removal(shown, sources, files, cache, note if shared else None)


def not_stored_error(
    name: str, others: Sequence[StoredModel], same_repository: Sequence[StoredModel] = ()
) -> InputError:
    """Refuse a name, and offer the stored ones that contain it or are spelled nearly like it."""
    cached = [model for repository in list_cached_repositories() for model in repository.models]
    names = {model.name.lower(): model.name for model in (*cached, *others)}
    similar = [key for key in names if name and name.lower() in key]
    similar = similar or difflib.get_close_matches(name.lower(), names, cutoff=0.8)
    fix = "`berth list` shows the stored models."
    if same_repository:
        fix = f"That repository is stored as: {', '.join(m.name for m in same_repository)}."
    elif similar:
        fix = f"Did you mean {' or '.join(names[key] for key in similar[:3])}? {fix}"
    return InputError(f"There is no stored model {name!r}. {fix}", code="model_not_found")
