"""`embedgpu predict` and `embedgpu embed`: one result for each line, in order, as the lines arrive."""

import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import EmbedFlags, PredictFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import Flags
from embedgpu.console.streams import emit, remark
from embedgpu.inference.queries import read_lines
from embedgpu.inference.search import Predictions
from embedgpu.model import Model
from embedgpu.system import atomic
from embedgpu.system.threads import chunks
from embedgpu.text.source import Source

_PLACES_AT_ONCE = 1 << 20  # In the listings of `predict`.
_FLOATS_AT_ONCE = 1 << 24


def _open(arguments: Arguments[PredictFlags] | Arguments[EmbedFlags]) -> tuple[Model, Iterator[list[bytes]]]:
    path, name = (*arguments.positional, "-")[:2]
    source = Source.single(name)
    if output := arguments.own.output:
        atomic.check_output(output, [path, name, arguments.given.get("basedoc")])
    require_device(Flags(**arguments.given))
    model = embedgpu.load(path, **arguments.settings)
    return model, (lines.texts for lines in read_lines(source, model._data, interactive=not Path(name).is_file()))


def _at_most(lines: int, batches: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
    """A block of short lines can ask for results that are a thousand times its size."""
    return (texts[part] for texts in batches for part in chunks(len(texts), lines))


def _cell(value: object) -> str:
    """Text that a CSV reader keeps in one cell, and that a spreadsheet does not take for a formula."""
    text = str(value).replace("\r", " ").replace("\n", " ")
    if isinstance(value, str) and re.match(r"'*[=+\-@]", text):
        text = "'" + text
    return '"{}"'.format(text.replace('"', '""')) if re.search('[\t"]', text) else text


def _result_lines(texts: list[bytes], found: Predictions, as_json: bool) -> Iterator[bytes]:
    cell_of = functools.cache(_cell)
    for line, known, *row in zip(texts, found.known.tolist(), found.indices, found.labels, found.scores, strict=True):
        text, entries = line.decode(errors="surrogateescape"), zip(*(each.tolist() for each in row), strict=True)
        if as_json:
            best = [
                {"index": index, "label": label, "score": float(f"{score:g}")}
                for index, label, score in entries
                if index >= 0
            ]
            # Bytes that are not UTF-8 become \udcXX escapes.
            yield (
                json.dumps({"text": text, "known": known, "predictions": best}, ensure_ascii=False).encode(
                    errors="backslashreplace"
                )
                + b"\n"
            )
        else:
            cells = (
                f"\t{index}\t{cell_of(label)}\t{score:g}" if index >= 0 else "\t\t\t" for index, label, score in entries
            )
            yield f"{_cell(text)}{''.join(cells)}\n".encode(errors="surrogateescape")


def run_predict(arguments: Arguments[PredictFlags]) -> None:
    output, flags = arguments.own.output, Flags(**arguments.given)
    as_json = arguments.own.format == "jsonl" or (
        not arguments.own.format and str(output).endswith((".jsonl", ".json"))
    )
    model, batches = _open(arguments)
    candidates = model.index(flags.basedoc) if flags.basedoc else None
    # This also refuses a model without labels before waiting for input.
    places = model.predict([], flags.k, candidates=candidates).indices.shape[1]
    results = (
        b"".join(
            _result_lines(
                texts, model.predict(texts, flags.k, candidates=candidates, exclude_input=flags.exclude_input), as_json
            )
        )
        for texts in _at_most(_PLACES_AT_ONCE // max(1, places), batches)
    )
    if output:
        atomic.write_files({output: results})
    else:
        for result in results:
            emit(result)


def _npy_header(rows: int, dim: int) -> bytes:
    """NumPy pads it so that its length does not depend on the number of rows."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)})
    return header.getvalue()


def run_embed(arguments: Arguments[EmbedFlags]) -> None:
    side, path = arguments.own.side, arguments.own.output
    atomic.refuse_stream(path, "a .npy file starts with its length")
    model, batches = _open(arguments)
    rows = empty = 0
    with atomic.replacing(path) as file:
        file.write(_npy_header(0, model.dim))
        for texts in _at_most(_FLOATS_AT_ONCE // model.dim, batches):
            vectors = (
                model.word_vectors(texts)
                if side == "word"
                else model.embed(texts, side="rhs" if side == "rhs" else "lhs")
            )
            file.write(vectors.data)
            rows, empty = rows + len(vectors), empty + int((~vectors.any(axis=1)).sum())
        file.seek(0)
        file.write(_npy_header(rows, model.dim))
    remark(f"Wrote {rows:,} vectors of {model.dim} to {path}; {empty:,} are zero, for lines without a known word.")
