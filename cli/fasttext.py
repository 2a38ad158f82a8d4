"""`embedgpu supervised`, `skipgram`, `cbow` and `quantize`. As in fastText, they report on standard error only."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from embedgpu.cli.commands import QuantizeFlags
from embedgpu.cli.flags import Arguments, UsageError, warn_of_unused
from embedgpu.cli.training import process_group, train_and_save
from embedgpu.config.fasttext import FASTTEXT_QUANTIZING, AutotuneFlags, QuantizeOptions, command_specs
from embedgpu.config.settings import Settings, only_table_settings
from embedgpu.config.specs import specs_of, warn_of_idle
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import remark, status_on_stderr
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.formats import files
from embedgpu.quantization.plan import fits_ftz
from embedgpu.system import atomic
from embedgpu.text.collection import examples_at
from embedgpu.training.observer import Ending, Observer, Progress
from embedgpu.training.run import Given, Run
from embedgpu.tuning.shrinking import quantized_on

log = logging.getLogger("embedgpu")


class _Sizes(Observer):
    def read(self, model: ModelData, name: str, examples: int) -> None:
        dictionary = model.dictionary
        remark(
            f"Read {dictionary.token_count // 1_000_000}M words\nNumber of words:  {dictionary.word_count}\n"
            f"Number of labels: {dictionary.label_count}"
        )


class _Progress(_Sizes, ConsoleObserver):
    def epoch_ended(self, epoch: Epoch) -> None:
        if epoch.validation_error is not None:
            log.info(f"epoch {epoch.index} has a validation loss of {epoch.validation_error:.6g}")

    def ended(self, ending: Ending, progress: Progress) -> None:
        super().ended(ending, progress)
        if ending is Ending.OUT_OF_PATIENCE:
            log.info("stopped early, since the validation loss no longer falls; see -validationPatience")


def _observer(arguments: Arguments[Any]) -> Observer:
    verbose = arguments.own.verbose
    return _Progress(epoch_lines=False) if verbose > 1 else _Sizes() if verbose > 0 else Observer()


def _run(objective: str, arguments: Arguments[Any]) -> None:
    with process_group(arguments.given.get("distributed", "")) as group:
        arguments.give_warnings()
        data = Given(arguments.own.input)
        train_and_save(Run(data, arguments.given, objective=objective, observer=_observer(arguments), group=group))


run_skipgram, run_cbow = (functools.partial(_run, name) for name in ("skipgram", "cbow"))


def run_supervised(arguments: Arguments[AutotuneFlags]) -> None:
    warn_of_idle(arguments.own)
    if not arguments.own.autotune_validation:
        return _run("supervised", arguments)
    from embedgpu.cli.tune import autotune

    arguments.give_warnings()
    with status_on_stderr(wanted=True):
        autotune(arguments.own, arguments.given)


def _model_named(name: str) -> str:
    """The file that `supervised -output NAME` wrote, or else `train -model NAME`."""
    paths = f"{name}.bin", f"{name}.safetensors", name
    return next((path for path in paths if Path(path).is_file()), paths[0])


def _usual_target(stem: str, settings: Settings) -> files.Targets:
    if fits_ftz(settings):
        return {f"{stem}.ftz": files.Format.FASTTEXT}
    return {f"{stem}.quantized.safetensors": files.Format.SAFETENSORS}


def run_quantize(arguments: Arguments[QuantizeFlags]) -> None:
    """It takes a model's file, or as in fastText only the -output of training. Scripts pass it all of those flags."""
    own, given = arguments.own, arguments.given
    if not (arguments.positional or own.output):
        raise UsageError("MODEL or -output must be given.")
    arguments.give_warnings()
    table = only_table_settings(given) if own.retrain else {}
    warn_of_unused(given, {"label", *table}, "quantize", command_specs("supervised"))
    source = arguments.positional[0] if arguments.positional else _model_named(str(own.output))
    reading = {"thread": own.thread} | ({"label": given["label"]} if "label" in given else {})
    model = files.load(source, reading).model
    keywords = {name: value for name, value in arguments.own_given.items() if name in specs_of(QuantizeOptions)}
    stem = re.sub(r"\.(bin|safetensors)$", "", source)
    targets = _usual_target(stem, model.settings)
    outdated: files.Targets = {}
    if arguments.positional and own.output:
        targets = {own.output: files.Format.chosen("auto", own.output, model.settings, is_quantized=True)}
        if not targets[own.output].is_complete:
            raise SettingsError(f"'{own.output}' cannot hold a quantised model. End its name in .safetensors.")
    elif fits_ftz(model.settings) and not arguments.positional:
        keywords = keywords if own.size else FASTTEXT_QUANTIZING | keywords
    elif model.settings.traits.is_classifier and not arguments.positional:
        outdated = {f"{stem}.ftz": files.Format.FASTTEXT}
    inputs = examples_at(own.input, model.settings).paths if own.input and own.retrains else [own.input]
    for path in (*targets, *outdated):
        files.check_target(path)
        atomic.check_output(path, [source, *inputs])
    files.save(quantized_on(Given(own.input), model, keywords | table, _observer(arguments)), targets)
    files.remove_outdated(outdated, targets)
    if arguments.positional and own.verbose > 0:
        remark(f"Wrote {', '.join(map(str, targets))}.")
