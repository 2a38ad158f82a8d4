"""From a model's scores to probabilities that come true as often as they say. `evaluation.calibration` fits them."""

from typing import NamedTuple

import numpy as np

_FACTOR_COUNTS = {False: (2,), True: (4,)}  # By `is_multilabel`.


class Calibration(NamedTuple):
    """A label's logit is a weighted sum of terms, of which its score is the first, plus its offset."""

    factors: np.ndarray
    priors: np.ndarray  # Each label's share of the texts.
    offsets: np.ndarray
    is_multilabel: bool  # Each label then has a probability of its own. Otherwise a text's add up to 1.

    def is_valid_for(self, label_count: int) -> bool:
        return bool(
            len(self.factors) in _FACTOR_COUNTS[self.is_multilabel]
            and len(self.priors) == len(self.offsets) == label_count > 0
            and np.isfinite(np.concatenate([self.factors, self.offsets])).all()
            and self.factors[0] > 0
            and ((self.priors >= 0) & (self.priors <= 1)).all()
        )
