"""Making and reading `.ftz` files. Tests that take `peer` run against the real fastText."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu
import embedgpu.fasttext
from embedgpu.backends.choice import open_backend
from embedgpu.quantization import coding

pytestmark = pytest.mark.usefixtures("topics")
FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized_v1"
SETTINGS = {"dim": 7, "word_ngrams": 2, "minn": 2, "maxn": 3, "bucket": 900, "lr": 1, "epoch": 20, "device": "cpu"}
QUERIES = ["w1_1 w1_2 stop0", "w3_9 unseen ñandú", "", "x", "w5_5 w5_1 w5_3 w5_0 " * 2]
WAYS = [
    {"cutoff": 0},
    {"cutoff": 0, "qnorm": True, "dsub": 3},
    {"cutoff": 300, "dsub": 50},
    {"cutoff": 400, "qnorm": True, "qout": True},
]


@pytest.fixture
def peer():
    return pytest.importorskip("fasttext", reason="the extra `peers` is not installed")


def many_labels():
    """Enough for -qout."""
    Path("train.txt").write_text(topic_lines(600, 0) + "".join(f"rare{i} __label__r{i}\n" for i in range(260)))


def assert_same_as_in_fasttext(peer, path, device):
    ours, theirs = embedgpu.load(path, device=device), peer.load_model(path)
    assert ours.is_quantized and theirs.is_quantized() and list(ours.words) == theirs.words
    np.testing.assert_allclose(ours.embed(QUERIES), [theirs.get_sentence_vector(text) for text in QUERIES], atol=1e-5)
    words = ["w1_1", "w1_9", "stop0", "ñandú"]
    np.testing.assert_allclose(ours.word_vectors(words), [theirs.get_word_vector(word) for word in words], atol=1e-5)
    expected = [[chance for chance, _ in theirs.f.predict(f"{text}\n", 3, 0.0, "strict")] for text in QUERIES]
    module = embedgpu.fasttext.load_model(path)
    np.testing.assert_allclose(module.predict(QUERIES, k=3)[1], expected, atol=1e-5)
    found = ours.predict(QUERIES, k=3)
    np.testing.assert_allclose(found.scores[found.known], np.array(expected)[found.known], atol=1e-5)
    assert module.test("test.txt") == pytest.approx(theirs.test("test.txt"))


@pytest.mark.parametrize("loss", ["softmax", "hs"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_each_loads_what_the_other_quantised_and_the_sizes_agree(peer, device, way, loss):
    many_labels()
    model = embedgpu.supervised("train.txt", output="m", loss=loss, **SETTINGS)
    embedgpu.quantize(model, device=device, **way).save("ours.ftz")
    (theirs := peer.load_model("m.bin")).quantize(**way)
    theirs.save_model("theirs.ftz")
    for path in ("ours.ftz", "theirs.ftz"):
        assert_same_as_in_fasttext(peer, path, device)
    assert Path("ours.ftz").read_bytes().rindex(b"\nembedgpu {") == Path("theirs.ftz").stat().st_size
    embedgpu.load("theirs.ftz").save("again.ftz")
    assert_same_as_in_fasttext(peer, "again.ftz", device)


def test_pruning_without_any_ngram(peer):
    many_labels()
    model = embedgpu.supervised("train.txt", dim=4, lr=1)
    embedgpu.quantize(model, "train.txt", cutoff=256, retrain=True).save("m.ftz")
    assert_same_as_in_fasttext(peer, "m.ftz", "cpu")


@pytest.mark.parametrize(("dim", "run"), [(1, 1), (7, 2), (20, 8), (40, 40)])
def test_a_device_finds_the_first_of_the_nearest_centroids(backend, dim, run):
    generator = np.random.default_rng(dim)
    vectors, centroids = (generator.integers(-9, 9, shape).astype(np.float32) for shape in ((70, dim), (dim, 256)))
    gaps = np.add.reduceat(np.square(vectors[:, :, None] - centroids), range(0, dim, run), axis=1)
    np.testing.assert_array_equal(
        backend.nearest_codes(backend.from_host(vectors), centroids, run), gaps.argmin(axis=2)
    )


def test_k_means_comes_near_the_best_for_a_uniform_square():
    """No 256 centroids can have a mean squared error below that of hexagons, which is 0.0802 / 256."""
    points = np.random.default_rng(0).random((20_000, 2), np.float32)
    coder = coding.Coder(open_backend("cpu", 2), seed=0, threads=2)
    decoded = coder.as_fasttext([points[:5000], points[5000:]], 2, has_lengths=False).decoded()
    assert np.square(decoded - points).mean() < 1.1 * 0.0802 / 256


def test_retraining_recovers_what_pruning_lost(device):
    lines = [f"topic{i % 300} topic{i % 300} noise{i % 7} __label__{i % 300}" for i in range(3000)]
    model = embedgpu.supervised(lines, dim=16, word_ngrams=2, bucket=5000, epoch=2, lr=0.3, device="cpu")
    pruned = embedgpu.quantize(model, cutoff=400, device=device)
    retrained = embedgpu.quantize(model, lines, cutoff=400, retrain=True, epoch=20, lr=1, device=device)
    before, after = (np.nanmean(each.predict(lines, k=1).scores) for each in (pruned, retrained))
    assert after > 0.8 > 2 * before and len(retrained.lhs_table) == 400 + 300
    assert not model.is_quantized


@pytest.mark.parametrize("tokenizer", ["space", "words"])
def test_pickles_and_every_whole_format_stay_small_and_exact(tokenizer):
    model = embedgpu.quantize(embedgpu.supervised("train.txt", tokenizer=tokenizer, **SETTINGS), cutoff=300, qnorm=True)
    paths = ["m.ftz", "m.safetensors"] if tokenizer == "space" else ["m.safetensors"]
    for path in paths:
        model.save(path)
        assert Path(path).stat().st_size < 20_000
    for copy in (*map(embedgpu.load, paths), pickle.loads(pickle.dumps(model))):
        assert copy.is_quantized
        np.testing.assert_array_equal(copy.embed(QUERIES), model.embed(QUERIES))


@pytest.mark.parametrize("name", ["model.ftz", "model.safetensors"])
def test_files_of_version_1_open(name):
    model = embedgpu.load(FIXTURES / name)
    assert model.is_quantized and model.evaluate("test.txt", k=1).precision_at_k > 0.9


def test_the_command_takes_fasttexts_switches_and_names_what_it_does_not_use(cli):
    embedgpu.supervised("train.txt", output="m", **SETTINGS)
    errors = cli("quantize -input train.txt -output m -qnorm -retrain -epoch 1 -cutoff 300 -dim 9").err
    assert "quantize does not use -dim" in errors
    assert b"supervised, quantised" in cli("info m.ftz").out
    assert float(cli("test m.ftz test.txt").out.split()[3]) > 0.9
    assert "-retrain has no effect without -cutoff" in cli("quantize -input train.txt -output m -retrain").err


def test_damage_anywhere_is_named_or_harmless():
    whole, generator = (FIXTURES / "model.ftz").read_bytes(), np.random.default_rng(0)
    inputs = whole.index(struct.pack("<??qq", True, True, 300, 7))
    headers = [*range(84, 92), *range(inputs - 16, inputs + 22), *range(inputs + 22 + 1200, inputs + 38 + 1200)]
    refused = 0
    for place in headers:
        for content in (whole[:place], whole[:place] + generator.bytes(1) + whole[place + 1 :]):
            Path("m.ftz").write_bytes(content)
            try:
                assert embedgpu.load("m.ftz").predict(QUERIES, k=1).labels.shape == (len(QUERIES), 1)
            except embedgpu.ModelFileError:
                refused += 1
    assert refused > 1.5 * len(headers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: embedgpu.quantize(model, cutoff=100), "256 rows"),
        (lambda model: embedgpu.quantize(model, qout=True), "256 labels"),
        (lambda model: embedgpu.quantize(model, cutoff=300, retrain=True), "needs the training data"),
        (lambda model: embedgpu.quantize(embedgpu.quantize(model)), "quantised already"),
        (lambda model: embedgpu.quantize(embedgpu.skipgram("train.txt", bucket=9, epoch=1)), "with labels"),
        (lambda model: embedgpu.quantize(model, size="2 MB"), "whole number"),
        (lambda model: embedgpu.quantize("m.bin"), "takes a Model"),
        (lambda model: embedgpu.supervised("train.txt", init_model=embedgpu.quantize(model)), "trained further"),
        (lambda model: model.save("m.ftz"), "this one is not"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(embedgpu.SettingsError, match=message):
        call(embedgpu.supervised("train.txt", **SETTINGS))
