"""Giving each record the labels and scores of some models, and keeping those that pass all their rules."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from embedgpu.curation.jobs import Job
from embedgpu.curation.judge import Judge
from embedgpu.curation.opening import RecordOptions, check_output_name
from embedgpu.curation.passes import Open, Pass
from embedgpu.curation.records import Part, Records
from embedgpu.curation.summary import KEPT, UNKNOWN, Counts, count_verdicts
from embedgpu.curation.writers import Rows, Writer
from embedgpu.errors import SettingsError
from embedgpu.prediction.ranking import Found


class Classifier(Pass):
    """A job's first result gets the records that are kept, and its second, if it has one, the others."""

    def __init__(self, judges: Sequence[Judge], options: RecordOptions, level: int = 0) -> None:
        super().__init__([judge.ask for judge in judges], options, level)
        self._judges, self._filters = judges, any(judge.rule.keep for judge in judges)
        self._deciding = [model for model, judge in enumerate(judges) if judge.rule.keep or not self._filters]
        self._fields = [field for judge in judges for field in judge.fields]
        name, count = Counter([*(field.name for field in self._fields), *set(options.text_fields)]).most_common(1)[0]
        if count > 1:
            raise SettingsError(f"Two fields would be named {name!r}. Name others with -labelField and -scoreField.")

    def _writers(self, records: Records, job: Job, open_output: Open) -> Iterator[Writer]:
        for name in job.outputs:
            check_output_name(job.path, name, records.format)
            if self._options.only_ids:
                yield records.scores_writer(open_output(name), self._fields)
            else:
                yield records.writer(open_output(name), self._fields, filters=self._filters)

    def _kept_and_rejected(self, part: Part, columns: list[np.ndarray], are_kept: np.ndarray) -> Iterator[Rows]:
        if self._filters:
            yield part.rows(columns, are_kept)
            yield part.rows(columns, ~are_kept & ~part.are_blank)
        else:
            yield part.records(columns) if self._options.only_ids else part.rows(columns)

    def _results(self, part: Part, answers: list[Found]) -> tuple[Iterator[Rows], Counts]:
        verdicts = [judge.verdicts(found, part.are_good) for judge, found in zip(self._judges, answers, strict=True)]
        are_kept = functools.reduce(np.logical_and, [each.passes for each in verdicts])
        are_unknown = functools.reduce(np.logical_or, [verdicts[model].are_unknown for model in self._deciding])
        counts = Counts({KEPT: int(np.count_nonzero(are_kept)), UNKNOWN: int(np.count_nonzero(are_unknown))})
        for model, judge in enumerate(self._judges):
            counts.update(count_verdicts(model, judge, verdicts[model], are_kept))
        columns = [column for each in verdicts for column in each.columns]
        return self._kept_and_rejected(part, columns, are_kept), counts
