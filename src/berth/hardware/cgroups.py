"""The CPU and memory limits of Linux control groups, v1 and v2, nested or not."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path) -> float | None:
    """The tightest quota in cores, or None. `root` is the file system's root."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom_bytes(root: Path) -> int | None:
    """What can still be allocated under the tightest limit, or None."""
    headrooms = []
    for group in _groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if not (limit and usage and limit[0].isdigit()):
            continue
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # Usage counts the file cache, which the kernel gives back on demand.
        reclaimable = sum(
            int(stat.get(f"total_{name}", stat.get(name, "0")))
            for name in ("inactive_file", "active_file")
        )
        headrooms.append(max(0, int(limit[0]) - int(usage[0]) + reclaimable))
    return min(headrooms, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. Inside a container only the last may exist."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
