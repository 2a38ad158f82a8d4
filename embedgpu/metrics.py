"""Pickles of version 0.1 name this module."""

from embedgpu.inference.metrics import LabelScores, Metrics

__all__ = ["LabelScores", "Metrics"]
