"""Estimators for scikit-learn. `X` is a sequence of texts, and the parameters are the settings of `train`."""

import contextlib
import inspect
from typing import Any, Self

import numpy as np

from embedgpu.api import train
from embedgpu.config.settings import SETTING_NAMES, SPECS
from embedgpu.config.specs import suggestion
from embedgpu.errors import DataError, SettingsError
from embedgpu.text.cells import column, is_missing

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "embedgpu.sklearn needs scikit-learn: install embedgpu with the extra `sklearn`."
    ) from error

__all__ = ["StarSpaceClassifier", "StarSpaceTransformer"]

_NOT_PARAMETERS = {"model", "validation_file", "validation_patience", "keep_best", "compress_file", "num_gz_file"}
_NOT_PARAMETERS |= {"save_every_epoch", "save_temp_model", "file_format", "train_mode"}
_NOT_PARAMETERS |= {"checkpoint", "checkpoint_interval", "resume", "distributed"}
_DEFAULTS = {name: spec.default for name, spec in SPECS.items() if name in SETTING_NAMES - _NOT_PARAMETERS}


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


class _Estimator(BaseEstimator):
    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - _DEFAULTS:
            raise SettingsError(f"Unknown parameter {name!r}.{suggestion(name, _DEFAULTS)}")
        for name, value in (_DEFAULTS | settings).items():
            setattr(self, name, value)

    # scikit-learn finds the parameters in this signature.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array, tags.non_deterministic = True, False, True
        return tags

    def _train(self, X: Any, labels: Any, sample_weight: Any, mode: int) -> None:
        changed = {name: getattr(self, name) for name, value in _DEFAULTS.items() if getattr(self, name) != value}
        texts = _texts(X)
        labels = [None] * len(texts) if labels is None else labels
        self.model_ = train(
            texts, labels=labels, sample_weight=sample_weight, train_mode=mode, progress=False, **changed
        )


class StarSpaceClassifier(ClassifierMixin, _Estimator):
    """Gives each text the class whose vector is nearest, and a text without a known word the commonest class."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, numbers, counts = np.unique(y, return_inverse=True, return_counts=True)
        if len(self.classes_) < 2:
            raise DataError("y holds only one class.")
        self._priors = counts / len(y)
        self._train(X, numbers, sample_weight, mode=0)
        return self

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        inputs, classes = self.model_.embed(_texts(X)), self.model_.embed(labels=range(len(self.classes_)), side="rhs")
        scores = inputs @ classes.T
        scores[:, ~classes.any(axis=1)] = scores.min(initial=0) - 1  # Classes below min_count_label.
        scores[~inputs.any(axis=1)] = 1e-6 * self._priors
        return scores

    def decision_function(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]


class StarSpaceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Turns texts into vectors. It learns them from the labels `y`, or without labels from neighbouring words."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._train(X, None if y is None else _labels(y), sample_weight, mode=5 if y is None else 0)
        self._n_features_out = self.model_.dim
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.embed(_texts(X))
