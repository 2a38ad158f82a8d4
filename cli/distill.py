"""`embedgpu distill`."""

import logging

from embedgpu.cli.commands import DistillFlags
from embedgpu.cli.flags import Arguments
from embedgpu.config.distilling import DISTILL_KEYWORDS
from embedgpu.console.streams import say
from embedgpu.distillation.distilling import Distillation
from embedgpu.errors import TrainingInterrupted
from embedgpu.system import signals
from embedgpu.training.bar import can_show_bar

log = logging.getLogger("embedgpu")


def run_distill(arguments: Arguments[DistillFlags]) -> None:
    own = arguments.own
    keywords = {name: value for name, value in arguments.settings.items() if name in DISTILL_KEYWORDS}
    distillation = Distillation(
        arguments.positional[0], own.vectors or None, own.teacher or None, keywords, shows_bar=can_show_bar()
    )
    try:
        model, agreement = distillation.train()
    except TrainingInterrupted:
        saved = distillation.save(distillation.interrupted, ".interrupted")
        log.warning(f"interrupted; the work so far is in {' and '.join(map(str, saved))}")
        raise
    with signals.Postponed(lambda: log.warning("saving first; interrupt again to abandon it")):
        saved = distillation.save(model)
    say(f"Agreement: {agreement}." if agreement else "There are too few texts to hold some out and test on them.")
    say(f"Wrote {' and '.join(map(str, saved))}.")
