"""A trained model."""

import functools
import os
from collections import deque
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from embedgpu.config.fasttext import as_options
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import SPECS
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.history import Coverage, Epoch, Tuning
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Side
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation import setup
from embedgpu.evaluation.metrics import Label, Metrics
from embedgpu.formats import files
from embedgpu.formats.index import holds_index
from embedgpu.prediction import feeds, lookup
from embedgpu.prediction.candidates import Candidates, listed
from embedgpu.prediction.pipeline import Embedding, Pipeline
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.search import Index, Predictions, Search
from embedgpu.prediction.shortcut import Shortcut, single_text
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.tabular.cells import cells_of
from embedgpu.text.cells import encoded

Texts = str | Iterable[str] | Iterable[bytes] | None


def _read_only(table: np.ndarray) -> np.ndarray:
    view = table.view()
    view.flags.writeable = False
    return view


def _count(k: int) -> int:
    """The usual value skips a check that takes a tenth of a short call."""
    return k if type(k) is int and 0 <= k <= INT32_MAX else SPECS["k"].check(k)


def _threshold(value: float | None) -> float:
    return -np.inf if value is None else SPECS["threshold"].check(value)


class Model:
    """Vectors for words and labels. Get one from `embedgpu.train` or `embedgpu.load`.

    A model never changes, so any number of threads may query it. `device` defaults to the one it was made with.
    """

    def __init__(self, data: ModelData, coverage: Coverage | None = None, tuning: Tuning | None = None) -> None:
        self._data = data
        self.predictor = Predictor(data)
        self._indexes: dict[str, Index] = {}
        self._shortcuts: dict[Side, list[Shortcut]] = {side: [] for side in Side}  # The idle ones.
        self.coverage = coverage
        """After continued training: how much of the data the starting model knew."""
        self.tuning = tuning
        """From `tune`: the trials, and the settings that won."""

    def __repr__(self) -> str:
        dictionary = self._data.dictionary
        return f"<embedgpu.Model: {dictionary.word_count:,} words, {dictionary.label_count:,} labels, dim {self.dim}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {"file": files.as_bytes(self._data), "coverage": self.coverage and vars(self.coverage)}
        return state | ({"tuning": self.tuning} if self.tuning else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        coverage = state["coverage"] and Coverage(**state["coverage"])
        Model.__init__(self, files.from_bytes(state["file"]), coverage, state.get("tuning"))

    @property
    def dim(self) -> int:
        return self._data.settings.dim

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that a model file keeps: those of `train`, or of the function that `objective` names."""
        settings = self._data.settings
        return as_options(settings.stored()) if settings.traits.tool is Tool.FASTTEXT else settings.stored()

    @property
    def objective(self) -> str:
        """starspace, supervised, skipgram or cbow."""
        return self._data.settings.objective

    @property
    def history(self) -> list[Epoch]:
        return list(self._data.history)

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        """They name the first rows of the tables."""
        return tuple(map(str, map(self._data.name_of, range(self._data.dictionary.word_count))))

    @functools.cached_property
    def labels(self) -> tuple[Label, ...]:
        """They name the rows after the words, and are spelled as they were given."""
        return tuple(map(self._data.name_of, range(self._data.dictionary.word_count, len(self._data.dictionary))))

    @property
    def lhs_table(self) -> np.ndarray:
        """The rows that inputs are summed from, read-only: words, labels, then n-gram buckets."""
        return _read_only(self._data.tables.lhs)

    @property
    def rhs_table(self) -> np.ndarray:
        """The rows that candidates are summed from. With `share_emb` they are the same."""
        return _read_only(self._data.tables.rhs)

    @property
    def counts(self) -> np.ndarray:
        """How often each of `words`, and then each of `labels`, occurred in training. Read-only."""
        return _read_only(self._data.dictionary.counts)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self._data.tables, QuantizedTables)

    def save(self, path: FilePath, format: str = "auto") -> None:
        """Write one file, atomically. `.safetensors`, `.tsv` and `.vec` choose a format; otherwise the tool's own.

        `format` names one, as in `embedgpu export`. An ending that stands for another format is refused. So is a
        `.tsv` or `.vec` that would not answer as the model does, unless `format` asks for it.
        """
        targets = {path: files.Format.chosen(format, path, self._data.settings, self.is_quantized)}
        atomic.check_output(path)
        files.warn_of_omissions(targets, self._data.settings)
        files.save(self._data, targets)

    def embed(
        self,
        texts: Texts = None,
        *,
        labels: Any = None,
        side: Literal["lhs", "rhs"] = "lhs",
        device: str | None = None,
        on_gpu: bool = False,
    ) -> Any:
        """An (n, dim) float32 array: inputs with side "lhs", candidates with "rhs". `on_gpu` gives a CuPy array."""
        predictor, question = self.predictor, self._embedding(side)
        if labels is None and not on_gpu and (text := single_text(texts, predictor, device)) is not None:
            return self._embed_one(text, question.side)
        feed = feeds.of_arguments(self._data, texts, labels)
        question = question if labels is None else question._replace(reading=None)
        if on_gpu:
            if device == "cpu":
                raise SettingsError("on_gpu needs a GPU, and device is 'cpu'")
            choices = predictor.resolve(device), self._data.settings.device, "gpu"
            (load,) = feed.loaders(feed.size)
            queries = question.read(load(lambda size: np.empty(size, np.uint8)).inputs).queries
            gpu = next(each for each in choices if each.startswith("gpu"))
            return predictor.run(gpu, 0, lambda encoder: encoder.embed(queries, question.side, False)[0].array)
        vectors = np.empty((feed.count, self.dim), np.float32)
        deque(
            Pipeline(predictor, device, question, feed).results(lambda page, part: np.copyto(vectors[page.rows], part)),
            0,
        )
        return vectors

    def _embedding(self, side: str) -> Embedding:
        if side not in ("lhs", "rhs"):
            raise SettingsError(f"side must be 'lhs' or 'rhs', not {side!r}")
        if side == "rhs" and self._data.settings.traits.outputs:
            raise SettingsError("A fastText model embeds only inputs. Its output vectors are in rhs_table.")
        return Embedding(self._data, self.predictor.reading, Side.RIGHT if side == "rhs" else Side.LEFT)

    def _embed_one(self, text: bytes, side: Side) -> np.ndarray:
        try:
            shortcut = self._shortcuts[side].pop()
        except IndexError:
            shortcut = self.predictor.run("cpu", 0, lambda encoder: Shortcut(encoder, side))
        vector = shortcut.embed(text).copy()
        self._shortcuts[side].append(shortcut)
        return vector

    def word_vectors(self, words: str | Iterable[Label] | Iterable[bytes]) -> np.ndarray:
        """An (n, dim) float32 array, not normalised. With subwords, unknown words have vectors too; otherwise zeros."""
        several = [words] if isinstance(words, str | bytes) else list(cells_of(words, "words"))
        return lookup.word_vectors(several, self._data)

    def subwords(self, word: str | bytes) -> list[tuple[str, int]]:
        """The word, or its pieces, and their character n-grams, each with its row of `lhs_table` if it has one."""
        return [
            (name.decode(errors="surrogateescape"), row) for name, row in lookup.subwords(encoded(word), self._data)
        ]

    def similarity(self, first: Texts, second: Texts) -> Any:
        """The cosine of two texts as inputs, or an array of them for two lists. It is 0 without a known word."""
        ones, others = (unit_rows(self.embed(texts)) for texts in (first, second))
        if len(ones) != len(others) and 1 not in (len(ones), len(others)):
            raise DataError(f"There are {len(ones):,} texts to compare with {len(others):,}.")
        cosines = (ones * others).sum(axis=1)
        return float(cosines[0]) if all(isinstance(each, str | bytes) for each in (first, second)) else cosines

    def analogies(self, a: str, b: str, c: str, k: int = 5, *, device: str | None = None) -> Predictions:
        """The k other words nearest to a - b + c, as with "berlin", "germany" and "france"."""
        first, second, third = unit_rows(self.word_vectors([a, b, c]))
        return self._words_near(first - second + third, [a, b, c], k, device)

    def _words_near(self, vector: np.ndarray, banned: list[Any], k: int, device: str | None = None) -> Predictions:
        more = k if _count(k) < 0 else min(k + len(banned), INT32_MAX)
        found = self.nearest(vectors=vector[None], k=more, among="words", exclude_input=False, device=device)
        rows = self._data.dictionary.find(pack_strings(map(encoded, banned)).keyed())
        kept = np.flatnonzero(~np.isin(found.indices[0], rows[rows >= 0]))[: k if k >= 0 else None]
        return Predictions(found.labels[:, kept], found.scores[:, kept], found.indices[:, kept], found.known)

    def index(self, documents: FilePath | Iterable[Label], *, device: str | None = None) -> Index:
        """Embed documents or labels, or the lines of a file, once. Pass the result to `predict` as `candidates`.

        Given a file that `Index.save` wrote, it loads that.
        """
        if isinstance(documents, str | os.PathLike) and holds_index(documents):
            candidates, names = Candidates.from_index_file(documents, self._data)
            name_of = dict(zip(candidates.indices.tolist(), names, strict=True)).__getitem__
        else:
            texts = listed(documents, self._data)
            candidates, name_of = Candidates.from_list(texts, self._data), texts.__getitem__
        index = Index(self._data, candidates, name_of)
        self.predictor.run(device, 0, index._ranker)
        return index

    def predict(
        self,
        texts: Texts = None,
        k: int = 5,
        *,
        labels: Any = None,
        candidates: Index | FilePath | Iterable[Label] | None = None,
        exclude_input: bool = False,
        device: str | None = None,
        threshold: float | None = None,
        vectors: Any = None,
    ) -> Predictions:
        """The k best labels, or `candidates`, for each text or vector. `labels` adds labels to each input.

        With k=-1 all are listed. A candidate that scores less than `threshold` is not.
        """
        if exclude_input and vectors is not None:
            raise SettingsError("exclude_input needs texts or labels: a vector holds nothing to leave out.")
        index, k, least = self._index_of(candidates, device), _count(k), _threshold(threshold)
        is_plain = labels is None and vectors is None and not exclude_input and not index._not_offered.size
        if is_plain and (text := single_text(texts, self.predictor, device)) is not None:
            return index._search_one(self.predictor, text, k, least)
        search = Search(self.predictor, index, k, least, exclude_input, vectors is not None, labels is not None)
        return search.predictions(device, feeds.of_arguments(self._data, texts, labels, vectors))

    def nearest(
        self,
        texts: Texts = None,
        k: int = 5,
        *,
        labels: Any = None,
        among: Literal["all", "words", "labels"] = "all",
        exclude_input: bool = True,
        device: str | None = None,
        threshold: float | None = None,
        vectors: Any = None,
    ) -> Predictions:
        """The k symbols nearest to each text or vector, on the input's side. `indices` are rows of `lhs_table`."""
        if among not in ("all", "words", "labels"):
            raise SettingsError(f"among must be 'all', 'words' or 'labels', not {among!r}")
        if self._data.settings.traits.outputs:
            if among == "labels":
                raise SettingsError("A fastText model's labels are outputs, not neighbours of words. Use predict.")
            among = "words"
        index, feed = self._symbols(among, Side.LEFT), feeds.of_arguments(self._data, texts, labels, vectors)
        search = Search(
            self.predictor, index, _count(k), _threshold(threshold), exclude_input, has_labels=labels is not None
        )
        return search.predictions(device, feed)

    def evaluate(
        self,
        data: FilePath | Iterable[str] | Iterable[bytes] | None = None,
        *,
        labels: Any = None,
        basedoc: Index | FilePath | Iterable[str] | None = None,
        k: int = 5,
        filter_by: FilePath | Iterable[FilePath | Iterable[str]] = (),
        exclude_input: bool = False,
        prediction_file: FilePath | None = None,
        exclude_lhs: bool = False,
        seed: int = 0,
        device: str | None = None,
        threshold: float | None = None,
        held_out: Any = None,
    ) -> Metrics:
        """Rank each example's answer among the labels, or among the documents of `basedoc`.

        A label or an input of which the model knows nothing counts as missed.

        `filter_by` lists data sets of true examples: their answers to the same input do not compete. Precision
        and recall count only the candidates that reach `threshold`. With `held_out`, each example is a history, and the
        answers are its "last" item, or those in the same row of `held_out`, which has the form of `labels` or `data`.
        """
        return setup.evaluate(
            self.predictor,
            data,
            labels=labels,
            basedoc=self._own(basedoc)._candidates if isinstance(basedoc, Index) else basedoc,
            k=_count(k),
            filter_by=filter_by,
            exclude_input=exclude_input,
            prediction_file=prediction_file,
            exclude_lhs=exclude_lhs,
            seed=seed,
            device=device,
            threshold=_threshold(threshold),
            held_out=held_out,
        )

    @functools.cached_property
    def _label_index(self) -> Index:
        index = self._symbols("labels", Side.RIGHT)
        if self._data.settings.label_doc or self._data.settings.traits.learns_words or not len(index):
            raise SettingsError("This model has no labels to predict. Give it candidates, or -basedoc.")
        return index

    def _index_of(self, candidates: Index | FilePath | Iterable[Label] | None, device: str | None = None) -> Index:
        if candidates is None:
            return self._label_index
        return self._own(candidates) if isinstance(candidates, Index) else self.index(candidates, device=device)

    def _own(self, index: Index) -> Index:
        if index._model is not self._data:
            raise SettingsError("These candidates were embedded by another model.")
        return index

    def _symbols(self, among: str, side: Side) -> Index:
        """Rows as candidates. On the right-hand side, indices count from the first label."""
        key, dictionary = f"{among} {side}", self._data.dictionary
        if key not in self._indexes:
            first = dictionary.word_count if among == "labels" else 0
            rows = np.arange(first, dictionary.word_count if among == "words" else len(dictionary))
            skip, name_of = first if side is Side.RIGHT else 0, self._data.name_of
            candidates = Candidates(self._data.symbol_bags(rows), True, rows - skip)
            self._indexes[key] = Index(self._data, candidates, lambda index: name_of(skip + index), side)
        return self._indexes[key]
