"""Downloads from the Hugging Face hub into its usual cache, with progress on standard error."""

from pathlib import Path

from berth.errors import BerthError, InputError

# huggingface_hub is imported late: the engine's process reads checkpoints but never downloads.


def is_repository_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


class AbsentError(InputError):
    """The repository has no such file."""


class UnavailableError(InputError):
    """The file is not cached, and the hub could not say whether it exists."""


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def download(repository: str, name: str, *, revision: str | None = None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    from berth.checkpoints.progress import progress_class

    try:
        return Path(
            hf_hub_download(repository, name, revision=revision, tqdm_class=progress_class())
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repository} is neither a folder here nor a model on the hub. Check the spelling; "
            "if it is private, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        cause = _first_line(error.__cause__ or error)
        raise UnavailableError(
            f"{name} of {repository} is not in the cache, and the hub did not provide it "
            f"({cause}). Check the name, the network and HF_TOKEN, or name a local folder."
        ) from error
    except errors.EntryNotFoundError as error:
        raise AbsentError(
            f"{repository} has no {name}. Berth serves transformers checkpoints in safetensors."
        ) from error
    except Exception as error:  # the disk, or any of the transports that the library may use
        raise BerthError(
            f"Downloading {name} of {repository} failed: {_first_line(error)}. "
            "Files that are complete are kept for the next try."
        ) from error


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
