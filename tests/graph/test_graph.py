"""A graph's answers, its test, its updates and its files."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from made_up_graphs import QUICK, communities, families, split

import embedgpu
from embedgpu import DataError, ModelFileError, SettingsError
from embedgpu.graph import Graph
from embedgpu.graph.facts import Facts

FIXTURES = Path(__file__).parents[1] / "fixtures" / "graph_v1"
TRAIN, TEST = split(families())
NETWORK = {name: value for name, value in QUICK.items() if name != "relation_weight"}


@pytest.fixture
def graph(device):
    return Graph(**QUICK, device=device).fit(TRAIN)


def all_scores(graph, **question):
    return dict(zip(graph.entities, graph.entity_vectors @ graph.query_vectors(**question), strict=True))


def test_it_learns_relations_that_are_symmetric_and_that_are_not(graph):
    scores = graph.evaluate(TEST)
    assert scores["mrr"] > 0.85 and all(each["mrr"] > 0.6 for each in scores["relations"].values())
    assert graph.relations("p3.0", "c3.1", include_known=True).ids[0] == "parent_of"
    assert graph.relations("c3.1", "p3.0", include_known=True).ids[0] == "child_of"
    assert graph.similar("c3.1", k=1).ids[0] in ("c3.0", "c3.2")


@pytest.mark.parametrize("include_known", [False, True])
def test_lists_are_the_best_products_of_the_query_vectors(graph, include_known):
    for head, relation, tail in TEST[:5]:
        tails, heads = all_scores(graph, head=head, relation=relation), all_scores(graph, relation=relation, tail=tail)
        assert graph.score([(head, relation, tail)])[0] == pytest.approx(tails[tail], rel=1e-4)
        if not include_known:
            tails = {each: score for each, score in tails.items() if (head, relation, each) not in TRAIN}
            heads = {each: score for each, score in heads.items() if (each, relation, tail) not in TRAIN}
        found = (
            graph.tails(head, relation, include_known=include_known),
            graph.heads(relation, tail, include_known=include_known),
        )
        for (ids, scores), expected in zip(found, (tails, heads), strict=True):
            np.testing.assert_allclose(scores, sorted(expected.values())[::-1][:10], atol=1e-4)
            np.testing.assert_allclose(scores, [expected[each] for each in ids], atol=1e-4)


def test_many_questions_give_a_row_each(graph):
    heads, relations, tails = zip(*TEST, strict=True)
    ids, scores = graph.tails(pd.Series(heads), np.array(relations), k=3)
    assert ids.tolist() == [graph.tails(*each, k=3).ids.tolist() for each in zip(heads, relations, strict=True)]
    assert scores.shape == (len(TEST), 3) and graph.tails([], "parent_of").ids.shape == (0, 10)
    assert graph.heads("parent_of", list(tails)).ids[1].tolist() == graph.heads("parent_of", tails[1]).ids.tolist()
    head, relation, tail = TRAIN[0]
    ids, scores = graph.relations([head], [tail])
    assert relation not in ids[0] and ids[0, -1] is None and np.isnan(scores[0]).tolist() == [False] * 3 + [True]
    assert len(graph.relations(head, tail).ids) == 3 and graph.similar([], k=2).ids.shape == (0, 2)
    with pytest.raises(DataError, match="2 heads and 3 relations"):
        graph.tails(list(heads[:2]), list(relations[:3]))
    with pytest.raises(DataError, match="does not know the entity 'nobody'"):
        graph.tails("nobody", "parent_of")
    with pytest.raises(DataError, match="needs a relation"):
        graph.tails(head)


def test_scores_stay_in_line_with_their_rows(graph):
    scores = graph.score([TEST[0], ("nobody", *TEST[0][1:]), (None, *TEST[0][1:]), TEST[1], TEST[0]])
    np.testing.assert_array_equal(scores, [graph.score(TEST[:1])[0], np.nan, np.nan, *graph.score(TEST[1::-1])])


def test_a_test_is_filtered_and_counts_what_is_unknown_as_missed(device, caplog):
    graph = Graph(**QUICK | {"epoch": 2}, device=device).fit(TRAIN[100:])
    tested, other, known = (
        [*TEST, ("nobody", "parent_of", "c1.1"), ("p1.0", "likes", "c1.1")],
        TRAIN[:100],
        set(graph.entities),
    )
    true, ranks = {*TRAIN, *TEST}, []
    for head, relation, tail in tested:
        if not {head, tail} <= known or relation == "likes":
            ranks.append([np.inf, np.inf])
            continue
        heads, tails = all_scores(graph, relation=relation, tail=tail), all_scores(graph, head=head, relation=relation)
        ranks.append([
            1 + sum(score > heads[head] for each, score in heads.items() if (each, relation, tail) not in true),
            1 + sum(score > tails[tail] for each, score in tails.items() if (head, relation, each) not in true),
        ])  # fmt: skip
    scores, ranks = graph.evaluate(tested, filter_by=other), np.array(ranks)
    assert scores["mrr"] == pytest.approx((1 / ranks).mean()) and scores["hit@3"] == (ranks <= 3).mean()
    assert scores["mean_rank"] == pytest.approx(ranks.clip(max=len(known)).mean())
    assert scores["heads"]["mrr"] == pytest.approx((1 / ranks[:, 0]).mean())
    assert (scores["triples"], scores["unknown"]) == (42, np.isinf(ranks[:, 0]).sum())
    are_siblings = [relation == "sibling_of" for _, relation, _ in tested]
    assert scores["relations"]["sibling_of"]["mrr"] == pytest.approx((1 / ranks[are_siblings]).mean())
    assert scores["relations"]["likes"]["mrr"] == 0
    assert graph.evaluate(tested, [other[:50], pd.DataFrame(other[50:])]) == scores != graph.evaluate(tested)
    assert graph.evaluate([(head, tail, relation) for head, relation, tail in TEST])["mrr"] == 0
    assert "right order" in caplog.text


def test_a_tie_takes_the_mean_rank(device):
    graph = Graph(dim=2, epoch=1, device=device).fit([(f"h{i}", "r", f"t{i}") for i in range(5)])
    graph._serving.fitted.learned.rows[:] = 1
    assert graph.evaluate([("h0", "r", "t1")])["mean_rank"] == 5  # Of 10 entities, one is filtered.


def test_ids_come_back_as_they_were_given(device):
    ids = [7, "7", 2**70, 0.5, ("a", 1), "007", b"raw"]
    rows = [
        (one, relation, other) for relation in (0, "near") for one, other in zip(ids, ids[1:] + ids[:1], strict=True)
    ]
    graph = Graph(dim=8, epoch=60, device=device).fit(rows)
    for each in graph, pickle.loads(pickle.dumps(graph)):
        assert each.entities.tolist() == ids and each.relation_ids.tolist() == [0, "near"]
        assert [each.tails(one, 0, k=1, include_known=True).ids[0] for one in ids] == ids[1:] + ids[:1]
    with pytest.raises(DataError, match="Pickle this graph"):
        graph.save("graph.safetensors")
    assert not list(Path().iterdir())


def test_a_network_s_vectors_show_its_communities(device):
    edges, held = split(communities(), held=30)
    graph = Graph(**NETWORK, device=device).fit(edges)
    assert (graph.similar(graph.entities, k=3).ids // 30 == graph.entities[:, None] // 30).mean() > 0.95
    listed = graph.tails(5, k=200).ids.tolist()
    assert sorted(listed) == [node for node in range(120) if node != 5 and not {(5, node), (node, 5)} & set(edges)]
    assert graph.heads(tail=5, k=200).ids.tolist() == listed and graph.relation_ids is None
    assert graph.evaluate(held)["mean_rank"] == graph.evaluate([edge[::-1] for edge in held])["mean_rank"] < 35
    with pytest.raises(DataError, match="no relations"):
        graph.tails(5, "knows")
    with pytest.raises(DataError, match="pairs of nodes"):
        graph.evaluate(TEST)
    with pytest.raises(SettingsError, match="relation_weight"):
        Graph(**QUICK).fit(edges)


def test_weights_decide_a_node_s_community(device):
    for heavy, light in (0, 1), (1, 0):
        ties = [(999, 30 * side + i, weight) for side, weight in ((heavy, 1), (light, 0.01)) for i in range(5)]
        rows = [*((*edge, 1) for edge in communities(2)), *ties, (998, 0, 0)]
        graph = Graph(**NETWORK, device=device).fit(pd.DataFrame(rows, columns=["source", "target", "weight"]))
        assert (graph.tails(999, k=5).ids // 30 == heavy).all() and 0 in graph.tails(998, k=99).ids


def test_an_update_learns_new_entities_and_relations_and_keeps_the_old(graph):
    old_ids, old_vectors, old_score = graph.entities, graph.entity_vectors.copy(), graph.evaluate(TEST)["mrr"]
    new, held = split((row for row in families(44) if int(row[0][1:-2]) >= 40), held=6)
    graph.partial_fit([*new, ("p0.0", "employs", "p1.0"), *TRAIN[:3]])
    assert graph.entities[:200].tolist() == old_ids.tolist() and len(graph.entities) == 220
    assert graph.evaluate(held)["mrr"] > 0.6 and graph.evaluate(TEST)["mrr"] > old_score - 0.05
    assert graph.tails("p0.0", "employs", k=1, include_known=True).ids[0] == "p1.0"
    assert "p1.0" not in graph.tails("p0.0", "employs").ids
    assert np.corrcoef(old_vectors.ravel(), graph.entity_vectors[:200].ravel())[0, 1] > 0.95
    vectors = graph.entity_vectors
    assert (graph.partial_fit(new).entity_vectors == vectors).all()
    with pytest.raises(DataError, match="are entities of the graph"):
        graph.partial_fit([(head, tail, relation) for head, relation, tail in TEST])


def test_an_update_places_a_new_node_in_its_community(device):
    graph = Graph(**NETWORK, device=device).fit(communities())
    assert (graph.partial_fit([(500, node) for node in range(60, 66)]).similar(500, k=3).ids // 30 == 2).all()
    with pytest.raises(DataError, match="have no weights"):
        graph.partial_fit({"source": [1], "target": [2], "weight": [3]})


def answers_of(graph):
    ids, scores = graph.tails(graph.entities[:3], None if graph.relation_ids is None else graph.relation_ids[0], k=3)
    return {"entities": graph.entities.tolist(), "ids": ids.tolist(), "settings": graph.settings}, scores


def test_a_saved_graph_answers_and_learns_on_alike(graph, device):
    graph.save("graph.safetensors")
    assert safetensors.numpy.load_file("graph.safetensors")["rows"].shape == (208, 32)
    opened = [Graph.load("graph.safetensors", device=device), pickle.loads(pickle.dumps(graph))]
    for each in opened:
        assert answers_of(each)[0] == answers_of(graph)[0] and (each.entity_vectors == graph.entity_vectors).all()
    np.testing.assert_allclose(
        opened[0].partial_fit(TEST).entity_vectors, graph.partial_fit(TEST).entity_vectors, atol=0.01
    )
    assert pickle.loads(pickle.dumps(Graph(dim=4, epoch=1))).fit(TEST).settings["dim"] == 4


@pytest.mark.parametrize("name", ["graph.safetensors", "network.safetensors", "graph.pickle"])
def test_version_1_opens(name):
    graph = pickle.loads((FIXTURES / name).read_bytes()) if name.endswith("pickle") else Graph.load(FIXTURES / name)
    (answers, scores), recorded = answers_of(graph), json.loads((FIXTURES / "answers.json").read_text())[name]
    np.testing.assert_allclose(scores, recorded.pop("scores"), atol=1e-4)
    assert answers == recorded


def test_a_damaged_or_foreign_file_is_refused():
    data = (FIXTURES / "graph.safetensors").read_bytes()
    flipped = (data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in range(0, len(data), 61))
    for damaged in *flipped, data[:-1], data[:100], b"", b"a\tb\tc\n":
        Path("damaged").write_bytes(damaged)
        with pytest.raises(ModelFileError, match="'damaged' cannot be loaded"):
            Graph.load("damaged")
    Path("later").write_bytes(data.replace(b'version\\": 1', b'version\\": 2'))
    with pytest.raises(ModelFileError, match="later embedgpu"):
        Graph.load("later")
    with pytest.raises(ModelFileError, match="not a graph"):
        Graph.load(FIXTURES.parent / "v2" / "model.safetensors")
    with pytest.raises(ModelFileError, match=r"Graph\.load"):
        embedgpu.load(FIXTURES / "graph.safetensors")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dim": 5}, "even"),
        ({"seconds": 0}, "above 0"),
        ({"epoch": 0}, "above 0"),
        ({"epochs": 3}, "Did you mean epoch"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(SettingsError, match=message):
        Graph(**keywords)


@pytest.mark.parametrize("largest", [50, 2**31 - 1])
def test_facts_are_sorted_and_distinct_however_large_their_numbers(largest):
    triples = np.random.default_rng(0).choice(np.array([0, 3, largest], np.int32), (200, 3))
    assert Facts.of(triples).triples.tolist() == sorted(map(list, set(map(tuple, triples.tolist()))))
