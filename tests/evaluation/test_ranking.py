from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import bag, metrics_of

import embedgpu
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import Pooling
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Regions, Rows, Tables
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.ranking import Ranker

NO_SYMBOLS = Dictionary(pack_strings([]), np.empty(0, int), 0, 0)


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize("dim", [1, 33, 2048])
def test_projection(backend, similarity, dim):
    generator = np.random.default_rng(0)
    table, settings = (
        generator.normal(size=(40, dim)).astype(np.float32),
        Settings(dim=dim, similarity=similarity, p=0.7),
    )
    spans = np.array([[0, 0, 0, 0], [5, 6, 0, 0], [3, 3, 7, 9], [10, 60, 61, 300]])
    bags = Bags(generator.integers(40, size=300, dtype=np.int32), generator.normal(size=300).astype(np.float32), spans)
    expected = [reference.project(table, bag(bags, each), settings) for each in spans]
    np.testing.assert_allclose(
        backend.to_host(backend.project(backend.place(Rows.of(table), settings.dim), bags, Pooling.of(settings))),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("queries", "candidates", "k"), [(1, 1, 1), (5, 3, 10), (130, 700, 0), (67, 9000, 12), (8300, 40, 40)]
)
def test_ranks_and_listings_are_exact(backend, queries, candidates, k):
    """Small integers multiply exactly, and tie often."""
    generator = np.random.default_rng(queries)
    table = generator.integers(-3, 4, (queries + candidates, 19)).astype(np.float32)
    model = ModelData(Settings(dim=19, similarity="dot"), NO_SYMBOLS, Tables(table[None], 19, Regions(len(table))))
    answers = generator.integers(len(table), size=queries)
    excluded = generator.random((queries, candidates)) < 0.05
    exclusions = Exclusions(np.nonzero(excluded)[1].astype(np.int32), offsets_of(excluded.sum(axis=1)))
    ranker = Ranker(DeviceEncoder(backend, model), Bags.of_rows(queries + np.arange(candidates)))
    ranking = ranker.rank(
        Bags.of_rows(np.arange(queries)), ranker.listing(k), Bags.of_rows(answers), exclusions
    ).ranking

    scores = np.where(excluded, -np.inf, table[:queries] @ table[queries:].T)
    answer_scores = (table[:queries] * table[answers]).sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(ranking.better, (scores > answer_scores).sum(axis=1))
    np.testing.assert_array_equal(ranking.tied, (scores == answer_scores).sum(axis=1))
    order = np.argsort(scores, axis=1, kind="stable")[:, ::-1][:, :k]
    top = np.take_along_axis(scores, order, 1)
    np.testing.assert_array_equal(ranking.top_scores, np.where(np.isinf(top), np.nan, top))
    np.testing.assert_array_equal(ranking.top_ids, np.where(np.isinf(top), -1, order))


def test_a_candidate_with_the_answers_vector_ties_with_it(backend):
    table = np.random.default_rng(0).normal(size=(1, 600, 77)).astype(np.float32)
    rows = Bags.of_rows(np.arange(600))
    ranker = Ranker(
        DeviceEncoder(
            backend,
            ModelData(Settings(dim=77), NO_SYMBOLS, Tables(table, 77, Regions(600))),
        ),
        rows,
    )
    assert (ranker.rank(rows, ranker.listing(0), Bags.of_rows(np.arange(600)[::-1])).ranking.tied == 1).all()


def test_a_seeded_fair_coin_decides_ties(device):
    Path("model.tsv").write_text("w\t1\n" + "".join(f"__label__{i}\t1\n" for i in range(11)))
    Path("test.txt").write_text("w __label__0\n" * 2000)
    model = embedgpu.load("model.tsv")
    first, again, other = (model.evaluate("test.txt", seed=seed, device=device) for seed in (1, 1, 2))
    assert first == again != other
    assert first.mean_rank == pytest.approx(6, abs=0.15)


def test_sums_stay_exact_past_float32(cli):
    Path("model.tsv").write_text("w\t1\n" + "".join(f"__label__{i}\t{i}\n" for i in range(9999)))
    Path("test.txt").write_text("w __label__0\n" * 4000)
    assert (
        metrics_of(cli("test -testFile test.txt -model model.tsv -similarity dot -device cpu").out)["mean_rank"] == 9999
    )


def test_exclude_lhs_also_works_with_a_basedoc(cli, device):
    Path("model.tsv").write_text("#a\t1\t0\n#b\t1\t1\n#c\t0\t1\n")
    Path("test.txt").write_text("#a #b\n")
    Path("base.txt").write_text("#a\n#b\n#c\n")
    command = f"test -testFile test.txt -model model.tsv -label # -trainMode 4 -device {device}"
    command += " -basedoc base.txt -predictionFile p"
    assert metrics_of(cli(f"{command} -excludeLHS 1").out)["mean_rank"] == 2
    assert Path("p").read_text().partition("Predictions: \n")[2] == "(++) [0.707107]\t#b \n(--) [0]\t#c \n\n"
