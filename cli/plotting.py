"""A picture of a model: its training curves, and a map of its most frequent symbols."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath

_BLUE, _ORANGE = "#2a6fbb", "#d9730d"
_LONGEST_NAME = 24
_NAME_STYLE = {"xytext": (0, 2), "textcoords": "offset points", "ha": "center", "size": 8, "parse_math": False}


def _draw_curves(axes: Any, history: list[Epoch]) -> None:
    from matplotlib.ticker import MaxNLocator

    epochs = [epoch.index + 1 for epoch in history]
    marker = "." if len(history) <= 30 else None
    axes.plot(epochs, [epoch.train_error for epoch in history], color=_BLUE, marker=marker, label="training")
    if history[0].validation_error is not None:
        errors = [epoch.validation_error for epoch in history]
        axes.plot(epochs, errors, color=_ORANGE, marker=marker, label="validation")
    axes.set(title="Error", xlabel="epoch", ylabel="loss per batch", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def _places(vectors: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    if len(unit) > 15 and unit.shape[1] > 2:
        return TSNE(perplexity=min(12, len(unit) / 4), metric="cosine", random_state=0).fit_transform(unit)
    left, sizes, _ = np.linalg.svd(unit - unit.mean(axis=0), full_matrices=False)
    return np.pad(left * sizes, ((0, 0), (0, 2)))[:, :2]


def _draw_map(figure: Any, axes: Any, model: ModelData, points: int, among: str) -> None:
    dictionary, is_labels = model.dictionary, among == "labels"
    rows = np.arange(dictionary.word_count, len(dictionary)) if is_labels else np.arange(dictionary.word_count)
    rows = rows[np.argsort(-dictionary.counts[rows], kind="stable")[:points]]
    if not len(rows):
        raise SettingsError(f"There are no {among} to draw.")
    places = _places(model.tables.values[-1, rows] if is_labels else model.symbol_vectors(rows))
    axes.scatter(*places.T, s=9, color=_BLUE, alpha=0.6, linewidths=0)
    axes.set(title=f"The {len(rows)} most frequent {among}; near means alike")
    axes.margins(0.06)
    axes.axis("off")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    taken: list[Any] = []
    prefix = model.settings.label if is_labels else ""
    for row, place in zip(rows.tolist(), places, strict=True):
        name = dictionary.symbols.at(row).decode(errors="replace").removeprefix(prefix)
        text = axes.annotate(" ".join(name.split())[:_LONGEST_NAME], place, **_NAME_STYLE)
        box = text.get_window_extent().padded(1)
        if box.count_overlaps(taken):  # It would cover a more frequent name.
            text.remove()
        else:
            taken.append(box)


def plot(model: ModelData, path: FilePath, points: int, among: str) -> None:
    """Write a picture of so many `points` `among` the words or the labels, in the format that the ending names."""
    try:
        import sklearn  # noqa: F401
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise SettingsError(
            "Plotting needs matplotlib and scikit-learn: install embedgpu with the extra `plot`."
        ) from error
    figure = Figure((13 if model.history else 9, 6.5), dpi=110, layout="constrained")
    kind = Path(path).suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise SettingsError(f"The picture's name must end in .png, .svg or .pdf, unlike '{path}'.")
    if model.history:
        curves, axes = figure.subplots(1, 2, width_ratios=(1, 2.8))
        _draw_curves(curves, model.history)
    else:
        axes = figure.subplots()
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("once", "Glyph")
        _draw_map(figure, axes, model, points, among)
        figure.savefig(picture, format=kind)
    atomic.write_files({path: [picture.getvalue()]})
