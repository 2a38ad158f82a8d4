"""From the ids of one question or many to numbers, and from rankings back to ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.errors import DataError
from embedgpu.graph.facts import HEAD, RELATION, TAIL
from embedgpu.graph.fitted import Fitted
from embedgpu.tabular.ids import Ids, as_array, read_ids
from embedgpu.tabular.rows import is_collection

COLUMN_NAMES = {HEAD: "head", RELATION: "relation", TAIL: "tail"}


class Answers(NamedTuple):
    """The best first. For many questions each has a row, in which a place without an answer has the score NaN."""

    ids: np.ndarray
    scores: np.ndarray


def _numbers_of(given: Any, ids: Ids, column: int) -> np.ndarray:
    """Without dimensions for one id. A tuple is one id if the graph has it."""
    role = "relation" if column == RELATION else "entity"
    if is_collection(given) and given not in ids:
        return ids.numbers_of(read_ids(given, COLUMN_NAMES[column]), role)
    one = given.item() if isinstance(given, np.ndarray) else given
    return ids.numbers_of(as_array([one]), role).reshape(())


class Questions(NamedTuple):
    triples: np.ndarray  # The column that is asked for has 0.
    asked: int
    is_one: bool

    @classmethod
    def of(cls, fitted: Fitted, given: Mapping[int, Any], asked: int) -> "Questions":
        """`given` has ids for the other columns. One id serves all the questions."""
        given = dict(given)
        if fitted.relations is None:
            if asked == RELATION or given.pop(RELATION, None) is not None:
                raise DataError("This graph is a plain network, which has no relations.")
            if asked == HEAD:  # An edge has no direction.
                given, asked = {HEAD: given[TAIL]}, TAIL
        numbers = {}
        for column, names in given.items():
            if names is None:
                raise DataError(f"The question needs a {COLUMN_NAMES[column]}.")
            ids = fitted.relations if column == RELATION and fitted.relations else fitted.entities
            numbers[column] = _numbers_of(names, ids, column)
        lengths = {COLUMN_NAMES[column]: len(each) for column, each in numbers.items() if each.ndim}
        if len(set(lengths.values())) > 1:
            listing = " and ".join(f"{length:,} {name}s" for name, length in lengths.items())
            raise DataError(f"There are {listing}. Give as many of each, or one for all.")
        triples = np.zeros((max(lengths.values(), default=1), 3), np.int32)
        for column, each in numbers.items():
            triples[:, column] = each
        return cls(triples, asked, is_one=not lengths)

    def answers(self, ranking: Ranking, ids: Ids) -> Answers:
        if self.is_one:
            is_listed = ranking.top_ids[0] >= 0
            return Answers(ids.names_of(ranking.top_ids[0, is_listed]), ranking.top_scores[0, is_listed])
        return Answers(ids.names_of(ranking.top_ids), ranking.top_scores)
