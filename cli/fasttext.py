"""`embedgpu supervised`, `skipgram`, `cbow` and `quantize`. As in fastText, they report on standard error only."""

import functools
import logging
from pathlib import Path
from typing import Any

from embedgpu.cli.commands import QuantizeFlags
from embedgpu.cli.flags import Arguments, warn_of_unused
from embedgpu.cli.training import process_group, train_and_save
from embedgpu.config.fasttext import AutotuneFlags, QuantizeOptions, command_specs
from embedgpu.config.specs import specs_of, warn_of_idle
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import remark, status_on_stderr
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.formats import files
from embedgpu.system import atomic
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


def run_quantize(arguments: Arguments[QuantizeFlags]) -> None:
    """Scripts pass it the flags of training too."""
    own, given = arguments.own, arguments.given
    arguments.give_warnings()
    warn_of_unused(given, {"label"}, "quantize", command_specs("supervised"))
    source = f"{own.output}.bin"
    if not Path(source).exists() and Path(f"{own.output}.safetensors").exists():  # It has a tokenizer.
        source = f"{own.output}.safetensors"
    atomic.check_output(f"{own.output}.ftz", [source, own.input])
    options = QuantizeOptions(**{name: getattr(own, name) for name in specs_of(QuantizeOptions)})
    reading = {"thread": own.thread} | ({"label": given["label"]} if "label" in given else {})
    model = quantized_on(Given(own.input), files.load(source, reading).model, options, _observer(arguments))
    usual: files.Targets = {f"{own.output}.ftz": files.Format.FASTTEXT}
    targets = usual
    if files.Format.FASTTEXT.obstacle(model.settings):
        targets = {f"{own.output}.quantized.safetensors": files.Format.SAFETENSORS}
        atomic.check_output(next(iter(targets)), [source, own.input])
    files.save(model, targets)
    files.remove_outdated(usual, targets)
