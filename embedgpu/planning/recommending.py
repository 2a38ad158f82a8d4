"""Settings that train a good recommender on users' histories, without tuning."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_EXAMPLES_IN_A_RUN = 8_000_000  # Within the bounds on its epochs.
_FEWEST_EPOCHS = 3
_MOST_EPOCHS = {"softmax": 20, "fullSoftmax": 5}  # Scoring every item, a model soon learns the histories by heart.
_RATE = 0.05
# A GPU's examples in flight miss one another's steps, so it runs this many times the epochs at a rate as much lower.
_GPU_STRETCH = 4
_FEWEST_NEGATIVES, _MOST_NEGATIVES = 64, 256
_ITEMS_PER_NEGATIVE = 64
_MOST_SCORES = 2e12  # In a run with a full softmax: about a minute on an H200.
_SHARPNESS_PER_NAT = {"softmax": 1.35, "fullSoftmax": 1.1}


def _epochs(loss: str, examples: int, stretch: int = 1) -> int:
    return int(np.clip(stretch * _EXAMPLES_IN_A_RUN // examples, _FEWEST_EPOCHS, stretch * _MOST_EPOCHS[loss]))


def settings_for_histories(counts: np.ndarray, on_gpu: bool, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """`counts` says how many histories hold each item, and `fixed` has the user's own keywords.

    The more items a softmax must tell apart, the more negatives it needs. Where even the most are few, a GPU scores
    every item, if it can afford to. More items also need a lower temperature, since cosines differ by 2 at most.
    """
    examples = int(counts.sum())
    shares = counts[counts > 0] / examples
    entropy = max(4, -float(shares @ np.log(shares)))
    needed = 2 ** round(math.log2(math.exp(entropy) / _ITEMS_PER_NEGATIVE))
    negatives, is_large = int(np.clip(needed, _FEWEST_NEGATIVES, _MOST_NEGATIVES)), needed >= _MOST_NEGATIVES
    draws = {"popularity": True, "neg_search_limit": negatives, "batch_size": 32}
    pays = on_gpu and is_large and _epochs("fullSoftmax", examples) * examples * len(shares) <= _MOST_SCORES
    is_full = fixed["loss"] == "fullSoftmax" if "loss" in fixed else pays and not fixed.keys() & draws.keys()
    loss = "fullSoftmax" if is_full else "softmax"
    epochs = _epochs(loss, examples, _GPU_STRETCH if on_gpu and not is_full and "epoch" not in fixed else 1)
    return ({} if is_full else draws) | {
        "loss": loss,
        "every_item": True,
        "share_emb": False,
        "dim": 512 if on_gpu and (is_full or not is_large) else 256,  # With the most negatives, 512 overfills a tile.
        "lr": round(_RATE * _epochs(loss, examples) / epochs, 4),
        "temperature": round(1 / (_SHARPNESS_PER_NAT[loss] * entropy), 3),
        "epoch": epochs,
    }
