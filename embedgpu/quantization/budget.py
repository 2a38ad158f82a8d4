"""Spending a number of bytes on a model so that its scores change least. It needs no data.

More rows mean coarser codes. Both ways to lose are measured on one scale, the share of the rows' worth that is lost,
and independent errors add up as squares.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embedgpu.config.fasttext import QuantizeOptions
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES
from embedgpu.errors import ResourceError
from embedgpu.formats import codes, tensors
from embedgpu.quantization import worth
from embedgpu.quantization.plan import PLAIN, USUAL_RUN, Plan, fits_ftz
from embedgpu.quantization.pruning import with_longest_description

USUAL_SIZE = 4_900_000
_RUNS = USUAL_RUN, 3, 4, 6, 8, 16
_MOST_ERROR = 0.25  # About one label in twenty then changes, and nearly all of those were in doubt.
_SMALL_ERROR = 0.1  # For a model that the usual size cannot hold.
# Relative noise in every row moves the scores about as far as losing this many times as large a share of the worth.
_ERROR_PER_NOISE = 0.6
_LEFT_BY_FOLDING = 0.5  # The share of that error which is left when words make up for their character n-grams.
_WORD_BYTES = 16  # Its count and its place in the dictionary.


def _coding_error(run: int) -> float:
    """With b bits for each number, the noise is 2^-b of a normal row's length."""
    return 0.0 if run == PLAIN else _ERROR_PER_NOISE * 2 ** (-8 / run)


class _Coding(NamedTuple):
    """One choice of runs, with the outcome of keeping each number of rows, from one on."""

    feature_run: int
    label_run: int
    order: np.ndarray  # The rows, with the most worth for their bytes first.
    sizes: np.ndarray
    errors: np.ndarray


class _Choice(NamedTuple):
    coding: _Coding
    last: int  # The place in its `order` of the last row that is kept.

    @property
    def error(self) -> float:
        return float(self.coding.errors[self.last])

    @property
    def size(self) -> int:
        return int(self.coding.sizes[self.last])


class _Planner:
    def __init__(self, model: ModelData, options: QuantizeOptions) -> None:
        self._model, self._options, self._regions = model, options, model.tables.regions
        self._dim, self.sides = model.settings.dim, worth.sides_with_features(model)
        self._worths = worth.worths_of(model, self.sides)
        # Only then is a word always the same sum of rows.
        self.folds_into_words = model.settings.maxn > 0 and not model.settings.log_counts
        self._rows = np.arange(len(self._worths))
        # Between two texts, even a random row matches an n-gram with itself.
        if options.cutoff != 0 and not model.settings.label_doc:
            self._rows = np.flatnonzero(~worth.untouched_rows(model))
        self._overhead = tensors.most_bytes_beside_rows(with_longest_description(model))

    @property
    def dropped_noise(self) -> float:
        """An untouched row's worth beside a trained one's. The scores of texts with new n-grams lose so much noise."""
        untouched = np.delete(self._worths, self._rows)
        if not (untouched.any() and self._worths[self._rows].any()):
            return 0.0
        return float(untouched.mean() / self._worths[self._rows].mean())

    def _is_worth_coding(self, rows: int, run: int) -> bool:
        """The centroids of a few rows would be larger than these."""
        return codes.matrix_bytes(rows, self._dim, run) < codes.matrix_bytes(rows, self._dim, PLAIN)

    def _feature_runs(self, has_size: bool) -> list[int]:
        runs = [self._options.dsub] if self._options.dsub else list(_RUNS) if has_size else [USUAL_RUN]
        if fits_ftz(self._model.settings):
            return runs
        rows = min(len(self._rows), self._options.cutoff) if self._options.cutoff > 0 else len(self._rows)
        if not self._is_worth_coding(rows, runs[0]):
            return [PLAIN]
        return [*runs, PLAIN] if has_size and not self._options.dsub else runs

    def _label_runs(self, has_size: bool) -> list[int]:
        """Where labels are inputs, they are coded as features are. Otherwise they are plain unless room is short."""
        are_inputs = not self._model.settings.mode.words_are_input
        runs = list(_RUNS) if has_size else [USUAL_RUN]
        if are_inputs and self._options.dsub:
            runs = [self._options.dsub]
        if self._options.qout:
            return runs
        if self._regions.labels < CODES or not self._is_worth_coding(self._regions.labels, runs[0]):
            return [PLAIN]
        if are_inputs:
            return runs
        return [PLAIN, 1, *runs] if has_size else [PLAIN]

    def _ranked(self, run: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in the order in which they are kept, and the bytes and the error of the features up to each."""
        words, rows, dictionary = self._regions.words, self._rows, self._model.dictionary
        if not len(rows):
            return rows, np.zeros(1, np.int64), np.zeros(1)
        empty, one = (len(self.sides) * codes.matrix_bytes(count, self._dim, run) for count in (0, 1))
        costs = np.full(len(rows), one - empty)
        costs[:words] += _WORD_BYTES + np.diff(dictionary.symbols.starts[: words + 1])
        gains = self._worths[rows] / (costs if self._options.cutoff <= 0 else 1)
        if self._model.settings.traits.ends_lines and dictionary.end_row >= 0:
            gains[dictionary.end_row] = np.inf
        elif words:  # A file's dictionary is never empty.
            gains[gains[:words].argmax()] = np.inf
        if self._model.settings.intercept_weight:  # Every text has that row.
            gains[rows == words] = np.inf
        places = np.argsort(-gains, kind="stable")[: self._options.cutoff if self._options.cutoff > 0 else None]
        order = rows[places]
        pruning = codes.most_pruning_bytes(self._regions.buckets, np.cumsum(order >= words))
        sizes = one + np.cumsum(costs[places]) + pruning  # With a blank row.
        total = self._worths[rows].sum()
        lost = 1 - np.cumsum(self._worths[order]) / total if total else np.zeros(len(order))
        noise = _coding_error(run) * (_LEFT_BY_FOLDING if self.folds_into_words else 1)
        return order, sizes, np.hypot(lost, noise)

    def codings(self, has_size: bool) -> Iterator[_Coding]:
        tables = self._model.tables
        for feature_run in self._feature_runs(has_size):
            order, sizes, errors = self._ranked(feature_run)
            for label_run in self._label_runs(has_size):
                labels = tables.sides * codes.matrix_bytes(self._regions.labels, self._dim, label_run)
                all_errors = np.hypot(errors, _coding_error(label_run))
                yield _Coding(feature_run, label_run, order, self._overhead + labels + sizes, all_errors)

    def whole(self) -> _Choice:
        """With the usual runs, and without regard to a size."""
        coding = next(self.codings(has_size=False))
        return _Choice(coding, len(coding.sizes) - 1)

    def best_within(self, size: int) -> _Choice | None:
        choices = (
            _Choice(coding, int(np.searchsorted(coding.sizes, size, "right")) - 1)
            for coding in self.codings(has_size=True)
        )
        fitting = (choice for choice in choices if choice.last >= 0)
        if self._options.cutoff == 0:
            fitting = (choice for choice in fitting if choice.last == len(choice.coding.sizes) - 1)
        return min(fitting, key=lambda choice: choice.error, default=None)

    def smallest_within(self, error: float) -> _Choice:
        choices = (
            _Choice(coding, int(np.argmax(coding.errors <= error)))
            for coding in self.codings(has_size=True)
            if coding.errors[-1] <= error
        )
        return min([self.whole(), *choices], key=lambda choice: choice.size)

    def least_size(self) -> int:
        last = -1 if self._options.cutoff == 0 else 0
        return min(int(coding.sizes[last]) for coding in self.codings(has_size=True))


def _choose(planner: _Planner, model: ModelData, options: QuantizeOptions) -> _Choice:
    whole, size = planner.whole(), options.most_bytes
    if size is not None:
        choice = whole if whole.size <= size else planner.best_within(size)
        if choice is None:
            raise ResourceError(
                f"With -dim {model.settings.dim}, this model takes {planner.least_size():,} bytes or more. Allow a "
                "larger size."
            )
        return choice
    if whole.size <= USUAL_SIZE or options.cutoff >= 0 or options.dsub or fits_ftz(model.settings):
        return whole
    choice = planner.best_within(USUAL_SIZE)
    return choice if choice and choice.error <= _MOST_ERROR else planner.smallest_within(_SMALL_ERROR)


def plan_by_budget(model: ModelData, options: QuantizeOptions) -> Plan:
    """It drops untouched rows. With no options it also aims at `USUAL_SIZE`, unless that would cost too much."""
    planner, settings = _Planner(model, options), model.settings
    choice = _choose(planner, model, options)
    return Plan(
        kept=np.sort(choice.coding.order[: choice.last + 1]),
        feature_run=choice.coding.feature_run,
        label_run=choice.coding.label_run,
        sides=planner.sides,
        # Where a sum is divided by the number of its rows, dropped ones must still count, unless training adapts.
        has_blank_row=not (settings.cosine or settings.p == 0 or options.retrains),
        folds_into_words=planner.folds_into_words,
        keeps_scores=math.hypot(choice.error, planner.dropped_noise) <= _MOST_ERROR,
        as_fasttext=False,
    )
