"""`embedgpu supervised`, `skipgram` and `cbow`. As in fastText, they report on standard error only."""

import functools
import logging

from embedgpu.cli.flags import Arguments
from embedgpu.cli.starspace import fit_and_save, training_group
from embedgpu.config.fasttext import CommandOptions, Options
from embedgpu.config.specs import specs_of
from embedgpu.console import streams
from embedgpu.console.progress import ConsoleObserver
from embedgpu.formats import files
from embedgpu.training.fasttext import FastTextInput
from embedgpu.training.loop import Observer

log = logging.getLogger("embedgpu")


def _run(objective: str, arguments: Arguments) -> None:
    command = CommandOptions(**arguments.given)
    options = {name: value for name, value in arguments.given.items() if name in specs_of(Options)}
    with training_group(command.distributed) as group:
        for warning in arguments.warnings:
            log.warning(warning)
        run = FastTextInput(objective, options, group, command.input)
        model, corpus = run.read()
        if command.verbose:
            dictionary = model.dictionary
            streams.remark(
                f"Read {dictionary.token_count // 1_000_000}M words\nNumber of words:  {dictionary.word_count}\n"
                f"Number of labels: {dictionary.label_count}"
            )
        observer = ConsoleObserver(epoch_lines=False) if command.verbose > 1 and group.leads else Observer()
        fit_and_save(model, corpus, None, observer, group, run.targets, files.save)


run_supervised, run_skipgram, run_cbow = (functools.partial(_run, name) for name in ("supervised", "skipgram", "cbow"))
