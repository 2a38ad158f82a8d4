"""Choosing a graph's settings on held-out triples, one at a time, for as long as the time allows.

The weights of the losses and the rate come first, in short and narrow runs. Then the dim and the epochs grow while that
helps, and last the weights are tried again in finer steps.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from embedgpu.graph.pace import Keywords
from embedgpu.graph.sizing import MOST_EPOCHS, Sizing

CHOSEN = "regularization", "relation_weight", "lr", "dim", "epoch"


class _Range(NamedTuple):
    factor: float  # From one value to the next.
    least: float
    most: float


# Without some weight, the scores of different relations could not be compared. Short trials would favour a
# higher rate than long and wide runs bear.
_RANGES = {"regularization": _Range(2, 5e-4, 0.35), "relation_weight": _Range(4, 0.05, 16), "lr": _Range(2, 0.03, 0.3)}


class Trial(NamedTuple):
    keywords: Keywords
    gains: np.ndarray  # The reciprocal rank of each held-out question.

    def lead_over(self, other: "Trial") -> float:
        """In standard errors."""
        differences = self.gains - other.gains
        return float(differences.mean() * np.sqrt(len(differences)) / max(1e-9, differences.std()))


class Search:
    def __init__(
        self, first: Trial, attempt: Callable[[Keywords], Trial | None], sizing: Sizing, fixed: Mapping[str, Any]
    ) -> None:
        """`attempt` gives None if there is no time for that trial."""
        self.best, self.may_grow = first, {"dim", "epoch"}
        self._attempt, self._sizing, self._fixed = attempt, sizing, fixed
        self._trials = [first]

    def _trial(self, keywords: Keywords) -> Trial | None:
        trial = next((each for each in self._trials if each.keywords == keywords), None) or self._attempt(keywords)
        self._trials += [trial] if trial else []
        return trial

    def _climb(self, steps: Iterable[Keywords], least_lead: float) -> bool:
        """Take the steps for as long as each is better. Returns whether one was tried and was not."""
        for keywords in steps:
            trial = self._trial(keywords)
            if trial is None:
                return False
            if trial.lead_over(self.best) <= least_lead:
                return True
            self.best = trial
        return False

    def _vary(self, name: str, power: float) -> None:
        """Up, or else down, by the range's factor to this power."""
        start, (factor, least, most) = self.best.keywords, _RANGES[name]
        for direction in (power, -power) if name not in self._fixed and start[name] else ():
            values = [float(f"{start[name] * factor ** (direction * step):.2g}") for step in range(1, 16)]
            self._climb((start | {name: value} for value in values if least <= value <= most), least_lead=0.5)
            if self.best.keywords is not start:
                break

    def _widen(self) -> None:
        start = self.best.keywords
        wider = [dim for dim in self._sizing.dims if dim > start["dim"]][::-2][::-1]  # A doubling shows too little.
        # Under N3 a wider model is seldom worse, so it need not show a gain.
        if self._climb((self._sizing.with_dim(start, dim) for dim in wider), least_lead=-0.5):
            self.may_grow.discard("dim")

    def _lengthen(self, doublings: int) -> bool:
        """Returns whether a longer run was no better."""
        start, most = self.best.keywords, self._fixed.get("epoch", MOST_EPOCHS)
        longer = [start | {"epoch": start["epoch"] << step} for step in range(1, doublings + 1)]
        return self._climb((each for each in longer if each["epoch"] <= most), least_lead=0)

    def run(self) -> None:
        for name in _RANGES:
            self._vary(name, power=1)
        self._vary("regularization", power=0.5)
        self._widen()
        self._lengthen(doublings=1)
        self._vary("relation_weight", power=1)  # It slows the start of a run, and pays only later.
        if self._lengthen(doublings=MOST_EPOCHS.bit_length()):
            self.may_grow.discard("epoch")
        for name in _RANGES:
            self._vary(name, power=0.5)
