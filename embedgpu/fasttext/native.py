"""What stands for fastText's C++ object, which programs reach as `model.f`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.fasttext.arguments import Args, as_arguments
from embedgpu.model import Model
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.ranking import Found
from embedgpu.prediction.shortcut import MOST_BYTES, Shortcuts
from embedgpu.text.cells import encoded

_WHOLE_WORD: dict[str, Any] = {"separators": 0, "ends_lines": False, "unit_words": False, "ngrams": 1}
Listed = tuple[list[str], list[float]]


def _first_listing(found: Found) -> tuple[list[int], list[float]]:
    ranking = found.ranking
    return ranking.top_ids.tolist()[0], ranking.top_scores.tolist()[0]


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
        self._predictor, self._data = self.queried.predictor, self.queried.predictor.model
        self._is_fusable = self._predictor.encoder.is_fusable
        self._shortcuts: dict[bool, Shortcuts] = {}  # By whether a text has the end of a line.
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
    def _labels(self) -> CandidateIndex:
        return self._predictor.labels.as_peers_answer()

    def _new_shortcuts(self, has_end: bool) -> Shortcuts:
        self._shortcuts[has_end] = self._predictor.shortcuts(self._labels, ends_lines=has_end)
        return self._shortcuts[has_end]

    def best(self, text: bytes, k: int, threshold: float, errors: str, has_end: bool = True) -> Listed:
        """One line's labels and probabilities. The word for the end of a line is added only if it `has_end`."""
        names = self._label_names.get(errors) or self.label_names(errors)
        if k < -1 or not k:
            self.require_listing(k)
        shortcuts = self._shortcuts.get(has_end)
        if not shortcuts and (not self._is_fusable or (has_end and self._predictor.is_starting_cold)):
            (labels,), (listed_scores,) = self.best_of_each([text], k, threshold, errors)
            return labels, listed_scores.tolist()
        shortcuts = shortcuts or self._new_shortcuts(has_end)
        ids, scores = shortcuts.rank([text], len(text), k, threshold, _first_listing)
        if ids and ids[-1] < 0:
            del scores[ids.index(-1) :], ids[ids.index(-1) :]
        return [names[ids[0]]] if len(ids) == 1 else [names[each] for each in ids], scores

    def best_of_each(self, texts: list[Any], k: int, threshold: float, errors: str) -> tuple[list[Any], list[Any]]:
        self.require_listing(k)
        names, found = self.label_names(errors), self._predictor.predict(self._labels, texts, k, threshold)
        labels = [[names[each] for each in ids if each >= 0] for ids in found.indices.tolist()]
        return labels, [scores[: len(listed)] for scores, listed in zip(found.scores, labels, strict=True)]

    @functools.cached_property
    def _word_shortcuts(self) -> Shortcuts:
        return self._predictor.shortcuts(**_WHOLE_WORD)

    @functools.cached_property
    def _marked(self) -> tuple[bytes, frozenset[bytes]]:
        """What a classifier's reader would take for a label."""
        labels = self._data.dictionary.symbols.take(self._data.tables.regions.ids("labels")).as_list()
        return encoded(self._data.settings.label), frozenset(labels)

    def word_vector(self, word: Any) -> np.ndarray:
        text, (prefix, labels) = encoded(word), self._marked
        is_plain = 0 < len(text) <= MOST_BYTES and text[-1] not in b"\r\n"
        if (
            not (is_plain and self._is_fusable)
            or self._predictor.encoder.tokenizer
            or text.startswith(prefix)
            or text in labels
        ):
            return self.queried.word_vectors([text])[0]
        return self._word_shortcuts.embed([text], len(text))[0]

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
