"""Settings that train a good recommender on users' histories, without tuning."""

from typing import Any

import numpy as np

_EXAMPLES = 12_000_000  # A run draws about so many, within the bounds on its epochs.
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 20
_SHARPNESS_PER_NAT = 1.35


def settings_for_histories(counts: np.ndarray) -> dict[str, Any]:
    """`counts` says how many histories hold each item.

    Cosines differ by 2 at most. So the more items a softmax must tell apart, the lower is its temperature.
    """
    shares = counts[counts > 0] / counts.sum()
    entropy = max(4, -float(shares @ np.log(shares)))
    return {
        "loss": "softmax",
        "popularity": True,
        "every_item": True,
        "share_emb": False,
        "dim": 256,
        "neg_search_limit": 64,
        "batch_size": 32,
        "lr": 0.1,
        "temperature": round(1 / (_SHARPNESS_PER_NAT * entropy), 3),
        "epoch": int(np.clip(_EXAMPLES // counts.sum(), _FEWEST_EPOCHS, _MOST_EPOCHS)),
    }
