"""From CUDA source to machine code, with NVRTC, and the cache of that code.

CuPy's own compiler cannot target Hopper's matrix instructions, and it needs a context, which takes long to make.
"""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path
from typing import Any

from embedgpu.system import atomic
from embedgpu.system.caches import cache_folder, is_writable

_OPTIONS = ("--std=c++17", "-default-device", "-ftz=true")  # The second is for generic lambdas.
_HOPPER = 90
_CHECKSUM_BYTES = 4


def kernel_cache_folder() -> Path:
    """CuPy's own choice if it is writable, since otherwise importing it can fail."""
    usual = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))  # noqa: PTH111
    return usual if not str(usual).startswith("~") and is_writable(usual) else cache_folder() / "cupy"


def _target(nvrtc: Any, capability: int) -> str:
    """For a card that NVRTC does not know, it is the newest assembly that the driver can translate."""
    known = nvrtc.getSupportedArchs()
    if capability in known or capability < min(known):  # NVRTC's refusal names the cause.
        return f"sm_{capability}a" if capability == _HOPPER else f"sm_{capability}"
    return f"compute_{max(each for each in known if each < capability)}"


def compile_source(nvrtc: Any, source: str, capability: int) -> bytes:
    """It lets go of the GIL, so threads can compile side by side."""
    target = _target(nvrtc, capability)
    program = nvrtc.createProgram(source, "embedgpu.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"-arch={target}"))
        return nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program) or str(error)) from error
    finally:
        nvrtc.destroyProgram(program)


def _checksum(code: bytes) -> bytes:
    return zlib.crc32(code).to_bytes(_CHECKSUM_BYTES, "little")


def machine_code(nvrtc: Any, source: str, capability: int) -> bytes:
    """From the cache, if that has it whole. No failure of the cache stops a run."""
    name = hashlib.sha256(repr((source, capability, _OPTIONS, nvrtc.getVersion())).encode()).hexdigest()
    path = kernel_cache_folder() / f"embedgpu-{name}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if (code := entry[_CHECKSUM_BYTES:]) and entry[:_CHECKSUM_BYTES] == _checksum(code):
            return code
    code = compile_source(nvrtc, source, capability)
    with contextlib.suppress(OSError):
        atomic.write_files({path: [_checksum(code), code]}, expendable=True)
    return code
