"""Places the kernels' threads on cores, and the weights on NUMA nodes.

The planner has already confined the process to its share of the CPUs. This works within that
affinity mask, and does nothing on a machine with one L3 cache and one kind of core.
"""

import logging
import mmap
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from berth.errors import InputError
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import map_anonymous
from berth.utils.cpu_topology import Core, read_cores, read_node_cpus
from berth.utils.units import pluralize

logger = logging.getLogger(__name__)

_HUGE_PAGE_BYTES = 2**21  # nodes take turns in units of this, so that the pages can stay huge
_weight_nodes: list[set[int]] = []  # Like the thread pool, this belongs to the whole process.


def start_threads(threads: int) -> None:
    """Start the thread pool, and choose the NUMA nodes for the weights that are loaded next."""
    _kernels.set_threads(threads)
    cores = read_cores() if _is_enabled() else []
    _weight_nodes[:] = choose_weight_nodes(cores, threads, len(read_node_cpus()))
    # Thread 0 is whichever runs the step. The system gives it the core that the workers leave.
    for thread, cpus in list(enumerate(choose_thread_cpus(cores, threads)))[1:]:
        mask = sum(1 << cpu for cpu in cpus)
        try:
            _kernels.bind_thread(thread, mask.to_bytes(max(cpus) // 8 + 1, "little"))
        except OSError as error:
            logger.warning("The threads cannot be bound to cores (%s).", error.strerror)
            break


def choose_thread_cpus(cores: Sequence[Core], threads: int) -> list[set[int]]:
    """Return the CPUs that each thread may run on, or an empty list if any will do.

    With a thread for every fast core, each stays among the cores of one L3 cache, so that neighbors
    in the pool share a cache. A single core would be too strict: a thread could not move aside for
    the gateway. With fewer threads, other processes may have the other cores, and only the system
    knows which are idle.
    """
    fast = [core for core in cores if not core.is_slow]
    if threads > len(fast):
        return []
    by_cache: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for core in fast:
        by_cache[core.node, core.l3_cache].update(core.cpus)
    if threads == len(fast) and len(by_cache) > 1:
        return [by_cache[core.node, core.l3_cache] for core in fast]
    return [set().union(*by_cache.values())] * threads if len(fast) < len(cores) else []


def choose_weight_nodes(cores: Sequence[Core], threads: int, num_nodes: int) -> list[set[int]]:
    """Return the CPUs of each NUMA node that should hold a share of the weights.

    The list is empty if the weights may stay wherever they are: when the machine has one node, or
    when so few threads run that the system may gather them on any node.
    """
    by_node: defaultdict[int, list[Core]] = defaultdict(list)
    for core in cores:
        by_node[core.node].append(core)
    if num_nodes < 2 or (len(by_node) > 1 and threads <= max(map(len, by_node.values()))):
        return []
    return [{cpu for core in own for cpu in core.cpus} for own in by_node.values()]


def allocate_weights(size_bytes: int, source: mmap.mmap | None = None) -> mmap.mmap:
    """Allocate memory that is interleaved over the chosen nodes, and copy any `source` into it.

    Linux puts a page on the node of the thread that first writes it. That needs no privilege,
    unlike `mbind`, which containers often forbid.
    """
    mapping = map_anonymous(size_bytes, "MADV_HUGEPAGE")
    target = np.frombuffer(mapping, np.uint8)
    first_page = -(target.ctypes.data % _HUGE_PAGE_BYTES)
    starts = range(first_page, size_bytes, _HUGE_PAGE_BYTES)

    def write_share(index: int) -> None:
        os.sched_setaffinity(0, _weight_nodes[index])  # This affects only the calling thread.
        for start in starts[index :: len(_weight_nodes)]:
            page = slice(max(start, 0), start + _HUGE_PAGE_BYTES)
            target[page] = 0 if source is None else np.frombuffer(source, np.uint8)[page]

    if _weight_nodes:
        with ThreadPoolExecutor(len(_weight_nodes)) as pool:
            list(pool.map(write_share, range(len(_weight_nodes))))
    return mapping


def place_weights(file_mapping: mmap.mmap) -> mmap.mmap:
    """Return a file's weights on the chosen nodes. The page cache has one copy, on any node."""
    if not _weight_nodes:
        return file_mapping
    logger.info("Copying the weights to %s.", pluralize(len(_weight_nodes), "NUMA node"))
    return allocate_weights(len(file_mapping), file_mapping)


def _is_enabled() -> bool:
    setting = os.environ.get("BERTH_CPU_PLACEMENT", "").lower() or "auto"
    if setting not in ("auto", "off"):
        raise InputError(f"BERTH_CPU_PLACEMENT is {setting!r}. Set it to auto or off.")
    return setting == "auto"
