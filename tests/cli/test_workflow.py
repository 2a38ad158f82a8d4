"""predict, embed, export, info, plot, the new flags of test, and the recipes."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics_of, table, topic_lines

import embedgpu

CHECKOUT = Path(__file__).parents[2]
RECIPES = re.findall(r"^## (.+)\n((?s:.*?))(?=^## |\Z)", (CHECKOUT / "docs" / "recipes.md").read_text(), re.M)
LINES = ["w1_1 w1_2", "", '=w2_0 w2_1\t"quoted"', "unknown", "w3_0 雪"]


@pytest.fixture
def model(cli, topics):
    cli("train -trainFile train.txt -model m -dim 8 -lr 0.05 -margin 0.5 -validationFile test.txt -thread 1")
    Path("lines.txt").write_text("\n".join(LINES))
    return embedgpu.load("m")


def test_predict_gives_one_result_per_line_in_each_format(cli, model, device):
    rows = list(csv.reader(cli(f"predict m lines.txt -K 2 -device {device}").out.decode().splitlines(), delimiter="\t"))
    assert [row[0] for row in rows] == [*LINES[:2], "'" + LINES[2], *LINES[3:]]
    assert [(len(row), row[2]) for row in rows] == [
        (7, label) for label in ("__label__1", "", "__label__2", "", "__label__3")
    ]
    Path("base.txt").write_text("w3_1 w3_2\n\nW! w1_5\n")
    cli("predict m -basedoc base.txt -output out.jsonl", stdin=Path("lines.txt").read_bytes() + b"\xff")
    results = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [result["text"] for result in results] == [*LINES[:-1], LINES[-1] + "\udcff"]
    assert [result["known"] for result in results] == [True, False, True, False, True]
    assert results[0]["predictions"][0].items() >= {"index": 2, "label": "W! w1_5"}.items()


def test_embed_writes_npy(cli, model, device):
    assert "2 are zero" in cli(f"embed m lines.txt -output v.npy -device {device}").err
    np.testing.assert_allclose(np.load("v.npy"), model.embed(LINES), atol=1e-5)


def test_export_and_info(cli, model):
    for source, target in (("m", "a.safetensors"), ("a.safetensors", "b"), ("b", "c.vec"), ("c.vec", "d.tsv")):
        cli("export", source, target)
        np.testing.assert_array_equal(table(target), table("m"))
    assert Path("b").read_bytes() == Path("m").read_bytes()
    cli("export m shown -format projector")
    np.testing.assert_array_equal(np.loadtxt("shown/vectors.tsv", np.float32), model.lhs_table)
    assert [line.split("\t")[0] for line in Path("shown/metadata.tsv").read_text().splitlines()] == [
        "symbol",
        *model.words,
        *model.labels,
    ]
    assert re.search(rb"(?s)safetensors.*labels +12: '__label__.*-margin 0.5.*5 epochs", cli("info a.safetensors").out)
    assert "also an input" in cli("export m m", expect=1).err


def test_gensim_loads_the_vectors():
    gensim = pytest.importorskip("gensim.models")
    model = embedgpu.train(["a b", "é"], labels=["New York", "x"], dim=3)
    model.save("m.vec")
    vectors = gensim.KeyedVectors.load_word2vec_format("m.vec")
    assert vectors.index_to_key == ["a", "b", "é", "__label__New%20York", "__label__x"]
    np.testing.assert_allclose(vectors.vectors, model.lhs_table, rtol=1e-5)


def test_plot(cli, model):
    cli("plot m -output all.svg")
    cli("plot m.tsv -output words.png -among words -points 40")
    assert {"validation", "The 12 most frequent labels; near means alike"} <= set(
        re.findall("<!-- (.*) -->", Path("all.svg").read_text())
    )
    assert Path("words.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in" in cli("plot m -output picture.txt", expect=1).err


def test_test_offers_what_evaluate_does(cli, model):
    Path("pairs.txt").write_text(topic_lines(50, 3) + "w1_1 __label__2\nw1_1 __label__1\n")
    expected = model.evaluate("pairs.txt", k=2, filter_by="train.txt")
    command = "test -testFile pairs.txt -model m -K 2 -filterBy train.txt"
    written = json.loads(cli(f"{command} -json -").out)
    assert (written["mrr"], written["recall_at_k"]) == (expected.mrr, expected.recall_at_k)
    assert written["per_label"]["__label__1"] == vars(expected.per_label["__label__1"])
    out = cli(f"{command} -allMetrics 1 -json out.json").out
    assert f"MRR: {expected.mrr:g} precision@2: ".encode() in out
    assert json.loads(Path("out.json").read_text()) == written
    assert metrics_of(out)["mean_rank"] < metrics_of(cli("test -testFile pairs.txt -model m").out)["mean_rank"]


@pytest.mark.parametrize(("title", "text"), RECIPES, ids=[title for title, _ in RECIPES])
def test_recipe(cli, topics, capfdbinary, title, text):
    """Each block runs. A line that ends in `# -> x` must print x."""
    blocks = re.findall(r"```(python|sh)\n(.*?)```", text, re.S)
    assert blocks and "# -> " in text
    names = {"__name__": "recipe"}
    for language, code in blocks:
        if language == "python":
            capfdbinary.readouterr()
            exec(code, names)
            assert capfdbinary.readouterr().out.decode().splitlines() == re.findall("# -> (.*)", code)
        else:
            for line in code.splitlines():
                result = cli(*shlex.split(line)[1:])
                assert result.out or result.err


def test_the_readmes_first_example(cli, capfdbinary):
    """With one trial for its seconds, which would make it a timed test."""
    readme = (CHECKOUT / "README.md").read_text()
    cli(re.search(r"^embedgpu (demo \w+)", readme, re.M)[1])
    code = re.search(r"```python\n(.*?)```", readme, re.S)[1]
    exec(re.sub(r"seconds=\d+", "trials=1", code), {})
    assert capfdbinary.readouterr().out.decode().splitlines() == re.findall("# -> (.*)", code)
    assert Path("modules.safetensors").stat().st_size < 5e6 and embedgpu.load("modules.safetensors").is_calibrated


def test_predict_can_list_probabilities(cli, model):
    calibrated = model.calibrated("test.txt")
    calibrated.save("c.safetensors")
    line = json.loads(
        cli("predict c.safetensors -probabilities 1 -K -1 -threshold 0.5 -format jsonl", stdin=b"w1_1").out
    )
    (listed,) = line["predictions"]
    assert listed["score"] == pytest.approx(calibrated.predict_proba("w1_1").max(), abs=1e-4)
    assert "no probabilities" in cli("predict m lines.txt -probabilities 1", expect=1).err
    assert "no -basedoc" in cli("predict c.safetensors lines.txt -probabilities 1 -basedoc lines.txt", expect=1).err
