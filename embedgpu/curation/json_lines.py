"""JSON Lines. A record gains a label and a score, and the rest of its bytes pass through as they are."""

import json
from typing import NamedTuple

import numpy as np

from embedgpu.core.texts import Texts
from embedgpu.curation.tables import LabelledRows, TableRecords
from embedgpu.formats import results
from embedgpu.formats.results import Member
from embedgpu.tabular.json_lines import have_value
from embedgpu.tabular.table import Batch
from embedgpu.text.escaping import constant


class _Objects(NamedTuple):
    lines: Texts
    label: Member
    score: Member


class JsonLines(TableRecords):
    def _member(self, batch: Batch, name: str) -> Member:
        """A record may have it already, but only with no value."""
        values = batch.records.exactly(name)
        if have_value(values).any():
            raise self._fields.refuse_clash(name, self._table.path)
        return Member(constant(b", %s: " % json.dumps(name).encode()), values.starts, values.stops)

    def _records_of(self, batch: Batch) -> _Objects:
        label, score = self._member(batch, self._fields.label), self._member(batch, self._fields.score)
        return _Objects(batch.records.texts, label, score)

    def _content(self, records: _Objects, labelled: LabelledRows) -> np.ndarray:
        rows = labelled.rows
        lines, label, score = records.lines.take(rows), records.label.take(rows), records.score.take(rows)
        return results.extended_objects(
            lines, labelled.are_good, label, score, self.names, labelled.ids, labelled.scores
        )
