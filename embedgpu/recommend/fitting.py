"""A fit from nothing: choose the settings on held-out rows, and then train on all rows."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.backends.choice import has_gpu
from embedgpu.config.settings import Settings
from embedgpu.core.lists import evenly
from embedgpu.errors import DataError, SettingsError
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.catalogue import Catalogue
from embedgpu.recommend.choosing import FIRST_RECENCY, MOST_SEARCHED, Keywords, Search, Validation
from embedgpu.recommend.defaults import Size
from embedgpu.recommend.factors import Factors, ItemState
from embedgpu.recommend.features import FeatureTable
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Interactions
from embedgpu.recommend.keywords import running, stored, threads_of, without_idle
from embedgpu.recommend.learning import Learner, passes_per_epoch
from embedgpu.recommend.new_items import FeatureMap
from embedgpu.recommend.watching import Watcher
from embedgpu.system.threads import usable_threads

_FEWEST_ON_GPU = 20_000  # Interactions. With fewer, the CPU is done before a GPU has started.
_MOST_WEIGHTS = 1 << 20  # That the usual one is taken from.
_CALIBRATING_USERS, _CALIBRATING_PLACES = 1000, 10
_MOST_REGRESSED, _FEWEST_CALIBRATING, _MOST_CALIBRATING = 50_000, 50, 2000  # Items.
_FEWEST_EPOCHS_FOR_ROUNDS = 4
_NO_ITEM_HAS_BOTH = "No item has both features and interactions. Do the two name items in the same way?"


def _untrained(
    data: Interactions, user_features: Features | None, item_features: Features | None, threads: int
) -> Factors:
    users = data.users.grown(user_features.owners) if user_features else data.users
    items = data.items.grown(item_features.owners) if item_features else data.items
    histories = data.histories(threads).with_users(len(users))
    liked = histories.liked()
    if liked.sizes.max(initial=0) < (1 if user_features else 2):
        raise DataError("No user has two items, so there is nothing to learn from.")
    of_users = user_features and FeatureTable.of(user_features, users, "user")
    if of_users and not (np.diff(of_users.matrix.indptr) * liked.sizes).any():
        raise DataError("No user has both features and interactions. Do the two name users in the same way?")
    of_items = item_features and FeatureTable.of(item_features, items, "item")
    if of_items and not np.diff(of_items.matrix.indptr)[liked.items].any():
        raise DataError(_NO_ITEM_HAS_BOTH)
    no_vectors = np.empty((len(items), 0), np.float32)
    return Factors(
        users=users,
        items=items,
        histories=histories,
        usual_weight=float(np.median(evenly(liked.weights, _MOST_WEIGHTS))),
        inputs=no_vectors,
        outputs=no_vectors,
        state=ItemState(np.zeros(len(items), np.float32), np.zeros((2, len(items)), np.float32)),
        keywords={},
        columns=data.columns,
        latest_times=data.latest_times(len(users)),
        user_features=of_users,
        item_features=of_items,
    )


class Training:
    """Where and for how long one call of `fit` or `partial_fit` trains."""

    def __init__(self, fixed: Mapping[str, Any], interactions: int, watcher: Watcher) -> None:
        self.fixed, self.watcher, self.seed = fixed, watcher, fixed.get("seed", 0)
        self.running = Settings(**running(fixed))
        is_worth_asking = self.running.device != "auto" or interactions >= _FEWEST_ON_GPU
        self.on_gpu = is_worth_asking and has_gpu(self.running, announce=True)
        if not self.on_gpu:
            self.running = replace(self.running, device="cpu")
        self._began = time.perf_counter()

    def seconds_left(self, share: float = 1) -> float:
        """Of a share of `max_train_time`."""
        return share * self.fixed.get("max_train_time", Settings.max_train_time) - (time.perf_counter() - self._began)

    def on(self, factors: Factors, histories: Histories, users: np.ndarray) -> AbstractContextManager[Learner]:
        threads = usable_threads(self.running.thread)
        return Learner.on(factors, histories, users, seed=self.seed, threads=threads, on_gpu=self.on_gpu)

    def train(
        self, learner: Learner, start: Factors | None, keywords: Keywords, epochs: range, share: float = 1
    ) -> Factors:
        """Some of a run's epochs. It stops when a `share` of the time has passed."""
        now = {"device": self.running.device, "thread": self.running.thread, "epoch": len(epochs)}
        now["max_train_time"] = max(0, math.ceil(self.seconds_left(share)))
        now["seed"] = (self.seed + epochs.start) % 2**64
        return replace(learner.train(start, keywords | now, self.watcher), keywords=keywords)


def _recencies(factors: Factors, fixed: Mapping[str, Any]) -> list[float]:
    """Those to try, with the one that wins a tie first."""
    if fixed.get("recency") and not factors.histories.has_order:
        raise SettingsError("recency needs histories in order, and these have no times, or only one for each user.")
    if "recency" in fixed or fixed.get("loss") == "hinge":
        return [fixed.get("recency", 0.0)]
    return [0.0, FIRST_RECENCY] if factors.histories.has_order else [0.0]


def _chosen(factors: Factors, starts: list[Keywords], training: Training) -> Keywords:
    """The keywords for the run on all rows."""
    fixed, first = training.fixed, starts[0]
    has_rounds = "epoch" not in fixed and first["loss"] != "hinge"
    if not (len(starts) > 1 or has_rounds) or first["epoch"] == 0:
        return first
    in_order, most_users = bool(starts[-1]["recency"]), 20_000 if training.on_gpu else 3000
    validation = Validation.of(factors.histories, most_users, training.seed, in_order=in_order)
    if not validation:
        return first
    with training.on(factors, validation.training, validation.users) as learner:
        search = Search(
            train=lambda start, keywords, epochs: training.train(learner, start, keywords, epochs, share=0.5),
            validation=validation,
            fixed=fixed,
            running=training.running,
            has_time=lambda: training.seconds_left(0.5) > 0,
        )
        trial = search.begin(starts)
        if has_rounds and trial.factors.keywords["epoch"] >= _FEWEST_EPOCHS_FOR_ROUNDS:
            is_cheap = training.on_gpu and len(factors.histories.items) <= MOST_SEARCHED
            trial = search.refined(trial, rounds=3 if is_cheap else 1)
        return search.with_best_bias(trial).factors.keywords


def _with_feature_map(factors: Factors, features: Features, settings: Settings) -> Factors:
    """Its scale is measured on the new items, or if those are few on trained ones, whose guesses are a bit too good."""
    assert factors.item_features
    sketches, items = factors.item_features.sketches(features.values), factors.items.find(features.owners)
    has_features, is_trained = np.diff(sketches.indptr) > 0, factors.state.lengths[items] > 0
    old, new = np.flatnonzero(has_features & is_trained), np.flatnonzero(has_features & ~is_trained)
    if not len(old):
        raise DataError(_NO_ITEM_HAS_BOTH)
    old = evenly(old, _MOST_REGRESSED)
    feature_map = FeatureMap.fitted(sketches[old], factors.inputs[items[old]], factors.outputs[items[old]])
    users = evenly(np.flatnonzero(factors.histories.sizes), _CALIBRATING_USERS)
    queries, catalogue = factors.vectors_of(users, threads=1), Catalogue(factors.outputs, settings)
    places = int(np.clip(len(catalogue.numbers) // 4, 1, _CALIBRATING_PLACES))
    thresholds = catalogue.best(queries, places, owned=factors.histories.take(users)).scores[:, -1]
    guessed = sketches[evenly(new if len(new) >= _FEWEST_CALIBRATING else old, _MOST_CALIBRATING)]
    return replace(
        factors, feature_map=feature_map.calibrated(guessed, queries, thresholds, places / len(catalogue.numbers))
    )


def fitted(
    data: Interactions, user_features: Features | None, item_features: Features | None, fixed: Mapping[str, Any],
    watcher: Watcher,
) -> Factors:  # fmt: skip
    """`fixed` has the user's own keywords."""
    factors = _untrained(data, user_features, item_features, threads_of(fixed))
    size, fixed = Size.of(factors.histories, factors.counts), without_idle(fixed)
    training = Training(fixed, size.interactions, watcher)
    starts = [size.keywords(stored(fixed), recency, on_gpu=training.on_gpu) for recency in _recencies(factors, fixed)]
    keywords = _chosen(factors, starts, training)
    with training.on(factors, factors.histories, np.arange(len(factors.users))) as learner:
        watcher.call_back_every(passes_per_epoch(keywords))
        factors = training.train(learner, None, keywords, range(keywords["epoch"]))
    if item_features:
        factors = _with_feature_map(factors, item_features, training.running).with_guesses(item_features)
    return factors
