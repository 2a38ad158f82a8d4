"""Testing a model's lists, and the popular list, against held-out rows."""

import logging

import numpy as np

from embedgpu.errors import DataError
from embedgpu.evaluation.metrics import recalls_and_gains
from embedgpu.recommend.filters import Filters
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Interactions
from embedgpu.recommend.serving import Server, batches_of

log = logging.getLogger("embedgpu.data")
_METRICS = "recall", "ndcg", "hit_rate", "mrr"


def _sums(found: np.ndarray, wanted: Histories, k: int) -> np.ndarray:
    """Of each of `_METRICS` over some users. A wanted item that the model lacks has a number beyond its own."""
    hits = wanted.holds(np.repeat(np.arange(len(found)), found.shape[1]), found.ravel()).reshape(found.shape)
    has_hit = hits.any(axis=1)
    reciprocal_ranks = has_hit / (hits.argmax(axis=1) + 1)
    return np.array([*recalls_and_gains(hits, wanted.sizes, k), has_hit.sum(), reciprocal_ranks.sum()])


def evaluated(server: Server, truth: Interactions, k: int, *, repeats: bool) -> dict[str, float]:
    factors, wanted = server.factors, truth.histories().liked()
    users, items = factors.users.find(truth.users.names), factors.items.find(truth.items.names)[wanted.items]
    if not ((users[wanted.owners] >= 0) | (items >= 0)).any():
        raise DataError("There is nothing to evaluate: no held-out row has a user or an item that the model knows.")
    is_seen = np.zeros(len(items), bool) if repeats else factors.histories.holds(users[wanted.owners], items)
    if is_seen.all():
        raise DataError(
            "There is nothing to evaluate: every held-out item is in its user's history. "
            "Hold out rows that `fit` did not get, or give filter_already_liked_items=False."
        )
    wanted = wanted._replace(items=np.where(items < 0, len(factors.items), items).astype(np.int32)).only(~is_seen)
    tested, listed = np.flatnonzero(wanted.sizes), min(k, len(factors.items))
    ours, popular, is_shown = np.zeros(len(_METRICS)), np.zeros(len(_METRICS)), np.zeros(len(factors.items), bool)
    for part in batches_of(len(tested), listed):
        own, answers = users[tested[part]], wanted.take(tested[part])
        histories = factors.histories.take(own)
        found = server.recommend(histories, factors.features_of(own), histories, listed, Filters(), repeats=repeats)
        ours += _sums(found.numbers, answers, k)
        is_shown[found.numbers[found.numbers >= 0]] = True
        filters = Filters() if repeats else Filters(own_banned=histories)
        popular += _sums(server.popular(len(own), listed, filters).numbers, answers, k)
    result = dict(zip(_METRICS, (ours / len(tested)).tolist(), strict=True))
    result["coverage"] = float(is_shown.sum() / np.count_nonzero(factors.outputs.any(axis=1) | (factors.counts > 0)))
    result |= {f"popular_{name}": value for name, value in zip(_METRICS, (popular / len(tested)).tolist(), strict=True)}
    result["users"] = len(tested)
    if is_seen.any():
        log.warning(f"left out {is_seen.sum():,} of {len(is_seen):,} held-out items that their users already have")
        result["already_seen"] = int(is_seen.sum())
    return result
