"""Launching a kernel, with its arguments checked against the source."""

from typing import Any

import numpy as np

from embedgpu.backends.gpu.source import kernel_parameters

_MOST_DYNAMIC_SHARED_BYTES = 8  # The number of that attribute of a function.


class Kernel:
    """Every launch goes through here."""

    def __init__(self, cuda: Any, module: Any, file_name: str, name: str) -> None:
        self._cuda, self._function = cuda, module.get_function(name)
        self.parameters = kernel_parameters(file_name, name)
        self._shared_bytes = 0

    def reserve_shared_memory(self, size: int) -> None:
        driver, function = self._cuda.driver, self._function.ptr
        self._shared_bytes = size
        if size > driver.funcGetAttribute(_MOST_DYNAMIC_SHARED_BYTES, function):
            driver.funcSetAttribute(function, _MOST_DYNAMIC_SHARED_BYTES, size)

    def blocks_per_multiprocessor(self, threads: int) -> int:
        occupancy = self._cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return occupancy(self._function.ptr, threads, self._shared_bytes)

    def launch(self, grid: int | tuple[int, int], threads: int, *arguments: Any, together: bool = False) -> None:
        """With `together`, the driver runs all blocks at once or refuses, so they may wait for one another."""
        packed = [parameter.pack(value) for parameter, value in zip(self.parameters, arguments, strict=True)]
        addresses = np.array([each.address for each in packed], np.uint64)
        blocks, driver = (grid, 1) if isinstance(grid, int) else grid, self._cuda.driver
        shape = *blocks, 1, threads, 1, 1, self._shared_bytes, self._cuda.get_current_stream().ptr
        if together:
            driver.launchCooperativeKernel(self._function.ptr, *shape, addresses.ctypes.data)
        elif all(blocks):
            driver.launchKernel(self._function.ptr, *shape, addresses.ctypes.data, 0)
