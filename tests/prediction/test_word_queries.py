"""A `Model`'s counts, subwords, similarities and analogies, and word2vec's binary format."""

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

LINES = topic_lines(300, 0).splitlines()


def test_counts_follow_the_words_and_labels():
    model = embedgpu.train(["a a b __label__x", "a __label__x"], epoch=0)
    assert dict(zip(model.words + model.labels, model.counts, strict=True)) == {"a": 3, "b": 1, "__label__x": 2}


@pytest.mark.parametrize(
    ("tokenizer", "word", "names"),
    [
        ("space", "w1_1", "w1_1 <w1_ w1_1 1_1>"),
        ("space", "née", "<née née>"),
        ("words", "Stop0,ab", "stop0 <sto stop top0 op0> <ab>"),
    ],
)
def test_subwords_are_the_rows_that_a_word_is_summed_from(tokenizer, word, names):
    model = embedgpu.train(LINES, minn=4, maxn=4, bucket=99, epoch=0, tokenizer=tokenizer)
    found, rows = zip(*model.subwords(word), strict=True)
    assert list(found) == names.split()
    np.testing.assert_allclose(model.lhs_table[list(rows)].sum(axis=0), model.word_vectors(word)[0], atol=1e-6)


def test_analogies_and_similarities_are_gensims_on_a_word2vec_file(device):
    gensim = pytest.importorskip("gensim.models")
    model = embedgpu.skipgram(LINES, dim=8, min_count=1, t=1, bucket=99, device=device)
    model.save("vectors.bin", format="word2vec")
    theirs = gensim.KeyedVectors.load_word2vec_format("vectors.bin", binary=True)
    np.testing.assert_array_equal(embedgpu.load("vectors.bin").word_vectors(model.words), theirs[list(model.words)])
    words, scores = zip(*theirs.most_similar(["w1_1", "w2_1"], ["stop0"], topn=3), strict=True)
    found = model.analogies("w1_1", "stop0", "w2_1", k=3)
    assert (tuple(found.labels[0]), found.scores[0].tolist()) == (words, pytest.approx(scores, abs=1e-5))
    assert model.similarity("w1_1", "w2_1") == pytest.approx(theirs.similarity("w1_1", "w2_1"), abs=1e-5)
    assert model.similarity(["w1_1 w2_1", ""], "w2_1 w1_1").tolist() == pytest.approx([1, 0])
