"""Tensors from a checkpoint, checked against the shapes that its config implies."""

import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from berth.checkpoints.safetensors_files import list_tensors
from berth.errors import InputError

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# How a model's tensors are named inside a larger one, or by an older library.
_RENAMINGS = (
    (r"^(language_model|bert|roberta)\.", ""),
    (r"^model\.language_model\.", "model."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


def _usual_name(name: str) -> str:
    for pattern, usual in _RENAMINGS:
        name = re.sub(pattern, usual, name)
    return name


class WeightReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors = list_tensors(folder)
        self._stored_names = {_usual_name(name): name for name in self._tensors}
        # A model saved without its head has no "model." in its names.
        self._headless = not any(name.startswith("model.") for name in self._stored_names)

    def tied_name(self, names: tuple[str, str], *shape: int) -> str | None:
        first, second = (f"{name}.weight" for name in names)
        if self._stored_name(second) not in self._tensors:
            return names[0]
        if self._stored_name(first) not in self._tensors:
            return names[1]
        return (
            names[0]
            if np.array_equal(self.read(first, *shape), self.read(second, *shape))
            else None
        )

    def _stored_name(self, name: str) -> str:
        name = name.removeprefix("model.") if self._headless else name
        return self._stored_names.get(name, name)

    def _check(self, name: str, *shape: int) -> None:
        entry = self._tensors.get(name)
        if entry is None:
            problem = f"has no tensor {name}"
        elif entry.dtype not in _FLOAT_TYPES:
            problem = f"stores {name} as {entry.dtype}, not as 16- or 32-bit floats"
        elif entry.shape != shape:
            problem = f"has {name} of shape {list(entry.shape)}, not {list(shape)}"
        else:
            return
        raise InputError(
            f"{self.folder} {problem}. Check that its weights and config.json belong to the same "
            "unquantised model."
        )

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        name = self._stored_name(name)
        self._check(name, *shape)
        # Opened for each tensor: a mapping that stayed would count as resident memory.
        with safe_open(self._tensors[name].path, framework="numpy") as file:
            tensor: NDArray[Any] = file.get_tensor(name)
        return tensor

    def not_finite(self, name: str) -> InputError:
        return InputError(f"{name} in {self.folder} holds NaN or infinity. Replace the checkpoint.")
