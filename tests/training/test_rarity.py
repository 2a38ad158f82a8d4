"""`-idf` and `-logCounts`."""

from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

PAIRS = [f"the question{number}\tthe the answer{number}" for number in range(30)]
DOCUMENTS = [f"the the the the story of hero{number}" for number in range(40)]


def test_rows_start_in_proportion_to_bm25s_rarity():
    lines = ["all most __label__a"] * 7 + ["all all once __label__b"]
    plain, scaled = (embedgpu.train(lines, epoch=0, idf=idf, norm=3) for idf in (False, True))
    expected = np.log(9 / (np.array([8, 7, 1]) + 0.5))[:, None] * plain.word_vectors(["all", "most", "once"])
    np.testing.assert_allclose(scaled.word_vectors(["all", "most", "once"]), expected, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(scaled.lhs_table[3:], axis=1), [3, 3], rtol=1e-5)


@pytest.mark.parametrize("share_emb", [True, False])
@pytest.mark.parametrize("epoch", [0, 1])
def test_documents_that_training_never_saw_are_found_by_their_rare_words(device, share_emb, epoch):
    settings = {"file_format": "labelDoc", "idf": True, "dim": 128, "init_rand_sd": 0.01, "min_count": 2}
    model = embedgpu.train(PAIRS, basedoc=DOCUMENTS, share_emb=share_emb, epoch=epoch, device=device, **settings)
    found = model.predict([f"the hero{number}" for number in range(40)], k=1, candidates=DOCUMENTS)
    assert found.labels[:, 0].tolist() == DOCUMENTS


def test_the_command_stores_the_flag_and_the_words(cli):
    Path("pairs.txt").write_text("\n".join(PAIRS))
    Path("documents.txt").write_text("\n".join(DOCUMENTS))
    command = "train -trainFile pairs.txt -basedoc documents.txt -fileFormat labelDoc -model m"
    assert "only for a new model with -idf 1" in cli(command).err
    assert "hero7" not in embedgpu.load("m").words
    cli(f"{command} -idf 1")
    assert "hero7" in embedgpu.load("m").words and embedgpu.load("m").settings["idf"]


def test_common_words_take_shorter_steps(device):
    lines, lengths = topic_lines(300, 0).splitlines(), []
    for idf in (False, True):
        model = embedgpu.train(lines, idf=idf, init_rand_sd=1e-6, lr=1e-4, epoch=1, margin=1, device=device)
        common, rare = np.linalg.norm(model.word_vectors(["stop0", "w3_3"]), axis=1)
        lengths.append(common / rare)
    assert lengths[1] < lengths[0] / 1.5


def test_repeats_count_by_their_logarithm(cli):
    Path("train.txt").write_text("a b a a c __label__x\nb b __label__y\n")
    cli("prepare -trainFile train.txt -output corpus -logCounts 1 -ngrams 2 -bucket 1")
    for data in ("train.txt", "corpus"):
        embedgpu.train(data, model="m", log_counts=True, similarity="dot", p=0, ngrams=2, bucket=1)
        model = embedgpu.load("m")
        a, b, bigram = *model.word_vectors(["a", "b"]), model.lhs_table[-1]
        expected = [(1 + np.log(3)) * (a + bigram) + b, a]
        np.testing.assert_allclose(model.embed(["a b a a", "a"]), expected, atol=1e-6)


def test_a_corpus_from_before_the_flag_does_not_ignore_it():
    corpus = Path(__file__).parents[1] / "fixtures" / "v1" / "corpus"
    with pytest.raises(embedgpu.SettingsError, match="logCounts"):
        embedgpu.train(corpus, log_counts=True)
