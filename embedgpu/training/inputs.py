"""Training data of any kind, and the model to start from."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedgpu.corpus import Corpus
from embedgpu.dictionary import Dictionary
from embedgpu.errors import SettingsError
from embedgpu.formats.prepared import Prepared, is_prepared
from embedgpu.history import Coverage
from embedgpu.model_data import ModelData
from embedgpu.settings import make_settings
from embedgpu.text.memory import Data, LabelledTexts, as_data, scan_data
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source

log = logging.getLogger("embedgpu")


class TrainingInput:
    def __init__(self, data: Any, given: Mapping[str, Any], labels: Any = None, sample_weight: Any = None) -> None:
        """`given` holds the explicit settings. A prepared corpus adds its own."""
        self._prepared = Prepared(data) if labels is None and sample_weight is None and is_prepared(data) else None
        self.given = self._prepared.complete(given) if self._prepared else dict(given)
        self.settings = make_settings(self.given)
        self.source: Data = (
            Source.single(data) if self._prepared else as_data(data, labels, sample_weight, self.settings)
        )
        self.coverage: Coverage | None = None

    def read(self) -> tuple[Dictionary, Corpus]:
        """The examples, and a dictionary made for them."""
        if self.given.get("grow_dictionary"):
            log.warning("-growDictionary has no effect without -initModel")
        if self._prepared:
            return self._prepared.read(self.settings.thread)
        if not isinstance(self.source, LabelledTexts):
            return read_training_data(self.source, self.settings)
        empty = Dictionary.empty(self.source.spelling)
        scan = self.source.scan(self.settings, empty.spelling)
        dictionary, _ = empty.grown(scan.symbols, scan.counts, scan.is_label, self.settings)
        return dictionary, scan.build(dictionary)

    def continue_from(self, start: ModelData) -> tuple[ModelData, Corpus]:
        """A copy of a model to train further, and the examples in its dictionary."""
        if self._prepared:
            self._prepared.complete(
                {name: getattr(start.settings, name) for name in ("ngrams", "bucket", "file_format")}
            )
            dictionary, corpus = self._prepared.read(self.settings.thread)
            if not dictionary.has_same_symbols(start.dictionary):
                raise SettingsError(
                    f"'{self.source.name}' was prepared with another dictionary than the model's. Give the text itself."
                )
            return start.for_training(), corpus
        spelling, settings = start.dictionary.spelling, start.settings
        if isinstance(self.source, LabelledTexts) and settings.grow_dictionary and not start.dictionary.label_count:
            spelling = self.source.spelling
        scan = scan_data(self.source, settings, spelling)
        new = np.flatnonzero(scan.rows_in(start.dictionary) < 0)
        if settings.grow_dictionary:
            grown = start.dictionary.with_spelling(spelling).grown(
                scan.symbols.take(new), scan.counts[new], scan.is_label[new], settings
            )
            model = start.with_dictionary(*grown)
        else:
            model = start.for_training()
        added, share = (
            len(model.dictionary) - len(start.dictionary),
            1 - scan.counts[new].sum() / max(1, scan.counts.sum()),
        )
        self.coverage = Coverage(scan.symbols.size - len(new), added, len(new) - added, float(share))
        self._report(self.coverage, settings.grow_dictionary)
        return model, scan.build(model.dictionary)

    def _report(self, coverage: Coverage, grows: bool) -> None:
        log.info(
            f"the starting model knows {coverage.known_symbols:,} of the data's words and labels, which make up "
            f"{coverage.known_token_share:.1%} of its tokens; {coverage.added_symbols:,} were added"
        )
        if coverage.ignored_symbols and not grows:
            log.warning(
                f"{coverage.ignored_symbols:,} words and labels are new, and ignored; -growDictionary 1 adds them"
            )
