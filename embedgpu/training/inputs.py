"""Training data, whether it is text or a prepared corpus."""

from collections.abc import Mapping
from typing import Any

from embedgpu.corpus import Corpus
from embedgpu.dictionary import Dictionary
from embedgpu.errors import SettingsError
from embedgpu.formats.prepared import Prepared, is_prepared
from embedgpu.model_data import ModelData
from embedgpu.settings import FilePath, make_settings
from embedgpu.text.reader import read_examples, read_training_data
from embedgpu.text.source import Source


class TrainingInput:
    def __init__(self, path: FilePath, given: Mapping[str, Any]) -> None:
        """`given` holds the explicit settings. A prepared corpus adds its own."""
        self._prepared = Prepared(path) if is_prepared(path) else None
        self.given = self._prepared.complete(given) if self._prepared else dict(given)
        self.settings = make_settings(self.given)
        self.source = Source.single(path) if self._prepared else Source.examples(path, self.settings)

    def read(self) -> tuple[Dictionary, Corpus]:
        """The examples, and a dictionary made for them."""
        if self._prepared:
            return self._prepared.read(self.settings.thread)
        return read_training_data(self.source, self.settings)

    def read_for(self, model: ModelData) -> Corpus:
        """The examples, in the dictionary of a model that exists."""
        if not self._prepared:
            return read_examples(self.source, model.settings, model.dictionary, report_unknown=True)
        self._prepared.complete({name: getattr(model.settings, name) for name in ("ngrams", "bucket", "file_format")})
        dictionary, corpus = self.read()
        if not dictionary.has_same_symbols(model.dictionary):
            raise SettingsError(
                f"'{self.source.name}' was prepared with another dictionary than the model's. Give the text itself."
            )
        return corpus
