"""`embedgpu tune`, for `train` and for `supervised`."""

import copy
import dataclasses
import json
import logging
from typing import Any

from embedgpu.cli.commands import SupervisedTuneFlags, TuneFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.fasttext import AutotuneFlags
from embedgpu.config.settings import Flags
from embedgpu.console.streams import say
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.system import atomic, signals
from embedgpu.training.bar import can_show_bar
from embedgpu.training.run import Given
from embedgpu.tuning.search import Tuner
from embedgpu.tuning.task import Task

log = logging.getLogger("embedgpu")


def _tune(task: Task, own: TuneFlags, *, is_autotune: bool = False, is_quiet: bool = False) -> None:
    """After Ctrl-C, the best model so far is saved as an interrupted one. For autotune it is the result."""
    if own.trials_file:
        atomic.check_output(own.trials_file, task.paths)
    shows_bar = can_show_bar() and not is_quiet
    tuner = Tuner(task, own.metric or None, own.seconds or None, own.trials or None, shows_bar)
    interrupt = None
    try:
        tuner.find()
    except TrainingInterrupted as caught:
        interrupt = None if is_autotune else caught
    tuning = tuner.tuning
    with signals.Postponed(lambda: log.warning("saving first; interrupt again to abandon it")):
        if tuning.score is not None and not is_quiet:
            say(f"Best {tuning.metric} on held-out data, of {len(tuning.trials)} trials: {tuning.score:.4g}")
        if not is_quiet:
            say("To train this model again:", f"  {tuning.command}")
        saved = tuner.run.save(tuner.model, ".interrupted" if interrupt else "")
        if own.trials_file:
            stored = dataclasses.asdict(copy.deepcopy(tuning))  # Like a pickle, the copy holds no paths.
            atomic.write_files({own.trials_file: [json.dumps(stored, indent=1).encode(), b"\n"]})
    if interrupt:
        log.warning(f"interrupted; the best model so far is in {' and '.join(map(str, saved))}")
        raise interrupt


def _paths(text: str) -> list[str]:
    return list(filter(None, text.split(",")))


def run_tune(arguments: Arguments[TuneFlags]) -> None:
    flags = Flags(**arguments.given)
    data, known = Given(flags.train_file), _paths(flags.filter_by)
    size = arguments.own.model_size or None
    _tune(Task("starspace", data, None, arguments.settings, known, flags.basedoc, model_size=size), arguments.own)


def run_tune_supervised(arguments: Arguments[SupervisedTuneFlags]) -> None:
    own = arguments.own
    arguments.give_warnings()
    known, size = _paths(own.filter_by), own.model_size or None
    task = Task("supervised", Given(own.input), None, arguments.given, known, model_size=size)
    _tune(task, own, is_quiet=own.verbose <= 0)


def autotune(own: AutotuneFlags, given: dict[str, Any]) -> None:
    """fastText's flags for it."""
    if given.get("validation_file"):
        raise SettingsError("Give -validationFile or -autotune-validation, not both.")
    fixed = own.tune_keywords | given
    search, size = TuneFlags(fixed.pop("seconds"), metric=fixed.pop("metric")), fixed.pop("model_size", None)
    task = Task("supervised", Given(own.input), None, fixed, model_size=size)
    _tune(task, search, is_autotune=True, is_quiet=own.verbose <= 0)
