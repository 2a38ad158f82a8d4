"""The record of a training run."""

import sys
from dataclasses import dataclass, field
from typing import Any

from embedgpu.core.placeholders import command_without_paths, keywords_without_paths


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


@dataclass(frozen=True)
class Agreement:
    """How a distilled model compares with its teacher, on texts that it was not trained on."""

    __module__ = "embedgpu"  # Pickles name the public path.
    texts: int
    cosine: float  # The mean, between a text's two vectors.
    neighbours: float  # The share of the teacher's 10 nearest texts that are also among the student's.
    is_centred: bool  # The direction that all the teacher's vectors share was taken out, also for `cosine`.

    def __str__(self) -> str:
        centred = ", apart from the direction that all its vectors share" if self.is_centred else ""
        return (
            f"on {self.texts:,} held-out texts, the mean cosine with the teacher is {self.cosine:.3f}{centred}, and "
            f"{self.neighbours:.1%} of their nearest neighbours are the same"
        )


@dataclass(frozen=True)
class Trial:
    """One model that `tune` trained and scored."""

    __module__ = "embedgpu"  # Pickles name the public path.
    keywords: dict[str, Any]
    score: float | None  # None if it diverged, ran out of memory, or was stopped early.
    seconds: float

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"keywords": keywords_without_paths(self.keywords)}


@dataclass(frozen=True)
class Tuning:
    """How `tune` found a model. In a pickle, placeholders stand for the user's paths."""

    __module__ = "embedgpu"  # Pickles name the public path.
    metric: str
    score: float | None  # Of the best trial. None if there was time only for one run on all the data.
    keywords: dict[str, Any]  # With these, `train` or `supervised` makes the model.
    command: str
    trials: tuple[Trial, ...] = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        keywords, command = keywords_without_paths(self.keywords), command_without_paths(self.command)
        return vars(self) | {"keywords": keywords, "command": command}
