"""A model's tables on a device, where bags become vectors."""

import copy
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from embedgpu.backends.base import Backend, DeviceTable, Vectors
from embedgpu.backends.choice import Backends
from embedgpu.core.corpus import Bags
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Side
from embedgpu.errors import ModelFileError

R = TypeVar("R")


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ModelFileError("A result is NaN or infinite: the model's table is damaged, or a weight is too large.")
    return values


class Embedder:
    """Each table goes to the device once, when it is first needed."""

    def __init__(self, backend: Backend, model: ModelData) -> None:
        self.backend, self.model = backend, model
        self._tables: dict[Side, DeviceTable] = {}
        self._lock = threading.Lock()

    def by_angle(self) -> "Embedder":
        """With the same tables, for comparing inputs with one another."""
        other = copy.copy(self)
        other.model = self.model.by_angle()
        return other

    def project(self, bags: Bags, side: Side = Side.LEFT, padded: bool = True) -> Vectors:
        side = Side.LEFT if self.model.settings.share_emb else side
        with self._lock:
            if side not in self._tables:
                self._tables[side] = self.backend.place(self.model.tables.padded(side))
        return self.backend.project(self._tables[side], bags, self.model.settings, padded)

    def vectors(self, bags: Bags, side: Side = Side.LEFT) -> np.ndarray:
        """On the host."""
        return finite(self.backend.to_host(self.project(bags, side)))


class Embedders:
    """One for each device that a model is used on."""

    def __init__(self, model: ModelData) -> None:
        self._model, self._backends = model, Backends(model.settings)
        self._made: dict[str, Embedder] = {}
        self.resolve = self._backends.resolve

    def _on(self, backend: Backend) -> Embedder:
        return self._made.setdefault(backend.name, Embedder(backend, self._model))

    def run(self, device: str | None, cpu_seconds: float, work: Callable[[Embedder], R]) -> R:
        """As in `Backends.run`."""
        return self._backends.run(device, cpu_seconds, lambda backend: work(self._on(backend)))
