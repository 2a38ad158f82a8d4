"""A text in a script that a model has never seen has no label, whatever kind of model it is."""

from pathlib import Path

import numpy as np
import pytest

import embedgpu

LINES = ["__label__pos good fine café 12 !"] * 90 + ["__label__neg bad awful ?"] * 10
FOREIGN = ["", " ", "你好 世界", "привет, мир!", "ไทย 😀"]
FAMILIAR = ["good", "你好 bad", "привет 12", "!"]
SUBWORDS = {"minn": 2, "maxn": 4}
KINDS = {
    "word n-grams": {"word_ngrams": 2},
    "character n-grams": SUBWORDS,
    "both, hs": SUBWORDS | {"word_ngrams": 3, "loss": "hs"},
    "words": {"tokenizer": "words", "word_ngrams": 2},
    "words, character n-grams": SUBWORDS | {"tokenizer": "words"},
}


def classifier(**keywords):
    return embedgpu.supervised(LINES, dim=4, epoch=5, bucket=500, thread=1, device="cpu", **keywords)


def check(model, device, foreign=FOREIGN, familiar=FAMILIAR):
    texts, expected = foreign + familiar, [False] * len(foreign) + [True] * len(familiar)
    for found in model.predict(texts, 1, device=device), model.predict(texts, 1, exclude_input=True, device=device):
        assert found.known.tolist() == (found.indices[:, 0] >= 0).tolist() == expected
        assert np.isnan(found.scores[: len(foreign)]).all()
    assert [model.predict(text, 1).labels[0, 0] is not None for text in texts] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_an_unseen_script_has_no_label(kind, device):
    model = classifier(**KINDS[kind])
    if "tokenizer" in KINDS[kind]:  # It splits off the known word "!".
        check(model, device, [text.strip("!") for text in FOREIGN], [*FAMILIAR, "ＧＯＯＤ", "мир!"])  # noqa: RUF001
    else:
        check(model, device)
        check(embedgpu.quantize(model), device)


def test_new_words_of_a_known_script_keep_their_label(device):
    new_words = ["goood", "ZZZ", "éé", "21", "привет,good"]
    check(classifier(**SUBWORDS), device, familiar=new_words)
    check(classifier(tokenizer="words", **SUBWORDS), device, FOREIGN[:3], ["GOOOD"])
    check(embedgpu.train(LINES, dim=4, epoch=1, bucket=500, device="cpu", **SUBWORDS), device, familiar=new_words)


def test_a_script_of_words_too_rare_for_the_dictionary_keeps_its_label():
    lines = LINES + [f"__label__zh 你好{chr(0x4E00 + number)}" for number in range(99)]
    model = embedgpu.supervised(lines, dim=4, epoch=20, bucket=5000, min_count=2, device="cpu", **SUBWORDS)
    assert model.predict("你好吗", 1).labels[0, 0] == "__label__zh"


def test_the_commands_agree_and_those_of_fasttext_keep_its_answer(cli, device):
    classifier(**SUBWORDS).save("m.bin")
    Path("lines").write_bytes("goood\nпривет мир\n".encode() + b"\xff\xfe\xe0\n")  # noqa: RUF001
    assert cli(f"classify m.bin lines -keep pos,neg -device {device}").out == b"goood\n"
    assert cli(f"predict m.bin lines -K 1 -device {device}").out.count(b"__label__") == 1
    assert cli(f"fasttext predict m.bin lines -device {device}").out.count(b"__label__") == 3
