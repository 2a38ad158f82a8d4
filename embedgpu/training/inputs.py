"""Training data of any kind, and the model to start from."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.backends.cpu import head_start
from embedgpu.config.settings import Settings, make_settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.history import Coverage
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats.prepared import Prepared, is_prepared
from embedgpu.system.threads import available_cores
from embedgpu.text.in_memory import Data, LabelledTexts, as_data, scan_data
from embedgpu.text.reader import Scan, new_spelling, read_training_data, require_symbols
from embedgpu.text.source import Source
from embedgpu.training import vocabulary

log = logging.getLogger("embedgpu")
_SHAPING_TOKENS = ("ngrams", "bucket", "minn", "maxn", "tokenizer", "file_format")


def _wholly_new_kind(scan: Scan, is_new: np.ndarray, settings: Settings) -> str | None:
    """Whether training needs labels, or words, and all those of the data are new."""
    uses_labels = not settings.label_doc and settings.train_mode != 5
    kinds = {
        "labels": scan.is_label & uses_labels,
        "words": ~scan.is_label & (not uses_labels or not settings.train_mode),
    }
    return next((kind for kind, members in kinds.items() if members.any() and is_new[members].all()), None)


class TrainingInput:
    def __init__(
        self,
        data: Any,
        given: Mapping[str, Any],
        labels: Any = None,
        sample_weight: Any = None,
        group: Group | None = None,
    ) -> None:
        """`given` holds the explicit settings. A prepared corpus adds its own. In a group, each reads its part."""
        self._group = group = group or Group()
        self._prepared = Prepared(data) if labels is None and sample_weight is None and is_prepared(data) else None
        self.given = self._prepared.complete(given) if self._prepared else dict(given)
        if group.neighbours > 1:
            cores = max(1, available_cores() // group.neighbours)
            self.given["thread"] = min(make_settings(self.given).thread, cores)
        self.settings = make_settings(self.given)
        head_start.arrange(self.settings)
        self.source: Data = (
            Source.single(data) if self._prepared else as_data(data, labels, sample_weight, self.settings)
        )
        self.coverage: Coverage | None = None

    def examples(self, corpus: Corpus) -> int:
        """In all parts."""
        return sum(self._group.gather(corpus.lines))

    def _scan(self, settings: Settings, spelling: Spelling) -> Scan:
        part = self.source.part(self._group.share)
        return vocabulary.pooled(self._group, scan_data(part, settings, spelling, vocabulary.learner(self._group)))

    def _scan_anew(self) -> tuple[Scan, Dictionary]:
        spelling = self.source.spelling if isinstance(self.source, LabelledTexts) else Spelling()
        scan = self._scan(self.settings, new_spelling(self.settings, spelling))
        dictionary, _ = Dictionary.from_counts(scan.symbols, scan.counts, scan.is_label, self.settings, scan.spelling)
        return scan, dictionary

    def read(self) -> tuple[Dictionary, Corpus]:
        """The examples, and a dictionary made for them."""
        if self.given.get("grow_dictionary"):
            log.warning("-growDictionary has no effect without -initModel")
        if self._prepared:
            return self._prepared.read(self.settings.thread, self._group.share)
        if not (isinstance(self.source, LabelledTexts) or self._group.is_distributed):
            return read_training_data(self.source, self.settings)
        scan, dictionary = self._scan_anew()
        require_symbols(dictionary, scan.counts, self.source.name)
        return dictionary, scan.build(dictionary)

    def start_with_vectors(self, vectors: ModelData) -> tuple[ModelData, Corpus]:
        """A new model that also has another's words, however rare they are here, and starts from their vectors."""
        settings, theirs = self.settings, np.arange(vectors.dictionary.word_count)
        if vectors.settings.dim != settings.dim:
            raise SettingsError(
                f"The pretrained vectors have {vectors.settings.dim} numbers each. Give -dim {vectors.settings.dim}."
            )
        (scan, dictionary), words = self._scan_anew(), vectors.dictionary.symbols.take(theirs)
        new = np.flatnonzero(dictionary.find(words.keyed()) < 0)
        ones, keep_all = np.ones(len(new), np.int64), replace(settings, min_count=0)
        dictionary, _ = dictionary.grown(words.take(new), ones, np.zeros(len(new), bool), keep_all)
        model, rows = ModelData.untrained(settings, dictionary), dictionary.find(words.keyed())
        are_words = rows < dictionary.word_count
        model.tables.lhs[rows[are_words]] = vectors.symbol_vectors(theirs[are_words])
        self._measure_coverage(scan, scan.are_unknown_to(vectors.dictionary), len(dictionary) - len(theirs), True)
        return replace(model, is_untrained=False), scan.build(dictionary)

    def continue_from(self, start: ModelData) -> tuple[ModelData, Corpus]:
        """A copy of a model to train further, and the examples in its dictionary."""
        if start.settings.is_fasttext:
            raise SettingsError(
                "StarSpace's training cannot continue a fastText model. Start from its word vectors: give -initModel "
                "its .vec file, which `embedgpu export` writes."
            )
        start = start.with_settings(replace(start.settings, thread=self.settings.thread))
        if self._prepared:
            self._prepared.complete({name: getattr(start.settings, name) for name in _SHAPING_TOKENS})
            dictionary, corpus = self._prepared.read(self.settings.thread, self._group.share)
            if not dictionary.has_same_symbols(start.dictionary):
                raise SettingsError(
                    f"'{self.source.name}' was prepared with another dictionary than the model's. Give the text itself."
                )
            return start.for_training(), corpus
        spelling, settings = start.dictionary.spelling, start.settings
        if isinstance(self.source, LabelledTexts) and settings.grow_dictionary and not start.dictionary.label_count:
            spelling = replace(self.source.spelling, tokenizer=spelling.tokenizer)
        scan = self._scan(settings, spelling)
        is_new = scan.are_unknown_to(start.dictionary)
        new = np.flatnonzero(is_new)
        if settings.grow_dictionary:
            grown = start.dictionary.with_spelling(spelling).grown(
                scan.symbols.take(new), scan.counts[new], scan.is_label[new], settings
            )
            model = start.with_dictionary(*grown)
        else:
            model = start.for_training()
        self._measure_coverage(scan, is_new, len(model.dictionary) - len(start.dictionary), settings.grow_dictionary)
        try:
            return model, scan.build(model.dictionary)
        except DataError as error:
            if settings.grow_dictionary or not (kind := _wholly_new_kind(scan, is_new, settings)):
                raise
            raise DataError(
                f"'{self.source.name}' does not contain any valid example: the starting model knows none of its "
                f"{kind}. Add them with -growDictionary 1."
            ) from error

    def _measure_coverage(self, scan: Scan, is_new: np.ndarray, added: int, grows: bool) -> None:
        new, share = int(is_new.sum()), 1 - scan.counts[is_new].sum() / max(1, scan.counts.sum())
        self.coverage = coverage = Coverage(scan.symbols.size - new, added, new - added, float(share))
        log.info(
            f"the starting model knows {coverage.known_symbols:,} of the data's words and labels, which make up "
            f"{coverage.known_token_share:.1%} of its tokens; {coverage.added_symbols:,} were added"
        )
        if coverage.ignored_symbols and not grows:
            log.warning(
                f"{coverage.ignored_symbols:,} words and labels are new, and ignored; -growDictionary 1 adds them"
            )
