"""Choosing BM25's share in a search, on the pairs that a trial was not trained on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.dictionary import BagSpeller
from embedgpu.core.model_data import ModelData
from embedgpu.evaluation.retrieval import RetrievalTest
from embedgpu.prediction.candidates import fingerprints, listed
from embedgpu.prediction.document_index import content_of, open_index
from embedgpu.prediction.documents import Documents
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
    return [_Pair(query, documents) for query, *documents in texts]


def _unseen(pairs: list[_Pair], trial: ModelData, training: Corpus) -> list[_Pair]:
    queries = LinesInMemory("the queries", (), [pair.query for pair in pairs])
    theirs = fingerprints(Bags.of_corpus(read_documents(queries, trial.settings, trial.dictionary).corpus))
    are_seen = np.isin(theirs, fingerprints(Bags.of_corpus(training).take(training.line_starts[:-1])))
    return [pair for pair, is_seen in zip(pairs, are_seen.tolist(), strict=True) if not is_seen]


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
    keys = {document: str(place) for place, document in enumerate(documents)}
    qrels = {str(place): {keys[each]: 1 for each in pair.documents} for place, pair in enumerate(tested)}
    index = content_of(open_index(trial, documents, lexical_weight=_WEIGHTS[0], table={}))
    test = RetrievalTest(Predictor(trial), index, Documents([pair.query for pair in tested]), qrels)
    return max(_WEIGHTS, key=lambda weight: test.metrics(_LISTED, lexical_weight=weight).ndcg_at_k)
