"""`embedgpu train`, and what the commands that train have in common."""

import contextlib
import logging
from collections.abc import Iterator

from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import Flags
from embedgpu.console import transcript
from embedgpu.console.streams import silence
from embedgpu.distributed.group import Group, joined
from embedgpu.errors import TrainingInterrupted
from embedgpu.system import signals
from embedgpu.training.run import Given, Run

log = logging.getLogger("embedgpu")


@contextlib.contextmanager
def process_group(distributed: str) -> Iterator[Group]:
    with joined(distributed) as group:
        if not group.leads:
            silence()
        yield group


def train_and_save(run: Run) -> None:
    """An interrupted run is saved too, and then raises."""
    suffix, interrupt = "", None
    try:
        with run:
            run.train(fetch=False)
    except TrainingInterrupted as caught:
        suffix, interrupt = ".interrupted", caught
    with signals.Postponed(lambda: log.warning("saving first; interrupt again to abandon it")):
        targets = run.save(run.model, suffix)
    if interrupt:
        flag = "-pretrainedVectors" if run.settings.traits.is_fasttext else "-initModel"
        way = "; -resume 1 carries on" if run.settings.checkpoint else f", for {flag}"
        if saved := " and ".join(map(str, targets)):
            log.warning(f"interrupted; the work so far is in {saved}{way}")
        raise interrupt


def run_train(arguments: Arguments) -> None:
    flags = Flags(**arguments.given)
    with process_group(flags.distributed) as group:
        run = Run(
            Given(flags.train_file), arguments.settings, basedoc=flags.basedoc, observer=transcript.Transcript(flags),
            group=group, grows_for_labels=False,  # As in StarSpace.
        )  # fmt: skip
        transcript.arguments(run.settings)
        train_and_save(run)
