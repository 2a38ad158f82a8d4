"""Pickles of version 0.1 name this module."""

from embedgpu.prediction.index import Predictions

__all__ = ["Predictions"]
