"""The inputs of a query from Python, read a batch at a time, so that memory does not grow with their number."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError, SettingsError
from embedgpu.inference.queries import bags_of_sentences
from embedgpu.text.cells import column
from embedgpu.text.in_memory import LabelledTexts, LinesInMemory, one_line
from embedgpu.text.reader import read_documents

NUMBERS_PER_BATCH = 1 << 24  # Features, and the elements of results.
_NUMBERS_PER_LINE = 32  # Its offsets and spans.
_LONG_WORD = 32  # In characters. It stands for the longest n-gram where a negative -maxn sets no limit.


def text_sizes(texts: Sequence[Any]) -> np.ndarray:
    """A gap counts as 0."""
    return np.fromiter(map(operator.length_hint, texts), np.int64, len(texts))


def stretches(sizes: np.ndarray, settings: Settings, result_width: int) -> list[slice]:
    """Cut texts of these sizes into batches. A text is never cut, however long it is."""
    longest = _LONG_WORD if settings.maxn < 0 else settings.maxn
    features_per_byte = settings.ngrams + (longest and max(0, longest - settings.minn + 1))
    numbers = np.cumsum(sizes * float(features_per_byte) + (_NUMBERS_PER_LINE + settings.dim + result_width))
    starts = np.flatnonzero(np.diff(numbers // NUMBERS_PER_BATCH, prepend=-1))
    return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(sizes)])]


class Batch(NamedTuple):
    rows: slice
    bags: Bags
    documents: Corpus | None  # In labelDoc, each input as a line of the documents that it consists of.
    share: float  # Its part of the whole work, roughly.


class Inputs:
    """Texts, labels or both. With `as_words`, a fastText model reads the texts as it reads word vectors' sentences."""

    def __init__(self, model: ModelData, texts: Any, labels: Any, as_words: bool = False) -> None:
        settings, dictionary = model.settings, model.dictionary
        if texts is None and labels is None:
            raise DataError("Give texts, labels or both.")
        if settings.traits.outputs and labels is not None:
            raise SettingsError("A fastText model takes no labels in its input.")
        if labels is None and dictionary.spelling.literal and not dictionary.word_count:
            raise DataError("This model was trained on labels alone and knows no text. Query it with labels=[...].")
        several = [texts] if isinstance(texts, str | bytes) else texts
        self._model = model
        self._as_sentences = settings.traits.learns_words or (as_words and settings.traits.is_classifier)
        self._labelled = None if labels is None else LabelledTexts(several, labels, None, dictionary.label_count)
        self._texts = self._labelled.texts if self._labelled else list(column(several, "texts"))
        # A labelDoc file can hold labels among its words, and then `labels` may name those.
        if self._labelled and settings.label_doc and self._labelled.names_a_label_of(dictionary, settings):
            settings = replace(settings, file_format="fastText")
        self._settings = settings

    def __len__(self) -> int:
        return len(self._texts)

    def batches(self, result_width: int = 0) -> Iterator[Batch]:
        """`result_width` is how many numbers the caller holds for each input of a batch, beside its vector."""
        sizes = text_sizes(self._texts)
        if self._labelled:
            sizes += np.fromiter((sum(map(len, map(str, row))) for row in self._labelled.items.rows), np.int64)
        for rows in stretches(sizes, self._settings, result_width):
            yield self.read(rows)

    def read(self, rows: slice) -> Batch:
        model, texts = self._model, self._texts[rows]
        share = len(texts) / max(1, len(self))
        if self._as_sentences:
            return Batch(rows, bags_of_sentences(list(map(one_line, texts)), model), None, share)
        if not self._labelled:
            corpus = read_documents(LinesInMemory("the texts", (), texts), self._settings, model.dictionary).corpus
            return Batch(rows, Bags.of_corpus(corpus), None, share)
        scan = self._labelled.take(rows).scan(self._settings, model.dictionary.spelling, queries=True)
        corpus = scan.build(model.dictionary)
        bags = Bags.between(corpus.tokens, corpus.weights, corpus.bag_starts[corpus.line_starts])
        return Batch(rows, bags, corpus if self._settings.label_doc else None, share)
