"""Settings that are known to be good for each kind of data. `tune` starts from them."""

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.pretrained import rounded, usual_length
from embedgpu.planning.waves import suitable_batch

Keywords = dict[str, Any]
_MOST_LABELS_ON_CPU, _MOST_LABELS_ON_GPU = 2000, 200_000  # For a full softmax. More are sampled.
_FEWEST_NEGATIVES, _MOST_NEGATIVES = 64, 256
_MOST_SPELLED_WORDS = 20_000_000  # Character n-grams make a corpus about twenty times as large.
_INTERCEPT = 64  # Features, about as many as the character n-grams of three words.
_LARGEST_BATCH_ON_CPU = 256  # Where the batch gives the negatives.
_SEARCH_TABLE_FLOATS = 1 << 28
_MARGIN: Keywords = {"margin": 0.4}  # It serves if the user insists on the hinge loss.

# For histories.
_EXAMPLES_IN_A_RUN = 8_000_000  # Within the bounds on its epochs.
_FEWEST_EPOCHS = 3
_RATE = 0.05
# A GPU's examples in flight miss one another's steps, so it runs this many times the epochs at a rate as much lower.
_GPU_STRETCH = 4
_ITEMS_PER_NEGATIVE = 64
_MOST_SCORES = 2e12  # In a run with a full softmax: about 20 s on an H200.


class _Softmax(NamedTuple):
    """Over the items of histories."""

    loss: str
    most_epochs: int
    inverse_temperature_per_nat: float

    def epochs(self, examples: int, stretch: int = 1) -> int:
        return int(np.clip(stretch * _EXAMPLES_IN_A_RUN // examples, _FEWEST_EPOCHS, stretch * self.most_epochs))


_SAMPLED = _Softmax("softmax", most_epochs=20, inverse_temperature_per_nat=1.35)
_FULL = _Softmax("fullSoftmax", most_epochs=5, inverse_temperature_per_nat=1.1)  # It soon learns histories by heart.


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
    words = np.diff(corpus.bag_starts)[corpus.line_starts[:-1]]
    words_of_fact = 3 if settings.traits.ends_lines else 2  # An entity and a relation, and perhaps the line's end.
    return Kind.GRAPH if (words == words_of_fact).all() and corpus.items == corpus.lines else Kind.TEXTS


def _drawing(negatives: int) -> Keywords:
    return {"neg_search_limit": negatives, "batch_size": 32}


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
        """Over every label if that is affordable."""
        common = {"temperature": 0.1} | _MARGIN
        sampled = common | {"loss": "softmax"} | _drawing(_MOST_NEGATIVES)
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


def _dim_within(model_size: int, most: int) -> int:
    """In a quantised model, each dimension costs up to a kilobyte of centroids. Most of the room should go to rows."""
    return int(np.clip(2 ** int(math.log2(1 + model_size / 8000)), 2, most))


def _for_texts(data: _Data) -> list[Keywords]:
    """Heavy dropout suits one label a text, and rarity suits several. More labels need a lower temperature."""
    features = data.spelling | ({"ngrams": 2} if data.spelling else {})
    dropping = data.softmax | {"dim": data.dim, "lr": 0.015, "epoch": 25, "dropout_lhs": 0.85 if features else 0.3}
    dropping["temperature"] = round(0.4 / math.log(np.clip(data.model.dictionary.label_count, 3, 200)), 2)
    by_rarity = data.softmax | {"idf": True, "init_rand_sd": 1e-6, "dim": min(256, 2 * data.dim), "lr": 0.002}
    by_rarity |= {"epoch": 6, "dropout_lhs": 0.4, "temperature": 0.18, "every_item": data.is_multilabel}
    first, second = (by_rarity, dropping) if data.is_multilabel else (dropping, by_rarity)
    # Without an intercept, cosine cannot tell that a short text is likelier to have one label than another.
    with_prior = [dropping | features | {"intercept": _INTERCEPT}] if features and not data.is_multilabel else []
    return [first | features, *with_prior, second | features, first | {"dropout_lhs": 0.3}]


def _for_fasttext(data: _Data, kind: Kind, model_size: int | None) -> list[Keywords]:
    dim = _dim_within(model_size, data.dim) if model_size else max(data.dim, 64)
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


def _among_documents(data: _Data, fixed: Mapping[str, Any], on_gpu: bool) -> Keywords:
    """The loss, and where its negatives come from."""
    sampled = data.softmax | {"neg_search_limit": 64}
    if fixed.get("loss", "fullSoftmax") != "fullSoftmax":
        return sampled
    batch = suitable_batch(data.corpus.lines)
    return sampled | {"loss": "fullSoftmax", "batch_size": batch if on_gpu else min(batch, _LARGEST_BATCH_ON_CPU)}


def _for_adapting(data: _Data, kind: Kind, fixed: Mapping[str, Any], on_gpu: bool) -> list[Keywords]:
    """From a model that knows its words. The rate, as a share of its rows' length, decides how far they move."""
    length = usual_length(data.model.tables.region("words"))
    if kind is Kind.DOCUMENTS:
        start = _among_documents(data, fixed, on_gpu) | {"temperature": 0.07, "epoch": 10, "dropout_lhs": 0.2}
        start["dropout_rhs"], shares, unmoved = 0.2, (0.003, 0.001, 0.01), [{"epoch": 0}]
    else:
        start = data.softmax | {"epoch": 25, "dropout_lhs": 0.1, "every_item": data.is_multilabel}
        start["temperature"] = round(0.5 / math.log(np.clip(data.model.dictionary.label_count, 3, 200)), 2)
        shares, unmoved = (0.002, 0.0003, 0.01), []  # Its labels may be new, and must learn.
    return [start | {"lr": rounded(share * length)} for share in shares] + unmoved


def _for_documents(data: _Data, fixed: Mapping[str, Any], on_gpu: bool) -> list[Keywords]:
    """Untrained rows match words, the better the longer they are. Training can add what matching misses."""

    def matching(features: Keywords) -> Keywords:
        rows = data.model.dictionary.word_count + features.get("bucket", 0)
        dim = 1 << int(math.log2(np.clip(_SEARCH_TABLE_FLOATS // rows, 64, 4096)))
        return features | {"idf": True, "dim": dim, "init_rand_sd": round(0.1 / math.sqrt(dim), 4), "epoch": 0}

    words = {"tokenizer": "words", "log_counts": True} if data.spelling else {}
    stems = words | ({"minn": 4, "maxn": 4, "bucket": 40_000} if "maxn" in data.spelling else {})
    learning = _among_documents(data, fixed, on_gpu) | {"temperature": 0.05, "epoch": 5, "dropout_lhs": 0.2}
    from_nothing = learning | {"dim": 256}
    # Learned rows need more buckets than random ones. Without -logCounts, a device can read the raw text.
    learned_stems = stems | ({"log_counts": False} if words else {}) | ({"bucket": 100_000} if "maxn" in stems else {})
    gently = {"lr": 0.05, "temperature": 0.08, "epoch": 8, "dropout_lhs": 0.1, "dropout_rhs": 0.1, "init_rand_sd": 0.02}
    return [
        matching(stems),
        matching(words),
        matching(words) | learning | {"dim": 512, "init_rand_sd": 0.004, "lr": 0.01},
        learned_stems | from_nothing | gently,
        words | from_nothing | {"lr": 0.02, "temperature": 0.1, "epoch": 20, "dropout_rhs": 0.5},
    ]


def settings_for_histories(counts: np.ndarray, on_gpu: bool, fixed: Mapping[str, Any]) -> Keywords:
    """`counts` says how many histories hold each item, and `fixed` has the user's own keywords.

    The more items a softmax must tell apart, the more negatives it needs. Where even the most are few, a GPU scores
    every item, if it can afford to. More items also need a lower temperature, since cosines differ by 2 at most.
    """
    examples = int(counts.sum())
    shares = counts[counts > 0] / examples
    entropy = max(4, -float(shares @ np.log(shares)))
    needed = 2 ** round(math.log2(math.exp(entropy) / _ITEMS_PER_NEGATIVE))
    is_large = needed >= _MOST_NEGATIVES
    draws = {"popularity": True} | _drawing(int(np.clip(needed, _FEWEST_NEGATIVES, _MOST_NEGATIVES)))
    if "loss" in fixed:
        asked = OBJECTIVES["starspace"].losses.get(fixed["loss"])  # The settings will refuse an unknown one.
        is_full = asked is not None and asked.scores_every_output
    else:
        is_affordable = _FULL.epochs(examples) * examples * len(shares) <= _MOST_SCORES
        is_full = on_gpu and is_large and is_affordable and not fixed.keys() & draws.keys()
    softmax = _FULL if is_full else _SAMPLED
    epochs = softmax.epochs(examples, _GPU_STRETCH if on_gpu and not is_full and "epoch" not in fixed else 1)
    return ({} if is_full else draws) | {
        "loss": softmax.loss,
        "every_item": True,
        "share_emb": False,
        "dim": 512 if on_gpu and (is_full or not is_large) else 256,  # With the most negatives, 512 overfills a tile.
        "lr": round(_RATE * softmax.epochs(examples) / epochs, 4),
        "temperature": round(1 / (softmax.inverse_temperature_per_nat * entropy), 3),
        "epoch": epochs,
    }


def good_settings(
    kind: Kind, model: ModelData, corpus: Corpus, fixed: Mapping[str, Any], *, on_gpu: bool, model_size: int | None,
    continues: bool,
) -> list[Keywords]:  # fmt: skip
    """Some sets of keywords for the data, with the likeliest first. `model_size` is the bytes of a quantised model."""
    dictionary = model.dictionary
    data = _Data(model, corpus, dictionary.label_count <= (_MOST_LABELS_ON_GPU if on_gpu else _MOST_LABELS_ON_CPU))
    if model.settings.traits.is_classifier:
        return _for_fasttext(data, kind, model_size)
    if continues and kind in (Kind.TEXTS, Kind.DOCUMENTS) and model.settings.cosine:
        return _for_adapting(data, kind, fixed, on_gpu)
    if kind is Kind.HISTORIES:
        are_labels = model.settings.answers_are_labels
        start = settings_for_histories(dictionary.counts[dictionary.word_count :], on_gpu and are_labels, fixed)
        starts = [start | _MARGIN if are_labels else start | _MARGIN | {"popularity": False}]
    elif kind is Kind.DOCUMENTS:
        starts = _for_documents(data, fixed, on_gpu)
    else:
        starts = _for_texts(data) if kind is Kind.TEXTS else _for_graph(data)
    if model_size:  # Its centroids have half precision, so it can afford twice the dimensions.
        return [start | {"dim": _dim_within(2 * model_size, start["dim"])} for start in starts]
    return starts
