"""What the formats of tables share. `tabular` reads them all, and each format only says how its result is written."""

import abc
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.texts import Allocate
from embedgpu.curation.base import Fields, Labels, Piece, Records, first_few
from embedgpu.formats.results import Names
from embedgpu.prediction.feeds import Feed, Loader, Page
from embedgpu.tabular.table import Batch, Table
from embedgpu.text.arrow import texts_of


class _Loaded(NamedTuple):
    batch: Batch
    are_good: np.ndarray
    records: Any  # From `_records_of`.


class LabelledRows(NamedTuple):
    """The rows of a batch that are to be written, with their labels."""

    rows: np.ndarray  # Their places in the batch, in order.
    are_good: np.ndarray
    ids: np.ndarray  # -1 for no label.
    scores: np.ndarray


class TableRecords(Records):
    def __init__(self, path: str, names: Names, table: Table, fields: Fields, size: int) -> None:
        """`size` is about that of the table in bytes, or 0 if it is not known."""
        super().__init__(path, names)
        self._table, self._fields, self._size = table, fields, size
        self.origin = table.origin

    def _records_of(self, batch: Batch) -> Any:
        """What `_content` needs of a batch."""
        return batch.records

    def _stored_size(self, batch: Batch) -> int:
        """The bytes of input that a batch stands for."""
        return batch.size

    @abc.abstractmethod
    def _content(self, records: Any, labelled: LabelledRows) -> Any:
        """Some of a batch's records with their labels, for `write`."""

    def feed(self) -> Feed:
        def loaders(page_size: int) -> Iterator[Loader]:
            for load in self._table.loaders([self._fields.text], page_size, keep_records=True):
                yield functools.partial(self._load, load)

        return Feed(loaders, self._size)

    def _load(self, load_batch: Any, allocate: Allocate) -> Page:
        batch = load_batch()
        column = batch[self._fields.text]
        return Page(texts_of(column.texts(), allocate), _Loaded(batch, ~column.nulls(), self._records_of(batch)))

    def finish(self, page: Page, verdicts: Labels) -> Piece:
        loaded, part = page.origin, page.rows
        batch, are_good = loaded.batch, loaded.are_good[part]
        are_blank = np.zeros_like(are_good) if batch.blanks is None else batch.blanks[part]
        are_bad = ~are_good & ~are_blank
        ids = np.where(are_good, verdicts.ids, -1)
        kept = np.flatnonzero(ids >= 0) if verdicts.filters else np.arange(len(are_good))
        labelled = LabelledRows(part.start + kept, are_good[kept], ids[kept], verdicts.scores[kept])
        no_text = f"has no text in {self._fields.text!r}."
        return Piece(
            content=self._content(loaded.records, labelled),
            size=round(self._stored_size(batch) * len(are_good) / len(batch)),
            good=int(are_good.sum()),
            unknown=int((are_good & ~verdicts.known).sum()),
            written=len(kept),
            bad=int(are_bad.sum()),
            blank=int(are_blank.sum()),
            problems=tuple((row, batch.problems.get(part.start + row, no_text)) for row in first_few(are_bad)),
        )
