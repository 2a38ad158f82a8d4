"""JSON Lines. Only the wanted values are taken out of a record, and its bytes stay as they are."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.core.texts import TEXT_PADDING, Allocate, Texts
from embedgpu.system.blocks import Block, copy_block, file_blocks, stream_blocks, with_lf_ends
from embedgpu.system.buffers import shared_buffers
from embedgpu.system.streams import named_failure
from embedgpu.tabular import arrays, json_scan
from embedgpu.tabular.columns import Column, describe_nesting
from embedgpu.tabular.json_scan import BLANK, DEEPEST, OPEN_LIST, OPEN_OBJECT, QUOTE, TOO_DEEP
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import describe_absence, dotted_splits, plain
from embedgpu.tabular.origin import TableOrigin
from embedgpu.tabular.table import BATCH_SIZE, Batch, Loader, Table

_STARTS_A_VALUE = ~np.isin(np.arange(256), list(b"\0nN"))  # Python writes NaN for a missing value.
_OPENS = np.isin(np.arange(256), [OPEN_LIST, OPEN_OBJECT])
_HEAD_SIZE = 1 << 20
_CR_BETWEEN_RECORDS = re.compile(rb"\} *\r+ *\{")


def _first_bytes(values: Texts) -> np.ndarray:
    """Each value's first byte, which tells its type, or 0 for one that is absent."""
    return np.where(values.stops > values.starts, values.data[values.starts], 0)


def have_value(values: Texts) -> np.ndarray:
    """Which of these JSON values are neither absent nor null."""
    return _STARTS_A_VALUE[_first_bytes(values)]


def are_nested(values: Texts) -> np.ndarray:
    """Which of these JSON values are objects or lists."""
    return _OPENS[_first_bytes(values)]


def _only(values: Texts, are_kept: np.ndarray) -> Texts:
    """The same rows, in which the other values are absent."""
    return Texts(values.data, values.starts, np.where(are_kept, values.stops, values.starts))


class JsonObjects:
    """JSON texts, one for each row, with the members of those that are objects. An absent value is an empty text."""

    def __init__(self, texts: Texts) -> None:
        self.texts = texts
        self.members = json_scan.scan(texts)
        self._values_by_key: dict[str, tuple[Texts, int]] = {}  # Each part of a batch asks for the same.

    @property
    def has_only_objects(self) -> bool:
        return self.members.objects == self.texts.size

    @functools.cached_property
    def are_objects(self) -> np.ndarray:
        return self.members.firsts == OPEN_OBJECT

    @functools.cached_property
    def _encoded_keys(self) -> Any:
        """Only records that lack a wanted key need a look at all of theirs."""
        keys = Texts(self.texts.data, self.members.key_starts, self.members.key_stops)
        return json_scan.unescaped(keys).dictionary_encode()

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key.decode(errors="surrogateescape") for key in self._encoded_keys.dictionary.to_pylist()]

    @property
    def _key_numbers(self) -> np.ndarray:
        return arrays.as_numpy(self._encoded_keys.indices)

    def _with_keys(self, are_wanted: Sequence[bool]) -> np.ndarray:
        """The members that have one of the marked keys."""
        members = np.flatnonzero(np.array(are_wanted, bool)[self._key_numbers])
        return members[self.are_objects[self.members.owners[members]]]

    def _values(self, members: np.ndarray) -> Texts:
        """Each row's last value among these members."""
        owners = self.members.owners[members]
        are_last = np.diff(owners, append=-1) != 0
        starts, stops = self.texts.starts.copy(), self.texts.starts.copy()
        starts[owners[are_last]] = self.members.starts[members[are_last]]
        stops[owners[are_last]] = self.members.stops[members[are_last]]
        return Texts(self.texts.data, starts, stops)

    def exactly(self, key: str) -> tuple[Texts, int]:
        """Each row's value, as JSON, of the key that is spelled just so, and how many rows have it."""
        if key not in self._values_by_key:
            self._values_by_key[key] = json_scan.select(self.texts, self.members, key.encode(errors="surrogateescape"))
        return self._values_by_key[key]

    def _named(self, name: str, problems: dict[int, str]) -> Texts:
        """Like `exactly`, but in a row without that key, one that differs in case or spacing counts."""
        (exact, found), wanted = self.exactly(name), plain(name)
        if found == self.members.objects:
            return exact
        are_alike = [key != name and plain(key) == wanted for key in self.keys]
        if not any(are_alike):
            return exact
        members = self._with_keys(are_alike)
        members = members[exact.lengths[self.members.owners[members]] == 0]
        owners = self.members.owners[members]
        are_rivals = (np.diff(owners) == 0) & (np.diff(self._key_numbers[members]) != 0)
        problem = f"has more than one key like {name!r}. Spell the name exactly."
        problems.update(dict.fromkeys(owners[1:][are_rivals].tolist(), problem))
        return _first_present(exact, self._values(members))

    def find(self, name: str, problems: dict[int, str]) -> Texts:
        """Each row's value, as JSON, of a name that may be dotted. Rows in which it is unclear join `problems`."""
        values = self._named(name, problems)
        for outer, inner in dotted_splits(name):
            objects = self._named(outer, problems)
            objects = _only(objects, (values.lengths == 0) & (_first_bytes(objects) == OPEN_OBJECT))
            if objects.lengths.any():
                values = _first_present(values, JsonObjects(objects).find(inner, problems))
        return values

    def problems(self) -> dict[int, str]:
        """What is wrong with each text that is neither an object nor blank."""
        if self.has_only_objects:
            return {}
        faults, found = self.members.faults, {}
        for row in np.flatnonzero(~self.are_objects & (faults != BLANK)).tolist():
            if faults[row] == TOO_DEEP:
                found[row] = f"is nested more than {DEEPEST:,} deep, which is the limit."
                continue
            if faults[row] < 0:
                found[row] = "is not a JSON object."
                continue
            is_cut = faults[row] == self.texts.stops[row]
            cause = "it ends too early" if is_cut else f"see byte {faults[row] - self.texts.starts[row] + 1:,}"
            found[row] = f"is not JSON ({cause}). JSON Lines has one whole object on each line."
        return found


def _first_present(first: Texts, second: Texts) -> Texts:
    has_first = first.lengths > 0
    starts = np.where(has_first, first.starts, second.starts)
    return Texts(first.data, starts, np.where(has_first, first.stops, second.stops))


class _Cells(NamedTuple):
    """One name's values, with the members of those that are lists."""

    values: Texts
    kinds: frozenset[int]  # The values' first bytes, with 0 for one that is absent.
    size: int  # Their bytes.
    items: Texts
    owners: np.ndarray  # Each item's row.

    @classmethod
    def of(cls, values: Texts) -> "_Cells":
        kinds, size = json_scan.describe(values)
        if OPEN_LIST not in kinds:
            return cls(values, kinds, size, values.take(slice(0)), np.empty(0, np.int64))
        members = json_scan.scan(_only(values, _first_bytes(values) == OPEN_LIST))
        return cls(values, kinds, size, Texts(values.data, members.starts, members.stops), members.owners)

    def nested_rows(self) -> list[int]:
        if self.kinds.isdisjoint([OPEN_LIST, OPEN_OBJECT]):
            return []
        in_lists = self.owners[are_nested(self.items)]
        return [*np.flatnonzero(_first_bytes(self.values) == OPEN_OBJECT).tolist(), *in_lists.tolist()]

    def as_array(self, bad_rows: list[int], allocate: Allocate) -> Any:
        """large_binary, or lists of that if any good row has a list. Other rows are null."""
        if self.kinds == {QUOTE} and not bad_rows:
            return json_scan.unescaped(self.values, None, allocate, self.size)
        are_present = have_value(self.values)
        are_present[bad_rows] = False
        are_lists = are_present & (_first_bytes(self.values) == OPEN_LIST)
        if not are_lists.any():
            return json_scan.unescaped(_only(self.values, are_present), are_present, allocate)
        singles = np.flatnonzero(are_present & ~are_lists)
        listed = np.flatnonzero(are_lists[self.owners] & have_value(self.items))
        owners = np.append(singles, self.owners[listed])
        starts = np.append(self.values.starts[singles], self.items.starts[listed])
        stops = np.append(self.values.stops[singles], self.items.stops[listed])
        items = json_scan.unescaped(Texts(self.values.data, starts, stops).take(np.argsort(owners, kind="stable")))
        bounds = np.append(0, np.cumsum(np.bincount(owners, minlength=self.values.size)))
        return pa.LargeListArray.from_arrays(bounds, items, mask=pa.array(~are_present))


def _form_of_pandas(table: JsonObjects) -> str | None:
    """Which `orient` of `to_json` gives an object with these members, if any does."""
    if "data" in table.keys and ("columns" in table.keys or "schema" in table.keys):
        return "'split'" if "columns" in table.keys else "'table'"
    inner = JsonObjects(Texts(table.texts.data, table.members.starts, table.members.stops))
    is_grid = inner.are_objects.all() and len(inner.members.owners) == len(table.keys) * len(inner.keys) > 0
    return "'columns' or 'index'" if is_grid and (len(table.keys) > 1 or inner.keys[0].isdecimal()) else None


def _lines_of(block: Block, allocate: Allocate) -> Texts:
    data = allocate(sum(map(len, block)) + TEXT_PADDING)
    copy_block(block, data.data)
    data[-TEXT_PADDING:] = 0
    return Texts.of_lines(data, drops_mark=True)


class JsonLinesTable(Table):
    """Every line is a row. With `keep_records`, a batch's records are its lines, as `JsonObjects`."""

    format = Format.JSON_LINES

    def __init__(self, path: str, chunks: Iterator[bytes], is_plain: bool) -> None:
        """`chunks` is the text as UTF-8. If the file `is_plain`, each batch reads its own part of it instead."""
        self.origin = TableOrigin.of_text(path)
        self.path = path
        self._is_plain = is_plain
        self._chunks = chunks if is_plain else with_lf_ends(chunks, _CR_BETWEEN_RECORDS)
        self._buffers = shared_buffers()
        self._found: set[Any] = set()  # The names that some record has had.

    def _blocks(self, size: int) -> Iterator[Block]:
        with named_failure(self.path):
            if self._is_plain:
                yield from file_blocks(self.path, size)
            else:
                yield from stream_blocks(self.path, self._chunks, size)

    @functools.cached_property
    def _first_records(self) -> JsonObjects:
        with named_failure(self.path):
            head = []

            def remembered() -> Iterator[bytes]:
                for chunk in self._chunks:
                    head.append(chunk)
                    yield chunk

            first = next(stream_blocks(self.path, remembered(), _HEAD_SIZE), None) or [b"\n"]
            self._chunks = itertools.chain(head, self._chunks)
            return JsonObjects(_lines_of(first, self._buffers.take))

    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return self._first_records.keys

    def has(self, name: Any) -> bool:
        """Whether one of its first records has a value, or a null, for `name`."""
        return bool(self._first_records.find(str(name), {}).lengths.any())

    def can_read(self, name: Any) -> bool:
        return not _Cells.of(self._first_records.find(str(name), {})).nested_rows()

    def refuse_whole_table(self, expected: Sequence[Any]) -> None:
        """Raise if it is one object in which pandas has put all rows, unless an `expected` name can be read from it."""
        records = self._first_records
        if records.are_objects.sum() != 1:
            return
        if any(self.has(name) and self.can_read(name) for name in expected):
            return
        form = _form_of_pandas(records)
        if form:
            raise self.origin.table_fault(
                f"is one JSON object, in pandas' {form} form. Save it with to_json(orient='records', lines=True)."
            )

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        for block in self._blocks(size):
            yield functools.partial(named_failure(self.path)(self._load), block, names, keep_records=keep_records)

    def _load(
        self, block: Block, names: Sequence[Any], first_line: int = 1, keep_records: bool = False,
        allocate: Allocate | None = None,
    ) -> Batch:  # fmt: skip
        """The first name's strings are unescaped into memory from `allocate`, and padded as `Texts` are."""
        records = JsonObjects(_lines_of(block, self._buffers.take))
        problems = records.problems()
        found = {name: _Cells.of(records.find(str(name), problems)) for name in names}
        for name, cells in found.items():
            problems.update(dict.fromkeys(cells.nested_rows(), describe_nesting(name)))
            if cells.size:
                self._found.add(name)
        places = np.arange(first_line, first_line + records.texts.size)
        columns = {}
        for name, cells in found.items():
            values = cells.as_array(list(problems), allocate if allocate and name == names[0] else self._buffers.take)
            columns[name] = Column(values, name, self.origin, places, is_untyped=QUOTE not in cells.kinds)
        blanks = None if records.has_only_objects else records.members.faults == BLANK
        return Batch(columns, places, sum(map(len, block)), records if keep_records else None, problems, blanks)

    def batches(self, names: Sequence[Any], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """A key that a record lacks is a gap. One that every record lacks is an error."""
        first_keys = self.names
        first_line = 1
        for block in self._blocks(size):
            with named_failure(self.path):
                batch = self._load(block, names, first_line)
            first_line += len(batch)
            if batch.problems:
                row = min(batch.problems)
                raise self.origin.fault(batch.places[row], batch.problems[row])
            if batch.blanks is not None and batch.blanks.any():
                columns = {name: column.take(~batch.blanks) for name, column in batch.columns.items()}
                batch = replace(batch, columns=columns, places=batch.places[~batch.blanks], blanks=None)
            yield batch
        if not (first_keys or self._found):
            raise self.origin.table_fault("is empty.")
        for name in names:
            if name not in self._found:
                raise self.origin.table_fault(describe_absence(name, first_keys, "its first rows have"))
