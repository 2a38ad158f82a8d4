"""Bringing a fitted model up to date with new rows, while its vectors stay where they were."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.core.counting import counts_of
from embedgpu.core.time_units import ratio_of_units
from embedgpu.errors import DataError
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.defaults import Size
from embedgpu.recommend.factors import Factors, ItemState
from embedgpu.recommend.fitting import Training
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Interactions
from embedgpu.recommend.keywords import KEYWORDS, stored, threads_of, without_idle
from embedgpu.recommend.times import as_numbers, usual_time
from embedgpu.recommend.watching import Watcher

log = logging.getLogger("embedgpu.data")
_FEWEST_REPLAYED = 256  # Users.
_FEWEST_BEFORE = 16  # Old entries of a history that its new ones are predicted from.
_SHARE_OF_EPOCHS = 1 / 8  # Of those that a fit would plan.
_SHARE_OF_RATE = 0.4
_OF_A_RUN = {"epoch", "batch_size", "neg_search_limit"}
_FROZEN = 1e20  # A sum for Adagrad that leaves a row no step.


def _in_the_models_unit(rows: Interactions, factors: Factors) -> Interactions:
    """One export may count seconds, and the next one milliseconds."""
    if rows.times is None or factors.latest_times is None:
        return rows
    known = factors.latest_times[np.isfinite(factors.latest_times)]
    if not (len(rows.times) and len(known)):
        return rows
    given, usual = usual_time(rows.times), float(np.median(known))
    ratio = ratio_of_units(given, usual)
    if ratio is None:
        raise DataError(
            f"The new rows' times, which are near {given:,.0f}, cannot be compared with the model's, which are near "
            f"{usual:,.0f}. Give them as the fit had them. A date counts as its seconds since 1970."
        )
    return rows._replace(times=as_numbers(rows.times) * ratio.numerator / ratio.denominator)


def _without_known_rows(rows: Interactions, factors: Factors) -> Interactions:
    """A job that is run again must not count its rows twice. Only their times can show that."""
    if rows.times is None or factors.latest_times is None:
        return rows
    is_known = as_numbers(rows.times) <= factors.latest_times[rows.owners]
    is_known[is_known] = factors.histories.holds(rows.owners[is_known], rows.owned[is_known])
    if not is_known.any():
        return rows
    log.warning(f"skipped {is_known.sum():,} of {len(is_known):,} rows that the model has already")
    return rows.only(~is_known)


def _keywords(factors: Factors, size: Size, fixed: Mapping[str, Any], *, on_gpu: bool) -> dict[str, Any]:
    """Those of the fit, but for what suits its device and its size, which may have been others."""
    kept = {name: value for name, value in factors.keywords.items() if name in KEYWORDS - _OF_A_RUN}
    kept = {"popularity_bias": 0.0} | kept | stored(without_idle(fixed))  # Older files have none.
    return size.keywords(kept, factors.recency, on_gpu=on_gpu)


def _trained_on(
    factors: Factors, users: np.ndarray, fixed: Mapping[str, Any], watcher: Watcher, added: np.ndarray | None = None
) -> Factors:
    """On these users, and on as many others, who keep the model from drifting towards the few.

    `added` counts the new entries at the end of every history, if nothing else has changed.
    """
    night = len(factors.histories.items)  # It seeds the draws, which should not be the same every time.
    others = np.setdiff1d(np.flatnonzero(factors.histories.sizes), users, assume_unique=True)
    others = np.random.default_rng([fixed.get("seed", 0), night]).permutation(others)
    users = np.append(users, others[: max(len(users), _FEWEST_REPLAYED)])
    sizes, latest = factors.histories.sizes[users], None
    training = Training(fixed, int(sizes.sum()), watcher)
    keywords = _keywords(factors, Size.of(factors.histories, factors.counts), fixed, on_gpu=training.on_gpu)
    epochs = keywords["epoch"] * _SHARE_OF_EPOCHS
    if epochs < 0.5 and factors.recency and added is not None:  # A part of an epoch is the end of each history.
        latest = added[users] + np.maximum(epochs * sizes, _FEWEST_BEFORE).astype(np.int64)
    histories = factors.histories.take(users, latest)
    if not len(histories.liked().items):
        return factors
    size = Size.of(histories, counts_of(histories.items, len(factors.items)))
    keywords["batch_size"] = _keywords(factors, size, fixed, on_gpu=training.on_gpu)["batch_size"]
    keywords |= {"epoch": max(1, round(epochs)), "lr": keywords["lr"] * _SHARE_OF_RATE}
    with training.on(factors, histories, users) as learner:
        if not learner.lines.lines:
            return factors
        trained = training.train(learner, factors, keywords, range(night, night + keywords["epoch"]))
    return replace(trained, keywords=factors.keywords)


def with_rows(
    factors: Factors, data: Interactions, user_features: Features | None, item_features: Features | None,
    fixed: Mapping[str, Any], watcher: Watcher,
) -> Factors:  # fmt: skip
    """The new rows count as later than all that it has."""
    if factors.recency and data.times is None:
        data = data._replace(moments=np.ones(len(data.moments), np.int32))
    data = _in_the_models_unit(data, factors)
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
    times = [each for each in (factors.latest_times, rows.latest_times(len(factors.users))) if each is not None]
    lengthened = factors.histories.take(users).followed_by(new.take(users), threads_of(fixed))
    histories = factors.histories.replaced(users, lengthened)
    factors = replace(factors, histories=histories, latest_times=np.max(times, axis=0) if times else None)
    return _trained_on(factors, users, fixed, watcher, added=new.sizes)


def _each_once(numbers: np.ndarray, role: str) -> np.ndarray:
    if len(np.unique(numbers)) < len(numbers) or (numbers < 0).any():
        raise DataError(f"{role}ids must name each {role} once, and have no gaps.")
    return numbers


def with_histories(factors: Factors, users: np.ndarray, histories: Histories) -> Factors:
    """A user's vector follows from the history, so nothing is trained."""
    factors = factors.grown(factors.users.grown(users), factors.items)
    numbers = _each_once(factors.users.find(users), "user")
    if not factors.recency:  # The order of a list would else pass for that of time.
        histories = histories._replace(moments=np.zeros_like(histories.moments))
    return replace(factors, histories=factors.histories.replaced(numbers, histories))


def with_owners(
    factors: Factors, items: np.ndarray, owners: Histories, fixed: Mapping[str, Any], watcher: Watcher
) -> Factors:
    """`owners` has all the users of each of the items. Only those items are trained."""
    factors = factors.grown(factors.users, factors.items.grown(items))
    numbers, old = _each_once(factors.items.find(items), "item"), factors.histories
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
