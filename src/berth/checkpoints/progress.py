"""Download progress for logs, where the hub library draws no bar."""

import sys
from typing import Any, NoReturn

from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
from tqdm import tqdm

_LINE_SECONDS = 10


class LineProgress(tqdm):  # type: ignore[type-arg]
    """A whole line now and then, in place of a redrawn bar."""

    def __init__(self, **options: Any) -> None:
        options.update(
            desc=options.get("desc", "").rpartition("/")[2],
            bar_format="Downloading {desc}: {n_fmt} of {total_fmt}{unit}",
            mininterval=_LINE_SECONDS,
            disable=are_progress_bars_disabled(),
            leave=False,
            position=0,
        )
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # otherwise it is wiping the bar
            print(self, file=sys.stderr, flush=True)


def progress_class() -> "type[tqdm[NoReturn]] | None":
    return None if sys.stderr.isatty() else LineProgress
