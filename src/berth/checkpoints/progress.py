"""Download progress for when standard error is not a terminal, and the hub library draws no bar."""

import logging
import sys
from typing import Any, NoReturn

from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
from tqdm import tqdm

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A tqdm bar that logs a line at intervals instead of redrawing itself."""

    def __init__(self, **options: Any) -> None:
        options.update(
            desc=options.get("desc", "").rpartition("/")[2],
            bar_format="Downloading {desc}: {n_fmt} of {total_fmt}{unit}",
            mininterval=_LOG_INTERVAL_SECONDS,
            disable=are_progress_bars_disabled(),
            leave=False,
            position=0,
        )
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes a message only to erase the bar.
            logger.info("%s", str(self))


def choose_progress_class() -> "type[tqdm[NoReturn]] | None":
    """Return the `tqdm_class` for the hub library: None, for its own bar, on a terminal."""
    return None if sys.stderr.isatty() else LoggedProgress
