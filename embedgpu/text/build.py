"""The second pass over a whole input: assembling its blocks, in parallel, into one corpus."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.corpus import Corpus, Extent
from embedgpu.errors import DataError
from embedgpu.parallel import for_each, ordered_map
from embedgpu.settings import INT32_MAX
from embedgpu.text.assemble import Layout, assemble
from embedgpu.text.scan import Scratch
from embedgpu.text.tokens import Part, Tokenized

Allocator = Callable[[Extent], Corpus]


class Loaded(NamedTuple):
    """The usable lines of an input, and the verdict on every line."""

    corpus: Corpus
    verdicts: np.ndarray


def allocate_in_memory(extent: Extent) -> Corpus:
    corpus = Corpus(*(np.empty(size, dtype) for size, dtype in extent.arrays()))
    corpus.bag_starts[0] = corpus.line_starts[0] = 0
    return corpus


def build_corpus(
    text: Tokenized, rows: np.ndarray, layout: Layout, threads: int, allocate: Allocator = allocate_in_memory
) -> Loaded:
    """Assemble `text`, using it up. `rows` maps the ids of `text.seen` to the dictionary's.

    Each block is assembled twice: to measure it, then into its place. So memory never holds two whole copies.
    """
    scratch, numbers = Scratch(), range(len(text.parts))
    threads = max(1, min(threads, len(numbers)))
    empty = np.flatnonzero(np.diff(text.seen.strings.starts) == 0) if text.empty_tokens else np.empty(0, int)

    def translation(places: np.ndarray) -> tuple[np.ndarray, Layout]:
        found = np.flatnonzero(places == empty[0]) if len(empty) else empty
        return rows[places], layout._replace(empty_token=int(found[0])) if len(found) else layout

    translations = dict(zip(text.numberings, ordered_map(translation, text.numberings.values(), threads), strict=True))

    def assembled(part: Part) -> tuple[Corpus, np.ndarray]:
        return assemble(part.kept.stream(), part.lines, *translations[part.numbering], scratch)

    def measure(number: int) -> tuple[Extent, np.ndarray]:
        piece, verdicts = assembled(text.parts[number])
        weighted = bool((piece.weights != 1).any()), bool((piece.line_weights != 1).any())
        return Extent(len(piece.tokens), len(piece.bag_starts) - 1, piece.lines, *weighted), verdicts

    measured = list(ordered_map(measure, numbers, threads))
    offsets = np.cumsum([Extent(0, 0, 0, False, False), *(extent for extent, _ in measured)], axis=0).tolist()
    total = Extent(*offsets[-1])
    if total.lines > INT32_MAX:
        raise DataError(f"'{text.name}' has more than {INT32_MAX:,} usable lines.")
    corpus = allocate(total)
    for_each(
        lambda number: corpus.place(assembled(text.parts.pop(number))[0], Extent(*offsets[number])), numbers, threads
    )
    return Loaded(corpus, np.concatenate([np.empty(0, np.uint8), *(verdicts for _, verdicts in measured)]))
