"""`embedgpu test`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import QUERYING
from embedgpu.cli.flags import Arguments, warn_of_unused
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import SPECS, Flags
from embedgpu.console import transcript
from embedgpu.console.streams import emit, say, status_on_stderr
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation import evaluation, holdout, unknowns
from embedgpu.evaluation.meter import Meter
from embedgpu.evaluation.metrics import Metrics
from embedgpu.formats import files
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import atomic
from embedgpu.text.inputs import TextInput
from embedgpu.text.source import Source

_TEST_FLAGS = QUERYING | {name for name, spec in SPECS.items() if spec.group == "Test"}
_TEST_FLAGS |= {"test_file", "model", "compress_file", "num_gz_file", "seed"}


def run_test(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    with status_on_stderr(flags.json == "-"):
        if files.holds_fasttext(flags.model):
            metrics = _test_fasttext(arguments, flags)
        else:
            metrics = _test(arguments, flags)
        if not metrics:
            return
        if flags.held_out and metrics.ndcg_at_k is not None:
            say(f"Recall@{metrics.k}: {metrics.mean_recall_at_k:g} NDCG@{metrics.k}: {metrics.ndcg_at_k:g}")
        if flags.all_metrics:
            transcript.more_metrics(metrics)
    if flags.json:
        text = json.dumps(dataclasses.asdict(metrics), indent=1).encode() + b"\n"
        if flags.json == "-":
            emit(text)
        else:
            atomic.write_files({flags.json: [text]})


def _test_sources(flags: Flags) -> tuple[TextInput, list[TextInput]]:
    """The test set and the true examples, once the outputs and the device have been checked."""
    assert flags.test_file
    source = TextInput.at(flags.test_file, flags)
    known = [TextInput(Source.single(path).read_with(flags)) for path in flags.filter_by.split(",") if path]
    inputs = [flags.model, flags.basedoc, flags.held_out, *(path for each in (source, *known) for path in each.paths)]
    for path in filter(None, (flags.prediction_file, None if flags.json == "-" else flags.json)):
        atomic.check_output(path, inputs)
    require_device(flags)
    return source, known


def _test_settings(arguments: Arguments, flags: Flags) -> dict[str, Any]:
    """The seed that trained a model is not that of its test, so that all models get the same draws."""
    return arguments.settings | {"seed": flags.seed}


def _request(model: ModelData, flags: Flags, known: list[TextInput], k: int, top_k: bool) -> evaluation.Request:
    others = [each.examples_for(model) for each in known]
    return evaluation.Request(
        k, flags.prediction_file, flags.exclude_lhs, flags.exclude_input, others, top_k, flags.threshold
    )


def _test(arguments: Arguments, flags: Flags) -> Metrics | None:
    assert flags.model
    transcript.arguments(flags)
    warn_of_unused(arguments.given, _TEST_FLAGS, "test")
    (source, known), top_k = _test_sources(flags), bool(flags.all_metrics or flags.json or flags.held_out)
    model, kind, _ = transcript.load_model(flags.model, _test_settings(arguments, flags), flags.verbose)
    if model.settings.traits.tool is Tool.FASTTEXT:  # It came through a pipe, or compressed.
        return _test_fasttext(arguments, flags, model)
    if not flags.prediction_file:
        idle = {"k": flags.k, "exclude_lhs": flags.exclude_lhs}
        warn_of_unused(idle, {"k"} if top_k else set(), "without -predictionFile, test")
    if not top_k:
        warn_of_unused({"threshold": flags.threshold}, set(), "without -allMetrics or -json, test")
    model = model.for_testing()
    evaluation.require_testable(model.settings, bool(known), bool(flags.held_out))
    candidates = Candidates.of(model, flags.basedoc)

    def when_read(examples: int) -> None:
        transcript.examples_loaded(source.name, examples)
        if kind.is_complete:
            transcript.candidates(candidates, flags.basedoc)
            transcript.loaded_arguments(model.settings)
        transcript.candidates(candidates, flags.basedoc)

    request = _request(model, flags, known, flags.k, top_k)
    if flags.held_out:
        later = None if flags.held_out == holdout.LAST else TextInput(Source.single(flags.held_out).read_with(flags))
        histories = holdout.read(model, source, later)
        metrics = printed = evaluation.evaluate(model, histories, candidates, request)
        when_read(printed.examples)
    elif top_k:
        examples = unknowns.read(model, source, whole=bool(known))
        metrics, printed = evaluation.evaluate_both_ways(model, examples, candidates, request)
        when_read(printed.examples)
    else:
        parts = source.parts_for(model, when_read, whole=bool(known))
        metrics = printed = evaluation.evaluate_as_starspace(model, parts, candidates, request)
    transcript.metrics(printed)
    return metrics


def _test_fasttext(arguments: Arguments, flags: Flags, model: ModelData | None = None) -> Metrics | None:
    """It prints what fastText's `test` does, and returns our own metrics if a flag needs them."""
    assert flags.model
    warn_of_unused(arguments.given, _TEST_FLAGS - {"basedoc", "exclude_lhs", "exclude_input", "held_out"}, "this test")
    (source, known), k = _test_sources(flags), arguments.given.get("k", 1)
    if k == 0:
        raise SettingsError("Precision and recall need a -K of 1 or more, or -1 for all.")
    model = model or files.load(flags.model, _test_settings(arguments, flags)).model
    evaluation.require_testable(model.settings)
    settings, meter = model.settings, Meter(Predictor(model), [], k, max(0.0, flags.threshold))

    def metered(parts: Iterator[unknowns.Examples]) -> Iterator[unknowns.Examples]:
        for part in parts:
            meter.add(part.as_peers_read(settings))
            yield part

    metrics = None
    if known or flags.all_metrics or flags.json or flags.prediction_file:
        parts = unknowns.read(model, source, whole=bool(known))
        request = _request(model, flags, known, k, top_k=True)
        metrics = evaluation.evaluate(model, parts if known else metered(parts), Candidates.labels(model), request)
    else:
        for corpus in source.parts_for(model):
            meter.add(corpus)
    if known and metrics:  # fastText has no filtered test, so these are our own.
        examples, precision, recall = metrics.examples, metrics.precision_at_k, metrics.recall_at_k
    else:
        examples, precision, recall = meter.examples, meter.precision(), meter.recall()
    say(f"N\t{examples}", f"P@{k}\t{precision:.3g}", f"R@{k}\t{recall:.3g}")
    return metrics
