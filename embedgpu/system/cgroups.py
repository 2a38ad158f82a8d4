"""The limits that Linux's control groups, version 1 or 2, set on this process: those of a container or a Slurm job."""

import contextlib
import functools
import os
import re
from pathlib import Path, PurePosixPath

_OWN_PROC = Path("/proc/self")
# For each version: the file of the limit, the file of the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_NO_LIMIT = 1 << 62  # Version 1 writes a number above this where version 2 writes "max".


@functools.cache
def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of the visible groups around it, whose limits all apply."""
    try:
        memberships, mounts = (os.fsdecode((_OWN_PROC / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    places = {
        name: place for names, place in re.findall(r"^\d+:(.*?):(.*)", memberships, re.M) for name in names.split(",")
    }
    folders = []
    for root, mount, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts, re.M):
        if kind == "cgroup2" or controller in options.split(","):
            place = PurePosixPath(places.get("" if kind == "cgroup2" else controller, root))
            # A container sees only the part of the hierarchy that lies under `root`.
            inner = place.relative_to(root) if place.is_relative_to(root) else PurePosixPath()
            folders += [Path(mount, each) for each in (inner, *inner.parents)]
    return folders


def memory_left() -> int | None:
    """The bytes that the tightest limit still allows. Cached files count as free, since the kernel drops them."""
    amounts = []
    for group in _groups("memory"):
        for limit_name, usage_name, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((group / limit_name).read_text())) < _NO_LIMIT:
                    amounts.append(limit)  # Some sandboxes show no usage.
                    cached = re.findall(
                        rf"^{prefix}(?:in)?active_file (\d+)", (group / "memory.stat").read_text(), re.M
                    )
                    amounts.append(max(0, limit - int((group / usage_name).read_text()) + sum(map(int, cached))))
    return min(amounts, default=None)


@functools.cache
def cpu_quota() -> float | None:
    """How many cores' worth of time the tightest quota gives."""
    quotas = []
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)
