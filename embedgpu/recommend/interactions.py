"""Who has which items, as a matrix."""

import logging
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.events import as_weights, opened
from embedgpu.recommend.ids import Ids, Places
from embedgpu.recommend.roles import TableReading, are_unnamed

log = logging.getLogger("embedgpu.data")


def as_matrix(matrix: Any) -> Any:
    """A copy of a sparse matrix, in which an item stands once in a row and no weight is 0."""
    if matrix.ndim > 2:
        raise DataError(f"A matrix has two dimensions, and this one has {matrix.ndim}.")
    if matrix.ndim == 1:
        matrix = matrix.reshape(1, -1)
    entries = matrix.tocoo()
    weights = as_weights(entries.data)
    summed = sparse.csr_array((weights, (entries.row, entries.col)), entries.shape)
    summed.sum_duplicates()
    if (weights < 0).any():  # Where a dislike cancels a purchase, the user still has the item.
        dislikes = sparse.csr_array((weights.clip(max=0), (entries.row, entries.col)), entries.shape)
        dislikes.sum_duplicates()
        summed.data = np.where(summed.data == 0, dislikes.data, summed.data)
    summed.data = as_weights(summed.data)
    summed.eliminate_zeros()
    return summed


def matrix_of(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]) -> Any:
    """Pairs with a negative number are left out."""
    known = (rows >= 0) & (columns >= 0)
    return as_matrix(sparse.coo_array((weights[known], (rows[known], columns[known])), shape))


class Interactions(NamedTuple):
    users: Ids
    items: Ids
    matrix: Any  # The summed weights.
    moments: np.ndarray | None  # For each of its entries, a number that grows with time.
    columns: dict[str, Any]  # The names of the table's users, items and weights, by role.

    @classmethod
    def of(cls, data: Any, reading: TableReading, expected_users: Ids | None = None) -> "Interactions":
        """Read a sparse matrix or a table. Times matter only to training, which expects no users."""
        if sparse.issparse(data):
            if reading != TableReading(remembered=reading.remembered):
                raise DataError("A matrix has no columns to name: its rows are users, and its columns items.")
            matrix = as_matrix(data)
            return cls(Places(np.arange(matrix.shape[0])), Places(np.arange(matrix.shape[1])), matrix, None, {})
        with opened(data, reading, expected_users) as source:
            chosen = source.choose(with_times=expected_users is None)
            rows = source.events(chosen)
        unused = source.unused(chosen)
        if unused and expected_users is None:
            log.info(f"the columns {', '.join(map(repr, unused))} are not used; weight= and time= can name one")
        users, items = Ids.distinct(rows.ids["user"]), Ids.distinct(rows.ids["item"])
        owners, owned = users.find(rows.ids["user"]), items.find(rows.ids["item"])
        matrix = matrix_of(owners, owned, rows.weights, (len(users), len(items)))
        moments = None
        if chosen.times:
            pairs, firsts = np.unique(owners * len(items) + owned, return_index=True)
            entries = matrix.tocoo()
            moments = firsts[np.searchsorted(pairs, entries.row * np.int64(len(items)) + entries.col)]
        names = {} if are_unnamed(source.table.names) else chosen.ids | {"weight": chosen.weight}
        return cls(users, items, matrix, moments, {role: name for role, name in names.items() if type(name) is str})
