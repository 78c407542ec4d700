"""From the MODEL that the user typed to a folder of files."""

from dataclasses import dataclass
from pathlib import Path

from berth.checkpoints import hub
from berth.checkpoints.config import CONFIG_FILE
from berth.checkpoints.generation import GENERATION_FILE
from berth.checkpoints.weights import INDEX_FILE, SINGLE_FILE, list_tensors, shard_names
from berth.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
_OPTIONAL_FILES = (GENERATION_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE)


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: hub.Repository | None = None

    def complete(self) -> None:
        """Downloads whatever is missing, and checks that the weights are whole."""
        if repository := self.repository:
            # Weights last, so that a cache which has them has everything.
            repository.require(TOKENIZER_FILE)
            for name in _OPTIONAL_FILES:
                repository.fetch(name)
            if not repository.fetch(SINGLE_FILE):
                repository.fetch(INDEX_FILE)
                for name in shard_names(self.folder):
                    repository.require(name)
        elif not (self.folder / TOKENIZER_FILE).is_file():
            raise InputError(
                f"{self.folder} has no {TOKENIZER_FILE}. Loading its tokenizer with transformers "
                "and calling save_pretrained writes one."
            )
        list_tensors(self.folder)


def locate(model: str) -> Source:
    """Finds the model's config.json, and downloads nothing more."""
    path = Path(model).expanduser()
    try:
        is_folder, exists = bool(model) and path.is_dir(), bool(model) and path.exists()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if is_folder:
        if not (path / CONFIG_FILE).exists():
            raise InputError(f"{path} has no {CONFIG_FILE}. Name the folder that holds the model.")
        return Source(path.resolve())
    if model.lower().endswith(".gguf") or (":" in model and "://" not in model):
        raise InputError(
            f"{model} looks like a GGUF model, which the built-in engine does not read. "
            "Name the model's safetensors repository or folder."
        )
    if exists:
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if not hub.is_repository_id(model):
        raise InputError(
            f"There is no folder {model!r}, and it is not a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    repository = hub.Repository(model)
    return Source(repository.require(CONFIG_FILE).parent, repository)
