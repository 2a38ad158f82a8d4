"""The record of a training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Epoch:
    """What one epoch came to. An error is the mean, over batches, of a batch's summed loss."""

    index: int
    train_error: float
    validation_error: float | None


@dataclass(frozen=True)
class Coverage:
    """How much of the training data the starting model knew."""

    known_symbols: int  # Distinct words and labels of the data that it had,
    added_symbols: int  # that were added to it,
    ignored_symbols: int  # and that were left out.
    known_token_share: float
