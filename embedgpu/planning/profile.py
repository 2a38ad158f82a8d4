"""Measuring a job by drawing some of its examples, which works alike for every mode."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedgpu.config.objectives import CBOW, SKIPGRAM, SUPERVISED
from embedgpu.config.settings import Settings
from embedgpu.core.lists import Lists, expand_ranges
from embedgpu.planning.sampling import Draws, Sampler, draw_tile

_TILE = 32
_TILES = 128
_FEATURES = 1 << 17  # For each of the three roles.


@dataclass(frozen=True)
class Profile:
    """What the examples look like, after dropout."""

    rows: np.ndarray  # The rows seen, numbered through both tables, most frequent first.
    frequency: np.ndarray  # How often one example updates each, other than as one of fastText's negatives.
    noise: np.ndarray  # The chance that one of fastText's negatives is that row.
    heat: np.ndarray  # Like `frequency`, with each update scaled as its feature's weight scales it.
    lhs_size: float
    rhs_size: float
    negative_size: float

    @property
    def spacing(self) -> float:
        """How many examples pass between two updates of the typical row: half of all updates go to hotter ones."""
        updates = np.cumsum(self.frequency)
        return float(1 / self.frequency[np.searchsorted(updates, updates[-1] / 2)]) if len(updates) else 1.0


def _draw_spans(sampler: Sampler) -> np.ndarray:
    """Shape (tiles, role, examples, span, edge)."""
    # An example's gradients for its negatives add up to one update at most, so it counts one negative.
    drawing = sampler.with_tile_size(_TILE)._replace(negatives=_TILE, every_output=False)
    draws, spans = Draws.empty(drawing), np.empty((_TILES, drawing.bags, 4), np.int64)
    # Steps of the golden ratio meet pair tiles and word tiles in their true proportion.
    step = int(0.618 * drawing.tiles) | 1
    for tile in range(_TILES):
        draw_tile(drawing, tile * step, draws)
        spans[tile] = draws.spans
    return spans.reshape(_TILES, 3, _TILE, 2, 2)


class _Features(NamedTuple):
    rows: np.ndarray
    shares: np.ndarray  # How many of the drawn features each one stands for.
    scales: np.ndarray


def _features(sampler: Sampler, settings: Settings, spans: np.ndarray, role: int) -> _Features:
    corpus, lexicon = sampler.corpus, sampler.lexicon
    starts, stops = spans.reshape(-1, 2).T
    total = int((stops - starts).sum())
    every = total // _FEATURES + 1
    positions = expand_ranges(starts, stops - starts, every)
    rows = np.where(positions < 0, -1 - positions, corpus.tokens[np.maximum(0, positions)])
    shares, scales = np.full(len(rows), total / max(1, len(rows))), np.ones(len(rows))
    if len(corpus.weights):
        weights = np.where(positions < 0, 1, np.abs(corpus.weights[np.maximum(0, positions)], dtype=np.float64))
        # Under dot, a large weight lengthens both the step and the vector that the other side steps along.
        scales = weights if settings.cosine else weights * np.maximum(1, weights)
    if sampler.objective == SUPERVISED and role == 0:  # Its gradient is shared out among the features.
        scales /= (stops - starts)[np.searchsorted(np.cumsum(stops - starts), every * np.arange(len(rows)), "right")]
    if sampler.objective >= SKIPGRAM and (role == 0) == (sampler.objective == CBOW):  # A context.
        shares *= np.where(positions < 0, 1, 1 - lexicon.discards[rows] / 2**32)
    if lexicon.expanded and (role == 0 or not settings.traits.outputs):
        words = rows < lexicon.expanded
        subwords, lengths = Lists(lexicon.subword_starts, lexicon.subwords).joined(rows[words])
        rows = np.append(rows[~words], subwords)
        shares, scales = (np.append(each[~words], np.repeat(each[words], lengths)) for each in (shares, scales))
    if len(lexicon.path_starts) and role == 1:
        nodes, lengths = Lists(lexicon.path_starts, lexicon.paths).joined(rows - lexicon.first_output)
        rows, shares, scales = np.maximum(nodes, -1 - nodes), np.repeat(shares, lengths), np.repeat(scales, lengths)
    return _Features(rows, shares, scales)


def _noise(sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
    """fastText's outputs, but for those too rare to matter, and the chance of each to be drawn as a negative."""
    lexicon = sampler.lexicon
    chances = np.diff(lexicon.noise) / lexicon.noise[-1:]
    outputs = np.flatnonzero(chances * _FEATURES >= 1)
    return lexicon.first_output + outputs, np.where(sampler.every_output, 1 / max(1, len(chances)), chances[outputs])


def sample_profile(sampler: Sampler, settings: Settings, rhs_offset: int) -> Profile:
    corpus, spans = sampler.corpus, _draw_spans(sampler)
    examples = _TILES * _TILE if settings.traits.learns_words else max(1, int(np.count_nonzero(spans[:, 1, :, 0, 1])))
    rows, shares, heats, sizes = [], [], [], []
    if settings.training_loss.has_targets:  # Only the inputs are rows.
        spans[:, 1:] = 0
    for role, dropout in enumerate((settings.dropout_lhs, settings.dropout_rhs, settings.dropout_rhs)):
        features = _features(sampler, settings, spans[:, role], role)
        rows.append(features.rows + np.int64(rhs_offset if role else 0))
        shares.append(features.shares * (1 - dropout) / (_TILES * _TILE if role == 2 else examples))
        heats.append(shares[-1] * features.scales)
        sizes.append(float(shares[-1].sum()))
    has_noise = settings.traits.outputs and sampler.negatives
    outputs, chances = _noise(sampler) if has_noise else (np.empty(0, int), np.empty(0))
    if settings.traits.outputs:  # Its negatives are known exactly. Their gradients balance those of the answers.
        rows[2], shares[2], heats[2] = outputs + rhs_offset, np.zeros(len(outputs)), chances * sizes[1]
        if sampler.every_output:  # An answer is then one of the negatives.
            shares[1][:] = 0
    if settings.ranks_within_batch:  # The right sides are the negatives too, and each is written once.
        rows[2], shares[2], heats[2] = rows[2][:0], shares[2][:0], heats[2][:0]
    distinct, which = np.unique(np.concatenate(rows), return_inverse=True)
    frequency, heat = (np.bincount(which, np.concatenate(each)) for each in (shares, heats))
    noise = np.bincount(which[len(which) - len(outputs) :], chances, len(distinct))
    if len(corpus.line_weights):
        heat *= corpus.line_weights.mean(dtype=np.float64)
    lhs_size, rhs_size, negative_size = sizes
    order = np.argsort(-(frequency + noise), kind="stable")
    frequency, heat = (np.maximum(each[order], 1e-30) for each in (frequency, heat))
    return Profile(distinct[order], frequency, noise[order], heat, lhs_size, rhs_size, negative_size)
