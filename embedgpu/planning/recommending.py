"""Settings that train a good recommender on users' histories, without tuning."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_EXAMPLES_IN_A_RUN = 8_000_000  # Within the bounds on its epochs.
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 20
_FEWEST_NEGATIVES, _MOST_NEGATIVES = 64, 256
_ITEMS_PER_NEGATIVE = 64
_MOST_SCORES = 2e12  # In a run with a full softmax: about a minute on an H100.
_SHARPNESS_PER_NAT = {"softmax": 1.35, "fullSoftmax": 1.1}


def settings_for_histories(counts: np.ndarray, on_gpu: bool, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """`counts` says how many histories hold each item, and `fixed` has the user's own keywords.

    Scoring every item gives the best model, and a GPU can afford that for all but the largest catalogues. Otherwise,
    the more items a softmax must tell apart, the more negatives it needs. Either way it then needs a lower temperature,
    since cosines differ by 2 at most.
    """
    shares = counts[counts > 0] / counts.sum()
    entropy = max(4, -float(shares @ np.log(shares)))
    negatives = 2 ** round(math.log2(math.exp(entropy) / _ITEMS_PER_NEGATIVE))
    epochs = int(np.clip(_EXAMPLES_IN_A_RUN // counts.sum(), _FEWEST_EPOCHS, _MOST_EPOCHS))
    asks_for_draws = fixed.keys() & {"neg_search_limit", "batch_size", "popularity"}
    is_affordable = on_gpu and epochs * float(counts.sum()) * len(shares) <= _MOST_SCORES
    is_full = fixed["loss"] == "fullSoftmax" if "loss" in fixed else is_affordable and not asks_for_draws
    loss = "fullSoftmax" if is_full else "softmax"
    draws = {
        "popularity": True,
        "neg_search_limit": int(np.clip(negatives, _FEWEST_NEGATIVES, _MOST_NEGATIVES)),
        "batch_size": 32,
    }
    return ({} if is_full else draws) | {
        "loss": loss,
        "every_item": True,
        "share_emb": False,
        "dim": 512 if is_full and on_gpu else 256,
        "lr": 0.05,
        "temperature": round(1 / (_SHARPNESS_PER_NAT[loss] * entropy), 3),
        "epoch": epochs,
    }
