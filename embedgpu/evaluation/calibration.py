"""Fitting a `Calibration` to what a model made of texts that it was not trained on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.core.calibration import CONSTANT, CURVE, KNOTS, LEAD, LOG_PRIOR, SCORE, Calibration, log_priors, two_best
from embedgpu.errors import SettingsError

try:
    from scipy.optimize import minimize
    from scipy.special import expit, log_softmax
except ModuleNotFoundError as error:
    raise SettingsError("Calibrating needs SciPy: install embedgpu with the extra `tune`.") from error

FEWEST_TEXTS = 20  # Fewer say nothing about a model.
_MOST_TEXTS, _MOST_SCORES = 10_000, 4_000_000
_RIDGE = 0.01  # It keeps the factors finite where the held-out texts are all right.
_CURVE_RIDGE = 0.1  # It keeps the curve straight where there are few texts.
_OFFSET_RIDGE = 10  # It keeps a rare label's offset near 0.
_LEAST_FACTOR = 1e-3  # Of scores with a spread of 1. A higher score never gives a lower probability.
_EVIDENCE = 3  # Nats by which further terms must lower the loss, beyond what they would by chance.
_INNER_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.85, 0.95)  # Quantiles of the true labels' scores.
_BEST_WEIGHT = 10  # A text's best label is what most uses see, so it counts as so many pairs.
_PAIRS = 20_000  # So many with the highest scores are fitted, and as many of the rest stand for all those.


class HeldOut(NamedTuple):
    """What a model made of texts that it was not trained on. Each matrix has a row a text and a column a label."""

    scores: np.ndarray
    truth: np.ndarray
    weights: np.ndarray  # One for each text.

    def take(self, rows: np.ndarray) -> "HeldOut":
        return HeldOut(self.scores[rows], self.truth[rows], self.weights[rows])


def most_texts(labels: int) -> int:
    """How many are worth scoring, within a bounded time and memory."""
    return int(np.clip(_MOST_SCORES // labels, 2 * FEWEST_TEXTS, _MOST_TEXTS))


def _spread(scores: np.ndarray, *, is_multilabel: bool) -> float:
    """The standard deviation of scores, or 1 if they are all equal. A softmax sees only differences within a text."""
    if not scores.size:
        return 1.0
    centred = scores if is_multilabel else scores - scores.mean(axis=1, keepdims=True)
    return float(centred.std(dtype=float)) or 1.0


def rescaled(scores: np.ndarray, theirs: np.ndarray, ours: np.ndarray, *, is_multilabel: bool) -> np.ndarray:
    """The `scores` of a model that lacks the held-out texts, on the scale of the model that has them all.

    Fewer texts mean fewer steps and smaller scores. `theirs` and `ours` show by how much: they are the two models'
    scores of texts that both were trained on.
    """
    growth = _spread(ours, is_multilabel=is_multilabel) / _spread(theirs, is_multilabel=is_multilabel)
    return (scores - theirs.mean(dtype=float)) * growth + ours.mean(dtype=float)


def fitted(held: HeldOut, priors: np.ndarray, *, is_multilabel: bool, may_reorder: bool) -> Calibration:
    """The likeliest calibration of the held-out texts. With one label a text, each must have its label among them.

    The labels' frequencies and offsets can change their order, so they are used only if `may_reorder`.
    """
    plain = Calibration.plain(priors, is_multilabel=is_multilabel)
    if not held.weights.any():
        return plain
    held = held._replace(weights=held.weights / held.weights.mean())
    fit = _fit_sigmoids if is_multilabel else _fit_softmax
    factors, offsets = fit(held, log_priors(priors), _spread(held.scores, is_multilabel=is_multilabel), may_reorder)
    offsets = offsets.astype(np.float32) if offsets.any() else plain.offsets
    return plain._replace(factors=factors.astype(np.float32), offsets=offsets)


def _minimum(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], ridges: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    """The best parameters, and their loss. `loss` also gives its gradient, and `bounds` has a row a parameter."""

    def penalised(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(parameters)
        return value + ridges @ parameters**2 / 2, gradient + ridges * parameters

    start = np.zeros(len(ridges))
    start[SCORE], bounds[SCORE, 0] = 1, _LEAST_FACTOR
    found = minimize(penalised, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-9, options={"maxcor": 20})
    return found.x, found.fun


def _bounds(count: int, free: int) -> np.ndarray:
    """All parameters but the first `free` stay 0."""
    bounds = np.zeros((count, 2))
    bounds[:free] = -np.inf, np.inf
    return bounds


def _fit_softmax(held: HeldOut, logs: np.ndarray, spread: float, may_reorder: bool) -> tuple[np.ndarray, np.ndarray]:
    """A temperature. The priors and the offsets are added only where they clearly help."""
    scores, labels = held.scores.astype(float) / spread, len(logs)
    answers = np.arange(len(scores)), held.truth.argmax(axis=1)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        factors, offsets = np.split(parameters, [2])
        log_chances = log_softmax(factors[SCORE] * scores + (factors[LOG_PRIOR] * logs + offsets), axis=1)
        errors = np.exp(log_chances)
        errors[answers] -= 1
        errors *= held.weights[:, None]
        by_label = errors.sum(axis=0)
        gradient = np.append([np.sum(errors * scores), by_label @ logs], by_label)
        return -np.sum(held.weights * log_chances[answers]), gradient

    ridges = np.repeat([_RIDGE, _OFFSET_RIDGE], [2, labels])
    best, lowest = _minimum(loss, ridges, _bounds(len(ridges), free=1))
    if may_reorder:
        for free, by_chance in ((2, 0), (2 + labels, labels / 2)):
            solution, value = _minimum(loss, ridges, _bounds(len(ridges), free))
            if value < lowest - by_chance - _EVIDENCE:
                best, lowest = solution, value
    best[SCORE] /= spread
    return best[:2], best[2:]


def _telling_pairs(held: HeldOut) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and weights of a sample of pairs. Most pairs are false and score low, so few stand for many."""
    scores = held.scores
    highest = min(_PAIRS, scores.size)
    is_certain = held.truth | (scores >= np.partition(scores, -highest, axis=None)[-highest])
    is_certain[np.arange(len(scores)), scores.argmax(axis=1)] = True
    chance = min(1, _PAIRS / max(1, scores.size - is_certain.sum()))
    rows, columns = np.nonzero(is_certain | (np.random.default_rng(0).random(scores.shape, np.float32) < chance))
    return rows, columns, held.weights[rows] / np.where(is_certain[rows, columns], 1, chance)


def _fit_sigmoids(held: HeldOut, logs: np.ndarray, spread: float, may_reorder: bool) -> tuple[np.ndarray, np.ndarray]:
    """A logistic regression on pairs of a text and a label. The curve's rise between two knots is one parameter."""
    rows, columns, weights = _telling_pairs(held)
    scores, truth = held.scores[rows, columns].astype(float), held.truth[rows, columns]
    best, second = (column[rows, 0] for column in two_best(held.scores))
    inner = np.quantile(scores[truth] if truth.any() else scores, _INNER_KNOTS)
    knots = np.concatenate([[scores.min()], inner, [scores.max()]])
    ramps = ((scores - knots[:-1, None]) / np.diff(knots).clip(1e-6 * spread)[:, None]).clip(0, 1)
    leads = np.maximum(scores - second, 0)
    weights = np.where(leads > 0, _BEST_WEIGHT * weights, weights)
    terms = np.vstack([scores, logs[columns], best, np.ones(len(rows)), leads, leads > 0, ramps])
    # The search is far quicker on terms that are centred and of like size.
    units = np.concatenate([[spread, 1, spread, 1, spread, 1], np.ones(KNOTS - 1)])
    centres = terms[:, truth].mean(axis=1) if truth.any() else terms.mean(axis=1)
    centres[CONSTANT] = 0
    terms = (terms - centres[:, None]) / units[:, None]
    count, labels = len(terms), len(logs) if may_reorder else 0

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.einsum("t,tp->p", parameters[:count], terms)
        if may_reorder:
            logits += parameters[count:][columns]
        errors = weights * (expit(logits) - truth)
        by_label = np.bincount(columns, errors, labels) if may_reorder else np.empty(0)
        gradient = np.append(np.einsum("tp,p->t", terms, errors), by_label)
        return np.sum(weights * np.logaddexp(0, np.where(truth, -logits, logits))), gradient

    bounds = _bounds(count + labels, free=count + labels)
    bounds[LEAD:count, 0] = 0
    if not may_reorder:
        bounds[LOG_PRIOR] = 0
    ridges = np.repeat([_RIDGE, _CURVE_RIDGE, _OFFSET_RIDGE], [CURVE, KNOTS - 1, labels])
    solution, _ = _minimum(loss, ridges, bounds)
    factors = solution[:count] / units
    factors[CONSTANT] -= factors @ centres
    return np.concatenate([factors[:CURVE], knots, [0], np.cumsum(factors[CURVE:])]), solution[count:]
