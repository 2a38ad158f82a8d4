"""`embedgpu predict`: one result for each line, in order, as the lines arrive."""

import itertools
from dataclasses import replace
from pathlib import Path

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
from embedgpu.prediction.ranking import Found
from embedgpu.system import atomic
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


def _is_for_json(own: PredictFlags) -> bool:
    named = format_named(str(own.output or ""))
    if named not in (None, Format.JSON_LINES, Format.DELIMITED):
        raise SettingsError(f"predict writes TSV or JSON Lines, so its output should not be named '{own.output}'.")
    return own.format == "jsonl" if own.format else named is Format.JSON_LINES


def run_predict(arguments: Arguments[PredictFlags]) -> None:
    output, flags = arguments.own.output, Flags(**arguments.given)
    as_json, compression = _is_for_json(arguments.own), compression_named(output or "")
    model, source = model_and_lines(arguments)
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
