"""word2vec's binary format: a line `count dim`, then each word, a space and its vector as float32."""

import re
from collections.abc import Iterator

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import gather_strings
from embedgpu.core.tables import empty_storage
from embedgpu.formats import vectors
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.system.threads import chunks, for_each
from embedgpu.text.diagnose import quote

_HEADER = re.compile(rb"(\d{1,18}) (\d{1,9}) *\n")
_LONGEST_HEADER = 64
_SAMPLE_BYTES = 4096
_LONGEST_NUMBER = 64
_FLOATS_PER_TASK = 1 << 18
_LF, _SPACE = b"\n "


def encode(model: ModelData, threads: int) -> Iterator[bytes]:
    symbols, dim = vectors.word_names(model, "word2vec's format"), model.settings.dim
    yield b"%d %d\n" % (symbols.size, dim)
    for rows in (np.arange(part.start, part.stop) for part in chunks(symbols.size, _FLOATS_PER_TASK // dim)):
        pairs = zip(symbols.take(rows).as_list(), model.symbol_vectors(rows), strict=True)
        yield b"".join(b"%b %b\n" % (word, vector.tobytes()) for word, vector in pairs)


def recognises(data: np.ndarray) -> bool:
    """The text format has the same header. Here no row of numbers follows it, but bytes that text does not have."""
    if not (header := _HEADER.match(data[:_LONGEST_HEADER].tobytes())):
        return False
    dim, body = int(header[2]), data[header.end() :]
    fields = body[: _SAMPLE_BYTES + _LONGEST_NUMBER * dim].tobytes().lstrip(b"\r\n").partition(b"\n")[0].split()
    if len(fields) > dim and re.fullmatch(rb"[-+.\deE]*", b"".join(fields[len(fields) - dim :])):
        return False
    return bool(re.search("[\0-\x08\x0e-\x1f\ufffd]", body[:256].tobytes().decode(errors="replace").rstrip("\ufffd")))


@compiled
def _find_words(data: np.ndarray, position: int, vector_bytes: int, starts: np.ndarray, stops: np.ndarray) -> int:
    """Returns where the last vector ends, which in a file that is cut short is past its end."""
    for i in range(len(starts)):
        if position < len(data) and data[position] == _LF:  # word2vec writes one after each vector; gensim does not.
            position += 1
        starts[i] = position
        while position < len(data) and data[position] != _SPACE:
            position += 1
        stops[i] = position
        position += 1 + vector_bytes
    return position


def read(data: np.ndarray, name: str, label_prefix: bytes, threads: int) -> Contents:
    header = _HEADER.match(data[:_LONGEST_HEADER].tobytes())
    assert header
    count, dim = int(header[1]), int(header[2])
    misfit = f"as word2vec's binary format, it does not hold the {count:,} vectors of {dim:,} that it announces"
    if not 0 < count * (1 + 4 * dim) <= len(data):
        raise Damaged(misfit)
    starts, stops = np.empty(count, np.int64), np.empty(count, np.int64)
    end = _find_words(data, header.end(), 4 * dim, starts, stops)
    if end > len(data) or data[end : end + _SAMPLE_BYTES].tobytes().strip():
        raise Damaged(misfit)
    symbols, storage = gather_strings(data, starts, stops), empty_storage(1, count, dim)
    vector_at = np.lib.stride_tricks.sliding_window_view(data, 4 * dim)

    def copy(part: slice) -> None:
        storage[0, part] = rows = vector_at[stops[part] + 1].view("<f4")
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise Damaged(f"the vector of {quote(symbols.at(part.start + int(finite.argmin())))} is not finite")

    for_each(copy, chunks(count, _FLOATS_PER_TASK // dim), threads)
    return vectors.as_contents(symbols, storage, name, label_prefix)
