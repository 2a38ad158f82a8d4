"""Training with `-loss hs`. `test_step.py` holds its arithmetic against the reference."""

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

LINES = topic_lines(300, 0).splitlines()


@pytest.mark.parametrize("deterministic", [False, True])
def test_hierarchical_softmax_learns_labels_and_neighbours(device, deterministic):
    running = {"loss": "hs", "dim": 16, "device": device, "deterministic": deterministic}
    model = embedgpu.supervised(LINES, lr=1, epoch=10, **running)
    assert model.evaluate(topic_lines(100, 1).splitlines(), k=1).precision_at_k > 0.9
    for train in (embedgpu.skipgram, embedgpu.cbow):
        words = train(LINES, min_count=1, maxn=0, t=1, epoch=40, **running)
        assert np.mean([word.startswith("w3_") for word in words.nearest("w3_1", k=4).labels[0]]) > 0.7


def test_a_tree_of_one_label_is_sure_of_it(device):
    model = embedgpu.supervised(["a __label__x"] * 9, loss="hs", dim=2, device=device)
    assert model.predict("a").scores.tolist() == [[pytest.approx(1, abs=1e-4)]]


def test_a_tree_cannot_grow():
    model = embedgpu.supervised(LINES, loss="hs", dim=4)
    assert "new" in embedgpu.supervised(["new __label__1"], init_model=model, grow_dictionary=True).words
    with pytest.raises(embedgpu.SettingsError, match="tree would change"):
        embedgpu.supervised(["new __label__new"], init_model=model, grow_dictionary=True)
