"""What the commands that train have in common."""

import contextlib
import logging
from collections.abc import Iterator

from embedgpu.console.streams import silence
from embedgpu.distributed.group import Group, joined
from embedgpu.errors import TrainingInterrupted
from embedgpu.system import signals
from embedgpu.training.run import Run

log = logging.getLogger("embedgpu")


@contextlib.contextmanager
def process_group(distributed: str) -> Iterator[Group]:
    with joined(distributed) as group:
        if not group.leads:
            silence()
        yield group


def train_and_save(run: Run) -> None:
    """An interrupted run is saved too, and then raises."""
    suffix, interrupt, run.keeps_model = "", None, False
    try:
        with run:
            run.train()
    except TrainingInterrupted as caught:
        suffix, interrupt = ".interrupted", caught
    with signals.held_once(lambda: log.warning("saving first; interrupt again to abandon it")):
        targets = run.save(run.model, suffix)
    if interrupt:
        way = "; -resume 1 carries on" if run.settings.checkpoint else f", for {run.settings.flag_of('init_model')}"
        if saved := " and ".join(map(str, targets)):
            log.warning(f"interrupted; the work so far is in {saved}{way}")
        raise interrupt
