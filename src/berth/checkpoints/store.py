"""From the model that a user names to a `Checkpoint`, and from that to files on disk."""

from pathlib import Path

from berth.checkpoints import gguf_files
from berth.checkpoints.checkpoint import CONFIG_FILE, Checkpoint
from berth.checkpoints.gguf_checkpoint import GgufCheckpoint
from berth.checkpoints.hub import HubRepository, is_repository_id
from berth.checkpoints.safetensors_checkpoint import SafetensorsCheckpoint
from berth.errors import InputError
from berth.utils.files import file_starts_with, unreadable_file_error


class ModelStore:
    """The models that this machine can reach: local paths, and the hub through its usual cache."""

    def resolve(self, model: str, projector: str | None = None) -> Checkpoint:
        """Find a model and read its metadata, without downloading any weights.

        `model` is a folder, its config.json, a GGUF file, a hub id, `org/repo:QUANT` or
        `org/repo:file.gguf`. `projector` applies to GGUF models, and is a path, `org/repo:file`
        or the name of a file in the model's own repository.
        """
        try:
            path = Path(model).expanduser()
            is_local = bool(model) and path.exists()
        except (OSError, RuntimeError) as error:
            raise unreadable_file_error(model, error) from error
        if is_local:
            return open_checkpoint(path, projector)

        repo_id, _, variant = model.partition(":")
        if gguf_files.is_gguf(repo_id) or not is_repository_id(repo_id):
            raise InputError(
                f"There is no folder or file {model!r}, and it is not a hub id such as "
                "HuggingFaceTB/SmolLM2-360M-Instruct or org/repo:Q4_K_M.",
                code="model_not_found",
            )
        repository = HubRepository(repo_id)
        if not variant and not gguf_files.has_only_gguf(repository.files):
            return SafetensorsCheckpoint.open(repository.require(CONFIG_FILE).parent, repository)
        if repository.offline_reason and not any(map(gguf_files.is_gguf, repository.files)):
            raise repository.missing_file_error(f"The GGUF {variant}")
        first_shard = gguf_files.choose_model(repository.files, variant, repo_id)
        projector = projector or gguf_files.choose_projector(repository.files)
        return GgufCheckpoint.open(first_shard, projector, repository)

    def pull(self, checkpoint: Checkpoint, *, engine_downloads: bool = False) -> None:
        """Make a checkpoint ready to serve, or raise BerthError.

        `engine_downloads` is for an engine that fetches hub models itself, because it knows best
        which files it needs. Nothing is downloaded then, and only local files are checked.
        """
        if engine_downloads:
            checkpoint.verify()
        else:
            checkpoint.download()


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
