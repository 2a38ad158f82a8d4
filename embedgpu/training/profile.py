"""Measuring a job by drawing some of its examples, which works alike for every mode."""

from dataclasses import dataclass

import numpy as np

from embedgpu.corpus import Corpus, expand_ranges
from embedgpu.sampling import Draws, Sampler, draw_tile
from embedgpu.settings import Settings

_TILE = 32
_TILES = 128
_FEATURES = 1 << 17  # For each of the three roles.


@dataclass(frozen=True)
class Profile:
    """What the examples look like, after dropout."""

    rows: np.ndarray  # The rows seen, numbered through both tables, most frequent first.
    frequency: np.ndarray  # How often one example updates each.
    heat: np.ndarray  # The same, with each update counted by the force that its feature's weight gives it.
    lhs_size: float
    rhs_size: float
    negative_size: float


def _draw_spans(sampler: Sampler) -> np.ndarray:
    """Shape (tiles, role, examples, span, edge)."""
    # An example's pushes on its negatives add up to one update at most, so it counts one negative.
    sampler = sampler.with_tile_size(_TILE)._replace(negatives=_TILE)
    draws, spans = Draws.empty(sampler), np.empty((_TILES, sampler.bags, 4), np.int64)
    # Steps of the golden ratio meet pair tiles and word tiles in their true proportion.
    stride = int(0.618 * sampler.tiles) | 1
    for tile in range(_TILES):
        draw_tile(sampler, tile * stride, draws)
        spans[tile] = draws.spans
    return spans.reshape(_TILES, 3, _TILE, 2, 2)


def _forces(corpus: Corpus, positions: np.ndarray, settings: Settings) -> np.ndarray:
    if not len(corpus.weights):
        return np.ones(len(positions))
    weights = np.abs(corpus.weights[positions], dtype=np.float64)
    # Under dot, a large weight lengthens both the step and the vector that the other side steps along.
    return weights if settings.cosine else weights * np.maximum(1, weights)


def sample_profile(sampler: Sampler, settings: Settings, table_rows: int) -> Profile:
    corpus, spans = sampler.corpus, _draw_spans(sampler)
    examples = max(1, int(np.count_nonzero(spans[:, 1, :, 0, 1])))
    rows, shares, forces, sizes = [], [], [], []
    for role, dropout in enumerate((settings.dropout_lhs, settings.dropout_rhs, settings.dropout_rhs)):
        starts, stops = spans[:, role].reshape(-1, 2).T
        total = int((stops - starts).sum())
        positions = expand_ranges(starts, stops - starts, every=total // _FEATURES + 1)
        sizes.append((1 - dropout) * total / (_TILES * _TILE if role == 2 else examples))
        rows.append(corpus.tokens[positions] + np.int64(table_rows if role and not settings.share_emb else 0))
        shares.append(np.full(len(positions), sizes[-1] / max(1, len(positions))))
        forces.append(_forces(corpus, positions, settings))
    distinct, which = np.unique(np.concatenate(rows), return_inverse=True)
    share = np.concatenate(shares)
    frequency, heat = np.bincount(which, share), np.bincount(which, share * np.concatenate(forces))
    if len(corpus.line_weights):
        heat *= corpus.line_weights.mean(dtype=np.float64)
    lhs_size, rhs_size, negative_size = sizes
    order = np.argsort(-frequency)
    return Profile(distinct[order], frequency[order], heat[order], lhs_size, rhs_size, negative_size)
