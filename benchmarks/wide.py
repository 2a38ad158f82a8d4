"""`train -loss fullSoftmax`: wide rows, very many labels and in-batch keys, beside the best that PyTorch does.

Useful work is 6 x dim x keys operations for each example.
"""

import importlib.util
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import embedgpu
from benchmarks.dense import Pace, generated_corpus, generated_lines
from benchmarks.harness import Bench, LoopTimer, Row, seconds_of
from benchmarks.sentence_tasks import joined_pairs, stsb
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.text.inputs import TextInput
from embedgpu.training.run import Run

DIMS = 128, 256, 512, 1024, 2048
LABEL_COUNTS = 300_000, 1_000_000
_SOFTMAX = Settings(loss="fullSoftmax", lr=0.05, epoch=10_000, max_train_time=1, device="gpu")
# They were chosen on the development part of `stsb`.
IN_BATCH: dict[str, Any] = {"file_format": "labelDoc", "loss": "fullSoftmax", "dim": 384, "batch_size": 2048}
IN_BATCH |= {"tokenizer": "words", "lr": 0.05, "temperature": 0.07, "init_rand_sd": 0.02, "epoch": 8}


def _beside_pytorch(dictionary: Dictionary, corpus: Corpus, dim: int) -> Row:
    """Every line of the corpus has the same number of words, and then one label."""
    with Run() as run:
        run.use(corpus)
        run.fit(ModelData.untrained(replace(_SOFTMAX, dim=dim), dictionary), observer=(pace := Pace()), fetch=False)
    speed, labels = pace.examples_per_second(), dictionary.label_count
    row: Row = {"labels": labels, "dim": dim, "examples_per_s": round(speed)}
    row["useful_tflops"] = round(6 * dim * labels * speed / 1e12)
    if importlib.util.find_spec("torch"):
        from benchmarks.wide_pytorch import examples_per_second

        ways = examples_per_second(corpus.tokens.reshape(corpus.lines, -1), dictionary.word_count, labels, dim)
        row |= {"pytorch": ways, "times_pytorch": round(speed / max(ways.values()), 2)}
    return row


def widths(bench: Bench) -> Iterator[Row]:
    settings = replace(_SOFTMAX, device="cpu")
    dictionary, corpus = TextInput.at(bench.data / "fb15k237_lines" / "train.txt", settings).read(settings)
    for dim in DIMS if "gpu" in bench.devices else ():
        yield _beside_pytorch(dictionary, corpus, dim)


def labels(bench: Bench) -> Iterator[Row]:
    for count in LABEL_COUNTS if "gpu" in bench.devices else ():
        yield _beside_pytorch(*generated_corpus(generated_lines(count), count), dim=128)


def _pairs_per_second_of_products() -> float:
    """A batch's three matrix products and nothing else, in NumPy's BLAS on all cores."""
    batch = IN_BATCH["batch_size"]
    inputs, keys = np.random.default_rng(0).random((2, batch, IN_BATCH["dim"]), np.float32)
    scores, gradients = np.empty((batch, batch), np.float32), np.empty_like(inputs)

    def multiply() -> None:
        np.matmul(inputs, keys.T, out=scores)
        np.matmul(scores, keys, out=gradients)
        np.matmul(scores.T, inputs, out=gradients)

    return batch / seconds_of(multiply, repeats=21)


def in_batch(bench: Bench) -> Iterator[Row]:
    text = joined_pairs(bench)
    pairs, timer = IN_BATCH["epoch"] * text.read_bytes().count(b"\n"), LoopTimer()
    for device in bench.devices:
        start = time.perf_counter()
        model = embedgpu.train(text, **IN_BATCH, device=device, thread=bench.threads, progress=False)
        row = {"device": device, "seconds": round(time.perf_counter() - start, 1)}
        row["pairs_per_s"] = round(pairs / timer.seconds)
        if device == "cpu":
            row["products_alone"] = round(_pairs_per_second_of_products())
        yield row | {part: stsb(model.embed, bench.data, part) for part in ("dev", "test")}
