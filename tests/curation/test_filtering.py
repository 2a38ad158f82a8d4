"""What `embedgpu classify` gives and keeps: several models, scores alone, the best share, and the summary."""

import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import RECORDS, TEXTS, column, read, read_tree, save, topic_model
from helpers import topic_lines

import embedgpu
from embedgpu.curation import top_share
from embedgpu.curation.judge import Rule

IDS = np.array(column(RECORDS, "id"))


@pytest.fixture(autouse=True)
def model(crawl):
    return topic_model()


def scores_of(model, label, texts=TEXTS):
    """As `classify` writes them."""
    if model.predictor.model.calibration or model.settings["loss"] == "ova":
        return model.predict_proba(texts)[:, list(model.labels).index(f"__label__{label}")]
    found = model.predict(texts, k=-1)
    return found.scores[found.labels == f"__label__{label}"]


def of_kind(kind):
    lines = topic_lines(300, 0).splitlines()
    if kind in ("softmax", "hs", "ova", "ns"):
        return topic_model("kind.safetensors", loss=kind)
    model = embedgpu.train(
        lines, dim=8, epoch=5, thread=1, device="cpu", similarity="dot" if kind == "dot" else "cosine"
    )
    model = model.calibrated(topic_lines(300, 2).splitlines()) if kind == "calibrated" else model
    model.save("kind.safetensors")
    return model


@pytest.mark.parametrize("kind", ["softmax", "hs", "ova", "ns", "cosine", "dot", "calibrated"])
def test_a_named_label_has_its_score_and_its_best_share_is_kept(cli, device, kind):
    expected = scores_of(of_kind(kind), 3)
    cli(f"classify kind.safetensors crawl -scoreOf 3,__label__4 -output all -device {device}")
    records = read_tree("all")
    assert list(records[0]) == ["id", "text", "label", "score", "score_3", "score_4"]
    np.testing.assert_allclose(column(records, "score_3"), expected, atol=2e-5, rtol=1e-4)

    result = cli(f"classify kind.safetensors crawl -keep 3 -top 20% -output top -rejected rest -device {device}")
    kept, rejected = column(read_tree("top"), "id"), column(read_tree("rest"), "id")
    are_kept = np.isin(IDS, kept)
    assert kept == IDS[are_kept].tolist() and rejected == IDS[~are_kept].tolist()
    assert expected[are_kept].min() > expected[~are_kept].max() - 1e-6
    assert len(kept) == np.count_nonzero(expected >= np.sort(expected)[-48])  # The scores of ns have ties.

    flags = re.search("The top 20% of 240 records: (.*)", result.err)[1]
    cli(f"classify kind.safetensors crawl {flags} -output again -device {device}")
    assert read_tree("again") == read_tree("top")


def test_another_share_does_not_score_the_corpus_again(cli):
    cli("classify m.bin crawl -keep 3 -top 10% -output out")
    scores = {path: path.stat().st_mtime_ns for path in Path("out/.embedgpu").rglob("*.f32")}
    assert "and kept 120." in cli("classify m.bin crawl -keep 3 -top 0.5 -output out").err
    assert len(scores) == 5 and scores == {path: path.stat().st_mtime_ns for path in scores}
    assert "Skipped 5 files" in cli("classify m.bin crawl -keep 3 -top 0.5 -output out").err


def test_a_changed_file_changes_the_threshold_for_all(cli, model):
    cli("classify m.bin crawl -keep 3 -top 5% -output out")
    best = RECORDS[scores_of(model, 3).argmax()]
    save("crawl/new.jsonl", [best] * 60)
    assert (
        "Classified 300 records in 6 files, and kept 61." in cli("classify m.bin crawl -keep 3 -top 5% -output out").err
    )


def test_no_share_is_kept_of_a_corpus_that_cannot_be_read_whole(cli):
    Path("crawl/b.jsonl").write_text("broken\n")
    assert "nothing was kept" in cli("classify m.bin crawl -keep 3 -top 10% -output out", expect=1).err
    assert not list(Path("out").glob("**/*.zst"))


def test_the_best_share_of_one_file_of_lines(cli, model):
    lines = [text.replace("\n", " ") for text in TEXTS]
    Path("in.txt").write_text("\n".join([*lines, *["你好"] * 60]))
    best = np.sort(np.argsort(scores_of(model, 3))[-30:])
    assert cli("classify m.bin in.txt -keep 3 -top 10%").out.decode().splitlines() == [lines[row] for row in best]
    assert len(cli("classify m.bin in.txt -keep 3 -top 100%").out.splitlines()) == 240


@pytest.mark.parametrize("seed", range(12))
def test_the_threshold_is_exact_for_any_scores(seed, monkeypatch):
    monkeypatch.setattr(top_share, "_SCORES_AT_ONCE", 64)
    rng = np.random.default_rng(seed)
    saturated, tied = 1 - rng.random(500) ** 20 * 1e-4, rng.integers(-2, 3, 500) * -1.0
    draws = rng.normal(size=500), saturated, tied, 10 ** -rng.uniform(0, 30, 500)
    scores, offset = draws[seed % 4].astype(np.float32), 1e-5 * (seed % 4 == 1)
    for number, some in enumerate(np.split(scores, [0, 7, 300, 500])):
        some.tofile(str(number))
    for share in (1e-9, rng.random(), 1):
        judge = SimpleNamespace(rule=Rule(top=share), offset=offset, least_score=lambda each: np.float32(each + offset))
        least = judge.least_score(top_share.threshold_for(judge, list("01234"), 500))
        assert np.array_equal(scores >= least, scores >= np.sort(scores)[-max(1, round(500 * share))])


def test_several_models_each_have_their_fields_and_their_rule(cli, device, model):
    other = topic_model("other.v2.bin", seed=5, dim=6, word_ngrams=1)
    first, second = scores_of(model, 3), scores_of(other, 4)
    words = f"-keep 3 -threshold 0.01 -model other.v2.bin -keep 4 -threshold 0.005 -scoreField q -device {device}"
    cli(f"classify m.bin crawl {words} -output out -rejected rest")
    passes_first, passes_second = first - 1e-5 >= 0.01, second - 1e-5 >= 0.005
    passes, kept = passes_first & passes_second, read_tree("out")
    assert 0 < passes.sum() < min(passes_first.sum(), passes_second.sum())
    assert column(kept, "id") == IDS[passes].tolist() and len(read_tree("rest")) == 240 - len(kept)
    assert list(kept[0]) == ["id", "text", "m_label", "m_score", "other_label", "q"]
    np.testing.assert_allclose(column(kept, "m_score"), first[passes], atol=1e-5)
    np.testing.assert_allclose(column(kept, "q"), second[passes], atol=1e-5)

    cli("classify m.bin crawl -keep 3 -threshold 0.01 -model other.v2.bin -keep 4 -top 50% -output half")
    median = np.sort(second[passes_first])[-round(passes_first.sum() / 2)]
    assert column(read_tree("half"), "id") == IDS[passes_first & (second >= median)].tolist()


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_each_model_can_read_its_own_field(cli, device, model, name):
    save(name, [{"body": text, "title": title} for text, title in zip(TEXTS, TEXTS[::-1], strict=True)])
    words = "-field body -model m.bin -field title -labelField t -scoreField s -model m.bin -labelField b -scoreField z"
    cli(f"classify m.bin {name} {words} -output out/ -device {device}")
    labels, records = model.predict(TEXTS, 1).labels[:, 0].tolist(), read(f"out/{name}")
    assert column(records, "m_label") == column(records, "b") == labels and column(records, "t") == labels[::-1]


def test_nulls_of_several_fields_are_filled_in(cli):
    line = b'{"score_1":null,"text":"w1_1","label":null}'
    record = json.loads(out := cli("classify m.bin -scoreOf 1,2", stdin=line).out)
    assert list(record) == ["score_1", "text", "label", "score", "score_2"] and out.count(b"score") == 3
    assert record["score_1"] == record["score"] > record["score_2"]


def test_scores_only_have_the_id_and_no_text(cli, device):
    cli("classify m.bin crawl -scoreOf 3 -output whole")
    cli(f"classify m.bin crawl -scoreOf 3 -scoresOnly 1 -output out -device {device}")
    for whole, scores in zip(read_tree("whole"), read_tree("out"), strict=True):
        del whole["text"]
        assert scores == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_records_without_an_id_get_their_number(cli, model, name):
    save(name, [{"text": text, "url": f"u{number}"} for number, text in enumerate(TEXTS)])
    rows = np.flatnonzero(model.predict(TEXTS, 1).labels[:, 0] == "__label__3").tolist()
    cli(f"classify m.bin {name} -scoresOnly 1 -keep 3 -output out/")
    assert list(map(int, column(read(f"out/{name}"), "row"))) == rows
    cli(f"classify m.bin {name} -scoresOnly 1 -keep 3 -id url -output out/")
    assert column(read(f"out/{name}"), "url") == [f"u{row}" for row in rows]
    assert "no field 'uri'" in cli(f"classify m.bin {name} -scoresOnly 1 -id uri", expect=1).err


def test_an_id_stays_as_it_was(cli):
    ids = b"18446744073709551617", b'"0\\u00e97"', b'{"a": [1]}', b"1.50"
    lines = b"".join(b'{"text": "w1_1", "id": %s}\n' % each for each in ids) + b'\n{"id": 5}\nbroken\n{"text": "w1_1"}'
    out = cli("classify m.bin -scoresOnly 1", stdin=lines).out.splitlines()
    assert [line.partition(b', "label"')[0] for line in out] == [
        b'{"id": ' + each for each in (*ids, b"5", b"null", b"null")
    ]
    assert [json.loads(line)["label"] is None for line in out] == [False] * 4 + [True, True, False]

    meta = pa.array([{"id": 2**64 - 1}, None], pa.struct({"id": pa.uint64()}))
    for rows in (2, 0):
        pq.write_table(pa.table({"text": ["w1_1"] * 2, "meta": meta})[:rows], "in.parquet")
        cli("classify m.bin in.parquet -scoresOnly 1 -id meta.id -output out.parquet")
        assert pq.read_table("out.parquet")["meta.id"].equals(pa.chunked_array([[2**64 - 1, None][:rows]], pa.uint64()))


def test_plain_lines_get_a_cell_for_each_field(cli):
    out = cli("classify m.bin -scoreOf 2 -model m.bin -labelField a -scoreField b", stdin=b"w1_1\n\n").out
    assert re.sub(rb"0\.\d+", b"S", out) == b"__label__1\tS\tS\t__label__1\tS\n\t\t\t\t\n"
    assert cli("classify m.bin -scoresOnly 1 -keep 1", stdin=b"w2_1\nw1_1\n").out.startswith(b"1\t__label__1\t")


def test_a_bad_record_is_among_the_rejected(cli):
    lines = b'{"text": "w1_1"}\nbroken\n\n{"text": "w2_1"}\n'
    assert len(cli("classify m.bin -keep 1 -rejected rest.jsonl", stdin=lines).out.splitlines()) == 1
    broken, other = Path("rest.jsonl").read_bytes().splitlines()
    assert broken == b"broken" and json.loads(other)["label"] == "__label__2"


def test_the_summary_counts_what_was_written(cli, device, model):
    with Path("crawl/b.jsonl").open("a") as file:
        file.write('{"text": "你好"}\n{"id": 1}\n')
    result = cli(
        f"classify m.bin crawl -keep 3 -threshold 0.4 -output out -rejected rest -json s.json -device {device}"
    )
    summary, kept = json.loads(Path("s.json").read_text()), read_tree("out")
    assert [summary[name] for name in ("files", "records", "kept", "bad", "unknown")] == [5, 242, len(kept), 1, 1]
    (own,) = summary["models"]
    labels = Counter(filter(None, (record.get("label") for record in kept + read_tree("rest"))))
    assert {name: each["records"] for name, each in own["labels"].items()} == labels
    assert sum(each["kept"] for each in own["labels"].values()) == own["labels"]["__label__3"]["kept"] == len(kept)
    counts, edges = np.histogram((scores_of(model, 3) - 1e-5).clip(0, 1), 20, (0, 1))
    assert column(own["histogram"], "records") == counts.tolist()
    np.testing.assert_allclose(column(own["histogram"], "from"), edges[:-1])
    assert re.search(rf"0\.00 to  0\.05 +{counts[0]} #{{40}}\n", result.err) and "and 2 more labels" in result.err


def test_the_histogram_of_similarities_covers_them_all(cli):
    scores = scores_of(of_kind("dot"), 3)
    bins = json.loads(cli("classify kind.safetensors crawl -scoreOf 3 -output out -json -").out)["models"][0][
        "histogram"
    ]
    assert 1 < len(bins) <= 20 and sum(column(bins, "records")) == 240
    assert column(bins, "records") == np.histogram(scores, [*column(bins, "from"), bins[-1]["to"]])[0].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-top 10%", "-top needs -keep"),
        ("-keep 1 -top 10", "such as 10%"),
        ("-keep 1 -top 1", "such as 10%"),
        ("-keep 1 -top nan", "such as 10%"),
        ("-keep 1 -top 10% -threshold 0.5", "cannot go with -threshold"),
        ("-keep 1 -top 10%", "is a pipe"),
        ("-keep 1 -top 10% -model m.bin -keep 1 -top 10%", "Only one model"),
        ("-model m.bin", "Two fields would be named 'm_label'"),
        ("-rejected rest.jsonl", "-rejected needs -keep"),
        ("-id url", "-id needs -scoresOnly"),
        ("-scoresOnly 1 -labelField id", "-labelField"),
        ("-scoreOf 99", "no label '99' to score"),
        ("-json -", "Give -output"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, words, message):
    result = cli(f"classify m.bin {words}", stdin=b'{"id": 1, "text": "w1_1"}\n', expect=1)
    assert message in result.err and not result.out


@pytest.mark.parametrize("loss", ["softmax", "ova"])
def test_a_threshold_among_hundreds_of_labels(cli, device, loss):
    lines = [f"w{number % 300} w{number % 7} __label__{number % 300}" for number in range(3000)]
    model = embedgpu.supervised(lines, dim=16, lr=1, epoch=20, loss=loss, thread=1, device="cpu")
    model.save("many.bin")
    texts = [line.rpartition(" ")[0] for line in lines[:1500]] + ["w3 w4 w5"]
    Path("in.txt").write_text("\n".join(texts))
    chances = scores_of(model, 3, texts)
    summary = json.loads(cli(f"classify many.bin in.txt -keep 3 -threshold 0.2 -output o -json - -device {device}").out)
    assert Path("o").read_text().splitlines() == np.array(texts)[chances >= 0.2].tolist() != []
    expected = np.histogram(chances.clip(0, 1), 20, (0, 1))[0]
    if loss == "ova":  # The device has listed only the labels that reach the threshold.
        expected[:4] = 0
    assert column(summary["models"][0]["histogram"], "records") == expected.tolist()


def test_an_id_may_first_come_late(cli):
    save("in.jsonl", [{"text": "w1_1 " * 250_000}, {"text": "w1_1", "key": 7}])
    out = cli("classify m.bin in.jsonl -scoresOnly 1 -id key").out
    assert [json.loads(line)["key"] for line in out.splitlines()] == [None, 7]


def test_every_label_of_a_tree_reaches_a_threshold_of_zero(cli):
    assert scores_of(topic_model("tree.bin", loss="hs", epoch=50), 3).min() < 1e-5
    assert "and kept 240." in cli("classify tree.bin crawl -keep 3 -threshold 0 -output out").err


def test_a_text_that_only_a_model_without_a_rule_does_not_know_passes(cli):
    embedgpu.supervised(["__label__a other"], dim=2, device="cpu").save("other.bin")
    assert "Classified 1 record, and kept 1.\n" in cli("classify m.bin -keep 1 -model other.bin", stdin=b"w1_1").err
