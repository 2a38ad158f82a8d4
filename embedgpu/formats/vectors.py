"""Vectors as text: StarSpace's TSV, word2vec's with its `count dim` header, and the Embedding Projector's files."""

import codecs
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import Strings, SymbolTable, gather_strings, pack_strings
from embedgpu.core.tables import Regions, Tables, empty_storage
from embedgpu.formats import contents, rows
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.system import streams
from embedgpu.system.threads import chunks, ordered_map
from embedgpu.text.diagnose import quote
from embedgpu.text.kinds import require_text

log = logging.getLogger("embedgpu")
_COMPOSED_AT_ONCE = 1 << 23  # Numbers.
_TAB, _LF, _CR, _SPACE = b"\t\n\r "
_CONFIG = b'embeddings {\n  tensor_name: "embedgpu"\n  tensor_path: "vectors.tsv"\n  metadata_path: "metadata.tsv"\n}\n'


def _symbols_without(model: ModelData, forbidden: bytes, format_name: str) -> Strings:
    symbols = model.dictionary.symbols
    if not any((symbols.data[: symbols.starts[-1]] == byte).any() for byte in forbidden):
        return symbols
    log.warning(f"{format_name} cannot hold the white space in some symbols; it is written as %09, %0A or %20")
    pattern = re.compile(b"[%s]" % forbidden)
    return pack_strings(pattern.sub(lambda match: b"%%%02X" % match[0][0], symbol) for symbol in symbols.as_list())


def _named_rows(model: ModelData, symbols: Strings, separator: bytes, threads: int) -> Iterator[Any]:
    dim = model.settings.dim
    if not (model.settings.maxn or model.tables.on_device):
        yield from rows.format_named_rows(model.tables.rows_of_both, dim, symbols, separator, threads)
        return
    parts = [np.arange(part.start, part.stop) for part in chunks(symbols.size, _COMPOSED_AT_ONCE // dim)]
    for which, vectors in zip(parts, ordered_map(model.symbol_vectors, parts, min(threads, 2)), strict=True):
        yield from rows.format_named_rows(vectors, dim, symbols.take(which), separator, threads)


def encode_tsv(model: ModelData, threads: int) -> Iterator[Any]:
    yield from _named_rows(model, _symbols_without(model, b"\t\n", "TSV"), b"\t", threads)


def word_names(model: ModelData, format_name: str) -> Strings:
    """As fastText does, it leaves out the labels of fastText's models."""
    symbols = _symbols_without(model, b" \t\n", format_name)
    return symbols.take(model.tables.regions.ids("words")) if model.settings.traits.outputs else symbols


def encode_vec(model: ModelData, threads: int) -> Iterator[Any]:
    symbols = word_names(model, ".vec")
    yield b"%d %d\n" % (symbols.size, model.settings.dim)
    yield from _named_rows(model, symbols, b" ", threads)


def encode_output(model: ModelData, threads: int) -> Iterator[Any]:
    """The vectors that a fastText model scores its inputs against, in the format of `.vec`."""
    which, table = model.output_rows()
    symbols = _symbols_without(model, b" \t\n", ".output").take(which)
    yield b"%d %d\n" % (symbols.size, model.settings.dim)
    yield from rows.format_named_rows(np.ascontiguousarray(table), model.settings.dim, symbols, b" ", threads)


def _metadata_line(model: ModelData, row: int) -> bytes:
    name = " ".join(str(model.name_of(row)).encode(errors="surrogateescape").decode(errors="backslashreplace").split())
    kind = "word" if row < model.dictionary.word_count else "label"
    return f"{name or '(empty)'}\t{kind}\t{model.dictionary.counts[row]}\n".encode()


def projector_files(model: ModelData) -> dict[str, Iterable[bytes]]:
    """The name and the lines of each file of TensorFlow's Embedding Projector."""
    count = len(model.dictionary)
    vectors = (
        b"%s\n" % line[1:]
        for part in chunks(count, 4096)
        for line in rows.format_numbers(model.symbol_vectors(np.arange(part.start, part.stop)), b"\t")
    )
    metadata = [b"symbol\tkind\tcount\n", *(_metadata_line(model, row) for row in range(count))]
    return {"vectors.tsv": vectors, "metadata.tsv": metadata, "projector_config.pbtxt": [_CONFIG]}


@compiled
def _find_in_lines(text: np.ndarray, starts: np.ndarray, stops: np.ndarray, byte: int, out: np.ndarray) -> None:
    for line in range(len(starts)):
        position = starts[line]
        while position < stops[line] and text[position] != byte and text[position] != _TAB:
            position += 1
        out[line] = position


def _as_utf8(data: np.ndarray, name: str) -> np.ndarray:
    encoding = streams.marked_encoding(data[:4].tobytes())
    if encoding == "utf-8":
        return data[len(codecs.BOM_UTF8) :]
    if encoding:
        return np.frombuffer(bytearray().join(streams.utf8_chunks(name, streams.as_stream([data.tobytes()]))), np.uint8)
    return data


def _lines(data: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, stop and number of each line that is not blank."""
    ends = rows.find_all(data, 0, _LF, threads)
    if not len(ends):
        ends = rows.find_all(data, 0, _CR, threads)
    starts, stops = np.append(0, ends + 1), np.append(ends, len(data))
    kept = stops > starts
    for line in np.flatnonzero(kept)[data[starts[kept]] <= _SPACE]:
        kept[line] = bool(data[starts[line] : stops[line]].tobytes().strip())
    return starts[kept], stops[kept], np.flatnonzero(kept) + 1


def _first_of_each(symbols: Strings, storage: np.ndarray, name: str) -> tuple[Strings, np.ndarray]:
    table = SymbolTable()
    ids = table.add(symbols.keyed())
    if len(table) == symbols.size:
        return symbols, storage
    repeated = quote(table.strings.at(int(table.counts.argmax())))
    log.warning(
        f"'{name}' repeats {symbols.size - len(table):,} symbols, such as {repeated}; the first of each is used"
    )
    first = np.unique(ids, return_index=True)[1]
    return symbols.take(first), np.ascontiguousarray(storage[:, first])


def as_contents(symbols: Strings, storage: np.ndarray, name: str, label_prefix: bytes) -> Contents:
    """For the formats that hold nothing but symbols and their vectors."""
    symbols, storage = _first_of_each(symbols, storage, name)
    if not symbols.data[: symbols.starts[-1]].all():
        raise Damaged("a symbol holds a NUL byte")
    is_label, dim = symbols.start_with(label_prefix), storage.shape[2]
    symbols, counts = contents.words_first(symbols, np.ones(symbols.size, np.int64), is_label, storage)
    spelling = contents.starspace_spelling(symbols, empty_tokens=bool((np.diff(symbols.starts) == 0).any()))
    dictionary = Dictionary(symbols, counts, int((~is_label).sum()), symbols.size, spelling)
    tables = Tables(storage, dim, Regions(dictionary.word_count, dictionary.label_count))
    return Contents({"dim": dim}, dictionary, tables, [])


def read(data: np.ndarray, name: str, label_prefix: bytes, threads: int) -> tuple[Contents, bool]:
    """Also returns whether the file has word2vec's header."""
    data = _as_utf8(data, name)
    require_text(data[: streams.HEAD_SIZE].tobytes())
    starts, stops, numbers = _lines(data, threads)
    streams.check_line_length(name, int((stops - starts).max(initial=0)))
    head = [data[start:stop].tobytes() for start, stop in zip(starts[:2], stops[:2], strict=True)]
    if not head:
        raise Damaged("it is empty")
    # A first line of two integers is a header, unless the rest shows that it is a row of one number.
    header = re.fullmatch(rb"(\d{1,18})[ \t](\d{1,18})\s*", head[0])
    has_header = False
    if header and len(head) > 1 and (len(head[1].split()) != 2 or header.groups() == (b"%d" % (len(starts) - 1), b"1")):
        has_header = True
        starts, stops, numbers = starts[1:], stops[1:], numbers[1:]
        if int(header[1]) != len(starts):
            raise Damaged(f"its first line announces {int(header[1]):,} rows, and it has {len(starts):,}")
        first_row, dim = head[1], int(header[2])
    else:
        first_row = head[0]
        dim = len(first_row.partition(b"\t" if b"\t" in first_row else b" ")[2].split())
    symbol_ends = np.empty_like(starts)
    _find_in_lines(data, starts, stops, _TAB if b"\t" in first_row else _SPACE, symbol_ends)
    if dim == 0 or b"\0" in first_row:
        raise Damaged("it is not a StarSpace, fastText, safetensors, TSV or word2vec model")

    # A line too short for its numbers ends the reading, so a damaged file cannot ask for a huge table.
    too_short = np.flatnonzero(stops - symbol_ends < 2 * dim)
    readable = int(too_short[0]) if len(too_short) else len(starts)
    storage = empty_storage(1, readable, dim)
    fault = rows.parse_rows(data, symbol_ends[:readable], stops[:readable], storage[0], threads, commas=False)
    if fault or len(too_short):
        row = fault.row if fault else readable
        is_bad_number = fault and fault.kind == rows.BAD_NUMBER
        problem = "a value that is not a finite number" if is_bad_number else f"not {dim} numbers"
        line = quote(data[starts[row] : stops[row]].tobytes())
        kind = "" if row else "it is not a StarSpace, fastText or safetensors model, and as text, "
        raise Damaged(f"{kind}line {numbers[row]} has {problem}: {line}")
    if not data[-1:].tobytes().isspace():  # A number that has lost digits is still a number.
        raise Damaged("it stops at its last number, which may be cut short. If the file is whole, end its last line")

    return as_contents(gather_strings(data, starts, symbol_ends), storage, name, label_prefix), has_header
