"""The recommender that users of `implicit` know."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy import sparse

from embedgpu.config.settings import Settings
from embedgpu.config.specs import checked_count
from embedgpu.errors import DataError, SettingsError
from embedgpu.recommend import storage, updating
from embedgpu.recommend.arguments import HistoryReader, asked_ids
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.catalogue import Best
from embedgpu.recommend.factors import Factors
from embedgpu.recommend.filters import Filters
from embedgpu.recommend.fitting import fitted
from embedgpu.recommend.interactions import Columns, Interactions
from embedgpu.recommend.keywords import as_keywords, running, stored
from embedgpu.recommend.queries import AskedUsers, Batch, Found, item_axis, most_listed, named, user_axis
from embedgpu.recommend.roles import TableReading
from embedgpu.recommend.scoring import evaluated
from embedgpu.recommend.serving import Server
from embedgpu.recommend.watching import Callback, Watcher
from embedgpu.system import atomic
from embedgpu.tabular.ids import Ids


class Recommender:
    """Learns to predict a part of each user's items from the rest, so it can serve any user who has a history.

    The keywords are `recency`, `popularity_bias`, some of those of `embedgpu.train`, or their names in `implicit`.
    The others follow from the data, or are chosen on a held-out part of it.
    """

    __module__ = "embedgpu.recommend"  # Pickles name the public path.

    def __init__(self, **keywords: Any) -> None:
        self._fixed = as_keywords(keywords)
        self._server: Server | None = None

    def __getstate__(self) -> dict[str, Any]:
        """It says nothing of a device."""
        return storage.with_checksum(self._state())

    def _state(self) -> storage.State:
        return storage.state_of(stored(self._fixed), self._server.factors if self._server else None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fixed, factors = storage.unpickled(state)
        self._serve(factors)

    def _serve(self, factors: Factors | None) -> None:
        """One assignment, so that a query on another thread sees the old model or the new."""
        self._server = Server(factors, Settings(**running(self._fixed))) if factors else None

    @property
    def _serving(self) -> Server:
        if not self._server:
            raise SettingsError("This Recommender has not been fitted yet.")
        return self._server

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that it was trained with."""
        return dict(self._serving.factors.keywords)

    @property
    def has_repeats(self) -> bool:
        """Whether its users come back to items, so that `filter_already_liked_items=False` predicts when they will."""
        return self._serving.factors.repeats is not None

    @property
    def user_ids(self) -> np.ndarray:
        return self._serving.factors.users.names

    @property
    def item_ids(self) -> np.ndarray:
        return self._serving.factors.items.names

    @property
    def user_factors(self) -> np.ndarray:
        """A row for each of `user_ids`. Its products with `item_factors` are the user's scores."""
        return self._serving.user_vectors

    @property
    def item_factors(self) -> np.ndarray:
        """A row for each of `item_ids`. That of an item about which nothing is known is 0."""
        return self._serving.factors.outputs

    def fit(
        self, user_items: Any, show_progress: bool | None = None, callback: Callback | None = None, *,
        item_features: Any = None, user_features: Any = None, user: Any = None, item: Any = None, weight: Any = None,
        time: Any = None, time_format: str | None = None, separator: str | None = None, encoding: str | None = None,
        header: bool | None = None, escape: str | None = None,
    ) -> Self:  # fmt: skip
        """Train on a sparse matrix with a row for each user, on a table, its file or a folder, or on (user, item) rows.

        `user`, `item`, `weight` and `time` name columns that lack a usual name. `time_format` is as for `strptime`, and
        the last four keywords describe a CSV file as the flags of `embedgpu convert` do. The features are trained with
        the ids, and serve items and users without interactions. `callback(epoch, seconds, loss)` runs after each epoch
        on all rows.
        """
        keywords = {"user": user, "item": item, "weight": weight, "time": time, "time_format": time_format}
        keywords |= {"separator": separator, "encoding": encoding, "header": header, "escape": escape}
        data = Interactions.of(user_items, TableReading.of(keywords, "fit"))
        features = _features(user_features, item_features, data.users, data.items, data.columns)
        with contextlib.closing(Watcher(show_progress, callback)) as watcher:
            self._serve(fitted(data, *features, self._fixed, watcher))
        return self

    def partial_fit(
        self, new_rows: Any, show_progress: bool | None = None, *, item_features: Any = None, user_features: Any = None,
        **names: Any,
    ) -> Self:  # fmt: skip
        """Learn from later rows, which may have new users and items. The vectors of the old items barely move.

        The rows and the features have the forms of `fit`, and `names` are its keywords for columns and files. A model
        that has not been fitted is fitted.
        """
        if not self._server:
            return self.fit(new_rows, show_progress, item_features=item_features, user_features=user_features, **names)
        factors = self._server.factors
        reading = factors.columns.recalled_by(TableReading.of(names, "partial_fit"))
        with_times = factors.latest_times is not None or "time" in reading.columns
        data = Interactions.of(new_rows, reading, factors.users, with_times=with_times)
        if sparse.issparse(new_rows) and not (factors.users.are_places and factors.items.are_places):
            raise DataError("The model was fitted on a table, so it is unclear whose a matrix' rows are. Give a table.")
        features = _features(user_features, item_features, factors.users, factors.items, factors.columns)
        with contextlib.closing(Watcher(show_progress)) as watcher:
            self._serve(updating.with_rows(factors, data, *features, self._fixed, watcher))
        return self

    def partial_fit_users(self, userids: Any, user_items: Any) -> None:
        """Set the whole history of each of these users, who may be new. No item's vector changes."""
        factors = self._serving.factors
        asked = AskedUsers.of(factors, userids, user_items)
        if asked.given is None or not asked.are_given.all():
            raise DataError("user_items must have a history for each of the users.")
        self._serve(updating.with_histories(factors, asked.reader.asked, asked.given))

    def partial_fit_items(self, itemids: Any, item_users: Any) -> None:
        """Set all the users of each of these items, which may be new, and train them. No other item changes."""
        factors = self._serving.factors
        names, is_one = asked_ids(itemids, item_axis(factors), "itemids")
        reader = HistoryReader(names, is_one, item_axis(factors), user_axis(factors), "item_users")
        owners, are_given = reader.read(item_users)
        if not are_given.all():
            raise DataError("item_users must have the users of each of the items.")
        self._serve(updating.with_owners(factors, names, owners, self._fixed, Watcher(show_progress=False)))

    def add_items(self, item_features: Any) -> None:
        """Give vectors to new items, from features like those that `fit` had."""
        factors = self._serving.factors
        features = Features.of(item_features, "item", factors.items, item_axis(factors).reading)
        self._serve(factors.grown(factors.users, factors.items, item_features=features).with_guesses(features))

    def recommend(
        self, userid: Any, user_items: Any = None, N: int = 10, filter_already_liked_items: bool = True,
        filter_items: Any = None, recalculate_user: bool = False, items: Any = None, *, user_features: Any = None,
    ) -> Found:  # fmt: skip
        """The ids and scores of the N best items for one user, or a row of them for each of several.

        `user_items` has the users' histories, by default those of `fit`. A user that the model has not seen is served
        from that and from any `user_features`, as all are with `recalculate_user`. One with neither gets what is
        popular. Nobody gets `filter_items`, and only `items` are listed. Both can be given for each user.
        """
        server = self._serving
        asked = AskedUsers.of(server.factors, userid, user_items, user_features)
        filters = Filters.for_users(asked.reader, filter_items, items)
        count = most_listed(checked_count(N, "N", least=0), filters, len(server.factors.items))
        best, repeats = Best.blank(len(asked.numbers), count), not filter_already_liked_items
        for part, own in asked.answers(server, count, filters, recalculates=bool(recalculate_user), repeats=repeats):
            best.numbers[part], best.scores[part] = own
        return named(server.factors.items, best, filters, is_one=asked.reader.is_one)

    def recommend_in_batches(
        self, N: int = 10, *, filter_already_liked_items: bool = True, filter_items: Any = None, items: Any = None
    ) -> Iterator[Batch]:
        """Every user's list, in bounded memory. A batch has some users' ids, and `recommend`'s two results for them.

        Unlike there, `items` may name some that the model does not know, and a list is never filled up.
        """
        server = self._serving
        asked, ids = AskedUsers.of(server.factors, server.factors.users.names, None), server.factors.items
        filters = Filters.for_users(asked.reader, filter_items, items, skips_unknown=True)
        count = most_listed(checked_count(N, "N", least=0), filters, len(ids))
        answers = asked.answers(server, count, filters, recalculates=False, repeats=not filter_already_liked_items)
        return ((asked.reader.asked[part], ids.names_of(best.numbers), best.scores) for part, best in answers)

    def neighbours_in_batches(self, N: int = 10, *, filter_items: Any = None, items: Any = None) -> Iterator[Batch]:
        """Like `recommend_in_batches`, with the N most similar others of every item."""
        server = self._serving
        filters, ids = (
            Filters.of(item_axis(server.factors), filter_items, items, skips_unknown=True),
            server.factors.items,
        )
        answers = server.neighbours(most_listed(checked_count(N, "N", least=0), filters, len(ids)), filters)
        return ((ids.names[part], ids.names_of(best.numbers), best.scores) for part, best in answers)

    def explain(
        self, userid: Any, user_items: Any = None, itemid: Any = None, user_weights: float | None = None, N: int = 10
    ) -> tuple[float, list[tuple[Any, float]], float]:
        """An item's score for a user, the N items of the history that add most to it, and `user_weights`.

        The history is that of `fit`, or `user_items`, which as in `implicit` may be the matrix of all users. The last
        result is the length of the user's summed vector, which the parts are divided by. It can be given back.
        """
        factors = self._serving.factors
        if itemid is None or not (item_axis(factors).is_one(itemid) and user_axis(factors).is_one(userid)):
            raise DataError("explain needs one userid and one itemid.")
        if sparse.issparse(user_items) and user_items.ndim == 2 and user_items.shape[0] > 1:
            user_items = sparse.csr_array(user_items)[
                Ids(np.arange(user_items.shape[0])).numbers_of(np.array([userid]), "user")
            ]
        asked = AskedUsers.of(factors, userid, user_items)
        history = asked.histories(factors, np.arange(1), recalculates=True)[0]
        (item,) = factors.items.numbers_of(asked_ids(itemid, item_axis(factors), "itemid")[0], "item")
        (summed,) = factors.summed(history, asked.features, threads=1)
        length = user_weights or max(float(np.linalg.norm(summed)), 1e-30)
        strengths = history.strengths(factors.usual_weight, factors.recency)
        parts = strengths * (factors.inputs[history.items] @ factors.outputs[item]) / length
        order = np.argsort(-parts, kind="stable")[: checked_count(N, "N", least=0)]
        reasons = zip(factors.items.names[history.items[order]].tolist(), parts[order].tolist(), strict=True)
        return float(summed @ factors.outputs[item]) / length, list(reasons), length

    def similar_items(
        self, itemid: Any, N: int = 10, recalculate_item: bool = False, item_users: Any = None,
        filter_items: Any = None, items: Any = None,
    ) -> Found:  # fmt: skip
        """The items that suit the same users, starting with the item. `recalculate_item` takes it from its users."""
        server = self._serving
        factors, axis = server.factors, item_axis(server.factors)
        names, is_one = asked_ids(itemid, axis, "itemid")
        if not recalculate_item:
            queries = factors.profiles[factors.items.numbers_of(names, "item")]
        elif item_users is None:
            raise DataError("recalculate_item needs item_users.")
        else:
            owners = HistoryReader(names, is_one, axis, user_axis(factors), "item_users").read(item_users).histories
            queries = factors.profiles_of((owners.matrix(len(factors.users)) > 0) @ server.user_vectors)
        filters = Filters.of(axis, filter_items, items)
        count = most_listed(checked_count(N, "N", least=0), filters, len(factors.items))
        best = server.similar("profiles", queries, factors.items.find(names), count, filters)
        return named(factors.items, best, filters, is_one=is_one)

    def similar_users(self, userid: Any, N: int = 10, filter_users: Any = None, users: Any = None) -> Found:
        """The nearest users, starting with the user."""
        server = self._serving
        axis = user_axis(server.factors)
        names, is_one = asked_ids(userid, axis, "userid")
        numbers, filters = axis.ids.numbers_of(names, "user"), Filters.of(axis, filter_users, users)
        count = most_listed(checked_count(N, "N", least=0), filters, len(axis.ids))
        best = server.similar("users", server.user_vectors[numbers], numbers, count, filters)
        return named(axis.ids, best, filters, is_one=is_one)

    def evaluate(
        self, held_out: Any, k: int = 20, *, filter_already_liked_items: bool = True, **names: Any
    ) -> dict[str, float]:
        """Recall, NDCG, hit rate and MRR at k, also for the popular list, and the share of the items that are listed.

        They are means over the users of `held_out`, which has a form and keywords of `fit`. Each user's history is that
        of `fit`. A held-out item that the model does not know counts as missed. One that is also in the history is left
        out, and counted in `already_seen`, unless such items are not filtered.
        """
        server, k = self._serving, checked_count(k, "k", least=1)
        factors = server.factors
        reading = factors.columns.recalled_by(TableReading.of(names, "evaluate"))
        truth = Interactions.of(held_out, reading, factors.users, with_times=False)
        if sparse.issparse(held_out):
            factors.users.require_within(len(truth.users), "user", "rows of held_out")
            factors.items.require_within(len(truth.items), "item", "columns of held_out", np.arange(factors.used_items))
        return evaluated(server, truth, k, repeats=not filter_already_liked_items)

    def save(self, fileobj_or_path: Any) -> None:
        """Write an `.npz` file. As in `implicit`, a path without that ending gets it."""
        if not isinstance(fileobj_or_path, str | os.PathLike):
            return storage.write(fileobj_or_path, self._state())
        path = storage.with_ending(fileobj_or_path)
        atomic.check_output(path)
        with atomic.replacing(path) as file:
            storage.write(file, self._state())

    @classmethod
    def load(cls, fileobj_or_path: Any, *, device: str | None = None, thread: int | None = None) -> Self:
        """Open what `save` wrote, and verify it. `device` and `thread` are not stored."""
        is_path = isinstance(fileobj_or_path, str | os.PathLike)
        fixed, factors = storage.read(storage.with_ending(fileobj_or_path) if is_path else fileobj_or_path)
        model = cls(**fixed, device=device, thread=thread)
        model._serve(factors)
        return model


def _features(
    of_users: Any, of_items: Any, users: Ids, items: Ids, columns: Columns
) -> tuple[Features | None, Features | None]:
    reading = columns.recalled_by(TableReading())
    return (
        None if of_users is None else Features.of(of_users, "user", users, reading),
        None if of_items is None else Features.of(of_items, "item", items, reading),
    )
