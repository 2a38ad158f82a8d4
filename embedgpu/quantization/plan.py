"""What quantising is to do to a model: which rows stay, and how coarsely they are coded."""

from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.tables import Side
from embedgpu.formats.names import Format

PLAIN = 0  # The run of a matrix that is not coded.
USUAL_RUN = 2


class Plan(NamedTuple):
    kept: np.ndarray  # In order, and numbered through the words and then the buckets.
    feature_run: int
    label_run: int
    sides: list[Side]  # Those whose features are kept.
    has_blank_row: bool  # As in `Pruning`.
    folds_into_words: bool  # A word's row makes up for what its character n-grams lose.
    keeps_scores: bool  # They stay so near that a calibration still holds.
    as_fasttext: bool  # It codes as fastText does.


def fits_ftz(settings: Settings) -> bool:
    return settings.traits.is_classifier and not Format.FASTTEXT.obstacle(settings)
