"""`embedgpu train` and `embedgpu test`."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping

from embedgpu.backends.choice import require_device
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import SETTING_NAMES, SPECS, Flags, only_settings
from embedgpu.config.specs import OnLoad
from embedgpu.console import transcript
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import emit, say, silence, status_on_stderr
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group, joined
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.inference import evaluation
from embedgpu.inference.candidates import Candidates
from embedgpu.inference.metrics import Metrics
from embedgpu.system import atomic, signals
from embedgpu.system.paths import FilePath
from embedgpu.text.reader import read_examples
from embedgpu.text.source import Source
from embedgpu.training.fit import fit
from embedgpu.training.inputs import TrainingInput
from embedgpu.training.loop import Observer
from embedgpu.training.preflight import check_room_to_save, check_training_run

log = logging.getLogger("embedgpu")
Targets = Mapping[FilePath, files.Format]
_REPORTING = {"verbose", "debug"}
_TRAIN_FLAGS = SETTING_NAMES | _REPORTING | {"train_file"}
# What decides how a model reads text and scores it.
QUERY_FLAGS = {name for name, spec in SPECS.items() if spec.on_load in (OnLoad.FIXED, OnLoad.INHERITED)}
QUERY_FLAGS |= _REPORTING | {"device", "thread", "spm_model"}
_TEST_FLAGS = QUERY_FLAGS | {name for name, spec in SPECS.items() if spec.group == "Test"}
_TEST_FLAGS |= {"test_file", "model", "compress_file", "num_gz_file", "seed"}


def _continued_model(training: TrainingInput, flags: Flags) -> tuple[ModelData, Corpus]:
    assert flags.init_model
    opened = transcript.load_model(flags.init_model, training.given, flags.verbose)
    model, corpus = training.continue_from(opened.model)
    transcript.loaded(training.source.name, training.examples(corpus))
    if opened.format.is_complete:
        basedoc = flags.basedoc
        transcript.candidates(Candidates.of(model, basedoc) if basedoc else Candidates.labels(model), basedoc)
        transcript.loaded_arguments(model.settings)
    return model, corpus


@contextlib.contextmanager
def training_group(distributed: str) -> Iterator[Group]:
    with joined(distributed) as group:
        if not group.leads:
            silence()
        yield group


def fit_and_save(
    model: ModelData, corpus: Corpus, validation: Corpus | None, observer: Observer, group: Group,
    targets: Callable[[str], Targets], save: Callable[[ModelData, Targets], None],
) -> None:  # fmt: skip
    """`targets` gives the files for a suffix. An interrupted run is saved too, and then raises."""
    suffix, interrupt = "", None
    try:
        fit(model, corpus, validation, observer, lambda stage: save(model, targets(stage)), group=group)
    except TrainingInterrupted as caught:
        suffix, interrupt = ".interrupted", caught
    with signals.held_once(lambda: log.warning("saving first; interrupt again to abandon it")):
        if group.leads:
            save(model, targets(suffix))
    if interrupt:
        way = "; -resume 1 carries on" if model.settings.checkpoint else f", for {model.settings.flag_of('init_model')}"
        if saved := " and ".join(map(str, targets(suffix))):
            log.warning(f"interrupted; the work so far is in {saved}{way}")
        raise interrupt


def run_train(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    with training_group(flags.distributed) as group:
        training = TrainingInput(flags.train_file, only_settings(arguments.given), group=group)
        settings, targets = training.settings, functools.partial(files.with_tsv, flags.model)
        transcript.arguments(settings)
        transcript.warn_of_unused(arguments.given, _TRAIN_FLAGS, "train")
        validation_source = Source.examples(flags.validation_file, settings) if flags.validation_file else None
        check_training_run(settings, targets(), group, training.source, validation_source)
        model, corpus = (
            _continued_model(training, flags) if flags.init_model else transcript.new_model(training, flags.verbose)
        )
        validation = transcript.load_examples(validation_source, model) if validation_source else None
        check_room_to_save(model, targets(), group)
        observer = ConsoleObserver() if group.leads else Observer()
        fit_and_save(model, corpus, validation, observer, group, targets, transcript.save)


def run_test(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    with status_on_stderr(flags.json == "-"):
        if files.holds_fasttext(flags.model):
            metrics = _test_fasttext(arguments, flags)
        else:
            metrics = _test(arguments, flags)
        if flags.all_metrics:
            transcript.more_metrics(metrics)
    if flags.json:
        text = json.dumps(dataclasses.asdict(metrics), indent=1).encode() + b"\n"
        if flags.json == "-":
            emit(text)
        else:
            atomic.write_files({flags.json: [text]})


def _test_sources(flags: Flags) -> tuple[Source, list[Source]]:
    """The test set and the true examples, once the outputs and the device have been checked."""
    assert flags.test_file
    source, known = (
        Source.examples(flags.test_file, flags),
        [Source.single(path) for path in flags.filter_by.split(",") if path],
    )
    inputs = [flags.model, flags.basedoc, *(path for each in (source, *known) for path in each.paths)]
    for path in filter(None, (flags.prediction_file, None if flags.json == "-" else flags.json)):
        atomic.check_output(path, inputs)
    require_device(flags)
    return source, known


def _request(model: ModelData, flags: Flags, known: list[Source], k: int, top_k: bool) -> evaluation.Request:
    others = [read_examples(each, model.settings, model.dictionary) for each in known]
    return evaluation.Request(k, flags.prediction_file, flags.exclude_lhs, flags.exclude_input, others, top_k)


def _test(arguments: Arguments, flags: Flags) -> Metrics:
    assert flags.model
    transcript.arguments(flags)
    transcript.warn_of_unused(arguments.given, _TEST_FLAGS, "test")
    (source, known), top_k = _test_sources(flags), bool(flags.all_metrics or flags.json)
    model, kind, _ = transcript.load_model(flags.model, only_settings(arguments.given), flags.verbose)
    if model.settings.is_fasttext:  # It came through a pipe, or compressed.
        return _test_fasttext(arguments, flags, model)
    if not flags.prediction_file:
        idle = {"k": flags.k, "exclude_lhs": flags.exclude_lhs}
        transcript.warn_of_unused(idle, {"k"} if top_k else set(), "without -predictionFile, test")
    model = model.for_testing()
    evaluation.require_testable(model.settings, bool(known))
    candidates = Candidates.of(model, flags.basedoc)
    corpus = transcript.load_examples(source, model)
    if kind.is_complete:
        transcript.candidates(candidates, flags.basedoc)
        transcript.loaded_arguments(model.settings)
    transcript.candidates(candidates, flags.basedoc)
    metrics = evaluation.evaluate(model, corpus, candidates, _request(model, flags, known, flags.k, top_k))
    transcript.metrics(metrics)
    return metrics


def _test_fasttext(arguments: Arguments, flags: Flags, model: ModelData | None = None) -> Metrics:
    """It prints what fastText's `test` does."""
    assert flags.model
    transcript.warn_of_unused(arguments.given, _TEST_FLAGS - {"basedoc", "exclude_lhs", "exclude_input"}, "this test")
    (source, known), k = _test_sources(flags), arguments.given.get("k", 1)
    if k == 0:
        raise SettingsError("Precision and recall need a -K of 1 or more.")
    model = model or files.load(flags.model, only_settings(arguments.given)).model
    evaluation.require_testable(model.settings)
    corpus = read_examples(source, model.settings, model.dictionary)
    metrics = evaluation.evaluate(model, corpus, Candidates.labels(model), _request(model, flags, known, k, True))
    say(f"N\t{metrics.examples}", f"P@{k}\t{metrics.precision_at_k:.3g}", f"R@{k}\t{metrics.recall_at_k:.3g}")
    return metrics
