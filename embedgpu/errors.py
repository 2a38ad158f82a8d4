"""The failures a user can cause or repair. Each message names the cause."""

from typing import Any


class EmbedGPUError(Exception):
    """Base of every error that embedgpu raises on purpose."""


class SettingsError(EmbedGPUError, ValueError):
    """A flag or keyword is unknown, missing or out of range."""


class DataError(EmbedGPUError, ValueError):
    """Input text cannot be read or holds nothing usable."""


class ModelFileError(EmbedGPUError, ValueError):
    """A model file is missing, damaged or of an unknown format."""


class OutputError(EmbedGPUError, OSError):
    """A file cannot be written. Its previous content is untouched."""


class DeviceError(EmbedGPUError, RuntimeError):
    """The GPU that was asked for cannot be used."""


class ResourceError(EmbedGPUError, MemoryError):
    """The job does not fit in the memory of the host or the GPU."""


class DivergenceError(EmbedGPUError, ArithmeticError):
    """Weights became infinite or NaN."""


class RankError(EmbedGPUError, RuntimeError):
    """Another process of a distributed run has failed."""


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C came during training."""

    model: Any = None
    """From `embedgpu.train`: a `Model` with the work so far."""
