"""What the NVIDIA driver can tell without CuPy. Run as a script, this prints the pip extra that suits it."""

import contextlib
import ctypes
import sys
import threading

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_OLDEST_FOR_CUDA_13 = (7, 5)


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> int:
    """The newest CUDA that the driver supports, as 12040 for 12.4; 0 without a driver."""
    driver, version = _library(), ctypes.c_int(0)
    if driver:
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def suitable_extra() -> str | None:
    driver, version = _library(), driver_cuda_version()
    if driver is None or version < 12000:
        return None
    major, minor = ctypes.c_int(0), ctypes.c_int(0)
    driver.cuInit(0)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, 0)
    too_old_for_13 = (0, 0) < (major.value, minor.value) < _OLDEST_FOR_CUDA_13
    return "cuda12" if version < 13000 or too_old_for_13 else "cuda13"


def start_context_in_background(index: int) -> None:
    """Do the slow part of starting CUDA on a thread, without the GIL. CuPy then finds the context ready.

    Failures are left for CuPy to meet and report.
    """

    def start() -> None:
        with contextlib.suppress(AttributeError):
            driver = _library()
            if driver and driver.cuInit(0) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

    threading.Thread(target=start, name="embedgpu-cuda-start").start()


if __name__ == "__main__":
    print(suitable_extra() or "")
