"""Histories as the arrays that a device trains on."""

from typing import Any

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.compiled.random import below, draw
from embedgpu.core.corpus import Corpus
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.recommend.histories import Histories
from embedgpu.system.threads import chunks, for_each

LONGEST_LINE = 512  # Items. A GPU gives a line to one subwarp, which the whole wave would wait for.
_USERS_AT_ONCE = 1 << 13


def training_lines(
    histories: Histories, usual_weight: float, user_features: Any, *, first_item: int, seed: int, threads: int = 1
) -> Corpus:
    """A line for each user with something to predict from, or several for a long history.

    `user_features` is a CSR matrix with a row for each user. Its columns are words, and the items' rows follow them.
    """
    liked, features = histories.liked(), Histories.of_matrix(user_features)
    has_weights = len(features.items) > 0 or (liked.weights != usual_weight).any()
    if has_weights:
        liked = liked._replace(weights=liked.strengths(usual_weight))
    sizes = np.where(liked.sizes + (features.sizes > 0) > 1, liked.sizes, 0)
    parts = -(-sizes // LONGEST_LINE)
    owners, places = np.repeat(np.arange(liked.users), parts), expand_ranges(np.zeros_like(parts), parts)
    lengths = (places + 1) * sizes[owners] // parts[owners] - places * sizes[owners] // parts[owners]
    first_lines, first_tokens = offsets_of(parts), offsets_of(lengths + features.sizes[owners])
    corpus = Corpus(
        tokens=np.empty(first_tokens[-1], np.int32),
        weights=np.empty(first_tokens[-1] if has_weights else 0, np.float32),
        bag_starts=np.zeros(len(lengths) + lengths.sum() + 1, np.int64),
        line_starts=offsets_of(1 + lengths),
        line_weights=np.empty(0, np.float32),
    )

    def fill(users: slice) -> None:
        order, token = np.empty(sizes[users].max(), np.int64), first_tokens[first_lines[users.start]]
        _fill(liked, features, users.start, users.stop, first_lines, token, first_item, np.uint64(seed), order, corpus)

    for_each(fill, list(chunks(liked.users, _USERS_AT_ONCE)), threads)
    return corpus


@inlined
def _shuffle_ties(histories: Histories, user: int, seed: np.uint64, order: np.ndarray) -> None:
    """The order of one moment's entries would be learned, and often it only follows their ids."""
    first, tied = histories.starts[user], 0
    for place in range(histories.starts[user + 1] - first):
        if histories.moments[first + place] != histories.moments[first + tied]:
            tied = place
        other = tied + below(draw(seed, first + place), place - tied + 1)
        order[place] = order[other]
        order[other] = first + place


@inlined
def _put(out: Corpus, token: int, row: int, weight: np.float32) -> int:
    out.tokens[token] = row
    if len(out.weights):
        out.weights[token] = weight
    return token + 1


@compiled
def _fill(
    histories: Histories, features: Histories, first_user: int, user_stop: int, first_lines: np.ndarray, token: int,
    first_item: int, seed: np.uint64, order: np.ndarray, out: Corpus,
) -> None:  # fmt: skip
    for user in range(first_user, user_stop):
        taken = 0
        if first_lines[user] < first_lines[user + 1]:
            _shuffle_ties(histories, user, seed, order)
        for line in range(first_lines[user], first_lines[user + 1]):
            for feature in range(features.starts[user], features.starts[user + 1]):
                token = _put(out, token, int(np.int64(features.items[feature])), features.weights[feature])
            out.bag_starts[out.line_starts[line] + 1] = token
            for bag in range(out.line_starts[line] + 1, out.line_starts[line + 1]):
                entry = order[taken]
                token = _put(out, token, first_item + histories.items[entry], histories.weights[entry])
                out.bag_starts[bag + 1] = token
                taken += 1
