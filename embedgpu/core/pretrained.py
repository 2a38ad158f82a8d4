"""The training settings that a pretrained table is given, so that `train` can go on from it without any."""

from typing import Any

import numpy as np

_UNTRAINED = 0.05  # Of the mean length.


def rounded(value: float) -> float:
    """For people to read."""
    return float(f"{value:.2g}")


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("rd,rd->r", rows, rows, dtype=np.float64))


def usual_length(rows: np.ndarray) -> float:
    """The median of those that have been trained. Others are far shorter, and may be the most."""
    lengths = _lengths(rows)
    return float(np.median(lengths[lengths > _UNTRAINED * lengths.mean()])) if lengths.any() else 1.0


def settings_to_adapt(rows: np.ndarray) -> dict[str, Any]:
    """StarSpace's defaults suit rows that start near 0 and stay within length 1. These follow the table's own scale."""
    usual = usual_length(rows)
    return {
        "loss": "fullSoftmax",
        "epoch": 10,
        "lr": rounded(0.003 * usual),
        "norm": rounded(10 * _lengths(rows).max(initial=usual)),
        "init_rand_sd": rounded(1e-5 * usual),
    }
