"""What a model consists of. `embedgpu.Model` is the public face of this."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.calibration import Calibration
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.history import Epoch
from embedgpu.core.lists import Lists
from embedgpu.core.pooling import MEAN, SUM, Pooling, pool
from embedgpu.core.rarity import Rarity
from embedgpu.core.subwords import ngram_rows
from embedgpu.core.tables import Regions, Side, Tables
from embedgpu.system.threads import chunks, for_each, usable_threads

Label = str | int
_FOLDED_AT_ONCE = 1 << 21  # Floats.
# The settings that decide a text's scores. With others, a calibration no longer holds.
_SCORING = (
    "objective", "train_mode", "loss", "similarity", "normalize_text", "tokenizer_kind", "ngrams", "minn", "maxn",
    "log_counts", "intercept", "use_weight",
)  # fmt: skip


class Origin(NamedTuple):
    """What is known of the file that a model was loaded from."""

    checksum: int | None = None  # A CRC-32 of its content. It is unknown for a mapped file that carries none.
    has_checksum: bool = False  # The file carries one.
    is_bare_fasttext: bool = False  # It is in fastText's format, without our trailer.
    verify: Callable[[], None] = lambda: None  # Raises if the file is mapped, and does not match its checksum.


@dataclass(frozen=True, eq=False)
class ModelData:
    settings: Settings
    dictionary: Dictionary
    tables: Tables
    history: list[Epoch] = field(default_factory=list)  # Of the latest training run.
    is_untrained: bool = False  # It was made with the weights of `Tables.draw`.
    rarity: Rarity | None = None  # Of a model that starts with -idf. No file keeps it.
    origin: Origin = field(default_factory=Origin)
    calibration: Calibration | None = None  # Of the labels' scores. It holds only for these weights and settings.
    squares: np.ndarray | None = None  # If given, training starts from these sums of Adagrad's, and updates them.

    @classmethod
    def untrained(cls, settings: Settings, dictionary: Dictionary, rarity: Rarity | None = None) -> "ModelData":
        tables = Tables.zeros(Regions.of(dictionary, settings), settings)
        start = tables.draw(settings)
        if rarity:
            tables.pending = rarity.scaled(start, tables.regions, settings)
        return cls(settings, dictionary, tables, is_untrained=not rarity, rarity=rarity)

    @property
    def checksum(self) -> int | None:
        """See `Origin`."""
        return self.origin.checksum

    @property
    def has_subwords(self) -> bool:
        return bool(self.settings.maxn or self.dictionary.spelling.tokenizer)

    def symbol_lists(self, rows: np.ndarray) -> Lists:
        """Each symbol's own row, and those of its character n-grams."""
        dictionary = self.dictionary
        ngrams = ngram_rows(dictionary.symbols.take(rows), rows < dictionary.word_count, self.settings, dictionary)
        return ngrams.led_by(rows)

    def symbol_bags(self, rows: np.ndarray) -> Bags:
        if not self.settings.maxn:
            return Bags.of_rows(rows)
        starts, items = self.symbol_lists(rows)
        return Bags.between(items, np.empty(0, np.float32), starts)

    def symbol_vectors(self, rows: np.ndarray) -> np.ndarray:
        """What stands for each symbol in a bag: with character n-grams, their sum, or for fastText their mean."""
        return self.word_sums(self.symbol_bags(rows))

    def word_sums(self, bags: Bags) -> np.ndarray:
        """The vectors of words, from a bag of rows for each."""
        return self.sums(bags, MEAN if self.settings.traits.averages_subwords else SUM)

    def sums(self, bags: Bags, pooling: Pooling = SUM) -> np.ndarray:
        """Each bag's left-hand rows, pooled where the table is."""
        if self.tables.on_device:
            return self.tables.on_device.sums(bags, pooling)
        threads = usable_threads(self.settings.thread)
        return pool(self.tables.of_side(Side.LEFT), bags, self.tables.dim, pooling, threads)

    def input_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The two stretches of fastText's input matrix: the words' rows, and the buckets'."""
        return self.tables.region("words"), self.tables.region("buckets")

    def output_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The symbols that a fastText model scores its inputs against, and their vectors."""
        if self.settings.traits.learns_words:
            return self.tables.regions.ids("words"), self.tables.region("outputs")
        return self.tables.regions.ids("labels"), self.tables.region("labels")

    def folded(self) -> "ModelData":
        """A classifier that gives the same scores, and whose rows are their own scores against the labels.

        Scores are linear in the rows, so with few labels this saves most of the memory that a text's features touch.
        """
        tables, labels = self.tables, np.array(self.tables.region("labels").T, order="C")
        size = labels.shape[1]
        folded = Tables(np.empty((1, sum(tables.regions), size), np.float32), size, tables.regions)
        folded.region("labels")[:] = np.eye(size)

        def fold(pair: tuple[np.ndarray, np.ndarray]) -> None:
            with np.errstate(all="ignore"):  # A damaged row is reported when a text uses it.
                np.matmul(pair[0], labels, out=pair[1])

        regions = ((tables.region(name), folded.region(name)) for name in ("words", "buckets"))
        pairs = (
            (old[part], new[part]) for old, new in regions for part in chunks(len(old), _FOLDED_AT_ONCE // len(labels))
        )
        for_each(fold, pairs, usable_threads(self.settings.thread))
        return ModelData(replace(self.settings, dim=size), self.dictionary, folded)

    def by_angle(self) -> "ModelData":
        """For comparing inputs with one another, which fastText does by cosine."""
        return self.with_settings(replace(self.settings, similarity="cosine")) if self.settings.traits.outputs else self

    def for_testing(self) -> "ModelData":
        """Test data has no word examples, so its character n-grams are spelled out as it is read."""
        return self.with_settings(replace(self.settings, train_word=False))

    def with_settings(self, settings: Settings) -> "ModelData":
        """The calibration is dropped if they change the scores."""
        scores_alike = all(getattr(settings, name) == getattr(self.settings, name) for name in _SCORING)
        scores_alike = scores_alike and (settings.cosine or settings.p == self.settings.p)
        return replace(self, settings=settings, calibration=self.calibration if scores_alike else None)

    def for_training(self) -> "ModelData":
        """A copy whose tables may be changed. It has no calibration."""
        self.origin.verify()
        return ModelData(self.settings, self.dictionary, self.tables.extended(self.tables.regions, self.settings))

    def snapshot(self) -> "ModelData":
        return replace(self.for_training(), history=list(self.history))

    def with_dictionary(self, dictionary: Dictionary, new_ids: np.ndarray) -> "ModelData":
        """Like `for_training`, with a larger dictionary. `new_ids` has the place in it of each present symbol."""
        self.origin.verify()
        model = ModelData.untrained(self.settings, dictionary)
        rows = np.append(new_ids, model.tables.regions.ids("buckets"))
        for span, values in self.tables.pieces():
            model.tables.values[:, rows[span]] = values
        return replace(model, is_untrained=False)

    def name_of(self, row: int) -> Label:
        """A symbol as it was given: a label that came from memory has no prefix."""
        name, spelling = self.dictionary.symbols.at(row), self.dictionary.spelling
        if row >= self.dictionary.word_count and spelling.literal:
            name = name.removeprefix(os.fsencode(self.settings.label))
            if spelling.integer_labels and name.removeprefix(b"-").isdigit():
                return int(name)
        return name.decode(errors="surrogateescape")
