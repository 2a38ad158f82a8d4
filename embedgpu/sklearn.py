"""Estimators for scikit-learn. `X` is a sequence of texts, and the parameters are the training keywords."""

import abc
import contextlib
import copy
import inspect
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from embedgpu.api import supervised, train
from embedgpu.backends.base import CHANCE_OFFSET
from embedgpu.config.fasttext import SupervisedOptions
from embedgpu.config.settings import SETTING_NAMES, SPECS, TABLE_SETTINGS, is_tokenizer_path
from embedgpu.config.specs import specs_of, suggestion
from embedgpu.core.calibration import SCORE, Calibration
from embedgpu.core.model_data import Label
from embedgpu.errors import DataError, ModelFileError, SettingsError
from embedgpu.evaluation.splits import draw_groups, linked
from embedgpu.model import Model
from embedgpu.tabular.cells import cells_of, is_missing
from embedgpu.text.cells import encoded

try:
    from scipy.sparse import csr_array, hstack
    from scipy.special import log_softmax, logit
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "embedgpu.sklearn needs scikit-learn: install embedgpu with the extra `sklearn`."
    ) from error

from embedgpu.evaluation.calibration import FEWEST_TEXTS, HeldOut, fitted, most_texts, rescaled  # It needs SciPy.

__all__ = ["FastTextClassifier", "StarSpaceClassifier", "StarSpaceTransformer"]

_NOT_PARAMETERS = {"model", "validation_file", "validation_patience", "keep_best", "compress_file", "num_gz_file"}
_NOT_PARAMETERS |= {"save_every_epoch", "save_temp_model", "file_format", "train_mode"}
_NOT_PARAMETERS |= {"checkpoint", "checkpoint_interval", "resume", "distributed", "mmap", "lines", *TABLE_SETTINGS}
_DEFAULTS = {name: spec.default for name, spec in SPECS.items() if name in SETTING_NAMES - _NOT_PARAMETERS}
_SUPERVISED_DEFAULTS = {
    name: spec.default
    for name, spec in specs_of(SupervisedOptions).items()
    if name not in _NOT_PARAMETERS | {"output", "save_output", "lr_update_rate", "t", "ws"}
}
_PATH_PARAMETERS = "init_model", "pretrained_vectors", "spm_model", "tokenizer"
_PATH_LEFT_OUT = "<not pickled>"
_PICKLE_VERSION = 3  # Earlier pickles state none.

_FOLDS = 5  # For calibration, a fifth of the texts is held out at a time,
_ENOUGH_HELD_OUT = 500  # until so many were.
_MOST_HELD_OUT = 5000
_UNLEARNED_GAP = 30  # A class that the model lacks has a logit so far below the others'.


def _texts(X: Any) -> list[Any]:
    """A table of one column is as good as the column."""
    return list(np.asarray(X, object)[:, 0] if getattr(X, "shape", ())[1:] == (1,) else cells_of(X, "X"))


def _target_type(y: Any) -> str:
    """scikit-learn refuses gaps, and lists of labels, which `train` takes as they are."""
    with contextlib.suppress(ValueError, TypeError):
        if not hasattr(y, "tocsr") and (cells := np.asarray(y)).dtype.kind in "fO":
            gaps = np.vectorize(is_missing, otypes=[bool])(cells).reshape(len(cells), -1)
            y = cells[~gaps.any(axis=1)].tolist()
        return type_of_target(y)
    return "unknown"


def _copies(texts: np.ndarray) -> np.ndarray:
    """Give each text the number of the first that has the same words, whatever their case and order."""
    folded = (encoded(text).decode(errors="surrogateescape").casefold() for text in texts)
    return linked(np.fromiter((hash(tuple(sorted(text.split()))) for text in folded), np.int64, len(texts)))


def _with_background(indicators: Any) -> Any:
    """Give the rows without a class a further one, so that training sets them against all the real classes."""
    matrix = csr_array(indicators)
    lacks_class = matrix.sum(axis=1) == 0
    if lacks_class.all():
        raise DataError("No row of y has a class, so there is nothing to learn.")
    if not lacks_class.any():
        return matrix
    return csr_array(hstack([matrix, csr_array(lacks_class[:, None])]))


def _columns_of(model: Model, names: Iterable[Label]) -> np.ndarray:
    """Each one's place among the model's labels, or -1. A model from a file of lines spells numbers with a prefix."""
    prefix = model.settings["label"]
    places = {str(label).removeprefix(prefix): place for place, label in enumerate(model.labels)}
    return np.array([places.get(str(name).removeprefix(prefix), -1) for name in names], int)


def _by_label(indicators: Any, model: Model) -> Any:
    """A sparse matrix with a column for each class, as one with a column for each of the model's labels."""
    columns = _columns_of(model, range(indicators.shape[1]))
    classes = np.flatnonzero(columns >= 0)
    shape = len(columns), len(model.labels)
    return indicators @ csr_array((np.ones(len(classes)), (classes, columns[classes])), shape=shape)


def _labels(y: Any) -> Any:
    """A target as the `labels` of `train`."""
    y = np.asarray(y) if hasattr(y, "columns") else y
    kind = _target_type(y)
    if kind.startswith("continuous"):
        raise DataError(f"y is {kind}, and vectors are learned from classes. Put it into bins, or fit without y.")
    if getattr(y, "ndim", 2) == 1:  # A column, even if each of its cells is a list.
        return y
    if kind == "multilabel-indicator":
        if hasattr(y, "tocsr"):
            return _with_background(y > 0)
        y = np.asarray(y, float)
        if np.min(y) <= 0:  # Otherwise it is two classes in each column, such as 1 and 2.
            return _with_background(y > 0)
    if kind in ("multilabel-indicator", "multiclass-multioutput") and hasattr(y, "shape"):
        rows = (y.toarray() if hasattr(y, "toarray") else y).tolist()
        outputs = [set(values) for values in zip(*rows, strict=True)]
        if sum(map(len, outputs)) > len(set().union(*outputs)):  # A value means something else in each column.
            return [[f"{i}={value}" for i, value in enumerate(row) if not is_missing(value)] for row in rows]
        return rows
    return y


def _initializer(defaults: dict[str, Any]) -> Any:
    def __init__(self: Any, **settings: Any) -> None:
        for name in settings.keys() - defaults:
            raise SettingsError(f"Unknown parameter {name!r}.{suggestion(name, defaults)}")
        for name, value in (defaults | settings).items():
            setattr(self, name, value)

    # scikit-learn finds the parameters in this signature.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    )
    return __init__


class _Estimator(BaseEstimator):
    _defaults, __init__ = _DEFAULTS, _initializer(_DEFAULTS)

    def __getstate__(self) -> dict[str, Any]:
        """Once it is fitted, it needs no file, and its pickle names none. Before that, parallel searches need them."""
        state = super().__getstate__() | {"_pickle_version": _PICKLE_VERSION}
        for name in _PATH_PARAMETERS:
            is_path = state.get(name) and isinstance(state[name], str | os.PathLike)
            if "model_" in state and is_path and (name != "tokenizer" or is_tokenizer_path(state[name])):
                state[name] = _PATH_LEFT_OUT
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the newer parameters."""
        if state.pop("_pickle_version", 1) > _PICKLE_VERSION:
            raise ModelFileError("This estimator was pickled by a newer embedgpu. Upgrade embedgpu to load it.")
        super().__setstate__(self._defaults | state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy keeps the paths."""
        twin = type(self).__new__(type(self))
        twin.__dict__ = copy.deepcopy(self.__dict__, memo)
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array, tags.non_deterministic = True, False, True
        return tags

    def _changed(self) -> dict[str, Any]:
        for name in _PATH_PARAMETERS:
            if getattr(self, name, None) == _PATH_LEFT_OUT:
                raise SettingsError(f"A pickle keeps no paths. To fit again, first call set_params({name}=...).")
        return {name: getattr(self, name) for name, value in self._defaults.items() if getattr(self, name) != value}

    def _trained(self, texts: list[Any], labels: Any, sample_weight: Any, mode: int = 0) -> Model:
        labels = [None] * len(texts) if labels is None else labels
        return train(
            texts, labels=labels, sample_weight=sample_weight, train_mode=mode, progress=False, **self._changed()
        )


class _Classifier(ClassifierMixin, _Estimator):
    _is_multilabel = False
    # Now `model_` has the calibration. A pickle of release 0.2 has its own, for the `_old_scores` of a second model.
    _calibration: Calibration | None = None
    _calibrated_model: Model | None = None
    _priors: np.ndarray  # Only old pickles have them.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @abc.abstractmethod
    def _old_scores(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """As old pickles need them: a column for each class, and whether the model knows anything of each text."""

    def _indicators(self, y: Any) -> Any:
        """A sparse matrix with a column for each class. It also sets the classes."""
        self._is_multilabel = _target_type(y) == "multilabel-indicator"
        if self._is_multilabel:
            self.classes_ = np.arange((matrix := csr_array(y if hasattr(y, "tocsr") else np.asarray(y)) > 0).shape[1])
            return matrix
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError("y holds only one class.")
        return csr_array((np.ones(len(y), bool), numbers, np.arange(len(y) + 1)))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on texts `X`. `y` has a class for each, or is an indicator matrix, whose rows may be all zeros."""
        texts, truth = _texts(X), self._indicators(y)
        labels = _with_background(truth)
        model = self._trained(texts, labels, sample_weight)
        weights = np.ones(len(texts)) if sample_weight is None else np.asarray(sample_weight, float).ravel()
        if not weights.any():
            raise DataError("Every sample weight is zero, so there is nothing to learn.")
        calibration = self._calibration_of(model, np.array(texts, object), labels, weights)
        self.model_ = Model(replace(model.predictor.model, calibration=calibration), model.coverage)
        self._columns = _columns_of(model, range(len(self.classes_)))
        self._calibration = self._calibrated_model = None
        return self

    def _calibration_of(self, model: Model, texts: np.ndarray, labels: Any, weights: np.ndarray) -> Calibration:
        """A model is too sure of its own training texts, so this scores each text by a model that lacks it."""
        groups, seed = _copies(texts), model.settings["seed"]
        sizes, most = np.bincount(groups), min(_MOST_HELD_OUT, most_texts(len(model.labels)))
        was_held, scored, scores = np.zeros(len(texts), bool), [np.empty(0, int)], []
        for _ in range(_FOLDS):
            if np.count_nonzero(sizes) < FEWEST_TEXTS or was_held.sum() >= min(most, _ENOUGH_HELD_OUT, len(texts)):
                break
            is_held = np.zeros(len(texts), bool)
            is_held[~was_held] = draw_groups(groups[~was_held], min(most, -(-len(texts) // _FOLDS)), seed)
            was_held |= is_held
            rows, of_rows = self._held_out_scores(model, texts, labels, weights, is_held)
            scored.append(rows)
            scores.append(of_rows)
        rows = np.concatenate(scored)
        if len(np.unique(groups[rows])) < FEWEST_TEXTS:  # Only the training texts themselves are left to go by.
            rows = np.random.default_rng(seed).permutation(len(texts))[:most]
            own, known = model.predictor.label_scores(list(texts[rows]))
            rows, scores = rows[known], [own[known]]
        truth = _by_label(labels, model)
        held = HeldOut(np.vstack(scores), truth[rows].toarray() > 0, weights[rows])
        if not self._is_multilabel:
            held = held.take(np.flatnonzero(held.truth.any(axis=1)))
        # Where most texts are copies, new ones will be too, and held-out texts must not overrule the model's memory.
        may_reorder = self._is_multilabel or bool(np.mean(sizes[groups] == 1) > 0.5)
        priors = (weights @ truth / weights.sum()).clip(0, 1)
        return fitted(held, priors, is_multilabel=self._is_multilabel, may_reorder=may_reorder)

    def _held_out_scores(
        self, final: Model, texts: np.ndarray, labels: Any, weights: np.ndarray, is_held: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Train without some texts. Returns the numbers of those that this model can answer, and its scores of them.

        These have the columns and the scale of the `final` model's.
        """
        held, rest = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        nothing = held[:0], np.empty((0, len(final.labels)))
        try:
            model = self._trained(list(texts[rest]), labels[rest], weights[rest])
        except DataError:  # All the texts could train the final model, but the rest alone hold no usable example.
            return nothing
        scores, is_answered = model.predictor.label_scores(list(texts[held]))
        columns = _columns_of(model, final.labels)
        is_learned = columns >= 0
        if not is_learned.any():
            return nothing
        scores = np.where(is_learned, scores[:, columns], scores.min(initial=0) - 1)
        if not self._is_multilabel:
            is_answered &= _by_label(labels[held], model).sum(axis=1) > 0
        shared = list(texts[rest[:: -(-len(rest) // max(len(held), _ENOUGH_HELD_OUT))]])
        theirs = model.predictor.label_scores(shared)[0][:, columns[is_learned]]
        ours = final.predictor.label_scores(shared)[0][:, is_learned]
        return held[is_answered], rescaled(scores[is_answered], theirs, ours, is_multilabel=self._is_multilabel)

    def _logits(self, X: Any) -> tuple[np.ndarray, Calibration]:
        """A column for each class, and what turns them into probabilities."""
        check_is_fitted(self)
        if self._calibration:
            scores, known = self._old_scores(self._calibrated_model or self.model_, _texts(X))
            return self._calibration.logits_of_texts(scores, known), self._calibration
        predictor = self.model_.predictor
        logits = predictor.calibration.logits_of_texts(*predictor.label_scores(_texts(X)))
        unlearned = logits.min(axis=1, keepdims=True, initial=0) - _UNLEARNED_GAP  # Classes below min_count_label.
        return np.where(self._columns >= 0, logits[:, self._columns], unlearned), predictor.calibration

    def _scores(self, X: Any) -> np.ndarray:
        """With one class for each text: the logits, in the units of the model's own scores."""
        check_is_fitted(self)
        if self._calibrated_model or not self._has_probabilities():
            scores, known = self._old_scores(self.model_, _texts(X))
            scores[~known] = 1e-6 * self._priors
            return scores
        logits, calibration = self._logits(X)
        scores, settings = logits / calibration.factors[SCORE], self.model_.predictor.model.settings
        if settings.traits.is_classifier and settings.loss_traits.is_softmax and not self._calibration:
            return log_softmax(scores, axis=1)
        return scores

    def _has_probabilities(self) -> bool:
        """Only a pickle of release 0.1 has none."""
        return not hasattr(self, "model_") or bool(self._calibration) or self.model_.is_calibrated

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, with a row for each text and a column for each of `classes_`."""
        logits, calibration = self._logits(X)
        return calibration.probabilities(logits)

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores that order the classes as `predict_proba` does. With two classes, above 0 means the second."""
        if self._is_multilabel:
            return logit(self.predict_proba(X).clip(1e-12, 1 - 1e-12))
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Each text's likeliest class, or after an indicator matrix the classes whose probability is above 0.5."""
        if self._is_multilabel:
            return (self.predict_proba(X) > 0.5).astype(int)
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]


class StarSpaceClassifier(_Classifier):
    """Gives each text the class whose vector is nearest, and a text without a known word the commonest class."""

    def _old_scores(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        inputs, classes = model.embed(texts), model.embed(labels=range(len(self.classes_)), side="rhs")
        scores, background = inputs @ classes.T, len(self.classes_)
        if background in model.labels:  # A class counts for as much as it is nearer than having none.
            scores -= inputs @ model.embed(labels=[background], side="rhs").T
        scores[:, ~classes.any(axis=1)] = scores.min(initial=0) - 1  # Classes below min_count_label.
        return scores, inputs.any(axis=1)


class FastTextClassifier(_Classifier):
    """fastText's classifier. The parameters are the keywords of `supervised`."""

    _defaults, __init__ = _SUPERVISED_DEFAULTS, _initializer(_SUPERVISED_DEFAULTS)

    def _trained(self, texts: list[Any], labels: Any, sample_weight: Any, mode: int = 0) -> Model:
        return supervised(texts, labels=labels, sample_weight=sample_weight, progress=False, **self._changed())

    def _old_scores(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        found = model.predict(texts, k=len(model.labels))
        chances, listed = np.full((len(texts), len(self.classes_) + 1), CHANCE_OFFSET), found.indices >= 0
        chances[np.nonzero(listed)[0], found.labels[listed].astype(int)] = found.scores[listed]
        chances = chances[:, :-1]  # The last column is for the rows without a class.
        is_softmax = model.settings["loss"] == "softmax"
        return np.log(chances) if is_softmax else logit(chances.clip(max=1 - CHANCE_OFFSET)), found.known


class StarSpaceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Turns texts into vectors. It learns them from the labels `y`, or without labels from neighbouring words."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self.model_ = self._trained(
            _texts(X), None if y is None else _labels(y), sample_weight, mode=5 if y is None else 0
        )
        self._n_features_out = self.model_.dim
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.embed(_texts(X))
