"""The record of a training run."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Epoch:
    """What one epoch came to. An error is the mean, over batches, of a batch's summed loss."""

    __module__ = "embedgpu"  # Pickles name the public path.
    index: int
    train_error: float
    validation_error: float | None


@dataclass(kw_only=True)
class Position:
    """How far a run has come."""

    tiles: int  # In an epoch.
    tile: int = 0  # The next one.
    epoch_loss: float = 0.0  # So far.
    best_validation: float = sys.float_info.max
    worse_epochs: int = 0


@dataclass(frozen=True)
class Coverage:
    """How much of the training data the starting model knew."""

    __module__ = "embedgpu"  # Pickles name the public path.
    known_symbols: int  # Distinct words and labels of the data that it had,
    added_symbols: int  # that were added to it,
    ignored_symbols: int  # and that were left out.
    known_token_share: float
