"""Which safetensors file holds which tensor."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from berth.checkpoints.files import damaged, read_json
from berth.errors import InputError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class TensorEntry:
    path: Path
    dtype: str
    shape: tuple[int, ...]


def shard_names(folder: Path) -> list[str]:
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index, "it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise damaged(index, f"{name!r} is not the name of a file beside it")
    return sorted(set(weight_map.values()))


def list_tensors(folder: Path) -> dict[str, TensorEntry]:
    """Reads the headers only. The library checks each against its file's length."""
    tensors = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.is_file():
            raise InputError(
                f"{path} is missing. Berth needs all of a model's weights, as safetensors; "
                "transformers' save_pretrained converts .bin files."
            )
        try:
            with safe_open(path, framework="numpy") as file:
                for tensor in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(tensor)
                    tensors[tensor] = TensorEntry(path, header.get_dtype(), (*header.get_shape(),))
        except (SafetensorError, OSError) as error:
            if _is_lfs_pointer(path):
                raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from error
            raise damaged(path, error) from error
    return tensors


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(32).startswith(b"version https://git-lfs")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
