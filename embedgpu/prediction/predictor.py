"""The one way from a query to its answer: embed, score, and list the best.

A few texts take a shortcut on the CPU, and anything larger goes through the pipeline on either device.
"""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from embedgpu.backends.base import TopK
from embedgpu.backends.choice import Backends
from embedgpu.config.settings import Settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.calibration import Calibration
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.encoder import EMPTY, KNOWN, Encoder
from embedgpu.core.model_data import Label, ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Regions, Side, Tables
from embedgpu.core.texts import new_bytes
from embedgpu.errors import SettingsError
from embedgpu.formats.index import holds_index
from embedgpu.prediction import feeds, indexing
from embedgpu.prediction.all_scores import AllScores
from embedgpu.prediction.alphabet import Alphabet
from embedgpu.prediction.calibrated import LabelScoring, ProbabilityRanker, calibration_of
from embedgpu.prediction.candidates import Candidates, listed
from embedgpu.prediction.cold_start import cold_start
from embedgpu.prediction.encoder import Devices
from embedgpu.prediction.explaining import contributions
from embedgpu.prediction.features import FeatureLister
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.prediction.host_scores import ranked
from embedgpu.prediction.hybrid import HybridSearch
from embedgpu.prediction.index import CandidateIndex, Predictions, keep_ids
from embedgpu.prediction.lookup import Scored
from embedgpu.prediction.pipeline import Ask, Pipeline, Question
from embedgpu.prediction.questions import Embedding, Search
from embedgpu.prediction.ranking import Found, cpu_seconds
from embedgpu.prediction.shortcut import MOST_BYTES, MOST_TEXTS, Shortcuts
from embedgpu.system.paths import FilePath
from embedgpu.text.cells import encoded
from embedgpu.text.scan import WEIGHT_MARKER

T = TypeVar("T")
R = TypeVar("R")
_MOST_PRODUCTS = 1 << 24  # Multiply-adds in scoring several texts. With more, further threads pay.
_TEXT, _SEQUENCE = (str, bytes), (list, tuple)


class Predictor:
    """Every interface asks a model through this. Any number of threads may share it."""

    def __init__(self, model: ModelData, turn: int = 0, announce: bool = False) -> None:
        """The processes on a host take the GPUs by their `turn`. With `announce`, the log names the device."""
        self.model, self.encoder = model, Encoder(model)
        self.devices = Devices(model, Backends(model.settings, announce=announce, turn=turn))
        self.resolve, self.run = self.devices.resolve, self.devices.run
        self._is_on_gpu = model.settings.device.startswith("gpu")
        self._symbols: dict[tuple[str, Side], CandidateIndex] = {}
        self._embedding_shortcuts: dict[str, Shortcuts] = {}

    @classmethod
    def of_vectors(cls, settings: Settings) -> "Predictor":
        """Without a model, for queries and candidates that are vectors already."""
        nothing = Dictionary(pack_strings([]), np.empty(0, np.int64), word_count=0, token_count=0)
        return cls(ModelData(settings, nothing, Tables.zeros(Regions(words=0), settings)))

    @functools.cached_property
    def _alphabet(self) -> Alphabet | None:
        return Alphabet.of(self.model)

    # What queries are ranked against.

    @functools.cached_property
    def labels(self) -> CandidateIndex:
        settings = self.model.settings
        if settings.label_doc or settings.traits.learns_words or not self.model.dictionary.label_count:
            raise SettingsError("This model has no labels to predict. Give it candidates, or -basedoc.")
        return self.symbols("labels", Side.RIGHT)

    def symbols(self, among: str, side: Side) -> CandidateIndex:
        """The "words", the "labels" or "all". On the right-hand side, indices count from the first label."""
        dictionary, name_of = self.model.dictionary, self.model.name_of
        if (among, side) not in self._symbols:
            first = dictionary.word_count if among == "labels" else 0
            rows = np.arange(first, dictionary.word_count if among == "words" else len(dictionary))
            skipped = first if side is Side.RIGHT else 0
            candidates = Candidates(self.model.symbol_bags(rows), are_labels=True, indices=rows - skipped)
            index = CandidateIndex(self.model, candidates, lambda place: name_of(skipped + place), side=side)
            self._symbols[among, side] = index
        return self._symbols[among, side]

    def index(self, documents: FilePath | Iterable[Label], device: str | None = None) -> CandidateIndex:
        """Of documents or labels, of the lines of a file, or from a saved index. They are embedded now."""
        if isinstance(documents, str | os.PathLike) and holds_index(documents):
            index, _ = indexing.load(documents, self.model)
        else:
            texts = listed(documents, self.model)
            index = CandidateIndex(self.model, Candidates.from_list(texts, self.model), texts.__getitem__)
        self.run(device, 0, index.ranker)
        return index

    # A few texts.

    @functools.cached_property
    def _has_shortcut(self) -> bool:
        dictionary = self.model.dictionary
        return self.encoder.is_fusable and bool(dictionary.word_count or not dictionary.spelling.literal)

    def _few(self, texts: Any, device: str | None) -> tuple[list[bytes], int] | None:
        """Their bytes and the number of those, if they can take the short way."""
        if not self._has_shortcut or (self._is_on_gpu if device is None else self.resolve(device).startswith("gpu")):
            return None
        if isinstance(texts, _TEXT):
            texts = (texts,)
        elif not (isinstance(texts, _SEQUENCE) and 0 < len(texts) <= MOST_TEXTS):
            return None
        few, size = [], 0
        for text in texts:
            if not isinstance(text, _TEXT) or len(text) > MOST_BYTES:
                return None
            text = encoded(text)
            size += len(text)
            if size > MOST_BYTES or (self.encoder.has_weight_markers and WEIGHT_MARKER in text):
                return None
            few.append(text)
        return few, size

    @property
    def is_starting_cold(self) -> bool:
        """Until it ends, there are no shortcuts."""
        return self.encoder.sums_rows and cold_start.is_on

    def shortcuts(self, index: CandidateIndex | None = None, side: Side = Side.LEFT, **rules: Any) -> Shortcuts:
        """New ones, that rank an index or else only embed. `rules` are changes to the model's `Reading`."""
        cold_start.end()
        if index is None:
            return self.run("cpu", 0, lambda encoder: Shortcuts(encoder, side, **rules))
        ranker = self.run("cpu", 0, index.ranker)
        return Shortcuts(ranker.encoder, side, ranker, self._alphabet if index.needed == KNOWN else None, **rules)

    # Any number of inputs.

    def embedding(self, side: str = "lhs") -> Embedding:
        if side not in ("lhs", "rhs"):
            raise SettingsError(f"side must be 'lhs' or 'rhs', not {side!r}")
        if side == "rhs" and self.model.settings.traits.outputs:
            raise SettingsError("A fastText model embeds only inputs. Its output vectors are in rhs_table.")
        return Embedding(self.encoder, Side.RIGHT if side == "rhs" else Side.LEFT)

    def search(
        self, index: CandidateIndex, k: int, threshold: float = -np.inf, *, exclude_input: bool = False,
        by_vector: bool = False, has_labels: bool = False,
    ) -> Search:  # fmt: skip
        return (HybridSearch if index.lexical_weight else Search)(
            self.encoder, self._alphabet, index, k, threshold,
            exclude_input=exclude_input, by_vector=by_vector, has_labels=has_labels,
        )  # fmt: skip

    def stream(
        self, question: Question[T], feed: Feed, finish: Callable[[Page, T], R], device: str | None = None
    ) -> Iterator[R]:
        """What `finish` makes of each part's answer, in order."""

        def finished(page: Page, answers: list[Any]) -> R:
            (answer,) = answers
            if isinstance(question, HybridSearch):  # The host's half runs here, so that it holds no stream of a GPU.
                answer = question.fused(page.inputs, answer)
            return finish(page, answer)

        return Pipeline([Ask(self.devices, question)], device, feed).results(finished)

    def embed(self, texts: Any, labels: Any = None, side: str = "lhs", device: str | None = None) -> np.ndarray:
        few = self._few(texts, device) if labels is None else None
        if few and side in self._embedding_shortcuts:
            return self._embedding_shortcuts[side].embed(*few)
        question = self.embedding(side)
        if few and not self.is_starting_cold:
            self._embedding_shortcuts[side] = self.shortcuts(side=question.side)
            return self._embedding_shortcuts[side].embed(*few)
        feed = feeds.of_arguments(self.model, texts, labels)
        vectors = np.empty((feed.count, self.encoder.dim), np.float32)

        def fill(page: Page, part: np.ndarray) -> None:
            vectors[page.rows] = part

        deque(self.stream(question._replace(as_bags=labels is not None), feed, fill, device), maxlen=0)
        return vectors

    def embed_on_gpu(self, texts: Any, labels: Any, side: str, device: str | None) -> Any:
        """Like `embed`, as a CuPy array."""
        question, feed = self.embedding(side), feeds.of_arguments(self.model, texts, labels)
        if device == "cpu":
            raise SettingsError("on_gpu needs a GPU, and device is 'cpu'")
        gpu = next(each for each in (self.resolve(device), self.resolve(None), "gpu") if each.startswith("gpu"))
        (load,) = feed.loaders(feed.size)
        queries = question.read(load(new_bytes).inputs).queries
        return self.run(gpu, 0, lambda encoder: encoder.embed(queries, question.side, as_output=True)[0].array)

    def predict(
        self, index: CandidateIndex, texts: Any, k: int, threshold: float = -np.inf, device: str | None = None, *,
        labels: Any = None, vectors: Any = None, exclude_input: bool = False,
    ) -> Predictions:  # fmt: skip
        """The k best candidates for each text, with its `labels` if there are any, or for each of `vectors`."""
        is_plain = labels is None and vectors is None and not exclude_input and not index.lexical_weight
        few = self._few(texts, device) if is_plain and index.takes_shortcuts else None
        if few:
            if index.shortcuts is None and not self.is_starting_cold:
                index.shortcuts = self.shortcuts(index)
            count = len(few[0])
            if index.shortcuts and (count == 1 or count * index.candidates.size * self.encoder.dim <= _MOST_PRODUCTS):
                return index.shortcuts.rank(*few, k, threshold, index.predictions)
        feed = feeds.of_arguments(self.model, texts, labels, vectors)
        search = self.search(
            index,
            k,
            threshold,
            exclude_input=exclude_input,
            by_vector=vectors is not None,
            has_labels=labels is not None,
        )
        shape = feed.count, search.k
        out = Predictions(
            np.empty(shape, object), np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty(feed.count, bool)
        )
        if index.ids is not None:
            keep_ids(out, np.empty(shape, object))

        def fill(page: Page, found: Found) -> None:
            ids, rows = found.ranking.top_ids, page.rows
            out.labels[rows], out.indices[rows] = index.names_of(ids), index.indices.take(ids)
            out.scores[rows], out.known[rows] = found.ranking.top_scores, found.known
            if index.ids is not None:
                out.ids[rows] = index.ids.take(ids)

        deque(self.stream(search, feed, fill, device), maxlen=0)
        return out

    # Probabilities.

    @functools.cached_property
    def calibration(self) -> Calibration:
        """It raises if the model has no probabilities."""
        return calibration_of(self.model)

    @functools.cached_property
    def _scoring(self) -> LabelScoring:
        return LabelScoring.of(self.model)

    @functools.cached_property
    def _plainly_scored_labels(self) -> CandidateIndex:
        return self.labels.ranked_by(AllScores)

    @functools.cached_property
    def probable_labels(self) -> CandidateIndex:
        """The labels, with the probabilities of `predict_proba` for scores."""
        index = self.labels.ranked_by(functools.partial(ProbabilityRanker, calibration=self.calibration))
        index.takes_shortcuts = False  # `likeliest` has its own.
        return index

    def _all_of_few(self, texts: Any, device: str | None, finish: Callable[[Found], R]) -> R | None:
        """What `finish` makes of a listing of all labels, or None if the texts cannot take the short way."""
        index, few = self._plainly_scored_labels, self._few(texts, device)
        if not few:
            return None
        if index.shortcuts is None and not self.is_starting_cold:
            index.shortcuts = self.shortcuts(index)
        count = len(few[0])
        if index.shortcuts and (count == 1 or count * index.candidates.size * self.encoder.dim <= _MOST_PRODUCTS):
            return index.shortcuts.rank(*few, -1, -np.inf, finish)
        return None

    def _by_label(
        self, texts: Any, device: str | None, convert: Callable[[Found], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """What `convert` makes of listings of all labels, as float32 with a row a text, and which texts are known."""
        index = self._plainly_scored_labels
        short = self._all_of_few(texts, device, lambda found: (convert(found).astype(np.float32), found.known.copy()))
        if short:
            return short
        feed = feeds.of_arguments(self.model, texts)
        values, known = np.empty((feed.count, len(index)), np.float32), np.empty(feed.count, bool)

        def fill(page: Page, found: Found) -> None:
            values[page.rows], known[page.rows] = convert(found), found.known

        deque(self.stream(self.search(index, -1), feed, fill, device), maxlen=0)
        return values, known

    def label_scores(self, texts: Any) -> tuple[np.ndarray, np.ndarray]:
        """The scores that a calibration takes, with a row a text and a column a label, and which texts are known."""
        return self._by_label(texts, None, lambda found: self._scoring.matrix(found.ranking))

    def scores_of_bags(self, bags: Bags) -> tuple[np.ndarray, np.ndarray]:
        """Like `label_scores`."""
        index = self._plainly_scored_labels
        seconds = cpu_seconds(self.model, bags.size, len(index), len(bags.tokens))
        found = self.run(None, seconds, lambda encoder: index.ranker(encoder).rank(bags, TopK(len(index))))
        return self._scoring.matrix(found.ranking), found.known

    def _logits(self, found: Found) -> np.ndarray:
        return self.calibration.logits_of_texts(self._scoring.matrix(found.ranking), found.known)

    def predict_proba(self, texts: Any, device: str | None = None) -> np.ndarray:
        """A row for each text, and a column for each label."""
        calibration = self.calibration
        return self._by_label(texts, device, lambda found: calibration.probabilities(self._logits(found)))[0]

    def likeliest(
        self, texts: Any, k: int, threshold: float = -np.inf, device: str | None = None, *, labels: Any = None,
        vectors: Any = None, exclude_input: bool = False,
    ) -> Predictions:  # fmt: skip
        """Like `predict` among the labels, with probabilities for the scores and the threshold."""
        index = self.probable_labels

        def listed(found: Found) -> Predictions:
            logits, listing = self._logits(found), TopK(len(index) if k < 0 else k, least=threshold)
            ranking = ranked(logits, self.calibration.probabilities(logits), listing, None, None)
            ranking.top_ids[~found.known] = -1
            ranking.top_scores[ranking.top_ids < 0] = np.nan
            return index.predictions(Found(ranking, found.known))

        is_plain = labels is None and vectors is None and not exclude_input
        short = self._all_of_few(texts, device, listed) if is_plain else None
        if short is not None:
            return short
        return self.predict(
            index, texts, k, threshold, device, labels=labels, vectors=vectors, exclude_input=exclude_input
        )

    # Words.

    def words_near(self, vector: np.ndarray, banned: list[Any], k: int, device: str | None = None) -> Predictions:
        """The k words nearest to one vector, other than those that are `banned`."""
        more = k if k < 0 else min(k + len(banned), INT32_MAX)
        found = self.predict(self.symbols("words", Side.LEFT), None, more, device=device, vectors=vector[None])
        rows = self.model.dictionary.find(pack_strings(map(encoded, banned)).keyed())
        kept = np.flatnonzero(~np.isin(found.indices[0], rows[rows >= 0]))[: k if k >= 0 else None]
        return Predictions(found.labels[:, kept], found.scores[:, kept], found.indices[:, kept], found.known)

    @functools.cached_property
    def _lister(self) -> FeatureLister:
        return FeatureLister(self.encoder)

    def explain(self, text: bytes, label: int) -> list[tuple[str, float]]:
        """What each word and n-gram adds to the score of the label with this number, the largest in size first."""
        return contributions(self.model, self._lister.features(text), label)

    # Bags, for StarSpace's own tools. Their lines come a few at a time, so `auto` means the CPU.

    def vectors(self, bags: Bags) -> np.ndarray:
        return self.run(None, 0, lambda encoder: encoder.vectors(bags))

    def best(self, index: CandidateIndex, bags: Bags, k: int) -> Iterator[Scored]:
        """For each bag, (candidate, score) from the best down. Among equals, later candidates come first."""
        ranker = self.run(None, 0, index.ranker)
        for _, (ranking, _) in ranker.batches(bags, ranker.listing(k)):
            for ids, scores in zip(ranking.top_ids.tolist(), ranking.top_scores.tolist(), strict=True):
                yield [pair for pair in zip(ids, scores, strict=True) if pair[0] >= 0]

    @functools.cached_property
    def _reversed_symbols(self) -> CandidateIndex:
        rows = np.arange(len(self.model.dictionary))[::-1]
        candidates = Candidates(self.model.symbol_bags(rows), are_labels=True, indices=rows)
        return CandidateIndex(self.model, candidates, side=Side.LEFT, needed=EMPTY)

    def neighbours(self, bags: Bags, k: int) -> Iterator[Scored]:
        """For each bag, (row, score) of the nearest symbols. Among equals, earlier symbols come first."""
        last = len(self.model.dictionary) - 1
        for scored in self.best(self._reversed_symbols, bags, k):
            yield [(last - place, score) for place, score in scored]
