"""Following a dotted name into the objects of a typed table: Arrow's structs and maps, and Python's dictionaries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedgpu.tabular import arrays
from embedgpu.tabular.names import dotted_splits, positions_of

# A struct's field by its position, or a map's value by its key.
Step = int | str


class FieldPath(NamedTuple):
    """The way to a column's values."""

    position: int  # Of the table's column.
    steps: tuple[Step, ...] = ()

    @property
    def ends_in_key(self) -> bool:
        """Whether only the cells can say that it leads anywhere."""
        return bool(self.steps) and isinstance(self.steps[-1], str)


def find_path(name: Any, names: Sequence[Any], type_at: Callable[[int], Any]) -> FieldPath | None:
    """Follow a name among columns, or among a struct's fields. A name that holds the dot itself comes first.

    `type_at` gives a column's type of Arrow's, or None for Python's objects.
    """
    positions = positions_of(name, names)
    if positions:
        return FieldPath(positions[0]) if len(positions) == 1 else None
    for outer, inner in dotted_splits(name):
        positions = positions_of(outer, names)
        if len(positions) == 1:
            steps = _steps_into(type_at(positions[0]), inner)
            if steps:
                return FieldPath(positions[0], steps)
    return None


def _steps_into(kind: Any, name: str) -> tuple[Step, ...]:
    if kind is None or (pa.types.is_map(kind) and arrays.is_text(kind.key_type)):
        return (name,)  # Only the cells say which keys there are.
    if not pa.types.is_struct(kind):
        return ()
    path = find_path(name, [field.name for field in kind], lambda position: kind[position].type)
    return () if path is None else (path.position, *path.steps)


def _value_in(cell: Any, name: str) -> Any:
    if not isinstance(cell, Mapping):
        return None
    if name in cell:
        return cell[name]
    keys = list(cell)
    path = find_path(name, keys, lambda _: None)
    if path is None:
        return None
    value = cell[keys[path.position]]
    return _value_in(value, str(path.steps[0])) if path.steps else value


def follow(values: Any, steps: Sequence[Step]) -> Any:
    """The values that these steps lead to, for a `Column`. A row that lacks them has a null."""
    if isinstance(values, np.ndarray):
        for step in steps:
            values = np.fromiter((_value_in(cell, str(step)) for cell in values), object, len(values))
        return values
    for step in steps:
        if isinstance(step, int):
            values = pc.struct_field(values, [step])
        else:
            maps = arrays.decoded(values)
            keys = maps.keys.unique().to_pylist()
            positions = positions_of(step, keys)
            key = keys[positions[0]] if len(positions) == 1 else step
            values = pc.map_lookup(maps, pa.scalar(key, maps.type.key_type), "last")
    return arrays.decoded(values)
