"""Refusing a job that cannot fit before it starts."""

import contextlib
import ctypes
import os
import platform
import re
from pathlib import Path

from embedgpu.errors import ResourceError
from embedgpu.system import cgroups

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def host_memory_limit() -> int | None:
    """The most bytes this process could still get, or None where the system does not tell."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError):
        kilobytes = re.findall(r"(?:MemAvailable|SwapFree): *(\d+)", Path("/proc/meminfo").read_text())
        if kilobytes:
            limits = [1024 * sum(map(int, kilobytes))]
    if (left := cgroups.memory_left()) is not None:
        limits.append(left)
    with contextlib.suppress(ImportError):
        import resource

        soft_limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
        limits += soft_limits - {resource.RLIM_INFINITY}
    return min(limits, default=None)


def require_memory(needed: int, available: int | None, what: str, where: str, remedy: str) -> None:
    if available is not None and needed > available:
        raise ResourceError(
            f"{what} needs {format_size(needed)}, but {where} has {format_size(available)} free. {remedy}"
        )


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks of some megabytes, in one heap for all threads.

    The codecs allocate one for each call. Mapping and unmapping those takes up to a tenth of a job, and holds the GIL.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_MMAP_THRESHOLD, 1 << 25)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
