"""The reference replays StarSpace's recorded steps, and each backend matches the reference."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import reference
from draws import fasttext_tile_of, tile_of
from helpers import CASES, load, read, topic_lines

from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu.shape import choose_shape
from embedgpu.backends.gpu.tiled_engine import TiledGpuEngine
from embedgpu.cli import flags
from embedgpu.config.fasttext import settings_for
from embedgpu.config.objectives import OBJECTIVES, Loss
from embedgpu.config.settings import only_settings
from embedgpu.errors import DeviceError
from embedgpu.planning.job import Job, plan_job
from embedgpu.training.trainer import Trainer

STEPS = CASES / "update_steps"
TRACED_RUNS = [run for run in json.loads((STEPS / "case.json").read_text())["runs"] if run["compare"] == "steps"]
BASE = {
    "dim": 10,
    "epoch": 2,
    "lr": 0.05,
    "margin": 0.3,
    "norm": 1e6,
    "init_rand_sd": 0.3,
    "neg_search_limit": 7,
    "max_neg_samples": 3,
    "batch_size": 4,
}


@pytest.mark.parametrize("run", TRACED_RUNS, ids=lambda run: run["id"])
def test_reference_replays_starspace(run):
    start = load(STEPS / run["right"]["start"], **only_settings(flags.parse(run["args"][1:]).given))
    trainer = reference.Trainer(start.tables, start.settings)
    for batch in map(json.loads, (STEPS / run["right"]["trace"]).read_text().splitlines()):
        assert trainer.batch(batch["pairs"], batch["negatives"], batch["rate"]) == pytest.approx(
            batch["loss"], abs=1e-4
        )
    np.testing.assert_allclose(trainer.storage, load(STEPS / run["right"]["end"]).tables.values, atol=1e-4)


def assert_matches_reference(make_engine, text, job_type=None, tolerance=1e-4, **settings):
    model, corpus = read(text, **BASE | settings)
    settings, job = model.settings, plan_job(model, corpus, serial=job_type is None)
    if job_type:
        job = job_type(**{field.name: getattr(job, field.name) for field in dataclasses.fields(job)})
    expected = reference.Trainer(model.tables, settings, job_type is not None, model.dictionary.counts)
    start = expected.storage.copy()
    trainer = Trainer(job, make_engine(job, model.tables))
    tiles, losses = settings.epoch * trainer.sampler.tiles, np.zeros(settings.epoch)
    for number in range(tiles):
        pairs, negatives, weights = tile_of(trainer.sampler, number, settings)
        rate = settings.lr - (settings.lr - settings.term_lr) * number / tiles
        losses[number // trainer.sampler.tiles] += expected.batch(pairs, negatives, rate, weights)
    actual_losses = trainer.train(0, tiles)
    trainer.engine.write_back()
    trainer.close()
    assert np.abs(expected.storage - start).max() > 1e-3
    np.testing.assert_allclose(actual_losses, losses, rtol=tolerance, atol=1e-4, equal_nan=False)
    np.testing.assert_allclose(model.tables.values, expected.storage, rtol=0, atol=tolerance, equal_nan=False)
    assert not model.tables.rows_of_both[:, settings.dim :].any()


@pytest.mark.parametrize("dim", [1, 10, 33, 300])
@pytest.mark.parametrize("adagrad", [True, False], ids=["adagrad", "sgd"])
@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_serial_step(backend, loss, similarity, adagrad, dim):
    text = topic_lines(22, seed=dim, weighted=True)
    settings = {"loss": loss, "similarity": similarity, "adagrad": adagrad, "dim": dim, "use_weight": True}
    assert_matches_reference(backend.engine, text, **settings, lr=0.02)


@pytest.mark.parametrize("file_format", ["fastText", "labelDoc"])
@pytest.mark.parametrize("mode", range(6))
def test_serial_step_in_every_mode(backend, mode, file_format):
    text = topic_lines(14, seed=mode, labels=3, documents=3 * (file_format == "labelDoc"))
    assert_matches_reference(backend.engine, text, train_mode=mode, file_format=file_format, ws=2)


EXAMPLE_WEIGHTS = "".join(f"__weight__:{i % 3} {line}\n" for i, line in enumerate(topic_lines(20, 0).splitlines()))
POPULARITY = {"loss": "softmax", "popularity": True, "temperature": 0.3, "train_mode": 1}
OPTIONS = {
    "popularity": (topic_lines(30, 0, labels=3), POPULARITY | {"share_emb": False, "every_item": True}),
    "popularity with weights": (
        topic_lines(30, 0, labels=3, weighted=True).replace("_1\n", "_1:2.5\n"),
        POPULARITY | {"use_weight": True, "neg_search_limit": 40},
    ),
    "separate tables and n-grams": (topic_lines(20, 0), {"share_emb": False, "ngrams": 3, "bucket": 50}),
    "dropout": (
        topic_lines(20, 0, documents=3),
        {"file_format": "labelDoc", "train_mode": 2, "dropout_lhs": 0.5, "dropout_rhs": 0.7},
    ),
    "dropout of labels": (topic_lines(20, 0), {"dropout_rhs": 0.4, "loss": "softmax"}),
    "word examples": (topic_lines(12, 0), {"train_word": True, "word_weight": 0.3, "ws": 3}),
    "character n-grams in windows": (
        topic_lines(10, 0, length=9),
        {
            "train_word": True,
            "minn": 1,
            "maxn": 9,
            "bucket": 500,
            "dropout_rhs": 0.2,
            "similarity": "dot",
            "adagrad": False,
        },
    ),
    "example weights": (EXAMPLE_WEIGHTS, {}),
    "temperature": (topic_lines(20, 0), {"loss": "softmax", "temperature": 0.2}),
    "all violators, end rate, p": (
        topic_lines(20, 0),
        {"max_neg_samples": 0, "term_lr": 0.02, "similarity": "dot", "p": 1},
    ),
    "long bags": (topic_lines(6, 0, length=1500), {"adagrad": False, "lr": 0.001}),
    "dim 2048": (topic_lines(10, 0), {"dim": 2048, "adagrad": False}),
    "dim 2500": (topic_lines(10, 0), {"dim": 2500, "adagrad": False}),
    "1000 negatives": (
        topic_lines(1000, 0),
        {"neg_search_limit": 1000, "batch_size": 250, "epoch": 1, "adagrad": False},
    ),
    "far-apart softmax scores": (
        topic_lines(20, 0),
        {"loss": "softmax", "similarity": "dot", "init_rand_sd": 6, "adagrad": False, "lr": 0.001},
    ),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_serial_step_with_option(backend, option):
    text, settings = OPTIONS[option]
    assert_matches_reference(backend.engine, text, **settings)


class OneTileAtATime(Job):
    """The production step, with nothing else in flight."""

    safe_concurrency = 1

    def tile_size(self, preferred=None):
        return 21

    def crowding(self, stale, tile_size):
        return np.zeros(len(self.profile.rows))


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
@pytest.mark.parametrize(("dim", "length"), [(3, 6), (50, 2), (100, 60), (300, 6)])
def test_parallel_step(backend, loss, dim, length):
    """Within a tile a GPU updates in any order, which SGD does not notice."""
    settings = {"loss": loss, "dim": dim, "adagrad": False, "neg_search_limit": 37, "lr": 0.02}
    assert_matches_reference(backend.engine, topic_lines(70, 0, length=length), OneTileAtATime, **settings)


@pytest.mark.parametrize("dim", [10, 256])
def test_parallel_step_with_popularity(backend, dim):
    settings = POPULARITY | {"dim": dim, "adagrad": False, "neg_search_limit": 70, "lr": 0.02, "share_emb": False}
    assert_matches_reference(backend.engine, topic_lines(70, 0, labels=3), OneTileAtATime, **settings)


@pytest.mark.parametrize("mode", [0, 5])
def test_a_wave_of_one_tile_is_the_parallel_step(backend, mode):
    settings = {"adagrad": False, "deterministic": True, "dim": 33, "train_mode": mode, "maxn": 2, "bucket": 99}
    assert_matches_reference(backend.engine, topic_lines(50, 0), OneTileAtATime, **settings, lr=0.01)


class Undamped(OneTileAtATime):
    def is_dense(self, fewest_outputs):
        return False


def assert_matches_fasttext_reference(backend, objective, text, way, options):
    dim, rate, epochs = options["dim"], options["lr"], options["epoch"]
    model, corpus = read(text, **settings_for(objective, options | {"deterministic": way == "waves"}))
    rows = model.tables.rows_of_both[:, :dim]
    rows[:] = np.random.default_rng(0).normal(0, dim**-0.25, rows.shape)
    job = plan_job(model, corpus, serial=way == "serial")
    outputs, paths = model.tables.regions.span(model.settings.traits.outputs), None
    if options["loss"] == "hs":
        paths = reference.huffman_paths(model.dictionary.counts[outputs], model.tables.rhs_offset + outputs.start)
    expected = reference.FastTextTrainer(model.tables, model.settings, job.repeats, job.serial, paths)
    job = job if job.serial else Undamped(**vars(job))
    start, trainer = expected.table.copy(), Trainer(job, backend.engine(job, model.tables))
    tiles, losses = epochs * trainer.tiles, np.zeros(epochs)
    for number in range(tiles):
        pairs, negatives = fasttext_tile_of(trainer.sampler, number, model.tables.rhs_offset)
        losses[number // trainer.tiles] += expected.batch(pairs, negatives, rate * (1 - number / tiles))
    np.testing.assert_allclose(trainer.train(0, tiles), losses, rtol=1e-3)
    trainer.engine.write_back()
    trainer.close()
    model.tables.settle()
    assert np.abs(expected.table - start).max() > 1e-2
    np.testing.assert_allclose(rows, expected.table, rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("dim", "way"), [(1, "serial"), (10, "hogwild"), (33, "waves"), (300, "hogwild")])
@pytest.mark.parametrize("loss", ["ns", "softmax", "ova", "hs"])
@pytest.mark.parametrize("objective", ["supervised", "skipgram", "cbow"])
def test_fasttext_step(backend, objective, loss, dim, way):
    rate = 0.1 if objective == "supervised" else 0.02
    options = {"loss": loss, "dim": dim, "epoch": 2, "lr": rate, "min_count": 1, "minn": 2, "maxn": 4, "bucket": 300}
    options |= {"word_ngrams": 2} if objective == "supervised" else {"t": 0.01, "ws": 3}
    text = topic_lines(25, dim, labels=3, length=12) + "w1_1 __label__1_1 __label__1_1\n"
    assert_matches_fasttext_reference(backend, objective, text, way, options)


@pytest.mark.parametrize("objective", ["skipgram", "cbow"])
def test_long_sums_of_fasttexts_steps_are_shortened(backend, objective):
    options = {"loss": "ns", "dim": 16, "epoch": 1, "lr": 0.2, "min_count": 1, "maxn": 0, "t": 1, "neg": 70}
    assert_matches_fasttext_reference(backend, objective, topic_lines(1, 0, length=18), "hogwild", options)


class OneCrowdedTile(Job):
    safe_concurrency = 1

    def tile_size(self, preferred=None):
        return 32


def test_a_burst_of_writes_is_damped_within_its_own_wave(backend):
    """Each example alone would move the root's score by 8, and the root's running mean is still 0."""
    text = "word __label__a\n" * 31 + "word __label__b\n"
    options = {"loss": "hs", "dim": 16, "lr": 1, "epoch": 1, "deterministic": True}
    model, corpus = read(text, **settings_for("supervised", options))
    rows, words = model.tables.rows_of_both[:, :16], model.tables.regions.span("words")
    rows[:] = 0
    rows[words] = 1
    job = OneCrowdedTile(**vars(plan_job(model, corpus)))
    trainer = Trainer(job, backend.engine(job, model.tables))
    trainer.train(0, 1)
    trainer.engine.write_back()
    trainer.close()
    model.tables.settle()
    scores = rows[words.stop :].sum(axis=1)
    assert 2 < np.abs(scores).max() < 32


@pytest.mark.parametrize("deterministic", [False, True])
def test_parallel_step_with_adagrad(backend, deterministic):
    """No row occurs twice on a side of this tile, so the order cannot matter to Adagrad either."""
    text = "".join(f"a{i} b{i} c{i} __label__{i}\n" for i in range(400))
    settings = {"neg_search_limit": 1, "margin": 2, "epoch": 1, "seed": 3, "deterministic": deterministic}
    assert_matches_reference(backend.engine, text, OneTileAtATime, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        {"vector_atomics": False},
        {"spill": True},
        {"threads": 128},
        {"lanes": 1},
        {"lanes": 2, "threads": 64},
        {"lanes": 32, "threads": 512},
        {"portions": 3},
    ],
    ids=str,
)
def test_kernel_paths_that_other_cards_and_jobs_take(change):
    gpu = open_backend("gpu", 1).gpu

    def make_engine(job, tables):
        return TiledGpuEngine(gpu, job, tables, choose_shape(job, gpu, **change))

    assert_matches_reference(make_engine, topic_lines(70, 0), OneTileAtATime, adagrad=False, dim=33)


@pytest.mark.gpu
@pytest.mark.parametrize(("kib", "bf16"), [(64, True), (99, False)])
def test_a_tile_of_dim_300_fits_a_small_card(kib, bf16):
    """A bfloat16 has two decimal digits."""
    gpu = open_backend("gpu", 1).gpu
    card = copy.copy(gpu)
    card.shared_per_block = min(gpu.shared_per_block, kib << 10)

    def make_engine(job, tables):
        shape = choose_shape(job, card)
        assert not shape.spill and shape.bf16 >= bf16
        return TiledGpuEngine(gpu, job, tables, shape)

    settings = {"loss": "softmax", "adagrad": False, "dim": 300, "neg_search_limit": 37, "lr": 0.005}
    assert_matches_reference(make_engine, topic_lines(70, 0), OneTileAtATime, 2e-3 if bf16 else 1e-4, **settings)


@pytest.mark.parametrize("loss", ["ns", "softmax", "hs"])
def test_long_texts_of_a_classifier(backend, loss):
    """On a GPU, several subwarps share each."""
    options = {"loss": loss, "dim": 20, "epoch": 2, "lr": 0.5, "word_ngrams": 2, "bucket": 300}
    assert_matches_fasttext_reference(backend, "supervised", topic_lines(30, 0, length=200), "hogwild", options)


def test_an_unknown_loss_is_refused(backend, monkeypatch):
    monkeypatch.setitem(OBJECTIVES["supervised"].losses, "ova", Loss(99, 1, scores_every_output=True))
    model, corpus = read(topic_lines(20, 0), **settings_for("supervised", {"loss": "ova", "dim": 4}))
    job = plan_job(model, corpus, serial=True)
    with pytest.raises((NotImplementedError, DeviceError), match=r"(?i)loss"):
        Trainer(job, backend.engine(job, model.tables)).train(0, 1)
