"""A model's tables on a device, where queries become vectors."""

import copy
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from embedgpu.backends.base import Backend, DeviceTable, Reader, Vectors
from embedgpu.compiled.jit import compiled
from embedgpu.core.corpus import Bags
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Side
from embedgpu.core.texts import EMPTY, KNOWN, UNKNOWN, Reading, Texts
from embedgpu.errors import ModelFileError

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


Queries = Bags | Texts | GivenVectors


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
    end_row = model.dictionary.end_row if model.settings.traits.ends_lines else -1
    tokenizer, start_row = model.dictionary.spelling.tokenizer, -1
    if tokenizer and tokenizer.word_start:
        start_row = int(model.dictionary.find(pack_strings([tokenizer.word_start]).keyed())[0])
    _find_contents(bags, last.stop, end_row, start_row, out := np.empty(bags.size, np.uint8))
    return out


class DeviceEncoder:
    """Each table goes to the device once, when it is first needed."""

    def __init__(self, backend: Backend, model: ModelData) -> None:
        self.backend, self.model = backend, model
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
        other.model = self.model.by_angle()
        return other

    def folded(self) -> "DeviceEncoder":
        """See `ModelData.folded`."""
        return self._once("folded", lambda: DeviceEncoder(self.backend, self.model.folded()))

    def _table(self, side: Side) -> DeviceTable:
        side = Side.LEFT if self.model.settings.share_emb else side
        return self._once(("table", side), lambda: self.backend.place(self.model.tables.of_side(side)))

    def reader(self, side: Side, **rules: Any) -> Reader:
        def make() -> Reader:
            reading = Reading.of(self.model)
            assert reading, "this model's texts are read on the host"
            return self.backend.reader(self._table(side), reading._replace(**rules), self.model)

        return self._once(("reader", side, *rules.items()), make)

    def project(self, bags: Bags, side: Side = Side.LEFT, padded: bool = True) -> Vectors:
        return self.backend.project(self._table(side), bags, self.model.settings, padded)

    def embed(self, queries: Queries, side: Side = Side.LEFT, padded: bool = True) -> tuple[Vectors, np.ndarray]:
        """The vectors on the device, and on the host what each query holds: `KNOWN` and so on."""
        if isinstance(queries, Texts):
            return self.reader(side).embed(queries, self.model.settings, padded)
        if isinstance(queries, Bags):
            return self.project(queries, side, padded), contents_of(queries, self.model)
        contents = np.where(queries.values.any(axis=1), np.uint8(KNOWN), np.uint8(UNKNOWN))
        return self.backend.from_host(queries.values), contents

    def vectors(self, queries: Queries, side: Side = Side.LEFT) -> np.ndarray:
        """On the host."""
        return finite(self.backend.to_host(self.embed(queries, side, padded=False)[0]))
