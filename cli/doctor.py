"""`embedgpu doctor`: what works on this machine. Its trial runs also fill the caches."""

import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

import embedgpu
from embedgpu.backends.choice import gpu_index
from embedgpu.backends.gpu import device, failures
from embedgpu.backends.gpu.compiler import kernel_cache_folder
from embedgpu.backends.gpu.driver import driver_cuda_version
from embedgpu.cli.compiling import compiling_on_all_cores, trial
from embedgpu.cli.flags import Arguments
from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.console.streams import say
from embedgpu.errors import DeviceError, ResourceError
from embedgpu.system.caches import is_writable
from embedgpu.system.memory import format_size
from embedgpu.system.threads import available_cores


def _row(name: str, value: object) -> None:
    say(f"{name:14}{value}")


def _cache(folder: Path) -> str:
    return f"{folder} ({'writable' if is_writable(folder) else 'not writable'})"


def _nvrtc() -> str:
    try:
        return "{}.{}".format(*device.import_cupy().cuda.nvrtc.getVersion())
    except Exception:  # The test launch meets the same failure, and explains it.
        return "not found"


def _check_gpu(index: int) -> Iterator[tuple[str, object]]:
    version = driver_cuda_version()
    yield "Driver", f"supports CUDA {failures.cuda_release(version)}" if version else "not found"
    wheels = failures.cupy_distributions()
    yield "CuPy", ", ".join(f"{name} {release}" for name, release in wheels.items()) or "not installed"
    yield "NVRTC", _nvrtc()
    yield "Kernel cache", _cache(kernel_cache_folder())
    gpu = device.open_gpu(index)
    with gpu.active():
        free = format_size(gpu.free_memory())
    yield f"GPU {index}", f"{gpu.name}, compute capability {gpu.capability / 10}, {free} free"
    yield "Test launch", trial(f"gpu:{index}")


def run_doctor(arguments: Arguments) -> None:
    wanted = arguments.given.get("device", "auto")
    _row("embedgpu", f"{embedgpu.__version__} on Python {platform.python_version()}, {platform.platform()}")
    _row("Libraries", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba")))
    _row("CPU cache", _cache(numba_cache_folder()))
    gpu_rows, failure = [], None
    with compiling_on_all_cores():
        try:
            for row in _check_gpu(gpu_index(wanted)) if wanted != "cpu" else ():
                gpu_rows.append(row)
        except (DeviceError, ResourceError) as error:
            gpu_rows.append(("Test launch", f"failed. {error}"))
            failure = error
    _row("CPU", f"{available_cores()} cores, {trial('cpu')}")
    for row in gpu_rows:
        _row(*row)
    if failure and wanted != "auto":
        raise failure
    if failure:
        say("\n-device auto will use the CPU.")
