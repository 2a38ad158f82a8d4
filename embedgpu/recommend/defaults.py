"""The settings that a search starts from. They follow from the size of the data, and never from a clock."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from embedgpu.planning.defaults import settings_for_histories
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.learning import SPLITS_PER_EPOCH

_FIRST_STEP = 0.9  # The length of Adagrad's first step on a row. An input's is capped at 1.
_LEAST_DIM, _LARGEST_TABLE = 128, 8e7  # Numbers. The dim is halved until a table has no more.
_POPULARITY_BIAS = 0.2  # In temperatures, without an order.
_SCORES_IN_A_RUN, _SCORES_PER_INTERACTION = 4e11, 5e3  # What a GPU affords: the larger of the two.
_KEYS_PER_ITEM_OF_A_HISTORY = 40  # On the CPU, the products then cost a few times as much as the rows.


class _Effort(NamedTuple):
    """How long a device trains one kind of model."""

    interactions: float  # That the epochs of a run go through,
    fewest_epochs: int  # within these bounds.
    most_epochs: int
    waves_per_pass: int  # At least, unless they would be tiny.
    largest_batch: int
    dim: int


# By whether it is a GPU, and whether the histories have an order.
_EFFORTS = {
    (False, False): _Effort(1.1e7, 6, 16, waves_per_pass=4, largest_batch=384, dim=128),
    (False, True): _Effort(8e6, 2, 6, waves_per_pass=32, largest_batch=384, dim=128),
    (True, False): _Effort(8e8, 6, 32, waves_per_pass=8, largest_batch=8192, dim=512),
    (True, True): _Effort(1e8, 1, 8, waves_per_pass=32, largest_batch=16384, dim=256),
}


class Size(NamedTuple):
    counts: np.ndarray  # For each item, its users.
    users: int  # That have any.

    @classmethod
    def of(cls, histories: Histories, counts: np.ndarray) -> "Size":
        return cls(counts, max(1, int(np.count_nonzero(histories.sizes))))

    @property
    def interactions(self) -> int:
        return int(self.counts.sum())

    @property
    def temperature(self) -> float:
        """The more items a softmax must tell apart, the lower it is, since cosines differ by 2 at most."""
        shares = self.counts[self.counts > 0] / self.interactions
        entropy = -float(shares @ np.log(shares))
        return round(1 / max(5, 1.55 * (entropy - 3)), 3)

    def keywords(self, fixed: Mapping[str, Any], recency: float, *, on_gpu: bool) -> dict[str, Any]:
        """For one run without a search. `fixed` has the user's own, which win."""
        if fixed.get("loss") == "hinge":
            of_pairs = settings_for_histories(self.counts, on_gpu, fixed)
            names = "dim", "lr", "epoch", "neg_search_limit", "batch_size"
            return {name: of_pairs[name] for name in names} | {"popularity_bias": 0.0} | dict(fixed)
        effort, items = _EFFORTS[on_gpu, recency > 0], int(np.count_nonzero(self.counts))
        examples = self.interactions if recency else self.users
        epochs = int(np.clip(effort.interactions // self.interactions, effort.fewest_epochs, effort.most_epochs))
        if fixed.get("loss") == "fullSoftmax":
            keys: float = items
        elif on_gpu:
            examples_in_run = examples * epochs * (1 if recency else SPLITS_PER_EPOCH)
            keys = max(2048, max(_SCORES_IN_A_RUN, _SCORES_PER_INTERACTION * self.interactions) / examples_in_run)
        else:
            keys = np.clip(_KEYS_PER_ITEM_OF_A_HISTORY * self.interactions / examples, 512, 4096)
        dim = effort.dim
        while dim > _LEAST_DIM and dim * items > _LARGEST_TABLE:
            dim //= 2
        dim = fixed.get("dim", dim)
        return {
            "loss": "softmax",
            "dim": dim,
            "epoch": epochs,
            "lr": round(_FIRST_STEP / math.sqrt(dim), 4),
            "temperature": self.temperature,
            "neg_search_limit": int(min(keys, items)),
            "batch_size": int(np.clip(examples // effort.waves_per_pass, 24, effort.largest_batch)),
            "recency": recency,
            "popularity_bias": 0.0 if recency else round(_POPULARITY_BIAS * self.temperature, 3),
        } | dict(fixed)
