"""Estimators for scikit-learn. `X` is a sequence of texts, and the parameters are the training keywords."""

import abc
import contextlib
import inspect
from typing import Any, Self

import numpy as np

from embedgpu.api import supervised, train
from embedgpu.backends.base import CHANCE_OFFSET
from embedgpu.config.fasttext import SupervisedOptions
from embedgpu.config.settings import SETTING_NAMES, SPECS
from embedgpu.config.specs import specs_of, suggestion
from embedgpu.errors import DataError, SettingsError
from embedgpu.inference.calibration import Calibration
from embedgpu.model import Model
from embedgpu.text.cells import column, is_missing

try:
    from scipy.sparse import csr_array
    from scipy.special import logit
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "embedgpu.sklearn needs scikit-learn: install embedgpu with the extra `sklearn`."
    ) from error

__all__ = ["FastTextClassifier", "StarSpaceClassifier", "StarSpaceTransformer"]

_NOT_PARAMETERS = {"model", "validation_file", "validation_patience", "keep_best", "compress_file", "num_gz_file"}
_NOT_PARAMETERS |= {"save_every_epoch", "save_temp_model", "file_format", "train_mode"}
_NOT_PARAMETERS |= {"checkpoint", "checkpoint_interval", "resume", "distributed"}
_DEFAULTS = {name: spec.default for name, spec in SPECS.items() if name in SETTING_NAMES - _NOT_PARAMETERS}
_SUPERVISED_DEFAULTS = {
    name: spec.default
    for name, spec in specs_of(SupervisedOptions).items()
    if name not in _NOT_PARAMETERS | {"output", "save_output", "lr_update_rate", "t", "ws"}
}
_FEWEST_HELD_OUT, _MOST_HELD_OUT, _MOST_HELD_OUT_SCORES = 20, 5000, 2_000_000


def _texts(X: Any) -> list[Any]:
    """A table of one column is as good as the column."""
    return list(np.asarray(X, object)[:, 0] if getattr(X, "shape", ())[1:] == (1,) else column(X, "X"))


def _target_type(y: Any) -> str:
    """scikit-learn refuses gaps, and lists of labels, which `train` takes as they are."""
    with contextlib.suppress(ValueError, TypeError):
        if not hasattr(y, "tocsr") and (cells := np.asarray(y)).dtype.kind in "fO":
            gaps = np.vectorize(is_missing, otypes=[bool])(cells).reshape(len(cells), -1)
            y = cells[~gaps.any(axis=1)].tolist()
        return type_of_target(y)
    return "unknown"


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
            return y > 0
        if np.min(y := np.asarray(y, float)) <= 0:  # Otherwise it is two classes in each column, such as 1 and 2.
            return y > 0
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the newer parameters."""
        super().__setstate__(self._defaults | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array, tags.non_deterministic = True, False, True
        return tags

    def _changed(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, value in self._defaults.items() if getattr(self, name) != value}

    def _trained(self, texts: list[Any], labels: Any, sample_weight: Any, mode: int = 0) -> Model:
        labels = [None] * len(texts) if labels is None else labels
        return train(
            texts, labels=labels, sample_weight=sample_weight, train_mode=mode, progress=False, **self._changed()
        )


class _Classifier(ClassifierMixin, _Estimator):
    _is_multilabel = False
    _calibration: Calibration | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @abc.abstractmethod
    def _scores_by(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """A column for each class, and whether the model knows anything of each text."""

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
        texts, truth = _texts(X), self._indicators(y)
        self._priors = truth.mean(axis=0)
        self.model_ = self._trained(texts, truth, sample_weight)
        self._calibrate(
            np.array(texts, object),
            truth,
            np.ones(len(texts)) if sample_weight is None else np.asarray(sample_weight, float),
        )
        return self

    def _calibrate(self, texts: np.ndarray, truth: Any, weights: np.ndarray) -> None:
        """A model is too sure of its own training texts. So probabilities come from a second one that lacks some.

        Its factors would not suit the first, whose scores lie a little differently.
        """
        order, model = np.random.default_rng(self.model_.settings["seed"]).permutation(len(texts)), self.model_
        most = max(_FEWEST_HELD_OUT, min(_MOST_HELD_OUT, _MOST_HELD_OUT_SCORES // len(self.classes_)))
        held, rest = np.split(order, [min(len(texts) // 5, most)])
        if len(held) >= _FEWEST_HELD_OUT:
            model = self._trained(list(texts[rest]), truth[rest], weights[rest])
        else:
            held = order
        self._calibrated_model = model
        scores, known = self._scores_by(model, list(texts[held]))
        held, priors = held[known], weights @ truth / weights.sum()
        self._calibration = Calibration.fitted(
            scores[known], truth[held].toarray(), weights[held] / weights.mean(), priors, self._is_multilabel
        )

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        scores, known = self._scores_by(self.model_, _texts(X))
        scores[~known] = 1e-6 * self._priors
        return scores

    # An estimator that the first release pickled has no calibration.
    @available_if(lambda self: self._calibration or not hasattr(self, "model_"))
    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        assert self._calibration
        scores, known = self._scores_by(self._calibrated_model, _texts(X))
        return np.where(known[:, None], self._calibration.probabilities(scores), self._calibration.priors)

    def decision_function(self, X: Any) -> np.ndarray:
        if self._is_multilabel:
            return logit(self.predict_proba(X).clip(1e-12, 1 - 1e-12))
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        if self._is_multilabel:
            return (self.predict_proba(X) > 0.5).astype(int)
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]


class StarSpaceClassifier(_Classifier):
    """Gives each text the class whose vector is nearest, and a text without a known word the commonest class."""

    def _scores_by(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        inputs, classes = model.embed(texts), model.embed(labels=range(len(self.classes_)), side="rhs")
        scores = inputs @ classes.T
        scores[:, ~classes.any(axis=1)] = scores.min(initial=0) - 1  # Classes below min_count_label.
        return scores, inputs.any(axis=1)


class FastTextClassifier(_Classifier):
    """fastText's classifier. The parameters are the keywords of `supervised`."""

    _defaults, __init__ = _SUPERVISED_DEFAULTS, _initializer(_SUPERVISED_DEFAULTS)

    def _trained(self, texts: list[Any], labels: Any, sample_weight: Any, mode: int = 0) -> Model:
        return supervised(texts, labels=labels, sample_weight=sample_weight, progress=False, **self._changed())

    def _scores_by(self, model: Model, texts: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        found = model.predict(texts, k=len(model.labels))
        chances, listed = np.full((len(texts), len(self.classes_)), CHANCE_OFFSET), found.indices >= 0
        chances[np.nonzero(listed)[0], found.labels[listed].astype(int)] = found.scores[listed]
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
