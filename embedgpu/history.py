"""Pickles of version 0.1 name this module."""

from embedgpu.core.history import Coverage, Epoch

__all__ = ["Coverage", "Epoch"]
