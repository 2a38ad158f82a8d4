"""What the formats of tables share. `tabular` reads them all, and each format only says how its result is written."""

import abc
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.texts import Allocate
from embedgpu.curation.base import PROBLEMS_SHOWN, Fields, Labels, Piece, Records
from embedgpu.formats.results import Names
from embedgpu.prediction.feeds import Feed, Loader, Page
from embedgpu.tabular.table import Batch
from embedgpu.text.arrow import texts_of
from embedgpu.text.source import Source


class LabelledRows(NamedTuple):
    """The rows of a batch that are to be written, with their labels."""

    rows: np.ndarray  # Their places in the batch, in order.
    are_good: np.ndarray
    ids: np.ndarray  # -1 for no label.
    scores: np.ndarray


class TableRecords(Records):
    def __init__(self, table: Any, names: Names, fields: Fields) -> None:
        """`table` is the open `Table` of a file."""
        super().__init__(table.origin, names)
        self._table, self._fields = table, fields
        self._size = Source.single(table.path).size  # About that of the table in bytes, or 0 if it is not known.

    @abc.abstractmethod
    def _content(self, batch: Batch, labelled: LabelledRows) -> Any:
        """Some of a batch's records with their labels, for `write`."""

    def feed(self) -> Feed:
        def loaders(page_size: int) -> Iterator[Loader]:
            for load in self._table.loaders([self._fields.text], page_size, keep_records=True):
                yield functools.partial(self._load, load)

        return Feed(loaders, self._size)

    def _load(self, load_batch: Any, allocate: Allocate) -> Page:
        batch = load_batch()
        return Page(texts_of(batch[self._fields.text].texts(), allocate), batch)

    def finish(self, page: Page, labels: Labels) -> Piece:
        batch, part = page.origin, page.rows
        are_good = ~batch[self._fields.text].take(part).nulls()
        are_blank = np.zeros_like(are_good) if batch.blanks is None else batch.blanks[part]
        are_bad = ~are_good & ~are_blank
        ids = np.where(are_good, labels.ids, -1)
        kept = np.flatnonzero(ids >= 0) if labels.filters else np.arange(len(are_good))
        labelled = LabelledRows(part.start + kept, are_good[kept], ids[kept], labels.scores[kept])
        no_text = f"has no text in {self._fields.text!r}."
        first_bad = np.flatnonzero(are_bad)[:PROBLEMS_SHOWN].tolist()
        return Piece(
            content=self._content(batch, labelled),
            size=round(batch.size * len(are_good) / len(batch)),
            good=int(are_good.sum()),
            unknown=int((are_good & ~labels.known).sum()),
            written=len(kept),
            bad=int(are_bad.sum()),
            blank=int(are_blank.sum()),
            problems=tuple((row, batch.problems.get(part.start + row, no_text)) for row in first_bad),
        )
