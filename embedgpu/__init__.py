"""StarSpace and fastText embeddings, trained on the GPU or the CPU.

The names in `__all__` are the public API. Submodules are internal, except `embedgpu.fasttext`, `embedgpu.graph`,
`embedgpu.recommend`, `embedgpu.sklearn` and `embedgpu.starwrap`.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedgpu.errors import (
    DataError,
    DeviceError,
    DivergenceError,
    EmbedGPUError,
    ModelFileError,
    OutputError,
    RankError,
    ResourceError,
    SettingsError,
    TrainingInterrupted,
)

if TYPE_CHECKING:
    from embedgpu.api import cbow, distill, load, quantize, skipgram, supervised, train, tune
    from embedgpu.core.history import Agreement, Coverage, Epoch, Trial, Tuning
    from embedgpu.evaluation.metrics import LabelScores, Metrics
    from embedgpu.evaluation.retrieval import RetrievalMetrics
    from embedgpu.model import Model
    from embedgpu.prediction.document_index import Index
    from embedgpu.prediction.index import Predictions

__version__ = "0.3.0"
__all__ = [
    "Agreement",
    "Coverage",
    "DataError",
    "DeviceError",
    "DivergenceError",
    "EmbedGPUError",
    "Epoch",
    "Index",
    "LabelScores",
    "Metrics",
    "Model",
    "ModelFileError",
    "OutputError",
    "Predictions",
    "RankError",
    "ResourceError",
    "RetrievalMetrics",
    "SettingsError",
    "TrainingInterrupted",
    "Trial",
    "Tuning",
    "cbow",
    "distill",
    "load",
    "quantize",
    "skipgram",
    "supervised",
    "train",
    "tune",
]

# In a checkout, cli/, cuda_kernels/ and datasets/ lie beside this package instead of inside it.
if not (Path(__file__).parent / "cuda_kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_LAZY_MODULES = {
    **dict.fromkeys(("cbow", "distill", "load", "quantize", "skipgram", "supervised", "train", "tune"), "api"),
    **dict.fromkeys(("Agreement", "Coverage", "Epoch", "Trial", "Tuning"), "core.history"),
    "LabelScores": "evaluation.metrics",
    "Metrics": "evaluation.metrics",
    "RetrievalMetrics": "evaluation.retrieval",
    "Model": "model",
    "Index": "prediction.document_index",
    "Predictions": "prediction.index",
}


def __getattr__(name: str) -> Any:
    """Import NumPy and Numba only when they are needed, so that `--help` is instant."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
