"""Many lists of numbers in two flat arrays."""

from typing import NamedTuple

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def evenly(values: np.ndarray, most: int) -> np.ndarray:
    """At most so many of them, from all over."""
    return values[:: max(1, -(-len(values) // most))]


def expand_ranges(starts: np.ndarray, lengths: np.ndarray, every: int = 1) -> np.ndarray:
    """The concatenation of range(start, start + length) for each pair, or each `every`-th element of it."""
    stops = np.cumsum(lengths)
    taken = np.diff(-(-stops // every), prepend=0)
    return np.repeat(starts - (stops - lengths), taken) + every * np.arange(taken.sum())


class Lists(NamedTuple):
    """List i is items[starts[i]:starts[i + 1]]."""

    starts: np.ndarray  # int64; empty if there are no lists.
    items: np.ndarray  # int32

    @classmethod
    def none(cls) -> "Lists":
        return cls(np.empty(0, np.int64), np.empty(0, np.int32))

    def led_by(self, firsts: np.ndarray) -> "Lists":
        """Each list with one more item in front, unless that is negative."""
        present = firsts >= 0
        items = np.insert(self.items, self.starts[:-1][present], firsts[present])
        return Lists(self.starts + offsets_of(present), items)

    def joined(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some of the lists end to end, and their lengths."""
        starts = self.starts[which]
        lengths = self.starts[which + 1] - starts
        return self.items[expand_ranges(starts, lengths)], lengths
