"""What a GPU does in the host's place gives the host's result: reading the text, drawing the weights, and saving."""

import logging
from pathlib import Path

import numpy as np
import pytest
from helpers import read, topic_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import embedgpu
from embedgpu.backends import choice
from embedgpu.backends.gpu import corpus as gpu_corpus
from embedgpu.backends.gpu.device import open_gpu
from embedgpu.backends.gpu.rows import GpuRows, on_gpu
from embedgpu.config.fasttext import settings_for
from embedgpu.config.settings import make_settings
from embedgpu.core.tables import Tables
from embedgpu.formats import files
from embedgpu.planning import job
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source

FLAGS = [
    {},
    {"ngrams": 3, "bucket": 1000, "min_count": 2, "min_count_label": 2},
    {"train_mode": 1},
    {"train_mode": 5, "maxn": 3, "bucket": 100},
    {"file_format": "labelDoc", "ngrams": 2, "minn": 2, "maxn": 3, "bucket": 1000},
    {"file_format": "labelDoc", "train_mode": 3, "min_count": 2},
    settings_for("supervised", {"word_ngrams": 2, "min_count": 3, "min_count_label": 2, "minn": 1, "maxn": 3}),
    settings_for("supervised", {"word_ngrams": 4, "label": "<"}),
    settings_for("skipgram", {"min_count": 2}),
]
PIECES = [b"a", b"b", b"seven77", b"eight888", b"a-much-longer-token", b"__label__x", b"__label__", b"<y", "é".encode()]
PIECES += [b" ", b" ", b" ", b"\t", b"\n", b"\n", b"\r\n", b"\r", b"\0", b"\v", b"\x01", b"\xef\xbb\xbf", b" " * 1500]


def outcome(reader, keywords, caplog):
    caplog.clear()
    try:
        dictionary, corpus = reader(Source.single("text.txt"), make_settings(keywords))
    except embedgpu.DataError as error:
        return str(error)
    arrays = [array.tolist() for array in (*corpus.on_host(), dictionary.counts)]
    return dictionary.symbols.as_list(), dictionary.word_count, dictionary.token_count, arrays, caplog.messages


def on_the_gpu(source, settings):
    return gpu_corpus.read_training_data(open_gpu(0), source, settings)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", FLAGS, ids=range(len(FLAGS)))
@settings(max_examples=30)
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=30, max_size=150))
def test_any_text_is_read_as_on_the_host(keywords, pieces, caplog):
    Path("text.txt").write_bytes(b"".join(pieces) + b"\na")
    assert outcome(on_the_gpu, keywords, caplog) == outcome(read_training_data, keywords, caplog)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [FLAGS[1], FLAGS[6]], ids=["train", "supervised"])
def test_many_pages_and_more_symbols_than_expected(keywords, caplog, monkeypatch):
    for name, value in {"_FEWEST_SLOTS": 8, "_PAGE_BYTES": 100_000, "_SEGMENTS_PER_LAUNCH": 256}.items():
        monkeypatch.setattr(gpu_corpus, name, value)
    words = np.random.default_rng(0).zipf(1.1, (9000, 12))
    Path("text.txt").write_text("".join(f"{' '.join(map(str, line))} __label__{line[0] % 999}\n" for line in words))
    assert outcome(on_the_gpu, keywords, caplog) == outcome(read_training_data, keywords, caplog)


@pytest.fixture
def small_texts_too(monkeypatch, caplog):
    monkeypatch.setattr(choice, "_GPU_READS_FROM", 0)
    caplog.set_level(logging.DEBUG, "embedgpu")


def colliding_words():
    """Two words of 16 bytes with the same key."""

    def state_after(word):
        state = (16 ^ int.from_bytes(word, "little")) * 0x9E3779B97F4A7C15 % 2**64
        return state ^ state >> 32

    for number in range(10**5):
        head = (b"%08d" % number)[::-1]
        tail = state_after(head) ^ state_after(b"abcdefgh") ^ int.from_bytes(b"ijklmnop", "little")
        if min(tail.to_bytes(8, "little")) > 32:
            return b"abcdefghijklmnop " + head + tail.to_bytes(8, "little")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("train", "line"),
    [
        (embedgpu.train, b"__weight__:2 a"),
        (embedgpu.supervised, b"a __label__1 </s> b"),
        (embedgpu.supervised, b"ab " * 400_000),
        (embedgpu.supervised, colliding_words()),
    ],
    ids=["weights", "a spelled end", "a long line", "equal keys"],
)
def test_the_host_reads_what_the_gpu_cannot(train, line, small_texts_too, caplog):
    Path("text.txt").write_bytes(topic_lines(20, 0).encode() + line + b" __label__0\n")
    words = train("text.txt", device="gpu", epoch=0, dim=2).words
    assert "the host reads the text" in caplog.text
    assert words == train("text.txt", device="cpu", epoch=0, dim=2).words


@pytest.mark.gpu
@pytest.mark.parametrize("train", [embedgpu.train, embedgpu.skipgram])
def test_who_read_the_text_does_not_change_the_model(train, small_texts_too, monkeypatch, caplog):
    monkeypatch.setattr(job, "_SAMPLE_BYTES", 300)
    Path("text.txt").write_text(topic_lines(100, 0))
    keywords = {"device": "gpu", "deterministic": True, "dim": 4, "epoch": 1, "maxn": 3, "bucket": 50}
    with monkeypatch.context() as patch:
        patch.setattr("embedgpu.text.reader.tokenize", None)
        first = train("text.txt", **keywords, checkpoint="checkpoint")
    monkeypatch.setattr(choice, "_GPU_READS_FROM", 1 << 40)
    np.testing.assert_array_equal(first.lhs_table, train("text.txt", **keywords).lhs_table)
    train("text.txt", **keywords, checkpoint="checkpoint", resume=True)  # The data has the same digest.


STARTS = {
    "train": {"dim": 33, "share_emb": False, "init_rand_sd": 0.5, "ngrams": 2, "bucket": 2000, "seed": 2**63 + 5},
    "supervised": settings_for("supervised", {"dim": 7, "word_ngrams": 2, "bucket": 9000}),
    "skipgram": settings_for("skipgram", {"dim": 20, "min_count": 1, "bucket": 3000}),
}


@pytest.mark.parametrize("objective", STARTS)
def test_initial_weights_have_their_distribution(objective):
    tables = read(topic_lines(50, 0), **STARTS[objective])[0].tables
    values = tables.region("buckets").astype(float)
    deviation, kurtosis = (0.5, 3) if objective == "train" else (1 / tables.dim / 3**0.5, 1.8)
    assert values.std() == pytest.approx(deviation, rel=0.01) and abs(values.mean()) < 0.02 * deviation
    assert (values**4).mean() / deviation**4 == pytest.approx(kurtosis, rel=0.04)
    assert np.abs(np.corrcoef(values.T) - np.eye(tables.dim)).max() < 0.1
    assert tables.region("labels").any() == (objective == "train") and not tables.region("outputs").any()


@pytest.mark.gpu
@pytest.mark.parametrize("objective", STARTS)
def test_the_gpu_draws_the_same_weights_and_saves_the_same_files(objective, monkeypatch):
    model, gpu = read(topic_lines(50, 0), **STARTS[objective])[0], open_gpu(0)
    targets = files.with_tsv if objective == "train" else lambda name: files.with_vec(name, False)
    with gpu.active():
        table = on_gpu(gpu, model.tables)
        assert model.tables.pending
        np.testing.assert_array_equal(table.get(), model.tables.rows_of_both)
    files.save(model, targets("host"))
    model.tables.rows_of_both[:] = 7
    model.tables.pending = GpuRows(gpu, table, model.settings.dim)
    if objective != "train":
        monkeypatch.setattr(Tables, "settle", None)
    files.save(model, targets("gpu"))
    for theirs, ours in zip(targets("host"), targets("gpu"), strict=True):
        assert Path(ours).read_bytes() == Path(theirs).read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_overflow_on_the_gpu_is_found(value):
    gpu, table = open_gpu(0), np.ones((100, 48), np.float32)
    assert GpuRows(gpu, gpu.upload(table), 40).are_finite()
    table[99, 39] = value
    assert not GpuRows(gpu, gpu.upload(table), 40).are_finite()
