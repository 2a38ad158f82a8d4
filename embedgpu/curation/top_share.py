"""The threshold that keeps the best share of a whole corpus.

A first pass writes the deciding scores to files, four bytes a record. Two readings of those find the score at the
share's edge exactly, by the upper and then the lower half of its bits, in memory that does not grow with the corpus.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from embedgpu.core.float_order import float_of, ordered_bits
from embedgpu.curation.jobs import Job
from embedgpu.curation.judge import Judge
from embedgpu.curation.opening import RecordOptions
from embedgpu.curation.passes import Open, Pass
from embedgpu.curation.records import Part, Records
from embedgpu.curation.summary import Counts, Key
from embedgpu.curation.writers import Rows, TextWriter, Writer
from embedgpu.errors import DataError
from embedgpu.prediction.ranking import Found

ELIGIBLE = Key("eligible")  # The good records that pass the rules of the other models.
_HALF = 16  # Bits.
_SCORES_AT_ONCE = 1 << 22


class Scorer(Pass):
    """The first pass."""

    is_quiet = True

    def __init__(self, judges: Sequence[Judge], options: RecordOptions) -> None:
        """One of the judges has a `top`."""
        super().__init__([judge.ask for judge in judges], options._replace(only_ids=False, only_texts=True))
        self._judges = judges

    def _writers(self, records: Records, job: Job, open_output: Open) -> Iterator[Writer]:
        yield TextWriter(open_output(job.outputs[0]), lambda rows: rows.columns[0].tobytes())

    def _results(self, part: Part, answers: list[Found]) -> tuple[list[Rows], Counts]:
        are_eligible = part.are_good
        for judge, found in zip(self._judges, answers, strict=True):
            verdicts = judge.verdicts(found, part.are_good)
            if judge.rule.top:
                scores = verdicts.deciding
            else:
                are_eligible = are_eligible & verdicts.passes
        return [part.rows([scores], are_eligible & ~np.isnan(scores))], Counts({ELIGIBLE: int(are_eligible.sum())})


def _ordered_bits(paths: Sequence[str]) -> Iterator[np.ndarray]:
    """The scores as integers that sort as they do, many at a time, however small the files are."""
    waiting = bytearray()
    for number, path in enumerate(paths, 1):
        with Path(path).open("rb") as file:
            while True:
                content = file.read(4 * _SCORES_AT_ONCE)
                waiting += content
                if len(waiting) >= 4 * _SCORES_AT_ONCE or (number == len(paths) and not content):
                    yield ordered_bits(np.frombuffer(waiting, np.float32))
                    waiting = bytearray()
                if not content:
                    break


def _place_of(counts: np.ndarray, rank: int) -> tuple[int, int]:
    """The bin of the score with this rank from the top, counted from 1, and its rank within that bin."""
    from_the_top = np.cumsum(counts[::-1])
    higher_bins = int(np.searchsorted(from_the_top, rank))
    place = len(counts) - 1 - higher_bins
    return place, rank - int(from_the_top[higher_bins] - counts[place])


def _edge(paths: Sequence[str], wanted: int) -> tuple[np.float32, np.float32]:
    """The lowest of the `wanted` best scores, and a value below it that no lower score exceeds."""
    none = np.zeros(1 << _HALF, np.int64)
    uppers = sum((np.bincount(bits >> _HALF, minlength=len(none)) for bits in _ordered_bits(paths)), none)
    if not uppers.any():
        raise DataError("No record has a score, so there is no best share of them.")
    upper, rank = _place_of(uppers, min(wanted, int(uppers.sum())))
    inside = (bits[bits >> _HALF == upper] & (len(none) - 1) for bits in _ordered_bits(paths))
    lowers = sum((np.bincount(bits, minlength=len(none)) for bits in inside), none)
    lower, _ = _place_of(lowers, rank)
    next_lower = np.flatnonzero(lowers[:lower]).max(initial=-1)
    return float_of((upper << _HALF) + lower), float_of((upper << _HALF) + int(next_lower))


def threshold_for(judge: Judge, paths: Sequence[str], eligible: int) -> float:
    """From the first pass's files. It has as few digits as lie between the last score kept and the next.

    It avoids the scores themselves where it can, so that another device's rounding changes nothing.
    """
    kept, dropped = _edge(paths, wanted=max(1, round(judge.rule.top * eligible)))
    middle = (float(kept) + float(dropped)) / 2 - judge.offset
    for digits in range(1, 10):
        threshold = float(f"{middle:.{digits}g}")
        if dropped < judge.least_score(threshold) < kept:
            return threshold
    shortened = (float(f"{float(kept) - judge.offset:.{digits}g}") for digits in range(1, 18))
    return next(threshold for threshold in (0.0, *shortened) if judge.least_score(threshold) == kept)
