"""`embedgpu doctor`: what works on this machine. Its trial runs also fill the caches."""

import importlib.metadata
import platform
import tempfile
import time
from pathlib import Path

import numpy as np

import embedgpu
from embedgpu.backends.choice import gpu_index, open_backend
from embedgpu.backends.gpu import device, failures
from embedgpu.backends.gpu.driver import driver_cuda_version
from embedgpu.backends.gpu.reading import plan_segments
from embedgpu.cli.flags import Arguments
from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.config.settings import Settings
from embedgpu.console.streams import say
from embedgpu.core.model_data import ModelData
from embedgpu.core.shards import cut_into_shards
from embedgpu.core.texts import TEXT_PADDING, Texts
from embedgpu.distributed.group import Group
from embedgpu.errors import DeviceError, ResourceError
from embedgpu.formats import results
from embedgpu.formats.prepared import prepare
from embedgpu.planning.defaults import Kind
from embedgpu.planning.job import plan_job
from embedgpu.system.caches import is_writable
from embedgpu.system.memory import format_size
from embedgpu.system.threads import available_cores
from embedgpu.tabular.opening import open_table
from embedgpu.text.reader import read_training_data
from embedgpu.text.scan import hash_strings
from embedgpu.text.source import Source
from embedgpu.tuning.split import Splitter


def _row(name: str, value: object) -> None:
    say(f"{name:14}{value}")


def _cache(folder: Path) -> str:
    return f"{folder} ({'writable' if is_writable(folder) else 'not writable'})"


def _compile_rarer_paths(data: Path) -> None:
    """Those of JSON Lines, prepared corpora, shards, SentencePiece, word2vec, merges, -idf, tune and the dense step.

    An image's cache then lacks nothing.
    """
    data.with_suffix(".jsonl").write_text('{"text": "word"}\n')
    with open_table(data.with_suffix(".jsonl")) as table:
        table.read(["text"])
    embedgpu.train(data, loss="fullSoftmax", idf=True, log_counts=True, device="cpu")
    data.with_suffix(".bin").write_bytes(b"1 1\nword " + np.float32(1).tobytes())
    embedgpu.load(data.with_suffix(".bin"))
    settings, prepared = Settings(), data.with_suffix(".corpus")
    prepare(Source.single(data), settings, prepared)
    embedgpu.train(prepared, epoch=0, device="cpu")
    dictionary, corpus = read_training_data(Source.single(data), settings)
    hash_strings(dictionary.symbols)
    (shard,) = cut_into_shards(corpus, 1, seed=0)
    shard.gather(np.empty(shard.nbytes, np.uint8), 1)
    model = ModelData.untrained(settings, dictionary)
    Splitter(Kind.TEXTS).held_out(model, corpus)
    engine = open_backend("cpu", 1).engine(plan_job(model, corpus), model.tables)
    engine.replica(Group()).merge(np.zeros(1, np.intp), np.ones(1, np.float32))
    engine.close()


def _compile_queries(data: Path, where: str) -> None:
    """Each way of reading, scoring and writing, and quantising."""
    classifier = embedgpu.supervised(data, dim=4, epoch=0, device=where)
    tree = embedgpu.quantize(embedgpu.supervised(data, dim=4, loss="hs", word_ngrams=2, bucket=300, device=where))
    found, lines = tree.predict(["a", "b"], 1), Texts.of_lines(np.zeros(TEXT_PADDING, np.uint8))
    classifier.predict(["a", "b"], exclude_input=True)
    embedgpu.supervised(data, dim=4, epoch=0, maxn=2, bucket=300, device=where).predict(["a", "b"])
    names, ids, scores = results.Names.of([], found.indices[:0, 0]), np.empty((0, 1), np.int32), found.scores[:0]
    for as_json in (False, True):
        results.listings(lines, names, ids, scores, found.known[:0], as_json)
    results.verdicts(names, ids.ravel(), scores.ravel())
    member = results.Member(lines.data, lines.starts, lines.stops)
    results.extended_objects(lines, found.known[:0], member, member, names, ids.ravel(), scores.ravel())
    results.unchanged(lines)
    plan_segments(lines, True, 0, np.empty((1, 3), np.int64))


def _trial(where: str) -> str:
    """Train, save, load and test a tiny model."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        data, path = Path(folder, "data.txt"), Path(folder, "model")
        data.write_text("".join(f"word{i % 4} other{i % 7} __label__{i % 4}\n" for i in range(400)))
        embedgpu.train(data, model=path, device=where)
        embedgpu.load(f"{path}.tsv").evaluate(data, basedoc=data, device=where)
        embedgpu.train(data, maxn=3, bucket=9, epoch=0, device=where)
        _compile_queries(data, where)
        if where == "cpu":
            _compile_rarer_paths(data)
        score = embedgpu.load(path).evaluate(data, device=where).hit_at_1
    if score < 0.9:
        raise DeviceError(f"A trial model on the {where} reached a hit@1 of only {score}.")
    return f"works: trained, saved and tested in {time.perf_counter() - start:.1f} s"


def _nvrtc() -> str:
    try:
        return "{}.{}".format(*device.import_cupy().cuda.nvrtc.getVersion())
    except Exception:  # The test launch meets the same failure, and explains it.
        return "not found"


def _check_gpu(index: int) -> None:
    version = driver_cuda_version()
    _row("Driver", f"supports CUDA {failures.cuda_release(version)}" if version else "not found")
    wheels = failures.cupy_distributions()
    _row("CuPy", ", ".join(f"{name} {release}" for name, release in wheels.items()) or "not installed")
    _row("NVRTC", _nvrtc())
    _row("Kernel cache", _cache(device.kernel_cache_folder()))
    gpu = device.open_gpu(index)
    with gpu.active():
        _row(
            f"GPU {index}",
            f"{gpu.name}, compute capability {gpu.capability / 10}, {format_size(gpu.free_memory())} free",
        )
    _row("Test launch", _trial(f"gpu:{index}"))


def run_doctor(arguments: Arguments) -> None:
    wanted = arguments.given.get("device", "auto")
    _row("embedgpu", f"{embedgpu.__version__} on Python {platform.python_version()}, {platform.platform()}")
    _row("Libraries", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "numba")))
    _row("CPU cache", _cache(numba_cache_folder()))
    _row("CPU", f"{available_cores()} cores, {_trial('cpu')}")
    if wanted == "cpu":
        return
    try:
        _check_gpu(gpu_index(wanted))
    except (DeviceError, ResourceError) as error:
        _row("Test launch", f"failed. {error}")
        if wanted != "auto":
            raise
        say("\n-device auto will use the CPU.")
