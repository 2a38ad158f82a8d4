"""Choosing the device for a job."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from embedgpu.config.settings import SPECS, Settings
from embedgpu.errors import DeviceError, ResourceError
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase
from embedgpu.text.input_files import least_text_size

if TYPE_CHECKING:
    from embedgpu.backends.base import Backend
    from embedgpu.core.corpus import Corpus
    from embedgpu.core.dictionary import Dictionary
    from embedgpu.text.source import Source

R = TypeVar("R")
log = logging.getLogger("embedgpu")
GPU_START_SECONDS = 0.6  # What using a GPU adds to a command: importing CuPy, a context, and ending it.
_LIKELY_GPU_WORK = 3e10  # Bytes of text x epochs x dim. In short lines, about GPU_START_SECONDS on 16 cores.
_GPU_READS_FROM = 1 << 22  # Bytes for each thread. The host is done with fewer as soon.


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _is_likely_on_gpu(device: str, work: float) -> bool:
    return work > _LIKELY_GPU_WORK if device == "auto" else device.startswith("gpu")


def anticipate_gpu(device: str, text: FilePath | None, work_per_byte: float) -> None:
    """If the work on a text will probably use a GPU, start CUDA now, while Python imports and reads."""
    size = least_text_size(text) if device == "auto" and text else 0
    if _is_likely_on_gpu(device, size * work_per_byte):
        from embedgpu.backends.gpu.driver import start_context_in_background

        start_context_in_background(gpu_index(device))


def open_backend(device: str, threads: int, turn: int = 0) -> Backend:
    """The processes on a host take the GPUs in turn, unless `device` names one."""
    if device == "cpu":
        from embedgpu.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    from embedgpu.backends.gpu.backend import GpuBackend
    from embedgpu.backends.gpu.device import count_gpus

    return GpuBackend(turn % count_gpus() if turn and device == "gpu" else gpu_index(device))


def read_on_gpu(source: Source | None, settings: Settings) -> tuple[Dictionary, Corpus] | None:
    """A large text that a GPU will train on. With None the host reads it, to the same result."""
    if not source or settings.device == "cpu":
        return None
    size, work_per_byte = source.text_size, settings.traits.cost_per_byte * settings.epoch * settings.dim
    if size < _GPU_READS_FROM * usable_threads(settings.thread):
        return None
    if not _is_likely_on_gpu(settings.device, size * work_per_byte):
        return None
    from embedgpu.backends.gpu.corpus import Unsuited, read_training_data
    from embedgpu.backends.gpu.device import open_gpu

    try:
        with phase("reading"):
            return read_training_data(open_gpu(gpu_index(settings.device)), source, settings)
    except (Unsuited, DeviceError, ResourceError) as error:
        log.debug(f"the host reads the text: {error}")
        return None


def require_device(settings: Settings, turn: int = 0) -> None:
    """Fail before any work if the GPU was asked for and cannot be used."""
    if settings.device.startswith("gpu"):
        open_backend(settings.device, settings.thread, turn)


def has_gpu(settings: Settings, turn: int = 0, *, announce: bool = False) -> bool:
    """Whether a long job would run on one. A job of many runs announces that here, once for them all."""
    return Backends(settings, announce, turn).run(None, math.inf, lambda backend: backend.device != "cpu")


class Backends:
    """Backends that are opened once, and the rule of `auto`."""

    def __init__(self, settings: Settings, announce: bool = False, turn: int = 0) -> None:
        self._settings, self._turn, self._lock = settings, turn, threading.Lock()
        self._open: dict[str, Backend] = {}
        self._level = logging.INFO if announce else logging.DEBUG
        self._gpu_problem = self._announced = ""

    def resolve(self, device: str | None) -> str:
        return self._settings.device if device is None else SPECS["device"].check(device)

    def _get(self, device: str) -> Backend:
        with self._lock:
            if device not in self._open:
                self._open[device] = open_backend(device, self._settings.thread, self._turn)
            return self._open[device]

    def run(self, device: str | None, cpu_seconds: float, work: Callable[[Backend], R]) -> R:
        """Run `work` on `device`, by default the settings'. `cpu_seconds` estimates the whole job on the CPU.

        For `auto`, `work` may be tried on the GPU and then again on the CPU.
        """
        if (device := self.resolve(device)) != "auto":
            return work(self._get(device))
        estimate = f"about {cpu_seconds:.1f} s on the CPU" if cpu_seconds >= 0.05 else "a moment on the CPU"
        if cpu_seconds < GPU_START_SECONDS:
            reason = f"the job takes {estimate}, less than starting a GPU"
        elif not (reason := self._gpu_problem):
            try:
                backend = self._get("gpu")
                result = work(backend)
            except (DeviceError, ResourceError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                self._gpu_problem = reason if isinstance(error, DeviceError) else ""  # A smaller job may fit.
            else:
                is_estimated = math.isfinite(cpu_seconds)
                self._announce(backend.name, f"the job would take {estimate}" if is_estimated else "the job is long")
                return result
        self._announce("the CPU", reason)
        return work(self._get("cpu"))

    def _announce(self, name: str, reason: str) -> None:
        """Once for all the parts of a job, unless it moves."""
        if name != self._announced:
            self._announced = name
            log.log(self._level, f"using {name}: {reason}")
