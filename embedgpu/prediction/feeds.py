"""The inputs of a question, a page at a time, so that memory does not grow with their number."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import TEXT_PADDING, Allocate, Texts
from embedgpu.errors import DataError, SettingsError
from embedgpu.prediction.encoder import GivenVectors
from embedgpu.system.blocks import Block, copy_block
from embedgpu.tabular.cells import cells_of, is_arrow_column
from embedgpu.text.cells import encoded
from embedgpu.text.in_memory import LabelledTexts
from embedgpu.text.source import Source

_BYTES_PER_ROW = 16  # Its offsets.


class Labelled(NamedTuple):
    """Texts with labels, or with documents, beside them."""

    texts: LabelledTexts
    lengths: np.ndarray
    settings: Settings  # To read them with.

    @property
    def size(self) -> int:
        return len(self.lengths)

    def take(self, which: slice) -> "Labelled":
        return Labelled(self.texts.take(which), self.lengths[which], self.settings)


Inputs = Texts | Labelled | GivenVectors


class Page(NamedTuple):
    """Inputs that follow one another."""

    inputs: Inputs
    origin: Any = None  # What they were taken from, if the feed's user needs that.
    start: int = 0  # Their place in it, or else among all the inputs.
    before: int = 0  # How many inputs of the feed come before them. The pipeline counts those.

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.inputs.size)

    def take(self, which: slice) -> "Page":
        return Page(self.inputs.take(which), self.origin, self.start + which.start, self.before + which.start)


Loader = Callable[[Allocate], Page]  # Any thread may call it.


class Feed(NamedTuple):
    loaders: Callable[[int], Iterable[Loader]]  # For pages of about so many bytes. A list, if they are in memory.
    size: int  # In bytes, roughly; 0 if it is not known.
    count: int = 0  # type: ignore[assignment]  # Of inputs that are in memory.


def text_sizes(texts: Sequence[Any]) -> np.ndarray:
    """A gap counts as 0."""
    return np.fromiter(map(operator.length_hint, texts), np.int64, len(texts))


def stretches(sizes: np.ndarray, most: float) -> list[slice]:
    """Cut items into stretches of about equal size. One exceeds `most` by less than its first item."""
    if (total := sizes.sum()) <= most:
        return [slice(0, len(sizes))]
    pieces = min(len(sizes), int(-(-total // most)))
    cuts = np.searchsorted(np.cumsum(sizes), np.arange(1, pieces) * (total / pieces), "right")
    return [slice(start, stop) for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]) if stop > start]


def _in_memory(sizes: np.ndarray, take: Callable[[slice, Allocate], Inputs]) -> Feed:
    def load(rows: slice, allocate: Allocate) -> Page:
        return Page(take(rows, allocate), None, rows.start)

    sizes = sizes + _BYTES_PER_ROW
    return Feed(
        lambda size: [functools.partial(load, rows) for rows in stretches(sizes, size)], int(sizes.sum()), len(sizes)
    )


def _encoded(texts: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except (TypeError, UnicodeEncodeError):  # Bytes, gaps and surrogates take the slower way.
        return list(map(encoded, texts))


def _of_labelled(model: ModelData, texts: Any, labels: Any) -> Feed:
    settings, dictionary = model.settings, model.dictionary
    if settings.traits.outputs:
        raise SettingsError("A fastText model takes no labels in its input.")
    labelled = LabelledTexts(texts, labels, None, dictionary.label_count)
    # A labelDoc file can hold labels among its words, and then `labels` may name those.
    if settings.label_doc and labelled.names_a_label_of(dictionary, settings):
        settings = replace(settings, file_format="fastText")
    whole = Labelled(labelled, text_sizes(labelled.texts) + labelled.items.characters(), replace(settings, thread=1))
    return _in_memory(whole.lengths, lambda rows, _: whole.take(rows))


def checked_vectors(vectors: Any, dim: int) -> np.ndarray:
    """A user's vectors as finite float32 rows. They may still be the user's array."""
    try:
        with np.errstate(over="ignore"):
            values = np.array(vectors, np.float32, copy=None, order="C", ndmin=2)
    except (TypeError, ValueError) as error:
        raise DataError(f"vectors must be an array of numbers: {error}") from error
    if values.shape[1:] != (dim,):
        raise DataError(f"vectors must have the shape (n, {dim}) or ({dim},), not {np.shape(vectors)}.")
    if (wrong := ~np.isfinite(values).all(axis=1)).any():
        raise DataError(f"Row {wrong.argmax()} of vectors holds NaN or an infinity.")
    return values


def _of_vectors(vectors: Any, dim: int) -> Feed:
    values = checked_vectors(vectors, dim)
    return _in_memory(GivenVectors(values).lengths, lambda rows, _: GivenVectors(values[rows].copy()))


def _of_arrow(column: Any) -> Feed:
    from embedgpu.tabular.arrays import row_sizes
    from embedgpu.text import arrow

    strings = arrow.as_strings(column, "texts")
    return _in_memory(row_sizes(strings), lambda rows, allocate: arrow.texts_of(strings[rows], allocate))


def require_words(model: ModelData) -> None:
    if model.dictionary.spelling.literal and not model.dictionary.word_count:
        raise DataError("This model was trained on labels alone and knows no text. Query it with labels=[...].")


def of_arguments(model: ModelData, texts: Any, labels: Any = None, vectors: Any = None) -> Feed:
    """What a Python program passes: texts, labels or both, or vectors."""
    if vectors is not None:
        if texts is not None or labels is not None:
            raise DataError("vectors stand in the place of texts and labels. Give the one or the other.")
        return _of_vectors(vectors, model.settings.dim)
    if texts is None and labels is None:
        raise DataError("Give texts, labels or both.")
    texts = [texts] if isinstance(texts, str | bytes) else texts
    if labels is not None:
        return _of_labelled(model, texts, labels)
    require_words(model)
    if is_arrow_column(texts):
        return _of_arrow(texts)
    listed = list(cells_of(texts, "texts"))
    return _in_memory(text_sizes(listed), lambda rows, allocate: Texts.of(_encoded(listed[rows]), allocate))


def padded_block(block: Block, allocate: Allocate) -> np.ndarray:
    copy_block(block, (data := allocate(sum(map(len, block)) + TEXT_PADDING)).data)
    return data


def of_blocks(
    source: Source, load: Callable[[Block, Allocate], Page], cr_ends_line: bool, interactive: bool = False
) -> Feed:
    """With `interactive`, a page comes as soon as a line is there."""
    return Feed(
        lambda size: (functools.partial(load, block) for block in source.blocks_of(size, cr_ends_line, interactive)),
        source.size,
    )


def of_lines(source: Source, model: ModelData, interactive: bool = False) -> Feed:
    """Each line is a text."""
    require_words(model)
    keeps_cr, keeps_mark = model.dictionary.spelling.carriage_returns, model.settings.traits.ends_lines

    def load(block: Block, allocate: Allocate) -> Page:
        return Page(Texts.of_lines(padded_block(block, allocate), drops_cr=not keeps_cr, drops_mark=not keeps_mark))

    return of_blocks(source.read_with(model.settings), load, cr_ends_line=not keeps_cr, interactive=interactive)
