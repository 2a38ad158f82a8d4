"""`embedgpu index` and `embedgpu search`, and the examples of their manual."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from searching import require_bm25, search_model

require_bm25()

MANUAL = Path(__file__).parents[2] / "docs" / "search.md"


@pytest.fixture(autouse=True)
def files(cli):
    search_model().save("m")
    Path("corpus.csv").write_text('id,text\n=a,w1_1 w1_2\n"b\t""",=w2_1 zebra\nc,w3_1\n')
    Path("queries.jsonl").write_text('{"_id": "q1", "text": "zebras"}\n{"_id": "q2", "text": "w3_1"}\n')
    Path("qrels.tsv").write_text("query-id\tcorpus-id\tscore\nq1\t=a\t1\nq2\tc\t1\n")
    assert "3 documents to index, with a lexical weight of 0.5" in cli("index m corpus.csv -output index").err


def rows(result):
    return list(csv.reader(result.out.decode().splitlines(), delimiter="\t"))


def test_queries_from_arguments_standard_input_and_tables(cli, device):
    typed = cli(f"search m index zebra w1_1 nothing -K 1 -device {device}")
    expected = [["zebra", 'b\t"', "'=w2_1 zebra"], ["w1_1", "'=a", "w1_1 w1_2"], ["nothing", "", ""]]
    assert [row[:3] for row in rows(typed)] == expected and {len(row) for row in rows(typed)} == {4}
    for command in ("search m index", "predict m -basedoc index"):
        assert cli(f"{command} -K 1 -device {device}", stdin=b"zebra\nw1_1\nnothing\n").out == typed.out
    table = rows(cli("search m index -queries queries.jsonl -K 2 -scoresOnly 1"))
    assert [row[:3] for row in table] == [["q1", "zebras", 'b\t"'], ["q2", "w3_1", "c"]]
    assert {len(row) for row in table} == {6}
    piped = cli("search m index -field q -K 1", stdin=b"q,id\nw3_1,5\n")
    assert rows(piped)[0][:3] == ["5", "w3_1", "c"]


def test_json_lines(cli):
    cli("search m index -queries queries.jsonl -output found.jsonl")
    first, second = map(json.loads, Path("found.jsonl").read_text().splitlines())
    assert first["predictions"][0].pop("score") > 0 and len(second["predictions"]) == 3
    best = {"index": 1, "id": 'b\t"', "label": "=w2_1 zebra"}
    assert first == {"id": "q1", "text": "zebras", "known": True, "predictions": [best]}
    line = json.loads(cli("search m index w3_1 -format jsonl -scoresOnly 1 -lexicalWeight 0 -threshold 0.99").out)
    assert line["predictions"] == [{"index": 2, "id": "c", "score": pytest.approx(1, abs=1e-4)}]


def test_judgements_give_metrics(cli, device):
    command = f"search m index -queries queries.jsonl -qrels qrels.tsv -device {device}"
    assert cli(command).out == b"queries\t2\nnDCG@10\t0.5000\nrecall@10\t0.5000\nprecision@10\t0.0500\nMRR@10\t0.5000\n"
    assert json.loads(cli(f"{command} -json -").out)["per_query"]["q2"]["mrr"] == 1


def test_an_index_is_updated_in_place_or_into_another_file(cli):
    Path("new.tsv").write_text("c\tgiraffe\n4\tokapi\n")
    before = Path("index").read_bytes()
    assert "'c' already" in cli("index m new.tsv -update index", expect=1).err
    cli("index m -update index -remove - -output smaller", stdin=b"c\r\n\r\n=a\r\n")
    assert Path("index").read_bytes() == before and len(search_model().index("smaller")) == 1
    assert "4 documents" in cli("index m new.tsv -update index -remove -", stdin=b"c\n").err
    assert [row[1] for row in rows(cli("search m index giraffe okapi"))] == ["c", "4"]


def test_given_vectors(cli):
    np.save("v.npy", search_model().embed(["w3_1", "w2_1", "w1_1"]))
    cli("index m corpus.csv -vectors v.npy -lexicalWeight 0 -output index")
    assert rows(cli("search m index w1_1"))[0][1] == "c"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("index m corpus.csv", "-output or -update"),
        ("index m -output new", "documents must be given"),
        ("index m corpus.csv -output new -remove qrels.tsv", "needs -update"),
        ("index m -update index -field body", "none are given"),
        ("index m corpus.csv -output corpus.csv", "also an input"),
        ("index m . -output index", "also an input"),
        ("index m corpus.csv -update m", "also an input"),
        ("index m corpus.csv -update absent", "no such file"),
        ("index m corpus.csv -output new -vectors qrels.tsv", "npy"),
        ("index m corpus.csv -output new -lexicalWeight 2", "from 0 to 1"),
        ("search m corpus.csv zebra", "not an index"),
        ("search m index zebra -output index", "also an input"),
        ("search m index -queries . -output qrels.tsv", "also an input"),
        ("search m index zebra -queries queries.jsonl", "take no -queries"),
        ("search m index zebra -json out", "metrics of -qrels"),
        ("search m index -queries queries.jsonl -qrels qrels.tsv -output out", "lists no documents"),
    ],
)
def test_mistakes_are_refused_and_lose_nothing(cli, words, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.search(message, cli(words, expect=1).err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_manuals_examples(cli, capfdbinary):
    """They run in order. A line that ends in `# -> x` must print x."""
    names = {}
    blocks = re.findall(r"```(python|sh)\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S)
    assert blocks
    for language, code in blocks:
        if language == "python":
            capfdbinary.readouterr()
            exec(code, names)
            assert capfdbinary.readouterr().out.decode().splitlines() == re.findall("# -> (.*)", code)
        else:
            for line in code.splitlines():
                result = cli(*shlex.split(line)[1:])
                assert result.out or "-output" in line or "-update" in line
