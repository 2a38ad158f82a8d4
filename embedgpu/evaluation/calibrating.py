"""Calibrating a model on lines that it was not trained on."""

from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.config.settings import for_table
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError
from embedgpu.evaluation import unknowns
from embedgpu.evaluation.calibration import FEWEST_TEXTS, HeldOut, fitted, most_texts
from embedgpu.prediction.calibrated import require_labelled_texts
from embedgpu.prediction.candidates import fingerprints
from embedgpu.prediction.predictor import Predictor
from embedgpu.text.in_memory import as_input
from embedgpu.text.inputs import warn_of_idle_table_settings
from embedgpu.text.joining import only_lines


def some_lines(corpus: Corpus, most: int, seed: int) -> Corpus:
    return only_lines(corpus, np.random.default_rng(seed).permutation(corpus.lines) < most)


def _labels_of_lines(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """The line and the token of each label. An unknown label's token is negative."""
    are_labels = corpus.are_items & (np.diff(corpus.bag_starts) > 0)
    return corpus.lines_of_bags[are_labels], corpus.tokens[corpus.bag_starts[:-1][are_labels]]


def is_multilabel(model: ModelData, corpus: Corpus) -> bool:
    """Whether each label needs a probability of its own: a line has two different ones, or a line may have none."""
    lines, tokens = _labels_of_lines(corpus)
    return model.settings.learns_from_no_label or bool(((np.diff(lines) == 0) & (np.diff(tokens) != 0)).any())


def priors_of(model: ModelData, corpus: Corpus) -> np.ndarray:
    """Each label's share of the lines, by their weights."""
    (lines, tokens), dictionary = _labels_of_lines(corpus), model.dictionary
    weights = corpus.line_weights if len(corpus.line_weights) else np.ones(corpus.lines)
    is_known = tokens >= 0
    totals = np.bincount(tokens[is_known] - dictionary.word_count, weights[lines[is_known]], dictionary.label_count)
    return (totals / (weights.sum(dtype=float) or 1)).clip(0, 1)


def scores_of_lines(predictor: Predictor, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """A column for each label, and whether the model knows anything of each line's text."""
    return predictor.scores_of_bags(Bags.texts_of(corpus))


def scored_lines(predictor: Predictor, corpus: Corpus, *, is_multilabel: bool) -> HeldOut:
    """The scores of some of these lines, which may have unknown labels. Too few to go by are refused."""
    model, dictionary = predictor.model, predictor.model.dictionary
    corpus = some_lines(corpus, most_texts(dictionary.label_count), model.settings.seed)
    scores, is_usable = scores_of_lines(predictor, corpus)
    truth, (lines, tokens) = np.zeros(scores.shape, bool), _labels_of_lines(corpus)
    truth[lines[tokens >= 0], tokens[tokens >= 0] - dictionary.word_count] = True
    if not is_multilabel:
        is_usable &= truth.any(axis=1)
    weights = corpus.line_weights.astype(float) if len(corpus.line_weights) else np.ones(corpus.lines)
    is_usable &= weights > 0
    # Copies of a text are no more evidence.
    different = len(np.unique(fingerprints(Bags.texts_of(corpus))[is_usable]))
    if different < FEWEST_TEXTS:
        raise DataError(
            f"Calibrating needs {FEWEST_TEXTS} held-out texts that differ and have a known word and label, and there "
            f"are {different}."
        )
    return HeldOut(scores, truth, weights).take(is_usable)


def calibrated(predictor: Predictor, data: Any, labels: Any, table: dict[str, Any]) -> ModelData:
    """The arguments are those of `Model.calibrated`."""
    model = predictor.model
    require_labelled_texts(model)
    tested = model.for_testing()
    settings = for_table(tested.settings, table)
    examples = as_input(data, labels, None, settings, model.dictionary.label_count)
    warn_of_idle_table_settings(settings, [examples])
    corpus = unknowns.read_whole(tested, examples).corpus
    several = is_multilabel(model, corpus)
    held = scored_lines(predictor, corpus, is_multilabel=several)
    # Training saw more of the rare labels. These lines show only how many labels a text has.
    counts = model.dictionary.counts[model.dictionary.word_count :].clip(1)
    priors = (counts / counts.sum() * priors_of(model, corpus).sum()).clip(0, 1)
    return replace(model, calibration=fitted(held, priors, is_multilabel=several, may_reorder=False))
