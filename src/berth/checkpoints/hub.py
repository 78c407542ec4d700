"""Downloads from the Hugging Face hub into its usual cache, with progress on standard error."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from berth.errors import BerthError, InputError

# huggingface_hub is imported late: the engine's process reads checkpoints but never downloads.

_LISTING_SECONDS = 10


def is_repository_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


class Repository:
    """One revision of a model. Where the hub cannot be asked, the cache stands in for it."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import errors, model_info

        self.name = name
        self.unreachable: str | None = None  # why the hub gave no listing
        self._files: set[str] = set()
        self._revision: str | None = None
        with self._refusals():
            try:
                listing = model_info(name, timeout=_LISTING_SECONDS).siblings or []
                self._files = {file.rfilename for file in listing}
            except errors.RepositoryNotFoundError:
                raise
            except Exception as error:  # any of the transports that the library may use
                self.unreachable = _first_line(error)

    def fetch(self, file: str) -> Path | None:
        """The cached file's path, or None if there is no such file to be had."""
        from huggingface_hub import errors, hf_hub_download

        from berth.checkpoints.progress import progress_class

        if not self.unreachable and file not in self._files:
            return None
        with self._refusals():
            try:
                path = hf_hub_download(
                    self.name,
                    file,
                    revision=self._revision,
                    local_files_only=bool(self.unreachable),
                    tqdm_class=progress_class(),
                )
            except errors.RepositoryNotFoundError:
                raise
            except Exception as error:
                if self.unreachable:
                    return None
                raise BerthError(
                    f"Downloading {file} of {self.name} failed: "
                    f"{_first_line(error.__cause__ or error)}. Try again; whole files are kept."
                ) from error
        # A snapshot's folder is named after its commit.
        self._revision = Path(path).parent.name
        return Path(path)

    def require(self, file: str) -> Path:
        if path := self.fetch(file):
            return path
        if self.unreachable:
            raise InputError(
                f"{file} of {self.name} is not in the cache, and the hub did not provide it "
                f"({self.unreachable}). Check the name, the network and HF_TOKEN, or name a folder."
            )
        raise InputError(
            f"{self.name} has no {file}. Berth serves transformers checkpoints in safetensors."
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


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
