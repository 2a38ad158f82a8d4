"""Under one-vs-all, a text whose list of labels is empty is a negative for every label. A gap says nothing."""

import numpy as np
import pytest
from scipy import sparse

import embedgpu

SETTINGS = {"loss": "ova", "dim": 8, "lr": 0.5, "epoch": 10}


def chance_of_a_label(model, text):
    """The word `post` is in every text, so that the model knows one."""
    return model.predict([f"post {text}"], k=1).scores[0, 0]


def posts(classes):
    """Four texts in five have no class."""
    lists = [[number // 5 % classes] if number % 5 == 0 else [] for number in range(400 + 50 * classes)]
    return [f"post mark{labels[0]}" if labels else "post harmless" for labels in lists], lists


@pytest.mark.parametrize("classes", [2, 100], ids=["tiles", "dense"])
@pytest.mark.parametrize("form", ["lists", "matrix", "sparse"])
def test_they_are_negatives(device, form, classes, caplog):
    texts, labels = posts(classes)
    if form != "lists":
        labels = np.array([np.isin(np.arange(classes), row) for row in labels])
    if form == "sparse":
        labels = sparse.csr_array(labels)
    model = embedgpu.supervised(texts, labels=labels, device=device, thread=1, **SETTINGS)
    assert chance_of_a_label(model, "mark1") > 0.8 and chance_of_a_label(model, "") < 0.5
    assert model.predict(["harmless"], k=classes).scores.sum() < 0.01
    assert model.labels == tuple(range(classes)) and "skipped" not in caplog.text


@pytest.mark.parametrize("gap", [None, np.nan, ""])
def test_a_gap_is_no_negative(gap, caplog):
    texts, lists = posts(2)
    labels = [row or gap for row in lists]
    model = embedgpu.supervised(texts, labels=labels, thread=1, **SETTINGS)
    assert "skipped 400 of 500 rows" in caplog.text
    assert model.predict(["harmless"], k=2).scores.sum() > 0.5
