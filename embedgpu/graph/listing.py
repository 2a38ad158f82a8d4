"""Answering a table of questions into a table, and writing the entities' vectors as one."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.errors import DataError
from embedgpu.graph.facts import HEAD, RELATION, TAIL
from embedgpu.graph.graph import Graph
from embedgpu.graph.queries import COLUMN_NAMES, Answers
from embedgpu.graph.reading import Triples
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import chunks
from embedgpu.tabular.ids import Ids, as_array
from embedgpu.tabular.writing import id_column, table_writer, type_of_ids

log = logging.getLogger("embedgpu.data")
ASKED = "?"
_PLACES_AT_ONCE, _NUMBERS_AT_ONCE = 1 << 18, 1 << 23
_OPEN = -2  # The number of a cell that is asked for.


class _Listing:
    def __init__(self, graph: Graph, k: int, include_known: bool) -> None:
        self._graph, self._options = graph, {"k": k, "include_known": include_known}
        self._answering: dict[int, Callable[..., Answers]] = {
            HEAD: graph.heads,
            RELATION: graph.relations,
            TAIL: graph.tails,
        }
        self.entities, self.relations = (
            Ids(graph.entities),
            None if graph.relation_ids is None else Ids(graph.relation_ids),
        )
        ids = {HEAD: self.entities, RELATION: self.relations, TAIL: self.entities}
        self._ids = {column: own for column, own in ids.items() if own is not None}
        cells = [(COLUMN_NAMES[column], type_of_ids(own.names)) for column, own in self._ids.items()]
        self.schema = pa.schema([("query", pa.int64()), *cells, ("rank", pa.int32()), ("score", pa.float32())])

    def _table(self, queries: np.ndarray, cells: dict[int, np.ndarray], ranks: Any, scores: np.ndarray) -> Any:
        columns = [id_column(cells[column], type_of_ids(own.names)) for column, own in self._ids.items()]
        return pa.table([queries, *columns, pa.array(ranks, pa.int32()), scores], schema=self.schema)

    def _cells(self, triples: np.ndarray) -> dict[int, np.ndarray]:
        return {column: own.names[triples[:, column].clip(min=0)] for column, own in self._ids.items()}

    def tables(self, queries: np.ndarray, triples: np.ndarray) -> Iterator[Any]:
        """One for each kind of question."""
        are_whole = (triples != _OPEN).all(axis=1)
        if are_whole.any():
            cells = self._cells(triples[are_whole])
            scores = self._graph.score({COLUMN_NAMES[column]: names for column, names in cells.items()})
            yield self._table(queries[are_whole], cells, [None] * len(scores), scores)
        for asked, answer in self._answering.items():
            own = np.flatnonzero(triples[:, asked] == _OPEN)
            if len(own):
                given = {column: names for column, names in self._cells(triples[own]).items() if column != asked}
                ids, scores = answer(
                    **{COLUMN_NAMES[column]: names for column, names in given.items()}, **self._options
                )
                rows, places = np.nonzero(~np.isnan(scores))
                cells = {column: names[rows] for column, names in given.items()} | {asked: ids[rows, places]}
                yield self._table(queries[own][rows], cells, places + 1, scores[rows, places])


def _numbered(questions: Triples, listing: _Listing) -> np.ndarray:
    if any(ASKED in ids for ids in (listing.entities, listing.relations) if ids):
        raise DataError(f"The graph has the id {ASKED!r}, so a file of questions cannot use that for what is asked.")
    triples = questions.numbered_as(listing.entities, listing.relations)
    for column, ids in {HEAD: questions.entities, RELATION: questions.relations, TAIL: questions.entities}.items():
        if ids:
            triples[questions.numbers[:, column] == ids.find(as_array([ASKED]))[0], column] = _OPEN
    return triples


def write_answers(path: FilePath, graph: Graph, questions: Triples, k: int, *, include_known: bool) -> int:
    """A row with `ASKED` in one cell gets its k best answers, and one without gets its score. Returns the rows."""
    listing, count = _Listing(graph, k, include_known), 0
    triples, queries = _numbered(questions, listing), np.flatnonzero(questions.are_whole) + 1
    are_vague, are_unknown = (triples == _OPEN).sum(axis=1) > 1, (triples == -1).any(axis=1)
    if are_vague.any():
        raise DataError(f"Question {queries[are_vague.argmax()]:,} has more than one {ASKED!r}.")
    if are_unknown.all():
        raise DataError("Every question has an id that the graph does not know. Are the columns in the right order?")
    if are_unknown.any():
        first = queries[are_unknown.argmax()]
        log.warning(f"skipped {are_unknown.sum():,} questions with an id that the graph does not know; first {first:,}")
    triples, queries = triples[~are_unknown], queries[~are_unknown]
    with table_writer(path, listing.schema) as write_rows:
        for part in chunks(len(triples), _PLACES_AT_ONCE // k):
            table = pa.concat_tables(listing.tables(queries[part], triples[part])).sort_by("query")
            write_rows(table)
            count += len(table)
    return count


def write_vectors(path: FilePath, graph: Graph) -> None:
    """A column of ids, and one for each number of a vector."""
    entities, vectors = graph.entities, graph.entity_vectors
    numbers = [(str(column), pa.float32()) for column in range(vectors.shape[1])]
    schema = pa.schema([("entity", type_of_ids(entities)), *numbers])
    with table_writer(path, schema) as write_rows:
        for part in chunks(len(entities), _NUMBERS_AT_ONCE // len(numbers)):
            write_rows(pa.table([id_column(entities[part], schema[0].type), *vectors[part].T.copy()], schema=schema))
