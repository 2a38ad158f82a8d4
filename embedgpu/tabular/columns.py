"""A column's cells, and reading them as texts, ids, numbers or times. Every format gives the same."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedgpu.core.counting import first_places
from embedgpu.core.lists import offsets_of
from embedgpu.errors import DataError
from embedgpu.tabular import arrays
from embedgpu.tabular.cells import as_id, describe_rounding, exact_limit, is_gap, is_missing
from embedgpu.tabular.factorizing import factorized
from embedgpu.tabular.numbers import DecimalMarks, UnreadableText, is_gap_word
from embedgpu.tabular.origin import NOT_UTF8, TableOrigin
from embedgpu.tabular.times import parse_times

_SHOWN = 40  # Characters of a cell in a message.
_SEVERAL_BUT_TUPLES = list, set, frozenset, np.ndarray
_SEVERAL = *_SEVERAL_BUT_TUPLES, tuple
_PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"


def describe_nesting(name: Any) -> str:
    return (
        f"has nested values in {name!r}, which must be text, a number or a list of them. "
        f"A name like '{name}.title' reaches into an object."
    )


@dataclass(frozen=True, eq=False)
class Column:
    """Some rows of one column. A method that cannot read a cell raises `DataError` with its place."""

    values: Any  # A `decoded` array of Arrow's, or the Python objects of a data frame in an array of NumPy's.
    name: Any
    origin: TableOrigin
    places: np.ndarray  # Each row's line or row in the table.
    is_untyped: bool = False  # The format does not tell the number 7 from the text "7".

    def __len__(self) -> int:
        return len(self.places)

    @property
    def _holds_objects(self) -> bool:
        return isinstance(self.values, np.ndarray)

    def take(self, rows: slice | np.ndarray | Sequence[int]) -> "Column":
        """The rows of a slice, of a mask or of a list of positions."""
        if isinstance(rows, slice):
            return replace(self, values=self.values[rows], places=self.places[rows])
        rows = np.asarray(rows)
        positions = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        return replace(self, values=self.values.take(positions), places=self.places[positions])

    def followed_by(self, others: Sequence["Column"]) -> "Column":
        """This column and those of later batches as one."""
        if not others:
            return self
        parts = [self, *others]
        values = [part.values for part in parts]
        if self._holds_objects:
            whole = np.concatenate(values)
        else:
            if len({each.type for each in values}) > 1:  # Only some batches of JSON Lines hold a list.
                values = [each if arrays.is_list(each.type) else _as_single_lists(each) for each in values]
            whole = pa.concat_arrays(values)
        places = np.concatenate([part.places for part in parts])
        return replace(self, values=whole, places=places, is_untyped=all(part.is_untyped for part in parts))

    def fault(self, row: int, reason: str) -> DataError:
        """An error that shows a row's cell. `reason` goes on from "has 'x' in 'name', "."""
        (text,) = self.take(slice(row, row + 1)).strings()
        return self.origin.fault(self.places[row], f"has {text[:_SHOWN]!r} in {self.name!r}, {reason}")

    def nulls(self) -> np.ndarray:
        """Which rows have no cell at all, or a null or NaN in it. An empty text is not among them."""
        if self._holds_objects:
            return np.fromiter(map(is_missing, self.values), bool, len(self))
        if pa.types.is_floating(self.values.type):
            return np.isnan(self.values.to_numpy(zero_copy_only=False))
        return arrays.are_null(self.values)

    def gaps(self) -> np.ndarray:
        """Which rows have no value: a null, NaN, a text of nothing but white space, or a list of only those."""
        if self._holds_objects:
            return np.fromiter(map(_is_empty, self.values), bool, len(self))
        if arrays.is_list(self.values.type):
            items, bounds = self.items()
            return np.diff(offsets_of(~items.gaps())[bounds]) == 0
        if arrays.is_text(self.values.type):
            return self.nulls() | arrays.as_numpy(pc.match_substring_regex(self.values, r"^\s*$"))
        return self.nulls()

    def holds_lists(self, *, keeps_tuples: bool = False) -> bool:
        if not self._holds_objects:
            return arrays.is_list(self.values.type)
        several = _SEVERAL_BUT_TUPLES if keeps_tuples else _SEVERAL
        return any(issubclass(kind, several) for kind in set(map(type, self.values)))

    def items(self, *, keeps_tuples: bool = False) -> tuple["Column", np.ndarray]:
        """The single values of all rows end to end, and where each row's start. Without lists, that is this column."""
        if not self.holds_lists(keeps_tuples=keeps_tuples):
            return self, np.arange(len(self) + 1)
        if self._holds_objects:
            several = _SEVERAL_BUT_TUPLES if keeps_tuples else _SEVERAL
            rows = [_in_order(cell) if _is_several(cell, several) else [cell] for cell in self.values]
            values = np.fromiter((value for row in rows for value in row), object)
            bounds = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        else:
            values, bounds = self.values.flatten(), arrays.list_bounds(self.values)
        return replace(self, values=values, places=np.repeat(self.places, np.diff(bounds))), bounds

    @contextlib.contextmanager
    def _named_failure(self) -> Iterator[None]:
        """For values that Arrow holds and cannot convert, such as a time in an unknown zone."""
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise self.origin.table_fault(f"has values in {self.name!r} that cannot be read: {error}") from error

    def _python_ids(self) -> list[Any]:
        """Each cell as a Python value, with integers for whole floats and None for a null."""
        with self._named_failure():
            values = self.values if self._holds_objects else arrays.python_values(self.values)
        ids = []
        for place, value in zip(self.places.tolist(), values, strict=True):
            try:
                ids.append(None if is_missing(value) else as_id(value))
            except DataError:
                raise self.origin.fault(place, f"has in {self.name!r} {describe_rounding(value)}") from None
        return ids

    def spelled(self) -> Any:
        """The cells as Arrow's large_binary, with their nulls. A list or an object among them is an error."""
        if not self._holds_objects:
            kind = self.values.type
            if arrays.is_text(kind):
                return self.values if kind == pa.large_binary() else self.values.view(pa.large_binary())
            if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
                return self.values.cast(pa.large_string()).view(pa.large_binary())
            if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
                with self._named_failure():
                    return arrays.spelled_times(self.values).view(pa.large_binary())
            if pa.types.is_nested(kind):
                raise self.origin.table_fault(describe_nesting(self.name))
        values = self._python_ids()
        for place, value in zip(self.places.tolist(), values, strict=True):
            if _is_several(value) or isinstance(value, Mapping):
                raise self.origin.fault(place, describe_nesting(self.name))
        return pa.array(list(map(_spelling, values)), pa.large_binary())

    def _spelled_items(self) -> tuple["Column", np.ndarray]:
        """Like `items`, as large_binary and without the gaps."""
        items, bounds = self.items()
        items = replace(items, values=items.spelled())
        are_present = ~items.gaps()
        return items.take(are_present), offsets_of(are_present)[bounds]

    def texts(self) -> Any:
        """Each row's text as Arrow's large_binary, empty for a null. A list's values are joined by spaces.

        A number is spelled as it was written, and the bytes of a text are neither copied nor checked.
        """
        if self._holds_objects or arrays.is_list(self.values.type):
            items, bounds = self._spelled_items()
            lists = pa.LargeListArray.from_arrays(bounds, items.values)
            return pc.binary_join(lists, pa.scalar(b" ", pa.large_binary()))
        texts = self.spelled()
        return texts.fill_null(b"") if texts.null_count else texts

    def _as_strings(self) -> Any:
        """`texts` as large_string."""
        texts = self.texts()
        try:
            return texts.cast(pa.large_string())
        except pa.ArrowInvalid:
            are_utf8 = [text.decode(errors="ignore").encode() == text for text in texts.to_pylist()]
            problem = NOT_UTF8 if self.origin.is_text else f"has bytes in {self.name!r} that are not UTF-8."
            raise self.origin.fault(self.places[are_utf8.index(False)], problem) from None

    def strings(self) -> list[str]:
        """`texts` as Python's strings."""
        return list(self._as_strings().to_pylist())

    def lists(self) -> list[list[str]]:
        """Each row's values as strings: none for a gap, one for a plain cell, and any number for a list."""
        items, bounds = self._spelled_items()
        strings = items.strings()
        return [strings[start:stop] for start, stop in pairwise(bounds.tolist())]

    def factorized(self) -> tuple["Column", np.ndarray]:
        """A column that holds each cell at least once, and each row's place in it. A cell is then read only once."""
        if self._holds_objects or not (pa.types.is_integer(self.values.type) or arrays.is_text(self.values.type)):
            return self, np.arange(len(self), dtype=np.int32)
        distinct, codes = factorized(self.values)
        return replace(self, values=distinct, places=self.places[first_places(codes, len(distinct))]), codes

    def ids(self) -> np.ndarray:
        """int64 or uint64 if all are whole numbers, and otherwise objects as they were given. A gap is 0 or None.

        Texts of an untyped format are whole numbers only if all are spelled plainly, so that 007 stays as it is.
        """
        gaps = self.gaps()
        if not gaps.any():
            return self._present_ids()
        values = self.take(~gaps).ids()
        ids = np.full(len(self), None if values.dtype == object else 0, values.dtype)
        ids[~gaps] = values
        return ids

    def _present_ids(self) -> np.ndarray:
        if self._holds_objects:
            return self._object_ids()
        kind = self.values.type
        if pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0):
            integers = _as_integers(self.values)
            return self._object_ids() if integers is None else integers
        if pa.types.is_floating(kind):
            floats = arrays.as_numpy(self.values)
            if ((np.abs(floats) < exact_limit(floats.dtype)) & (floats == np.floor(floats))).all():
                return floats.astype(np.int64)
        if self.origin.is_text and arrays.is_text(kind):
            return self._written_ids()
        return self._object_ids()

    def _written_ids(self) -> np.ndarray:
        """The ids of a file of text."""
        strings = self._as_strings()
        if self.is_untyped:
            strings = pc.utf8_trim_whitespace(strings)
            # pandas writes integers with a gap among them as 7.0.
            digits = pc.utf8_slice_codeunits(strings, 0, -2) if _all(pc.ends_with(strings, ".0")) else strings
            integers = _as_integers(digits) if _all(pc.match_substring_regex(digits, _PLAIN_INTEGER)) else None
            if integers is not None:
                return integers
        return np.asarray(strings.to_numpy(zero_copy_only=False))

    def _object_ids(self) -> np.ndarray:
        if not self._holds_objects and arrays.is_text(self.values.type):
            with self._named_failure():
                return np.asarray(self.values.to_numpy(zero_copy_only=False))
        values = self._python_ids()
        kinds = set(map(type, values))
        if all(issubclass(kind, int | np.integer) and kind not in (bool, np.timedelta64) for kind in kinds):
            integers = list(map(int, values))
            for dtype in np.int64, np.uint64:
                with contextlib.suppress(OverflowError):
                    return np.array(integers, dtype)
        if any(kind.__hash__ is None for kind in kinds):
            raise self.origin.table_fault(f"has lists or objects in {self.name!r}, but an id is one value.")
        return np.fromiter(values, object, len(values))

    def _parsed(self, parse: Callable[[list[str]], np.ndarray]) -> np.ndarray:
        """Parse each distinct text once. An `UnreadableText` becomes an error about the first row that has it."""
        encoded = self._as_strings().dictionary_encode()
        distinct, codes = encoded.dictionary.to_pylist(), arrays.as_numpy(encoded.indices)
        try:
            return parse(distinct)[codes]
        except UnreadableText as error:
            raise self.fault(int((codes == distinct.index(error.text)).argmax()), error.reason) from None

    def numbers(self, marks: DecimalMarks | None = None) -> np.ndarray:
        """float64, with NaN for a gap. Give the batches of one column the same `marks`, so that they agree."""
        if self._holds_objects:
            if not any(isinstance(value, str | bytes) or _is_several(value) for value in self.values):
                with contextlib.suppress(TypeError, ValueError, OverflowError):
                    return np.array([math.nan if is_missing(value) else float(value) for value in self.values])
        elif _is_number(self.values.type):
            return np.asarray(self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        marks = marks or DecimalMarks()
        return self._parsed(lambda texts: np.array([_number(text, marks) for text in texts], np.float64))

    def times(self, time_format: str = "", setting: str = "time_format") -> np.ndarray:
        """Values that sort as the times do: datetime64 in UTC for dates, and exact numbers for numbers.

        A gap is an error. `time_format` is as for `strptime`, and `setting` names it in messages.
        """
        gaps = self.gaps()
        if gaps.any():
            raise self.origin.fault(self.places[gaps.argmax()], f"has no time in {self.name!r}.")
        typed = self._typed_times(time_format)
        if typed is not None:
            return typed
        return self._parsed(lambda texts: parse_times(texts, time_format, setting))

    def _typed_times(self, time_format: str) -> np.ndarray | None:
        """The times, if no text has to be parsed in Python."""
        if self._holds_objects:
            kinds = set(map(type, self.values))
            if kinds and all(issubclass(kind, timedelta | np.timedelta64) for kind in kinds):
                return np.array(self.values.tolist(), "timedelta64[us]")
            return self.values.astype(np.float64) if kinds <= {float, np.float64} and not time_format else None
        values = self.values.storage if isinstance(self.values, pa.ExtensionArray) else self.values
        kind = values.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
            return arrays.as_numpy(values)
        if time_format:
            return None
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return arrays.as_numpy(values)
        if arrays.is_text(kind) and _all(pc.match_substring_regex(values, _PLAIN_INTEGER)):
            return _as_integers(values)
        return None


def _all(truths: Any) -> bool:
    return bool(arrays.as_numpy(truths).all())


def _is_number(kind: Any) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(check(kind) for check in checks)


def _as_integers(values: Any) -> np.ndarray | None:
    """Whole numbers or their digits as int64 or else uint64, or None if they fit neither."""
    for kind in pa.int64(), pa.uint64():
        with contextlib.suppress(pa.ArrowInvalid):
            return arrays.as_numpy(values.cast(kind))
    return None


def _as_single_lists(values: Any) -> Any:
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1), values, mask=values.is_null())


def _is_several(cell: Any, kinds: tuple[type, ...] = _SEVERAL) -> bool:
    return isinstance(cell, kinds) and getattr(cell, "ndim", 1) > 0


def _in_order(cell: Iterable[Any]) -> list[Any]:
    return sorted(cell, key=str) if isinstance(cell, set | frozenset) else list(cell)


def _is_empty(cell: Any) -> bool:
    return all(map(is_gap, cell)) if _is_several(cell) else is_gap(cell)


def _spelling(value: Any) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, bool | np.bool):
        return b"true" if value else b"false"
    return str(value).encode(errors="surrogatepass")


def _number(text: str, marks: DecimalMarks) -> float:
    if is_gap_word(text):
        return math.nan
    truth = {"true": 1.0, "false": 0.0}.get(text.strip().lower())
    return float(marks.with_point(text)) if truth is None else truth
