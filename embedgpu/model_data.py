"""What a model consists of. `embedgpu.Model` is the public face of this."""

import os
from dataclasses import dataclass, field, replace

import numpy as np

from embedgpu.dictionary import Dictionary
from embedgpu.errors import SettingsError
from embedgpu.history import Epoch
from embedgpu.settings import INT32_MAX, Settings
from embedgpu.tables import Tables
from embedgpu.timing import phase


@dataclass(frozen=True, eq=False)
class ModelData:
    settings: Settings
    dictionary: Dictionary
    tables: Tables  # A row for each symbol, then `settings.ngram_rows` more.
    history: list[Epoch] = field(default_factory=list)  # Of the latest training run.

    @classmethod
    def untrained(cls, settings: Settings, dictionary: Dictionary) -> "ModelData":
        if len(dictionary) + settings.ngram_rows > INT32_MAX:
            raise SettingsError(f"The dictionary and -bucket come to more than {INT32_MAX:,} rows. Lower -bucket.")
        with phase("drawing initial weights"):
            return cls(settings, dictionary, Tables.random(len(dictionary) + settings.ngram_rows, settings))

    def with_settings(self, settings: Settings) -> "ModelData":
        return replace(self, settings=settings)

    def for_training(self) -> "ModelData":
        """A copy whose tables may be changed."""
        return ModelData(self.settings, self.dictionary, self.tables.extended(self.tables.rows, self.settings))

    def snapshot(self) -> "ModelData":
        return replace(self.for_training(), history=list(self.history))

    def with_dictionary(self, dictionary: Dictionary, new_ids: np.ndarray) -> "ModelData":
        """Like `for_training`, with a larger dictionary. `new_ids` has the place in it of each present symbol."""
        model, dim = ModelData.untrained(self.settings, dictionary), self.settings.dim
        rows = np.append(new_ids, np.arange(len(dictionary), model.tables.rows))
        model.tables.storage[:, rows, :dim] = self.tables.storage[:, :, :dim]
        return model

    def name_of(self, row: int) -> str | int:
        """A symbol as it was given: a label that came from memory has no prefix."""
        name, spelling = self.dictionary.symbols.at(row), self.dictionary.spelling
        if row >= self.dictionary.word_count and spelling.literal:
            name = name.removeprefix(os.fsencode(self.settings.label))
            if spelling.integer_labels and name.removeprefix(b"-").isdigit():
                return int(name)
        return name.decode(errors="surrogateescape")
