"""Pickles of version 0.1 name this module."""

from embedgpu.prediction.search import Predictions

__all__ = ["Predictions"]
