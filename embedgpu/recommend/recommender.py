"""The recommender that users of `implicit` know."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from scipy import sparse

from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import suggestion
from embedgpu.errors import DataError, SettingsError
from embedgpu.inference.metrics import recalls_and_gains
from embedgpu.recommend import storage
from embedgpu.recommend.catalogue import NO_SCORE, Catalogue
from embedgpu.recommend.factors import RUNNING, Factors
from embedgpu.recommend.features import Features
from embedgpu.recommend.ids import Ids, as_column
from embedgpu.recommend.interactions import ROLES, Interactions, as_matrix, matrix_of
from embedgpu.system import atomic

Found = tuple[np.ndarray, np.ndarray]
_KEYWORDS = {"dim", "epoch", "lr", "term_lr", "loss", "temperature", "margin", "neg_search_limit", "batch_size", "norm"}
_KEYWORDS |= {"dropout_lhs", "init_rand_sd", "max_train_time", "seed", "deterministic", *RUNNING}
_IMPLICIT_NAMES = {"factors": "dim", "iterations": "epoch", "learning_rate": "lr", "random_state": "seed"}


def _as_keywords(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    if "use_gpu" in given:
        given["device"] = "gpu" if given.pop("use_gpu") else "cpu"
    if "num_threads" in given:
        given["thread"] = given.pop("num_threads") or os.cpu_count()
    keywords = {_IMPLICIT_NAMES.get(name, name): value for name, value in given.items()}
    for name in keywords.keys() - _KEYWORDS:
        advice = suggestion(name, {*_KEYWORDS, *_IMPLICIT_NAMES}) or " Leave it out: the defaults follow from the data."
        raise SettingsError(f"A Recommender has no parameter {name!r}.{advice}")
    return {name: SPECS[name].check(value) for name, value in keywords.items()}


def _listed(ids: Any, known: Ids) -> tuple[np.ndarray, bool]:
    """One id or several, and whether it was one."""
    is_one = isinstance(ids, str | bytes) or not hasattr(ids, "__len__") or (isinstance(ids, tuple) and ids in known)
    return as_column([ids.item() if isinstance(ids, np.generic) else ids] if is_one else ids), is_one


def _entries(rows: Iterable[Any], ids: Ids) -> Any:
    """A matrix from a list or a dictionary for each row. Unknown ids are left out."""
    rows = [row if isinstance(row, Mapping) else dict.fromkeys(_listed(row, ids)[0].tolist(), 1) for row in rows]
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    weights = np.array([weight for row in rows for weight in row.values()], np.float32)
    return matrix_of(owners, ids.find(as_column(name for row in rows for name in row)), weights, (len(rows), len(ids)))


def _rows_for(given: Any, count: int, is_one: bool, ids: Ids, name: str) -> Any:
    matrix = as_matrix(given) if sparse.issparse(given) else _entries([given] if is_one else given, ids)
    if matrix.shape[0] != count:
        raise DataError(f"{name} must have one row for each of the {count:,} ids, and has {matrix.shape[0]:,}.")
    matrix.resize(count, len(ids))
    return matrix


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
        fixed = {name: value for name, value in self._fixed.items() if name not in RUNNING}
        return storage.state_of(fixed, self._factors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fixed, self._factors, self._catalogues = state["fixed"], storage.factors_in(state), {}

    @property
    def _fitted(self) -> Factors:
        if not self._factors:
            raise SettingsError("This Recommender has not been fitted yet.")
        return self._factors

    @property
    def _running(self) -> dict[str, Any]:
        return {name: value for name, value in self._fixed.items() if name in RUNNING}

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
        item: Any = None, weight: Any = None, time: Any = None,
    ) -> Self:  # fmt: skip
        """Train on a sparse matrix with a row for each user, or on a table whose columns the last keywords name.

        `callback(epoch, seconds, loss)` runs after each epoch. `item_features` serves items without interactions.
        """
        data = Interactions.of(user_items, dict(zip(ROLES, (user, item, weight, time), strict=True)))
        features = None if item_features is None else Features.of(item_features)
        factors = Factors.trained(data, self._fixed, progress=show_progress, callback=callback and _timed(callback))
        if features:
            factors = factors.with_feature_map(features, **self._running).with_items(features)
        self._factors, self._catalogues = factors, {}
        return self

    def add_items(self, item_features: Any) -> None:
        """Give vectors to new items, from features like those that `fit` had."""
        self._factors, self._catalogues = self._fitted.with_items(Features.of(item_features)), {}

    def recommend(
        self, userid: Any, user_items: Any = None, N: int = 10, filter_already_liked_items: bool = True,
        filter_items: Any = None, recalculate_user: bool = False, items: Any = None,
    ) -> Found:  # fmt: skip
        """The ids and scores of the N best items for one user, or a row of them for each of several.

        `user_items` has the users' histories, by default those of `fit`. A user that the model has not seen is served
        from that, as all are with `recalculate_user`. One without any known item gets what is popular.
        """
        factors = self._fitted
        names, is_one = _listed(userid, factors.users)
        numbers = factors.users.find(names)
        if user_items is None:
            histories = sparse.csr_array(factors.histories[numbers].multiply((numbers >= 0)[:, None]))
            histories.eliminate_zeros()
        else:
            histories = _rows_for(user_items, len(names), is_one, factors.items, "user_items")
        queries = factors.of_users[numbers]
        anew = np.flatnonzero((numbers < 0) | recalculate_user | ~queries.any(axis=1))
        queries[anew] = factors.of_histories(histories[anew])
        owned = histories if filter_already_liked_items else sparse.csr_array(histories.shape)
        found, scores = self._best("outputs", queries, N, filter_items, items, owned)
        if len(cold := np.flatnonzero(~queries.any(axis=1))):
            ones = np.ones((len(cold), 1), np.float32)
            found[cold], scores[cold] = self._best("popularity", ones, N, filter_items, items, owned[cold])
        return _named(factors.items, is_one, found, scores)

    def similar_items(
        self, itemid: Any, N: int = 10, recalculate_item: bool = False, item_users: Any = None,
        filter_items: Any = None, items: Any = None,
    ) -> Found:  # fmt: skip
        """The items that suit the same users, starting with the item. `recalculate_item` takes it from its users."""
        factors = self._fitted
        names, is_one = _listed(itemid, factors.items)
        if not recalculate_item:
            queries = factors.profiles[factors.items.numbers_of(names, "item")]
        elif item_users is None:
            raise DataError("recalculate_item needs item_users.")
        else:
            owners = _rows_for(item_users, len(names), is_one, factors.users, "item_users")
            queries = factors.profiles_of((owners > 0) @ factors.of_users)
        found = self._best("profiles", queries, N, filter_items, items, selves=factors.items.find(names))
        return _named(factors.items, is_one, *found)

    def similar_users(self, userid: Any, N: int = 10, filter_users: Any = None, users: Any = None) -> Found:
        """The nearest users, starting with the user."""
        factors = self._fitted
        names, is_one = _listed(userid, factors.users)
        numbers = factors.users.numbers_of(names, "user")
        found = self._best("of_users", factors.of_users[numbers], N, filter_users, users, selves=numbers)
        return _named(factors.users, is_one, *found)

    def _best(
        self, name: str, queries: np.ndarray, count: int, banned: Any, among: Any, owned: Any = None,
        selves: np.ndarray | None = None,
    ) -> Found:  # fmt: skip
        """Numbers and scores, among the vectors that have this name in `Factors`."""
        factors, settings = self._fitted, Settings(**self._running)
        ids, kind = (factors.users, "user") if name == "of_users" else (factors.items, "item")
        if not (isinstance(count, int | np.integer) and count >= 0):
            raise SettingsError(f"N must be a whole number, 0 or more, not {count!r}")
        if among is not None and banned is not None:
            raise SettingsError(f"Give {kind}s or filter_{kind}s, not both.")
        if among is not None:
            catalogue = Catalogue(getattr(factors, name), settings, ids.numbers_of(among, kind))
        else:
            if name not in self._catalogues:
                self._catalogues[name] = Catalogue(getattr(factors, name), settings)
            catalogue = self._catalogues[name]
        count = min(count, len(ids) if among is None else len(catalogue.numbers))
        banned = ids.find(as_column(() if banned is None else banned))
        numbers, scores = catalogue.best(queries, count, banned, owned)
        if selves is not None:
            may_stand = np.isin(selves, catalogue.numbers) & ~np.isin(selves, banned)
            _put_first(np.where(may_stand, selves, -1), numbers, scores)
        for row in np.flatnonzero((numbers < 0).any(axis=1)) if among is not None else ():
            # A list to rank comes back whole, with what was filtered at its end.
            gaps = numbers[row] < 0
            numbers[row, gaps] = np.setdiff1d(catalogue.numbers, numbers[row])[: gaps.sum()]
        return numbers, scores

    def evaluate(self, held_out: Any, k: int = 20, **names: Any) -> dict[str, float]:
        """The means of recall and NDCG at k over the users of `held_out`, which has a form that `fit` takes.

        Each user's history is that of `fit`. A held-out item that the model does not know counts as missed.
        """
        truth = Interactions.of(held_out, dict.fromkeys(ROLES) | names)
        liked = truth.matrix > 0
        if not len(users := np.flatnonzero(sizes := np.diff(liked.indptr))) or k < 1:
            raise DataError("There is nothing to evaluate: k must be 1 or more, and some user must have an item.")
        found, scores = self.recommend(truth.users.names[users], N=k)
        columns = np.where(scores > NO_SCORE, truth.items.find(found.ravel()).reshape(found.shape), -1)
        hits = (columns >= 0) & liked[np.repeat(users, found.shape[1]), columns.ravel()].reshape(found.shape)
        recall, ndcg = (recalls_and_gains(hits, sizes[users], k) / len(users)).tolist()
        return {"recall": recall, "ndcg": ndcg, "users": len(users)}

    def save(self, fileobj_or_path: Any) -> None:
        """Write an `.npz` file. As in `implicit`, a path without that ending gets it."""
        if not isinstance(fileobj_or_path, str | os.PathLike):
            return storage.write(fileobj_or_path, self.__getstate__())
        atomic.check_output(path := _with_ending(fileobj_or_path))
        with atomic.replacing(path) as file:
            storage.write(file, self.__getstate__())

    @classmethod
    def load(cls, fileobj_or_path: Any, *, device: str | None = None, thread: int | None = None) -> Self:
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
