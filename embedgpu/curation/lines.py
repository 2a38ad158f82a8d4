"""Plain lines. Each gives a label and a score, or under a filter itself."""

from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import Texts
from embedgpu.curation.base import Labels, Piece, Records
from embedgpu.formats import results
from embedgpu.formats.results import Names
from embedgpu.prediction import feeds
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.tabular.origin import TableOrigin
from embedgpu.text.source import Source


class PlainLines(Records):
    def __init__(self, source: Source, names: Names, model: ModelData) -> None:
        super().__init__(TableOrigin.of_text(source.name), names)
        self._source, self._model = source, model

    def feed(self) -> Feed:
        return feeds.of_lines(self._source, self._model)

    def finish(self, page: Page, labels: Labels) -> Piece:
        lines = page.inputs
        assert isinstance(lines, Texts)
        if labels.filters:
            kept = lines.take(labels.ids >= 0)
            content, written = results.unchanged(kept), kept.size
        else:
            content, written = results.verdicts(self.names, labels.ids, labels.scores), lines.size
        size = lines.span.stop - lines.span.start + 1
        return Piece(content, size, good=lines.size, unknown=int((~labels.known).sum()), written=written)
