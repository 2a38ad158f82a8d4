"""A stand-in for as much of CuPy as embedgpu uses. It builds the unchanged kernels with g++ and runs them here.

`pytest --emulate` puts this folder on the path. The cards that it shows have one multiprocessor, so a kernel whose
blocks wait for each other gets a single block. Of the tensor cores' instructions it has those before Hopper's.
"""

import contextlib
import ctypes
import hashlib
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from embedgpu.system.caches import cache_folder

__version__ = "14.0 (emulated)"
FOLDER = Path(__file__).parent
# Without the last option of each, libraries that are loaded together would share their static variables.
COMPILER = "g++ -std=c++20 -O1 -w -fno-strict-aliasing -U_FORTIFY_SOURCE -fPIC -fno-gnu-unique"
LINKING = "-shared -Wl,-Bsymbolic"
CARD = {
    "name": b"emulated",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 1,
    "sharedMemPerBlock": 48 << 10,
    "sharedMemPerBlockOptin": 227 << 10,
    "sharedMemPerMultiprocessor": 228 << 10,
    "l2CacheSize": 50 << 20,
}
MOST_DYNAMIC_SHARED_BYTES, MOST_ARGUMENT_BYTES = 8, 4096
one_launch_at_a_time = threading.Lock()
cards = 1  # A test may set more.
contexts = set()  # The cards that have been used. As in CUDA 12, choosing one is a use.
current = threading.local()


def set_device(index):
    current.index = index
    contexts.add(index)


def get_device():
    return getattr(current, "index", 0)


def using_the_device(function):
    def use(*arguments, **keywords):
        set_device(get_device())
        return function(*arguments, **keywords)

    return use


class MemoryPointer:
    def __init__(self, array):
        self.bytes, self.ptr = array.reshape(-1).view(np.uint8), array.ctypes.data

    def __add__(self, offset):
        return MemoryPointer(self.bytes[offset:])

    @using_the_device
    def copy_from_device(self, source, size):
        self.bytes[:size] = source.bytes[:size]


class ndarray:
    """No subclass of NumPy's, so that mixing up the host's arrays and the device's fails here too."""

    def __init__(self, shape, dtype, pointer):
        self._array = np.ndarray(shape, dtype, pointer.bytes)
        self.data = pointer
        for name in ("shape", "dtype", "size", "nbytes", "flags"):
            setattr(self, name, getattr(self._array, name))

    def __len__(self):
        return len(self._array)

    def __getitem__(self, rows):
        return on_device(self._array[rows])

    def reshape(self, *shape):
        return on_device(self._array.reshape(shape))

    def copy(self):
        return on_device(self._array.copy())

    @using_the_device
    def set(self, host):
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        self._array[...] = host

    @using_the_device
    def get(self, out=None, blocking=True):
        out = np.empty_like(self._array) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._array
        return out


def on_device(array):
    assert array.flags.c_contiguous
    return ndarray(array.shape, array.dtype, MemoryPointer(array))


@using_the_device
def zeros(shape, dtype):
    return on_device(np.zeros(shape, dtype))


def empty(shape, dtype):
    """Floats are NaN and integers -1, so that reading before writing shows."""
    array = zeros(shape, dtype)
    array.data.bytes[:] = 0xFF
    return array


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def compile_once(output, arguments, code=""):
    """The output appears whole, since other workers may be looking for it."""
    if output.exists():
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        new = Path(folder, output.name)
        result = subprocess.run([*COMPILER.split(), *arguments, "-o", new], input=code, text=True, capture_output=True)
        if result.returncode:
            raise RuntimeError("\n".join(re.findall("error: .*", result.stderr)))
        new.replace(output)


def build(code):
    code = re.sub(r"extern __shared__ (\w+) (\w+)\[\];", r"\1* \2 = (\1*)dynamic_shared_memory;", code)
    preprocessed = subprocess.run(["g++", "-E", "-xc++", "-"], input=code, text=True, capture_output=True).stdout
    for name in re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)", preprocessed):
        code += f"""
            extern "C" bool launch_{name}(unsigned x, unsigned y, unsigned threads, void** arguments, char* copy) {{
                if (arguments) return emulator::copy_arguments({name}, arguments, copy), true;
                return emulator::launch({name}, {{x, y}}, threads, copy);
            }}"""
    headers = "".join(header.read_text() for header in sorted(FOLDER.glob("*.h")))
    folder = cache_folder() / "emulated" / digest(COMPILER + LINKING + headers)
    # Parsing the headers again would take longer than most kernels do. g++ takes this file for the header, if it can.
    compile_once(folder / "cuda.h.gch", ["-xc++-header", FOLDER / "cuda.h"])
    library = folder / f"{digest(code)}.so"
    compile_once(library, ["-I", folder, "-I", FOLDER, "-include", "cuda.h", *LINKING.split(), "-xc++", "-"], code)
    return ctypes.CDLL(str(library))


class NVRTCError(Exception):
    pass


def compile_program(program, options):
    try:
        program.library = build(program.code)
    except RuntimeError as error:
        program.log = str(error)
        raise NVRTCError from error


class Module:
    def load(self, code):
        """What the compiler gave is the source itself, since the library's name may change with the headers."""
        self._library = build(code.decode())

    def get_function(self, name):
        return SimpleNamespace(ptr=Function(getattr(self._library, f"launch_{name}")))


class Function:
    def __init__(self, entry):
        self._entry, self.attributes = entry, {MOST_DYNAMIC_SHARED_BYTES: 48 << 10}
        entry.restype = ctypes.c_bool

    @using_the_device
    def launch(self, x, y, _z, threads, _threads_y, _threads_z, shared_bytes, _stream, addresses, _extra=0):
        """With the arguments of cuLaunchKernel."""
        assert shared_bytes <= self.attributes[MOST_DYNAMIC_SHARED_BYTES]
        copy = ctypes.create_string_buffer(MOST_ARGUMENT_BYTES)
        self._entry(0, 0, 0, ctypes.c_void_p(addresses), copy)

        def run():
            with one_launch_at_a_time:
                if not self._entry(x, y, threads, None, copy):
                    raise RuntimeError("some threads wait at a barrier that the others never reach")

        if getattr(current, "recording", None) is None:
            run()
        else:
            current.recording.append(run)


class Synchronous(contextlib.nullcontext):
    """A device or a stream. All work is done by the time that its call returns."""

    ptr = 0

    def __init__(self, *_, **__):
        super().__init__(self)

    @using_the_device
    def synchronize(self):
        pass

    def use(self):
        pass

    def begin_capture(self):
        current.recording = []

    def end_capture(self):
        launches, current.recording = current.recording, None
        return SimpleNamespace(launch=lambda: [run() for run in launches])


def at_address(address, dtype, *shape):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def gemm(_handle, flips_a, flips_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *_):
    """With the arguments of cublasGemmEx, whose matrices are stored by column."""

    def matrix(address, dtype, pitch, rows, columns, is_flipped):
        if is_flipped:
            return at_address(address, dtype, rows, pitch)[:, :columns]
        return at_address(address, dtype, columns, pitch)[:, :rows].T

    out, (alpha,), (beta,) = matrix(c, c_type, ldc, m, n, False), *(at_address(x, "f4", 1) for x in (alpha, beta))
    with np.errstate(all="ignore"):
        product = matrix(a, a_type, lda, m, k, flips_a).astype("f4") @ matrix(b, b_type, ldb, k, n, flips_b)
        out[...] = alpha * product + (beta * out if beta else 0)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, get_limit=lambda: 0, free_all_blocks=lambda: None)


cuda = SimpleNamespace(
    Device=Synchronous,
    Stream=Synchronous,
    get_current_stream=Synchronous,
    PinnedMemory=using_the_device(bytearray),
    PinnedMemoryPointer=lambda memory, offset: memory,
    Module=Module,
    nvrtc=SimpleNamespace(
        NVRTCError=NVRTCError,
        getVersion=lambda: (12, 4, "emulated"),  # So that no real card finds its code in the cache.
        getSupportedArchs=lambda: (90,),
        createProgram=lambda code, *_: SimpleNamespace(code=code),
        compileProgram=compile_program,
        getProgramLog=lambda program: program.log,
        getCUBIN=lambda program: program.code.encode(),
        destroyProgram=lambda program: None,
    ),
    cublas=SimpleNamespace(gemmEx=gemm, CUBLAS_COMPUTE_32F=68, CUBLAS_GEMM_DEFAULT=-1),
    device=SimpleNamespace(get_cublas_handle=lambda: 1),
    runtime=SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        CUDA_R_16F=np.float16,
        CUDA_R_32F=np.float32,
        getDevice=get_device,
        setDevice=set_device,
        getDeviceCount=lambda: cards,
        getDeviceProperties=lambda index: CARD,
        deviceGetPCIBusId=str,
        memGetInfo=using_the_device(lambda: (4 << 30, 4 << 30)),
    ),
    driver=SimpleNamespace(
        ctxGetCurrent=lambda: hasattr(current, "index"),
        occupancyMaxActiveBlocksPerMultiprocessor=lambda function, threads, shared_bytes: 1,
        funcGetAttribute=lambda attribute, function: function.attributes[attribute],
        funcSetAttribute=lambda function, attribute, value: function.attributes.update({attribute: value}),
        launchKernel=Function.launch,
        launchCooperativeKernel=Function.launch,
    ),
)
