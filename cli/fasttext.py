"""`embedgpu supervised`, `skipgram` and `cbow`. As in fastText, they report on standard error only."""

import functools
import logging

from embedgpu.cli.flags import Arguments
from embedgpu.cli.training import process_group, train_and_save
from embedgpu.config.fasttext import FastTextFlags
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import remark
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.training.observer import Ending, Observer, Progress
from embedgpu.training.run import Given, Run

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


def _run(objective: str, arguments: Arguments[FastTextFlags]) -> None:
    verbose = arguments.own.verbose
    observer = _Progress(epoch_lines=False) if verbose > 1 else _Sizes() if verbose > 0 else Observer()
    with process_group(arguments.given.get("distributed", "")) as group:
        for warning in arguments.warnings:
            log.warning(warning)
        train_and_save(Run.of_fasttext(objective, Given(arguments.own.input), arguments.given, observer, group))


run_supervised, run_skipgram, run_cbow = (functools.partial(_run, name) for name in ("supervised", "skipgram", "cbow"))
