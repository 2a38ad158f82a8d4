"""Giving each record of a file its label, or keeping only those with certain labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from embedgpu.config.specs import suggestion
from embedgpu.curation.base import Fields, Labels, Piece, Records, Tally
from embedgpu.curation.lines import PlainLines
from embedgpu.curation.opening import RecordOptions, open_records
from embedgpu.errors import SettingsError
from embedgpu.prediction.calibrated import has_probabilities
from embedgpu.prediction.feeds import Page, require_words
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Found
from embedgpu.system.streams import compress, compression_named
from embedgpu.tabular.layout import Layout


class Classifier:
    def __init__(
        self, predictor: Predictor, fields: Fields, keep: Sequence[str] = (), threshold: float = -np.inf,
        layout: Layout | None = None, as_lines: bool = False,
    ) -> None:  # fmt: skip
        """Without a field for the text, an input's name and content say whether it is a table."""
        self._predictor, self._model = predictor, predictor.model
        self._request = RecordOptions(fields, layout or Layout(), as_lines, filters=bool(keep))
        if len({fields.text or "text", fields.label, fields.score}) < len(fields):
            raise SettingsError("-field, -labelField and -scoreField must name three different fields.")
        if as_lines and self._request.describes_a_table:
            raise SettingsError("Plain lines have no -field, -separator, -header or -escape. Leave out -lines.")
        labels = self._scored_labels()
        require_words(self._model)
        self._search = predictor.search(labels, self._rivals(threshold, len(labels)) if keep else 1, threshold)
        self._names = self._search.names_for_writing()
        self._is_kept = np.zeros(len(labels) + 1, bool) if keep else None  # The last is for the id -1.
        if self._is_kept is not None:
            self._is_kept[list(map(self._label_id, keep))] = True

    def _scored_labels(self) -> CandidateIndex:
        """By probability, if the model has any. fastText's own softmax is that already, and is the quickest."""
        model = self._model
        is_fasttexts_softmax = not model.calibration and model.settings.loss_traits.sums_to_one
        if has_probabilities(model) and not is_fasttexts_softmax:
            return self._predictor.probable_labels
        return self._predictor.labels

    def _rivals(self, threshold: float, labels: int) -> int:
        """How many labels to list, so that all that reach the threshold are among them."""
        if threshold == -np.inf:
            return 1
        sums_to_one = has_probabilities(self._model) and not self._predictor.calibration.is_multilabel
        return int(1 / threshold) + 1 if sums_to_one and threshold * labels > 1 else labels

    def _label_id(self, name: str) -> int:
        dictionary, prefix = self._model.dictionary, self._model.settings.label
        if (row := dictionary.find_label(os.fsencode(name), os.fsencode(prefix))) < 0:
            known = [os.fsdecode(each).removeprefix(prefix) for each in self._names.strings.as_list()]
            hint = suggestion(name.removeprefix(prefix), known) or f" Its first labels are {', '.join(known[:10])}."
            raise SettingsError(f"The model has no label {name!r} to keep.{hint}")
        return row - dictionary.word_count

    def _verdicts(self, found: Found) -> Labels:
        ids, scores = found.ranking.top_ids, found.ranking.top_scores
        if self._is_kept is None:
            return Labels(ids.ravel(), scores.ravel(), found.known, filters=False)
        are_kept = self._is_kept[ids]
        best = np.arange(len(ids)), are_kept.argmax(axis=1)
        return Labels(np.where(are_kept[best], ids[best], -1), scores[best], found.known, filters=True)

    def classify(
        self, path: str, output: str, file: IO[bytes], advance: Callable[[int], object], threads: int, job_size: int
    ) -> Tally:
        """Write to `file`, whose name is `output`. `advance` hears of each stretch of input, in bytes."""
        with open_records(path, output, self._request, self._names, self._model) as records:
            tally = Tally(records.origin)
            compression = compression_named(output) if records.is_text else None
            records.write(self._contents(records, compression, tally, advance, threads, job_size), file)
        return tally

    def _contents(
        self, records: Records, compression: str | None, tally: Tally, advance: Callable[[int], object], threads: int,
        job_size: int,
    ) -> Iterator[Any]:  # fmt: skip
        """The parts of a result. Each is compressed on its own thread."""

        def packed(content: Any) -> Any:
            return compress(content, compression) if compression else content

        def finish(page: Page, found: Found) -> Piece:
            piece = records.finish(page, self._verdicts(found))
            return piece._replace(content=packed(piece.content))

        has_host_work = bool(compression) or not isinstance(records, PlainLines)
        job = {"threads": threads, "job_size": job_size, "has_host_work": has_host_work}
        pieces = self._predictor.stream(self._search, records.feed(), finish, None, **job)
        opening = records.opening()
        if opening:
            yield packed(opening)
        for piece in pieces:
            tally.add(piece)
            advance(piece.size)
            yield piece.content
        tally.require_a_good_record()
        if compression and not tally.good:
            yield packed(b"")  # A compressed file is never empty.
