"""Packs a model's matrices, and keeps them in a file that later starts and other replicas map."""

import contextlib
import errno
import logging
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from berth.checkpoints import converted, converted_file
from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.converted import ConvertedCopy
from berth.checkpoints.converted_file import ALIGN_BYTES, Extent
from berth.inference.executors.cpu import packing
from berth.inference.executors.cpu.memory import advise
from berth.inference.executors.cpu.placement import allocate_weights, place_weights
from berth.utils.units import format_size

logger = logging.getLogger(__name__)

_FORMAT = 6  # raise this whenever a label or a tensor's transform changes
_WRITE_BYTES = 16 * 2**20  # large writes let the page cache use large pages


class PackRequest(Protocol):
    """An array of bytes that can be made from the checkpoint. Equal requests share one array."""

    @property
    def label(self) -> str:
        """The key of the array in the file's index."""

    @property
    def size_bytes(self) -> int: ...

    def pack(self) -> Iterator[NDArray[Any]]:
        """Read the weights from the checkpoint, and yield the array in pieces."""


def load_packed_arrays(
    checkpoint: Checkpoint, requests: Sequence[PackRequest], precision: str
) -> list[NDArray[Any]]:
    """Return each request's bytes, from the cache file if there can be one."""
    return _load_from_cache(checkpoint, requests, precision) or _pack_in_memory(requests)


def _pack(requests: Sequence[PackRequest]) -> converted_file.Arrays:
    for request in dict.fromkeys(requests):  # tied layers make equal requests
        yield request.label, (piece.data for piece in request.pack())


def _count_bytes(requests: Sequence[PackRequest]) -> int:
    return sum(request.size_bytes + ALIGN_BYTES for request in set(requests))


def _view_arrays(
    mapping: mmap.mmap, extents: Mapping[str, Extent], requests: Sequence[PackRequest]
) -> list[NDArray[Any]]:
    return [np.ndarray(r.size_bytes, np.uint8, mapping, extents[r.label].offset) for r in requests]


def _pack_in_memory(requests: Sequence[PackRequest]) -> list[NDArray[Any]]:
    mapping = allocate_weights(_count_bytes(requests))
    return _view_arrays(mapping, converted_file.write_arrays(mapping, _pack(requests)), requests)


def _load_from_cache(
    checkpoint: Checkpoint, requests: Sequence[PackRequest], precision: str
) -> list[NDArray[Any]] | None:
    """Map the cache file, writing it first if need be. Return None if there can be no file."""
    if not converted.is_cache_enabled():
        return None
    copy = ConvertedCopy.locate(checkpoint.path, precision, _list_dependencies(checkpoint))
    if arrays := _map_if_valid(copy.path, requests):
        return arrays
    try:
        copy.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.lock_path):
            with contextlib.suppress(OSError, ValueError):  # another replica may have written it
                return _map_file(copy.path, requests)
            converted.remove_stale_files(copy, checkpoint.path)
            _check_free_space(copy.path.parent, _count_bytes(requests))
            form = "the CPU kernels' layout" if precision in ("stored", "mixed") else precision
            logger.info("Converting the weights to %s, and saving them in %s.", form, copy.path)
            _write_file(copy, checkpoint.path.resolve(), requests)
            return _map_if_valid(copy.path, requests)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        logger.warning(
            "The converted weights cannot be saved as %s (%s), so every start converts them again. "
            "%s BERTH_WEIGHT_CACHE to another folder, or to off.",
            copy.path,
            error.strerror,
            "Free some space there, or set" if is_full else "Set",
        )
        return None


def _map_if_valid(path: Path, requests: Sequence[PackRequest]) -> list[NDArray[Any]] | None:
    try:
        return _map_file(path, requests)
    except ValueError as error:
        logger.warning("%s cannot be used, because %s. It will be replaced.", path, error)
    except OSError:  # there is no file yet, or the attempt to write one will report the cause
        pass
    return None


def _map_file(path: Path, requests: Sequence[PackRequest]) -> list[NDArray[Any]]:
    """Map every requested array. Raises OSError, or ValueError with a clause about the file."""
    with path.open("rb") as file:
        extents = converted_file.read_extents(file)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for request in requests:
        if request.label not in extents or extents[request.label].size_bytes != request.size_bytes:
            raise ValueError("it lacks an array that the model needs")
    advise(mapping, "MADV_HUGEPAGE")
    converted_file.verify_arrays(mapping, extents)
    return _view_arrays(place_weights(mapping), extents, requests)


def _check_free_space(folder: Path, size_bytes: int) -> None:
    """Raise the error that writing would end with, before it fills the disk for other programs."""
    if (free_bytes := shutil.disk_usage(folder).free) < size_bytes:
        sizes = f"they take {format_size(size_bytes)}, and {format_size(free_bytes)} is free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {sizes}")


def _write_file(copy: ConvertedCopy, source: Path, requests: Sequence[PackRequest]) -> None:
    """Write a partial file and then rename it, so that no reader sees an incomplete one."""
    try:
        with copy.partial_path.open("wb", buffering=_WRITE_BYTES) as file:
            converted_file.write_file(file, source, _pack(requests))
            file.flush()
            os.fsync(file.fileno())
        copy.partial_path.replace(copy.path)
    finally:
        copy.partial_path.unlink(missing_ok=True)


def _list_dependencies(checkpoint: Checkpoint) -> tuple[object, ...]:
    """List all that the file depends on. A packed sample detects a change in the C layout."""
    stats = [path.stat() for path in checkpoint.weight_files()]
    file_versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return _FORMAT, version("berth"), packing.sample_layouts(), file_versions
