"""A trained model."""

import dataclasses
from typing import Any

from embedgpu import atomic, evaluation
from embedgpu.candidates import Candidates
from embedgpu.evaluation import Listing, Metrics
from embedgpu.formats import files
from embedgpu.model_data import ModelData
from embedgpu.settings import SPECS, FilePath
from embedgpu.text.reader import read_examples
from embedgpu.text.source import Source


class Model:
    """Vectors for words and labels. Get one from `embedgpu.train` or `embedgpu.load`."""

    def __init__(self, data: ModelData) -> None:
        self._data = data

    def __repr__(self) -> str:
        dictionary = self._data.dictionary
        return f"<embedgpu.Model: {dictionary.word_count:,} words, {dictionary.label_count:,} labels, dim {self._data.settings.dim}>"

    def save(self, path: FilePath) -> None:
        """Write one file, atomically. `.safetensors`, `.tsv` and `.vec` choose a format; otherwise it is StarSpace's."""
        targets = {path: files.Format.for_path(path)}
        atomic.check_output(path)
        files.warn_of_omissions(targets, self._data.settings)
        files.save(self._data, targets)

    def evaluate(
        self,
        data: FilePath,
        *,
        basedoc: FilePath | None = None,
        prediction_file: FilePath | None = None,
        k: int = 5,
        exclude_lhs: bool = False,
        seed: int = 0,
        device: str | None = None,
    ) -> Metrics:
        """Rank the answer of each line of `data` among the labels, or among the lines of `basedoc`."""
        model = self._running_with(seed=seed, device=device)
        evaluation.require_testable(model.settings)
        source, listing = Source.examples(data, model.settings), None
        if prediction_file:
            atomic.check_output(prediction_file, [*source.paths, basedoc])
            listing = Listing(prediction_file, SPECS["k"].check(k), exclude_lhs)
        candidates = Candidates.of(model, basedoc)
        return evaluation.evaluate(model, read_examples(source, model.settings, model.dictionary), candidates, listing)

    def _running_with(self, **changes: Any) -> ModelData:
        changes = {name: value for name, value in changes.items() if value is not None}
        return self._data.with_settings(dataclasses.replace(self._data.settings, **changes))
