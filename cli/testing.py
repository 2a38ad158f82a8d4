"""`embedgpu test`."""

import dataclasses
import json
from typing import Any

from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import QUERYING
from embedgpu.cli.flags import Arguments, warn_of_unused
from embedgpu.config.settings import SPECS, TABLE_SETTINGS, Flags, Settings
from embedgpu.console import transcript
from embedgpu.console.streams import emit, say, status_on_stderr
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation import holdout
from embedgpu.evaluation.evaluator import Conditions, Rule
from embedgpu.evaluation.metrics import Metrics, usual_thresholds
from embedgpu.evaluation.setup import measure, require_testable
from embedgpu.formats import files
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.text.inputs import TextInput, warn_of_idle_table_settings

_TEST_FLAGS = QUERYING | {name for name, spec in SPECS.items() if spec.group == "Test"}
_TEST_FLAGS |= {"test_file", "model", "compress_file", "num_gz_file", "seed"} | TABLE_SETTINGS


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
        text = json.dumps(dataclasses.asdict(metrics) | {"thresholds": _thresholds(metrics)}, indent=1).encode() + b"\n"
        if flags.json == "-":
            emit(text)
        else:
            atomic.write_files({flags.json: [text]})


def _thresholds(metrics: Metrics) -> dict[str, Any] | None:
    """For each of the usual precisions, the threshold that gives it, or None."""
    if not (metrics.has_probabilities and metrics.classification_report):
        return None
    return {
        "best_label": usual_thresholds(metrics),
        "every_label": usual_thresholds(metrics, every_label=True),
        "per_label": {label: usual_thresholds(metrics, label) for label in metrics.classification_report},
    }


def _input_at(path: FilePath, settings: Settings) -> TextInput:
    """-compressFile is only about the test set."""
    return TextInput.at(path, dataclasses.replace(settings, compress_file=""))


def _test_sources(flags: Flags, settings: Settings) -> tuple[TextInput, list[TextInput]]:
    """The test set and the true examples. A table's rows become lines in the format of the `settings`."""
    known = [_input_at(path, settings) for path in flags.filter_by.split(",") if path]
    return TextInput.at(flags.test_file, settings), known


def _check(flags: Flags) -> None:
    """The inputs, the outputs and the device, before the model is loaded."""
    source, known = _test_sources(flags, flags)
    warn_of_idle_table_settings(flags, [source, *known])
    inputs = [flags.model, flags.basedoc, flags.held_out, *(path for each in (source, *known) for path in each.paths)]
    for path in filter(None, (flags.prediction_file, None if flags.json == "-" else flags.json)):
        atomic.check_output(path, inputs)
    require_device(flags)


def _test_settings(arguments: Arguments, flags: Flags) -> dict[str, Any]:
    """The seed that trained a model is not that of its test, so that all models get the same draws."""
    return arguments.settings | {"seed": flags.seed}


def _conditions(flags: Flags, k: int) -> Conditions:
    return Conditions(
        k, flags.threshold, flags.prediction_file, flags.exclude_lhs, flags.exclude_input,
        judges_classifier=bool(flags.all_metrics or flags.json),
    )  # fmt: skip


def _test(arguments: Arguments, flags: Flags) -> Metrics | None:
    assert flags.model
    transcript.arguments(flags)
    warn_of_unused(arguments.given, _TEST_FLAGS, "test")
    _check(flags)
    top_k = bool(flags.all_metrics or flags.json or flags.held_out)
    model, kind, _ = transcript.load_model(flags.model, _test_settings(arguments, flags), flags.verbose)
    if model.settings.traits.is_fasttext:  # It came through a pipe, or compressed.
        return _test_fasttext(arguments, flags, model)
    if not flags.prediction_file:
        idle = {"k": flags.k, "exclude_lhs": flags.exclude_lhs}
        warn_of_unused(idle, {"k"} if top_k else set(), "without -predictionFile, test")
    if not top_k:
        warn_of_unused({"threshold": flags.threshold}, set(), "without -allMetrics or -json, test")
    else:
        transcript.warn_of_threshold(model, flags)
    model = model.for_testing()
    source, known = _test_sources(flags, model.settings)
    require_testable(model.settings, is_filtered=bool(known), holds_out=bool(flags.held_out))
    candidates = Candidates.of(model, flags.basedoc)

    def when_read(examples: int) -> None:
        transcript.examples_loaded(source.name, examples)
        if kind.is_complete:
            transcript.candidates(candidates, flags.basedoc)
            transcript.loaded_arguments(model.settings)
        transcript.candidates(candidates, flags.basedoc)

    held_out: TextInput | str | None = None
    if flags.held_out:
        held_out = holdout.LAST if flags.held_out == holdout.LAST else _input_at(flags.held_out, model.settings)
    # The first rule gives the metrics that flags ask for, and the last one those that StarSpace prints.
    rules = [Rule.OWN] if top_k else []
    if not held_out:
        rules.append(Rule.STARSPACE)
    tallies = measure(
        Predictor(model, announce=True), source, rules, _conditions(flags, flags.k),
        basedoc=candidates, filter_by=known, held_out=held_out, when_read=when_read,
    )  # fmt: skip
    if top_k:
        when_read(tallies[-1].ranked_examples)
    transcript.metrics(tallies[-1].metrics())
    return tallies[0].metrics()


def _test_fasttext(arguments: Arguments, flags: Flags, model: ModelData | None = None) -> Metrics | None:
    """It prints what fastText's `test` does, and returns our own metrics if a flag needs them."""
    assert flags.model
    warn_of_unused(arguments.given, _TEST_FLAGS - {"basedoc", "exclude_lhs", "exclude_input", "held_out"}, "this test")
    if not model:
        _check(flags)
    k = arguments.given.get("k", 1)
    if k == 0:
        raise SettingsError("Precision and recall need a -K of 1 or more, or -1 for all.")
    model = model or files.load(flags.model, _test_settings(arguments, flags)).model
    source, known = _test_sources(flags, model.settings)
    transcript.warn_of_threshold(model, flags)
    needs_own = bool(known or flags.all_metrics or flags.json or flags.prediction_file)
    rules = [Rule.OWN] if needs_own else []
    if not known:  # fastText has no filtered test, so that prints our own numbers.
        rules.append(Rule.FASTTEXT)
    tallies = measure(Predictor(model, announce=True), source, rules, _conditions(flags, k), filter_by=known)
    printed = tallies[-1]
    precision = printed.metrics().precision_at_k if known else printed.precision()
    say(f"N\t{printed.listed_examples}", f"P@{k}\t{precision:.3g}", f"R@{k}\t{printed.recall():.3g}")
    return tallies[0].metrics() if needs_own else None
