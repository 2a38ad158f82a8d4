"""Triples as people have them give the same facts, or a message that names the cause."""

import gzip
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from made_up_graphs import QUICK, as_text, communities, families, split

from embedgpu import DataError
from embedgpu.graph import Graph
from embedgpu.graph.reading import Triples
from embedgpu.graph.roles import TripleReading

ROWS, EDGES = list(families(8)), communities(2)
FRAME = pd.DataFrame(ROWS, columns=["head", "relation", "tail"])
ENTITIES, RELATIONS = sorted({row[0] for row in ROWS}), sorted({row[1] for row in ROWS})
NUMBERED = [(ENTITIES.index(head), RELATIONS.index(relation), ENTITIES.index(tail)) for head, relation, tail in ROWS]


def read(data, **names):
    triples = Triples.of(data, TripleReading.of(names, "fit"))
    heads, relations, tails = triples.numbers.T
    middle = [triples.relations.names[relations].tolist()] if triples.relations else []
    weights = [] if triples.weights is None else [triples.weights.tolist()]
    return list(
        zip(
            triples.entities.names[heads].tolist(),
            *middle,
            triples.entities.names[tails].tolist(),
            *weights,
            strict=True,
        )
    )


def written(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(text.encode(encoding)))
    return name


def saved(name, method, **options):
    getattr(FRAME, method)(name, **options)
    return name


def openke(folder, **splits):
    for kind, names in ("entity", ENTITIES), ("relation", RELATIONS):
        written(f"{folder}/{kind}2id.txt", f"{len(names)}\n" + as_text((name, i) for i, name in enumerate(names)))
    for name, rows in splits.items():
        written(f"{folder}/{name}2id.txt", f"{len(rows)}\n" + as_text(((h, t, r) for h, r, t in rows), " "))
    written(f"{folder}/type_constrain.txt", "4\n0\t3\t1\t2\t3\n")
    return folder


def pykeen(folder):
    for kind, names in ("entity", ENTITIES), ("relation", RELATIONS):
        written(f"{folder}/{kind}_to_id.tsv.gz", as_text([("id", "label"), *enumerate(names)]))
    written(f"{folder}/numeric_triples.tsv.gz", as_text([FRAME.columns, *NUMBERED]))
    written(f"{folder}/base.pth", "PK\3\4")
    return folder


def shards():
    written("shards/part-0.tsv", as_text(ROWS[:70]))
    written("shards/part-1.csv.gz", as_text([FRAME.columns, *ROWS[70:]], ","))
    written("shards/README.md", "A graph.")
    return "shards"


FORMS = {
    "rows": lambda: iter(ROWS),
    "lists": lambda: list(map(list, ROWS)),
    "an array": lambda: np.array(ROWS),
    "records": lambda: FRAME.to_dict("records"),
    "named tuples": lambda: [namedtuple("Fact", "object predicate subject")(*row[::-1]) for row in ROWS],
    "a frame in another order": lambda: FRAME[["tail", "head", "relation"]].assign(source="wiki", confidence=1),
    "a frame with an index": lambda: FRAME.set_index("head"),
    "a frame of categories": lambda: FRAME.astype("category"),
    "other names": lambda: FRAME.set_axis(["drug", "interaction", "disease"], axis=1),
    "Polars": lambda: pytest.importorskip("polars").DataFrame(ROWS, orient="row"),
    "PyKEEN's factory": lambda: SimpleNamespace(mapped_triples=NUMBERED, entity_to_id={}, triples=np.array(ROWS)),
    "NetworkX's graph": lambda: SimpleNamespace(
        adjacency=0, edges=lambda data: [(h, t, {"relation": r}) for h, r, t in ROWS]
    ),
    "TSV": lambda: written("train.txt", as_text(ROWS)),
    "TSV from Windows": lambda: written("t.tsv", as_text(ROWS).replace("\n", "\r\n") + "\r\n", "utf-16"),
    "spaces": lambda: Path(written("t.txt.gz", as_text(ROWS, " "))),
    "CSV without a header": lambda: written("t.csv", as_text(ROWS, ",")),
    "CSV of pandas'": lambda: saved("t.csv", "to_csv"),
    "CSV of Excel's": lambda: written("t.csv", as_text([("Subject", "Predicate", "Object"), *ROWS], ";"), "utf-8-sig"),
    "CSV with short names": lambda: written(
        "t.csv", as_text([('"h"', '"t"', '"r"'), *((h, t, r) for h, r, t in ROWS)], ",")
    ),
    "CSV under titles": lambda: written(
        "t.csv",
        "Our facts,,\nMarch,,\n" + as_text([("tail", "head", "relation"), *((t, h, r) for h, r, t in ROWS)], ","),
    ),
    "Parquet": lambda: saved("t.parquet", "to_parquet"),
    "JSON Lines": lambda: saved("t.jsonl", "to_json", orient="records", lines=True),
    "shards": shards,
    "OpenKE's folder": lambda: openke("kg", train=NUMBERED, test=NUMBERED[:5]),
    "OpenKE's file": lambda: openke("kg", train=NUMBERED) + "/train2id.txt",
    "PyKEEN's folder": lambda: pykeen("factory"),
    "PyKEEN's results": lambda: Path(pykeen("results/training_triples")).parent,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_triples(form):
    assert read(FORMS[form]()) == ROWS


def test_numbers_stay_numbers_and_codes_stay_texts():
    assert read(written("t.tsv", as_text(NUMBERED))) == read(np.array(NUMBERED)) == NUMBERED
    assert read(written("t.tsv", "007\tNA\t7\n12\tnull\t8\n")) == [("007", "NA", "7"), ("12", "null", "8")]
    assert read(written("t.nt", "<a> <b> <c> .\n")) == [("<a>", "<b>", "<c>")]


def test_two_columns_are_a_network():
    snap = written("snap.txt", "# Undirected graph\n# FromNodeId\tToNodeId\n" + as_text(EDGES))
    assert read(snap) == read(written("e.csv", as_text([("from", "to"), *EDGES], ","))) == EDGES
    weighted = [(*edge, 2.5) for edge in EDGES]
    gephi = pd.DataFrame(weighted, columns=["Source", "Target", "Weight"]).assign(Type="Undirected")
    assert (
        read(gephi) == read(weighted, weight=2) == read(written("e.txt", as_text(weighted, " ")), weight=3) == weighted
    )
    assert read(gephi, weight=False, relation=False) == EDGES


REFUSED = {
    "fractions": (lambda: [(1, 2, 0.5), (2, 3, 1.5)], "weight=2"),
    "whole weights": (lambda: written("e.txt", as_text((*edge, 1 + sum(edge) % 3) for edge in EDGES)), "weight='3'"),
    "relations last": (lambda: [(h, t, r) for h, r, t in ROWS], "relation=2"),
    "relations first": (lambda: [(r, h, t) for h, r, t in ROWS], "do not look like"),
    "OpenKE's order": (lambda: written("kg.txt", as_text((h, t, r) for h, r, t in NUMBERED)), "relation='3'"),
    "an unknown header": (lambda: written("t.csv", as_text([("drug", "does", "gene"), *ROWS], ",")), "may be a header"),
    "one of a network": (lambda: written("t.csv", as_text([("user", "friend"), *EDGES], ",")), "may be a header"),
    "Pajek": (lambda: written("g.net", "*Vertices 3\n*Edges\n1 2\n2 3\n"), "Pajek's format"),
    "Matrix Market": (lambda: written("g.mtx", "%%MatrixMarket matrix coordinate\n3 3 1\n2 1\n"), "Matrix Market's"),
    "a header among rows": (lambda: [("head", "relation", "tail"), *ROWS], "is a header"),
    "a column that may be relations": (lambda: FRAME.rename(columns={"relation": "type"}), "unclear what the columns"),
    "four columns": (lambda: [(*row, 2014) for row in ROWS], "unclear what the columns"),
    "weights of triples": (lambda: FRAME.assign(weight=2), "weight=False"),
    "a negative weight": (lambda: {"src": [1], "dst": [2], "weight": [-1]}, "0 or more"),
    "ragged rows": (lambda: [ROWS[0], ROWS[1][:2]], "Each row must be"),
    "nothing": (lambda: [], "no triples"),
    "only a header": (lambda: written("t.csv", "head,relation,tail\n"), "no triples"),
    "a number": (lambda: 7, "not int"),
    "a missing name": (lambda: openke("kg", train=[(0, 0, 99)]), "entity 99"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_could_be_misread_is_refused(case):
    make, message = REFUSED[case]
    with pytest.raises(DataError, match=message):
        read(make())


def test_keywords_settle_each_doubt():
    assert (
        read([(h, t, r) for h, r, t in ROWS], relation=2)
        == read([(*row, 1) for row in ROWS], head=0, relation=1, tail=2)
        == ROWS
    )
    path = written("t.csv", as_text([("drug", "does", "gene"), *ROWS], ","))
    assert read(path, header=True) == read(path, relation="does") == read(path, header=False)[1:] == ROWS
    assert read(FRAME.assign(weight=2), weight=False) == ROWS
    with pytest.raises(TypeError, match="heads"):
        read(ROWS, heads=0)


def test_a_later_fact_that_sounds_like_a_header_is_a_fact():
    rows = [*ROWS[:2], ("subject", "opposite", "object"), *ROWS[2:]]
    assert read(written("t.tsv", as_text(rows))) == rows


@pytest.mark.parametrize("header", [("head", "relation", "tail"), ("Subject", "Predicate", "Object")])
def test_a_header_among_the_facts_is_refused(header):
    rows = [*ROWS[:20], header, *ROWS[20:]]
    path = written("joined.tsv", as_text(rows))
    with pytest.raises(DataError, match=f"row '{header[0]}'.* looks like one"):
        read(path)
    assert read(path, header=False) == rows


def test_a_header_among_edges_is_refused_unless_its_names_are_nodes():
    edges = "".join(f"{node},{node + 1}\n" for node in range(30)) + "source,target\n"
    graph = Graph(**QUICK | {"relation_weight": 0})
    with pytest.raises(DataError, match="looks like one"):
        graph.fit(written("joined.csv", edges))
    assert "source" in graph.fit(written("words.csv", f"{edges}source,7\n")).entities


def test_more_relations_than_entities_are_no_wrong_order():
    rows = [(head, relation, (head + relation) % 14) for head in range(14) for relation in range(55)]
    assert read(rows) == rows


def test_a_row_with_a_gap_is_skipped_aloud(caplog):
    assert read(written("t.tsv", as_text([*ROWS, ("a", "", "b"), ("a", "b", " ")]))) == ROWS
    assert "skipped 2 of 162 rows" in caplog.text


def test_later_tables_are_read_by_the_names_of_the_first():
    table = FRAME.set_axis(["a", "b", "c"], axis=1)
    graph = Graph(**QUICK).fit(table[["c", "a", "b"]], head="a", relation="b", tail="c")
    table[["b", "c", "a"]].to_csv("test.csv", index=False)
    assert graph.score("test.csv").tolist() == graph.score(ROWS).tolist()


@pytest.mark.parametrize("names", ["{}.txt", "FB-{}.tsv.gz", "{}-00000-of-00001.tsv", "{}/part-0.tsv"])
def test_a_folder_s_test_and_validation_triples_are_never_trained_on(names):
    train, held = split(families(), held=80)
    for name, rows in ("train", train), ("valid", held[:40]), ("test", held[40:]):
        written("kg/" + names.format(name), as_text(rows))
    written("kg/test_negatives.txt", as_text([("p1.0", "parent_of", "nobody")]))
    graph, plain = (Graph(**QUICK, deterministic=True).fit(data) for data in ("kg", train))
    assert (graph.entity_vectors == plain.entity_vectors).all()
    assert graph.validation_mrr == pytest.approx(plain.evaluate(held[:40])["mrr"])
    assert graph.evaluate("kg") == plain.evaluate(held[40:], filter_by=held[:40])


def test_a_column_of_numbers_meets_one_of_texts():
    table = pd.DataFrame({"head": [7, 8], "relation": "r", "tail": ["x", "7"]})
    assert read(table) == [("7", "r", "x"), (8, "r", "7")]
