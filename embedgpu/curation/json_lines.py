"""JSON Lines. A record gains a label and a score, and the rest of its bytes pass through as they are."""

import json

import numpy as np

from embedgpu.curation.tables import LabelledRows, TableRecords
from embedgpu.formats import results
from embedgpu.formats.results import Member
from embedgpu.tabular.json_lines import have_value
from embedgpu.tabular.table import Batch
from embedgpu.text.escaping import constant


class JsonLines(TableRecords):
    def _member(self, batch: Batch, name: str, rows: np.ndarray) -> Member:
        """A record may have it already, but only with no value."""
        values = batch.records.exactly(name)
        if name in batch.records.keys and have_value(values).any():
            raise self._fields.refuse_clash(name, self._table.path)
        return Member(constant(b", %s: " % json.dumps(name).encode()), values.starts, values.stops).take(rows)

    def _content(self, batch: Batch, labelled: LabelledRows) -> np.ndarray:
        rows, are_good, ids, scores = labelled
        label, score = self._member(batch, self._fields.label, rows), self._member(batch, self._fields.score, rows)
        return results.extended_objects(batch.records.texts.take(rows), are_good, label, score, self.names, ids, scores)
