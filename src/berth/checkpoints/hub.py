"""Downloads from the Hugging Face hub into its usual cache, with progress on standard error."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

from berth.checkpoints.download import fetch_blob
from berth.checkpoints.gguf_files import is_gguf
from berth.checkpoints.remote import open_remote
from berth.errors import BerthError, InputError

# huggingface_hub is imported late: the engine's process reads checkpoints but never downloads.

Parsed = TypeVar("Parsed")

_LISTING_SECONDS = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def is_repository_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


class HubRepository:
    """One revision of a model. Where the hub cannot be asked, the cache stands in for it."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants, errors, model_info

        self.name = name
        self.offline_reason: str | None = None  # why the hub gave no listing
        self.files: set[str] = set()
        self._commit = "main"  # as the listing gave it
        self._revision: str | None = None  # that of the files fetched so far
        self._cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        with self._refusals():
            try:
                info = model_info(name, timeout=_LISTING_SECONDS)
                names = (file.rfilename for file in info.siblings or [])
                self.files = {file for file in names if _stays_inside(file)}
                self._commit = info.sha or "main"
            except errors.RepositoryNotFoundError:
                raise
            except Exception as error:  # any of the transports that the library may use
                self.offline_reason = _first_line(error)
                self._list_cache()

    def _list_cache(self) -> None:
        with contextlib.suppress(OSError):
            self._commit = (self._cache / "refs/main").read_text().strip()
            snapshot = self.cache_path("")
            self.files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*.*")}

    def cache_path(self, file: str) -> Path:
        """Where the file is, or will be once it is fetched."""
        return self._cache / "snapshots" / (self._revision or self._commit) / file

    def read_start(self, file: str, parse: Callable[[IO[bytes], int], Parsed]) -> Parsed:
        """Fetches only as much as `parse` reads. It gets a stream and the file's size."""
        from huggingface_hub import errors, hf_hub_url

        with self._refusals():
            try:
                return parse(*open_remote(hf_hub_url(self.name, file, revision=self._commit)))
            except errors.RepositoryNotFoundError:
                raise
            except ValueError as error:
                raise InputError(f"{file} of {self.name} is damaged ({error}).") from error
            except Exception as error:
                raise BerthError(
                    f"Reading the header of {file} of {self.name} failed: {_first_line(error)}."
                ) from error

    def fetch(self, file: str) -> Path | None:
        """The cached file's path, or None if there is no such file to be had."""
        from huggingface_hub import errors, hf_hub_download, hf_hub_url

        from berth.checkpoints.progress import progress_class

        if not self.offline_reason and file not in self.files:
            return None
        with self._refusals():
            try:
                if is_gguf(file) and not self.offline_reason and not self.cache_path(file).exists():
                    url = hf_hub_url(self.name, file, revision=self._revision)
                    fetch_blob(url, self._cache / "blobs", file)
                path = hf_hub_download(
                    self.name,
                    file,
                    revision=self._revision,
                    local_files_only=bool(self.offline_reason),
                    tqdm_class=progress_class(),
                )
            except errors.RepositoryNotFoundError:
                raise
            except Exception as error:
                if self.offline_reason:
                    return None
                problem = _first_line(error.__cause__ or error)
                advice = "Try again; what has arrived is kept."
                if any(os.strerror(code) in problem for code in _DISK_ERRORS):
                    advice = "Set HF_HOME to a folder that has room and can be written to."
                raise BerthError(
                    f"Downloading {file} of {self.name} failed: {problem}. {advice}"
                ) from error
        # A snapshot's folder is named after its commit.
        self._revision = Path(path).parents[file.count("/")].name
        return Path(path)

    def require(self, file: str) -> Path:
        if path := self.fetch(file):
            return path
        if self.offline_reason:
            raise InputError(
                f"{file} of {self.name} is not in the cache, and the hub did not provide it "
                f"({self.offline_reason}). Check the name, the network and HF_TOKEN, or name a folder."
            )
        raise InputError(
            f"{self.name} has no {file}. Berth serves transformers checkpoints and GGUF files."
        )

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Ask for access on its page, then run `hf auth login` or "
                f"set HF_TOKEN: https://huggingface.co/{self.name}"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"{self.name} is neither a folder here nor a model on the hub. Check the spelling; "
                "if it is private, run `hf auth login` or set HF_TOKEN."
            ) from error


def _stays_inside(file: str) -> bool:
    return not file.startswith("/") and ".." not in PurePosixPath(file).parts


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
