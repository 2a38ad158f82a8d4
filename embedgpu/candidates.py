"""The things that a query is ranked against: every label, or the lines of a base document file."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import float_bits
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import draw
from embedgpu.corpus import Bags, expand_ranges
from embedgpu.errors import DataError, SettingsError
from embedgpu.exclusions import Exclusions
from embedgpu.model_data import ModelData
from embedgpu.settings import FilePath
from embedgpu.text.assemble import BLANK
from embedgpu.text.memory import LinesInMemory, column
from embedgpu.text.reader import read_documents
from embedgpu.text.source import Source
from embedgpu.text.symbols import offsets_of


@compiled
def _fingerprint(bags: Bags, out: np.ndarray) -> None:
    for bag in range(len(out)):
        state = np.uint64(0)
        for span in (0, 2):
            for position in range(bags.spans[bag, span], bags.spans[bag, span + 1]):
                weight = bags.weights[position] if len(bags.weights) else np.float32(1)
                state = draw(state, (np.int64(float_bits(weight)) << 31) + bags.tokens[position])
        out[bag] = state


def fingerprints(bags: Bags) -> np.ndarray:
    """64 bits that are equal for bags with the same rows and weights in the same order."""
    out = np.empty(bags.size, np.uint64)
    _fingerprint(bags, out)
    return out


class Owned(NamedTuple):
    """Pairs of a query and the key of a candidate."""

    owners: np.ndarray
    keys: np.ndarray

    def distinct(self) -> "Owned":
        hashes = self.keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self.owners.astype(np.uint64)
        first = np.unique(hashes, return_index=True)[1]
        return Owned(self.owners[first], self.keys[first])


@dataclass(frozen=True, eq=False)
class Candidates:
    bags: Bags
    are_labels: bool
    indices: np.ndarray  # Each one's place among the labels, or its line in the file, from 0.

    @classmethod
    def labels(cls, model: ModelData) -> "Candidates":
        words, labels = model.dictionary.word_count, np.arange(model.dictionary.label_count)
        return cls(Bags.of_rows(words + labels), True, labels)

    @classmethod
    def from_source(cls, source: Source, model: ModelData) -> "Candidates":
        corpus, verdicts = read_documents(source, model.settings, model.dictionary)
        kept = np.flatnonzero((verdicts != BLANK) | (np.diff(corpus.bag_starts) > 0))
        if not len(kept):
            raise DataError(f"There are no candidates: '{source.name}' is empty.")
        return cls(Bags.of_corpus(corpus).take(kept), False, kept)

    @classmethod
    def of(cls, model: ModelData, basedoc: FilePath | Iterable[str] | None) -> "Candidates":
        if isinstance(basedoc, str | os.PathLike):
            return cls.from_source(Source.single(basedoc), model)
        if basedoc is not None:
            return cls.from_source(LinesInMemory("basedoc", (), column(basedoc, "basedoc")), model)
        if model.settings.label_doc:
            raise SettingsError(
                "A labelDoc model has no labels to rank. Give the candidates, one per line, with -basedoc."
            )
        return cls.labels(model)

    @property
    def size(self) -> int:
        return self.bags.size

    def keys(self, bags: Bags) -> np.ndarray:
        """What identifies a bag with a candidate: its first label, or its whole content."""
        if not self.are_labels:
            return fingerprints(bags)
        return bags.tokens[np.where(bags.spans[:, 1] > bags.spans[:, 0], bags.spans[:, 0], bags.spans[:, 2])]

    @functools.cached_property
    def own_keys(self) -> np.ndarray:
        return self.keys(self.bags)

    @functools.cached_property
    def _by_key(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.own_keys, kind="stable")
        return order, self.own_keys[order]

    def matching(self, queries: int, owned: Owned) -> Exclusions:
        """For each query, the candidates that have one of the keys that it owns."""
        owners, keys = owned
        order, sorted_keys = self._by_key
        by_owner = np.argsort(owners, kind="stable")
        first, stop = (np.searchsorted(sorted_keys, keys[by_owner], side) for side in ("left", "right"))
        counts = np.bincount(owners[by_owner], stop - first, queries).astype(np.int64)
        return Exclusions(order[expand_ranges(first, stop - first)].astype(np.int32), offsets_of(counts))
