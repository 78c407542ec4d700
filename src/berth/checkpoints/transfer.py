"""What huggingface_hub lacks: resumable downloads, reading a file's start, and logged progress.

This module imports that library, which is slow to load, so `hub` imports this module late.
"""

import hashlib
import io
import logging
import re
import shutil
import sys
from pathlib import Path
from typing import IO, Any, NoReturn

from filelock import FileLock
from huggingface_hub import get_hf_file_metadata, get_session
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    build_hf_headers,
    hf_raise_for_status,
)
from tqdm import tqdm

from berth.errors import BerthError
from berth.utils.units import MIB, format_size

logger = logging.getLogger(__name__)

_MIN_RANGE_BYTES = 64 * 1024
_MAX_RANGE_BYTES = 4 * MIB
_TIMEOUT_SECONDS = 20
_LOG_INTERVAL_SECONDS = 10


def download_blob(url: str, blobs_dir: Path, display_name: str) -> None:
    """Download a file into `blobs_dir` under its SHA-256, resuming an earlier attempt.

    huggingface_hub discards a partial file when a download is interrupted. This keeps it, and
    leaves the finished blob where that library looks before downloading, so that the library still
    creates the snapshot and its links. It can be deleted once the library resumes downloads.

    It does nothing if the hub gives no checksum, since the parts could not then be verified to
    belong together. The message of a BerthError is a clause about the file.
    """
    metadata = get_hf_file_metadata(url)
    digest, size_bytes = metadata.etag or "", metadata.size
    if not size_bytes or not re.fullmatch("[0-9a-f]{64}", digest):
        return
    blobs_dir.mkdir(parents=True, exist_ok=True)
    blob, partial = blobs_dir / digest, blobs_dir / f"{digest}.berth.incomplete"
    with FileLock(blobs_dir / f".{digest}.lock"):
        if blob.exists():
            return
        with partial.open("ab") as file:
            missing_bytes, free_bytes = size_bytes - file.tell(), shutil.disk_usage(blobs_dir).free
            if missing_bytes > free_bytes:
                missing, free = format_size(missing_bytes), format_size(free_bytes)
                raise BerthError(f"it needs {missing} more, and {blobs_dir} has {free} free")
            if missing_bytes > 0:
                http_get(
                    url,
                    file,
                    resume_size=file.tell(),
                    headers=build_hf_headers(),
                    expected_size=size_bytes,
                    displayed_filename=display_name,
                    tqdm_class=choose_progress_class(),
                )
        with partial.open("rb") as downloaded:
            if hashlib.file_digest(downloaded, "sha256").hexdigest() != digest:
                partial.unlink()
                raise BerthError("its checksum was wrong, so it has been deleted")
        partial.replace(blob)


class _RangeReader(io.RawIOBase):
    """Fetches growing ranges, since a header may be a few kilobytes or many megabytes long."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._fetched_bytes = 0
        self._unread = memoryview(b"")
        self.size_bytes = 0
        self._fetch_next_range()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and self._fetched_bytes < self.size_bytes:
            self._fetch_next_range()
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def _fetch_next_range(self) -> None:
        start = self._fetched_bytes
        end = start + min(max(3 * start, _MIN_RANGE_BYTES), _MAX_RANGE_BYTES)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= build_hf_headers()
        request = get_session().stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS)
        with request as response:
            hf_raise_for_status(response)
            # If a mirror ignores the range and sends the whole file, the response is cut short.
            is_partial = response.status_code == 206
            total = response.headers.get("Content-Range" if is_partial else "Content-Length", "")
            if not (total := total.rpartition("/")[2]).isdigit():
                raise BerthError("the hub did not report the size of the file")
            position, data = start if is_partial else 0, bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : end - position]
                position += len(chunk)
                if position >= end and not is_partial:
                    break
        self.size_bytes, self._unread = int(total), memoryview(data)
        self._fetched_bytes += len(data)


def open_remote(url: str) -> tuple[IO[bytes], int]:
    """Return a stream of the file at `url`, and the size of the whole file in bytes.

    Only what is read is fetched. `HfFileSystem.open` cannot replace this: a mirror that ignores
    `Range` makes it load the whole file and return the wrong bytes.
    """
    reader = _RangeReader(url)
    return io.BufferedReader(reader), reader.size_bytes


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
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
    return None if sys.stderr.isatty() else _LoggedProgress
