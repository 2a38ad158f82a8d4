"""What to try: settings that are known to be good for each kind of data, and how far to stray from them."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.planning.recommending import settings_for_histories
from embedgpu.tuning.task import Task

Keywords = dict[str, Any]
_MOST_LABELS_ON_CPU, _MOST_LABELS_ON_GPU = 2000, 200_000  # For a full softmax. More are sampled.
_MOST_SPELLED_WORDS = 20_000_000  # Character n-grams make a corpus about twenty times as large.
_SEARCH_TABLE_FLOATS = 1 << 28
# The search around the best start multiplies and divides each of these by up to so much.
_REACHES = {"lr": 4, "temperature": 1.5, "margin": 2, "epoch": 2.5, "dim": 2, "dropout_lhs": 2}


class Kind(enum.Enum):
    """The value is the metric that suits it."""

    TEXTS = "precision@1"
    GRAPH = "mrr"
    HISTORIES = "ndcg@20"
    DOCUMENTS = "hit@10"


def kind_of(settings: Settings, corpus: Corpus) -> Kind:
    if settings.label_doc:
        return Kind.DOCUMENTS
    if not settings.mode.words_are_input:
        return Kind.GRAPH if settings.mode.has_fixed_input else Kind.HISTORIES
    words = np.diff(corpus.bag_starts)[corpus.line_starts[:-1]] - settings.traits.ends_lines
    return Kind.GRAPH if (words == 2).all() and corpus.items == corpus.lines else Kind.TEXTS


class _Data(NamedTuple):
    model: ModelData
    corpus: Corpus
    has_few_labels: bool

    @property
    def is_multilabel(self) -> bool:
        return self.corpus.items > 1.2 * self.corpus.lines

    @property
    def dim(self) -> int:
        labels = self.model.dictionary.label_count
        return 32 if labels <= 16 else 128 if labels <= 200 else 256

    @property
    def softmax(self) -> Keywords:
        """Over every label if that is affordable. The margin serves if the user insists on the hinge loss."""
        common = {"temperature": 0.1, "margin": 0.4}
        sampled = common | {"loss": "softmax", "neg_search_limit": 256, "batch_size": 32}
        if not self.model.settings.answers_are_labels:
            return sampled
        return common | {"loss": "fullSoftmax"} if self.has_few_labels else sampled | {"popularity": True}

    @property
    def spelling(self) -> Keywords:
        """Weighted tokens are features that the user made, and no text."""
        settings, words = self.model.settings, self.model.dictionary.token_count
        if settings.use_weight or settings.has_word_examples:
            return {}
        bucket = {"bucket": int(np.clip(round(words, -5), 200_000, 2_000_000))}
        return {"tokenizer": "words"} | bucket | ({"minn": 2, "maxn": 5} if words <= _MOST_SPELLED_WORDS else {})


def _for_texts(data: _Data) -> list[Keywords]:
    """Heavy dropout suits one label a text, and rarity suits several. More labels need a lower temperature."""
    features = data.spelling | ({"ngrams": 2} if data.spelling else {})
    dropping = data.softmax | {"dim": data.dim, "lr": 0.015, "epoch": 25, "dropout_lhs": 0.85 if features else 0.3}
    dropping["temperature"] = round(0.4 / math.log(np.clip(data.model.dictionary.label_count, 3, 200)), 2)
    by_rarity = data.softmax | {"idf": True, "init_rand_sd": 1e-6, "dim": min(256, 2 * data.dim), "lr": 0.002}
    by_rarity |= {"epoch": 6, "dropout_lhs": 0.4, "temperature": 0.18, "every_item": data.is_multilabel}
    first, second = (by_rarity, dropping) if data.is_multilabel else (dropping, by_rarity)
    return [first | features, second | features, first | {"dropout_lhs": 0.3}]


def _for_fasttext(data: _Data, kind: Kind, model_size: int | None) -> list[Keywords]:
    """In a quantised model, each dimension costs a kilobyte of centroids. Most of the room should go to rows."""
    dim = int(np.clip(2 ** int(math.log2(1 + model_size / 8000)), 2, data.dim)) if model_size else max(data.dim, 64)
    loss = "ns" if not data.has_few_labels else "ova" if data.is_multilabel else "softmax"
    plain = {"loss": loss, "neg": 100, "dim": dim, "lr": 0.5, "epoch": 25}
    if kind is Kind.GRAPH:
        return [plain | {"lr": 0.2}]
    words = {name: value for name, value in data.spelling.items() if name not in ("minn", "maxn")}
    return [plain | words | {"word_ngrams": 2}, plain | data.spelling | {"word_ngrams": 2, "lr": 1.0}, plain]


def _for_graph(data: _Data) -> list[Keywords]:
    """The first generalises. The others remember more, which pays where facts repeat one another."""
    start = data.softmax | {"dim": 256, "lr": 0.05, "epoch": 8}
    by_dot = {"similarity": "dot", "temperature": 1.0, "p": 0.0, "init_rand_sd": 0.01, "adagrad": False, "lr": 0.1}
    longer = start | {"norm": 100.0, "epoch": 40}
    return [start, longer | by_dot, longer | {"temperature": 0.03, "lr": 0.3}]


def _for_documents(data: _Data) -> list[Keywords]:
    """Untrained rows match words, the better the longer they are. Training can add what matching misses."""

    def matching(features: Keywords) -> Keywords:
        rows = data.model.dictionary.word_count + features.get("bucket", 0)
        dim = 1 << int(math.log2(np.clip(_SEARCH_TABLE_FLOATS // rows, 64, 4096)))
        return features | {"idf": True, "dim": dim, "init_rand_sd": round(0.1 / math.sqrt(dim), 4), "epoch": 0}

    words = {"tokenizer": "words", "log_counts": True} if data.spelling else {}
    stems = words | ({"minn": 4, "maxn": 4, "bucket": 40_000} if "maxn" in data.spelling else {})
    learning = data.softmax | {"neg_search_limit": 64, "temperature": 0.05, "epoch": 5, "dropout_lhs": 0.2}
    return [
        matching(stems),
        matching(words),
        matching(words) | learning | {"dim": 512, "init_rand_sd": 0.004, "lr": 0.01},
        words | learning | {"dim": 256, "lr": 0.02, "temperature": 0.1, "epoch": 20, "dropout_rhs": 0.5},
    ]


def starts_for(kind: Kind, model: ModelData, corpus: Corpus, on_gpu: bool, task: Task) -> list[Keywords]:
    """The likeliest comes first."""
    dictionary = model.dictionary
    data = _Data(model, corpus, dictionary.label_count <= (_MOST_LABELS_ON_GPU if on_gpu else _MOST_LABELS_ON_CPU))
    if model.settings.traits.is_classifier:
        return _for_fasttext(data, kind, task.model_size)
    if kind is Kind.HISTORIES:
        counts, are_labels = dictionary.counts[dictionary.word_count :], model.settings.answers_are_labels
        start = settings_for_histories(counts, on_gpu and are_labels, task.fixed) | {"margin": 0.4}
        return [start if are_labels else start | {"popularity": False}]
    return {Kind.TEXTS: _for_texts, Kind.GRAPH: _for_graph, Kind.DOCUMENTS: _for_documents}[kind](data)


def knobs_of(start: Keywords) -> list[str]:
    """The settings that the search varies. A model that is not trained has none."""
    return [name for name in _REACHES if name in start] if start.get("epoch") != 0 else []


def turned(start: Keywords, turns: dict[str, float]) -> Keywords:
    """A start, with each knob turned by -1 to 1. The values are round, since people will read them."""
    changed = dict(start)
    for name, turn in turns.items():
        value, factor = start[name], _REACHES[name] ** turn
        if name == "dim":  # A GPU compiles its kernel anew for each.
            changed[name] = int(value * _REACHES[name] ** round(turn))
        elif name == "epoch":
            changed[name] = max(1, round(value * factor))
        elif name == "dropout_lhs":  # What is kept changes by the factor.
            changed[name] = max(0.0, round(1 - (1 - value) * factor, 2))
        else:
            changed[name] = float(f"{value * factor:.2g}")
    return changed
