"""Settings that train a good recommender on users' histories, without tuning."""

import math
from typing import Any

import numpy as np

_EXAMPLES_IN_A_RUN = 8_000_000  # Within the bounds on its epochs.
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 20
_FEWEST_NEGATIVES, _MOST_NEGATIVES = 64, 256
_ITEMS_PER_NEGATIVE = 64
_SHARPNESS_PER_NAT = 1.35


def settings_for_histories(counts: np.ndarray) -> dict[str, Any]:
    """`counts` says how many histories hold each item.

    The more items a softmax must tell apart, the more negatives it needs. It also needs a lower temperature, since
    cosines differ by 2 at most.
    """
    shares = counts[counts > 0] / counts.sum()
    entropy = max(4, -float(shares @ np.log(shares)))
    negatives = 2 ** round(math.log2(math.exp(entropy) / _ITEMS_PER_NEGATIVE))
    return {
        "loss": "softmax",
        "popularity": True,
        "every_item": True,
        "share_emb": False,
        "dim": 256,
        "neg_search_limit": int(np.clip(negatives, _FEWEST_NEGATIVES, _MOST_NEGATIVES)),
        "batch_size": 32,
        "lr": 0.05,
        "temperature": round(1 / (_SHARPNESS_PER_NAT * entropy), 3),
        "epoch": int(np.clip(_EXAMPLES_IN_A_RUN // counts.sum(), _FEWEST_EPOCHS, _MOST_EPOCHS)),
    }
