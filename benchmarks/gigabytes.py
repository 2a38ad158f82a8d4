"""Whole training commands on gigabytes of Wikipedia. An article's number gives its label, so only speed is measured."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.fasttext import whole_commands
from benchmarks.harness import Bench, Row

_REPEATS = 21  # For a gigabyte.
_FEW_CORES = 4
JOBS: dict[str, Row] = {"supervised": {"word_ngrams": 2}, "skipgram": {"dim": 300, "epoch": 1}}


def _text(bench: Bench, gigabytes: int) -> Path:
    articles = (bench.data / "wiki_docs" / "train.txt").read_bytes().splitlines(keepends=True)
    labelled = b"".join(b"__label__%d %s" % (number % 2, article) for number, article in enumerate(articles))
    with (path := bench.scratch / "text.txt").open("wb") as file:
        file.writelines([labelled] * (_REPEATS * gigabytes))
    return path


def _rows(bench: Bench, gigabytes: int, runs: int) -> Iterator[Row]:
    text = _text(bench, gigabytes)
    for objective, options in JOBS.items():
        for cores in sorted({bench.threads, min(bench.threads, _FEW_CORES)}, reverse=True):
            yield from (
                row for row, _ in whole_commands(bench, objective, text, options, bench.devices, False, cores, runs)
            )


def one(bench: Bench) -> Iterator[Row]:
    return _rows(bench, 1, runs=3)


def ten(bench: Bench) -> Iterator[Row]:
    return _rows(bench, 10, runs=1)


def of_fasttext(bench: Bench) -> Iterator[Row]:
    """Only the classifier, since its skipgram takes several times as long."""
    return (row for row, _ in whole_commands(bench, "supervised", _text(bench, 1), JOBS["supervised"], []))
