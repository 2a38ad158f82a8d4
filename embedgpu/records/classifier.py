"""Giving each record of a file its label, or keeping only those with certain labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from embedgpu.config.specs import suggestion
from embedgpu.errors import SettingsError
from embedgpu.inference.embedder import Embedders
from embedgpu.inference.feeds import Page, require_words
from embedgpu.inference.pipeline import Pipeline
from embedgpu.inference.ranking import Found
from embedgpu.inference.search import Index, Search
from embedgpu.records.base import Fields, Piece, Records, Tally, Verdicts
from embedgpu.records.json_lines import JsonLines
from embedgpu.records.lines import Lines
from embedgpu.records.parquet import Parquet
from embedgpu.system.streams import compress, compression_named, content_ending
from embedgpu.text.parquet import holds_parquet

_KINDS: dict[str, type[Records]] = {".parquet": Parquet, **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLines)}


def _kind_named(path: str) -> type[Records] | None:
    return _KINDS.get(content_ending(path))


class Classifier:
    def __init__(
        self, embedders: Embedders, labels: Index, fields: Fields, keep: Sequence[str] = (), threshold: float = -np.inf
    ) -> None:
        """Without a field for the text, a file's name says whether it is JSON Lines, and the field is `text`."""
        self._embedders, self._model = embedders, embedders.model
        self._has_field, self._fields = bool(fields.text), fields._replace(text=fields.text or "text")
        if len(set(self._fields)) < len(self._fields):
            raise SettingsError("-field, -labelField and -scoreField must name three different fields.")
        require_words(self._model)
        self._search = Search(embedders, labels, self._rivals(threshold) if keep else 1, threshold)
        self._names = self._search.names_for_writing()
        self._is_kept = np.zeros(len(labels) + 1, bool) if keep else None  # The last is for the id -1.
        if self._is_kept is not None:
            self._is_kept[list(map(self._label_id, keep))] = True

    def _rivals(self, threshold: float) -> int:
        """How many labels to list, so that all that reach the threshold are among them."""
        settings = self._model.settings
        if threshold == -np.inf:
            return 1
        sums_to_one = settings.traits.is_classifier and settings.loss in ("softmax", "hs")
        return int(1 / threshold) + 1 if sums_to_one and threshold > 0 else -1

    def _label_id(self, name: str) -> int:
        dictionary, prefix = self._model.dictionary, self._model.settings.label
        if (row := dictionary.find_label(os.fsencode(name), os.fsencode(prefix))) < 0:
            known = [os.fsdecode(each).removeprefix(prefix) for each in self._names.strings.as_list()]
            hint = suggestion(name.removeprefix(prefix), known) or f" Its first labels are {', '.join(known[:10])}."
            raise SettingsError(f"The model has no label {name!r} to keep.{hint}")
        return row - dictionary.word_count

    def _verdicts(self, found: Found) -> Verdicts:
        ids, scores = found.ranking.top_ids, found.ranking.top_scores
        if self._is_kept is None:
            return Verdicts(self._names, ids.ravel(), scores.ravel(), False)
        are_kept = self._is_kept[ids]
        best = np.arange(len(ids)), are_kept.argmax(axis=1)
        return Verdicts(self._names, np.where(are_kept[best], ids[best], -1), scores[best], True)

    def _open(self, path: str, output: str) -> Records:
        records: Records
        if holds_parquet(path):
            records = Parquet(path, self._fields, self._names)
        elif self._has_field or _kind_named(path) is JsonLines:
            records = JsonLines(path, self._fields)
        else:
            records = Lines(path, self._model)
        wanted = _kind_named(output)
        if Path(output).name != Path(path).name and wanted and not isinstance(records, wanted):
            raise SettingsError(f"The output has the format of '{path}', so it should not be named '{output}'.")
        return records

    def classify(
        self, path: str, output: str, file: IO[bytes], advance: Callable[[int], object], threads: int, job_size: int
    ) -> Tally:
        """Write to `file`, whose name is `output`. `advance` hears of each stretch of input, in bytes."""
        records = self._open(path, output)
        compression = None if isinstance(records, Parquet) else compression_named(output)
        tally, has_host_work = Tally(records), bool(compression) or not isinstance(records, Lines)
        pipeline = Pipeline(self._embedders, None, self._search, records.feed(), threads, job_size, has_host_work)

        def finish(page: Page, found: Found) -> Piece:
            piece = records.finish(page, self._verdicts(found))
            return piece._replace(content=compress(piece.content, compression)) if compression else piece

        def contents() -> Iterator[Any]:
            for piece in pipeline.results(finish):
                tally.add(piece)
                advance(piece.size)
                yield piece.content
            tally.require_a_good_record()
            if compression and not tally.records:
                yield compress(b"", compression)

        records.write(contents(), file)
        return tally
