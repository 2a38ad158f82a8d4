"""A model on whichever devices it is asked on."""

import functools
from collections.abc import Callable
from typing import TypeVar

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import Backends
from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import Reading
from embedgpu.prediction.alphabet import Alphabet
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.system.threads import usable_threads

R = TypeVar("R")


class Predictor:
    """One for each device that a model is used on."""

    def __init__(self, model: ModelData, turn: int = 0) -> None:
        """The processes on a host take the GPUs by their `turn`."""
        self.model, self._backends = model, Backends(model.settings, turn=turn)
        self._made: dict[str, DeviceEncoder] = {}
        self.resolve = self._backends.resolve

    @functools.cached_property
    def threads(self) -> int:
        return usable_threads(self.model.settings.thread)

    @functools.cached_property
    def reading(self) -> Reading | None:
        return Reading.of(self.model)

    @functools.cached_property
    def alphabet(self) -> Alphabet | None:
        return Alphabet.of(self.model)

    def _on(self, backend: Backend) -> DeviceEncoder:
        return self._made.get(backend.name) or self._made.setdefault(backend.name, DeviceEncoder(backend, self.model))

    def run(self, device: str | None, cpu_seconds: float, work: Callable[[DeviceEncoder], R]) -> R:
        """As in `Backends.run`."""
        return self._backends.run(device, cpu_seconds, lambda backend: work(self._on(backend)))
