"""One repository on the Hugging Face hub, and its files in the hub's usual cache.

Only this module and its helpers (`download`, `remote` and `progress`) use huggingface_hub or know
the layout of its cache. They import it late, because an engine process opens checkpoints but
never downloads them.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

from berth.checkpoints.download import download_blob
from berth.checkpoints.gguf_files import is_gguf
from berth.checkpoints.remote import open_remote
from berth.errors import BerthError, InputError

Header = TypeVar("Header")

MAX_PARALLEL_READS = 8
_LISTING_TIMEOUT_SECONDS = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def is_repository_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


class HubRepository:
    """The main revision of a model's repository. If the hub is unreachable, the cache is used.

    Attributes:
        name: The hub id, such as `org/repo`.
        files: The names of the repository's files, or of the cached ones when offline.
        offline_reason: Why the hub could not list the files, or None if it did.
    """

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants, model_info

        self.name = name
        self.files: set[str] = set()
        self.offline_reason: str | None = None
        self._listed_commit = "main"
        self._fetched_commit: str | None = None  # The first download pins the later ones to it.
        self._cache_dir = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        try:
            info = model_info(name, timeout=_LISTING_TIMEOUT_SECONDS)
            names = (file.rfilename for file in info.siblings or [])
            self.files = {name for name in names if _is_safe_name(name)}
            self._listed_commit = info.sha or "main"
        except Exception as error:  # The library may use any of several transports.
            self._raise_if_refused(error)
            self.offline_reason = _first_line(error)
            with contextlib.suppress(OSError):
                self._listed_commit = (self._cache_dir / "refs/main").read_text().strip()
                snapshot = self.cache_path("")
                self.files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*.*")}

    def cache_path(self, file: str) -> Path:
        """Return where a file is in the cache, or where it will be once it is fetched."""
        return self._cache_dir / "snapshots" / (self._fetched_commit or self._listed_commit) / file

    def read_header(self, parse: Callable[[IO[bytes], int], Header], file: str) -> Header:
        """Call `parse` with a stream of the file and its size. Only what it reads is fetched."""
        from huggingface_hub import hf_hub_url

        try:
            return parse(*open_remote(hf_hub_url(self.name, file, revision=self._listed_commit)))
        except Exception as error:
            self._raise_if_refused(error)
            if isinstance(error, ValueError):
                message = f"{file} of {self.name} is damaged ({error})."
                raise InputError(message, code="file_damaged") from error
            message = f"Reading the header of {file} of {self.name} failed: {_first_line(error)}."
            raise BerthError(message, code="download_failed") from error

    def fetch(self, file: str) -> Path | None:
        """Download a file unless it is cached. Return its path, or None if it does not exist."""
        from huggingface_hub import hf_hub_download, hf_hub_url

        from berth.checkpoints.progress import choose_progress_class

        if not self.offline_reason and file not in self.files:
            return None
        try:
            if is_gguf(file) and not self.offline_reason and not self.cache_path(file).exists():
                url = hf_hub_url(self.name, file, revision=self._fetched_commit)
                download_blob(url, self._cache_dir / "blobs", file)
            path = hf_hub_download(
                self.name,
                file,
                revision=self._fetched_commit,
                local_files_only=bool(self.offline_reason),
                tqdm_class=choose_progress_class(),
            )
        except Exception as error:
            self._raise_if_refused(error)
            if self.offline_reason:
                return None
            problem = _first_line(error.__cause__ or error)
            fix = "Try again; the files that have arrived are kept."
            if any(os.strerror(code) in problem for code in _DISK_ERRORS):
                fix = "Set HF_HOME to a writable folder with enough free space."
            message = f"Downloading {file} of {self.name} failed: {problem}. {fix}"
            raise BerthError(message, code="download_failed") from error
        # The folder of a snapshot is named after its commit.
        self._fetched_commit = Path(path).parents[file.count("/")].name
        return Path(path)

    def fetch_optional(self, files: Iterable[str]) -> None:
        """Fetch those of the files that exist."""
        for file in files:
            self.fetch(file)

    def require(self, file: str) -> Path:
        """Fetch a file that must exist, and return its path."""
        if path := self.fetch(file):
            return path
        raise self.missing_file_error(file)

    def missing_file_error(self, file: str) -> InputError:
        if self.offline_reason:
            return InputError(
                f"{file} of {self.name} is not in the cache, and the hub did not provide it "
                f"({self.offline_reason}). Check the name, the network and HF_TOKEN, or name a "
                "local folder.",
                code="not_cached",
            )
        message = (
            f"{self.name} has no {file}. Berth serves transformers checkpoints and GGUF files."
        )
        return InputError(message, code="file_missing")

    def _raise_if_refused(self, error: Exception) -> None:
        """Raise InputError if the hub answered that the repository is gated or does not exist."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            raise InputError(
                f"{self.name} is gated. Ask for access on its page, then run `hf auth login` or "
                f"set HF_TOKEN: https://huggingface.co/{self.name}",
                code="model_gated",
            ) from error
        if isinstance(error, errors.RepositoryNotFoundError):
            raise InputError(
                f"{self.name} is neither a local folder nor a model on the hub. Check the "
                "spelling. If it is private, run `hf auth login` or set HF_TOKEN.",
                code="model_not_found",
            ) from error


def _is_safe_name(file: str) -> bool:
    """Whether a name from the hub's listing stays inside the snapshot's folder."""
    return not file.startswith("/") and ".." not in PurePosixPath(file).parts


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
