"""JSON Lines. Only the wanted values are taken out of a record, and its bytes stay as they are."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.core.texts import TEXT_PADDING, Texts
from embedgpu.system.streams import check_line_length, named_failure
from embedgpu.tabular import arrays, json_scan
from embedgpu.tabular.columns import Column, describe_nesting
from embedgpu.tabular.json_scan import BLANK, OPEN_LIST, OPEN_OBJECT, QUOTE
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import describe_absence, dotted_splits, plain
from embedgpu.tabular.origin import TableOrigin
from embedgpu.tabular.table import BATCH_SIZE, Batch, Loader, Table

_NULL_STARTS = list(b"nN")  # Python writes NaN for a missing value.
_HEAD_SIZE = 1 << 20
_LF = ord("\n")


def _first_bytes(values: Texts) -> np.ndarray:
    """Each value's first byte, which tells its type, or 0 for one that is absent."""
    return np.where(values.stops > values.starts, values.data[values.starts], 0)


def _only(values: Texts, are_kept: np.ndarray) -> Texts:
    """The same rows, in which the other values are absent."""
    return Texts(values.data, values.starts, np.where(are_kept, values.stops, values.starts))


class JsonObjects:
    """JSON texts, one for each row, with the members of those that are objects. An absent value is an empty text."""

    def __init__(self, texts: Texts) -> None:
        self.texts = texts
        self.members = json_scan.scan(texts)
        self.are_objects = self.members.firsts == OPEN_OBJECT
        keys = json_scan.unescaped(Texts(texts.data, self.members.key_starts, self.members.key_stops))
        encoded = keys.dictionary_encode()
        self.keys = [key.decode(errors="surrogateescape") for key in encoded.dictionary.to_pylist()]
        self._key_numbers = arrays.as_numpy(encoded.indices)

    @functools.cached_property
    def _plain_keys(self) -> list[str]:
        return list(map(plain, self.keys))

    def _with_keys(self, are_wanted: Sequence[bool]) -> np.ndarray:
        """The members that have one of the marked keys."""
        members = np.flatnonzero(np.array(are_wanted, bool)[self._key_numbers])
        return members[self.are_objects[self.members.owners[members]]]

    def _values(self, members: np.ndarray) -> Texts:
        """Each row's value among these members. Of a repeated key the last counts, as in Python and JavaScript."""
        owners = self.members.owners[members]
        are_last = np.diff(owners, append=-1) != 0
        starts, stops = self.texts.starts.copy(), self.texts.starts.copy()
        starts[owners[are_last]] = self.members.starts[members[are_last]]
        stops[owners[are_last]] = self.members.stops[members[are_last]]
        return Texts(self.texts.data, starts, stops)

    def exactly(self, key: str) -> Texts:
        """Each row's value, as JSON, of the key that is spelled just so."""
        return self._values(self._with_keys([each == key for each in self.keys]))

    def _named(self, name: str, problems: dict[int, str]) -> Texts:
        """Like `exactly`, but in a row without that key, one that differs in case or spacing counts."""
        exact, wanted = self.exactly(name), plain(name)
        are_alike = [each == wanted and key != name for key, each in zip(self.keys, self._plain_keys, strict=True)]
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
        faults, found = self.members.faults, {}
        for row in np.flatnonzero(~self.are_objects & (faults != BLANK)).tolist():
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
    items: Texts
    owners: np.ndarray  # Each item's row.

    @classmethod
    def of(cls, values: Texts) -> "_Cells":
        members = json_scan.scan(_only(values, _first_bytes(values) == OPEN_LIST))
        return cls(values, Texts(values.data, members.starts, members.stops), members.owners)

    def nested_rows(self) -> list[int]:
        in_lists = self.owners[np.isin(_first_bytes(self.items), [OPEN_LIST, OPEN_OBJECT])]
        return [*np.flatnonzero(_first_bytes(self.values) == OPEN_OBJECT).tolist(), *in_lists.tolist()]

    def as_array(self, are_good: np.ndarray) -> Any:
        """large_binary, or lists of that if any good row has a list. Other rows are null."""
        firsts = _first_bytes(self.values)
        are_present = are_good & ~np.isin(firsts, [0, *_NULL_STARTS])
        are_lists = are_present & (firsts == OPEN_LIST)
        if not are_lists.any():
            return json_scan.unescaped(_only(self.values, are_present), are_present)
        singles = np.flatnonzero(are_present & ~are_lists)
        listed = np.flatnonzero(are_lists[self.owners] & ~np.isin(_first_bytes(self.items), _NULL_STARTS))
        owners = np.append(singles, self.owners[listed])
        starts = np.append(self.values.starts[singles], self.items.starts[listed])
        stops = np.append(self.values.stops[singles], self.items.stops[listed])
        items = json_scan.unescaped(Texts(self.values.data, starts, stops).take(np.argsort(owners, kind="stable")))
        bounds = np.append(0, np.cumsum(np.bincount(owners, minlength=self.values.size)))
        return pa.LargeListArray.from_arrays(bounds, items, mask=pa.array(~are_present))


def _lines_of(block: Sequence[bytes | memoryview]) -> Texts:
    """The lines of pieces of text, of which the last ends in LF."""
    pieces = [np.frombuffer(piece, np.uint8) for piece in block]
    return Texts.of_lines(np.concatenate([*pieces, np.zeros(TEXT_PADDING, np.uint8)]), drops_mark=True)


def _blocks(path: str, chunks: Iterable[bytes], size: int) -> Iterator[list[bytes | memoryview]]:
    """Stretches of whole lines, which exceed `size` bytes by less than one line. Nothing is copied."""
    block: list[bytes | memoryview] = []
    block_size = 0
    for chunk in chunks:
        start = 0
        while end := chunk.find(b"\n", start + max(0, size - block_size - 1)) + 1:
            yield [*block, memoryview(chunk)[start:end]]
            block, block_size, start = [], 0, end
        if start < len(chunk):
            block.append(memoryview(chunk)[start:])
            block_size += len(chunk) - start
            check_line_length(path, block_size - size)  # A line may be full of CR, which `chunks` takes for its end.
    if block:
        yield block if block[-1][-1] == _LF else [*block, b"\n"]


class JsonLinesTable(Table):
    """Every line is a row. With `keep_records`, a batch's records are its lines, as `JsonObjects`."""

    format = Format.JSON_LINES

    def __init__(self, path: str, chunks: Iterator[bytes]) -> None:
        """`chunks` is the text as UTF-8."""
        self.origin = TableOrigin.of_text(path)
        self._path = path
        head = next(chunks, b"")
        self._chunks: Iterator[bytes] = itertools.chain([head], chunks)
        if b"\n" not in head and b"\r" in head[:-1]:  # The line ends of old Macs.
            self._chunks = (chunk.replace(b"\r", b"\n") for chunk in self._chunks)
        self._found: set[Any] = set()  # The names that some record has had.

    @functools.cached_property
    def _first_records(self) -> JsonObjects:
        with named_failure(self._path):
            head = []

            def remembered() -> Iterator[bytes]:
                for chunk in self._chunks:
                    head.append(chunk)
                    yield chunk

            first = next(_blocks(self._path, remembered(), _HEAD_SIZE), [b"\n"])
            self._chunks = itertools.chain(head, self._chunks)
            return JsonObjects(_lines_of(first))

    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return self._first_records.keys

    def has(self, name: Any) -> bool:
        return bool(self._first_records.find(str(name), {}).lengths.any())

    def can_read(self, name: Any) -> bool:
        return not _Cells.of(self._first_records.find(str(name), {})).nested_rows()

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        first_line = 1
        with named_failure(self._path):
            for block in _blocks(self._path, self._chunks, size):
                yield functools.partial(named_failure(self._path)(self._load), block, names, first_line, keep_records)
                first_line += sum(int(np.count_nonzero(np.frombuffer(piece, np.uint8) == _LF)) for piece in block)

    def _load(
        self, block: list[bytes | memoryview], names: Sequence[Any], first_line: int, keep_records: bool
    ) -> Batch:
        records = JsonObjects(_lines_of(block))
        problems = records.problems()
        found = {name: _Cells.of(records.find(str(name), problems)) for name in names}
        for name, cells in found.items():
            problems.update(dict.fromkeys(cells.nested_rows(), describe_nesting(name)))
            if cells.values.lengths.any():
                self._found.add(name)
        places = np.arange(first_line, first_line + records.texts.size)
        are_good = np.ones(len(places), bool)
        are_good[list(problems)] = False
        columns = {
            name: Column(cells.as_array(are_good), name, self.origin, places, QUOTE not in _first_bytes(cells.values))
            for name, cells in found.items()
        }
        blanks = records.members.faults == BLANK
        return Batch(columns, places, sum(map(len, block)), records if keep_records else None, problems, blanks)

    def batches(self, names: Sequence[Any], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """A key that a record lacks is a gap. One that every record lacks is an error."""
        first_keys = self.names
        yield from super().batches(names, size)
        if not (first_keys or self._found):
            raise self.origin.table_fault("is empty.")
        for name in names:
            if name not in self._found:
                raise self.origin.table_fault(describe_absence(name, first_keys, "its first rows have"))
