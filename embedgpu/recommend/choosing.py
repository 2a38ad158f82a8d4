"""Choosing recency, temperature, epochs and the bias for popular items on held-out rows.

Short runs from scratch would favour a lower temperature than a long run wants. So one model trains on, in rounds. Each
round tries a few changes from the same rows, and keeps the best. The rounds end when the model stops gaining.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.counting import counts_of
from embedgpu.core.pooling import unit_rows
from embedgpu.recommend.catalogue import Catalogue
from embedgpu.recommend.factors import Factors, lengths_by_popularity
from embedgpu.recommend.histories import Histories
from embedgpu.system.threads import usable_threads

log = logging.getLogger("embedgpu")
FIRST_RECENCY = 0.75
MOST_SEARCHED = 20_000_000  # Interactions.
_STEPS = {"temperature": 1.18, "recency": 1.5}  # Factors, up and down.
_BIAS_STEPS = -0.2, 0.25  # In temperatures.
_HELD_OUT_SHARE = 0.15  # Of a history without an order.
_FEWEST_USERS = 30
_LISTED = 50  # A longer list than users see makes the score less noisy.
Keywords = dict[str, Any]


class Validation(NamedTuple):
    """Some users' last rows, or without an order a random part of their rows."""

    users: np.ndarray  # That the search trains on: all, or a sample of very many.
    training: Histories  # Theirs, without those rows.
    tested: np.ndarray  # Places among them.
    held: Histories  # Of those.

    @classmethod
    def of(cls, histories: Histories, most_tested: int, seed: int, *, in_order: bool) -> "Validation | None":
        """None if too few users can spare a row."""
        generator, users = np.random.default_rng(seed), np.arange(histories.users)
        if len(histories.items) > MOST_SEARCHED:
            users = users[generator.random(len(users)) < MOST_SEARCHED / len(histories.items)]
            histories = histories.take(users)
        chosen = np.sort(generator.permutation(np.flatnonzero(histories.sizes > 2))[:most_tested])
        theirs = histories.take(chosen)
        is_held = theirs.are_latest() if in_order else generator.random(len(theirs.items)) < _HELD_OUT_SHARE
        is_held &= theirs.weights > 0
        is_held &= (theirs.only((theirs.weights > 0) & ~is_held).sizes > 1)[theirs.owners]
        held = theirs.only(is_held)
        places = np.flatnonzero(held.sizes)
        if len(places) < _FEWEST_USERS:
            return None
        return cls(users, histories.without(histories.entries_of(chosen)[is_held]), chosen[places], held.take(places))

    def gains(self, factors: Factors, running: Settings) -> np.ndarray:
        """Each tested user's NDCG."""
        inputs, features = self.training.take(self.tested), factors.features_of(self.users[self.tested])
        queries = factors.summed(inputs, features, usable_threads(running.thread))
        found = Catalogue(factors.outputs, running).best(unit_rows(queries), _LISTED, owned=inputs).numbers
        hits = self.held.holds(np.repeat(np.arange(len(found)), _LISTED), found.ravel()).reshape(found.shape)
        discounts = 1 / np.log2(np.arange(_LISTED) + 2)
        return hits @ discounts / np.cumsum(discounts)[np.minimum(self.held.sizes, _LISTED) - 1]


class Trial(NamedTuple):
    factors: Factors  # Its keywords have the epochs of a whole run.
    gains: np.ndarray
    epochs: int  # That it has been trained for.

    def beats(self, other: "Trial") -> bool:
        """By more than a standard error, so that noise alone seldom changes a setting."""
        differences = self.gains - other.gains
        return bool(differences.mean() > differences.std() / np.sqrt(len(differences)))


def _best_of(trials: Iterator[Trial]) -> Trial:
    """The first, unless another beats it."""
    first = best = next(trials)
    for trial in trials:
        if trial.beats(first) and trial.gains.mean() > best.gains.mean():
            best = trial
    return best


class Search(NamedTuple):
    train: Callable[[Factors | None, Keywords, range], Factors]  # From some rows, for these epochs of a run.
    validation: Validation
    fixed: Mapping[str, Any]
    running: Settings
    has_time: Callable[[], bool]

    def _trial(self, start: Trial | None, keywords: Keywords, epochs: int) -> Trial:
        done = start.epochs if start else 0
        factors = self.train(start.factors if start else None, keywords, range(done, done + epochs))
        trial = Trial(factors, self.validation.gains(factors, self.running), done + epochs)
        tried = ", ".join(f"{name} {keywords[name]:g}" for name in _STEPS)
        log.debug(f"after {trial.epochs} epochs, {tried}: held-out NDCG@{_LISTED} {trial.gains.mean():.4f}")
        return trial

    def begin(self, starts: list[Keywords]) -> Trial:
        return _best_of(self._trial(None, keywords, max(1, keywords["epoch"] // 4)) for keywords in starts)

    def _changes(self, keywords: Keywords) -> Iterator[Keywords]:
        yield keywords
        for name, step in _STEPS.items():
            if name not in self.fixed and keywords[name]:
                yield from (keywords | {name: round(keywords[name] * factor, 3)} for factor in (1 / step, step))

    def refined(self, trial: Trial, rounds: int) -> Trial:
        """After at most so many rounds. A model that gets worse by training on gets fewer epochs."""
        for _ in range(rounds):
            keywords = trial.factors.keywords
            if not self.has_time():
                break
            epochs = max(1, keywords["epoch"] // 8)
            best = _best_of(self._trial(trial, changed, epochs) for changed in self._changes(keywords))
            if trial.beats(best):
                shorter = keywords | {"epoch": min(keywords["epoch"], 2 * trial.epochs)}
                return trial._replace(factors=replace(trial.factors, keywords=shorter))
            if best.factors.keywords == keywords and not best.beats(trial):
                break
            trial = best
        return trial

    def _biases(self, trial: Trial) -> Iterator[Trial]:
        yield trial
        factors, keywords = trial.factors, trial.factors.keywords
        counts = counts_of(self.validation.training.liked().items, len(factors.items))
        for step in _BIAS_STEPS:
            bias = round(float(np.clip(keywords["popularity_bias"] + step * keywords["temperature"], -1, 1)), 3)
            bias = bias or 0.0  # `settings` should not show -0.0.
            outputs = factors.outputs * lengths_by_popularity(counts, bias - keywords["popularity_bias"])[:, None]
            changed = replace(factors, outputs=outputs, keywords=keywords | {"popularity_bias": bias})
            yield Trial(changed, self.validation.gains(changed, self.running), trial.epochs)

    def with_best_bias(self, trial: Trial) -> Trial:
        """It only scales the outputs, so nothing is trained."""
        return trial if "popularity_bias" in self.fixed or not self.has_time() else _best_of(self._biases(trial))
