"""Large downloads that go on from where they stopped.

huggingface_hub throws a partial file away. This leaves the finished one where that library looks
before it downloads, so the cache's layout stays the library's own business.
"""

import hashlib
import re
import shutil
from pathlib import Path

from berth.errors import BerthError
from berth.utils.units import format_size


def fetch_blob(url: str, blobs: Path, title: str) -> None:
    from filelock import FileLock
    from huggingface_hub import get_hf_file_metadata
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from berth.checkpoints.progress import progress_class

    about = get_hf_file_metadata(url)
    digest, size_bytes = about.etag or "", about.size
    # Without a checksum, two parts could not be trusted to belong together.
    if not size_bytes or not re.fullmatch("[0-9a-f]{64}", digest):
        return
    blobs.mkdir(parents=True, exist_ok=True)
    blob, partial = blobs / digest, blobs / f"{digest}.berth.incomplete"
    with FileLock(blobs / f".{digest}.lock"):
        if blob.exists():
            return
        with partial.open("ab") as file:
            have_bytes, free_bytes = file.tell(), shutil.disk_usage(blobs).free
            if size_bytes - have_bytes > free_bytes:
                needed, free = format_size(size_bytes - have_bytes), format_size(free_bytes)
                raise BerthError(f"it needs {needed} more, and {blobs} has {free} free")
            if have_bytes < size_bytes:
                http_get(
                    url,
                    file,
                    resume_size=have_bytes,
                    headers=build_hf_headers(),
                    expected_size=size_bytes,
                    displayed_filename=title,
                    tqdm_class=progress_class(),
                )
        with partial.open("rb") as whole:
            if hashlib.file_digest(whole, "sha256").hexdigest() != digest:
                partial.unlink()
                raise BerthError("its checksum was wrong, so it has been deleted")
        partial.replace(blob)
