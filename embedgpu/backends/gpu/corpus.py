"""Reading a training text on a GPU. The host only moves the bytes there, and makes the dictionary."""

import os
import threading
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.gpu.device import THREADS, Gpu, blocks_for
from embedgpu.backends.gpu.reading import SEGMENT_BYTES
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.lists import offsets_of
from embedgpu.core.symbols import END_TOKEN, PADDING, Strings, padded
from embedgpu.core.tables import Regions, training_bytes
from embedgpu.core.texts import bits_of
from embedgpu.system.blocks import Block, copy_block
from embedgpu.system.threads import chunks, for_each, usable_threads
from embedgpu.text.assemble import Grouping
from embedgpu.text.build import Plan
from embedgpu.text.reader import plan_training_data, report_examples
from embedgpu.text.scan import WEIGHT_MARKER
from embedgpu.text.source import Source
from embedgpu.text.tokens import HEAD_SIZE, Vocabulary

_PAGE_BYTES = 7 << 20  # With the rest of its last line, it fits a buffer of 8 MiB.
_SLAB_BYTES = 1 << 26  # Allocating on a GPU is slow, so streamed pages share allocations.
_ENDING: Block = [END_TOKEN + bytes(PADDING)]
_UPLOADING_THREADS = 6
_SEGMENTS_PER_LAUNCH = 1 << 18  # A launch must be too short for a desktop's watchdog.
_BYTES_PER_FIRST_SLOT, _FEWEST_SLOTS, _SLOT_GROWTH = 256, 1 << 16, 8
_SLOT_WORDS = 4
_MEASURE, _FILL = True, False  # The two passes of `assemble`.


class Unsuited(Exception):
    """The host must read this text."""


# These two are structs of `corpus.cu`.
class _AssemblyPlan(NamedTuple):
    rows: Any
    subword_starts: Any
    subwords: Any
    prefix: Any
    prefix_size: int
    grouping: Grouping


class _Arrays(NamedTuple):
    tokens: Any
    bag_starts: Any
    line_starts: Any
    verdicts: Any


class TokensOnGpu:
    """Stands for a corpus's tokens. The host gets those that it asks for, by a slice."""

    def __init__(self, gpu: Gpu, array: Any) -> None:
        self.gpu, self.array, self.nbytes = gpu, array, array.nbytes

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, part: slice) -> np.ndarray:
        with self.gpu.active():
            return self.array[part].get()


def corpus_constants(ends_lines: bool) -> dict[str, int]:
    separators = b"\0\t\n\r \v\f" if ends_lines else b"\0\t\n\r "
    return {"separators": bits_of(separators)}


def _send(gpu: Gpu, block: Block, target: Any) -> None:
    page = gpu.buffers.take(len(target))
    copy_block(block, page.data)
    with gpu.own_stream():
        target.set(page)
        gpu.finish()


def _upload_ranges(gpu: Gpu, source: Source, threads: int) -> Any:
    """The sizes of the blocks are known before they are read, so each goes straight to its place."""
    blocks = [*source.blocks_of(_PAGE_BYTES), _ENDING]
    starts = offsets_of(np.array([sum(map(len, block)) for block in blocks])).tolist()
    text = gpu.empty(starts[-1], np.uint8)

    def send(number: int) -> None:
        _send(gpu, blocks[number], text[starts[number] : starts[number + 1]])

    for_each(send, range(len(blocks)), min(threads, _UPLOADING_THREADS))
    return text


def _upload_stream(gpu: Gpu, source: Source, threads: int) -> Any:
    """Blocks are sent as they are made, in any order, and the GPU puts them in order at the end."""
    slab, lock = gpu.empty(0, np.uint8), threading.Lock()

    def send(block: Block) -> Any:
        nonlocal slab
        size = sum(map(len, block))
        with lock, gpu.active():
            if size > len(slab):
                slab = gpu.empty(max(size, _SLAB_BYTES), np.uint8)
            piece, slab = slab[:size], slab[size:]
        _send(gpu, block, piece)
        return piece

    pieces = [*source.map_blocks(send, _PAGE_BYTES, threads), send(_ENDING)]
    starts = offsets_of(np.array([len(piece) for piece in pieces])).tolist()
    text = gpu.empty(starts[-1], np.uint8)
    for start, piece in zip(starts, pieces, strict=False):
        text[start:].data.copy_from_device(piece.data, len(piece))
    gpu.finish()
    return text


def _upload(gpu: Gpu, source: Source, threads: int) -> Any:
    """The text, and then fastText's word for the end of a line."""
    if source.is_plain:
        return _upload_ranges(gpu, source, threads)
    try:
        return _upload_stream(gpu, source, threads)
    finally:
        gpu.release_memory()  # The slabs.


class _Reader:
    def __init__(self, gpu: Gpu, text: Any, settings: Settings) -> None:
        self._gpu, self._constants = gpu, corpus_constants(settings.traits.ends_lines)
        size = len(text) - len(END_TOKEN) - PADDING
        self._segments, self._symbols = blocks_for(size, SEGMENT_BYTES), 0
        slots = max(_FEWEST_SLOTS, 1 << (size // _BYTES_PER_FIRST_SLOT).bit_length())
        self._text = SimpleNamespace(bytes=text, size=size, ends_lines=settings.traits.ends_lines)  # See `Text`.
        while True:
            self._text.slots, self._text.mask = gpu.zeros((slots, _SLOT_WORDS), np.uint64), slots - 1
            self._text.listed, self._text.notes = gpu.empty(slots // 2, np.int64), gpu.zeros(2, np.uint64)
            self._on_segments("count_symbols")
            if self._symbols < slots // 2:
                return
            slots *= _SLOT_GROWTH

    def _launch(self, name: str, threads: int, *arguments: Any) -> None:
        kernel = self._gpu.kernel("corpus.cu", name, self._constants)
        kernel.launch(blocks_for(threads), THREADS, self._text, *arguments)

    def _on_segments(self, name: str, *arguments: Any) -> None:
        for part in chunks(self._segments, _SEGMENTS_PER_LAUNCH):
            self._launch(name, part.stop - part.start, part.start, *arguments)
        self._symbols, is_unsuited = self._text.notes.get().tolist()
        if is_unsuited:
            raise Unsuited("it has a very long line, or spells out the word for a line's end")

    def vocabulary(self) -> Vocabulary:
        """In the order of first occurrence."""
        gpu, count = self._gpu, self._symbols
        described = gpu.empty((3, count), np.int64)
        self._launch("describe_symbols", count, count, described)
        places, sizes, counts = described.get()
        order = np.argsort(places)
        starts = offsets_of(sizes[order])
        spelled = gpu.zeros(int(starts[-1]) + PADDING, np.uint8)
        self._launch("number_symbols", count, count, gpu.upload(order), gpu.upload(starts), spelled)
        strings = Strings(spelled.get(), starts)
        return Vocabulary(strings, strings.keyed().keys, counts[order])

    def corpus(self, plan: Plan, prefix: bytes) -> _Arrays:
        gpu, (starts, subwords) = self._gpu, plan.subwords
        arrays = plan.rows, starts if len(subwords) else starts[:0], subwords, padded(prefix)
        staged = gpu.upload_fields(_AssemblyPlan(*arrays, len(prefix), plan.grouping))
        extents = gpu.zeros((self._segments + 1, len(_Arrays._fields)), np.int64)
        self._on_segments("assemble", staged, extents, _MEASURE, self._arrays(0, 0, 0, 0))
        summed = extents.get().cumsum(axis=0)
        extents.set(summed)
        out = self._arrays(*summed[-1].tolist())
        self._on_segments("assemble", staged, extents, _FILL, out)
        return out

    def _arrays(self, tokens: int, bags: int, lines: int, verdicts: int) -> _Arrays:
        gpu = self._gpu
        offsets = gpu.zeros(bags + 1, np.int64), gpu.zeros(lines + 1, np.int64)
        return _Arrays(gpu.empty(tokens, np.int32), *offsets, gpu.empty(verdicts, np.uint8))


def read_training_data(gpu: Gpu, source: Source, settings: Settings) -> tuple[Dictionary, Corpus]:
    """What the function of this name in `text/reader.py` gives, for plain tokens."""
    with gpu.active():
        text = _upload(gpu, source, usable_threads(settings.thread))
        size = len(text) - len(END_TOKEN) - PADDING
        if not size:
            raise Unsuited("it is empty")
        head, reader = text[: min(size, HEAD_SIZE)].get().tobytes(), _Reader(gpu, text, settings)
        seen = reader.vocabulary()
        if not settings.traits.ends_lines and WEIGHT_MARKER in seen.strings.data.tobytes():
            raise Unsuited("it has weights")
        dictionary, plan = plan_training_data(seen, source.name, settings, Spelling())
        out = reader.corpus(plan, os.fsencode(settings.label))
        del reader, text
        gpu.release_memory()
        report_examples(source.name, head, source.line_number, out.verdicts.get(), settings)
        # A corpus that leaves training too little room is streamed from the host.
        needed = 4 * training_bytes(sum(Regions.of(dictionary, settings)), settings) + out.tokens.nbytes
        tokens: Any = TokensOnGpu(gpu, out.tokens) if gpu.free_memory() > needed else out.tokens.get()
        unweighted = np.empty(0, np.float32)
        return dictionary, Corpus(tokens, unweighted, out.bag_starts.get(), out.line_starts.get(), unweighted)
