"""Synthetic corpora whose words follow Zipf's law. The first word of a line gives its label away."""

from pathlib import Path

import numpy as np

from embedgpu.compiled.jit import compiled, helper
from embedgpu.compiled.random import below, draw
from embedgpu.system.threads import ordered_map

LABELS = 100
_TOKENS_PER_BLOCK = 1 << 19
_LABEL_PREFIX = np.frombuffer(b"__label__", np.uint8)
_MOST_BYTES_PER_TOKEN = 12


@helper
def _spell(number: int, first_letter: int, out: np.ndarray, size: int) -> int:
    """At least four letters, so that tokens are as long as in English text."""
    letters = 0
    while number or letters < 4:
        out[size + letters] = first_letter + number % 26
        number //= 26
        letters += 1
    out[size + letters] = ord(" ")
    return size + letters + 1


@compiled
def _fill(block: int, lines: int, length: int, vocabulary: int, cue_offset: int, sentence: int, out: np.ndarray) -> int:
    size = 0
    for line in range(lines):
        key = draw(np.uint64(block), line)
        label = below(key, LABELS)
        size = _spell(cue_offset + label, ord("A"), out, size)
        for place in range(2, length):
            size = _spell(int(float(vocabulary) ** (draw(key, place) / 2.0**64)), ord("a"), out, size)
            if sentence and place % sentence == 0:
                out[size - 1] = ord("\t")
        if not sentence:
            for byte in _LABEL_PREFIX:
                out[size] = byte
                size += 1
        size = _spell(label, ord("A"), out, size)
        out[size - 1] = ord("\n")
    return size


def lines(block: int, count: int, length: int, vocabulary: int, late: bool = False, sentence: int = 0) -> np.ndarray:
    """`late` lines have first words of their own. With `sentence`, lines are labelDoc documents of that length."""
    out = np.empty(count * (length + 2) * _MOST_BYTES_PER_TOKEN, np.uint8)
    return out[: _fill(block, count, length, vocabulary, LABELS * late, sentence, out)]


def write(path: Path, tokens: int, length: int, vocabulary: int, threads: int, sentence: int = 0) -> Path:
    """The last twentieth is `late`, so a model that knows its cues has trained on the end of the corpus."""
    per_block = max(1, _TOKENS_PER_BLOCK // length)
    blocks = -(-tokens // (per_block * length))

    def block_of(number: int) -> np.ndarray:
        return lines(number, per_block, length, vocabulary, number >= 0.95 * blocks, sentence)

    with path.open("wb") as file:
        for block in ordered_map(block_of, range(blocks), threads):
            file.write(block.data)
    return path
