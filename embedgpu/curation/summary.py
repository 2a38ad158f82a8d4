"""What a job counts, and its summary. Counts add up over parts, files, processes and runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.curation.judge import BINS_PER_UNIT, Judge, Verdicts

_LABELS_SHOWN, _BAR_WIDTH = 10, 40
_BINS_OF_A_PART = 64  # Enough for a part's bins to be no wider than those of the summary.
_FARTHEST_BIN = 1 << 40


class Key(NamedTuple):
    what: str
    model: int = 0  # Its place on the command line.
    value: int = 0  # A label's id, or a bin of the histogram.


Counts = Counter[Key]
RECORDS, BAD, KEPT, UNKNOWN = Key("records"), Key("bad"), Key("kept"), Key("unknown")
FILES, FAILED = Key("files"), Key("failed")
SKIPPED, SKIPPED_RECORDS = Key("skipped"), Key("skipped records")  # An earlier run did those.


class _Tally(NamedTuple):
    """Of a part."""

    read: np.ndarray  # By label.
    passed: np.ndarray
    histogram: np.ndarray


@inlined
def _bin_of(score: np.float32, offset: np.float32, is_probability: bool) -> int:
    """Bin 0 starts at 0."""
    place = np.floor(np.float64(score - offset) * BINS_PER_UNIT)
    if is_probability:
        return int(min(max(place, 0), BINS_PER_UNIT - 1))
    return int(min(max(place, -_FARTHEST_BIN), _FARTHEST_BIN))


@compiled
def _tally(
    verdicts: Verdicts, are_kept: np.ndarray, offset: np.float32, is_probability: bool, unlisted_is_zero: bool,
    out: _Tally,
) -> tuple[int, int]:  # fmt: skip
    """Similarities have no bounds, so a count may stand for several bins. Returns the first bin, and their number."""
    lowest, highest = _FARTHEST_BIN, -_FARTHEST_BIN
    for record in range(len(are_kept)):
        label, score = verdicts.labels[record], verdicts.deciding[record]
        if label >= 0:
            out.read[label] += 1
            out.passed[label] += int(are_kept[record])
        if not np.isnan(score):
            place = _bin_of(score, offset, is_probability)
            lowest, highest = min(lowest, place), max(highest, place)
    shift, lowest = 0, 0 if is_probability else lowest
    while (highest >> shift) - (lowest >> shift) >= len(out.histogram):
        shift += 1
    for record in range(len(are_kept)):
        score = verdicts.deciding[record]
        if not np.isnan(score):
            out.histogram[(_bin_of(score, offset, is_probability) >> shift) - (lowest >> shift)] += 1
        elif unlisted_is_zero and verdicts.labels[record] >= 0:
            out.histogram[0] += 1
    return lowest >> shift << shift, 1 << shift


def _present(what: str, model: int, counts: np.ndarray, first: int = 0, step: int = 1) -> dict[Key, int]:
    places = np.arange(len(counts))[counts > 0]
    pairs = zip(places.tolist(), counts[places].tolist(), strict=True)
    return {Key(what, model, first + step * place): count for place, count in pairs}


def count_verdicts(model: int, judge: Judge, verdicts: Verdicts, are_kept: np.ndarray) -> dict[Key, int]:
    read, passed = np.zeros((2, judge.names.strings.size), np.int64)
    tally = _Tally(read, passed, np.zeros(_BINS_OF_A_PART, np.int64))
    first, step = _tally(
        verdicts, are_kept, np.float32(judge.offset), judge.is_probability, judge.unlisted_is_zero, tally
    )
    by_label = _present("read", model, read) | _present("passed", model, passed)
    return by_label | _present("bin", model, tally.histogram, first, step)


def _by_value(counts: Counts, what: str, model: int) -> Counter[int]:
    return Counter({key.value: count for key, count in counts.items() if key[:2] == (what, model)})


def _histogram(bins: Counter[int], is_probability: bool) -> list[dict[str, Any]]:
    """Of at most `BINS_PER_UNIT` bins. Similarities have no bounds, so their bins grow until that many cover them."""
    first, last = (0, BINS_PER_UNIT - 1) if is_probability else (min(bins, default=0), max(bins, default=-1))
    width = 1
    while last // width - first // width >= BINS_PER_UNIT:
        width *= 2
    merged: Counter[int] = Counter()
    for place, count in bins.items():
        merged[place // width] += count
    return [
        {"from": place * width / BINS_PER_UNIT, "to": (place + 1) * width / BINS_PER_UNIT, "records": merged[place]}
        for place in range(first // width, last // width + 1)
    ]


def _of_model(counts: Counts, model: int, path: str, judge: Judge, filters: bool) -> dict[str, Any]:
    read = _by_value(counts, "read", model)
    kept = _by_value(counts, "passed", model) if filters else read
    names, labels = judge.names.strings, {}
    for label in sorted(read, key=lambda label: (-read[label], label)):
        if label >= 0:
            labels[names.at(label).decode(errors="replace")] = {"records": read[label], "kept": kept[label]}
    return {
        "model": path,
        "threshold": judge.rule.threshold if np.isfinite(judge.rule.threshold) else None,
        "labels": labels,
        "histogram_of": list(judge.deciding_labels),
        "histogram": _histogram(_by_value(counts, "bin", model), judge.is_probability),
    }


def summarize(counts: Counts, paths: Sequence[str], judges: Sequence[Judge], seconds: float) -> dict[str, Any]:
    """What `classify -json` writes. `paths` are those of the models."""
    filters = any(judge.rule.keep for judge in judges)
    return {
        "files": counts[FILES] + counts[SKIPPED],
        "skipped_files": counts[SKIPPED],
        "failed_files": counts[FAILED],
        "records": counts[RECORDS],
        "kept": counts[KEPT] if filters else counts[RECORDS],
        "bad": counts[BAD],
        "unknown": counts[UNKNOWN],
        "seconds": round(seconds, 3),
        "models": [_of_model(counts, model, paths[model], judge, filters) for model, judge in enumerate(judges)],
    }


def _label_lines(labels: dict[str, Any], filters: bool) -> Iterator[str]:
    shown = list(labels.items())[:_LABELS_SHOWN]
    width = max(len(name) for name, _ in [("Label", 0), *shown])
    yield f"  {'Label':{width}} {'Records':>13}" + (f" {'Kept':>13}" if filters else "")
    for name, counts in shown:
        yield f"  {name:{width}} {counts['records']:13,}" + (f" {counts['kept']:13,}" if filters else "")
    if len(labels) > len(shown):
        yield f"  and {len(labels) - len(shown):,} more labels"


def _histogram_lines(model: dict[str, Any]) -> Iterator[str]:
    bins = model["histogram"]
    filled = [place for place, each in enumerate(bins) if each["records"]]
    if not filled:
        return
    highest = max(each["records"] for each in bins)
    yield f"  Scores of {' or '.join(model['histogram_of']) or 'the best label'}"
    for each in bins[filled[0] : filled[-1] + 1]:
        bar = "#" * -(-_BAR_WIDTH * each["records"] // highest)
        yield f"  {each['from']:5.2f} to {each['to']:5.2f} {each['records']:13,} {bar}".rstrip()


def tables_of(summary: dict[str, Any], filters: bool) -> Iterator[str]:
    """Each model's labels and histogram, as lines for a terminal."""
    for model in summary["models"]:
        if model["labels"]:
            yield f"{model['model']}:"
            yield from _label_lines(model["labels"], filters)
            yield from _histogram_lines(model)
