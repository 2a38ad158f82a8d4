"""`embedgpu train` and `embedgpu test`."""

import dataclasses
import json
import logging

from embedgpu import atomic, evaluation
from embedgpu.backends.choice import require_device
from embedgpu.candidates import Candidates
from embedgpu.cli import signals, transcript
from embedgpu.cli.console import emit, status_on_stderr
from embedgpu.cli.flags import Arguments
from embedgpu.cli.progress import ConsoleObserver
from embedgpu.corpus import Corpus
from embedgpu.errors import TrainingInterrupted
from embedgpu.formats import files
from embedgpu.metrics import Metrics
from embedgpu.model_data import ModelData
from embedgpu.settings import SETTING_NAMES, SPECS, Flags, OnLoad, only_settings
from embedgpu.text.reader import read_examples
from embedgpu.text.source import Source
from embedgpu.training.fit import fit
from embedgpu.training.inputs import TrainingInput
from embedgpu.training.preflight import check_room_to_save, check_training_run

log = logging.getLogger("embedgpu")
_REPORTING = {"verbose", "debug"}
_TRAIN_FLAGS = SETTING_NAMES | _REPORTING | {"train_file"}
# What decides how a model reads text and scores it.
QUERY_FLAGS = {name for name, spec in SPECS.items() if spec.on_load in (OnLoad.FIXED, OnLoad.INHERITED)}
QUERY_FLAGS |= _REPORTING | {"device", "thread"}
_TEST_FLAGS = QUERY_FLAGS | {name for name, spec in SPECS.items() if spec.group == "Test"}
_TEST_FLAGS |= {"test_file", "model", "compress_file", "num_gz_file", "seed"}


def _continued_model(training: TrainingInput, flags: Flags) -> tuple[ModelData, Corpus]:
    assert flags.init_model
    opened = transcript.load_model(flags.init_model, training.given, flags.verbose)
    model, corpus = training.continue_from(opened.model)
    transcript.loaded(training.source.name, corpus)
    if opened.format.is_complete:
        basedoc = flags.basedoc
        transcript.candidates(Candidates.of(model, basedoc) if basedoc else Candidates.labels(model), basedoc)
        transcript.loaded_arguments(model.settings)
    return model, corpus


def run_train(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    assert flags.train_file and flags.model
    training, path = TrainingInput(flags.train_file, only_settings(arguments.given)), flags.model
    settings = training.settings
    transcript.arguments(settings)
    transcript.warn_of_unused(arguments.given, _TRAIN_FLAGS, "train")
    validation_source = Source.examples(flags.validation_file, settings) if flags.validation_file else None
    check_training_run(settings, training.source, validation_source)
    require_device(settings)
    model, corpus = (
        _continued_model(training, flags) if flags.init_model else transcript.new_model(training, flags.verbose)
    )
    validation = transcript.load_examples(validation_source, model) if validation_source else None
    check_room_to_save(model)

    def save(suffix: str) -> None:
        transcript.save(model, files.with_tsv(path, suffix))

    suffix, interrupt = "", None
    try:
        fit(model, corpus, validation, ConsoleObserver(), save)
    except TrainingInterrupted as caught:
        suffix, interrupt = ".interrupted", caught
    with signals.held_once(lambda: log.warning("saving first; interrupt again to abandon it")):
        save(suffix)
    if interrupt:
        log.warning(f"interrupted; the work so far is in {path}{suffix} and {path}{suffix}.tsv, for -initModel")
        raise interrupt


def run_test(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    with status_on_stderr(flags.json == "-"):
        metrics = _test(arguments, flags)
        transcript.metrics(metrics)
        if flags.all_metrics:
            transcript.more_metrics(metrics)
    if flags.json:
        text = json.dumps(dataclasses.asdict(metrics), indent=1).encode() + b"\n"
        if flags.json == "-":
            emit(text)
        else:
            atomic.write_files({flags.json: [text]})


def _test(arguments: Arguments, flags: Flags) -> Metrics:
    assert flags.test_file and flags.model
    transcript.arguments(flags)
    transcript.warn_of_unused(arguments.given, _TEST_FLAGS, "test")
    source, top_k = Source.examples(flags.test_file, flags), bool(flags.all_metrics or flags.json)
    known = [Source.single(path) for path in flags.filter_by.split(",") if path]
    inputs = [flags.model, flags.basedoc, *(path for each in (source, *known) for path in each.paths)]
    for path in filter(None, (flags.prediction_file, None if flags.json == "-" else flags.json)):
        atomic.check_output(path, inputs)
    if not flags.prediction_file:
        idle = {"k": flags.k, "exclude_lhs": flags.exclude_lhs}
        transcript.warn_of_unused(idle, {"k"} if top_k else set(), "without -predictionFile, test")
    require_device(flags)
    model, kind, _ = transcript.load_model(flags.model, only_settings(arguments.given), flags.verbose)
    evaluation.require_testable(model.settings, bool(known))
    candidates = Candidates.of(model, flags.basedoc)
    corpus = transcript.load_examples(source, model)
    if kind.is_complete:
        transcript.candidates(candidates, flags.basedoc)
        transcript.loaded_arguments(model.settings)
    transcript.candidates(candidates, flags.basedoc)
    others = [read_examples(each, model.settings, model.dictionary) for each in known]
    request = evaluation.Request(flags.k, flags.prediction_file, flags.exclude_lhs, flags.exclude_input, others, top_k)
    return evaluation.evaluate(model, corpus, candidates, request)
