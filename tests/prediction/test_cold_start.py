"""With an empty cache, the first queries take plain steps, and get the answers that the fused ones give."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import COMMAND, topic_lines

import embedgpu
from embedgpu.prediction.cold_start import cold_start

LINES = topic_lines(300, 0).splitlines()
TEXTS = [line.rpartition(" ")[0] for line in topic_lines(9, 1).splitlines()] + ["", "nothing known", "\u4f60\u597d"]
QUICK = {"dim": 8, "bucket": 50, "device": "cpu"}


@pytest.mark.parametrize("loss", ["hinge", "softmax", "ova", "hs"])
@pytest.mark.parametrize("keywords", [{"k": 3}, {"k": -1, "threshold": 0.05}, {"candidates": ["3", "5", "7"]}], ids=str)
def test_the_plain_steps_give_the_same_answers(loss, keywords, monkeypatch):
    if loss == "hinge":
        embedgpu.train(LINES, ngrams=2, maxn=3, **QUICK).save("m")
    else:
        embedgpu.supervised(LINES, loss=loss, word_ngrams=2, lr=1, epoch=20, **QUICK).save("m")
    expected, vectors = embedgpu.load("m").predict(TEXTS, **keywords), embedgpu.load("m").embed(TEXTS)
    sizes = []
    monkeypatch.setattr(type(cold_start), "is_on", True)
    monkeypatch.setattr(cold_start, "takes", lambda size: not sizes.append(size))
    found = embedgpu.load("m").predict(TEXTS, **keywords)
    np.testing.assert_allclose(embedgpu.load("m").embed(TEXTS), vectors, atol=1e-5)
    assert len(sizes) == 2
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_array_equal(found.known, expected.known)


_SERVER = """
import json, embedgpu
from embedgpu.backends.cpu.reading import embed_texts
from embedgpu.prediction.cold_start import cold_start
model, answers, has_run = embedgpu.load("m.safetensors"), [], []
for _ in range(200):
    answers.append(model.predict("W3_1, w3_2!", k=1).scores.item())
    has_run.append(bool(embed_texts.signatures))
print(json.dumps([answers, has_run, sum(embed_texts.stats.cache_misses.values())]))
"""


def test_a_fresh_process_answers_first_and_has_another_compile(folder):
    model = embedgpu.train(LINES, tokenizer="words", maxn=3, **QUICK)
    model.save("m.safetensors")
    fresh = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}

    def served():
        return json.loads(
            subprocess.run([sys.executable, "-c", _SERVER], env=fresh, capture_output=True, check=True).stdout
        )

    answers, has_run, compiled_here = served()
    assert not has_run[0] and has_run[-1] and not compiled_here
    np.testing.assert_allclose(answers, model.predict("W3_1, w3_2!", k=1).scores.item(), atol=1e-5)

    subprocess.run([*COMMAND, "compile", "m.safetensors"], env=fresh, check=True)
    filled = sorted(folder.glob("cache/*/*"))
    assert served()[1][0]
    for command in ("predict", "classify"):
        subprocess.run([*COMMAND, command, "m.safetensors"], input=b"w3_1\n" * 9999, env=fresh, check=True)
    assert sorted(folder.glob("cache/*/*")) == filled
