"""The CPU and memory limits of Linux control groups, v1 and v2, nested or not."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from berth.hardware import sysfs


def cpu_quota(root: Path) -> float | None:
    """The tightest quota in cores, or None. `root` is the file system's root."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = sysfs.read_text(group / "cpu.max").split() or [
            sysfs.read_text(group / "cpu.cfs_quota_us"),
            sysfs.read_text(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and what can still be allocated under it."""
    for group in _groups(root, "memory"):
        limit = sysfs.read_int(group / "memory.max") or sysfs.read_int(
            group / "memory.limit_in_bytes"
        )
        if not limit:
            continue
        usage = sysfs.read_int(group / "memory.current") or sysfs.read_int(
            group / "memory.usage_in_bytes"
        )
        stat = sysfs.read_table(group / "memory.stat")
        # Usage counts the file cache, which the kernel gives back on demand.
        reclaimable = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("inactive_file", "active_file")
        )
        yield limit, max(0, limit - (usage or 0) + reclaimable)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. Inside a container only the last may exist."""
    for line in sysfs.read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder
