"""The adapter of every engine.

To add an engine, write the package `berth.engines.NAME` with an `ADAPTER` in its `adapter` module,
and add NAME to `ENGINE_NAMES`. That list is in `config` because it also defines `--engine`.
"""

from importlib import import_module

from berth.config.settings import ENGINE_NAMES
from berth.engines.base import EngineAdapter

ADAPTERS: dict[str, EngineAdapter] = {
    name: import_module(f"berth.engines.{name}.adapter").ADAPTER for name in ENGINE_NAMES
}
