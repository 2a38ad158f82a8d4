"""The dense step for a graph matches plain NumPy on each backend, and its walks follow the edges' weights."""

import numpy as np
import pytest
from draws import multiplicities, phase_of

from embedgpu.backends.gpu import products
from embedgpu.compiled.jit import compiled
from embedgpu.config.graphs import GraphSettings
from embedgpu.core.model_data import ModelData
from embedgpu.graph.embeddings import nameless_dictionary
from embedgpu.graph.knowledge import Knowledge
from embedgpu.planning.job import plan_job
from embedgpu.planning.triples import corpus_of_triples, draw_triple
from embedgpu.training.trainer import Trainer

ENTITIES, RELATIONS = 90, 3
# Re(a * b * conj(c)) of three complex numbers, by their parts.
TRILINEAR = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]])


@compiled
def draw_all(sampler, tile, out):
    for example in range(len(out)):
        out[example, 0], out[example, 1], out[example, 2] = draw_triple(sampler, tile, example)


def examples_of(sampler, tile):
    draw_all(sampler, tile, out := np.empty((sampler.tile_size, 3), np.int64))
    return out[out[:, 0] >= 0]


def prepared(kind="graph", **keywords):
    """An untrained model and its job. One relation and a few entities are hot, and the entity 7 has no fact."""
    generator = np.random.default_rng(0)
    chances = np.where(np.arange(ENTITIES) == 7, 0, 1 / np.arange(1, ENTITIES + 1))
    heads, tails = generator.choice(ENTITIES, (2, 45), p=chances / chances.sum())
    relations = generator.choice(RELATIONS, 45, p=[0.8, 0.1, 0.1]) * (kind == "graph")
    weights = generator.uniform(0.1, 3, 45).astype("f") if kind == "weighted" else None
    triples = np.stack([heads, relations, tails], axis=1).astype(np.int32)
    knowledge = Knowledge.none(is_network=kind != "graph").joined(triples, weights, ENTITIES, RELATIONS)
    settings = GraphSettings(
        **{"lr": 0.05, "regularization": 0.2, "batch_size": 50, "neg_search_limit": 999} | keywords
    )
    counts = np.append(np.ones(2 * RELATIONS, int), knowledge.degrees.clip(min=1))
    model = ModelData.untrained(settings, nameless_dictionary(counts, RELATIONS))
    rows, sums = model.tables.values
    rows[:] = generator.normal(0, settings.dim ** (-1 / 6), rows.shape)
    sums[:] = generator.uniform(0.5, 2, sums.shape)  # From 0, a step would show only the signs of the gradients.
    return model, plan_job(model, corpus_of_triples(knowledge.examples()), network=knowledge.network())


def wave_in_numpy(rows, examples, counts, settings):
    """The summed loss and every row's gradient. `counts` says how many entities each stands for."""
    parts, loss = rows.reshape(len(rows), -1, 2), 0.0
    gradients = np.zeros_like(parts)
    entities, relations = np.arange(2 * RELATIONS, len(rows)), np.arange(2 * RELATIONS)
    for example in examples:
        softmaxes = (2, entities, counts, 1), (1, relations, np.ones(len(relations)), settings.relation_weight)
        for place, candidates, stands_for, weight in softmaxes:
            triples = np.tile(example, (len(candidates), 1))
            triples[:, place], is_answer = candidates, candidates == example[place]
            three = parts[triples.T]
            scores = np.einsum("ijk,cdi,cdj,cdk->c", TRILINEAR, *three)
            masses = np.where(is_answer, 1, stands_for) * np.exp(scores)
            loss -= weight * np.log(masses[is_answer][0] / masses.sum())
            score_grads = weight * (masses / masses.sum() - is_answer)
            for own, pattern in enumerate(["cdj,cdk->cdi", "cdi,cdk->cdj", "cdi,cdj->cdk"]):
                others = np.delete(three, own, axis=0)
                np.add.at(gradients, triples[:, own], np.einsum(f"c,ijk,{pattern}", score_grads, TRILINEAR, *others))
        for row in example:
            gradients[row] += 3 * settings.regularization * np.linalg.norm(parts[row], axis=1)[:, None] * parts[row]
    return loss, gradients.reshape(rows.shape)


def check_against_numpy(backend, model, job):
    settings, (rows, sums) = job.settings, model.tables.values.astype(np.float64)
    start, trainer = rows.copy(), Trainer(job, backend.engine(job, model.tables))
    losses, expected_losses, waves = trainer.train(0, trainer.tiles + 1), np.zeros(2), settings.epoch * trainer.tiles
    for tile in range(trainer.tiles + 1):
        counts = multiplicities(job.lexicon.noise, phase_of(settings.seed, tile))
        loss, gradients = wave_in_numpy(rows, examples_of(trainer.sampler, tile), counts, settings)
        sums += gradients**2
        rows -= settings.lr * (1 - tile / waves) * gradients / np.sqrt(sums)
        expected_losses[tile // trainer.tiles] += loss
    trainer.engine.write_back()
    tolerance = 1e-4 if backend.device == "cpu" else 1e-2  # A GPU multiplies in half precision.
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance)
    np.testing.assert_allclose(model.tables.values[0] - start, rows - start, atol=tolerance * settings.lr)
    np.testing.assert_allclose(model.tables.values[1], sums, rtol=3 * tolerance)
    before = model.tables.values.copy()
    assert trainer.probe() > 0
    trainer.engine.write_back()
    assert (model.tables.values == before).all()
    trainer.close()


CASES = {
    "every entity": {"dim": 20, "relation_weight": 4},
    "drawn keys": {"dim": 20, "neg_search_limit": 24},
    "no relation loss": {"dim": 20, "relation_weight": 0, "neg_search_limit": 24},
    "deterministic": {"dim": 6, "deterministic": True, "neg_search_limit": 24},
    "wide": {"dim": 260},
    "network": {"kind": "network", "dim": 20, "relation_weight": 0},
    "weighted network": {"kind": "weighted", "dim": 20, "relation_weight": 0},
}


@pytest.mark.parametrize("case", CASES)
def test_waves_match_numpy(backend, case):
    check_against_numpy(backend, *prepared(**CASES[case]))


def test_a_wave_may_be_scored_in_strips(backend, monkeypatch):
    monkeypatch.setattr(products, "_MOST_SCORE_BYTES", 5000)
    check_against_numpy(backend, *prepared(dim=20))


def test_an_epoch_asks_each_triple_once_in_each_direction():
    _, job = prepared(dim=4, batch_size=7)
    sampler, (heads, relations, tails) = job.sampler(job.corpus, 7), job.corpus.tokens.reshape(-1, 3).T
    drawn = np.concatenate([examples_of(sampler, tile) for tile in range(sampler.tiles)]) - [6, 0, 6]
    expected = [*zip(heads, 2 * relations, tails, strict=True), *zip(tails, 2 * relations + 1, heads, strict=True)]
    assert sorted(map(tuple, drawn)) == sorted(expected)


def test_walks_end_where_the_weights_lead():
    edges, weights = np.array([[0, 0, 1], [0, 0, 2], [1, 0, 2], [2, 0, 3]], np.int32), np.array([1, 8, 2, 4], "f")
    network = Knowledge.none(is_network=True).joined(edges, weights, 4, 1).network()._replace(longest_walk=2)
    model = ModelData.untrained(GraphSettings(dim=2), nameless_dictionary(np.ones(6, int), 1))
    job = plan_job(model, corpus_of_triples(np.zeros((20_000, 3), np.int32)), network=network)
    drawn = examples_of(job.sampler(job.corpus, 40_000), 0)
    matrix = np.zeros((4, 4))
    matrix[edges[:, 0], edges[:, 2]] = matrix[edges[:, 2], edges[:, 0]] = weights
    step = matrix / matrix.sum(axis=1, keepdims=True)
    ends = np.bincount(drawn[drawn[:, 1] == 0, 2] - 2) / 20_000
    np.testing.assert_allclose(ends, (step + step @ step)[0] / 2, atol=0.01)
