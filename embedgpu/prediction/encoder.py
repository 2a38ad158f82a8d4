"""A model's encoder on a device, where queries become vectors."""

import copy
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from embedgpu.backends.base import Backend, DeviceTable, Reader, Vectors
from embedgpu.backends.choice import Backends
from embedgpu.compiled.jit import compiled
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import EMPTY, KNOWN, UNKNOWN, Encoder
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import Side
from embedgpu.core.texts import Texts
from embedgpu.errors import ModelFileError
from embedgpu.system.threads import usable_threads

R = TypeVar("R")


class GivenVectors(NamedTuple):
    """Queries or candidates that need no embedding."""

    values: np.ndarray  # float32 (count, dim)

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(self.size, self.values[:1].nbytes)

    def take(self, which: slice) -> "GivenVectors":
        return GivenVectors(self.values[which])


class CutTexts(NamedTuple):
    """Texts that the model's cutter has spelled in their pieces."""

    texts: Texts

    @property
    def size(self) -> int:
        return self.texts.size

    def take(self, which: slice) -> "CutTexts":
        return CutTexts(self.texts.take(which))


Queries = Bags | Texts | CutTexts | GivenVectors


def refuse_damage() -> NoReturn:
    raise ModelFileError("A result is NaN or infinite: the model's table is damaged, or a weight is too large.")


def finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values).all() else refuse_damage()


@compiled
def _find_contents(bags: Bags, known_below: int, end_row: int, start_row: int, out: np.ndarray) -> None:
    for bag in range(len(out)):
        out[bag] = EMPTY
        for span in (0, 2):
            position, stop = bags.spans[bag, span], bags.spans[bag, span + 1]
            while position < stop and out[bag] != KNOWN:
                row = bags.tokens[position]
                out[bag] = KNOWN if row < known_below and row != end_row and row != start_row else UNKNOWN
                position += 1


def contents_of(bags: Bags, model: ModelData, only_words: bool = False) -> np.ndarray:
    """`KNOWN` for a bag with a word, a label or a character n-gram. Word n-grams alone say nothing."""
    last = model.tables.regions.span("words" if only_words else "buckets" if model.settings.maxn else "labels")
    out = np.empty(bags.size, np.uint8)
    _find_contents(bags, last.stop, Encoder(model).end_row, model.dictionary.start_row, out)
    return out


class DeviceEncoder(Encoder):
    """Each table goes to the device once, when it is first needed."""

    def __init__(self, backend: Backend, model: ModelData) -> None:
        super().__init__(model)
        self.backend = backend
        self._made: dict[object, Any] = {}
        self._lock = threading.RLock()

    def _once(self, key: object, make: Callable[[], R]) -> R:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def by_angle(self) -> "DeviceEncoder":
        """With the same tables, for comparing inputs with one another."""
        other = copy.copy(self)
        other.pooling = Pooling.of(self.model.by_angle().settings)
        return other

    def folded(self) -> "DeviceEncoder":
        """See `ModelData.folded`."""
        return self._once("folded", lambda: DeviceEncoder(self.backend, self.model.folded()))

    def _table(self, side: Side) -> DeviceTable:
        side = Side.LEFT if self.model.settings.share_emb else side
        return self._once(("table", side), lambda: self._placed(side))

    def _placed(self, side: Side) -> DeviceTable:
        """A table that this device has just trained is used where it lies."""
        tables = self.model.tables
        if not (tables.on_device and tables.on_device.device == self.backend.device):
            return self.backend.place(tables.of_side(side), self.dim)
        rows = tables.shape[0] // tables.sides
        first = side % tables.sides * rows
        return DeviceTable(tables.on_device.in_place(slice(first, first + rows)), self.dim)

    def reader(self, side: Side, **rules: Any) -> Reader:
        """The fused steps. `rules` are changes to the `Reading`."""
        return self._once(("reader", side, *rules.items()), lambda: self.backend.reader(self._table(side), self, rules))

    def project(self, bags: Bags, side: Side = Side.LEFT) -> Vectors:
        return self.backend.project(self._table(side), bags, self.pooling)

    def embed(self, queries: Queries, side: Side = Side.LEFT, as_output: bool = False) -> tuple[Vectors, np.ndarray]:
        """The vectors on the device, and on the host what each query holds: `KNOWN` and so on.

        They are padded for scoring, unless they are wanted `as_output`.
        """
        pooling, padded = (self.output_pooling, False) if as_output else (self.pooling, True)
        if isinstance(queries, Texts):
            return self.reader(side).embed(queries, pooling, padded)
        if isinstance(queries, CutTexts):
            return self.reader(side).embed(queries.texts, pooling, padded, is_cut=True)
        if isinstance(queries, Bags):
            return self.backend.project(self._table(side), queries, pooling, padded), contents_of(queries, self.model)
        contents = np.where(queries.values.any(axis=1), np.uint8(KNOWN), np.uint8(UNKNOWN))
        return self.backend.from_host(queries.values), contents

    def vectors(self, queries: Queries, side: Side = Side.LEFT) -> np.ndarray:
        """On the host."""
        return finite(self.backend.to_host(self.embed(queries, side, as_output=True)[0]))


class Devices:
    """A model's encoder on each device that it is used on."""

    def __init__(self, model: ModelData, backends: Backends) -> None:
        self._model, self._backends = model, backends
        self._encoders: dict[str, DeviceEncoder] = {}
        self.resolve = backends.resolve

    @functools.cached_property
    def threads(self) -> int:
        return usable_threads(self._model.settings.thread)

    def on(self, backend: Backend) -> DeviceEncoder:
        if backend.name not in self._encoders:
            self._encoders.setdefault(backend.name, DeviceEncoder(backend, self._model))
        return self._encoders[backend.name]

    def run(self, device: str | None, cpu_seconds: float, work: Callable[[DeviceEncoder], R]) -> R:
        """As in `Backends.run`. Fetching a table that is still on a GPU would cost more than using it there."""
        if self._model.tables.on_device:
            cpu_seconds = math.inf
        return self._backends.run(device, cpu_seconds, lambda backend: work(self.on(backend)))
