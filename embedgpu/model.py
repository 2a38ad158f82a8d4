"""A trained model."""

import functools
import logging
import os
from collections.abc import Iterable
from typing import Any, Literal, overload

import numpy as np

from embedgpu.config.fasttext import as_options
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import SPECS
from embedgpu.config.specs import INT32_MAX, suggestion
from embedgpu.core.history import Agreement, Coverage, Epoch, Tuning
from embedgpu.core.model_data import Label, ModelData
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.tables import Side
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation import retrieval, setup
from embedgpu.evaluation.metrics import Metrics
from embedgpu.evaluation.retrieval import RetrievalMetrics
from embedgpu.formats import files
from embedgpu.prediction import lookup
from embedgpu.prediction.calibrated import has_probabilities
from embedgpu.prediction.document_index import Index, content_of, open_index
from embedgpu.prediction.index import CandidateIndex, Predictions
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.paths import FilePath
from embedgpu.tabular.cells import cells_of
from embedgpu.text.cells import encoded, spelled

log = logging.getLogger("embedgpu")
Texts = str | bytes | Iterable[str] | Iterable[bytes] | None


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

    def __init__(
        self, data: ModelData, coverage: Coverage | None = None, tuning: Tuning | None = None,
        agreement: Agreement | None = None,
    ) -> None:  # fmt: skip
        self._data = data
        self._must_explain_threshold = data.calibration is not None
        self.predictor = Predictor(data)
        self.coverage = coverage
        """After continued training: how much of the data the starting model knew."""
        self.tuning = tuning
        """From `tune`: the trials, and the settings that won."""
        self.agreement = agreement
        """From `distill`: how it compares with its teacher. None if there were too few texts to hold some out."""

    def __repr__(self) -> str:
        dictionary = self._data.dictionary
        return f"<embedgpu.Model: {dictionary.word_count:,} words, {dictionary.label_count:,} labels, dim {self.dim}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {"file": files.as_bytes(self._data), "coverage": self.coverage and vars(self.coverage)}
        reports = {"tuning": self.tuning, "agreement": self.agreement}
        return state | {name: report for name, report in reports.items() if report}

    def __setstate__(self, state: dict[str, Any]) -> None:
        coverage = state["coverage"] and Coverage(**state["coverage"])
        Model.__init__(self, files.from_bytes(state["file"]), coverage, state.get("tuning"), state.get("agreement"))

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

    @property
    def has_probabilities(self) -> bool:
        """Whether `predict_proba` can answer."""
        return has_probabilities(self._data)

    @property
    def is_calibrated(self) -> bool:
        """Whether its probabilities were fitted to held-out texts, by `tune` or `calibrated`."""
        return self._data.calibration is not None

    def save(self, path: FilePath, format: str = "auto") -> None:
        """Write one file, atomically. `.safetensors`, `.tsv` and `.vec` choose a format; otherwise the tool's own.

        `format` names one, as in `embedgpu export`. An ending that stands for another format is refused. So is a
        `.tsv` or `.vec` that would not answer as the model does, unless `format` asks for it. With
        "model2vec", `path` is a folder, which model2vec and sentence-transformers load.
        """
        files.save_as(self._data, path, format)

    def embed(
        self,
        texts: Texts = None,
        *,
        labels: Any = None,
        side: Literal["lhs", "rhs"] = "lhs",
        device: str | None = None,
        on_gpu: bool = False,
    ) -> Any:
        """An (n, dim) float32 array with a vector for each text. `labels` adds labels to each text.

        Side "lhs" embeds them as inputs, and "rhs" as candidates. `on_gpu` gives a CuPy array.
        """
        if on_gpu:
            return self.predictor.embed_on_gpu(texts, labels, side, device)
        return self.predictor.embed(texts, labels, side, device)

    def encode(self, texts: Texts) -> np.ndarray:
        """`embed`, for libraries that expect a sentence encoder, such as SemHash. One string gives one vector."""
        vectors = self.embed(texts)
        return vectors[0] if isinstance(texts, str | bytes) else vectors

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
        return self.predictor.words_near(first - second + third, [a, b, c], _count(k), device)

    def index(
        self,
        documents: Any,
        *,
        ids: Any = None,
        vectors: Any = None,
        lexical_weight: float | Literal["auto"] | None = None,
        language: str = "auto",
        device: str | None = None,
        **table: Any,
    ) -> Index:
        """Embed documents or labels once. Pass the result to `predict` as `candidates`.

        `documents` is a list, perhaps with `ids`, a dictionary from ids to texts, a data frame, or the path of lines, a
        table or a folder. `table` are the keywords that describe a table, such as `field` and `id_field`. `vectors`
        are used for the documents in place of the model's own.

        `lexical_weight` is the share of BM25 in the ranking, from 0, the default, to 1, or "auto". BM25 needs the extra
        `search`, and takes its stems and stop words from `language`.

        Given a file that `Index.save` wrote, it loads that, by default with the weight that it was saved with.
        """
        index = open_index(
            self._data, documents,
            ids=ids, vectors=vectors, lexical_weight=lexical_weight, language=language, table=table,
        )  # fmt: skip
        self.predictor.run(device, 0, content_of(index).ranker)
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
        probabilities: bool | None = None,
    ) -> Predictions:
        """The k best labels, or `candidates`, for each text or vector. `labels` adds labels to each input.

        With k=-1 all are listed. A candidate that scores less than `threshold` is not. With `probabilities`, the scores
        and the threshold are those of `predict_proba`.
        """
        if exclude_input and vectors is not None:
            raise SettingsError("exclude_input needs texts or labels: a vector holds nothing to leave out.")
        if probabilities:
            if candidates is not None:
                raise SettingsError("Probabilities are those of all the labels, so they take no candidates.")
            return self.predictor.likeliest(
                texts, _count(k), _threshold(threshold), device,
                labels=labels, vectors=vectors, exclude_input=exclude_input,
            )  # fmt: skip
        if candidates is None:
            index = self.predictor.labels
            if threshold is not None and probabilities is None:
                self._explain_threshold()
        else:
            index = self._own(candidates) if isinstance(candidates, Index) else self.predictor.index(candidates, device)
        return self.predictor.predict(
            index, texts, _count(k), _threshold(threshold), device,
            labels=labels, vectors=vectors, exclude_input=exclude_input,
        )  # fmt: skip

    def _explain_threshold(self) -> None:
        """A calibrated model has two kinds of scores, and a threshold for the one is wrong for the other."""
        if self._must_explain_threshold:
            self._must_explain_threshold = False
            log.warning(
                "threshold applies to the model's uncalibrated scores. For a threshold on the probabilities of "
                "predict_proba, pass probabilities=True. probabilities=False keeps the scores, without this warning"
            )

    def predict_proba(self, texts: Texts, *, device: str | None = None) -> np.ndarray:
        """An (n, labels) float32 array of probabilities, whose columns are in the order of `labels`.

        A row adds up to 1, unless texts can have several labels. A text without a known word gets each label's share
        of the training texts. It needs a calibrated model, or one from `supervised` with any loss but ns.
        """
        return self.predictor.predict_proba(texts, device)

    def calibrated(
        self, data: FilePath | Iterable[str] | Iterable[bytes] | None = None, *, labels: Any = None, **table: Any
    ) -> "Model":
        """The same model, with probabilities that are fitted to these examples. It must not have been trained on them.

        The arguments are those of `evaluate`. It needs the extra `tune`.
        """
        from embedgpu.evaluation.calibrating import calibrated

        return Model(calibrated(self.predictor, data, labels, table), self.coverage, self.tuning)

    def explain(self, text: str | bytes, label: Label | None = None, k: int = 10) -> list[tuple[str, float]]:
        """The k words and n-grams of a text that moved a label's score most, each with what it added to that score.

        The label is by default the one that `predict` gives. A negative number speaks against it. A word's number
        includes its character n-grams, and with k=-1 the numbers add up to the score. For `supervised` that is the
        score before it becomes a probability. A text without a known word gives an empty list.
        """
        if not isinstance(text, str | bytes):
            raise DataError(f"explain takes one text, not {type(text).__name__}.")
        count, dictionary, best = _count(k), self._data.dictionary, self.predict(text, k=1)
        number = int(best.indices[0, 0])
        if label is not None:
            number = (
                dictionary.find_label(spelled(label), os.fsencode(self._data.settings.label)) - dictionary.word_count
            )
            if number < 0:
                raise SettingsError(f"The model has no label {label!r}.{suggestion(str(label), map(str, self.labels))}")
        if not best.known[0]:
            return []
        return self.predictor.explain(encoded(text), number)[: count if count >= 0 else None]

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
        return self.predictor.predict(
            self.predictor.symbols(among, Side.LEFT), texts, _count(k), _threshold(threshold), device,
            labels=labels, vectors=vectors, exclude_input=exclude_input,
        )  # fmt: skip

    @overload
    def evaluate(self, data: Any = None, *, qrels: None = None, **keywords: Any) -> Metrics: ...

    @overload
    def evaluate(self, data: Any, *, qrels: Any, **keywords: Any) -> RetrievalMetrics: ...

    def evaluate(
        self,
        data: Any = None,
        *,
        labels: Any = None,
        qrels: Any = None,
        basedoc: Any = None,
        k: int = 5,
        filter_by: FilePath | Iterable[FilePath | Iterable[str]] = (),
        exclude_input: bool = False,
        prediction_file: FilePath | None = None,
        exclude_lhs: bool = False,
        seed: int = 0,
        device: str | None = None,
        threshold: float | None = None,
        held_out: Any = None,
        probabilities: bool | None = None,
        **table: Any,
    ) -> Metrics | RetrievalMetrics:
        """Rank each example's answer among the labels, or among the documents of `basedoc`.

        A label or an input of which the model knows nothing counts as missed.

        `filter_by` lists data sets of true examples: their answers to the same input do not compete. Precision
        and recall count only the candidates that reach `threshold`. With `held_out`, each example is a history, and the
        answers are its "last" item, or those in the same row of `held_out`, which has the form of `labels` or `data`.
        With `probabilities`, the threshold is one on those of `predict_proba`. `data` has any form that training takes,
        and `table` are the keywords that describe a table, such as `field` and `label_field`.

        With `qrels`, which are graded judgements, `data` are queries and `basedoc` is what they search. Both have any
        form that `index` takes. The result is then `RetrievalMetrics`, with nDCG, recall and MRR as in trec_eval.
        """
        if qrels is not None:
            retrieval.refuse_unused(
                labels=labels is not None, filter_by=bool(filter_by), prediction_file=prediction_file is not None,
                exclude_lhs=exclude_lhs, seed=bool(seed), held_out=held_out is not None, probabilities=probabilities,
            )  # fmt: skip
            if data is None or basedoc is None:
                raise SettingsError("With qrels, give the queries first, and an index or documents as basedoc.")
            index = self._own(basedoc if isinstance(basedoc, Index) else self.index(basedoc, device=device))
            test = retrieval.RetrievalTest.read(self.predictor, index, data, qrels, table)
            return test.metrics(_count(k), threshold=_threshold(threshold), exclude_input=exclude_input, device=device)
        if isinstance(basedoc, Index):
            index = self._own(basedoc)
            basedoc = index.candidates.as_basedoc(index.lexical_weight)
        if threshold is not None and probabilities is None and basedoc is None:
            self._explain_threshold()
        return setup.evaluate(
            self.predictor,
            data,
            labels=labels,
            basedoc=basedoc,
            k=_count(k),
            filter_by=filter_by,
            exclude_input=exclude_input,
            prediction_file=prediction_file,
            exclude_lhs=exclude_lhs,
            seed=seed,
            device=device,
            threshold=_threshold(threshold),
            held_out=held_out,
            by_probability=bool(probabilities),
            table=table,
        )

    def _own(self, index: Index) -> CandidateIndex:
        content = content_of(index)
        if content.model is not self._data:
            raise SettingsError("These candidates were embedded by another model.")
        return content
