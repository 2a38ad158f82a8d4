"""`embedgpu predict` and `embedgpu embed`: one result for each line, in order, as the lines arrive."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import EmbedFlags, PredictFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import Flags
from embedgpu.console.streams import emit, remark
from embedgpu.console.transcript import warn_of_threshold
from embedgpu.core.texts import Texts
from embedgpu.errors import SettingsError
from embedgpu.formats import results
from embedgpu.model import Model
from embedgpu.prediction import feeds
from embedgpu.prediction.feeds import Page
from embedgpu.prediction.queries import read_lines
from embedgpu.prediction.ranking import NUMBERS_PER_BATCH, Found
from embedgpu.system import atomic
from embedgpu.system.streams import compress, compression_named, content_ending
from embedgpu.system.threads import chunks
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import format_named
from embedgpu.text.kinds import tables_refused
from embedgpu.text.source import Source


def _open(arguments: Arguments[PredictFlags] | Arguments[EmbedFlags]) -> tuple[Model, Source]:
    path, name = (*arguments.positional, "-")[:2]
    source = Source.single(name)
    if output := arguments.own.output:
        atomic.check_output(output)
    model = embedgpu.load(path, **arguments.settings)  # Meanwhile CUDA starts.
    require_device(Flags(**arguments.given))
    return model, replace(source, refused=tables_refused(model.predictor.model.settings.label_doc))


def lines_to_predict(model: Model, source: Source) -> feeds.Feed:
    return feeds.of_lines(source, model.predictor.model, interactive=not Path(source.name).is_file())


def _is_for_json(own: PredictFlags) -> bool:
    named = format_named(str(own.output or ""))
    if named not in (None, Format.JSON_LINES, Format.DELIMITED):
        raise SettingsError(f"predict writes TSV or JSON Lines, so its output should not be named '{own.output}'.")
    return own.format == "jsonl" if own.format else named is Format.JSON_LINES


def run_predict(arguments: Arguments[PredictFlags]) -> None:
    output, flags = arguments.own.output, Flags(**arguments.given)
    as_json, compression = _is_for_json(arguments.own), compression_named(output or "")
    model, source = _open(arguments)
    predictor = model.predictor
    if arguments.own.probabilities:
        if flags.basedoc is not None:
            raise SettingsError("Probabilities are those of all the labels, so they take no -basedoc.")
        index = predictor.probable_labels
    else:
        warn_of_threshold(predictor.model, flags)
        index = predictor.labels if flags.basedoc is None else predictor.index(flags.basedoc)
    search = predictor.search(index, flags.k, flags.threshold, exclude_input=flags.exclude_input)
    names, feed = search.names_for_writing(), lines_to_predict(model, source)

    def finish(page: Page, found: Found) -> bytes | memoryview:
        assert isinstance(page.inputs, Texts)
        ids, scores = found.ranking.top_ids, found.ranking.top_scores
        text = results.listings(page.inputs, names, ids, scores, found.known, as_json).data
        return compress(text, compression) if compression else text

    lines = predictor.stream(search, feed, finish)
    if output:
        ending = [compress(b"", compression)] if compression else []  # A compressed file is never empty.
        atomic.write_files({output: itertools.chain(lines, ending)})
    else:
        for some in lines:
            emit(some)


def _vectors(model: Model, source: Source, side: str) -> Iterator[np.ndarray]:
    if side == "word":
        batches = (lines.texts for lines in read_lines(source, model.predictor.model, interactive=False))
        most = NUMBERS_PER_BATCH // model.dim
        return (model.word_vectors(words[part]) for words in batches for part in chunks(len(words), most))
    feed = feeds.of_lines(source, model.predictor.model)
    return model.predictor.stream(model.predictor.embedding(side), feed, lambda page, vectors: vectors)


def _npy_header(rows: int, dim: int) -> bytes:
    """NumPy pads it so that its length does not depend on the number of rows."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)})
    return header.getvalue()


def run_embed(arguments: Arguments[EmbedFlags]) -> None:
    side, path = arguments.own.side, arguments.own.output
    if compression_named(path) or format_named(path) or content_ending(path) in (".txt", ".vec", ".npz"):
        raise SettingsError(f"embed writes NumPy's .npy format, so its output should not be named '{path}'.")
    atomic.refuse_stream(path, "a .npy file starts with its length")
    model, source = _open(arguments)
    rows = empty = 0
    with atomic.replacing(path) as file:
        file.write(_npy_header(0, model.dim))
        for vectors in _vectors(model, source, side):
            file.write(vectors.data)
            rows, empty = rows + len(vectors), empty + int((~vectors.any(axis=1)).sum())
        file.seek(0)
        file.write(_npy_header(rows, model.dim))
    remark(f"Wrote {rows:,} vectors of {model.dim} to {path}; {empty:,} are zero, for lines without a known word.")
