"""`Model.explain` names the parts of a score."""

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

LINES = topic_lines(300, 0).splitlines()
TEXT = "W3_1 w3_2, w3_2, stop1 w5_0:2.5 12:x 34:inf __label__7 __weight__:2 new"
QUICK = {"dim": 8, "bucket": 50, "device": "cpu", "thread": 1}


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"similarity": "dot", "ngrams": 3, "share_emb": False},
        {"tokenizer": "words", "ngrams": 2, "minn": 2, "maxn": 4},
        {"tokenizer": "sentencepiece", "ngrams": 2},
        {"use_weight": True, "ngrams": 2, "maxn": 3},
        {"ngrams": 2, "intercept": 4, "similarity": "dot"},
        {"normalize_text": True, "ngrams": 2},
        {"tokenizer": "words", "log_counts": True, "similarity": "dot", "use_weight": True},
    ],
    ids=str,
)
def test_the_parts_add_up_to_the_score(keywords):
    model = embedgpu.train(LINES, **QUICK, **keywords)
    found = model.predict(TEXT, k=3)
    for label, score in zip(found.labels[0], found.scores[0], strict=True):
        assert sum(share for _, share in model.explain(TEXT, label, k=-1)) == pytest.approx(score, abs=1e-5)


def test_the_parts_give_a_softmax_its_probabilities():
    model = embedgpu.supervised(LINES, word_ngrams=2, maxn=3, lr=1, **QUICK)
    powers = np.exp([sum(share for _, share in model.explain(TEXT, label, k=-1)) for label in model.labels])
    found = model.predict(TEXT, k=-1)
    np.testing.assert_allclose(found.scores[0], (powers / powers.sum())[found.indices[0]], atol=1e-4)


@pytest.mark.parametrize("loss", ["starspace", "softmax", "ova", "hs", "ns"])
def test_the_telling_word_leads_and_speaks_against_the_other_label(loss):
    texts, labels = ["the film was good", "the film was bad"] * 100, [1, 0] * 100
    if loss == "starspace":
        model = embedgpu.train(texts, labels=labels, **QUICK)
    else:
        model = embedgpu.supervised(texts, labels=labels, loss=loss, lr=1, **QUICK)
    ((name, share),) = model.explain("the film was good", k=1)
    assert name == "good" and share > 0
    assert dict(model.explain("the film was good", label=0))["good"] < 0


def test_word_ngrams_are_named_and_wrong_arguments_are_refused():
    model = embedgpu.train(LINES, ngrams=2, **QUICK)
    assert {name for name, _ in model.explain("w3_1 w3_2")} == {"w3_1", "w3_2", "w3_1 w3_2"}
    assert model.explain("nothing known") == []
    with pytest.raises(embedgpu.SettingsError, match="no label"):
        model.explain("w3_1", label="absent")
    with pytest.raises(embedgpu.DataError, match="one text"):
        model.explain(["w3_1"])
    with pytest.raises(embedgpu.SettingsError, match="no labels"):
        embedgpu.skipgram(LINES, epoch=0, **QUICK).explain("w3_1")
