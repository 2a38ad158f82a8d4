"""Writing lists as a table with a row for each place, a batch at a time."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from embedgpu.recommend.catalogue import NO_SCORE
from embedgpu.recommend.queries import Batch
from embedgpu.system.paths import FilePath
from embedgpu.tabular.writing import id_column, table_writer, type_of_ids


def write(path: FilePath, batches: Iterable[Batch], ids: Mapping[str, np.ndarray]) -> int:
    """`ids` has the names of the first two columns, and all that each may hold. Returns the number of rows."""
    kinds = list(map(type_of_ids, ids.values()))
    schema, count = pa.schema([*zip(ids, kinds, strict=True), ("rank", pa.int32()), ("score", pa.float32())]), 0
    with table_writer(path, schema) as write_rows:
        for owners, listed, scores in batches:
            rows, places = np.nonzero(scores > NO_SCORE)
            columns = id_column(owners, kinds[0]).take(rows), id_column(listed[rows, places], kinds[1])
            write_rows(pa.table([*columns, (places + 1).astype(np.int32), scores[rows, places]], schema=schema))
            count += len(rows)
    return count
