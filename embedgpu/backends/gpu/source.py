"""Kernel sources, and the checked packing of their arguments.

The driver passes whatever it is given, so a wrong dtype, stride or scalar size corrupts memory silently.
Here the parameter list is read from the CUDA source itself, and every argument is checked against it.
"""

import ctypes
import functools
import numbers
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

_SCALARS = {
    "bool": np.dtype(np.bool_),
    "u8": np.dtype(np.uint8),
    "f16": np.dtype(np.float16),
    "int": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
    "u64": np.dtype(np.uint64),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
}


@functools.cache
def _flattened(file_name: str) -> str:
    """A file with its headers pasted in, so that the cache notices a change in any of them."""
    included = set()

    def read(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = resources.files("embedgpu.cuda_kernels").joinpath(name).read_text("utf-8")
        return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text.replace("#pragma once", ""))

    return read(file_name)


def cuda_source(file_name: str, constants: Mapping[str, int]) -> str:
    defines = "".join(f"#define {name.upper()} {int(value)}\n" for name, value in constants.items())
    return defines + _flattened(file_name)


class Packed:
    """A checked argument. Launches that share one can pass this in its place, and spare the checks."""

    def __init__(self, parameter: "Parameter", value: Any) -> None:
        self.parameter = parameter
        self._array = np.zeros((), parameter.layout)  # Its padding too, so that equal arguments have equal bytes.
        self._array[...] = parameter.checked(value)
        self.address: int = self._array.ctypes.data

    @property
    def bytes(self) -> bytes:
        return ctypes.string_at(self.address, self._array.nbytes)


class Parameter(NamedTuple):
    """A parameter of a kernel, or a field of a struct."""

    name: str
    layout: np.dtype
    points_to: np.dtype | None = None
    members: tuple["Parameter", ...] = ()

    def pack(self, value: Any) -> Packed:
        """A struct takes any object that has attributes named like its fields."""
        if isinstance(value, Packed) and value.parameter is self:
            return value
        return Packed(self, value)

    def checked(self, value: Any) -> Any:
        if self.members:
            return tuple(member.checked(getattr(value, member.name)) for member in self.members)
        if self.points_to is not None:
            if isinstance(value, np.ndarray) or getattr(value, "dtype", None) != self.points_to:
                raise TypeError(f"{self.name} must be a device array of {self.points_to}")
            if not value.flags.c_contiguous:
                raise TypeError(f"{self.name} must be contiguous")
            return value.data.ptr if value.size else 0
        if self.layout.kind == "f":
            return float(value)
        if not isinstance(value, numbers.Integral | np.bool_):
            raise TypeError(f"{self.name} must be an integer, not {value!r}")
        return int(value)  # NumPy refuses a Python integer that is out of range.


def _parameter(declaration: str, source: str) -> Parameter:
    *_, kind, name = declaration.split()
    return _parameter_of(kind, name, source)


@functools.cache  # Kernels then share a parameter, and know its packed values at a glance.
def _parameter_of(kind: str, name: str, source: str) -> Parameter:
    if kind.endswith("*"):
        return Parameter(name, np.dtype(np.uint64), points_to=_SCALARS[kind[:-1]])
    if kind in _SCALARS:
        return Parameter(name, _SCALARS[kind])
    body = re.findall(rf"struct {kind} {{(.*?)}};", source, re.DOTALL)[0]
    members = tuple(_parameter(field, source) for field in body.split(";")[:-1])
    return Parameter(name, np.dtype([(member.name, member.layout) for member in members], align=True), None, members)


def _without_comments(file_name: str) -> str:
    return re.sub(r"//.*", "", _flattened(file_name))


@functools.cache
def struct_layout(file_name: str, name: str) -> np.dtype:
    return _parameter(f"{name} value", _without_comments(file_name)).layout


@functools.cache
def kernel_parameters(file_name: str, kernel: str) -> tuple[Parameter, ...]:
    source = _without_comments(file_name)
    declarations = re.findall(rf"__global__[^{{;]*?\b{kernel}\((.*?)\)", source, re.DOTALL)[0]
    return tuple(_parameter(declaration, source) for declaration in declarations.split(","))
