"""Finds which parts of the built-in engine are installed: its C kernels, and PyTorch."""

import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from berth.engines.base.install import EngineInstall, InstallFinder
from berth.hardware.inventory import VENDOR_BACKENDS, Inventory, normalize_backend
from berth.utils import sysfs

# The optional components, for `EngineInstall.missing_components`.
KERNELS, TORCH = "kernels", "torch"
_KERNELS_FOLDER = Path(__file__).parents[2] / "inference/executors/cpu"
_TORCH_INDEX = " --index-url https://download.pytorch.org/whl"
_TORCH_PIP_OPTIONS = {"cuda": "", "rocm": f"{_TORCH_INDEX}/rocm6.4", "xpu": f"{_TORCH_INDEX}/xpu"}


class BuiltinFinder(InstallFinder):
    """Reports one installation for the CPU, and one for the GPUs that PyTorch was built for."""

    def inspect(
        self, programs: Sequence[Path], inventory: Inventory, environ: Mapping[str, str]
    ) -> tuple[list[EngineInstall], list[str]]:
        # Importing PyTorch takes seconds, so its version.py is read as text.
        spec, torch_version = find_spec("torch"), ""
        if spec and spec.origin:
            torch_version = sysfs.read_text(Path(spec.origin).with_name("version.py"))
        backends = ["cpu"]
        if torch_version and sys.platform == "darwin":
            backends.append("metal")
        elif match := re.search(r"(?m)^(hip|cuda|xpu)\b[^=\n]*= *['\"]", torch_version):
            backends.append(normalize_backend(match[1]))
        has_kernels = any((_KERNELS_FOLDER / f"_kernels{s}").exists() for s in EXTENSION_SUFFIXES)
        components = {KERNELS: has_kernels, TORCH: bool(torch_version)}
        missing = tuple(name for name, is_present in components.items() if not is_present)
        installs = [
            EngineInstall("builtin", sys.executable, (backend,), missing_components=missing)
            for backend in backends
        ]
        return installs, []

    def assume(self, inventory: Inventory) -> list[EngineInstall]:
        backends = ("cpu", *VENDOR_BACKENDS.values())
        return [EngineInstall("builtin", sys.executable, (b,), assumed=True) for b in backends]

    def runs_on_cpu(self, install: EngineInstall) -> bool:
        return "cpu" in install.backends and set(install.missing_components) != {KERNELS, TORCH}

    def install_advice(self, backend: str) -> str:
        """Say how to install PyTorch. pip replaces a build for another device only if forced."""
        if backend in ("cpu", "metal"):
            return "Run `pip install torch` in Berth's environment"
        if backend not in _TORCH_PIP_OPTIONS:
            return f"PyTorch has no build for {backend}"
        command = f"pip install --force-reinstall torch{_TORCH_PIP_OPTIONS[backend]}"
        return f"Run `{command}` in Berth's environment"
