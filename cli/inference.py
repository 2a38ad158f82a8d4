"""`embedgpu predict`: one result for each line, in order, as the lines arrive."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import EmbedFlags, PredictFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import Flags
from embedgpu.console.streams import emit
from embedgpu.console.transcript import warn_of_threshold
from embedgpu.core.texts import Texts
from embedgpu.errors import SettingsError
from embedgpu.formats import results
from embedgpu.model import Model
from embedgpu.prediction import feeds
from embedgpu.prediction.feeds import Page
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Found
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import compress, compression_named
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import format_named
from embedgpu.text.kinds import tables_refused
from embedgpu.text.source import Source


def model_and_lines(arguments: Arguments[PredictFlags] | Arguments[EmbedFlags]) -> tuple[Model, Source]:
    path, name = (*arguments.positional, "-")[:2]
    source = Source.single(name)
    if output := arguments.own.output:
        atomic.check_output(output)
    model = embedgpu.load(path, **arguments.settings)  # Meanwhile CUDA starts.
    require_device(Flags(**arguments.given))
    return model, replace(source, refused=tables_refused(model.predictor.model.settings.label_doc))


def lines_to_predict(model: Model, source: Source) -> feeds.Feed:
    return feeds.of_lines(source, model.predictor.model, interactive=not Path(source.name).is_file())


class Results:
    """Where the listings of `predict` and `search` go, and in which format."""

    def __init__(self, command: str, output: FilePath | None, chosen_format: str) -> None:
        named = format_named(str(output or ""))
        if named not in (None, Format.JSON_LINES, Format.DELIMITED):
            raise SettingsError(f"{command} writes TSV or JSON Lines, so its output should not be named '{output}'.")
        self._output, self._compression = output, compression_named(output or "")
        self._as_json = chosen_format == "jsonl" if chosen_format else named is Format.JSON_LINES

    def write(
        self, predictor: Predictor, index: CandidateIndex, feed: feeds.Feed, flags: Flags, *,
        text_ids: list[Any] | None = None, shows_names: bool = True,
    ) -> None:  # fmt: skip
        """Answer each text of the feed."""
        search = predictor.search(index, flags.k, flags.threshold, exclude_input=flags.exclude_input)
        indices, own_ids = index.candidates.indices, index.all_ids()
        names = search.names_for_writing() if shows_names else results.Names.of([], indices)
        candidate_ids = results.Names.of(own_ids, indices) if own_ids else None

        def finish(page: Page, found: Found) -> bytes | memoryview:
            assert isinstance(page.inputs, Texts)
            text = results.listings(
                page.inputs, names, found.ranking.top_ids, found.ranking.top_scores, found.known, self._as_json,
                candidate_ids=candidate_ids,
                text_ids=results.Names.of(text_ids[page.rows], np.empty(0, np.int64)) if text_ids else None,
            ).data  # fmt: skip
            return compress(text, self._compression) if self._compression else text

        self._send(predictor.stream(search, feed, finish))

    def _send(self, lines: Iterator[bytes | memoryview]) -> None:
        if self._output:
            ending = [compress(b"", self._compression)] if self._compression else []  # Such a file is never empty.
            atomic.write_files({self._output: itertools.chain(lines, ending)})
        else:
            for some in lines:
                emit(some)


def run_predict(arguments: Arguments[PredictFlags]) -> None:
    flags, output = Flags(**arguments.given), Results("predict", arguments.own.output, arguments.own.format)
    model, source = model_and_lines(arguments)
    predictor = model.predictor
    if arguments.own.probabilities:
        if flags.basedoc is not None:
            raise SettingsError("Probabilities are those of all the labels, so they take no -basedoc.")
        index = predictor.probable_labels
    else:
        warn_of_threshold(predictor.model, flags)
        index = predictor.labels if flags.basedoc is None else predictor.index(flags.basedoc)
    output.write(predictor, index, lines_to_predict(model, source), flags)
