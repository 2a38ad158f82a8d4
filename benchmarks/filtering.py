"""Filtering a tree of shards, beside the codecs alone, pyarrow and datatrove.

Times are those of whole commands, with the inputs in the page cache. A small job goes first and fills the cache of
kernels. What two suites need is measured once. Without a GPU, the CPU takes its place.
"""

import functools
import importlib.util
import json
import math
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import embedgpu
from benchmarks import corpus
from benchmarks.classify import FILTER, TREE, model_file
from benchmarks.corpus import Shards
from benchmarks.harness import EMBEDGPU, WITH_PEAK_MEMORY, Bench, Row, Run, timed

_LINES, _JSON, _ZSTD, _GZIP, _PARQUET = ".txt", ".jsonl", ".jsonl.zst", ".jsonl.gz", ".parquet"
_SHARDS = 64
_SMALL_FILES_A_GIGABYTE, _SMALL_FILE_BYTES = 10_000, 25_000  # About ten records each.
# Shares of the corpus. A Parquet file is encoded on one core.
_TRAINING_SHARE, _HUGE_FILE_SHARE, _MEMORY_SHARE = 0.2, 0.2, 0.5
_FIRST_JOB = 2, 4e6  # Its files and bytes.
_SAME_MEMORY = 1.1
_GZIP_LEVEL = 2  # The default of `classify`. It is passed to both sides.
_LABEL, _THRESHOLD = "1", 0.5

Suite = Callable[[Bench], Iterator[Row]]
SUITES: dict[str, Suite] = {}
_measured: dict[tuple[object, ...], Row] = {}
_compiled: set[tuple[object, ...]] = set()


def _suite(rows: Suite) -> Suite:
    """A command that fails gives a row that does not hold, and the later suites still run."""

    def guarded(bench: Bench) -> Iterator[Row]:
        try:
            yield from rows(bench)
        except RuntimeError as error:
            yield {"error": str(error), "holds": False}

    SUITES[f"corpus_{rows.__name__}"] = guarded
    return rows


def _tree(bench: Bench, suffix: str, files: int = _SHARDS, share: float = 1) -> Shards:
    return corpus.shards(bench, suffix, files, share * bench.gigabytes * 1e9)


def _learned_filter(bench: Bench) -> Path:
    """Of `FILTER`'s shape. That has arbitrary labels, so all its scores are 0.5 and a threshold keeps all or none.

    This one learns whether an article is in the past tense, as about half are.
    """
    if not (path := bench.data / "classify_tense.bin").exists():
        lines = [
            b"__label__%d %s" % (each.count(b" was ") > each.count(b" is "), each)
            for each in corpus.articles(bench.data)
        ]
        embedgpu.supervised(lines, epoch=3, lr=0.5, thread=bench.threads, **FILTER.options).save(path)
    return path


def _results(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("[!.]*") if not path.parent.name.startswith(".") and path.is_file()]


def _require(what: str, count: int, expected: int) -> None:
    if count != expected:
        raise RuntimeError(f"{count:,} {what}, where {expected:,} were expected")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _command(bench: Bench, *words: object, read: Callable[[Run], Row], **options: Any) -> Row:
    """Time a command that writes into the folder `out`, which is then removed. `read` adds what the run reported."""
    (output := bench.scratch / "out").mkdir()
    before = _cpu_seconds()
    run = timed(*words, **options)
    row = {"s": run.seconds, "cores": (_cpu_seconds() - before) / run.seconds} | read(run)
    row["written_gb"] = sum(path.stat().st_size for path in _results(output)) / 1e9
    shutil.rmtree(output)
    return row


def _median(bench: Bench, key: tuple[object, ...], measure: Callable[[], Row]) -> Row:
    if key not in _measured:
        _measured[key] = sorted((measure() for _ in range(bench.repeats)), key=lambda row: row["s"])[bench.repeats // 2]
    return _measured[key]


def _classify(bench: Bench, shards: Shards, *flags: object, device: str = "", model: Path | None = None) -> Row:
    model = model or model_file(bench, FILTER)
    summary, output = bench.scratch / "summary.json", f"{bench.scratch / 'out'}/"
    flags = "-device", device or bench.devices[-1], *flags

    def once(some: Shards) -> Row:
        def read(run: Run) -> Row:
            told = json.loads(summary.read_text())
            summary.unlink()
            _require("good records", told["records"] - told["bad"], some.records)
            return {"loaded_s": told["seconds"], "kept": told["kept"], "peak_gb": run.peak_bytes / 1e9}

        words = "classify", model, some.folder, "-output", output, "-json", summary, *flags
        return _command(bench, *WITH_PEAK_MEMORY, *EMBEDGPU, *words, read=read)

    if (code := (shards.suffix, *flags)) not in _compiled:
        once(corpus.shards(bench, shards.suffix, *_FIRST_JOB))
        _compiled.add(code)
    return _median(bench, (shards, model, *flags), lambda: once(shards))


def _codec(bench: Bench, shards: Shards, work: object = "copy") -> Row:
    def read(run: Run) -> Row:
        seconds, cpu_seconds = map(float, run.log.split()[-2:])
        return {"s": seconds, "cores": cpu_seconds / seconds}

    words = sys.executable, "-m", "benchmarks.copying", shards.folder, bench.scratch / "out", bench.threads, work
    return _median(bench, (shards, work), lambda: _command(bench, *words, read=read))


def _row(work: str, shards: Shards, **sides: Row) -> Row:
    figures = {f"{side}_{name}": round(value, 3) for side, row in sides.items() for name, value in row.items()}
    return {"work": work, "files": shards.files, "text_gb": round(shards.text_bytes / 1e9, 3)} | figures


def _at_most(target: float, ours: float, baseline: float) -> Row:
    ratio = ours / baseline
    return {"baseline": round(baseline, 3), "ratio": round(ratio, 2), "target": target, "holds": ratio <= target}


def _beside_the_codec(bench: Bench, suffix: str, level: int | None = None) -> Row:
    shards = _tree(bench, suffix)
    ours = _classify(bench, shards, *(("-compressLevel", level) if level else ()))
    codec = _codec(bench, shards, level or "copy")
    work = f"{suffix} in and out" + (f", level {level}" if level else "")
    return _row(work, shards, ours=ours, codec=codec) | _at_most(1.3, ours["s"], codec["s"])


@_suite
def scores(bench: Bench) -> Iterator[Row]:
    shards = _tree(bench, _JSON)
    ours = _classify(bench, shards, "-scoresOnly", 1)
    speed, target = shards.text_bytes / ours["loaded_s"] / 1e9, 3
    verdict = {"gb_per_s": round(speed, 2), "target": target, "ratio": round(speed / target, 2)}
    yield _row("scores only, once loaded", shards, ours=ours) | verdict | {"holds": speed >= target}


@_suite
def zstd(bench: Bench) -> Iterator[Row]:
    yield _beside_the_codec(bench, _ZSTD)


@_suite
def gzip(bench: Bench) -> Iterator[Row]:
    yield _beside_the_codec(bench, _GZIP, _GZIP_LEVEL)


@_suite
def gzip6(bench: Bench) -> Iterator[Row]:
    yield _beside_the_codec(bench, _GZIP, 6)


@_suite
def parquet(bench: Bench) -> Iterator[Row]:
    yield _beside_the_codec(bench, _PARQUET)


@_suite
def datatrove(bench: Bench) -> Iterator[Row]:
    """It needs datatrove, fasttext-numpy2-wheel, fasteners, orjson, regex and zstandard. datatrove runs only once."""
    if not importlib.util.find_spec("datatrove"):
        return

    def theirs(some: Shards, processes: int) -> Row:
        def read(run: Run) -> Row:
            records, kept = map(int, run.log.split()[-2:])
            _require("records read by datatrove", records, some.records)
            return {"kept": kept}

        words = model.resolve(), some.folder, bench.scratch / "out", processes, _LABEL, _THRESHOLD
        local = {"HF_ASSETS_CACHE": str(bench.scratch), "HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}
        return _command(bench, sys.executable, "-m", "benchmarks.datatrove_filter", *words, read=read, env=local)

    shards, model = _tree(bench, _ZSTD), _learned_filter(bench)
    ours = _classify(bench, shards, "-keep", _LABEL, "-threshold", _THRESHOLD, model=model)
    # The codec's part of this job is to decompress everything, and to compress what is kept.
    reading, copying = _codec(bench, shards, "read")["s"], _codec(bench, shards)["s"]
    codec_seconds = reading + (copying - reading) * ours["kept"] / shards.records
    theirs(corpus.shards(bench, _ZSTD, *_FIRST_JOB), 1)  # It copies the model into its cache.
    peer = theirs(shards, bench.threads)
    ratio, limit = peer["s"] / ours["s"], peer["s"] / codec_seconds
    agree = math.isclose(ours["kept"], peer["kept"], abs_tol=shards.records / 1000)
    verdict = {"ratio": round(ratio, 1), "target": 20, "codec_ratio": round(limit, 1), "same_share_kept": agree}
    holds = agree and ratio >= min(20, limit / 1.3)
    yield _row("keeping one label", shards, ours=ours, datatrove=peer) | verdict | {"holds": holds}


@_suite
def cpu(bench: Bench) -> Iterator[Row]:
    """The plain text is lines, of which only the labels are written."""
    shards = _tree(bench, _ZSTD)
    ours, plain = (_classify(bench, each, device="cpu") for each in (shards, _tree(bench, _LINES)))
    codec = _codec(bench, shards)
    row = _row("zstd in and out, no GPU", shards, ours=ours, plain=plain, codec=codec)
    yield row | _at_most(1.25, ours["s"], plain["s"] + codec["s"])


@_suite
def models(bench: Bench) -> Iterator[Row]:
    """Also with scores only, where no codec hides the second model's cost."""
    for work, suffix, flags in (("zstd in and out", _ZSTD, ()), ("scores only", _JSON, ("-scoresOnly", 1))):
        shards = _tree(bench, suffix)
        one = _classify(bench, shards, *flags)
        for name, second in (("a second filter", _learned_filter(bench)), ("languages", model_file(bench, TREE))):
            added = "-model", second, "-labelField", "label2", "-scoreField", "score2"
            two = _classify(bench, shards, *flags, *added)
            yield _row(f"{work}, with {name}", shards, ours=two, one=one) | _at_most(1.3, two["s"], one["s"])


@_suite
def training(bench: Bench) -> Iterator[Row]:
    """The ratio is that of our time, less the time to decompress, to the time for lines."""

    def inputs(shards: Shards, lines: Path) -> dict[str, tuple[object, ...]]:
        return {
            "lines": (lines,),
            "a column of labels": (shards.folder, "-field", "text", "-labelField", "kind"),
            "a folder for each label": (",".join(f"{label}={shards.folder / label}" for label in corpus.LABELS),),
        }

    def once(some: Shards, source: tuple[object, ...]) -> Row:
        def read(run: Run) -> Row:
            examples, seconds = run.loop
            _require("examples", examples, some.records)
            return {"loop_s": seconds, "peak_gb": run.peak_bytes / 1e9}

        flags = "-epoch", 1, "-wordNgrams", 2, "-thread", bench.threads, "-device", bench.devices[-1]
        words = "supervised", "-input", *source, "-output", bench.scratch / "out" / "model", *flags
        return _command(bench, *WITH_PEAK_MEMORY, *EMBEDGPU, *words, read=read)

    small = corpus.labelled(bench, *_FIRST_JOB)
    shards, lines = corpus.labelled(bench, _SHARDS, _TRAINING_SHARE * bench.gigabytes * 1e9)
    codec, rows = _codec(bench, shards, "read"), {}
    for work, source in inputs(shards, lines).items():
        once(small[0], inputs(*small)[work])
        ours = rows[work] = _median(bench, source, functools.partial(once, shards, source))
        if work != "lines":
            row = _row(work, shards, ours=ours, lines=rows["lines"], codec=codec)
            yield row | _at_most(1.5, ours["s"] - codec["s"], rows["lines"]["s"])


@_suite
def memory(bench: Bench) -> Iterator[Row]:
    """The smaller tree has a file for each core already."""
    for work, few, many in (("ten times the files", bench.threads, 10 * bench.threads), ("ten times the size", 1, 1)):
        small, large = _tree(bench, _ZSTD, few, _MEMORY_SHARE / 10), _tree(bench, _ZSTD, many, _MEMORY_SHARE)
        tenth, ours = _classify(bench, small), _classify(bench, large)
        yield _row(work, large, ours=ours, tenth=tenth) | _at_most(_SAME_MEMORY, ours["peak_gb"], tenth["peak_gb"])


@_suite
def one_file(bench: Bench) -> Iterator[Row]:
    for suffix in (_ZSTD, _PARQUET):
        shards = _tree(bench, suffix, 1, _HUGE_FILE_SHARE)
        yield _row(f"one huge {suffix}", shards, ours=_classify(bench, shards))


@_suite
def top(bench: Bench) -> Iterator[Row]:
    shards = _tree(bench, _ZSTD)
    ours = _classify(bench, shards, "-keep", _LABEL, "-top", "10%", model=_learned_filter(bench))
    yield _row("the top 10%", shards, ours=ours) | {"share_kept": round(ours["kept"] / shards.records, 4)}


@_suite
def small_files(bench: Bench) -> Iterator[Row]:
    files = math.ceil(_SMALL_FILES_A_GIGABYTE * bench.gigabytes)
    shards = corpus.shards(bench, _ZSTD, files, files * _SMALL_FILE_BYTES)
    yield _row("small files", shards, ours=_classify(bench, shards, device="auto"))


@_suite
def embed(bench: Bench) -> Iterator[Row]:
    from pyarrow.parquet import read_metadata

    def once(some: Shards) -> Row:
        def read(run: Run) -> Row:
            _require("vectors", sum(read_metadata(path).num_rows for path in _results(output)), some.records)
            return {"peak_gb": run.peak_bytes / 1e9}

        words = "embed", model_file(bench, FILTER), some.folder, "-output", f"{output}/", "-device", bench.devices[-1]
        return _command(bench, *WITH_PEAK_MEMORY, *EMBEDGPU, *words, read=read)

    output, shards = bench.scratch / "out", _tree(bench, _PARQUET)
    once(corpus.shards(bench, _PARQUET, *_FIRST_JOB))
    yield _row("vectors for Parquet", shards, ours=_median(bench, (shards, "embed"), lambda: once(shards)))
