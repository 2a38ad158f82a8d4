"""The dense step matches the reference on each backend, and trains as the other features expect."""

import copy
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import reference
from draws import fasttext_tile_of, tile_of
from helpers import read, topic_lines

import embedgpu
from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu import products
from embedgpu.backends.gpu.dense_engine import DenseGpuEngine
from embedgpu.backends.gpu.dense_shape import DenseShape
from embedgpu.config.fasttext import settings_for
from embedgpu.config.settings import Settings
from embedgpu.planning.concurrency import Stage
from embedgpu.planning.job import Job, plan_job
from embedgpu.planning.waves import Keys
from embedgpu.training.trainer import Trainer


class UndampedInputs(Job):
    safe_concurrency = 150

    def is_dense(self, fewest_outputs):
        return True

    def crowding(self, stale, tile_size):
        return np.zeros(len(self.profile.rows))


def examples_of(trainer, model, number):
    sampler = trainer.sampler._replace(negatives=0)
    if model.settings.traits.outputs:
        pairs, _ = fasttext_tile_of(sampler, number, model.tables.rhs_offset)
        return [tuple([(row, 1) for row in bag] for bag in pair) for pair in pairs], [1] * len(pairs)
    pairs, _, weights = tile_of(sampler, number, model.settings)
    return [(left, [(model.tables.rhs_offset + row, each) for row, each in right]) for left, right in pairs], weights


def bag_keys_of(trainer, model, first, stop):
    """A wave's right sides before dropout, and the rows that are drawn for it."""
    whole, offset = replace(model.settings, dropout_rhs=0.0), model.tables.rhs_offset
    tiles = [tile_of(trainer.sampler, number, whole) for number in range(first, stop)]
    answers = [[(offset + row, each) for row, each in right] for pairs, _, _ in tiles for _, right in pairs]
    return answers, [offset + row for ((row, _),) in tiles[0][1]]


@mock.patch("embedgpu.training.trainer.stage_at", lambda settings, tile, most_tiles: Stage(most_tiles, sys.maxsize))
def assert_matches_reference(make_engine, text, settings, spread=1.0):
    """The GPU multiplies halves, which have three decimal digits. A wrong term would show a hundred times as much."""
    model, corpus = read(text, **settings)
    settings, rows = model.settings, model.tables.rows_of_both[:, : model.settings.dim]
    rows[:] = np.random.default_rng(0).normal(0, spread * settings.dim**-0.25, rows.shape)
    job = UndampedInputs(**vars(plan_job(model, corpus)))
    outputs = model.tables.rhs_offset + job.lexicon.first_output + np.arange(job.lexicon.outputs)
    keys_are_bags = Keys.of(settings) is not Keys.OUTPUTS
    if keys_are_bags:
        expected = reference.BagKeysTrainer(model.tables, settings, model.dictionary.counts)
    else:
        expected = reference.DenseTrainer(model.tables, settings, outputs)
    start, trainer = expected.table.copy(), Trainer(job, make_engine(job, model.tables))
    tiles, first, losses = settings.epoch * trainer.tiles, 0, np.zeros((2, settings.epoch))
    while first < tiles:
        stop = trainer.next_stop(first, first + 1)
        drawn = [examples_of(trainer, model, number) for number in range(first, stop)]
        keys = bag_keys_of(trainer, model, first, stop) if keys_are_bags else ()
        rate = settings.lr - (settings.lr - settings.term_lr) * first / tiles
        pairs, weights = ([each for tile in part for each in tile] for part in zip(*drawn, strict=True))
        losses[0, first // trainer.tiles] += expected.wave(pairs, weights, rate, *keys)
        first = stop
    losses[1] = trainer.train(0, tiles)
    trainer.engine.write_back()
    trainer.close()
    model.tables.settle()
    tolerance = 3e-3 if isinstance(trainer.engine, DenseGpuEngine) else 1e-4
    np.testing.assert_allclose(losses[1], losses[0], rtol=tolerance, atol=tolerance * job.census.examples / 2)
    is_output = np.isin(np.arange(len(rows)), outputs)
    for part in filter(np.any, (is_output, ~is_output)):
        if not (expected.table - start)[part].any():  # Such as the words of lines whose inputs are labels.
            np.testing.assert_array_equal(rows[part], start[part])
            continue
        change = np.linalg.norm((expected.table - start)[part])
        assert np.linalg.norm((rows - expected.table)[part]) < tolerance * change > 0
    assert not model.tables.rows_of_both[:, settings.dim :].any()


def labelled(count, labels, length=6, each=1):
    generator = np.random.default_rng(count)
    return "".join(
        " ".join([line.rpartition(" ")[0], *(f"__label__{label}" for label in generator.integers(labels, size=each))])
        + "\n"
        for line in topic_lines(count, 0, length=length).splitlines()
    )


@pytest.mark.parametrize(("dim", "deterministic"), [(1, False), (10, True), (100, False), (132, True), (300, False)])
@pytest.mark.parametrize("loss", ["softmax", "ova"])
@pytest.mark.parametrize("objective", ["supervised", "skipgram", "cbow"])
def test_fasttexts_objectives(backend, objective, loss, dim, deterministic):
    options = {"loss": loss, "dim": dim, "epoch": 2, "lr": 0.1, "min_count": 1, "deterministic": deterministic}
    if objective == "supervised":
        text = labelled(70, 150, each=3) + "w1_1 __label__1 __label__1\n"
    else:
        text = topic_lines(12, dim, length=9)
        options |= {"t": 0.01, "ws": 3, "lr": 0.01, "minn": 2, "maxn": 4, "bucket": 300}
    assert_matches_reference(backend.engine, text, settings_for(objective, options))


TRAIN = {"loss": "fullSoftmax", "dim": 20, "epoch": 2, "lr": 0.05, "norm": 1e6, "adagrad": False}
WEIGHTED = "".join(
    f"__weight__:{(0, 1, 0.001, 30)[i % 4]} a{i % 7}:0.5 b{i % 5} __label__{i % 37}:{(2, 1, -1)[i % 3]}\n"
    for i in range(90)
)
CASES = {
    "cosine": (labelled(200, 150), {}),
    "dot, temperature": (labelled(60, 70), {"similarity": "dot", "temperature": 0.5}),
    "two tables, dropout": (labelled(60, 70), {"share_emb": False, "dropout_lhs": 0.4}),
    "labels on both sides": (labelled(60, 70, each=4), {"train_mode": 1, "lr": 0.01}),
    "labels on both sides, deterministic": (
        labelled(60, 70, each=4),
        {"train_mode": 1, "lr": 0.01, "deterministic": True},
    ),
    "weights": (WEIGHTED, {"use_weight": True, "lr": 0.005}),
    "long texts": (labelled(20, 40, length=900), {"dropout_lhs": 0.3, "lr": 0.001, "similarity": "dot"}),
    "two labels": (labelled(40, 2), {}),
    "three panels": (labelled(60, 70), {"dim": 190, "epoch": 1}),
    "four panels": (labelled(60, 70), {"dim": 256, "epoch": 1}),
    "wide": (labelled(60, 70), {"dim": 700, "epoch": 1}),
    "wide, weights, deterministic": (WEIGHTED, {"use_weight": True, "lr": 0.005, "dim": 258, "deterministic": True}),
    # A block's stretch of the keys is several tiles long, also on a large card.
    **{
        f"many tiles, dim {dim}": (
            "".join(f"a{i} __label__{i}\n" for i in range(1700)),
            {"adagrad": True, "dim": dim, "epoch": 1},
        )
        for dim in (8, 64, 128, 192, 256)
    },
    "many waves": (labelled(8, 5), {"epoch": 50, "dim": 4, "lr": 0.02}),
    # No input occurs twice, so the order of its updates cannot matter.
    "adagrad": ("".join(f"a{i} b{i} __label__{i % 50}\n" for i in range(170)), {"adagrad": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_label_as_a_negative(backend, case):
    text, settings = CASES[case]
    assert_matches_reference(backend.engine, text, TRAIN | settings)


def documents(count, each=2, different=1000):
    """Lines of so many documents. With few `different` ones, a batch holds some of them several times."""
    texts = [line.rpartition(" ")[0] for line in topic_lines(different, 0, length=5).splitlines()]
    generator = np.random.default_rng(count)
    return "".join("\t".join(generator.choice(texts, each)) + "\n" for _ in range(count))


IN_BATCH = TRAIN | {"file_format": "labelDoc", "batch_size": 50, "lr": 0.02}
DRAWN = TRAIN | {"loss": "softmax", "popularity": True, "neg_search_limit": 70, "temperature": 0.2}
BAG_CASES = {
    **{f"mode {mode}": (documents(70, each=3), IN_BATCH | {"train_mode": mode}) for mode in range(5)},
    "mode 5": (documents(20), IN_BATCH | {"train_mode": 5, "maxn": 3, "bucket": 500, "lr": 0.003}),
    "words too": (documents(20), IN_BATCH | {"train_word": True, "batch_size": 13}),
    "labels as a bag": (labelled(60, 9, each=3), IN_BATCH | {"file_format": "fastText", "train_mode": 2}),
    "equal documents, dropout": (documents(90, different=25), IN_BATCH | {"dropout_lhs": 0.5, "dropout_rhs": 0.7}),
    "several strips": (documents(700, different=400), IN_BATCH | {"batch_size": 601, "epoch": 1}),
    "two tables, dot": (documents(70), IN_BATCH | {"share_emb": False, "similarity": "dot", "deterministic": True}),
    "wide": (documents(90, different=60), IN_BATCH | {"dim": 384, "epoch": 1}),
    "weights": (
        "".join(f"__weight__:{i % 3} a{i % 7}:0.5 b{i}\tc{i % 4}:{1 + i % 5 // 4} d:-1\n" for i in range(60)),
        IN_BATCH | {"use_weight": True},
    ),
    "adagrad": ("".join(f"a{i} b{i}\tc{i % 40} d{i % 40}\n" for i in range(90)), IN_BATCH | {"adagrad": True}),
    "drawn": (labelled(200, 150), DRAWN),
    "drawn, weights, one batch": (WEIGHTED, DRAWN | {"use_weight": True, "lr": 0.005, "batch_size": 80}),
    "drawn, wide": (labelled(90, 300, each=3), DRAWN | {"dim": 300, "train_mode": 1, "share_emb": False, "epoch": 1}),
}


@pytest.mark.parametrize("case", BAG_CASES)
def test_keys_that_are_bags(backend, case):
    assert_matches_reference(backend.engine, *BAG_CASES[case])


@pytest.mark.parametrize("dim", [64, 260])
def test_scores_that_lie_far_apart(backend, dim):
    settings = TRAIN | {"similarity": "dot", "lr": 1e-3, "epoch": 1, "dim": dim}
    assert_matches_reference(backend.engine, labelled(300, 400), settings, spread=4 if dim == 64 else 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        {"capability": 60},
        {"capability": 75, "shared_per_block": 64 << 10},
        {"capability": 86, "shared_per_block": 27 << 10},
        {"multiprocessors": 3},
    ],
    ids=str,
)
def test_kernel_paths_that_other_cards_take(change, monkeypatch):
    gpu = open_backend("gpu", 1).gpu
    if change.get("capability", 0) > gpu.capability:
        pytest.skip("needs a newer card")
    card = copy.copy(gpu)
    vars(card).update(change)
    monkeypatch.setattr(gpu, "multiprocessors", card.multiprocessors)
    monkeypatch.setattr(products, "_MOST_SCORE_BYTES", 30_000)

    def make_engine(job, tables):
        return DenseGpuEngine(gpu, job, tables, DenseShape.of(job.settings, card))

    assert_matches_reference(make_engine, labelled(900, 300), TRAIN | {"dim": 33, "epoch": 1})


def test_every_label_as_a_negative_learns_more_than_a_few_do(device):
    Path("train.txt").write_text(topic_lines(600, 0, labels=8))
    sampled, full = (
        embedgpu.train("train.txt", device=device, dim=16, **keywords).evaluate("train.txt", k=1).precision_at_k
        for keywords in ({"loss": "softmax", "neg_search_limit": 1}, {"loss": "fullSoftmax"})
    )
    assert full > max(0.85, sampled)


def test_rows_stay_capped_and_the_settings_are_stored(device):
    keywords = {"loss": "fullSoftmax", "temperature": 0.2, "norm": 0.5, "lr": 0.5, "train_mode": 1, "dim": 8}
    embedgpu.train(topic_lines(300, 0, labels=3).splitlines(), model="m", device=device, **keywords)
    model = embedgpu.load("m")
    assert np.linalg.norm(model.lhs_table, axis=1).max() == pytest.approx(0.5, abs=1e-4)
    assert keywords.items() <= model.settings.items()


@pytest.mark.parametrize("flags", ["-trainMode 2", "-trainMode 5", "-trainWord 1", "-fileFormat labelDoc"])
def test_answers_that_are_not_one_label_are_refused_before_reading(cli, topics, flags):
    result = cli(f"train -trainFile train.txt -model m -loss softmax -popularity 1 {flags}", expect=1)
    assert "needs each answer to be one label" in result.err and b"Read " not in result.out


@pytest.mark.parametrize(
    "flags", ["-temperature 0.5", "-negSearchLimit 9 -loss fullSoftmax", "-dropoutRHS 0.5 -loss fullSoftmax"]
)
def test_a_flag_that_the_loss_does_not_use_is_named(cli, topics, flags):
    assert f"{flags.split()[0]} has no effect" in cli(f"train -trainFile train.txt -model m {flags}").err


def test_an_overflow_is_reported(device):
    """It starts again several times with ever smaller tiles, which the emulator takes long over."""
    with pytest.raises(embedgpu.DivergenceError):
        embedgpu.supervised(labelled(500, 100).splitlines(), dim=8, epoch=1, lr=1e30, device=device)


def test_scores_take_bounded_memory_with_a_million_labels(backend):
    """A smaller wave makes up for more labels on the CPU, and the GPU keeps its scores in its own memory."""
    model, corpus = read("".join(f"w{i % 9} __label__{i}\n" for i in range(10**6)), **TRAIN | {"dim": 4})
    tracemalloc.start()
    backend.engine(plan_job(model, corpus), model.tables).close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6


def test_a_search_needs_one_kernel_for_each_dim():
    card = SimpleNamespace(capability=90, shared_per_block=227 << 10, nvrtc_version=(13, 0))
    start = Settings(loss="fullSoftmax", file_format="labelDoc", batch_size=64)
    changes = {"lr": 1, "epoch": 99, "temperature": 0.3, "dropout_lhs": 0.5, "batch_size": 2048, "maxn": 4, "idf": True}
    assert DenseShape.of(start, card) == DenseShape.of(replace(start, **changes), card)
    assert DenseShape.of(start, card) != DenseShape.of(replace(start, dim=200), card)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 1024])
def test_the_scratch_space_for_a_million_labels_fits_a_card_of_24_gb(dim, monkeypatch):
    gpu, asked = open_backend("gpu", 1).gpu, []
    model, corpus = read(labelled(50, 5), loss="fullSoftmax", dim=dim)
    job = plan_job(model, corpus)
    job = replace(job, lexicon=job.lexicon._replace(outputs=10**6), census=job.census._replace(pairs=10**8))

    def refuse(engine, size, what, remedy):
        if what.startswith("Scoring 1,000,000"):
            asked.append(size)
            raise embedgpu.ResourceError(what)

    monkeypatch.setattr(DenseGpuEngine, "_require_memory", refuse)
    with pytest.raises(embedgpu.ResourceError):
        DenseGpuEngine(gpu, job, model.tables)
    assert asked[0] < 3 * 4 * dim * 10**6 + 2**30 < 20e9 - 4 * dim * 10**6
