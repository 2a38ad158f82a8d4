"""Which items or users a query must not get, and which alone it may get: for the whole batch, or for each user."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.recommend.arguments import Axis, HistoryReader, is_table, listed_ids
from embedgpu.recommend.catalogue import NOTHING
from embedgpu.recommend.events import opened
from embedgpu.recommend.histories import Histories
from embedgpu.tabular.rows import is_collection, is_pandas

log = logging.getLogger("embedgpu.data")


def _is_by_user(given: Any, reader: HistoryReader) -> bool:
    items = reader.owned
    if given is None:
        return False
    if sparse.issparse(given):
        return given.ndim == 2 and given.shape[0] > 1
    if is_table(given, items):
        with opened(given, items.reading) as source:
            return source.has("user")
    if isinstance(given, Mapping):
        return any(map(is_collection, given.values()))
    if isinstance(given, np.ndarray) and given.ndim == 2:
        return len(given) == len(reader.asked) > 1 and given.shape[1] > 1
    if isinstance(given, list | tuple) or is_pandas(given, 1):
        return not reader.is_one and not items.is_one(given) and len(given) > 0 and not any(map(items.is_one, given))
    return False


class Filters(NamedTuple):
    banned: np.ndarray = NOTHING  # Numbers, for the whole batch.
    allowed: np.ndarray | None = None
    own_banned: Histories | None = None  # For each query.
    own_allowed: Histories | None = None

    @classmethod
    def of(cls, axis: Axis, banned: Any, allowed: Any, *, skips_unknown: bool = False) -> "Filters":
        """For the whole batch. An unknown id among the allowed is an error, unless it `skips_unknown` ones."""
        filters, role = cls(), axis.role
        if banned is not None:
            filters = filters._replace(banned=axis.ids.find(listed_ids(banned, axis, f"filter_{role}s")))
        if allowed is not None:
            names = listed_ids(allowed, axis, f"{role}s")
            are_known = axis.ids.find(names) >= 0
            if skips_unknown and are_known.any() and not are_known.all():
                log.warning(f"the model does not know {(~are_known).sum():,} of the {len(names):,} allowed {role}s")
                names = names[are_known]
            filters = filters._replace(allowed=axis.ids.numbers_of(names, role))
        return filters

    @classmethod
    def for_users(cls, reader: HistoryReader, banned: Any, allowed: Any, *, skips_unknown: bool = False) -> "Filters":
        """Each of the two may also have the form of a history for each of the users that `reader` is about."""
        own: dict[str, Any] = {}
        if _is_by_user(banned, reader):
            own["own_banned"], banned = reader._replace(name="filter_items").read(banned).histories, None
        if _is_by_user(allowed, reader):
            own["own_allowed"], allowed = reader._replace(name="items").read(allowed).histories, None
        return cls.of(reader.owned, banned, allowed, skips_unknown=skips_unknown)._replace(**own)

    def take(self, queries: np.ndarray) -> "Filters":
        return self._replace(
            own_banned=self.own_banned and self.own_banned.take(queries),
            own_allowed=self.own_allowed and self.own_allowed.take(queries),
        )

    def also_banning(self, histories: Histories) -> "Filters":
        return self._replace(own_banned=self.own_banned.followed_by(histories) if self.own_banned else histories)

    def passes(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For pairs of a query and an item."""
        passes = ~np.isin(items, self.banned)
        if self.allowed is not None:
            passes &= np.isin(items, self.allowed)
        if self.own_banned:
            passes &= ~self.own_banned.holds(queries, items)
        if self.own_allowed:
            passes &= self.own_allowed.holds(queries, items)
        return passes
