"""What a model consists of. `embedgpu.Model` is the public face of this."""

from dataclasses import dataclass

from embedgpu.dictionary import Dictionary
from embedgpu.settings import Settings
from embedgpu.tables import Tables
from embedgpu.timing import phase


@dataclass(frozen=True, eq=False)
class ModelData:
    settings: Settings
    dictionary: Dictionary
    tables: Tables  # A row for each symbol, then `settings.ngram_rows` more.

    @classmethod
    def untrained(cls, settings: Settings, dictionary: Dictionary) -> "ModelData":
        with phase("drawing initial weights"):
            return cls(settings, dictionary, Tables.random(len(dictionary) + settings.ngram_rows, settings))

    def with_settings(self, settings: Settings) -> "ModelData":
        return ModelData(settings, self.dictionary, self.tables)

    def for_training(self) -> "ModelData":
        """A copy whose tables may be changed."""
        return ModelData(self.settings, self.dictionary, self.tables.extended(self.tables.rows, self.settings))
