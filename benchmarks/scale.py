"""Reading, writing, ranking and memory, on generated data."""

import resource
from collections.abc import Iterator
from statistics import median

import numpy as np

import embedgpu
from benchmarks import zipf
from benchmarks.commands import Stopwatch
from benchmarks.harness import EMBEDGPU, WITH_PEAK_MEMORY, Bench, Row, seconds_of, timed
from benchmarks.tasks import TASKS
from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu.device import import_cupy
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import training_bytes
from embedgpu.formats import files
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.ranking import Ranker
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit

_VOCABULARY = 1_000_000
_BASE_TOKENS = 5_000_000


def _random_model(rows: int, **settings: object) -> ModelData:
    dictionary = Dictionary(pack_strings(b"w%d" % row for row in range(rows)), np.ones(rows, np.int64), rows, rows)
    return ModelData.untrained(Settings(init_rand_sd=0.1, **settings), dictionary)  # type: ignore[arg-type]


def reading_and_writing(bench: Bench) -> Iterator[Row]:
    for threads, tokens in ((1, 20_000_000), (bench.threads, 20_000_000 * min(10, bench.threads))):
        source = Source.single(zipf.write(bench.scratch / "zipf.txt", tokens, 100, _VOCABULARY, bench.threads))
        seconds = seconds_of(lambda: read_training_data(source, Settings(thread=threads)))  # noqa: B023
        yield {"what": "reading Zipf text", "threads": threads, "MB_per_s": source.size / seconds / 1e6}
    wiki = TASKS["wiki_sentences"]
    for threads in (1, bench.threads) if wiki.train_file(bench.data).exists() else ():
        source = Source("wiki", (str(wiki.train_file(bench.data)),) * threads)
        seconds = seconds_of(lambda: read_training_data(source, Settings(**wiki.settings, thread=threads)))  # noqa: B023
        yield {"what": "reading Wikipedia", "threads": threads, "MB_per_s": source.size / seconds / 1e6}
    model = _random_model(100_000, thread=1)
    for name in ("model.tsv", "model"):
        path, numbers = bench.scratch / name, model.tables.lhs.size / 1e6
        writing = seconds_of(lambda: files.save(model, {path: files.Format.for_path(path, model.settings)}))  # noqa: B023
        reading = seconds_of(lambda: files.load(path, {"thread": 1}))  # noqa: B023
        yield {"what": name, "threads": 1, "M_numbers_per_s": {"written": numbers / writing, "read": numbers / reading}}
    path = bench.scratch / "model.safetensors"
    files.save(_random_model(1000, ngrams=2, bucket=2_500_000, thread=bench.threads), {path: files.Format.SAFETENSORS})
    yield {
        "what": "opening safetensors",
        "bytes": path.stat().st_size,
        "seconds": seconds_of(lambda: embedgpu.load(path)),
    }


def ranking(bench: Bench) -> Iterator[Row]:
    """5,000 queries against a million candidates: exact ranks and the top 10."""
    model = _random_model(1_000_000, thread=bench.threads)
    queries, answers = Bags.of_rows(np.arange(5000)), Bags.of_rows(np.arange(5000, 10_000))
    for device in bench.devices:
        ranker = Ranker(
            DeviceEncoder(open_backend(device, bench.threads), model), Bags.of_rows(np.arange(model.tables.rows))
        )
        seconds = seconds_of(lambda: ranker.rank(queries, ranker.listing(10), answers), 3 if device == "gpu" else 1)  # noqa: B023
        yield {"device": device, "seconds": seconds}


def growth(bench: Bench) -> Iterator[Row]:
    """Whole commands at 1, 10 and 100 times a base size; then the largest again under a cap on memory."""
    text, corpus, model = (bench.scratch / name for name in ("zipf.txt", "corpus", "model.safetensors"))
    flags = "-model", model, "-dim", 16, "-epoch", 1, "-thread", bench.threads
    for tokens in (_BASE_TOKENS, 10 * _BASE_TOKENS, 100 * _BASE_TOKENS):
        zipf.write(text, tokens, 100, _VOCABULARY // 10, bench.threads)
        run = timed(*WITH_PEAK_MEMORY, *EMBEDGPU, "train", "-trainFile", text, *flags, "-device", "cpu")
        yield {"what": "train", "tokens": tokens, "seconds": run.seconds, "peak_bytes": run.peak_bytes}
    cap = 1_000_000_000

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    run = timed(
        *WITH_PEAK_MEMORY, *EMBEDGPU, "prepare", "-trainFile", text, "-output", corpus, "-thread", 4, preexec_fn=limit
    )
    yield {
        "what": "prepare",
        "cap": cap,
        "bytes": corpus.stat().st_size,
        "seconds": run.seconds,
        "peak_bytes": run.peak_bytes,
    }
    run = timed(*WITH_PEAK_MEMORY, *EMBEDGPU, "train", "-trainFile", corpus, *flags, "-device", "cpu", preexec_fn=limit)
    yield {"what": "train on it", "cap": cap, "seconds": run.seconds, "streamed": "streaming" in run.log}


def streaming(bench: Bench) -> Iterator[Row]:
    """A 1.6 GB corpus of long documents, with only 1.2 GB of GPU memory and then resident. Medians of five runs."""
    if "gpu" not in bench.devices:
        return
    text = zipf.write(bench.scratch / "zipf.txt", 400_000_000, 440, _VOCABULARY // 4, bench.threads, sentence=22)
    common: Row = {"file_format": "labelDoc", "thread": bench.threads, "device": "gpu", "lr": 0.05}
    dictionary, corpus = read_training_data(Source.single(text), Settings(train_mode=3, **common))
    jobs: dict[str, Row] = {
        "document to the rest, 50 epochs": {"train_mode": 2, "epoch": 50, "neg_search_limit": 5, "dropout_rhs": 0.8},
        "document to the rest, no dropout, 5 epochs": {"train_mode": 2, "epoch": 5},
        "sentence pairs, 50 epochs": {"train_mode": 3, "epoch": 50, "neg_search_limit": 10},
        "sentence pairs, 5 epochs": {"train_mode": 3, "epoch": 5, "neg_search_limit": 10},
    }
    pool, stopwatch = import_cupy().get_default_memory_pool(), Stopwatch()

    def speed(job: Row, limit: int) -> float:
        pool.set_limit(size=limit)
        fit(ModelData.untrained(Settings(**common | job), dictionary), Examples(corpus), stopwatch, print)
        return stopwatch.examples_per_second

    for name, job in jobs.items():
        streamed, resident = (median(speed(job, limit) for _ in range(5)) for limit in (1_200_000_000, 0))
        yield {"job": name, "streamed": streamed, "resident": resident, "share": streamed / resident}


def huge(bench: Bench) -> Iterator[Row]:
    """2.5 billion tokens and more than 30 million symbols. Needs 16 GB of disk and 20 GB of memory."""
    text = zipf.write(bench.scratch / "zipf.txt", 2_500_000_000, 100, 34_000_000, bench.threads)
    test, path = bench.scratch / "late.txt", bench.scratch / "model.safetensors"
    test.write_bytes(zipf.lines(2**40, 1000, 2, 2, late=True).tobytes())
    flags = "-dim", 16, "-epoch", 1, "-thread", bench.threads, "-device", bench.devices[-1], "-verbose", 1
    run = timed(*WITH_PEAK_MEMORY, *EMBEDGPU, "train", "-trainFile", text, "-model", path, *flags)
    text.unlink()
    model = files.load(path, {}).model
    dictionary = model.dictionary
    fixed = training_bytes(len(dictionary), model.settings) + dictionary.symbols.data.nbytes + 16 * len(dictionary)
    yield {
        "tokens": dictionary.token_count,
        "symbols": len(dictionary),
        "seconds": run.seconds,
        "peak_bytes": run.peak_bytes,
        "bytes_per_token_beyond_dictionary_and_tables": (run.peak_bytes - fixed) / dictionary.token_count,
        "hit@1_on_cues_past_2^31": embedgpu.load(path).evaluate(test, device="cpu").hit_at_1,
        "phases": [line.removeprefix("embedgpu: ") for line in run.log.splitlines() if line.endswith(" s")],
    }
