"""`embedgpu doctor`: what works on this machine. Its trial runs also fill the caches."""

import importlib.metadata
import platform
from pathlib import Path

import embedgpu
from embedgpu.backends.choice import gpu_index
from embedgpu.backends.gpu import device, failures
from embedgpu.backends.gpu.compiler import kernel_cache_folder
from embedgpu.backends.gpu.driver import driver_cuda_version
from embedgpu.cli.compiling import trial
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


def _check_gpu(index: int) -> None:
    version = driver_cuda_version()
    _row("Driver", f"supports CUDA {failures.cuda_release(version)}" if version else "not found")
    wheels = failures.cupy_distributions()
    _row("CuPy", ", ".join(f"{name} {release}" for name, release in wheels.items()) or "not installed")
    _row("NVRTC", _nvrtc())
    _row("Kernel cache", _cache(kernel_cache_folder()))
    gpu = device.open_gpu(index)
    with gpu.active():
        _row(
            f"GPU {index}",
            f"{gpu.name}, compute capability {gpu.capability / 10}, {format_size(gpu.free_memory())} free",
        )
    _row("Test launch", trial(f"gpu:{index}"))


def run_doctor(arguments: Arguments) -> None:
    wanted = arguments.given.get("device", "auto")
    _row("embedgpu", f"{embedgpu.__version__} on Python {platform.python_version()}, {platform.platform()}")
    _row("Libraries", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba")))
    _row("CPU cache", _cache(numba_cache_folder()))
    _row("CPU", f"{available_cores()} cores, {trial('cpu')}")
    if wanted == "cpu":
        return
    try:
        _check_gpu(gpu_index(wanted))
    except (DeviceError, ResourceError) as error:
        _row("Test launch", f"failed. {error}")
        if wanted != "auto":
            raise
        say("\n-device auto will use the CPU.")
