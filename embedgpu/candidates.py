"""The things that a query is ranked against: every label, or the lines of a base document file."""

from dataclasses import dataclass

import numpy as np

from embedgpu.backends.base import Exclusions
from embedgpu.compiled.intrinsics import float_bits
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import draw
from embedgpu.corpus import Bags, expand_ranges
from embedgpu.errors import DataError, SettingsError
from embedgpu.model_data import ModelData
from embedgpu.settings import FilePath
from embedgpu.text.assemble import BLANK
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
    def from_file(cls, path: FilePath, model: ModelData) -> "Candidates":
        corpus, verdicts = read_documents(Source.single(path), model.settings, model.dictionary)
        kept = np.flatnonzero((verdicts != BLANK) | (np.diff(corpus.bag_starts) > 0))
        if not len(kept):
            raise DataError(f"The base documents file '{path}' is empty.")
        return cls(Bags.of_corpus(corpus).take(kept), False, kept)

    @classmethod
    def of(cls, model: ModelData, basedoc: FilePath | None) -> "Candidates":
        if basedoc:
            return cls.from_file(basedoc, model)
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

    def matching(self, queries: int, owners: np.ndarray, keys: np.ndarray) -> Exclusions:
        """For each query, the candidates that have one of the keys that it owns."""
        own_keys = self.keys(self.bags)
        order = np.argsort(own_keys, kind="stable")
        by_owner = np.argsort(owners, kind="stable")
        first, stop = (np.searchsorted(own_keys[order], keys[by_owner], side) for side in ("left", "right"))
        counts = np.bincount(owners[by_owner], stop - first, queries).astype(np.int64)
        return Exclusions(order[expand_ranges(first, stop - first)].astype(np.int32), offsets_of(counts))
