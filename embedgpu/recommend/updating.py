"""Bringing a fitted model up to date with new rows, while its vectors stay where they were."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.errors import DataError
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.defaults import Size
from embedgpu.recommend.factors import Factors, ItemState
from embedgpu.recommend.fitting import Training
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Interactions
from embedgpu.recommend.keywords import KEYWORDS
from embedgpu.recommend.learning import Learner
from embedgpu.recommend.times import as_numbers
from embedgpu.recommend.watching import Watcher

log = logging.getLogger("embedgpu.data")
_FEWEST_REPLAYED = 256  # Users.
_SHARE_OF_EPOCHS = 1 / 8  # Of those that a fit would plan.
_SHARE_OF_RATE = 1.0
_FROZEN = 1e20  # A sum for Adagrad that leaves a row no step.
_REPLAY_WEIGHT_POWER = 0.0


def _without_known_rows(rows: Interactions, factors: Factors) -> Interactions:
    """A job that is run again must not count its rows twice. Only their times can show that."""
    if rows.times is None or factors.latest_time is None:
        return rows
    is_known = as_numbers(rows.times) <= factors.latest_time
    is_known[is_known] = factors.histories.holds(rows.owners[is_known], rows.owned[is_known])
    if not is_known.any():
        return rows
    log.warning(f"skipped {is_known.sum():,} of {len(is_known):,} rows that the model has already")
    return rows.only(~is_known)


def _trained_on(factors: Factors, users: np.ndarray, fixed: Mapping[str, Any], watcher: Watcher) -> Factors:
    """On these users, and on as many others, who keep the model from drifting towards the few."""
    generator = np.random.default_rng([fixed.get("seed", 0), len(factors.histories.items)])
    others = np.setdiff1d(np.flatnonzero(factors.histories.sizes), users, assume_unique=True)
    replayed = generator.permutation(others)[: max(len(users), _FEWEST_REPLAYED)]
    weights = np.repeat([1, (len(others) / max(1, len(replayed))) ** _REPLAY_WEIGHT_POWER], [len(users), len(replayed)])
    users = np.append(users, replayed)
    histories = factors.histories.take(users)
    training = Training(fixed, len(histories.items), watcher)
    whole, sample = Size.of(factors.histories, factors.counts), Size.of(histories, np.bincount(histories.items))
    kept = {name: value for name, value in factors.keywords.items() if name in KEYWORDS - {"epoch", "batch_size"}}
    if "neg_search_limit" not in fixed:  # The fit may have had a GPU.
        kept.pop("neg_search_limit", None)
    keywords = whole.keywords(kept, factors.recency, on_gpu=training.on_gpu)
    keywords["batch_size"] = (
        fixed.get("batch_size") or sample.keywords(kept, factors.recency, on_gpu=training.on_gpu)["batch_size"]
    )
    first = len(factors.histories.items)  # It only seeds the draws, which should differ from night to night.
    keywords["lr"] *= _SHARE_OF_RATE
    with Learner.on(
        factors,
        histories,
        users,
        seed=training.seed,
        on_gpu=training.on_gpu,
        counts=factors.counts,
        user_weights=weights,
    ) as learner:
        if not learner.lines.lines:
            return factors
        trained = training.train(learner, factors, keywords, range(first, first + max(1, round(keywords["epoch"] * _SHARE_OF_EPOCHS))))
    return replace(trained, keywords=factors.keywords)


def with_rows(
    factors: Factors, data: Interactions, user_features: Features | None, item_features: Features | None,
    fixed: Mapping[str, Any], watcher: Watcher,
) -> Factors:  # fmt: skip
    """The new rows count as later than all that it has."""
    if factors.recency and data.times is None:
        data = data._replace(moments=np.ones(len(data.moments), np.int32))
    factors = factors.grown(
        factors.users.grown(data.users.names), factors.items.grown(data.items.names), user_features, item_features
    )
    if item_features:
        factors = factors.with_guesses(item_features)
    rows = _without_known_rows(data.numbered_as(factors.users, factors.items), factors)
    new = rows.histories()
    users = np.flatnonzero(new.sizes)
    if not len(users):
        return factors
    times = [time for time in (factors.latest_time, rows.latest_time) if time is not None]
    histories = factors.histories.replaced(users, factors.histories.take(users).followed_by(new.take(users)))
    return _trained_on(
        replace(factors, histories=histories, latest_time=max(times, default=None)), users, fixed, watcher
    )


def with_histories(factors: Factors, users: np.ndarray, histories: Histories) -> Factors:
    """A user's vector follows from the history, so nothing is trained."""
    factors = factors.grown(factors.users.grown(users), factors.items)
    return replace(factors, histories=factors.histories.replaced(factors.users.find(users), histories))


def with_owners(
    factors: Factors, items: np.ndarray, owners: Histories, fixed: Mapping[str, Any], watcher: Watcher
) -> Factors:
    """`owners` has all the users of each of the items. Only those items are trained, and from nothing."""
    factors = factors.grown(factors.users, factors.items.grown(items))
    numbers, old = factors.items.find(items), factors.histories
    if len(np.unique(numbers)) < len(numbers):
        raise DataError("itemids names an item twice.")
    users = np.union1d(owners.items, old.owners[np.isin(old.items, numbers)])
    theirs, places = old.take(users), np.searchsorted(users, owners.items)
    given = Histories.of_rows(
        places, numbers[owners.owners], owners.weights, np.zeros(len(places)), user_count=len(users)
    )
    # A pair that the model had keeps its place in time, and gets the given weight.
    is_theirs = np.isin(theirs.items, numbers)
    weights = np.where(is_theirs, given.matrix(len(factors.items))[theirs.owners, theirs.items], theirs.weights)
    added = given.only(~theirs.holds(given.owners, given.items))
    added = added._replace(moments=np.full(len(added.items), int(factors.recency > 0), np.int32))
    factors = replace(factors, histories=old.replaced(users, theirs._replace(weights=weights).followed_by(added)))
    return _with_only_items_trained(factors, numbers, users, fixed, watcher)


def _with_only_items_trained(
    factors: Factors, items: np.ndarray, users: np.ndarray, fixed: Mapping[str, Any], watcher: Watcher
) -> Factors:
    is_free = np.isin(np.arange(len(factors.items)), items)
    frozen = {
        name: table._replace(squares=np.full_like(table.squares, _FROZEN))
        for name in ("user_features", "item_features")
        if (table := getattr(factors, name))
    }
    squares = np.broadcast_to(np.where(is_free, 0, _FROZEN), factors.state.squares.shape).astype(np.float32)
    trained = _trained_on(
        replace(factors, state=factors.state._replace(squares=squares), **frozen), users, fixed, watcher
    )
    return replace(
        factors,
        inputs=np.where(is_free[:, None], trained.inputs, factors.inputs),
        outputs=np.where(is_free[:, None], trained.outputs, factors.outputs),
        state=ItemState(*(np.where(is_free, new, old) for new, old in zip(trained.state, factors.state, strict=True))),
    )
