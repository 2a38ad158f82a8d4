"""Pickles of version 0.2 name this module."""

from embedgpu.core.calibration import Calibration

__all__ = ["Calibration"]
