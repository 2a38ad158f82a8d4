"""Repeat purchases: how likely a user is to come back to an item, on the scale of the scores of new ones."""

import math
from typing import NamedTuple

import numpy as np

from embedgpu.recommend.catalogue import Best
from embedgpu.recommend.histories import Histories

LEAST_SHARE = 0.02  # Of the rows. With fewer returns, the data has no repeat purchases to speak of.
_PRIOR_OWNERS = 5  # An item's rate starts as that of all items, and counts as if it came from so many users.
_SAMPLED_ITEMS = 512


class Repeats(NamedTuple):
    """A user's next row is an old item with the chance (returns to it + the item's rate) / all the user's rows.

    That is Good and Turing's estimate, but for the rate. Milk has a high one, and a fridge has none.
    """

    share: float  # Of all rows, those that are returns.
    rates: np.ndarray  # For each item, the share of its users who came back to it.

    @classmethod
    def of(cls, histories: Histories, counts: np.ndarray) -> "Repeats | None":
        """`counts` are each item's users."""
        returns = int(histories.repeats.sum(dtype=np.int64))
        share = returns / max(1, returns + len(histories.items))
        if share < LEAST_SHARE:
            return None
        loyal = np.bincount(histories.items[histories.repeats > 0], minlength=len(counts))
        return cls(share, (loyal + _PRIOR_OWNERS * loyal.sum() / counts.sum()) / (counts + _PRIOR_OWNERS))

    def scores(
        self, liked: Histories, queries: np.ndarray, best_new: Best, outputs: np.ndarray, temperature: float
    ) -> np.ndarray:
        """For each entry, the score that a new item would have if it were as likely.

        The softmax over the new items is summed over each query's best, and estimated from a sample of the rest.
        """
        owners = liked.owners
        chances = liked.repeats + self.rates[liked.items]
        chances /= np.bincount(owners, liked.repeats + 1)[owners]
        chances_of_new = (1 - np.bincount(owners, chances)[owners]).clip(1e-6)
        step = max(1, len(outputs) // _SAMPLED_ITEMS)
        least_listed = best_new.scores.min(axis=1, keepdims=True, initial=1, where=best_new.numbers >= 0)
        others = np.minimum(queries @ outputs[::step].T, least_listed) / temperature + math.log(step)
        logits = np.hstack([others, best_new.scores.clip(-9) / temperature])
        largest = logits.max(axis=1)  # SciPy's logsumexp takes four times as long.
        log_masses = largest + np.log(np.exp(logits - largest[:, None]).sum(axis=1))
        return (temperature * (np.log(chances / chances_of_new) + log_masses[owners])).astype(np.float32)
