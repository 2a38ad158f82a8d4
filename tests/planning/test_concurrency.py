"""The rules that keep a highly concurrent run as good as a serial one. Each test also shows that its rule is needed.

A deterministic run on the CPU stands in for the GPU: up to 64 tiles read the table before any of them writes it.
"""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import embedgpu
from embedgpu.backends.cpu import dense_engine, engine
from embedgpu.planning import job
from embedgpu.planning.concurrency import Stage
from embedgpu.training import trainer

CONCURRENT = {"device": "cpu", "deterministic": True, "thread": 1, "dim": 16}
SGD_DOT = {"adagrad": False, "similarity": "dot", "neg_search_limit": 5}


def write_texts(count, shares, length=12, on_topic=0.3, words=20, test_shares=None):
    """train.txt and test.txt. Labels occur in these shares, and the words that are on no topic follow Zipf's law."""
    for name, lines, odds in (("train.txt", count, shares), ("test.txt", 3000, test_shares or shares)):
        generator, shape = np.random.default_rng(lines), (lines, length)
        labels = generator.choice(len(odds), lines, p=np.divide(odds, np.sum(odds)))
        topics = np.where(generator.random(shape) < 0.1, generator.integers(len(shares), size=shape), labels[:, None])
        topical = 1000 + topics * words + generator.integers(words, size=shape)
        tokens = np.where(generator.random(shape) < on_topic, topical, generator.zipf(1.3, shape) % 1000)
        rows = zip(tokens.tolist(), labels, strict=True)
        Path(name).write_text("".join(f"{' '.join(map(str, row))} __label__{label}\n" for row, label in rows))


def accuracy(train, **settings):
    """A run that diverges scores 0, since the second start that it would get hides the first."""
    try:
        metrics = train("train.txt", **CONCURRENT | settings).evaluate("test.txt", k=1, device="cpu")
    except embedgpu.DivergenceError:
        return 0
    return metrics.hit_at_1 if train is embedgpu.train else metrics.precision_at_k


@pytest.fixture(autouse=True)
def no_second_start(monkeypatch):
    monkeypatch.setattr("embedgpu.training.fit.Beginning", lambda model: None)


def set_concurrency(monkeypatch, examples):
    monkeypatch.setattr(job, "safe_concurrency", lambda *_: examples)


SKEWED = SGD_DOT | {"loss": "softmax", "lr": 0.1, "norm": 10}


@pytest.fixture
def skewed():
    write_texts(10_000, 1 / np.arange(1, 101), length=20, on_topic=0.15)


def test_a_small_job_has_few_examples_in_flight(monkeypatch, skewed):
    ruled = accuracy(embedgpu.train, **SKEWED)
    set_concurrency(monkeypatch, 10_000)
    assert accuracy(embedgpu.train, **SKEWED) < ruled - 0.1 > 0.5


def test_one_thread_does_as_well_with_whole_tiles_as_with_single_batches(monkeypatch, skewed):
    tiles = accuracy(embedgpu.train, **SKEWED, deterministic=False)
    set_concurrency(monkeypatch, 1)
    assert tiles > accuracy(embedgpu.train, **SKEWED, deterministic=False) - 0.02 > 0.6


@pytest.mark.parametrize(
    ("train", "settings"),
    [
        (embedgpu.train, SGD_DOT | {"lr": 0.05}),
        (embedgpu.train, SGD_DOT | {"lr": 1, "adagrad": True}),
        (embedgpu.supervised, {"lr": 0.5}),
    ],
    ids=["sgd", "adagrad", "fasttext"],
)
def test_crowded_rows_are_damped(monkeypatch, train, settings):
    write_texts(20_000, [1] * 4, length=30, on_topic=0.1)
    set_concurrency(monkeypatch, 2048)
    ruled = accuracy(train, **settings)
    assert ruled > 0.75
    monkeypatch.setattr(job.Job, "crowding", lambda job, *_: np.zeros(len(job.profile.rows)))
    assert accuracy(train, **settings) < ruled - 0.05


def start_at_full_concurrency(monkeypatch):
    monkeypatch.setattr(trainer, "stage_at", lambda settings, tile, most_tiles: Stage(most_tiles, sys.maxsize))


def ignore_repeated_negatives(monkeypatch):
    monkeypatch.setattr(job.Job, "repeats", 0)


@pytest.mark.parametrize("remove_rule", [start_at_full_concurrency, ignore_repeated_negatives])
def test_hundreds_of_negatives_among_few_labels(monkeypatch, remove_rule):
    write_texts(8000, [1] * 4)
    settings = {"loss": "ns", "neg": 500, "lr": 1, "epoch": 10}
    ruled = accuracy(embedgpu.supervised, **settings)
    assert ruled > accuracy(embedgpu.supervised, loss="ns", neg=5) - 0.02
    remove_rule(monkeypatch)
    assert accuracy(embedgpu.supervised, **settings) < ruled - 0.05


def test_hundreds_of_negatives_among_many_labels(device):
    write_texts(20_000, 1 / np.arange(1, 301))
    settings = {"loss": "ns", "lr": 0.2, "epoch": 10, "device": device}
    few, many = (accuracy(embedgpu.supervised, neg=neg, **settings) for neg in (20, 500))
    assert many > few - 0.02 > 0.6


def test_a_rare_class_is_found_as_often_as_by_one_example_at_a_time(monkeypatch, device):
    write_texts(30_000, [99, 1], on_topic=0.15, words=200, test_shares=[0, 1])
    # On a GPU, one deterministic run lands anywhere between 0.24 and 0.38.
    concurrent = np.median(
        [accuracy(embedgpu.supervised, lr=1, epoch=25, device=device, seed=seed) for seed in range(7)]
    )
    set_concurrency(monkeypatch, 1)
    serial = accuracy(embedgpu.supervised, lr=1, epoch=25)
    assert concurrent > serial - 0.03 > 0.2


def test_a_thread_that_was_put_aside_lands_its_steps_before_the_rate_has_halved(monkeypatch):
    """Thread 1 gets its turn only when thread 0 has nothing left to do."""
    write_texts(2000, [1] * 4)
    train_tiles, idle, delays = engine.train_tiles, threading.Semaphore(0), []

    def late(sampler, weights, rule, work, update, barrier, thread, first, tile):
        if thread:
            idle.acquire()
            now, then = (rule.start_rate - each * rule.rate_drop for each in (barrier.stop, tile))
            delays.extend([now / then] if barrier.stop - first > rule.tiles_at_once else [])
        result = train_tiles(sampler, weights, rule, work, update, barrier, thread, first, tile)
        if not thread and barrier.threads > 1:
            idle.release()
        return result

    monkeypatch.setattr(engine, "train_tiles", late)
    monkeypatch.setattr(engine, "usable_threads", lambda wanted: 2)
    embedgpu.train("train.txt", device="cpu", dim=16, epoch=20, term_lr=1e-9)
    assert 0.49 < min(delays) < 0.6


def test_one_tile_that_updates_every_output_is_damped(monkeypatch):
    write_texts(12_000, 1 / np.arange(1, 301), length=3, on_topic=0.6)
    monkeypatch.setattr(dense_engine, "_OUTPUTS_PER_THREAD", sys.maxsize)
    settings = {"loss": "ova", "lr": 1, "epoch": 10, "deterministic": False}
    ruled = accuracy(embedgpu.supervised, **settings)
    assert ruled > 0.6
    monkeypatch.setattr(job, "_BARELY_CROWDED", 0)
    assert accuracy(embedgpu.supervised, **settings) < ruled - 0.05
