"""The dense step for whole histories matches plain NumPy on each backend, and its drawn keys stand for all items."""

import numpy as np
import pytest
from draws import cpu_draws, gpu_draws, multiplicities, phase_of
from reference import survives_dropout
from scipy import sparse

from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu import products
from embedgpu.config.histories import INPUT_SHARE, HistorySettings
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.planning.job import plan_job
from embedgpu.planning.lexicon import ItemFeatures
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.lines import training_lines
from embedgpu.training.trainer import Trainer

USERS, ITEMS, FEATURES = 40, 90, 5


def prepared(has_features, **keywords):
    """An untrained model and its job. Nobody has the item 7, and one history is longer than an input may be."""
    generator = np.random.default_rng(0)
    sizes = [75, *generator.integers(1, 9, USERS - 1)]
    chances = np.where(np.arange(ITEMS) == 7, 0, 1 / np.arange(1, ITEMS + 1))
    items = np.concatenate([generator.choice(ITEMS, size, replace=False, p=chances / chances.sum()) for size in sizes])
    weights, moments = generator.integers(1, 4, len(items)), 1 + np.arange(len(items))
    histories = Histories.of_rows(np.repeat(np.arange(USERS), sizes), items, weights, moments, user_count=USERS)
    of_users, of_items = (
        sparse.random_array((rows, FEATURES), density=0.3 * has_features, format="csr", dtype="f", rng=generator)
        for rows in (USERS, ITEMS)
    )
    corpus = training_lines(histories, 2, of_users, first_item=FEATURES, seed=0)
    settings = HistorySettings(train_mode=1, share_emb=False, temperature=0.2, lr=0.02, **keywords)
    counts = np.bincount(corpus.tokens, minlength=FEATURES + ITEMS)
    model = ModelData.untrained(settings, Dictionary(pack_strings([b""] * len(counts)), counts, FEATURES, 1))
    model.tables.values[:] = generator.normal(0, 0.3 * settings.dim**-0.5, model.tables.values.shape)
    features = ItemFeatures(of_items.indptr.astype(np.int64), of_items.indices, of_items.data)
    return model, plan_job(model, corpus, item_features=features), of_items.toarray()


def examples_of(sampler, tile, settings):
    """Each example's input as weights of rows, its answers as weights of items, and the items that are masked."""
    corpus, draws, size = sampler.corpus, cpu_draws(sampler._replace(negatives=0), tile), sampler.tile_size
    for (words, first, start, stop), (cut, end, _, _), key in zip(
        draws.spans[:size].tolist(), draws.spans[size:].tolist(), draws.dropout_keys.tolist(), strict=False
    ):
        left, answers = np.zeros(FEATURES + ITEMS), np.zeros(ITEMS)
        dropped = settings.dropout_lhs if settings.recency else 1 - INPUT_SHARE * (1 - settings.dropout_lhs)
        for place, position in enumerate([*range(words, first), *range(start, stop)]):
            if survives_dropout(key, place, dropped):
                distance = 1 if position < first else stop - position
                left[corpus.tokens[position]] = corpus.weights[position] / distance**settings.recency
        for place, position in enumerate(range(cut, end)):
            if settings.recency or not survives_dropout(key, first - words + place, 1 - INPUT_SHARE):
                answers[corpus.tokens[position] - FEATURES] = corpus.weights[position] / (place + 1) ** settings.recency
        assert not (left[FEATURES:] * answers).any()
        if left.any() and answers.any():
            yield left, answers, corpus.tokens[first:end] - FEATURES


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def turning(gradients, units):
    return gradients - units * (gradients * units).sum(axis=-1, keepdims=True)


def reference_wave(tables, squares, of_items, examples, counts, settings, rate):
    keys = unit(tables[1, FEATURES:] + of_items @ tables[1, :FEATURES])
    key_grads, updates, loss = np.zeros_like(keys), [], 0
    for left, answers, masked in examples:
        vector, own = unit(left @ tables[0]), counts.copy()
        own[masked], own[answers > 0] = 0, 1
        scores, weight, targets = keys @ vector / settings.temperature, np.sqrt(answers.sum()), answers / answers.sum()
        mass = own @ np.exp(scores)
        loss += weight * (np.log(mass) - targets @ scores)
        score_grads = weight * (own * np.exp(scores) / mass - targets)
        key_grads += np.outer(score_grads, vector)
        updates.append((left, turning(score_grads @ keys, vector)))
    for left, gradient in updates:
        for row in np.flatnonzero(left):
            squares[0, row] += np.mean(gradient**2)
            tables[0, row] -= rate * left[row] * gradient / np.sqrt(squares[0, row] + 1e-6)
    key_grads = turning(key_grads, keys)
    gradients = np.vstack([of_items.T @ key_grads, key_grads])
    squares[1] += np.mean(gradients**2, axis=1)
    tables[1] -= rate * gradients / np.sqrt(squares[1] + 1e-6)[:, None]
    return loss


@pytest.mark.parametrize(
    ("has_features", "keywords"),
    [
        (False, {"dim": 20, "neg_search_limit": 1000}),
        (True, {"dim": 20, "neg_search_limit": 30, "dropout_lhs": 0.3}),
        (True, {"dim": 132, "neg_search_limit": 70, "recency": 0.7, "deterministic": True}),
        (False, {"dim": 20, "neg_search_limit": 1, "recency": 2, "dropout_lhs": 0.2}),
    ],
)
def test_waves_match_the_reference(backend, has_features, keywords, monkeypatch):
    """Adagrad's sums start so high that the order in which a wave adds to them makes no difference."""
    monkeypatch.setattr(products, "_MOST_SCORE_BYTES", 5000)
    model, job, of_items = prepared(has_features, epoch=2, batch_size=27, norm=100, **keywords)
    settings, tables = model.settings, model.tables.values.astype(np.float64)
    start, squares = tables.copy(), np.full(tables.shape[:2], 40.0)
    job = type(job)(**vars(job) | {"squares": np.full((squares.size, 2), 40, np.float32)})
    trainer = Trainer(job, backend.engine(job, model.tables))
    tiles, losses = 2 * trainer.tiles, np.zeros(2)
    for tile in range(tiles):
        counts = multiplicities(job.lexicon.noise, phase_of(settings.seed, tile))
        examples = list(examples_of(trainer.sampler, tile, settings))
        rate = settings.lr * (1 - tile / tiles)
        losses[tile // trainer.tiles] += reference_wave(tables, squares, of_items, examples, counts, settings, rate)
    np.testing.assert_allclose(trainer.train(0, tiles), losses, rtol=2e-3)
    trainer.engine.write_back()
    added = trainer.engine.squares().reshape(2, -1, 2) - 40
    trainer.close()
    tolerance = 1e-3 if backend.device == "cpu" else 2e-2
    for side in range(2):
        np.testing.assert_allclose(added[side, :, side], squares[side] - 40, rtol=2e-2, atol=1e-4)
        for rows in [slice(FEATURES, None)] + [slice(FEATURES)] * has_features:
            change = np.linalg.norm((tables - start)[side, rows])
            assert np.linalg.norm((model.tables.values - tables)[side, rows]) < tolerance * change


@pytest.mark.parametrize("keys", [1, 20, 80, 1000])
def test_on_average_the_drawn_keys_count_each_item_once(keys):
    job = prepared(False, neg_search_limit=keys)[1]
    is_owned = np.bincount(job.corpus.tokens - FEATURES, minlength=ITEMS) > 0
    waves = np.array([multiplicities(job.lexicon.noise, phase_of(0, tile)) for tile in range(5000)])
    assert job.negatives == np.count_nonzero(waves, axis=1).max() == min(keys, is_owned.sum())
    np.testing.assert_allclose(waves.mean(axis=0), is_owned, atol=0.1)


@pytest.mark.parametrize("recency", [0, 1])
def test_the_number_of_threads_does_not_change_the_result(recency):
    results = []
    for threads in (1, 2):
        model, job, _ = prepared(True, epoch=2, batch_size=30, neg_search_limit=40, recency=recency, thread=threads)
        trainer = Trainer(job, open_backend("cpu", threads).engine(job, model.tables))
        trainer.train(0, 2 * trainer.tiles)
        trainer.close()
        results.append(model.tables.values.tobytes())
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.parametrize("recency", [0, 1])
def test_both_devices_draw_the_same_histories(recency):
    job = prepared(True, recency=recency)[1]
    sampler = job.sampler(job.corpus, 32)._replace(negatives=0)
    for tile in range(4):
        on_cpu, on_gpu = (draws(sampler, tile).spans for draws in (cpu_draws, gpu_draws))
        for cpu, gpu in zip(on_cpu.tolist(), on_gpu.tolist(), strict=True):
            assert [*range(*cpu[:2]), *range(*cpu[2:])] == [*range(*gpu[:2]), *range(*gpu[2:])]
