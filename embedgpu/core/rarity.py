"""`-idf`: rare features start with long rows and take long steps, and common ones with short rows and short steps.

Random rows are nearly orthogonal, so before any training such a model scores two texts by the rare words that they
share. Training then goes as if each feature were weighted by its rarity, but the table needs no weights to be used.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.initial import Draw
from embedgpu.core.tables import Regions

_USUAL_RARITY = 5  # That of a feature in one text of 150. Its first steps are those of plain SGD.
_LEAST_RARITY = 0.01


@compiled
def _count_texts(corpus: Corpus, first_label: int, first_bucket: int, last_bag: np.ndarray, counts: np.ndarray) -> int:
    """Add to each feature's count the bags that hold it. Returns how many bags hold any."""
    texts = 0
    for bag in range(len(corpus.bag_starts) - 1):
        is_text = False
        for position in range(corpus.bag_starts[bag], corpus.bag_starts[bag + 1]):
            row = corpus.tokens[position]
            if last_bag[row] != bag and not first_label <= row < first_bucket:
                last_bag[row], is_text = bag, True
                counts[row] += 1
        texts += int(is_text)
    return texts


def count_texts(corpora: Iterable[Corpus], regions: Regions) -> np.ndarray:
    """For each row the number of texts that hold it, and last the number of all texts."""
    counts, labels = np.zeros(sum(regions) + 1, np.int64), regions.span("labels")
    for corpus in corpora:
        counts[-1] += _count_texts(corpus.on_host(), labels.start, labels.stop, np.full(sum(regions), -1), counts)
    return counts


class Rarity(NamedTuple):
    """Each row's inverse document frequency."""

    of_rows: np.ndarray  # float32

    @classmethod
    def of(cls, counts: np.ndarray, regions: Regions) -> "Rarity":
        """By BM25's formula, from `count_texts`."""
        values = np.log((counts[-1] + 1) / (counts[:-1] + 0.5)).clip(_LEAST_RARITY).astype(np.float32)
        values[regions.span("labels")] = _USUAL_RARITY
        return cls(values)

    def scaled(self, start: Draw, regions: Regions, settings: Settings) -> Draw:
        """Labels start as long as a row may be, so that they stay apart while the features find their places.

        Two tables start as the same, so that a word matches itself.
        """
        labels, scales = np.empty((regions.labels, settings.dim), np.float32), self.of_rows.copy()
        start.fill(regions.words, labels)
        scales[regions.span("labels")] = settings.norm / np.linalg.norm(labels, axis=1).clip(1e-30)
        return start._replace(scales=scales)

    @property
    def squares(self) -> np.ndarray:
        """Adagrad's first sums. A weight w on a feature would make its row's steps count w^2 times."""
        return (_USUAL_RARITY / self.of_rows) ** 4
