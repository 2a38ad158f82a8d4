"""Making the training lines of a batch of rows, a column at a time. It imports pyarrow, so import it late."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedgpu.core.lists import offsets_of
from embedgpu.system.buffers import Buffers
from embedgpu.tabular import arrays
from embedgpu.tabular.columns import Column
from embedgpu.tabular.origin import NOT_UTF8
from embedgpu.tabular.table import Batch
from embedgpu.text.arrow import texts_of
from embedgpu.text.line_format import LineFormat, Lines, spelling_of
from embedgpu.text.spacing import space_words

_BYTES = pa.large_binary()


def _encoded(texts: Sequence[str]) -> Any:
    return pa.array([text.encode(errors="surrogateescape") for text in texts], _BYTES)  # A flag may hold any bytes.


def _between(data: np.ndarray, bounds: np.ndarray) -> Any:
    return pa.Array.from_buffers(_BYTES, len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def _are_filled(texts: Any) -> np.ndarray:
    return np.diff(arrays.offsets(texts)) > 0


def _not_utf8(values: Any, owners: np.ndarray, column: Column) -> dict[int, str]:
    """The problem of each row that owns a value which is not UTF-8."""
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        problem = NOT_UTF8 if column.origin.is_text else f"has bytes in {column.name!r} that are not UTF-8."
        pairs = zip(owners.tolist(), values.to_pylist(), strict=True)
        return {row: problem for row, value in pairs if value.decode(errors="ignore").encode() != value}
    return {}


def _joined(parts: list[Any], separator: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and the bounds of a line for each of the `rows`, which is made of its parts that are not empty."""
    if not len(rows):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    separators, pieces, has_begun = _encoded(["", separator]), [], np.zeros(len(rows), bool)
    for whole in parts:
        part = whole if len(whole) == len(rows) else whole.take(rows)
        are_filled = _are_filled(part)
        pieces += [separators.take((has_begun & are_filled).astype(np.int8)), part]
        has_begun |= are_filled
    lines = pc.binary_join_element_wise(*pieces, pa.scalar(b"\n", _BYTES), pa.scalar(b"", _BYTES))
    bounds = arrays.offsets(lines)
    return np.frombuffer(lines.buffers()[2], np.uint8, bounds[-1]), bounds


class LineMaker:
    """Any number of threads may use one."""

    def __init__(self) -> None:
        self._buffers = Buffers()

    def _spaced(self, values: Any, form: LineFormat) -> tuple[Any, np.ndarray]:
        """Each text with single spaces, and which of them may hold markup."""
        texts = texts_of(values, self._buffers.take)
        out, bounds = self._buffers.take(len(texts.data)), np.empty(texts.size + 1, np.int64)
        prefix, are_suspect = np.array(list(os.fsencode(form.label_prefix)), np.uint8), np.empty(texts.size, bool)
        space_words(texts, prefix, out, bounds, are_suspect)
        return _between(out, bounds), are_suspect

    def _documents(self, values: Any, form: LineFormat) -> tuple[Any, int]:
        """Each text with single spaces and without markup, and the number of words that were escaped."""
        documents, are_suspect = self._spaced(values, form)
        if not are_suspect.any():
            return documents, 0
        lists = pc.split_pattern(documents.filter(are_suspect), " ")
        words, are_suspect_words = self._spaced(lists.flatten(), form)
        suspects = words.filter(are_suspect_words)
        encoded = suspects.dictionary_encode()
        distinct = (word.decode(errors="surrogateescape") for word in encoded.dictionary.to_pylist())
        safe = _encoded(list(map(form.as_text, distinct))).take(encoded.indices)
        words = pc.replace_with_mask(words, pa.array(are_suspect_words), safe)
        texts = pc.binary_join(pa.LargeListArray.from_arrays(arrays.list_bounds(lists), words), pa.scalar(b" ", _BYTES))
        return pc.replace_with_mask(documents, pa.array(are_suspect), texts), pc.not_equal(suspects, safe).true_count

    @staticmethod
    def _label_values(batch: Batch, form: LineFormat, problems: dict[int, str]) -> tuple[Any, np.ndarray]:
        """Those of all the columns end to end, and the row of each."""
        all_values, all_owners = [], []
        for name in form.labels:
            items, bounds = batch[name].items()
            values, owners = items.texts(), np.repeat(np.arange(len(batch)), np.diff(bounds))
            problems |= _not_utf8(values, owners, batch[name])
            if form.label_separator:
                parts = pc.split_pattern(values, os.fsencode(form.label_separator))
                values, owners = parts.flatten(), np.repeat(owners, np.diff(arrays.list_bounds(parts)))
            all_values.append(values)
            all_owners.append(owners)
        return pa.concat_arrays(all_values), np.concatenate(all_owners)

    @staticmethod
    def _labels(values: Any, owners: np.ndarray, are_kept: np.ndarray, form: LineFormat) -> tuple[Any, dict[str, int]]:
        """Each kept row's labels as one text, without repeats, and the first row of each spelling."""
        encoded, numbers = values.dictionary_encode(), {"": 0}
        distinct = (spelling_of(value.decode(errors="surrogateescape")) for value in encoded.dictionary.to_pylist())
        of_distinct = np.array([numbers.setdefault(spelling, len(numbers)) for spelling in distinct], np.int64)
        labels, spellings = of_distinct[arrays.as_numpy(encoded.indices)], list(numbers)
        order = np.argsort(owners, kind="stable")
        order = order[are_kept[owners[order]] & (labels[order] > 0)]
        order = order[np.sort(np.unique(owners[order] * len(spellings) + labels[order], return_index=True)[1])]
        labels, owners = labels[order], owners[order]
        tokens = _encoded(list(map(form.label_token, spellings))).take(labels)
        lists = pa.LargeListArray.from_arrays(offsets_of(np.bincount(owners, minlength=len(are_kept))), tokens)
        firsts = np.sort(np.unique(labels, return_index=True)[1])
        first_rows = {spellings[label]: int(row) for label, row in zip(labels[firsts], owners[firsts], strict=True)}
        return pc.binary_join(lists, pa.scalar(b"\t" if form.label_doc else b" ", _BYTES)), first_rows

    def _lines(
        self, texts: list[Any], labels: tuple[Any, np.ndarray] | None, are_kept: np.ndarray, form: LineFormat
    ) -> Lines:
        skipped: Counter[str] = Counter()

        def require(condition: np.ndarray, reason: str) -> None:
            skipped[reason] = int(np.count_nonzero(are_kept & ~condition))
            are_kept[~condition] = False

        cleaned = [self._documents(values, form) for values in texts]
        documents, label_texts = [each for each, _ in cleaned], []
        first_rows: dict[str, int] = {}
        filled = [_are_filled(each) for each in documents]
        if documents:  # In labelDoc the first document is the query, and no other may slide into its place.
            require(filled[0] if form.label_doc else np.any(filled, axis=0), "with no text")
        if labels:
            label_text, first_rows = self._labels(*labels, are_kept, form)
            require(_are_filled(label_text), "with no label")
            label_texts = [label_text]
        elif form.common_label:
            label_texts = [pa.repeat(_encoded([form.label_token(form.common_label)])[0], len(are_kept))]
        elif form.label_doc and len(documents) > 1:
            require(np.any(filled[1:], axis=0), "with no second document")
        rows = np.flatnonzero(are_kept)
        parts, separator = (documents + label_texts, "\t") if form.label_doc else (label_texts + documents, " ")
        escaped = sum(count for _, count in cleaned)
        return Lines(*_joined(parts, separator, rows), rows, +skipped, labels=first_rows, escaped=escaped)

    def of_batch(self, batch: Batch, form: LineFormat) -> Lines:
        """Without the weights. A bad record raises nothing."""
        problems, texts = dict(batch.problems), [batch[name].texts() for name in form.text]
        for name, values in zip(form.text, texts, strict=True):
            problems |= _not_utf8(values, np.arange(len(batch)), batch[name])
        labels = self._label_values(batch, form, problems) if form.labels else None
        are_records = np.ones(len(batch), bool) if batch.blanks is None else ~batch.blanks
        are_records[list(problems)] = False
        lines = self._lines(texts, labels, are_records, form)
        lines.problems = problems
        return lines

    def of_plain_lines(self, lines: Lines, form: LineFormat) -> Lines:
        """Each line as one text, with the `common_label`. Blank lines are left out without a word."""
        labelled = self._lines([_between(lines.text, lines.bounds)], None, np.ones(len(lines.rows), bool), form)
        labelled.skipped.clear()
        return labelled
