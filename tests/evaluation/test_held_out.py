"""Testing a recommender on histories and held-out items, and what `-popularity` does for it."""

import json
from pathlib import Path

import numpy as np
import pytest

import embedgpu

HISTORIES = [["a", "b"], ["c"], ["a", "never seen"], ["never seen"], ["d", "e"]]
LATER = [["c", "d", "unknown"], ["a"], ["b", "e", "b"], ["a"], []]


@pytest.fixture(scope="module")
def model():
    generator = np.random.default_rng(0)
    histories = [list(generator.choice(list("abcdefgh"), 3, replace=False)) for _ in range(50)]
    return embedgpu.train(labels=histories, train_mode=1, dim=8, device="cpu")


def by_hand(model, histories, later, k):
    """A line without held-out items does not count, and one without a known history scores 0."""
    scores = []
    for history, truth in zip(histories, map(set, later), strict=True):
        best = model.predict(labels=[history], k=k, exclude_input=True).labels[0]
        gain = sum(1 / np.log2(place + 2) for place, item in enumerate(best) if item in truth)
        if truth:
            ideal = sum(1 / np.log2(place + 2) for place in range(min(k, len(truth))))
            scores.append((len(truth & set(best)) / len(truth), gain / ideal))
    return tuple(np.mean(scores, axis=0))


def as_text(rows):
    return "".join(" ".join(f"__label__{item.replace(' ', '_')}" for item in row) + "\n" for row in rows)


@pytest.mark.parametrize("k", [1, 3, 20])
def test_recall_and_ndcg_of_separate_items(model, device, k):
    metrics = model.evaluate(labels=HISTORIES, held_out=LATER, k=k, device=device)
    assert (metrics.mean_recall_at_k, metrics.ndcg_at_k) == pytest.approx(by_hand(model, HISTORIES, LATER, k))


def test_the_last_item_can_be_held_out(model, device):
    metrics = model.evaluate(labels=HISTORIES, held_out="last", k=4, device=device)
    expected = by_hand(model, [row[:-1] for row in HISTORIES], [row[-1:] for row in HISTORIES], 4)
    assert (metrics.mean_recall_at_k, metrics.ndcg_at_k) == pytest.approx(expected)


def test_the_commands_go_from_two_tables_to_the_same_scores(model, cli):
    for name, rows in (("early", HISTORIES), ("late", LATER)):
        lines = [f"u{user},{item}\n" for user, row in enumerate(rows) for item in row]
        Path(f"{name}.csv").write_text("user,item\n" + "".join(lines if name == "early" else lines[::-1]))
    cli("convert early.csv -groupBy user -labels item -output early.txt")
    cli("convert late.csv -groupBy user -labels item -usersOf early.csv -output late.txt")
    cli("train -trainFile early.txt -model m -trainMode 1 -dim 8")
    out = cli("test -testFile early.txt -heldOut late.txt -model m -K 3 -json scores.json").out.decode()
    spelled = [[line.split() for line in as_text(rows).splitlines()] for rows in (HISTORIES, LATER)]
    recall, ndcg = by_hand(embedgpu.load("m"), *spelled, 3)
    assert f"Recall@3: {recall:g} NDCG@3: {ndcg:g}" in out
    assert json.loads(Path("scores.json").read_text())["ndcg_at_k"] == pytest.approx(ndcg)


def test_held_out_items_must_line_up_with_the_histories(model):
    with pytest.raises(embedgpu.DataError, match="5 histories, and held-out items for 2"):
        model.evaluate(labels=HISTORIES, held_out=LATER[:2])


def test_a_classifier_has_no_histories(topics):
    with pytest.raises(embedgpu.SettingsError, match="trainMode 1"):
        embedgpu.train("train.txt", epoch=0).evaluate("test.txt", held_out="last")


@pytest.mark.parametrize("negatives", [4, 100])
def test_popularity_makes_scores_follow_how_often_a_label_is_the_answer(device, negatives):
    labels = ["common"] * 1600 + [f"rare{number % 4}" for number in range(800)]
    settings = {
        "loss": "softmax",
        "temperature": 0.2,
        "dim": 8,
        "epoch": 40,
        "lr": 0.02,
        "init_rand_sd": 0.3,
        "neg_search_limit": negatives,
    }
    model = embedgpu.train(
        ["word"] * len(labels), labels=labels, popularity=True, device=device, deterministic=True, **settings
    )
    model.save("m")
    assert embedgpu.load("m").settings["popularity"]
    scores = (model.embed(["word"]) @ model.embed(labels=["common", "rare0"], side="rhs").T)[0]
    assert np.exp((scores[0] - scores[1]) / 0.2) == pytest.approx(1600 / 200, rel=0.25)


def test_popularity_needs_answers_that_are_labels():
    with pytest.raises(embedgpu.SettingsError, match="-popularity needs each answer to be one label"):
        embedgpu.train(labels=HISTORIES, train_mode=2, loss="softmax", popularity=True)


def test_held_out_items_that_the_history_has_are_counted_and_left_out(model, caplog):
    with_repeats = [[*later, *history[:1]] for history, later in zip(HISTORIES[:3], LATER, strict=False)]
    expected = model.evaluate(labels=HISTORIES[:3], held_out=LATER[:3], k=3)
    assert model.evaluate(labels=HISTORIES[:3], held_out=with_repeats, k=3) == expected
    assert "left out 3 of 10" in caplog.text
    with pytest.raises(embedgpu.DataError, match="also in its history"):
        model.evaluate(labels=[["a", "b", "a"]], held_out="last")
