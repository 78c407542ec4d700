"""Berth as a Ray Serve application, built from Ray Serve LLM's configs or from Berth's own.

Every vLLM that is installed beside Berth imports this package, for `vllm_plugin`. So it must stay
cheap to import, and its public names are loaded on first use.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from berth.errors import InputError

if TYPE_CHECKING:
    from berth.ray.builders import build_app, build_openai_app
    from berth.ray.configs import LLMConfig, ModelLoadingConfig

__all__ = ["LLMConfig", "ModelLoadingConfig", "build_app", "build_openai_app"]


def require_ray() -> None:
    """Check that Ray Serve is installed. Call this before importing a module that needs it."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It logs SIGTERM as a crash.
    if not find_spec("ray") or not find_spec("ray.serve"):
        raise InputError("Ray is not installed. In Berth's folder, run: pip install '.[ray]'")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "builders" if name.startswith("build") else "configs"
    return getattr(import_module(f"{__name__}.{module}"), name)
