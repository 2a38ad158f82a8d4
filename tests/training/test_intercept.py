"""`-intercept`."""

from pathlib import Path

import numpy as np
import pytest

import embedgpu

FEATURES = {"ngrams": 2, "bucket": 1000, "dim": 8}


def test_only_with_an_intercept_can_a_texts_length_decide_its_label(device):
    texts, labels = ["a " * 2, "a " * 30] * 200, ["short", "long"] * 200
    keywords = {"loss": "fullSoftmax", "ngrams": 1, "maxn": 1, "minn": 1, "bucket": 1000, "dim": 8, "lr": 0.1}
    plain, better = (embedgpu.train(texts, labels=labels, intercept=n, device=device, **keywords) for n in (0, 16))
    assert len(set(plain.predict(texts[:2], k=1).labels[:, 0])) == 1
    assert better.predict(texts[:2], k=1).labels[:, 0].tolist() == labels[:2]


def test_a_text_has_the_row_so_many_times_and_a_label_or_an_unknown_text_has_none(device):
    model = embedgpu.train(["a b __label__x"], intercept=3, similarity="dot", p=0, epoch=0, **FEATURES)
    a, _, label, first_bucket = model.lhs_table[:4]
    vectors = model.embed(["a", "__label__x", "unknown", ""], device=device)
    np.testing.assert_allclose(vectors, [a + 3 * first_bucket, label, 0 * a, 0 * a], atol=1e-7)


def test_every_document_of_a_line_and_of_a_prepared_corpus_has_it(cli):
    Path("train.txt").write_text("".join(f"a{i % 5} b\tc{i % 5}\t\td{i % 5}\n" for i in range(50)))
    keywords = FEATURES | {"file_format": "labelDoc", "intercept": 200, "deterministic": True}
    cli("prepare -trainFile train.txt -output corpus -fileFormat labelDoc -ngrams 2 -bucket 1000 -intercept 200")
    tables = [embedgpu.train(data, **keywords).lhs_table for data in ("train.txt", "corpus")]
    np.testing.assert_array_equal(*tables)
    with pytest.raises(embedgpu.SettingsError, match="prepared with -intercept 200"):
        embedgpu.train("corpus", **keywords | {"intercept": 0})


def test_it_is_named_where_it_does_nothing_and_refused_with_word_examples(cli, topics):
    assert "-intercept has no effect" in cli("train -trainFile train.txt -model m -intercept 4").err
    refused = cli("train -trainFile train.txt -model m -intercept 4 -maxn 3 -trainWord 1", expect=1)
    assert "-intercept cannot go with" in refused.err
