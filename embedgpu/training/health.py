"""Noticing a run that has gone wrong, and starting it again."""

import logging

from embedgpu.config.settings import Settings
from embedgpu.core.initial import Draw
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DivergenceError
from embedgpu.system.memory import host_memory_limit

log = logging.getLogger("embedgpu")
_LEAST_GAIN = 0.01  # A loss that changes by a smaller share has not changed.
_CLEARLY_WORSE = 2  # Times the loss of a trained model, which may well have nothing left to learn.


def _lower_rate(settings: Settings) -> str:
    return f"Try a rate lower than -lr {settings.lr:g}" + (
        ", or smaller feature weights" if settings.use_weight else ""
    )


def divergence(settings: Settings) -> DivergenceError:
    return DivergenceError(f"Training diverged: the weights overflowed, and were not saved. {_lower_rate(settings)}.")


def warn_if_unlearned(settings: Settings, before: float, after: float, was_untrained: bool) -> None:
    """`before` and `after` are the losses of the same examples."""
    if was_untrained and after > before * (1 + _LEAST_GAIN):
        log.warning(f"the model's loss is {after / before:.3g} times an untrained model's. {_lower_rate(settings)}")
    elif was_untrained and after >= before * (1 - _LEAST_GAIN) > 0:
        log.warning(
            f"the model's loss is no better than an untrained model's. Try a rate higher than -lr {settings.lr:g}, "
            "or more epochs"
        )
    elif after > _CLEARLY_WORSE * before > 0:
        log.warning(f"the model's loss is {after / before:.3g} times what it was before. {_lower_rate(settings)}")


class Beginning:
    """The weights from which a run starts. Random ones can be drawn again, and others are copied if there is room."""

    def __init__(self, model: ModelData) -> None:
        room, pending = host_memory_limit(), model.tables.pending
        self._draw = pending if isinstance(pending, Draw) else None
        is_random = model.is_untrained or self._draw is not None
        wants_copy = not is_random and (room is None or 2 * model.tables.values.nbytes < room)
        self._model, self._copy = model, model.tables.values.copy() if wants_copy else None
        self.is_known = is_random or wants_copy

    def restore(self) -> None:
        model = self._model
        if self._copy is None:
            model.tables.pending = self._draw or model.tables.draw(model.settings)
        else:
            model.tables.rows_of_both[:] = 0  # A NaN may have reached the padding.
            model.tables.values[:] = self._copy
        model.history.clear()
