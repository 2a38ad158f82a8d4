"""Parquet, in batches that are bounded by their decoded size. Row groups are decoded side by side."""

import contextlib
import functools
import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedgpu.system.streams import check_line_length, named_failure
from embedgpu.system.threads import Cores, available_cores
from embedgpu.tabular import arrays
from embedgpu.tabular.columns import Column
from embedgpu.tabular.fields import FieldPath, find_path, follow
from embedgpu.tabular.gathering import gathered
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import positions_of
from embedgpu.tabular.origin import TableOrigin
from embedgpu.tabular.parquet_pages import dictionary_use
from embedgpu.tabular.parquet_runs import AHEAD_BYTES, Read, side_by_side
from embedgpu.tabular.table import BATCH_SIZE, Batch, Loader, Table

_BUFFER_SIZE = 1 << 16  # For each column. A larger page is read past it, without a copy.
_MOST_ROWS = 1 << 16  # In one read.
_WORST_READ = 1 << 26  # The bytes of one read, if each of its rows should repeat a dictionary's longest value.
_WORTH_THREADS = 1 << 19  # The bytes of a read whose columns are decoded side by side.
_RUN_BYTES = 1 << 23  # Smaller row groups that follow one another are one task, which is called a run.
_DEFAULT_CORES = 4
_FEW_ROWS = 1 << 10
_VALUE_SIZE = 8  # Of a number or an offset, however few bits the file has for it.
_NANOSECOND_RANGE = 2**63 // 1000  # In microseconds from 1970: the years 1677 to 2262.


def _without_views(schema: Any) -> Any:
    return pa.schema([field.with_type(arrays.without_views(field.type)) for field in schema], schema.metadata)


def _is_within(leaf: str, column: str) -> bool:
    return leaf == column or leaf.startswith(f"{column}.")


class ParquetTable(Table):
    """With `keep_records`, a batch's records are a table of Arrow's with every column, as in `schema`."""

    format = Format.PARQUET

    def __init__(self, path: str, source: Any) -> None:
        """`source` is a binary file that can seek."""
        self.origin = TableOrigin(f"'{path}'", "Row")
        self.path = path
        self._source = source if isinstance(source, pa.NativeFile) else pa.PythonFile(source, "r")
        with self._named_damage():
            self._file_size = source.seek(0, os.SEEK_END)
            self.metadata = pq.read_metadata(self._source)
            self._leaves = list(self.metadata.schema)
            self._groups = [self.metadata.row_group(group) for group in range(self.metadata.num_row_groups)]
            if sum(group.num_rows for group in self._groups) != self.metadata.num_rows:
                raise OSError("its counts of rows disagree, so it is damaged")
            self._int96_leaves = [leaf.path for leaf in self._leaves if leaf.physical_type == "INT96"]
            file = self._open()
            self._stored_schema = file.schema_arrow
            # pyarrow ends the process if Python asks for a column chunk whose metadata is damaged. Its reader raises
            # instead, and to read no rows it looks at nothing else.
            for group in range(len(self._groups)):
                next(file.reader.iter_batches(0, [group], use_threads=False), None)
        self._idle_files = defaultdict(list, ns=[file])  # By the unit of INT96. Each serves one thread at a time.
        self.names = self._stored_schema.names
        self._has_dictionaries = any(map(arrays.holds_dictionary, self._stored_schema.types))
        self.unpacked_size = sum(group.total_byte_size for group in self._groups)

    @functools.cached_property
    def cores(self) -> Cores:
        """Those that decode row groups. A caller may set others before it asks for `loaders`."""
        return Cores(min(_DEFAULT_CORES, available_cores()) if self.unpacked_size >= _WORTH_THREADS else 1)

    @functools.cached_property
    def schema(self) -> Any:
        """Of the records: Arrow's schema with the file's metadata."""
        with self._named_damage():
            unit = self._unit_for_copying
            return _without_views(self._stored_schema if unit == "ns" else self._open(unit).schema_arrow)

    @contextlib.contextmanager
    def _named_damage(self) -> Iterator[None]:
        with named_failure(self.path):
            try:
                yield
            except MemoryError:
                raise
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise OSError(" ".join(str(error).split()).rstrip(".")) from error

    def _open(self, int96_unit: str = "ns", dictionaries: list[str] | None = None) -> Any:
        return pq.ParquetFile(
            self._source,
            metadata=self.metadata,
            buffer_size=_BUFFER_SIZE,
            pre_buffer=False,
            read_dictionary=dictionaries,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    def _int96_times(self, leaves: list[str], unit: str) -> Iterator[np.ndarray]:
        if not (leaves and self._groups):
            return
        for batch in self._open(unit).iter_batches(columns=leaves):
            for column in batch.columns:
                for leaf in arrays.leaves(column):
                    if pa.types.is_timestamp(leaf.type):
                        yield arrays.as_numpy(leaf.view(pa.int64()))

    def _int96_unit(self, leaves: list[str]) -> str:
        """INT96 holds any year and nanoseconds, and Arrow's timestamps only the one or the other."""
        is_far = any((np.abs(times) >= _NANOSECOND_RANGE).any() for times in self._int96_times(leaves, "us"))
        return "us" if is_far else "ns"

    @functools.cached_property
    def _unit_for_copying(self) -> str:
        leaves = self._int96_leaves
        if self._int96_unit(leaves) == "ns":
            return "ns"
        for coarse, fine in zip(self._int96_times(leaves, "us"), self._int96_times(leaves, "ns"), strict=True):
            if (coarse * 1000 != fine).any():  # Both overflow alike.
                raise self.origin.table_fault(
                    "has INT96 times with nanoseconds, and some outside the years 1677 to 2262, which cannot be "
                    "copied unchanged. Save it with times in microseconds."
                )
        return "us"

    def _find(self, name: Any) -> FieldPath | None:
        path = find_path(name, self.names, lambda position: arrays.without_views(self._stored_schema[position].type))
        if path is not None and path.ends_in_key:
            column = self.names[path.position]
            cells = (follow(batch[column], path.steps) for batch, _ in self._reads([column], BATCH_SIZE))
            if all(each.null_count == len(each) for each in cells):
                return None  # No row's map has that key.
        return path

    def has(self, name: Any) -> bool:
        """Whether `name` finds a column, or a field in one."""
        return bool(positions_of(name, self.names)) or self._find(name) is not None

    def _longest_value(self, group: int, leaf: int) -> int:
        """The size of the longest value in a column chunk's dictionary. Reading one row loads all of that."""
        path = self._leaves[leaf].path
        for batch in self._open(dictionaries=[path]).iter_batches(1, [group], [path], use_threads=False):
            for values in arrays.leaves(batch.column(0)):
                if pa.types.is_dictionary(values.type) and len(values.dictionary):
                    return int(pc.max(pc.binary_length(values.dictionary)).as_py())
        return 0

    def _worst_size(self, group: int, leaf: int, chunk: Any) -> int:
        """A chunk's size if all values were its dictionary's longest, or 0 if its repeats cannot take much memory."""
        harmless = _WORST_READ * chunk.total_uncompressed_size // max(1, self._groups[group].total_byte_size)
        if chunk.total_uncompressed_size * chunk.num_values <= harmless:
            return 0
        longest, repeats = dictionary_use(self._source, chunk)
        if longest * repeats > harmless and longest * chunk.num_values > _WORST_READ:
            longest = self._longest_value(group, leaf)  # The last resort, since it decodes the dictionary twice.
        return longest * chunk.num_values if longest * repeats > harmless else 0

    def _rows_per_read(self, group: int, leaves: Sequence[int], size: int) -> int:
        """The file's sizes are those of encoded values, and a text that repeats is stored only once."""
        rows = self._groups[group].num_rows
        usual_size = worst_size = 1  # Of the whole group.
        most_rows = _MOST_ROWS
        for leaf in leaves:
            chunk = self._groups[group].column(leaf)
            usual_size += chunk.total_uncompressed_size + _VALUE_SIZE * chunk.num_values
            if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
                worst_size += chunk.num_values * self._leaves[leaf].length
            elif chunk.physical_type != "BYTE_ARRAY":
                continue
            elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value may repeat the one before it.
                most_rows = _FEW_ROWS
            elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
                worst_size += self._worst_size(group, leaf, chunk)
        most_rows = max(1, min(most_rows, size * rows // usual_size, _WORST_READ * rows // worst_size))
        # Reads of equal length leave no short one, which would be joined to another by a copy.
        return math.ceil(rows / math.ceil(rows / most_rows)) if rows > 0 else 1

    def _run_reads(
        self, groups: list[int], names: list[str] | None, leaves: list[int], unit: str, size: int
    ) -> Iterator[Read]:
        try:
            file = self._idle_files[unit].pop()
        except IndexError:
            file = self._open(unit)
        for group in groups:
            rows = self._rows_per_read(group, leaves, size)
            missing, group_size = self._groups[group].num_rows, self._groups[group].total_byte_size
            has_idle_cores = self.cores.share > 1 and (len(self._groups) < self.cores.share or group_size > AHEAD_BYTES)
            is_large = group_size * rows >= _WORTH_THREADS * missing
            for batch in file.iter_batches(rows, [group], names, use_threads=has_idle_cores and is_large):
                missing -= len(batch)
                yield batch, batch.get_total_buffer_size()
            if missing:
                raise OSError(f"its row group {group + 1:,} is damaged")
        self._idle_files[unit].append(file)

    def _expected_size(self, group: int) -> int:
        return self._groups[group].total_byte_size + _VALUE_SIZE * self._groups[group].num_rows

    def _reads(self, names: list[str] | None, size: int) -> Iterator[Read]:
        """Of the named columns, or of all."""
        leaves = {
            position: leaf.path
            for position, leaf in enumerate(self._leaves)
            if names is None or any(_is_within(leaf.path, name) for name in names)
        }
        with self._named_damage():
            int96_leaves = [path for path in self._int96_leaves if path in leaves.values()]
            unit = self._unit_for_copying if names is None else self._int96_unit(int96_leaves)
            read = functools.partial(self._run_reads, names=names, leaves=list(leaves), unit=unit, size=size)
            runs = gathered(range(len(self._groups)), self._expected_size, _RUN_BYTES)
            # One of Python's files has a single position, which pyarrow does not always lock.
            cores = Cores(1) if isinstance(self._source, pa.PythonFile) else self.cores
            yield from side_by_side(((read(run), sum(map(self._expected_size, run))) for run in runs), cores)

    def _pieces(self, names: list[str] | None, size: int) -> Iterator[Read]:
        """Record batches of at most `size` decoded bytes, or of one row, each with its size."""
        for read, read_size in self._reads(names, size * 7 // 8):  # With room to spare, so that few need cutting.
            if not self._has_dictionaries and read_size <= size:
                yield read, read_size
                continue
            sizes = sum(map(arrays.row_sizes, read.columns), np.zeros(len(read), np.int64))
            check_line_length(self.path, int(sizes.max(initial=0)), "record")
            for rows in arrays.bounded_slices(sizes, size):
                yield read[rows], int(sizes[rows].sum())

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        paths = {name: self._find(name) or FieldPath(self._position(name)) for name in names}
        stored = None if keep_records else list(dict.fromkeys(self.names[path.position] for path in paths.values()))
        first = 1
        for with_sizes in gathered(self._pieces(stored, size), operator.itemgetter(1), size):
            pieces = [piece for piece, _ in with_sizes]
            rows = sum(map(len, pieces))
            yield functools.partial(self._load, pieces, paths, np.arange(first, first + rows), keep_records)
            first += rows

    def _load(self, pieces: list[Any], paths: Mapping[Any, FieldPath], places: np.ndarray, keep_records: bool) -> Batch:
        records = pa.Table.from_batches(pieces)
        schema = self.schema if keep_records else _without_views(records.schema)
        if records.schema != schema:
            records = records.cast(schema)
        columns = {
            name: Column(follow(records[self.names[path.position]], path.steps), name, self.origin, places)
            for name, path in paths.items()
        }
        size = self._file_size * len(places) // max(1, self.metadata.num_rows)
        return Batch(columns, places, size, records if keep_records else None)
