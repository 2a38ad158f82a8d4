"""Plain lines. Each gives a label and a score, or under a filter itself."""

from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import Texts
from embedgpu.formats import results
from embedgpu.inference import feeds
from embedgpu.inference.feeds import Feed, Page
from embedgpu.records.base import Piece, Records, Verdicts
from embedgpu.text.source import Source


class Lines(Records):
    def __init__(self, path: str, model: ModelData) -> None:
        super().__init__(path)
        self._model = model

    def feed(self) -> Feed:
        return feeds.of_lines(Source.single(self.path), self._model)

    def finish(self, page: Page, verdicts: Verdicts) -> Piece:
        lines = page.inputs
        assert isinstance(lines, Texts)
        size = lines.span.stop - lines.span.start + 1
        if not verdicts.filters:
            return Piece(
                results.verdicts(verdicts.names, verdicts.ids, verdicts.scores), lines.size, lines.size, size, {}
            )
        kept = lines.take(verdicts.ids >= 0)
        return Piece(results.unchanged(kept), lines.size, kept.size, size, {})
