"""Pickles of version 0.1 name this module."""

from embedgpu.evaluation.metrics import LabelScores, Metrics

__all__ = ["LabelScores", "Metrics"]
