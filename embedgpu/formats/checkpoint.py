"""A checkpoint: a safetensors model, with the optimiser's state and the run's position beside it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.history import Position
from embedgpu.core.model_data import ModelData
from embedgpu.errors import ModelFileError
from embedgpu.formats import framing, tensors
from embedgpu.formats.contents import Damaged, require_known_version
from embedgpu.formats.reading import read_whole
from embedgpu.system import atomic
from embedgpu.system.mapping import map_file
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import describe_failure
from embedgpu.system.threads import usable_threads

VERSION = 1
_KIND = "embedgpu_checkpoint"


@dataclass(frozen=True)
class Record:
    """What is kept as JSON."""

    flags: dict  # The settings that decide the result.
    data: list  # For each process, a digest of its examples.
    # For each process: the device's name, the tile size, the tiles in flight and in an epoch, and `Job.width_limit`.
    # Files that lack the last were planned by other rules.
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
    contents = tensors.encode(model, usable_threads(model.settings.thread), arrays, {_KIND: description})
    atomic.write_files({path: contents}, expendable=True)


def least_size(model: ModelData) -> int:
    """Of the tables, their best copy and Adagrad's two sums for each row."""
    return 4 * model.tables.shape[0] * (model.settings.dim * (1 + model.settings.keep_best) + 2)


def _typed(kind: Any, values: dict[str, Any]) -> Any:
    if not all(isinstance(values[each.name], each.type) for each in fields(kind)):  # type: ignore[arg-type]
        raise TypeError
    return kind(**values)


def _progress(metadata: Mapping[str, str]) -> tuple[Record, Position]:
    if _KIND not in metadata:
        raise Damaged("it is not a checkpoint")
    with framing.as_damage():
        description = json.loads(metadata[_KIND])
        require_known_version(description["version"], VERSION)
        record, position = _typed(Record, description["record"]), _typed(Position, description["position"])
        history = [(float(error), None if other is None else float(other)) for error, other in record.history]
        epochs = position.tile // position.tiles if position.tiles else -1
        if not (0 <= epochs == len(history) > record.best_epoch and record.layouts[0][0]):
            raise ValueError
    return record, position


def _parse(data: np.ndarray, threads: int) -> Checkpoint:
    framed = framing.Framed(data)
    record, position = _progress(framed.metadata)
    model = tensors.read(data)
    if model.seal:
        model.seal.verify(threads)
    values, squares = model.tables.values, framed.tensor("squares", np.float32, 2)
    best = framed.tensor("best", np.float32, 2) if record.best_epoch >= 0 else None
    rows = len(values) * values.shape[1]
    if squares.shape != (rows, 2) or (best is not None and best.shape != (rows, values.shape[2])):
        raise Damaged("its tensors do not fit together")
    return Checkpoint(record, position, values, squares, best)


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except (Damaged, OSError) as error:
        cause = describe_failure(error) if isinstance(error, OSError) else error
        raise ModelFileError(f"-checkpoint '{path}' cannot be used: {cause}.") from error


def is_finished(path: FilePath) -> bool:
    """It reads only the header."""
    with _opened(path) as file:
        return _progress(framing.read_metadata(file))[0].finished


def read(path: FilePath, settings: Settings) -> Checkpoint:
    """It is verified, also where -mmap maps it."""
    threads = usable_threads(settings.thread)
    with _opened(path) as file:
        return _parse(map_file(file) if settings.mmap else read_whole(file, threads), threads)
