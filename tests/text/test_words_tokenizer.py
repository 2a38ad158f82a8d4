"""`-tokenizer words`."""

from pathlib import Path

import numpy as np
import pytest

import embedgpu

SPLITS = {
    "Hello, WORLD!": "hello , world !",
    "don't (3.5%)": "don ' t ( 3 . 5 % )",
    "STRASSE Straße": "strasse strasse",
    "Cafe\u0301 caf\xe9": "café café",
    "¿Qué?\xa0«Привет»": "¿ qué ? « привет »",
    "हिन्दी। مرحبا،": "हिन्दी । مرحبا ،",
    "你好\uff0c世界。\uff21\uff22": "你好 , 世界 。 ab",
    "ไป\u200bมา می\u200cروم": "ไป มา می\u200cروم",
    "so\xadft ❤\ufe0f👍x": "soft ❤ 👍 x",
    "a__label__b": "a _ _ label _ _ b",
}


@pytest.mark.parametrize("text", SPLITS)
def test_a_text_trains_as_if_it_had_been_written_in_its_words(text):
    keywords = {"labels": ["A", "b"], "dim": 4, "ngrams": 2, "bucket": 99, "thread": 1, "device": "cpu"}
    cut = embedgpu.train([text, "other"], tokenizer="words", **keywords)
    spaced = embedgpu.train([SPLITS[text], "other"], **keywords)
    assert sorted(cut.words) == sorted(spaced.words) and list(cut.labels) == ["A", "b"]
    np.testing.assert_array_equal(cut.embed([text]), cut.embed([SPLITS[text]]))


@pytest.mark.parametrize(
    ("command", "model"),
    [("train -trainFile train.txt -model m", "m"), ("supervised -input train.txt -output m -lr 1", "m.safetensors")],
)
def test_the_model_remembers_it(cli, device, command, model):
    Path("train.txt").write_bytes(b"__label__Up Good, fine!\n__label__Down BAD; awful\xff.\n" * 50)
    assert "safetensors" in cli(f"{command} -tokenizer words -dim 8 -device {device}").err
    loaded = embedgpu.load(model, device=device)
    assert loaded.predict(["(GOOD)", "bad..."], k=1).labels[:, 0].tolist() == ["__label__Up", "__label__Down"]
    assert loaded.predict("good?", k=1).labels.ravel().tolist() == ["__label__Up"]
    assert loaded.evaluate("train.txt", k=1).precision_at_k == 1


def test_a_prepared_corpus_and_a_tsv_keep_working(cli):
    Path("train.txt").write_text("__label__up Good, fine!\n__label__down BAD; awful.\n" * 50)
    cli("prepare -trainFile train.txt -output corpus -tokenizer words")
    embedgpu.train("corpus", model="m", dim=8).save("m.tsv", format="tsv")
    for model in (embedgpu.load("m"), embedgpu.load("m.tsv", tokenizer="words")):
        assert model.predict(["FINE?"], k=1).labels[0, 0] == "__label__up"


@pytest.mark.parametrize("tokenizer", ["words", "sentencepiece"])
@pytest.mark.parametrize("train", [embedgpu.train, embedgpu.supervised])
def test_one_text_a_few_and_many_get_the_answers_of_the_hosts_reader(train, tokenizer, device):
    texts = [f"{text} {other}" for text in SPLITS for other in SPLITS] + ["\u10d0\u10d1", "", "!", "HELLO"]
    model = train(list(SPLITS), labels=list("abcdefghij"), tokenizer=tokenizer, maxn=3, bucket=999, dim=8, device="cpu")
    model.predict(texts[:50] * 40, device=device)  # The next call finds some of its words remembered.
    many = model.predict(texts * 20, k=2, device=device)
    on_the_host = model.predict(texts, k=2, exclude_input=True)
    assert not on_the_host.known[-4] and on_the_host.known[:-4].all()
    for found, rows in (
        (many, np.tile(np.arange(len(texts)), 20)),
        (model.predict(texts[-9:], k=2), slice(-9, None)),
        *((model.predict(texts[row], k=2), [row]) for row in range(-9, 0)),
    ):
        np.testing.assert_array_equal(found.known, on_the_host.known[rows])
        np.testing.assert_allclose(found.scores, on_the_host.scores[rows], atol=1e-5)
