"""Berth as a Ray Serve application, built from Ray Serve LLM's configs or from Berth's own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from berth.ray.builders import build_app, build_openai_app
    from berth.ray.configs import LLMConfig, ModelLoadingConfig

__all__ = ["LLMConfig", "ModelLoadingConfig", "build_app", "build_openai_app"]


def __getattr__(name: str) -> Any:
    """Late, because every vLLM installed beside Berth imports this package for its plugin."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "builders" if name.startswith("build") else "configs"
    return getattr(import_module(f"{__name__}.{module}"), name)
