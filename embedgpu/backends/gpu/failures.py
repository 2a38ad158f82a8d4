"""Turning CuPy's failures into a cause and a remedy."""

import contextlib
import importlib.metadata

from embedgpu.backends.gpu.driver import driver_cuda_version, suitable_extra

NO_DRIVER = "there is no NVIDIA driver. Install one: CUDA 12 needs version 525 or later, CUDA 13 needs 580"


def install_command(extra: str | None = None) -> str:
    return f"pip install '.[{extra or suitable_extra() or 'cuda12'}]' in embedgpu's source folder"


def cupy_distributions() -> dict[str, str]:
    """The installed CuPy wheels and their versions."""
    found = {}
    for name in ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def cuda_release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def explain(error: BaseException) -> str:
    """The likely cause of an error from CuPy and its remedy, as a clause for a message."""
    text = f"{type(error).__name__}: {error}"
    lower_case = text.lower()
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        remedy = f"CuPy is not installed. Run {install_command()}"
        return remedy if driver_cuda_version() else f"{remedy}. Also, {NO_DRIVER}"
    wheels = cupy_distributions()
    if len(wheels) > 1:
        return f"several CuPy wheels are installed ({', '.join(wheels)}). Uninstall them all, then install only one"
    if isinstance(error, AttributeError | TypeError):
        installed = "".join(f"{name} {release}" for name, release in wheels.items()) or "this CuPy"
        return f"{installed} may not suit embedgpu, which is made for CuPy 14 ({_first_line(text)})"
    if "insufficientdriver" in lower_case:
        version = driver_cuda_version()
        if not version:
            return NO_DRIVER
        return (
            f"the NVIDIA driver, for CUDA {cuda_release(version)}, is too old for this CuPy. "
            "CUDA 12 (the extra cuda12) needs driver 525 or later, CUDA 13 needs 580"
        )
    if "nodevice" in lower_case or "no_device" in lower_case:
        return "the driver sees no GPU. Check CUDA_VISIBLE_DEVICES, and that a container was started with the GPU"
    if "initializationerror" in lower_case or "not_initialized" in lower_case:
        return "CUDA cannot start in a process that was forked after using it. Use multiprocessing's spawn method"
    if "gpu-architecture" in lower_case:
        return (
            "this card is too old for the CUDA toolkit: CUDA 13 dropped Pascal and Volta. "
            f"Uninstall cupy-cuda13x, then run {install_command('cuda12')}"
        )
    if "outofmemory" in lower_case or "memoryallocation" in lower_case or "out of memory" in lower_case:
        return "the GPU is out of memory. Free some, or use -device cpu"
    if "launchtimeout" in lower_case or "launch_timeout" in lower_case:
        return "the desktop's watchdog ended a kernel. Use a GPU that drives no screen, or -device cpu"
    if any(sign in lower_case for sign in ("nvrtc", "header", "cannot open source file", "cuda path", "libcudart")):
        return (
            "CUDA's run-time compiler (NVRTC) or its headers are missing. "
            f"Run {install_command()}, which adds CuPy's [ctk] extra. ({_first_line(text)})"
        )
    if isinstance(error, OSError) and error.filename:
        return f"CuPy cannot use '{error.filename}': {error.strerror}. Set CUPY_CACHE_DIR to a writable folder"
    return f"{_first_line(text)}. Run `embedgpu doctor` for details"


def _first_line(text: str) -> str:
    return " ".join(text.replace("=" * 8, "").split())[:300]
