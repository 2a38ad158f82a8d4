"""Writing a run's checkpoints, and carrying on from one only if it is of the same run."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.history import Epoch, Position
from embedgpu.core.model_data import ModelData
from embedgpu.errors import OutputError, SettingsError
from embedgpu.formats import checkpoint, framing
from embedgpu.formats.checkpoint import Checkpoint, Record
from embedgpu.formats.names import require_fitting_name
from embedgpu.system import atomic
from embedgpu.system.threads import chunks, ordered_map, usable_threads
from embedgpu.system.timing import phase
from embedgpu.training.examples import Examples

log = logging.getLogger("embedgpu")
_DIGESTED_AT_ONCE = 1 << 22
_PLANNED = 4  # The fields of a layout that follow from the plan.


class Best(NamedTuple):
    """The epoch with the lowest validation error so far, and its rows."""

    epoch: Epoch
    rows: np.ndarray


def _flags(settings: Settings) -> dict[str, Any]:
    return settings.stored() | {"validation_patience": settings.validation_patience, "keep_best": settings.keep_best}


def _digest(model: ModelData, examples: Examples) -> str:
    known = framing.dictionary_tensors(model.dictionary)
    if model.dictionary.spelling.tokenizer:  # As it was given, which is how every checkpoint has digested it.
        known["tokenizer"] = np.frombuffer(model.dictionary.spelling.tokenizer.definition, np.uint8)
    arrays = [*known.values(), *examples.corpus, *(examples.validation or ())]
    if examples.network:
        arrays += [examples.network.neighbours, examples.network.shares]
    stretches = (array[part] for array in arrays for part in chunks(len(array), _DIGESTED_AT_ONCE))
    digests = ordered_map(
        lambda stretch: hashlib.sha256(stretch.data).digest(), stretches, usable_threads(model.settings.thread)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()


def check_checkpoint(settings: Settings) -> None:
    """Before any work: no unfinished run is overwritten."""
    if settings.resume and not settings.checkpoint:
        raise SettingsError("-resume needs -checkpoint, the file to carry on from.")
    path = settings.checkpoint
    if path and Path(path).exists():
        atomic.refuse_stream(path, "a checkpoint is read again")
        if not (checkpoint.record_of(path).finished or settings.resume):
            raise SettingsError(f"'{path}' holds an unfinished run. Add -resume 1, or delete it to start anew.")
    elif path:
        require_fitting_name(path, "A checkpoint")


class Checkpoints:
    def __init__(self, model: ModelData, examples: Examples) -> None:
        assert model.settings.checkpoint
        self._model, self._group, self._path = model, examples.group, model.settings.checkpoint
        with phase("digesting the data"):
            self._data = self._group.gather(_digest(model, examples))
        self._layouts: list[list[Any]] = []
        self._is_failing = False
        self._last = self._read() if model.settings.resume else None

    def _refusal(self, reason: str) -> SettingsError:
        return SettingsError(f"Cannot resume from '{self._path}': {reason}.")

    def _read(self) -> Checkpoint | None:
        found = self._group.gather(Path(self._path).exists())
        if not any(found):
            log.warning(f"there is no checkpoint '{self._path}' yet, so training starts from the beginning")
            return None
        if not all(found):
            raise self._refusal(f"rank {found.index(False)} does not see it. Put it on a shared file system")
        settings = self._model.settings
        last = checkpoint.read(self._path, settings)
        if ("regularization" in last.record.flags) != settings.loss_traits.has_operator:
            raise self._refusal("only one of the two runs is of a graph")
        objective = last.record.flags.get("objective", "starspace")
        if objective != settings.objective:
            raise self._refusal(f"it is of a {objective} run")
        for name, value in _flags(settings).items():
            then = last.record.flags.get(name, value)
            if then != value:
                raise self._refusal(f"it has {settings.flag_of(name)} {then}, and this run has {value}")
        if len(last.record.data) != len(self._data):
            raise self._refusal(f"{len(last.record.data)} processes wrote it, and this run has {len(self._data)}")
        if last.record.data != self._data:
            raise self._refusal("it was trained or validated on other data")
        return last

    @property
    def device(self) -> str | None:
        """The kind of device that a deterministic run must go on with, where `auto` would choose."""
        if not (self._last and self._model.settings.deterministic and self._model.settings.device == "auto"):
            return None
        return "cpu" if self._last.record.layouts[self._group.share.number][0] == "CPU" else "gpu"

    @property
    def concurrency_limit(self) -> int | None:
        """That of a run which had started again narrower."""
        limits = self._last.record.layouts[0][_PLANNED:] if self._last else []
        return max(1, limits[0]) if limits and isinstance(limits[0], int) else None

    def restore(self) -> tuple[np.ndarray | None, Best | None]:
        """Put the checkpoint's tables and history in the model. Returns Adagrad's sums and the best epoch."""
        model, last = self._model, self._last
        if not last:
            return None, None
        model.tables.values[:] = last.values
        model.history[:] = [Epoch(index, *errors) for index, errors in enumerate(last.record.history)]
        best = None if last.best is None else Best(model.history[last.record.best_epoch], np.array(last.best))
        return np.array(last.squares), best

    def position(self, layout: list[Any], tiles: int) -> Position | None:
        """Where to go on, in a run with so many tiles an epoch. None if the run had finished."""
        self._layouts, last, self._last = self._group.gather(layout), self._last, None
        if not last:
            return Position(tiles=tiles)
        if not last.record.finished and self._model.settings.deterministic:
            self._require_same_waves(last, tiles)
        if last.record.finished:
            log.info(f"the run in '{self._path}' had finished")
            return None
        log.info(f"resuming from '{self._path}' after {last.position.tile / last.position.tiles:.4g} epochs")
        return replace(last.position, tile=last.position.tile * tiles // last.position.tiles, tiles=tiles)

    def _require_same_waves(self, last: Checkpoint, tiles: int) -> None:
        for then, now in zip(last.record.layouts, self._layouts, strict=True):
            has_other_waves = len(then) > _PLANNED and (then != now or tiles != last.position.tiles)
            if then[0] != now[0] or has_other_waves:
                place = f"on the {then[0]}, and this one is on the {now[0]}" if then[0] != now[0] else "in other waves"
                raise self._refusal(f"that deterministic run trained {place}, which would give other bytes")

    @phase("writing the checkpoint")
    def write(self, position: Position, finished: bool, squares: np.ndarray, best: Best | None) -> None:
        """A failure does not end the run, which may well finish without needing a checkpoint."""
        model = self._model
        history = [(epoch.train_error, epoch.validation_error) for epoch in model.history]
        best_epoch = best.epoch.index if best else -1
        record = Record(_flags(model.settings), self._data, self._layouts, history, finished, best_epoch)
        try:
            checkpoint.write(self._path, model, record, position, squares, best.rows if best else None)
        except OutputError as error:
            if not self._is_failing:
                log.warning(f"{error} Training goes on, and the checkpoint stays as it was until a write succeeds")
            self._is_failing = True
        else:
            self._is_failing = False
