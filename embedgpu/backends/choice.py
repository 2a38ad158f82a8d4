"""Choosing the device for a job."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from embedgpu.errors import DeviceError, ResourceError
from embedgpu.settings import Flags, Settings

if TYPE_CHECKING:
    from embedgpu.backends.base import Backend

R = TypeVar("R")
log = logging.getLogger("embedgpu")
GPU_START_SECONDS = 0.6  # What using a GPU adds to a command: importing CuPy, a context, and ending it.
_LIKELY_GPU_WORK = 5e10  # Bytes of text x epochs x dim.


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def anticipate_gpu(flags: Flags) -> None:
    """If the job will probably use a GPU, start CUDA now, while Python imports and reads."""
    likely = flags.device.startswith("gpu")
    if flags.device == "auto" and flags.train_file:
        with contextlib.suppress(OSError, ValueError):
            likely = Path(flags.train_file).stat().st_size * flags.epoch * flags.dim > _LIKELY_GPU_WORK
    if likely:
        from embedgpu.backends.gpu.driver import start_context_in_background

        start_context_in_background(gpu_index(flags.device))


def open_backend(device: str, threads: int) -> Backend:
    if device == "cpu":
        from embedgpu.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    from embedgpu.backends.gpu.backend import GpuBackend

    return GpuBackend(gpu_index(device))


def require_device(settings: Settings) -> None:
    """Fail before any work if the GPU was asked for and cannot be used."""
    if settings.device.startswith("gpu"):
        open_backend(settings.device, settings.thread)


def interactive_backend(settings: Settings) -> Backend:
    """For queries that come a few at a time, where `auto` means the CPU."""
    return open_backend("cpu" if settings.device == "auto" else settings.device, settings.thread)


def on_best_device(settings: Settings, cpu_seconds: float, work: Callable[[Backend], R]) -> R:
    """Run `work` where `-device` says. `cpu_seconds` estimates the whole job on the CPU.

    For `auto`, `work` may be tried on the GPU and then again on the CPU.
    """
    if settings.device != "auto":
        return work(open_backend(settings.device, settings.thread))
    estimate = f"about {cpu_seconds:.1f} s on the CPU" if cpu_seconds >= 0.05 else "a moment on the CPU"
    if cpu_seconds < GPU_START_SECONDS:
        reason = f"the job takes {estimate}, less than starting a GPU"
    else:
        try:
            backend = open_backend("gpu", settings.thread)
            result = work(backend)
        except (DeviceError, ResourceError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
        else:
            log.info(f"using {backend.name}: the job would take {estimate}")
            return result
    log.info(f"using the CPU: {reason}")
    return work(open_backend("cpu", settings.thread))
