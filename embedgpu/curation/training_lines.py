"""The lines that `convert` writes for a table in which each row is an example."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from embedgpu.config.specs import FLOAT32_MAX
from embedgpu.errors import DataError
from embedgpu.system.threads import available_cores, ordered_map
from embedgpu.tabular.numbers import DecimalMarks
from embedgpu.text.line_format import LineFormat, Totals, describe_skips
from embedgpu.text.scan import WEIGHT_MARKER

if TYPE_CHECKING:  # They import pyarrow.
    from embedgpu.tabular.columns import Column
    from embedgpu.tabular.table import Batch

_MOST_THREADS = 4  # One thread reads the table, and no more can be kept busy.


class Converter:
    """Makes one table's lines, and counts what it had to skip or change."""

    def __init__(self, table: str, form: LineFormat) -> None:
        self._table, self._form, self.columns = table, form, form.columns
        self._totals = Totals()
        self._decimal_marks = DecimalMarks()

    def _weights(self, column: Column) -> list[float]:
        weights = column.numbers(self._decimal_marks)
        are_sound = (weights >= 0) & (weights <= FLOAT32_MAX)  # Weights are trained as float32.
        if not are_sound.all():
            raise column.fault(int(are_sound.argmin()), "but a weight must be a finite number, 0 or more.")
        return list(np.abs(weights).tolist())  # Without the sign of -0.

    def _pieces(self, batches: Iterable[Batch]) -> Iterator[bytes]:
        from embedgpu.text.line_maker import LineMaker

        form, maker, threads = self._form, LineMaker(), min(_MOST_THREADS, available_cores())
        for batch, lines in ordered_map(lambda batch: (batch, maker.of_batch(batch, form)), batches, threads):
            origin = batch[form.text[0]].origin
            if lines.problems:
                row = min(lines.problems)
                raise origin.fault(batch.places[row], lines.problems[row])
            self._totals.add(lines, form, origin, batch.places)
            text = lines.text.tobytes()
            if form.weight:
                weighted = zip(self._weights(batch[form.weight].take(lines.rows)), text.splitlines(), strict=True)
                text = b"".join(b"%s:%.9g %s\n" % (WEIGHT_MARKER, weight, line) for weight, line in weighted)
            yield text

    def lines(self, batches: Iterable[Batch]) -> Iterator[bytes]:
        """The lines of a table, some at a time. Its batches have the `columns`."""
        yield from self._pieces(batches)
        if not self._totals.lines:
            raise DataError(f"'{self._table}' has no usable rows{describe_skips(self._totals.skipped)}.")

    def summary(self) -> str:
        return f"lines written: {self._totals.lines:,}{self._totals.describe()}"
