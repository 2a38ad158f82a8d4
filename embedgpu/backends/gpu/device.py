"""One GPU: starting it, its memory, and launching kernels. Only this file imports CuPy."""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
import queue
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from embedgpu.backends.gpu import failures
from embedgpu.backends.gpu.compiler import kernel_cache_folder, machine_code
from embedgpu.backends.gpu.kernel import Kernel
from embedgpu.backends.gpu.source import cuda_source
from embedgpu.errors import DeviceError, EmbedGPUError, ResourceError
from embedgpu.system.buffers import Buffers
from embedgpu.system.timing import compiling

log = logging.getLogger("embedgpu")
OLDEST_CAPABILITY = 60
WARP = 32
THREADS = 256  # In a block of the kernels that answer queries.
_STREAMS = 4  # Enough for one batch to be copied while others compute.
_ARRAY_ALIGNMENT = 256  # Bytes, as CUDA's own allocations have.
_SPLITMIX_FIRST_OUTPUT = 0xE220A8397B1DCDAF


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return -(-items // per_block)


def import_cupy() -> Any:
    os.environ["CUPY_CACHE_DIR"] = str(kernel_cache_folder())
    with warnings.catch_warnings(record=True) as caught:
        import cupy
    if caught and len(wheels := failures.cupy_distributions()) > 1:
        log.warning(f"several CuPy wheels are installed ({', '.join(wheels)}); keep only one")
    return cupy


@contextlib.contextmanager
def _explained(index: int) -> Iterator[None]:
    try:
        yield
    except EmbedGPUError:
        raise
    except Exception as error:
        kind = ResourceError if isinstance(error, MemoryError) else DeviceError
        raise kind(f"GPU {index} cannot be used: {failures.explain(error)}.") from error


def _filled(copy: Any, array: np.ndarray) -> Any:
    if array.size:
        copy.set(np.ascontiguousarray(array))
    return copy


def _padded_bytes(field: Any) -> int:
    """Of an array, or of all those in a named tuple."""
    if isinstance(field, np.ndarray):
        return field.nbytes + -field.nbytes % _ARRAY_ALIGNMENT
    return sum(map(_padded_bytes, field)) if isinstance(field, tuple) else 0


def _map_arrays(change: Callable[[np.ndarray], Any], field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return change(field)
    return type(field)(*(_map_arrays(change, each) for each in field)) if isinstance(field, tuple) else field


def _module_key(file_name: str, constants: Mapping[str, int] | None) -> tuple[Any, ...]:
    return file_name, *(constants or {}).items()


class Gpu:
    """A GPU on which a kernel has compiled and run. Use it inside `with gpu.active()`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._modules: dict[Any, Any] = {}
        self._module_locks: dict[Any, threading.Lock] = {}
        self._recording = threading.Lock()  # Freeing memory waits for the whole device, which would spoil a recording.
        self._streams: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.buffers = Buffers(self.pinned_bytes)
        with _explained(index):
            self.cupy = import_cupy()
            runtime = self.cupy.cuda.runtime
            if index >= (count := runtime.getDeviceCount()):
                raise DeviceError(
                    f"There is no GPU {index}: CUDA sees {count}, numbered from 0. Choose one with -device gpu:N."
                )
            properties = runtime.getDeviceProperties(index)
            self.name: str = properties["name"].decode()
            self.capability: int = 10 * properties["major"] + properties["minor"]
            self.multiprocessors: int = properties["multiProcessorCount"]
            self.shared_per_block: int = max(properties["sharedMemPerBlock"], properties["sharedMemPerBlockOptin"])
            self.shared_per_multiprocessor: int = properties["sharedMemPerMultiprocessor"]
            self.l2_bytes: int = properties["l2CacheSize"]
            self.bus_id: str = runtime.deviceGetPCIBusId(index)
            if self.capability < OLDEST_CAPABILITY:
                raise DeviceError(
                    f"GPU {index} ({self.name}) has compute capability {self.capability / 10}, and "
                    f"{OLDEST_CAPABILITY / 10} is needed. Use -device cpu."
                )
            self.nvrtc_version: tuple[int, int] = tuple(self.cupy.cuda.nvrtc.getVersion())
            with self._current():
                self._probe()
                for _ in range(_STREAMS):
                    self._streams.put(self.cupy.cuda.Stream(non_blocking=True))

    def _probe(self) -> None:
        out = self.zeros(WARP, np.uint64)
        self.kernel("inspect.cu", "probe").launch(1, WARP, 0, out)
        if out.get()[0] != _SPLITMIX_FIRST_OUTPUT:
            raise DeviceError(f"GPU {self.index} ({self.name}) ran a test kernel and gave a wrong result.")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make this the thread's GPU. Afterwards the thread gets back the one that it was using, if any.

        CuPy's `with Device(n)` would give any other thread GPU 0, and since CUDA 12 that creates a context there.
        """
        cuda = self.cupy.cuda
        previous = cuda.runtime.getDevice() if cuda.driver.ctxGetCurrent() else self.index
        cuda.runtime.setDevice(self.index)
        try:
            yield
        finally:
            if previous != self.index:
                cuda.runtime.setDevice(previous)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Any error counts: another release of CuPy may lack a name, or take other arguments.
        with _explained(self.index), self._current():
            yield

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Wait for one of a few streams. Their number also bounds how many batches hold the GPU's memory."""
        stream = self._streams.get()
        try:
            with self._current(), stream:
                yield
        finally:
            self._streams.put(stream)

    def finish(self) -> None:
        """Wait for this thread's work."""
        self.cupy.cuda.get_current_stream().synchronize()

    def module(self, file_name: str, constants: Mapping[str, int] | None = None) -> Any:
        """Compile a file, if no thread has yet. Different ones compile side by side."""
        key = _module_key(file_name, constants)
        with self._module_locks.setdefault(key, threading.Lock()):
            if key not in self._modules:
                code = machine_code(self.cupy.cuda.nvrtc, cuda_source(file_name, constants or {}), self.capability)
                module = self.cupy.cuda.Module()
                with self._current():
                    module.load(code)
                self._modules[key] = module
            return self._modules[key]

    def kernel(self, file_name: str, name: str, constants: Mapping[str, int] | None = None) -> Kernel:
        module = self._modules.get(_module_key(file_name, constants))
        if module is None:
            with compiling:
                module = self.module(file_name, constants)
        return Kernel(self.cupy.cuda, module, file_name, name)

    def record(self, launch: Callable[[], None]) -> Any:
        """A graph of what `launch` launches. Nothing runs until the graph's own `launch` is called."""
        with self._recording, self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                launch()
            finally:
                graph = stream.end_capture()
        return graph

    def product(
        self, out: Any, left: Any, right: Any, *, factor: float = 1, adds: bool = False,
        transposes_left: bool = False, transposes_right: bool = False,
    ) -> Callable[[], None]:  # fmt: skip
        """A function that sets out = factor * left @ right, by cuBLAS. It multiplies float16, and sums float32."""
        cuda, cublas = self.cupy.cuda, self.cupy.cuda.cublas
        rows, depth = left.shape[::-1] if transposes_left else left.shape
        right_depth, columns = right.shape[::-1] if transposes_right else right.shape
        assert (depth, out.shape) == (right_depth, (rows, columns))
        kinds = {np.dtype(np.float16): cuda.runtime.CUDA_R_16F, np.dtype(np.float32): cuda.runtime.CUDA_R_32F}
        a, b, c = ((each.data.ptr, kinds[each.dtype], each.shape[1]) for each in (left, right, out))
        alpha, beta = ctypes.c_float(factor), ctypes.c_float(adds)
        # cuBLAS keeps matrices by column, so it is asked for the transposed product.
        sizes = int(transposes_right), int(transposes_left), columns, rows, depth
        return lambda: cublas.gemmEx(
            cuda.device.get_cublas_handle(), *sizes, ctypes.addressof(alpha), *b, *a, ctypes.addressof(beta), *c,
            cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip

    def load_cublas(self) -> None:
        """The library is large, and its first product takes a good part of a second."""
        square = self.zeros((WARP, WARP), np.float16)
        self.product(out := self.empty(square.shape, np.float32), square, square)()
        out.get()

    def free_memory(self) -> int:
        """Also within the limit that CUPY_GPU_MEMORY_LIMIT sets."""
        pool = self.cupy.get_default_memory_pool()
        free = self.cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def pinned_bytes(self, size: int) -> np.ndarray:
        """Host memory that the GPU copies from at full speed. It bypasses CuPy's pool, which never shrinks.

        Where the system pins no more, as under WSL, it is ordinary memory, from which copies are only slower.
        """
        cuda = self.cupy.cuda
        with self.active():
            try:
                memory = cuda.PinnedMemory(size)
            except cuda.runtime.CUDARuntimeError:
                return np.empty(size, np.uint8)
            return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    def release_memory(self) -> None:
        """Hand back what CuPy's pool keeps of dropped arrays."""
        with self._recording:
            self.cupy.get_default_memory_pool().free_all_blocks()

    def through_host(self, change: Callable[[np.ndarray], None]) -> Callable[[Any], None]:
        """Make a function that changes a host array in place work on one of this GPU's."""
        buffer = np.empty(0, np.uint8)

        def change_on_host(array: Any) -> None:
            nonlocal buffer
            if array.nbytes > len(buffer):
                buffer = self.pinned_bytes(array.nbytes + array.nbytes // 4)
            change(copy := array.get(out=buffer[: array.nbytes].view(array.dtype).reshape(array.shape)))
            array.set(copy)
            self.finish()

        return change_on_host

    def has_nccl(self) -> bool:
        try:
            return bool(importlib.import_module("cupy.cuda.nccl").get_version())
        except Exception:  # Each release of CuPy reports the missing library in its own way.
            return False

    def nccl_token(self) -> Any:
        return importlib.import_module("cupy.cuda.nccl").get_unique_id()

    def nccl_adder(self, token: Any, rank: int, ranks: int) -> Callable[[Any], None]:
        """A function that sums a float32 array, in place, over the processes that share `token`."""
        nccl = importlib.import_module("cupy.cuda.nccl")
        with self.active():
            communicator = nccl.NcclCommunicator(ranks, token, rank)

        def add_up(array: Any) -> None:
            place, stream = array.data.ptr, self.cupy.cuda.get_current_stream().ptr
            with _explained(self.index):
                communicator.allReduce(place, place, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)

        return add_up

    # These use copies and memsets only. CuPy's array operations would each compile a kernel of their own.
    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        return self.cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        return self.cupy.zeros(shape, dtype)

    def upload(self, array: np.ndarray) -> Any:
        return _filled(self.empty(array.shape, array.dtype), array)

    def upload_fields(self, record: Any) -> Any:
        """A named tuple with each array in it, at any depth, moved to the GPU.

        They share one allocation. Otherwise CuPy's pool would cut a small array out of a freed large one, whose rest
        it could then neither use for the next large one nor release.
        """
        block, used = self.empty(_padded_bytes(record), np.uint8), 0

        def move(array: np.ndarray) -> Any:
            nonlocal used
            copy = self.cupy.ndarray(array.shape, array.dtype, block.data + used)
            used += _padded_bytes(array)
            return _filled(copy, array)

        return _map_arrays(move, record)


@functools.cache
def _open_in_process(index: int, process: int) -> Gpu:
    return Gpu(index)


def count_gpus() -> int:
    with _explained(0):
        return import_cupy().cuda.runtime.getDeviceCount()


def open_gpu(index: int) -> Gpu:
    # A forked child must not take its parent's success for its own.
    return _open_in_process(index, os.getpid())
