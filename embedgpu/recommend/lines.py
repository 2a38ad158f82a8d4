"""Histories as the arrays that a device trains on."""

from typing import Any

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import below, draw
from embedgpu.core.corpus import Corpus
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.recommend.histories import Histories

LONGEST_LINE = 512  # Items. A GPU gives a line to one subwarp, which the whole wave would wait for.


def training_lines(
    histories: Histories, usual_weight: float, user_features: Any, user_weights: np.ndarray | None = None, *,
    first_item: int, seed: int,
) -> Corpus:  # fmt: skip
    """A line for each user with something to predict from, or several for a long history.

    `user_features` is a CSR matrix with a row for each user. Its columns are words, and the items' rows follow them.
    """
    liked = histories.liked()
    words = np.diff(user_features.indptr)
    sizes = np.where(liked.sizes + (words > 0) > 1, liked.sizes, 0)
    parts = -(-sizes // LONGEST_LINE)
    owners = np.repeat(np.arange(liked.users), parts)
    places = expand_ranges(np.zeros_like(parts), parts)
    lengths = (places + 1) * sizes[owners] // parts[owners] - places * sizes[owners] // parts[owners]
    line_starts, token_count = offsets_of(1 + lengths), int(lengths.sum() + words[owners].sum())
    corpus = Corpus(
        tokens=np.empty(token_count, np.int32),
        weights=np.empty(token_count, np.float32),
        bag_starts=np.zeros(line_starts[-1] + 1, np.int64),
        line_starts=line_starts,
        line_weights=np.empty(0, np.float32) if user_weights is None else user_weights[owners].astype(np.float32),
    )
    features = Histories.of_matrix(user_features)
    order = np.empty(sizes.max(initial=0), np.int64)
    _fill(
        liked._replace(weights=liked.strengths(usual_weight)),
        features,
        owners,
        first_item,
        np.uint64(seed),
        order,
        corpus,
    )
    return corpus._replace(weights=np.empty(0, np.float32)) if (corpus.weights == 1).all() else corpus


@compiled
def _fill(
    histories: Histories, features: Histories, owners: np.ndarray, first_item: int, seed: np.uint64, order: np.ndarray,
    out: Corpus,
) -> None:  # fmt: skip
    """The entries of one moment are shuffled, since their order would be learned, and often only follows their ids."""
    token = taken = 0
    for line in range(len(owners)):
        user, bag = owners[line], out.line_starts[line]
        if line == 0 or owners[line - 1] != user:
            first, tied, taken = histories.starts[user], 0, 0
            for place in range(histories.starts[user + 1] - first):
                if histories.moments[first + place] != histories.moments[first + tied]:
                    tied = place
                other = tied + below(draw(seed, first + place), place - tied + 1)
                order[place] = order[other]
                order[other] = first + place
        for feature in range(features.starts[user], features.starts[user + 1]):
            out.tokens[token], out.weights[token] = features.items[feature], features.weights[feature]
            token += 1
        out.bag_starts[bag + 1] = token
        for item_bag in range(bag + 1, out.line_starts[line + 1]):
            entry = order[taken]
            out.tokens[token], out.weights[token] = first_item + histories.items[entry], histories.weights[entry]
            token, taken = token + 1, taken + 1
            out.bag_starts[item_bag + 1] = token
