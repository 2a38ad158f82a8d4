"""The triples, or the edges, of rows, a table, a file or a folder."""

import contextlib
import logging
import os
from collections.abc import Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.graph import layouts
from embedgpu.graph.facts import HEAD, RELATION, TAIL
from embedgpu.graph.plausibility import check_first_row, check_later_rows, check_order, refuse_other_formats
from embedgpu.graph.roles import TripleReading
from embedgpu.system.threads import available_cores, ordered_map
from embedgpu.tabular.ids import IdColumn, Ids, as_array
from embedgpu.tabular.layout import Format, Layout
from embedgpu.tabular.opening import Content, is_frame, open_table, recognize, text_of
from embedgpu.tabular.rows import (
    columns_of_records,
    columns_of_rows,
    fields_of,
    is_collection,
    is_pandas,
    with_index_as_columns,
)

if TYPE_CHECKING:
    from embedgpu.tabular.columns import Column
    from embedgpu.tabular.table import Table

log = logging.getLogger("embedgpu.data")


class _Part(NamedTuple):
    """One table's columns, without the rows that lack an id."""

    ids: dict[str, IdColumn]  # By role.
    weights: np.ndarray | None
    are_whole: np.ndarray  # For each of the table's rows.
    names: dict[str, str]  # Of the columns, by role, unless they only have numbers.
    is_by_place: bool  # Nothing but its place said which column has the relations.
    is_text: bool


def _weights_of(column: "Column") -> np.ndarray:
    numbers = column.numbers()
    is_sound = (numbers >= 0) & (numbers <= np.finfo(np.float32).max)
    if not is_sound.all():
        raise column.fault(int(is_sound.argmin()), "but a weight must be a finite number, 0 or more.")
    return numbers.astype(np.float32)


def _coded(column: "Column") -> tuple[IdColumn, np.ndarray]:
    """Also gives which rows have an id. The codes of the others mean nothing."""
    cells, codes = column.factorized()
    are_present = ~cells.gaps()
    if are_present.all():
        return IdColumn(cells.ids(), codes), np.ones(len(codes), bool)
    return IdColumn(cells.take(are_present).ids(), (np.cumsum(are_present) - 1)[codes]), are_present[codes]


def _read_table(table: "Table", reading: TripleReading) -> _Part:
    chosen, is_by_place = reading.find(list(table.names))
    if "relation" in chosen and "weight" in chosen:
        raise DataError("Only the edges of a plain network can have weights. Give weight=False, or relation=False.")
    columns = table.read(list(chosen.values()))
    roles = [role for role in chosen if role != "weight"]
    ids, are_present = zip(*ordered_map(_coded, [columns[chosen[role]] for role in roles], len(roles)), strict=True)
    are_whole = np.logical_and.reduce(are_present)
    kept = slice(None) if are_whole.all() else are_whole
    coded = [column.take(kept) for column in ids]
    if is_by_place and reading.is_first and are_whole.any():
        check_order(coded, list(chosen.values()), table.origin.table)
    weights = _weights_of(columns[chosen["weight"]].take(kept)) if "weight" in chosen else None
    names = {role: name for role, name in chosen.items() if isinstance(name, str) and not name.isdecimal()}
    return _Part(
        dict(zip(roles, coded, strict=True)),
        weights,
        are_whole,
        names if names == chosen else {},
        is_by_place,
        table.origin.is_text,
    )


def _read_file(path: str, reading: TripleReading) -> _Part:
    numbering = None if reading.columns else layouts.numbering_of(path)
    if numbering:
        reading = replace(reading, columns=numbering.columns, layout={"header": numbering.has_header, **reading.layout})
    with contextlib.ExitStack() as closing:
        content, layout = Content.of(path, closing), Layout(**reading.layout)
        if recognize(path, content.head, layout) is Format.DELIMITED:
            start = text_of(content.head, layout)
            refuse_other_formats(start, f"'{path}'")
            layout = reading.layout_of(start)
        expected = reading.expected if layout.header else ["2"]
        part = _read_table(closing.enter_context(open_table(path, expected, layout, content=content)), reading)
    if not layout.header and "header" not in reading.layout and part.are_whole.any():
        check_first_row(list(part.ids.values()), f"'{path}'")
        check_later_rows(list(part.ids.values()), f"'{path}'")
    if numbering:
        for role, column in part.ids.items():
            part.ids[role] = numbering.named(column, path, role if role == "relation" else "entity", layout.encoding)
    return part


def _as_table(data: Any, reading: TripleReading) -> Any:
    if is_pandas(data, 2):
        return with_index_as_columns(data)
    if is_frame(data) and not isinstance(data, Set):  # The `edges` of NetworkX are both a set and a dictionary.
        return data
    if hasattr(data, "adjacency"):  # A graph of NetworkX's.
        data = [values | {"head": head, "tail": tail} for head, tail, values in data.edges(data=True)]
    if hasattr(data, "mapped_triples"):  # PyKEEN's factories. Those with labels have them in `triples`.
        data = data.triples if hasattr(data, "entity_to_id") else np.asarray(data.mapped_triples)
    if not is_collection(data) or hasattr(data, "tocoo"):
        raise DataError(f"Triples must be rows, a table or a path, not {type(data).__name__}.")
    rows = np.asarray(data) if getattr(data, "ndim", 1) == 2 else list(data)
    if not len(rows):
        raise DataError("There are no triples.")
    if fields_of(rows[0]) is not None:
        return columns_of_records(rows)
    columns = columns_of_rows(rows)
    if len(columns) < 2:
        raise DataError("Each row must be (head, relation, tail), or for a plain network each must be (node, node).")
    if reading.is_header(list(rows[0])):
        raise DataError("The first row is a header. Give the file's path, or make dictionaries of the rows.")
    return dict(enumerate(columns))


def _parts_of(data: Any, reading: TripleReading, split: str | None) -> list[_Part]:
    if not isinstance(data, str | os.PathLike):
        with open_table(_as_table(data, reading), layout=Layout(**reading.layout)) as table:
            return [_read_table(table, reading)]

    def read(path: str) -> _Part:
        try:
            return _read_file(path, reading)
        except DataError as error:
            raise error if path in str(error) else DataError(f"In '{path}': {error}") from None

    paths = layouts.files_of(data, split)
    parts = list(ordered_map(read, paths, available_cores()))
    for path, part in zip(paths, parts, strict=True):
        if (part.ids.keys(), part.weights is None) != (parts[0].ids.keys(), parts[0].weights is None):
            raise DataError(f"'{paths[0]}' and '{path}' differ in their columns of relations or of weights.")
    return parts


def _spelled_alike(names: list[np.ndarray], *, are_texts: bool) -> list[np.ndarray]:
    """The 7 of a column of numbers is the "7" of a column of texts. In files of text, all ids are then texts."""
    texts = [each for each in names if each.dtype == object]
    if len(texts) in (0, len(names)):
        return names
    known = {name for each in texts for name in each.tolist() if isinstance(name, str)}

    def spelled(numbers: np.ndarray) -> np.ndarray:
        return as_array(str(number) if are_texts or str(number) in known else number for number in numbers.tolist())

    return [each if each.dtype == object else spelled(each) for each in names]


def _numbered(columns: list[IdColumn], *, are_texts: bool) -> tuple[Ids, list[np.ndarray]]:
    """The ids of all the columns, and for each column the numbers of its names among those."""
    used = list(ordered_map(IdColumn.used, columns, available_cores()))
    names = _spelled_alike([column.names[own] for column, own in zip(columns, used, strict=True)], are_texts=are_texts)
    kind = np.int64 if all(each.dtype == np.int64 for each in names) else object
    ids, numbers = Ids.with_numbers(np.concatenate(names, dtype=kind))
    tables = [np.zeros(len(column.names), np.int32) for column in columns]
    for table, own, theirs in zip(tables, used, np.split(numbers, np.cumsum(list(map(len, used)))[:-1]), strict=True):
        table[own] = theirs
    return ids, tables


class Triples(NamedTuple):
    """Rows in the order in which they were given. Those that lack an id are left out."""

    entities: Ids
    relations: Ids | None  # A plain network has none. Its edges have the relation 0.
    numbers: np.ndarray  # int32 (rows, 3)
    weights: np.ndarray | None
    are_whole: np.ndarray  # For each row that was given, whether it is among these.
    columns: dict[str, str]  # The names of those that were read, by role.
    is_by_place: bool

    @classmethod
    def of(cls, data: Any, reading: TripleReading, split: str | None = layouts.TRAIN) -> "Triples":
        """Of a folder that has splits, it reads that one, or with None all."""
        parts = _parts_of(data, reading, split)
        are_whole = np.concatenate([part.are_whole for part in parts])
        if not are_whole.any():
            raise DataError("There are no triples.")
        if not are_whole.all():
            log.warning(f"skipped {np.count_nonzero(~are_whole):,} of {len(are_whole):,} rows that have an empty cell")
        numbers = np.zeros((np.count_nonzero(are_whole), 3), np.int32)
        firsts = np.cumsum([0, *(len(part.ids["head"].codes) for part in parts)]).tolist()

        def number(places: dict[str, int]) -> Ids:
            targets = [(part.ids[role], first, place) for part, first in zip(parts, firsts, strict=False)
                       for role, place in places.items()]  # fmt: skip
            ids, tables = _numbered([column for column, _, _ in targets], are_texts=any(part.is_text for part in parts))
            for (column, first, place), table in zip(targets, tables, strict=True):
                numbers[first : first + len(column.codes), place] = table[column.codes]
            return ids

        entities = number({"head": HEAD, "tail": TAIL})
        relations = number({"relation": RELATION}) if "relation" in parts[0].ids else None
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(
            entities,
            relations,
            numbers,
            np.concatenate(weights) if weights else None,
            are_whole,
            parts[0].names,
            parts[0].is_by_place,
        )

    def numbered_as(self, entities: Ids, relations: Ids | None) -> np.ndarray:
        """The rows with the numbers that a model gives these ids, or -1."""
        if (relations is None) != (self.relations is None):
            wanted = "pairs of nodes, as it is a plain network" if relations is None else "triples with a relation"
            raise DataError(f"This graph needs {wanted}.")
        numbers = np.zeros_like(self.numbers)
        numbers[:, [HEAD, TAIL]] = entities.find(self.entities.names).astype(np.int32)[self.numbers[:, [HEAD, TAIL]]]
        if relations is not None and self.relations is not None:
            numbers[:, RELATION] = relations.find(self.relations.names)[self.numbers[:, RELATION]]
        return numbers
