"""Giving each record a vector: as a column in Parquet, or as a row of a NumPy file with the ids beside it."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embedgpu.curation.jobs import Job
from embedgpu.curation.opening import RecordOptions
from embedgpu.curation.passes import Open, Pass
from embedgpu.curation.records import ROW, Part, Records
from embedgpu.curation.summary import UNKNOWN, Counts
from embedgpu.curation.writers import Field, Output, Rows, Writer, objects_writer
from embedgpu.prediction.feeds import require_words
from embedgpu.prediction.pipeline import Ask
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.signatures import is_parquet
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import Content

log = logging.getLogger("embedgpu.data")


def ids_beside(vectors: str) -> str:
    """The name of the file with the ids."""
    return vectors.removesuffix(".npy") + ".ids.jsonl"


class NpyWriter(Writer):
    """The number of rows is filled in at the end, so the file must be able to seek."""

    is_light = True

    def __init__(self, output: Output, dim: int) -> None:
        self._file, self._dim, self._rows = output.file, dim, 0
        self._write_header()

    def _write_header(self) -> None:
        """NumPy pads it so that its length does not depend on the number of rows."""
        header, shape = io.BytesIO(), (self._rows, self._dim)
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        self._file.seek(0)
        self._file.write(header.getvalue())

    def content(self, rows: Rows) -> np.ndarray:
        return rows.columns[0]

    def write(self, content: np.ndarray) -> None:
        self._file.write(content.ravel().data)
        self._rows += len(content)

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:
            self._write_header()


class Embedder(Pass):
    """A job has one result if that is Parquet. Otherwise it has two: the vectors and their ids.

    A bad record gets a vector of zeros, so that nothing shifts.
    """

    def __init__(self, predictor: Predictor, side: str, options: RecordOptions, vector_field: str) -> None:
        super().__init__([Ask(predictor.devices, predictor.embedding(side))], options)
        require_words(predictor.model)
        self._field = Field(vector_field, "vectorField", dim=predictor.encoder.dim)

    def _options_for(self, job: Job, content: Content) -> RecordOptions:
        """Parquet that becomes Parquet keeps its columns, unless the user has named the id."""
        keeps_columns = len(job.outputs) == 1 and is_parquet(content.head) and not self._options.id_field
        return self._options._replace(only_ids=not keeps_columns)

    def _writers(self, records: Records, job: Job, open_output: Open) -> Iterator[Writer]:
        if len(job.outputs) == 2:
            vectors, ids = job.outputs
            yield NpyWriter(open_output(vectors), self._field.dim)
            if records.format is not None:
                yield objects_writer(open_output(ids), records.id_field or ROW, records.ids_as_json, [])
            elif Path(ids).exists():  # It may be the user's own, so it stays.
                log.warning(f"plain lines have no ids, so '{ids}' was not written for the new '{vectors}'")
        elif records.format is Format.PARQUET and not self._options.id_field:
            yield records.writer(open_output(job.outputs[0]), [self._field], filters=False)
        else:
            from embedgpu.curation.parquet_results import beside_ids

            if self._field.name == (records.id_field or ROW):
                raise self._field.clash(job.path)
            yield beside_ids(records, open_output(job.outputs[0]), [self._field])

    def _results(self, part: Part, answers: list[np.ndarray]) -> tuple[list[Rows], Counts]:
        (vectors,) = answers
        if part.census.bad:
            vectors[~part.are_good] = 0
        rows = part.records([vectors])
        unknown = np.count_nonzero(part.are_good & ~vectors.any(axis=1))
        return [rows, rows._replace(columns=[])], Counts({UNKNOWN: int(unknown)})
