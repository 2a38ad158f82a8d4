"""The line of JSON that follows a model in StarSpace's or fastText's format, where those programs stop reading.

It holds what their formats have no place for. Its last key is the CRC-32 of every byte of the file before that key.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embedgpu.formats import checksums, contents
from embedgpu.formats.contents import Contents, Damaged, Seal

_START = b"\nembedgpu "
_END = b'"checksum": "%08x"}\n'
_END_PATTERN = re.compile(rb'"checksum": "([0-9a-f]{8})"\}\n')
_END_BYTES = len(_END % 0)
_FLOAT_BYTES = 4


def _before_checksum(description: dict[str, Any]) -> bytes:
    """Spaces make the trailer as long as a whole number of floats, which `fasttext.aligned_byte` counts on."""
    text = _START + json.dumps(description).encode().removesuffix(b"}") + b", "
    return text + b" " * (-(len(text) + _END_BYTES) % _FLOAT_BYTES)


def size_of(description: dict[str, Any]) -> int:
    return len(_before_checksum(description)) + _END_BYTES


def appended(parts: Iterable[Any], description: dict[str, Any], threads: int) -> Iterator[Any]:
    """The parts of a file, and then its trailer."""
    crc = yield from checksums.summed_in_passing(parts, threads)
    text = _before_checksum(description)
    yield text + _END % checksums.crc32(text, crc)


def _seal_of(data: np.ndarray) -> Seal | None:
    end = _END_PATTERN.fullmatch(data[-_END_BYTES:].tobytes())
    if not end:
        return None
    recorded = int(end[1], 16)
    return Seal(recorded, lambda threads: checksums.crc_of(data[:-_END_BYTES], threads) == recorded)


def is_at(data: np.ndarray, start: int) -> bool:
    """Whether the file goes on with a trailer of ours, even a cut or damaged one."""
    head = data[start : start + len(_START)].tobytes()
    return bool(_seal_of(data) or (head.strip() and _START.startswith(head)))


def read(data: np.ndarray, start: int, bare: Contents) -> Contents:
    """What the file holds before the trailer, with all that the trailer adds."""
    if data[start : start + len(_START)].tobytes() != _START:
        raise Damaged("what follows its table is cut short or damaged")
    text, seal = data[start + len(_START) :].tobytes(), _seal_of(data)
    stored, spelling, history = contents.parse_description(text)
    if not seal and json.loads(text)["version"] != 1:  # Version 1 has no checksum.
        raise Damaged("the checksum at its end is cut short or damaged")
    calibration = contents.parse_calibration(text, bare.dictionary)
    return Contents(stored, bare.dictionary.with_spelling(spelling), bare.tables, history, seal, calibration)
