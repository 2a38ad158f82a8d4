"""The training settings that a pretrained table is given, so that `train` can go on from it without any."""

from typing import Any

import numpy as np


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def settings_to_adapt(rows: np.ndarray) -> dict[str, Any]:
    """StarSpace's defaults suit rows that start near 0 and stay within length 1. These follow the table's own scale."""
    lengths = np.sqrt(np.einsum("rd,rd->r", rows, rows, dtype=np.float64))
    usual = float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
    return {
        "loss": "fullSoftmax",
        "lr": _rounded(0.01 * usual),
        "norm": _rounded(10 * max(usual, lengths.max())),
        "init_rand_sd": _rounded(1e-5 * usual),
    }
