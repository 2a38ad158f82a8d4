"""The recommender that users of `implicit` know."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import INT32_MAX, suggestion
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation.metrics import recalls_and_gains
from embedgpu.recommend import storage
from embedgpu.recommend.arguments import Axis, HistoryReader, asked_ids, listed_ids
from embedgpu.recommend.attributes import ItemFeatures
from embedgpu.recommend.catalogue import NO_SCORE, Catalogue
from embedgpu.recommend.factors import RUNNING, Factors
from embedgpu.recommend.ids import Ids
from embedgpu.recommend.interactions import Interactions, matrix_of
from embedgpu.recommend.roles import TableReading
from embedgpu.system import atomic

log = logging.getLogger("embedgpu.data")
Found = tuple[np.ndarray, np.ndarray]
_KEYWORDS = {"dim", "epoch", "lr", "term_lr", "loss", "temperature", "margin", "neg_search_limit", "batch_size", "norm"}
_KEYWORDS |= {"dropout_lhs", "init_rand_sd", "max_train_time", "seed", "deterministic", *RUNNING}
_IMPLICIT_NAMES = {"factors": "dim", "iterations": "epoch", "learning_rate": "lr", "random_state": "seed"}
_IMPLICIT_NAMES |= {"use_gpu": "device", "num_threads": "thread"}


def _as_ours(name: str, value: Any) -> Any:
    """The value of our keyword for that of one of `implicit`'s."""
    if name == "use_gpu":
        return "gpu" if value else "cpu"
    if name == "num_threads":
        return value or os.cpu_count()
    if name == "random_state" and isinstance(value, np.random.RandomState):
        return value.randint(INT32_MAX)
    if name == "random_state" and isinstance(value, np.random.Generator):
        return value.integers(INT32_MAX)
    return value


def _as_keywords(given: dict[str, Any]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        ours = _IMPLICIT_NAMES.get(name, name)
        if ours not in _KEYWORDS:
            advice = suggestion(name, {*_KEYWORDS, *_IMPLICIT_NAMES})
            advice = advice or " Leave it out: the defaults follow from the data."
            raise SettingsError(f"A Recommender has no parameter {name!r}.{advice}")
        value = SPECS[ours].check(_as_ours(name, value))
        if keywords.setdefault(ours, value) != value:
            both = " and ".join(each for each in given if _IMPLICIT_NAMES.get(each, each) == ours)
            raise SettingsError(f"{both} are the same setting, and differ. Give one of them.")
    return keywords


def _count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise SettingsError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _only_rows(matrix: Any, are_kept: np.ndarray) -> Any:
    """A copy in which the other rows are empty."""
    kept = sparse.csr_array(matrix.multiply(are_kept[:, None]))
    kept.eliminate_zeros()
    return kept


class _Choice(NamedTuple):
    """The numbers that a query must not get, and those that alone it may get."""

    banned: np.ndarray
    among: np.ndarray | None

    @classmethod
    def of(cls, axis: Axis, banned: Any, among: Any) -> "_Choice":
        role, nothing = axis.role, np.empty(0, np.int64)
        if among is not None and banned is not None:
            raise SettingsError(f"Give {role}s or filter_{role}s, not both.")
        if among is not None:
            return cls(nothing, axis.ids.numbers_of(listed_ids(among, axis, f"{role}s"), role))
        return cls(nothing if banned is None else axis.ids.find(listed_ids(banned, axis, f"filter_{role}s")), None)


class Recommender:
    """Learns to predict each of a user's items from the others, so it can serve any user who has a history.

    The keywords are some of those of `embedgpu.train`, or their names in `implicit`. The rest follow from the data.
    """

    __module__ = "embedgpu.recommend"  # Pickles name the public path.

    def __init__(self, **keywords: Any) -> None:
        self._fixed = _as_keywords(keywords)
        self._factors: Factors | None = None
        self._catalogues: dict[str, Catalogue] = {}

    def __getstate__(self) -> dict[str, Any]:
        """It says nothing of a device."""
        return storage.with_checksum(self._state())

    def _state(self) -> storage.State:
        fixed = {name: value for name, value in self._fixed.items() if name not in RUNNING}
        return storage.state_of(fixed, self._factors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fixed, self._factors = storage.unpickled(state)
        self._catalogues = {}

    @property
    def _fitted(self) -> Factors:
        if not self._factors:
            raise SettingsError("This Recommender has not been fitted yet.")
        return self._factors

    @property
    def _running(self) -> dict[str, Any]:
        return {name: value for name, value in self._fixed.items() if name in RUNNING}

    @property
    def _users(self) -> Axis:
        factors = self._fitted
        return Axis("user", factors.users, len(factors.users), TableReading(remembered=factors.columns))

    @property
    def _items(self) -> Axis:
        factors = self._fitted
        return Axis("item", factors.items, factors.used_items, TableReading(remembered=factors.columns))

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that it was trained with."""
        return dict(self._fitted.keywords)

    @property
    def user_ids(self) -> np.ndarray:
        return self._fitted.users.names

    @property
    def item_ids(self) -> np.ndarray:
        return self._fitted.items.names

    @property
    def user_factors(self) -> np.ndarray:
        """A row for each of `user_ids`. Its products with `item_factors` are the user's scores."""
        return self._fitted.of_users

    @property
    def item_factors(self) -> np.ndarray:
        """A row for each of `item_ids`. That of an item about which nothing is known is 0."""
        return self._fitted.outputs

    def fit(
        self, user_items: Any, show_progress: bool | None = None,
        callback: Callable[[int, float, float], object] | None = None, *, item_features: Any = None, user: Any = None,
        item: Any = None, weight: Any = None, time: Any = None, time_format: str | None = None,
        separator: str | None = None, encoding: str | None = None, header: bool | None = None,
        escape: str | None = None,
    ) -> Self:  # fmt: skip
        """Train on a sparse matrix with a row for each user, on a table or its file, or on rows of (user, item).

        `user`, `item`, `weight` and `time` name columns that lack a usual name. `time_format` is as for `strptime`, and
        the last four keywords describe a CSV file as the flags of `embedgpu convert` do. `item_features` serves items
        without interactions. `callback(epoch, seconds, loss)` runs after each epoch.
        """
        keywords = {"user": user, "item": item, "weight": weight, "time": time, "time_format": time_format}
        keywords |= {"separator": separator, "encoding": encoding, "header": header, "escape": escape}
        data = Interactions.of(user_items, TableReading.of(keywords, "fit"))
        features = None
        if item_features is not None:
            features = ItemFeatures.of(item_features, data.items, TableReading(remembered=data.columns))
        factors = Factors.trained(data, self._fixed, progress=show_progress, callback=callback and _timed(callback))
        if features:
            factors = factors.with_feature_map(features, **self._running).with_items(features)
        self._factors, self._catalogues = factors, {}
        return self

    def add_items(self, item_features: Any) -> None:
        """Give vectors to new items, from features like those that `fit` had."""
        features = ItemFeatures.of(item_features, self._items.ids, self._items.reading)
        self._factors, self._catalogues = self._fitted.with_items(features), {}

    def recommend(
        self, userid: Any, user_items: Any = None, N: int = 10, filter_already_liked_items: bool = True,
        filter_items: Any = None, recalculate_user: bool = False, items: Any = None,
    ) -> Found:  # fmt: skip
        """The ids and scores of the N best items for one user, or a row of them for each of several.

        `user_items` has the users' histories, by default those of `fit`. A user that the model has not seen is served
        from that, as all are with `recalculate_user`. One without any known item gets what is popular.
        """
        factors = self._fitted
        names, is_one = asked_ids(userid, self._users, "userid")
        numbers = factors.users.find(names)
        if user_items is None:
            histories = _only_rows(factors.histories[numbers], numbers >= 0)
        else:
            reader = HistoryReader(names, is_one, self._users, self._items, "user_items")
            histories, are_given = reader.read(user_items)
            if not are_given.all():
                histories = histories + _only_rows(factors.histories[numbers], (numbers >= 0) & ~are_given)
        choice = _Choice.of(self._items, filter_items, items)
        queries = factors.of_users[numbers]
        anew = np.flatnonzero((numbers < 0) | bool(recalculate_user) | ~queries.any(axis=1))
        queries[anew] = factors.of_histories(histories[anew])
        owned = histories if filter_already_liked_items else sparse.csr_array(histories.shape)
        found, scores = self._best("outputs", queries, N, choice, owned)
        cold = np.flatnonzero(~queries.any(axis=1))
        if len(cold):
            ones = np.ones((len(cold), 1), np.float32)
            found[cold], scores[cold] = self._best("popularity", ones, N, choice, owned[cold])
        return _named(factors.items, is_one, found, scores)

    def similar_items(
        self, itemid: Any, N: int = 10, recalculate_item: bool = False, item_users: Any = None,
        filter_items: Any = None, items: Any = None,
    ) -> Found:  # fmt: skip
        """The items that suit the same users, starting with the item. `recalculate_item` takes it from its users."""
        factors = self._fitted
        names, is_one = asked_ids(itemid, self._items, "itemid")
        if not recalculate_item:
            queries = factors.profiles[factors.items.numbers_of(names, "item")]
        elif item_users is None:
            raise DataError("recalculate_item needs item_users.")
        else:
            owners = HistoryReader(names, is_one, self._items, self._users, "item_users").read(item_users).matrix
            queries = factors.profiles_of((owners > 0) @ factors.of_users)
        choice = _Choice.of(self._items, filter_items, items)
        found = self._best("profiles", queries, N, choice, selves=factors.items.find(names))
        return _named(factors.items, is_one, *found)

    def similar_users(self, userid: Any, N: int = 10, filter_users: Any = None, users: Any = None) -> Found:
        """The nearest users, starting with the user."""
        factors = self._fitted
        names, is_one = asked_ids(userid, self._users, "userid")
        numbers = factors.users.numbers_of(names, "user")
        choice = _Choice.of(self._users, filter_users, users)
        found = self._best("of_users", factors.of_users[numbers], N, choice, selves=numbers)
        return _named(factors.users, is_one, *found)

    def _best(
        self, name: str, queries: np.ndarray, count: int, choice: _Choice, owned: Any = None,
        selves: np.ndarray | None = None,
    ) -> Found:  # fmt: skip
        """Numbers and scores, among the vectors that have this name in `Factors`."""
        vectors = getattr(self._fitted, name)
        banned, among = choice
        if among is None and name in self._catalogues:
            catalogue = self._catalogues[name]
        else:
            catalogue = Catalogue(vectors, Settings(**self._running), among)
        if among is None:
            self._catalogues[name] = catalogue
        count = min(_count(count, "N", least=0), len(vectors) if among is None else len(catalogue.numbers))
        numbers, scores = catalogue.best(queries, count, banned, owned)
        if selves is not None:
            is_blank = ~queries.any(axis=1)  # Nothing is like that of which nothing is known.
            numbers[is_blank], scores[is_blank] = -1, NO_SCORE
            may_stand = np.isin(selves, catalogue.numbers) & ~np.isin(selves, banned)
            _put_first(np.where(may_stand, selves, -1), numbers, scores)
        if among is not None:  # A list to rank comes back whole, with what was filtered at its end.
            for row in np.flatnonzero((numbers < 0).any(axis=1)):
                gaps = numbers[row] < 0
                numbers[row, gaps] = np.setdiff1d(catalogue.numbers, numbers[row])[: gaps.sum()]
        return numbers, scores

    def evaluate(self, held_out: Any, k: int = 20, **names: Any) -> dict[str, float]:
        """The means of recall and NDCG at k over the users of `held_out`, which has a form and keywords of `fit`.

        Each user's history is that of `fit`. A held-out item that the model does not know counts as missed. One that
        is also in the history is never recommended, so it is left out, and `already_seen` counts any such.
        """
        factors, k = self._fitted, _count(k, "k", least=1)
        reading = replace(TableReading.of(names, "evaluate"), remembered=factors.columns)
        truth = Interactions.of(held_out, reading, factors.users)
        if sparse.issparse(held_out):
            factors.users.require_within(len(truth.users), "user", "rows of held_out")
            factors.items.require_within(len(truth.items), "item", "columns of held_out", np.arange(factors.used_items))
        owners, owned = (truth.matrix > 0).nonzero()
        users, items = factors.users.find(truth.users.names)[owners], factors.items.find(truth.items.names)[owned]
        if not ((users >= 0) | (items >= 0)).any():
            raise DataError("There is nothing to evaluate: no held-out row has a user or an item that the model knows.")
        is_seen = (users >= 0) & (items >= 0) & (factors.histories[users, items].ravel() != 0)
        if is_seen.all():
            raise DataError(
                "There is nothing to evaluate: every held-out item is in its user's history. "
                "Hold out rows that `fit` did not get."
            )
        tested, rows, sizes = np.unique(owners[~is_seen], return_inverse=True, return_counts=True)
        liked = matrix_of(rows, items[~is_seen], np.ones(len(rows)), (len(tested), len(factors.items)))
        found, scores = self.recommend(truth.users.names[tested], N=k)
        columns = factors.items.find(found.ravel())
        hits = liked[np.repeat(np.arange(len(tested)), found.shape[1]), columns].reshape(found.shape) > 0
        recall, ndcg = (recalls_and_gains(hits & (scores > NO_SCORE), sizes, k) / len(tested)).tolist()
        result = {"recall": recall, "ndcg": ndcg, "users": len(tested)}
        if is_seen.any():
            log.warning(f"left out {is_seen.sum():,} of {len(is_seen):,} held-out items that their users already have")
            result["already_seen"] = int(is_seen.sum())
        return result

    def save(self, fileobj_or_path: Any) -> None:
        """Write an `.npz` file. As in `implicit`, a path without that ending gets it."""
        if not isinstance(fileobj_or_path, str | os.PathLike):
            return storage.write(fileobj_or_path, self._state())
        path = _with_ending(fileobj_or_path)
        atomic.check_output(path)
        with atomic.replacing(path) as file:
            storage.write(file, self._state())

    @classmethod
    def load(cls, fileobj_or_path: Any, *, device: str | None = None, thread: int | None = None) -> Self:
        """Open what `save` wrote, and verify it. `device` and `thread` are not stored."""
        is_path = isinstance(fileobj_or_path, str | os.PathLike)
        fixed, factors = storage.read(_with_ending(fileobj_or_path) if is_path else fileobj_or_path)
        model = cls(**fixed, device=device, thread=thread)
        model._factors = factors
        return model


def _named(ids: Ids, is_one: bool, numbers: np.ndarray, scores: np.ndarray) -> Found:
    """One row has no gaps."""
    return (ids.names_of(numbers[numbers >= 0]), scores[numbers >= 0]) if is_one else (ids.names_of(numbers), scores)


def _put_first(selves: np.ndarray, numbers: np.ndarray, scores: np.ndarray) -> None:
    """Those with the same interactions tie, and each is still its own nearest. A self of -1 stays out."""
    for row in np.flatnonzero((selves >= 0) & (numbers[:, :1] != selves[:, None]).any(axis=1)):
        others = np.flatnonzero(numbers[row] != selves[row])[: numbers.shape[1] - 1]
        numbers[row], scores[row] = [selves[row], *numbers[row, others]], [1, *scores[row, others]]


def _with_ending(path: Any) -> str:
    return os.fspath(path).removesuffix(".npz") + ".npz"


def _timed(callback: Callable[[int, float, float], object]) -> Callable[[Any, Any], None]:
    last = time.perf_counter()

    def after_epoch(model: Any, epoch: Any) -> None:
        nonlocal last
        callback(epoch.index, time.perf_counter() - last, epoch.train_error)
        last = time.perf_counter()

    return after_epoch
