"""Resumable downloads of large files.

huggingface_hub discards a partial file when a download is interrupted. This module keeps it, and
leaves the finished blob where that library looks before downloading, so that the library still
creates the snapshot and its links. It can be deleted once the library resumes downloads.
"""

import hashlib
import re
import shutil
from pathlib import Path

from berth.errors import BerthError
from berth.utils.units import format_size


def download_blob(url: str, blobs_dir: Path, display_name: str) -> None:
    """Download a file into `blobs_dir` under its SHA-256, resuming an earlier attempt.

    It does nothing if the hub gives no checksum, since the parts could not then be verified to
    belong together. The message of a BerthError is a clause about the file.
    """
    from filelock import FileLock
    from huggingface_hub import get_hf_file_metadata
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from berth.checkpoints.progress import choose_progress_class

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
