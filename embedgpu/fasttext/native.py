"""What stands for fastText's C++ object, which programs reach as `model.f`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.fasttext.arguments import Args, as_arguments
from embedgpu.model import Model
from embedgpu.prediction.search import Index
from embedgpu.prediction.shortcut import LONGEST_TEXT, RankingShortcut, Shortcut
from embedgpu.text.cells import encoded

_MOST_ONE_BY_ONE = 32  # So many texts take the short way in less time than a batch needs to start.
_WHOLE_WORD: dict[str, Any] = {"separators": 0, "ends_lines": False, "unit_words": False, "ngrams": 1}
Listed = tuple[list[str], list[float]]


def as_fasttext_reads(model: Model, prefix: str | None) -> Model:
    """The same tables. To fastText a label in a text is markup, even if the model's own came apart from its texts.

    `prefix` marks an unknown label, in the place of the model's own.
    """
    data, dictionary = model.predictor.model, model.predictor.model.dictionary
    settings = data.settings if prefix is None else replace(data.settings, label=prefix)
    if not dictionary.spelling.literal and settings == data.settings:
        return model
    spelling = replace(dictionary.spelling, literal=False, integer_labels=False)
    return Model(replace(data, settings=settings, dictionary=dictionary.with_spelling(spelling)))


class Native:
    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        """`given` has the keywords that it was trained with and that no model keeps, such as paths."""
        self.model, self.given = model, given
        self.queried = as_fasttext_reads(model, given.get("label"))
        self._data, self._reads_bytes = self.queried.predictor.model, self.queried.predictor.reading is not None
        self._idle: tuple[list[RankingShortcut], ...] = [], []  # For texts without the end of a line, and with it.
        self._idle_for_words: list[Shortcut] = []
        self._label_names: dict[str, list[str]] = {}

    def names(self, rows: np.ndarray, errors: str) -> list[str]:
        return [name.decode(errors=errors) for name in self._data.dictionary.symbols.take(rows).as_list()]

    def require_listing(self, k: int = 1) -> None:
        if not self._data.settings.traits.is_classifier:
            raise ValueError("Model needs to be supervised for prediction!")
        if k <= 0 and k != -1:
            raise ValueError("k needs to be 1 or higher!")

    def label_names(self, errors: str) -> list[str]:
        self.require_listing()
        if errors not in self._label_names:
            self._label_names[errors] = self.names(self._data.tables.regions.ids("labels"), errors)
        return self._label_names[errors]

    @functools.cached_property
    def _labels(self) -> Index:
        return self.queried._label_index._as_in_fasttext()

    def _on_cpu(self, make: Callable[[Any], Any]) -> Any:
        return self.queried.predictor.run("cpu", 0, make)

    def best(self, text: bytes, k: int, threshold: float, errors: str, has_end: bool = True) -> Listed:
        """One line's labels and probabilities. The word for the end of a line is added only if it `has_end`."""
        names, idle = self._label_names.get(errors) or self.label_names(errors), self._idle[has_end]
        if k < -1 or not k:
            self.require_listing(k)
        if not self._reads_bytes:
            (labels,), (scores,) = self._best_of_many([text], k, threshold, errors)
            return labels, scores.tolist()
        try:
            shortcut = (idle if len(text) <= LONGEST_TEXT else []).pop()
        except IndexError:
            ranker, longest = self._on_cpu(self._labels._ranker), max(LONGEST_TEXT, len(text))
            shortcut = RankingShortcut(ranker, longest, ends_lines=has_end)
        ranking = shortcut.rank(text, k, threshold)[0]
        (ids,), (scores,) = ranking.top_ids.tolist(), ranking.top_scores.tolist()
        if len(text) <= LONGEST_TEXT:
            idle.append(shortcut)
        if ids and ids[-1] < 0:
            del scores[ids.index(-1) :], ids[ids.index(-1) :]
        return [names[each] for each in ids], scores

    def _best_of_many(self, texts: list[Any], k: int, threshold: float, errors: str) -> tuple[list[Any], list[Any]]:
        names = self.label_names(errors)
        found = self.queried.predict(texts, k, candidates=self._labels, threshold=threshold)
        labels = [[names[each] for each in ids if each >= 0] for ids in found.indices.tolist()]
        return labels, [scores[: len(listed)] for scores, listed in zip(found.scores, labels, strict=True)]

    def best_of_each(self, texts: list[Any], k: int, threshold: float, errors: str) -> tuple[list[Any], list[Any]]:
        self.require_listing(k)
        if len(texts) > _MOST_ONE_BY_ONE:
            return self._best_of_many(texts, k, threshold, errors)
        found = [self.best(encoded(text), k, threshold, errors) for text in texts]
        return [labels for labels, _ in found], [np.array(scores, np.float32) for _, scores in found]

    @functools.cached_property
    def _marked(self) -> tuple[bytes, frozenset[bytes]]:
        """What a classifier's reader would take for a label."""
        labels = self._data.dictionary.symbols.take(self._data.tables.regions.ids("labels")).as_list()
        return encoded(self._data.settings.label), frozenset(labels)

    def word_vector(self, word: Any) -> np.ndarray:
        text, (prefix, labels) = encoded(word), self._marked
        is_plain = 0 < len(text) <= LONGEST_TEXT and text[-1] not in b"\r\n"
        if not (is_plain and self._reads_bytes) or text.startswith(prefix) or text in labels:
            return self.queried.word_vectors([text])[0]
        try:
            shortcut = self._idle_for_words.pop()
        except IndexError:
            shortcut = self._on_cpu(lambda encoder: Shortcut(encoder, **_WHOLE_WORD))
        vector = shortcut.embed(text)[0].copy()
        self._idle_for_words.append(shortcut)
        return vector

    # The rest have fastText's names.

    def predict(self, text: Any, k: int, threshold: float, errors: str) -> list[tuple[float, str]]:
        """It reads the first line."""
        line, end, _ = encoded(text).partition(b"\n")
        labels, scores = self.best(line, k, threshold, errors, has_end=bool(end))
        return list(zip(scores, labels, strict=True))

    def multilinePredict(self, lines: list[Any], k: int, threshold: float, errors: str) -> tuple[list[Any], list[Any]]:
        texts = [encoded(line).partition(b"\n") for line in lines]
        if all(end for _, end, _ in texts):
            return self.best_of_each([line for line, _, _ in texts], k, threshold, errors)
        found = [self.best(line, k, threshold, errors, has_end=bool(end)) for line, end, _ in texts]
        return [labels for labels, _ in found], [np.array(scores, np.float32) for _, scores in found]

    def getArgs(self) -> Args:
        return Args(**{**as_arguments(self.model), **self.given})

    def isQuant(self) -> bool:
        return self.model.is_quantized
