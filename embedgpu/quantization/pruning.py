"""Taking rows out of a model, and their features out of a corpus."""

from dataclasses import replace

import numpy as np

from embedgpu.core.calibration import Calibration
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary, Pruning
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import SUM, pool
from embedgpu.core.tables import Regions, Rows, Tables
from embedgpu.prediction.alphabet import typical_characters
from embedgpu.quantization.plan import Plan
from embedgpu.system.threads import usable_threads


def _with_alphabet(model: ModelData) -> Dictionary:
    """Its dictionary, which will know the scripts of its words even when it has lost these."""
    return model.dictionary.with_spelling(replace(model.dictionary.spelling, alphabet=typical_characters(model)))


def with_longest_description(model: ModelData) -> ModelData:
    """For reckoning the size of its file. `tune` adds a calibration after it has quantised a classifier."""
    labels, calibration = model.dictionary.label_count, model.calibration
    if labels and model.settings.mode.words_are_input and not (calibration and len(calibration.offsets)):
        most_factors = Calibration.plain(np.zeros(labels), is_multilabel=True)
        calibration = most_factors._replace(is_multilabel=False)  # In JSON, that is the longer word.
    return replace(model, dictionary=_with_alphabet(model), history=[], calibration=calibration)


def word_sums(model: ModelData, words: np.ndarray, rows: Rows) -> np.ndarray:
    """Each word's own row plus those of its character n-grams, in a table that is laid out as the model's."""
    return pool(rows, model.symbol_bags(words), model.settings.dim, SUM, usable_threads(model.settings.thread))


def pruned(model: ModelData, plan: Plan) -> ModelData:
    """The model with the rows that are kept. If that is all of them, it is the same model."""
    regions = model.tables.regions
    if len(plan.kept) == regions.words + regions.buckets:
        return model
    words = plan.kept[plan.kept < regions.words]
    buckets = plan.kept[plan.kept >= regions.words] - regions.words
    symbols, old = np.append(words, regions.ids("labels")), _with_alphabet(model)
    has_blank_row = plan.has_blank_row and len(buckets) < regions.buckets
    dictionary = replace(
        old,
        symbols=old.symbols.take(symbols),
        counts=old.counts[symbols],
        word_count=len(words),
        pruning=Pruning(buckets.astype(np.int32), regions.buckets, has_blank_row),
    )
    tables = Tables.zeros(Regions.of(dictionary, model.settings), model.settings)
    rows = np.append(symbols, regions.span("buckets").start + buckets)
    for span, values in model.tables.pieces():
        first, stop = np.searchsorted(rows, [span.start, span.stop])
        tables.values[:, first:stop] = values[:, rows[first:stop] - span.start]
    small = ModelData(model.settings, dictionary, tables, list(model.history), calibration=model.calibration)
    if plan.folds_into_words:
        for side in plan.sides:
            before = word_sums(model, words, model.tables.of_side(side))
            tables.values[side, : len(words)] += before - word_sums(small, np.arange(len(words)), tables.of_side(side))
    return small


def renumbered(corpus: Corpus, old: Dictionary, new: Dictionary) -> Corpus:
    """A corpus that was read with a dictionary, as it would be read with that one after pruning."""
    if not new.pruning:
        return corpus
    buckets = np.where(new.bucket_places > 0, len(new) + new.bucket_places - 1, -1)
    words = new.find(old.symbols.keyed())[: old.word_count]
    words[words >= new.word_count] = -1  # It is spelled like a label.
    tokens = np.concatenate([words, np.arange(new.word_count, len(new)), buckets]).astype(np.int32)[corpus.tokens]
    are_kept = tokens >= 0
    return corpus._replace(
        tokens=tokens[are_kept],
        weights=corpus.weights[are_kept] if len(corpus.weights) else corpus.weights,
        bag_starts=offsets_of(are_kept)[corpus.bag_starts],
    )
