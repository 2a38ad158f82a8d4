"""Features as rows of a table: which there are, how much each counts, and who has which."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.core.lists import offsets_of
from embedgpu.errors import DataError
from embedgpu.recommend.attributes import Features
from embedgpu.tabular.ids import Ids, as_array
from embedgpu.text.folding import pieces_of

_MOST_FEATURES = 1 << 17
_MOST_TRAINED = {"item": 32, "user": 256}  # Of one. An item's are summed wherever it is scored, and a user's only once.
_SKETCH_WIDTH = 1024
_LEAST_IDF = 0.01


class _Entries(NamedTuple):
    """Each row's features, by their names."""

    rows: np.ndarray
    names: np.ndarray  # The words of texts, or the numbers of a matrix' columns.
    weights: np.ndarray

    @classmethod
    def of(cls, values: Any) -> "_Entries":
        if sparse.issparse(values):
            entries = values.tocoo()
            return cls(entries.row, entries.col, entries.data.astype(np.float64))
        words = [
            dict.fromkeys(word for word in pieces_of(text) if not word.isascii() or word.isalnum()) for text in values
        ]
        rows = np.repeat(np.arange(len(words)), list(map(len, words)))
        return cls(rows, np.fromiter((word for own in words for word in own), object, len(rows)), np.ones(len(rows)))


class FeatureTable(NamedTuple):
    """The features of a model's items, or of its users."""

    role: str
    names: Ids  # The most frequent first.
    idf: np.ndarray
    matrix: Any  # CSR, with a row for each item or user, which has the features that are trained.
    vectors: (
        np.ndarray
    )  # What training has made of each feature, and its sums for Adagrad. Before that, both are empty.
    squares: np.ndarray

    @classmethod
    def of(cls, features: Features, owners: Ids, role: str) -> "FeatureTable":
        """A feature that only one has would just repeat its id, so it is left out unless there are no others."""
        entries = _Entries.of(features.values)
        if not len(entries.names):
            raise DataError(f"{role}_features holds no features.")
        names = Ids.distinct(entries.names)
        counts = np.bincount(names.find(entries.names))
        kept = np.argsort(-counts, kind="stable")[: min(_MOST_FEATURES, np.count_nonzero(counts > 1) or len(counts))]
        idf = np.log((len(np.unique(entries.rows)) + 1) / (counts[kept] + 0.5)).clip(_LEAST_IDF).astype(np.float32)
        nobody = sparse.csr_array((0, len(kept)), dtype=np.float32)
        table = cls(role, Ids(as_array(names.names[kept].tolist())), idf, nobody, np.empty((0, 0), np.float32), idf[:0])
        return table.with_owners(owners, features)

    @property
    def is_of_matrix(self) -> bool:
        return self.names.names.dtype != object

    def _weighted(self, values: Any, most: int) -> Any:
        """A CSR row of length 1 for each of the texts or rows, with at most so many of its known features."""
        require_same_form(values, of_matrix=self.is_of_matrix)
        count, entries = (values.shape[0] if sparse.issparse(values) else len(values)), _Entries.of(values)
        columns = self.names.find(entries.names)
        rows, weights, columns = (each[columns >= 0] for each in (entries.rows, entries.weights, columns))
        weights = weights * self.idf[columns]
        sizes = np.bincount(rows, minlength=count)
        if sizes.max(initial=0) > most:  # The best are rare enough to tell much, and common enough to be learned.
            order = np.lexsort((-np.abs(weights) * (1 + self.idf.max() - self.idf[columns]), rows))
            kept = order[np.arange(len(order)) - offsets_of(sizes)[rows[order]] < most]
            rows, weights, columns = rows[kept], weights[kept], columns[kept]
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        return sparse.csr_array((weights.astype(np.float32), (rows, columns)), (count, len(self.names)))

    def rows_of(self, values: Any) -> Any:
        """Rows like those of `matrix`."""
        return self._weighted(values, _MOST_TRAINED[self.role])

    def sketches(self, values: Any) -> Any:
        """CSR rows with all known features, in a bounded number of columns. Those that share one have random signs."""
        features = np.arange(len(self.names))
        signs = np.where(features * 0x9E3779B1 & 1 << 31, np.float32(-1), np.float32(1))
        folding = sparse.csr_array((signs, (features, features % _SKETCH_WIDTH)))
        return self._weighted(values, most=len(self.names)) @ folding

    def with_owners(self, owners: Ids, features: Features | None = None) -> "FeatureTable":
        """With a row for each of the model's items or users. Those that `features` names get new ones."""
        matrix = self.matrix.copy()
        matrix.resize(len(owners), len(self.names))
        if features is None:
            return self._replace(matrix=matrix)
        sources = np.arange(len(owners))
        sources[owners.find(features.owners)] = len(owners) + np.arange(len(features.owners))
        return self._replace(matrix=sparse.vstack([matrix, self.rows_of(features.values)], format="csr")[sources])


def require_same_form(values: Any, *, of_matrix: bool) -> None:
    if sparse.issparse(values) != of_matrix:
        raise DataError(
            "Give these features in the form that those of `fit` had: a matrix or vectors, or else texts, tags and "
            "attributes."
        )
