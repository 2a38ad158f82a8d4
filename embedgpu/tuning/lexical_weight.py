"""Choosing BM25's share in a search, on the pairs that a trial was not trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.dictionary import BagSpeller
from embedgpu.core.model_data import ModelData
from embedgpu.prediction.candidates import fingerprints, listed
from embedgpu.prediction.fusion import LEAST_DEVIATION
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.extras import is_installed
from embedgpu.text.cells import spelled
from embedgpu.text.in_memory import LinesInMemory
from embedgpu.text.reader import read_documents
from embedgpu.training.run import Given
from embedgpu.tuning.task import Task

# From the middle outwards, so that a tie goes to the one that trusts both.
_WEIGHTS = 0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9
_MOST_LINES, _MOST_QUERIES, _MOST_OTHER_DOCUMENTS = 50_000, 1000, 5000
_LISTED = 10
_AS_WRITTEN = {"tokenizer": "space", "spm_model": None, "ngrams": 1, "minn": 0, "maxn": 0, "min_count": 1}
_AS_WRITTEN |= {"log_counts": False, "normalize_text": False}


class _Pair(NamedTuple):
    query: bytes
    documents: list[bytes]


def can_choose(settings: Settings, task: Task) -> bool:
    """It takes pairs of a query and its documents, in text, and the extra `search`."""
    has_pairs = settings.label_doc and settings.mode.words_are_input and not settings.use_weight
    return has_pairs and "bm25_weight" not in task.fixed and is_installed("bm25s")


def _pairs(data: Given, settings: Settings) -> list[_Pair]:
    """A sample. BM25 needs the words as they were written, which a corpus of pieces no longer has."""
    plain = replace(settings, **_AS_WRITTEN)  # type: ignore[arg-type]
    dictionary, corpus = data.opened(plain).read(plain)
    speller, bags, starts = BagSpeller(dictionary), Bags.of_corpus(corpus), corpus.line_starts
    lines = np.random.default_rng(settings.seed).permutation(corpus.lines)[:_MOST_LINES].tolist()
    texts = ([speller.spell(bags, bag).strip() for bag in range(starts[line], starts[line + 1])] for line in lines)
    # A form feed is a word to the reader, so a column that holds nothing else is blank only here.
    pairs = (_Pair(query, list(filter(None, documents))) for query, *documents in texts)
    return [pair for pair in pairs if pair.query and pair.documents]


def _unseen(pairs: list[_Pair], trial: ModelData, training: Corpus) -> list[_Pair]:
    queries = LinesInMemory("the queries", (), [pair.query for pair in pairs])
    theirs = fingerprints(Bags.of_corpus(read_documents(queries, trial.settings, trial.dictionary).corpus))
    are_seen = np.isin(theirs, fingerprints(Bags.of_corpus(training).take(training.line_starts[:-1])))
    return [pair for pair, is_seen in zip(pairs, are_seen.tolist(), strict=True) if not is_seen]


def _standard_scores(model: ModelData, queries: list[bytes], documents: list[bytes]) -> list[np.ndarray]:
    """The two kinds that an index mixes. Here they are few enough to keep, so that each weight costs one sum."""
    from embedgpu.prediction.bm25 import Bm25, DocumentTerms

    predictor = Predictor(model.with_settings(replace(model.settings, unit_length=True)))
    similarities = predictor.embed(queries) @ predictor.embed(documents, side="rhs").T
    bm25 = np.stack(list(Bm25(DocumentTerms.of(documents, "auto")).scores(queries)))
    return [scores / scores.std(axis=1, keepdims=True).clip(LEAST_DEVIATION) for scores in (similarities, bm25)]


def _ndcg(scores: np.ndarray, are_answers: np.ndarray) -> float:
    listed = min(_LISTED, scores.shape[1])
    best = np.argpartition(-scores, listed - 1, axis=1)[:, :listed]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1), axis=1)
    discounts = 1 / np.log2(np.arange(listed) + 2)
    ideal = np.cumsum(discounts)[np.minimum(are_answers.sum(axis=1), listed) - 1]
    return float(np.mean(np.take_along_axis(are_answers, best, axis=1) @ discounts / ideal))


def best_weight(task: Task, trial: ModelData, training: Corpus) -> float:
    """The one with the highest nDCG@10. `trial` has learned from `training`."""
    pairs = _pairs(task.data, trial.settings)
    tested = _pairs(task.validation, trial.settings) if task.validation else _unseen(pairs, trial, training)
    tested = tested[:_MOST_QUERIES]
    if not tested:
        return _WEIGHTS[0]
    if task.basedoc is None:
        others = [document for pair in pairs for document in pair.documents]
    else:
        others = [b" ".join(spelled(each).split()) for each in listed(task.basedoc, trial)]
    answers = [document for pair in tested for document in pair.documents]
    documents = list(filter(None, dict.fromkeys([*answers, *others[:_MOST_OTHER_DOCUMENTS]])))
    places = {document: place for place, document in enumerate(documents)}
    are_answers = np.zeros((len(tested), len(documents)), bool)
    for row, pair in enumerate(tested):
        are_answers[row, [places[each] for each in pair.documents]] = True
    similarities, bm25 = _standard_scores(trial, [pair.query for pair in tested], documents)
    return max(_WEIGHTS, key=lambda weight: _ndcg((1 - weight) * similarities + weight * bm25, are_answers))
