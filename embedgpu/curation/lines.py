"""Plain lines. Each gives its labels and scores with tabs between them, or under a filter itself."""

import numpy as np

from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import Strings, pack_strings
from embedgpu.curation.records import Census, Part, Records
from embedgpu.curation.writers import Field, Output, Rows, TextWriter, Writer
from embedgpu.formats import cells
from embedgpu.prediction import feeds
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.system.buffers import shared_buffers
from embedgpu.tabular.origin import TableOrigin
from embedgpu.text.source import Source


def _tabs(columns: int) -> Strings:
    return pack_strings([b"", *[b"\t"] * (columns - 1), b"\n"])


class PlainLines(Records):
    def __init__(self, source: Source, model: ModelData) -> None:
        """The model says what ends a line."""
        super().__init__(TableOrigin.of_text(source.name))
        self._source, self._model, self._buffers = source, model, shared_buffers()

    def feed(self) -> Feed:
        return feeds.of_lines(self._source, self._model)

    def part(self, page: Page) -> Part:
        lines = self.texts(page, "")
        census = Census(size=lines.span.stop - lines.span.start + 1, good=lines.size)
        return Part(page, are_good=np.ones(lines.size, bool), are_blank=np.zeros(lines.size, bool), census=census)

    def _unchanged(self, rows: Rows) -> np.ndarray:
        return cells.unchanged(self.texts(rows.page, "").take(rows.places), self._buffers.take)

    def writer(self, output: Output, fields: list[Field], *, filters: bool) -> Writer:
        if filters:
            return TextWriter(output, self._unchanged)
        joints = _tabs(len(fields))
        return TextWriter(output, lambda rows: cells.joined_rows(rows.cells(fields, as_json=False), joints))

    def scores_writer(self, output: Output, fields: list[Field]) -> Writer:
        joints = _tabs(1 + len(fields))

        def spell(rows: Rows) -> np.ndarray:
            return cells.joined_rows([cells.of_counts(rows.numbers), *rows.cells(fields, as_json=False)], joints)

        return TextWriter(output, spell)
