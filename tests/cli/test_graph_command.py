"""`embedgpu graph` is a thin layer over `Graph`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up_graphs import as_text, communities, families, split

from embedgpu.graph import Graph

TRAIN, HELD = split(families(), held=60)
FIT = "graph train.txt -model g.safetensors -dim 32 -epoch 30 -lr 0.15 -regularization 0.01 -relationWeight 0.25"


@pytest.fixture(autouse=True)
def files(folder):
    for name, rows in ("train", TRAIN), ("valid", HELD[:30]), ("test", HELD[30:]):
        Path(f"{name}.txt").write_text(as_text(rows))


def test_it_trains_tests_and_updates(cli, device):
    printed = json.loads(cli(f"{FIT} -test test.txt -filterBy valid.txt -device {device}").out)
    assert printed == Graph.load("g.safetensors").evaluate(HELD[30:], HELD[:30]) and printed["mrr"] > 0.8
    Path("new.csv").write_text("to,how,who\nc1.1,teaches,=Ann\n")
    cli("graph new.csv -update g.safetensors -head who -relation how -tail to -vectors v.csv")
    graph, vectors = Graph.load("g.safetensors"), pd.read_csv("v.csv")
    assert graph.tails("=Ann", "teaches", k=1, include_known=True).ids[0] == "c1.1"
    assert vectors["entity"].tolist() == [*graph.entities[:-1], "'=Ann"]
    np.testing.assert_allclose(vectors.iloc[:, 1:], graph.entity_vectors, rtol=1e-6)


def test_a_file_of_questions_gets_its_answers_in_order(cli):
    rows = (
        ("p1.0", "parent_of", "?"),
        ("nobody", "child_of", "?"),
        ("?", "child_of", "p2.0"),
        HELD[0],
        ("p3.0", "?", "c3.0"),
    )
    Path("questions.tsv").write_text(as_text(rows))
    result = cli(f"{FIT} -queries questions.tsv -output answers.parquet -K 2 -includeKnown 1")
    answers, graph = pd.read_parquet("answers.parquet"), Graph.load("g.safetensors")
    assert "skipped 1 questions" in result.err and answers["query"].tolist() == [1, 1, 3, 3, 4, 5, 5]
    assert answers["rank"].fillna(0).tolist() == [1, 2, 1, 2, 0, 1, 2]
    options = {"k": 2, "include_known": True}
    assert answers["tail"][:2].tolist() == graph.tails("p1.0", "parent_of", **options).ids.tolist()
    assert answers["head"][2:4].tolist() == graph.heads("child_of", "p2.0", **options).ids.tolist()
    assert answers["relation"][5] == "parent_of" and answers["score"][4] == graph.score(HELD[:1])[0]


def test_a_network_of_numbers_is_asked_likewise(cli):
    Path("edges.txt").write_text(as_text(communities(), " "))
    Path("questions.txt").write_text("5 ?\n? 40\n")
    cli("graph edges.txt -model n -dim 16 -seconds 1 -queries questions.txt -output answers.tsv -K 3")
    answers, graph = pd.read_csv("answers.tsv", sep="\t"), Graph.load("n")
    assert [*answers["tail"][:3], *answers["head"][3:]] == graph.tails([5, 40], k=3).ids.ravel().tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give triples"),
        ("train.txt", "Nothing would be kept"),
        ("-model g -test test.txt -dim 8", "belong to a new fit"),
        ("train.txt -update g -seconds 5", "belong to a new fit"),
        ("train.txt -model g -queries test.txt", "go together"),
        ("train.txt -model g -K 3", "go together"),
        ("train.txt -model g -filterBy valid.txt", "needs -test"),
        ("train.txt -model g.tsv", "safetensors"),
        ("train.txt -vectors v.npy", ".parquet"),
        ("train.txt -model train.txt", "train.txt"),
        ("train.txt -model g -test missing.txt", "missing.txt"),
        ("train.txt -model g -dim 7", "even"),
        ("-model train.txt -test test.txt", "not a graph"),
    ],
)
def test_what_would_be_lost_or_ignored_is_refused_before_any_work(cli, words, message):
    assert message in cli(f"graph {words}", expect=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["test.txt", "train.txt", "valid.txt"]
