"""fastText's model class and functions, with its names, return types and exceptions."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

import embedgpu
from embedgpu.core.model_data import ModelData
from embedgpu.core.subwords import hash_of
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import TablesInPlace
from embedgpu.evaluation.evaluator import Conditions
from embedgpu.evaluation.setup import measure_as_fasttext
from embedgpu.evaluation.tally import ALL_LABELS, Tally
from embedgpu.fasttext import arguments
from embedgpu.fasttext.arguments import loss_name, model_name
from embedgpu.fasttext.native import Native
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.prediction import lookup
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.text.cells import encoded

__all__ = ["BOW", "EOS", "EOW", "cbow", "load_model", "loss_name", "model_name", "skipgram", "supervised"]
__all__ += ["tokenize", "train_supervised", "train_unsupervised"]
EOS, BOW, EOW = "</s>", "<", ">"
_TOKEN = re.compile(r"\n|[^ \n\r\t\v\f\0]+")
Pairs = list[tuple[float, str]]


def tokenize(text: str) -> list[str]:
    return [EOS if token == "\n" else token for token in _TOKEN.findall(text)]


def _one_line(text: str, method: str = "predict") -> str:
    if text.find("\n") >= 0:
        raise ValueError(f"{method} processes one line at a time (remove '\\n')")
    return text


@contextlib.contextmanager
def _as_in_fasttext() -> Iterator[None]:
    """Our other errors are `ValueError`s already."""
    try:
        yield
    except embedgpu.DivergenceError as error:
        raise RuntimeError(f"Encountered NaN. {error}") from error
    except embedgpu.OutputError as error:
        raise ValueError(str(error)) from error


class _Meter:
    """A test set's predictions, for choosing a threshold. Without a label, a method is about all of them."""

    def __init__(self, model: "_FastText", tally: Tally) -> None:
        self.f, self.m = model, tally

    def _number(self, label: str | None) -> int:
        return self.f.get_label_id(label) if label else ALL_LABELS

    def score_vs_true(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        scores, are_true = self.m.outcomes(self._number(label))
        return scores.astype(float), are_true.astype(float)

    def precision_recall_curve(self, label: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        return self.m.curve(self._number(label))

    def precision_at_recall(self, recall: float, label: str | None = None) -> float:
        return self.m.precision_at_recall(recall, self._number(label))

    def recall_at_precision(self, precision: float, label: str | None = None) -> float:
        return self.m.recall_at_precision(precision, self._number(label))


class _FastText:
    """A model. `load_model` and the functions that train make one, and `f.model` is its `embedgpu.Model`."""

    def __init__(self, model_path: FilePath | None = None, args: Any = None) -> None:
        if model_path is not None:
            opened = files.load(model_path, {})
            if not opened.model.settings.traits.is_fasttext:
                raise embedgpu.ModelFileError(f"{model_path} has wrong file format! `embedgpu.load` opens it.")
            self._become(Model(opened.model), arguments.after_loading(opened))
        self.set_args(args)

    def _become(self, model: Model, given: Mapping[str, Any]) -> None:
        for name in ("words", "labels"):
            vars(self).pop(name, None)
        self.f = Native(model, given)
        self.set_args(self.f.getArgs())

    def set_args(self, args: Any = None) -> None:
        vars(self).update({name: getattr(args, name) for name in arguments.COMMON} if args else {})

    def __getstate__(self) -> dict[str, Any]:
        """It holds none of the user's paths."""
        left_out = "f", "loss", "words", "labels", *arguments.PATHS
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        given = {name: value for name, value in self.f.given.items() if name not in arguments.PATHS}
        return {"model": self.f.model, "attributes": attributes, "given": given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._become(state["model"], state.get("given", {}))
        vars(self).update(state["attributes"])

    @property
    def _data(self) -> ModelData:
        return self.f.queried.predictor.model

    def __getitem__(self, word: str) -> np.ndarray:
        return self.f.word_vector(word)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and 0 <= self.get_word_id(word) < self._data.dictionary.word_count

    @functools.cached_property
    def words(self) -> list[str]:
        return self.get_words()

    @functools.cached_property
    def labels(self) -> list[str]:
        return self.get_labels()

    def is_quantized(self) -> bool:
        return self.f.isQuant()

    def get_dimension(self) -> int:
        return self.f.model.dim

    def _symbols(self, rows: np.ndarray, include_freq: bool, errors: str) -> Any:
        names = self.f.names(rows, errors)
        return (names, self._data.dictionary.counts[rows]) if include_freq else names

    def get_words(self, include_freq: bool = False, on_unicode_error: str = "strict") -> Any:
        return self._symbols(self._data.tables.regions.ids("words"), include_freq, on_unicode_error)

    def get_labels(self, include_freq: bool = False, on_unicode_error: str = "strict") -> Any:
        """A word model's labels are its words."""
        return self._symbols(self._data.output_rows()[0], include_freq, on_unicode_error)

    def get_word_id(self, word: str) -> int:
        return int(self._data.dictionary.find(pack_strings([encoded(word)]).keyed())[0])

    def get_label_id(self, label: str) -> int:
        return max(-1, self.get_word_id(label) - self._data.dictionary.word_count)

    def get_subword_id(self, subword: str) -> int:
        buckets = self._data.settings.ngram_rows
        if not buckets:
            raise ValueError("This model has no n-grams.")
        return self._data.dictionary.word_count + hash_of(encoded(subword)) % buckets

    def get_subwords(self, word: str, on_unicode_error: str = "strict") -> tuple[list[str], np.ndarray]:
        """The word if it is known, and its character n-grams, with their rows of the input matrix."""
        found, dictionary = lookup.subwords(encoded(word), self._data), self._data.dictionary
        rows = [row if row < len(dictionary) else row - dictionary.label_count for _, row in found]
        return [name.decode(errors=on_unicode_error) for name, _ in found], np.array(rows)

    def get_line(self, text: Any, on_unicode_error: str = "strict") -> tuple[list[Any], list[Any]]:
        """A line's words, with the one for its end, and those of its labels that the model knows."""
        if isinstance(text, list):
            lines = [self.get_line(line, on_unicode_error) for line in text]
            return [words for words, _ in lines], [labels for _, labels in lines]
        tokens, dictionary = tokenize(_one_line(text, "get_line") + "\n"), self._data.dictionary
        tokens = tokens[: tokens.index(EOS) + 1]
        known = list(zip(tokens, dictionary.find(pack_strings(map(encoded, tokens)).keyed()).tolist(), strict=True))
        prefix, first_label = self._data.settings.label, dictionary.word_count
        words = [token for token, row in known if row < first_label and (row >= 0 or not token.startswith(prefix))]
        return words, [token for token, row in known if row >= first_label]

    def get_word_vector(self, word: str) -> np.ndarray:
        return self.f.word_vector(word)

    def get_sentence_vector(self, text: str) -> np.ndarray:
        return self.f.queried.embed(_one_line(text))[0]

    def get_input_vector(self, ind: int) -> np.ndarray:
        words, buckets = self._data.input_rows()
        return np.array(words[ind] if ind < len(words) else buckets[ind - len(words)])

    def _matrix(self, *parts: np.ndarray) -> np.ndarray:
        if self.is_quantized():
            raise ValueError("Can't get quantized Matrix")
        return np.concatenate(parts)

    def get_input_matrix(self) -> np.ndarray:
        return self._matrix(*self._data.input_rows())

    def get_output_matrix(self) -> np.ndarray:
        return self._matrix(self._data.output_rows()[1])

    def set_matrices(self, input_matrix: np.ndarray, output_matrix: np.ndarray) -> None:
        """They must have as many rows as the model's, and may have any number of columns."""
        data = self.f.model.predictor.model
        inputs, outputs = (np.array(each, np.float32, order="C") for each in (input_matrix, output_matrix))
        regions, dim = data.tables.regions, inputs.shape[-1]
        shapes = (regions.words + regions.buckets, dim), (len(data.output_rows()[0]), dim)
        if self.is_quantized() or (inputs.shape, outputs.shape) != shapes:
            raise ValueError(f"The matrices must have the shapes {shapes}, and the model must not be quantised.")
        labels = outputs if data.settings.traits.is_classifier else np.zeros((regions.labels, dim), np.float32)
        tables = TablesInPlace(inputs, labels, outputs[: regions.outputs], regions)
        self._become(Model(ModelData(replace(data.settings, dim=dim), data.dictionary, tables)), self.f.given)

    def _pairs(self, found: embedgpu.Predictions, errors: str) -> Pairs:
        is_listed = found.indices >= 0
        return list(zip(found.scores[is_listed].tolist(), self.f.names(found.indices[is_listed], errors), strict=True))

    def get_nearest_neighbors(self, word: str, k: int = 10, on_unicode_error: str = "strict") -> Pairs:
        return self._pairs(self.f.queried.predictor.words_near(self.f.word_vector(word), [word], k), on_unicode_error)

    def get_analogies(self, wordA: str, wordB: str, wordC: str, k: int = 10, on_unicode_error: str = "strict") -> Pairs:
        return self._pairs(self.f.queried.analogies(wordA, wordB, wordC, k), on_unicode_error)

    def predict(self, text: Any, k: int = 1, threshold: float = 0.0, on_unicode_error: str = "strict") -> Any:
        """A line's k likeliest labels and their probabilities, or for a list of lines, lists of those."""
        if type(text) is list:
            return self.f.best_of_each(list(map(_one_line, text)), k, threshold, on_unicode_error)
        labels, scores = self.f.best(encoded(_one_line(text)), k, threshold, on_unicode_error)
        return tuple(labels), np.array(scores)

    def _tally(self, path: FilePath, conditions: Conditions) -> Tally:
        self.f.require_listing(conditions.k)
        return measure_as_fasttext(self.f.queried.predictor, path, conditions)

    def test(self, path: FilePath, k: int = 1, threshold: float = 0.0) -> tuple[int, float, float]:
        """The number of examples, and precision and recall at k."""
        tally = self._tally(path, Conditions(k, threshold))
        return tally.listed_examples, tally.precision(), tally.recall()

    def test_label(self, path: FilePath, k: int = 1, threshold: float = 0.0) -> dict[str, dict[str, float]]:
        tally = self._tally(path, Conditions(k, threshold))
        return {
            label: {"precision": tally.precision(number), "recall": tally.recall(number), "f1score": tally.f1(number)}
            for number, label in enumerate(self.f.label_names("surrogateescape"))
        }

    def get_meter(self, path: FilePath, k: int = -1) -> _Meter:
        return _Meter(self, self._tally(path, Conditions(k, keeps_outcomes=True)))

    def save_model(self, path: FilePath) -> None:
        """In fastText's format, whatever the path's ending is."""
        with _as_in_fasttext():
            atomic.check_output(path)
            files.save(self.f.model.predictor.model, {path: files.Format.FASTTEXT})

    def quantize(
        self, input: FilePath | None = None, qout: bool = False, cutoff: int = 0, retrain: bool = False,
        epoch: int | None = None, lr: float | None = None, thread: int | None = None, verbose: int | None = None,
        dsub: int = 2, qnorm: bool = False,
    ) -> None:  # fmt: skip
        """Shrink this model in place."""
        own = vars(self)
        options: dict[str, Any] = {"qout": qout, "cutoff": cutoff, "retrain": retrain, "dsub": dsub, "qnorm": qnorm}
        if retrain:
            epoch, lr = epoch or own["epoch"], lr or own["lr"]
        options |= {name: value for name, value in (("epoch", epoch), ("lr", lr), ("thread", thread)) if value}
        progress = None if (verbose or own["verbose"]) > 1 else False
        with _as_in_fasttext():
            quantized = embedgpu.quantize(self.f.model, input or None, progress=progress, **options)
        self._become(quantized, arguments.beside_model({**self.f.given, "input": input or ""}))


def load_model(path: FilePath) -> _FastText:
    return _FastText(path)


def _trained(objective: str, given: dict[str, Any]) -> _FastText:
    model = _FastText()
    with _as_in_fasttext():
        # Its class is of this module, and has no public name that fastText's lacks.
        model._become(arguments.trained(objective, given), arguments.beside_model(given))  # noqa: SLF001
    return model


def train_supervised(*values: Any, **keywords: Any) -> _FastText:
    """Train a classifier on the file `input`. It takes fastText's keywords, and a few of `embedgpu.supervised`."""
    return _trained("supervised", arguments.named(arguments.SUPERVISED, values, keywords))


def train_unsupervised(*values: Any, **keywords: Any) -> _FastText:
    """Train word vectors on the file `input`. `model` is "skipgram" or "cbow"."""
    given = arguments.named(arguments.UNSUPERVISED, values, keywords)
    return _trained(given.pop("model", "skipgram"), given)


def _withdrawn(name: str, successor: str, *values: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(f"`{name}` is not supported any more, as in fastText. Use `{successor}`.")


cbow, skipgram = (functools.partial(_withdrawn, name, "train_unsupervised") for name in ("cbow", "skipgram"))
supervised = functools.partial(_withdrawn, "supervised", "train_supervised")
