"""Accepts the executors' former constructor arguments until their callers use `factory`."""

from typing import Any

from berth.checkpoints.store import open_checkpoint
from berth.inference.executors.config import ExecutorConfig


def accept_folder(init: Any) -> Any:
    def wrapped(self: Any, source: Any, config: Any, **old: Any) -> None:
        if old:
            source, rows = open_checkpoint(source), old.get("step_rows", old.get("rows", 1))
            where = (old.get("device", "cpu"), old["precision"], old["threads"])
            sizes = (old.get("cache_blocks", 0), old.get("windows", 1))
            config = ExecutorConfig("", *where, old.get("context", rows), rows, *sizes)
        init(self, source, config)

    return wrapped
