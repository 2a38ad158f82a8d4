"""Lists of candidates, one for each query."""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.corpus import expand_ranges
from embedgpu.text.symbols import offsets_of


class Exclusions(NamedTuple):
    """For each query, the candidates that do not compete: ids[starts[i]:starts[i + 1]]."""

    ids: np.ndarray  # int32
    starts: np.ndarray  # int64

    @classmethod
    def none(cls, queries: int) -> "Exclusions":
        return cls(np.empty(0, np.int32), np.zeros(queries + 1, np.int64))

    def take(self, queries: slice) -> "Exclusions":
        starts = self.starts[queries.start : queries.stop + 1]
        return Exclusions(self.ids[starts[0] : starts[-1]], starts - starts[0])

    def of_queries(self, queries: np.ndarray) -> "Exclusions":
        sizes = np.diff(self.starts)[queries]
        return Exclusions(self.ids[expand_ranges(self.starts[queries], sizes)], offsets_of(sizes))

    def joined(self, other: "Exclusions") -> "Exclusions":
        """Quickest if `other` is the smaller."""
        places = np.repeat(self.starts[1:], np.diff(other.starts))
        return Exclusions(np.insert(self.ids, places, other.ids), self.starts + other.starts)

    def without(self, other: "Exclusions") -> "Exclusions":
        kept = np.ones(len(self.ids), bool)
        _clear_shared(self, other, kept)
        return Exclusions(self.ids[kept], self.starts - np.searchsorted(np.flatnonzero(~kept), self.starts))


@compiled
def _clear_shared(mine: Exclusions, other: Exclusions, kept: np.ndarray) -> None:
    for query in range(len(mine.starts) - 1):
        for theirs in range(other.starts[query], other.starts[query + 1]):
            for entry in range(mine.starts[query], mine.starts[query + 1]):
                kept[entry] &= mine.ids[entry] != other.ids[theirs]
