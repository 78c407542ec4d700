"""The CPU and memory limits of Linux control groups, in v1 and v2, nested or not."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from berth.hardware.sysfs import read_int, read_table, read_text


def read_cpu_quota(root: Path) -> float | None:
    """Return the tightest CPU quota in cores, or None. `root` is the root of the file system."""
    quotas = []
    for group in _list_groups(root, "cpu"):
        v1_files = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        words = read_text(group / "cpu.max").split() or list(map(read_text, v1_files))
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def read_memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield each memory limit, and what can still be allocated under it, in bytes."""
    for group in _list_groups(root, "memory"):
        if limit := read_int(group / "memory.max") or read_int(group / "memory.limit_in_bytes"):
            usage = read_int(group / "memory.current") or read_int(group / "memory.usage_in_bytes")
            # The usage includes the page cache, which the kernel gives back on demand.
            stat, cache_keys = read_table(group / "memory.stat"), ("inactive_file", "active_file")
            cache_bytes = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in cache_keys)
            yield limit, max(0, limit - (usage or 0) + cache_bytes)


def _list_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's group and its ancestors. In a container, only the last may exist."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))
