"""A checkpoint: a safetensors model, with the optimiser's state and the run's position beside it.

That of a graph has only the tables in the place of the model.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.history import Position
from embedgpu.core.model_data import ModelData
from embedgpu.errors import ModelFileError
from embedgpu.formats import framing, tensors
from embedgpu.formats.contents import Damaged, as_damage, refused_as, require_known_version
from embedgpu.system import atomic
from embedgpu.system.mapping import bytes_of
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import usable_threads

VERSION = 1
_KIND = "embedgpu_checkpoint"
_REFUSAL = "-checkpoint '{}' cannot be used"


@dataclass(frozen=True)
class Record:
    """What is kept as JSON."""

    flags: dict  # The settings that decide the result.
    data: list  # For each process, a digest of its examples.
    # For each process: the device's name, the tile size, the tiles in flight and in an epoch, and the job's
    # `concurrency_limit`. Files that lack the last were planned by other rules.
    layouts: list
    history: list
    finished: bool
    best_epoch: int  # With -keepBest, otherwise -1.


class Checkpoint(NamedTuple):
    record: Record
    position: Position
    values: np.ndarray  # Like `Tables.values`.
    squares: np.ndarray
    best: np.ndarray | None  # Like `Tables.rows_of_both`.


def write(
    path: FilePath, model: ModelData, record: Record, position: Position, squares: np.ndarray, best: np.ndarray | None
) -> None:
    arrays = {"squares": squares} | ({} if best is None else {"best": best})
    description = {"version": VERSION, "record": asdict(record), "position": asdict(position)}
    threads = usable_threads(model.settings.thread)
    if model.settings.loss_traits.has_operator:  # Its rows have no names, so it is no model.
        contents = framing.encode(
            {_KIND: description}, arrays | {"tables": model.tables.values.reshape(-1, model.settings.dim)}, threads
        )
    else:
        contents = tensors.encode(model, threads, arrays, {_KIND: description})
    atomic.write_files({path: contents}, expendable=True)


def least_size(model: ModelData) -> int:
    """Of the tables, their best copy and Adagrad's two sums for each row."""
    copies = 2 if model.settings.keep_best else 1
    return 4 * model.tables.shape[0] * (copies * model.settings.dim + 2)


def _typed(kind: Any, values: dict[str, Any]) -> Any:
    if not all(isinstance(values[each.name], each.type) for each in fields(kind)):  # type: ignore[arg-type]
        raise TypeError
    return kind(**values)


def _progress(metadata: Mapping[str, str]) -> tuple[Record, Position]:
    if _KIND not in metadata:
        raise Damaged("it is not a checkpoint")
    with as_damage():
        description = json.loads(metadata[_KIND])
        require_known_version(description["version"], VERSION)
        record, position = _typed(Record, description["record"]), _typed(Position, description["position"])
        history = [(float(error), None if other is None else float(other)) for error, other in record.history]
        epochs = position.tile // position.tiles if position.tiles else -1
        if not (0 <= epochs == len(history) > record.best_epoch and record.layouts[0][0]):
            raise ValueError
    return record, position


def record_of(path: FilePath) -> Record:
    """It reads only the header."""
    with refused_as(ModelFileError, _REFUSAL.format(path)):
        return _progress(framing.read_metadata(path))[0]


def read(path: FilePath, settings: Settings) -> Checkpoint:
    """It is verified, also where -mmap maps it."""
    threads = usable_threads(settings.thread)
    with refused_as(ModelFileError, _REFUSAL.format(path)), Path(path).open("rb") as file:
        data = bytes_of(file, threads, mapped=settings.mmap)
        framed = framing.Framed(data)
        record, position = _progress(framed.metadata)
        if "tables" in framed.names:
            tables, seal = framed.tensor("tables", np.float32, 2), framed.seal(["tables", "squares"])
            values = tables.reshape(2, -1, tables.shape[1])
        else:
            model = tensors.read(data)
            values, seal = model.tables.values, model.seal
        if seal:
            seal.verify(threads)
        squares = framed.tensor("squares", np.float32, 2)
        best = framed.tensor("best", np.float32, 2) if record.best_epoch >= 0 else None
        sides, rows, dim = values.shape
        if squares.shape != (sides * rows, 2) or (best is not None and best.shape != (sides * rows, dim)):
            raise Damaged("its tensors do not fit together")
    return Checkpoint(record, position, values, squares, best)
