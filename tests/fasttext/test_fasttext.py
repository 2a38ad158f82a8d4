"""fastText's commands and files. Tests that take `peer` run against the real fastText, from the extra `peers`."""

import gzip
import json
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from draws import fasttext_tile_of
from helpers import read, topic_lines

import embedgpu
import embedgpu.fasttext
from embedgpu.config.fasttext import settings_for
from embedgpu.planning.job import plan_job

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
QUERIES = [
    "w1_1 w1_2 stop0",
    "w3_9 unseen ñandú",
    "",
    "สวัสดี w7_0\vw7_1\tw7_2",
    "__label__3 w5_5 __label__new",
    "w2_2 __weight__:2",
]
WORDS = ["w1_1", "w1_9", "ñandú", "สวัสดี", "</s>", "x"]
SMALL = {"dim": 12, "bucket": 997, "epoch": 10}


@pytest.fixture
def peer():
    return pytest.importorskip("fasttext", reason="the extra `peers` is not installed")


def their_predictions(model, text, k):
    """The package's own wrapper of this call fails under NumPy 2."""
    return {label: chance for chance, label in model.f.predict(text + "\n", k, 0.0, "strict")}


def possible_hits(model, lines, k):
    """The fewest and the most right labels among the top k. fastText's table of sigmoids makes ties, in no order."""
    fewest = most = 0
    for line in lines:
        chances, wanted = their_predictions(model, line, -1), set(line.split())
        wrong_first = sorted((-chance, label in wanted) for label, chance in chances.items())
        right_first = sorted(((chance, label in wanted) for label, chance in chances.items()), reverse=True)
        fewest += sum(is_right for _, is_right in wrong_first[:k])
        most += sum(is_right for _, is_right in right_first[:k])
    return fewest, most


def train_with_peer(function, **options):
    """With fewer than eleven threads, fastText leaves part of its table uninitialised."""
    code = f"import fasttext; fasttext.{function}('train.txt', thread=11, verbose=0, **{options}).save_model('m.bin')"
    subprocess.run([sys.executable, "-c", code], check=True)


def assert_same_vectors(ours, theirs):
    assert list(ours.words) == theirs.words
    np.testing.assert_allclose(ours.word_vectors(WORDS), [theirs.get_word_vector(word) for word in WORDS], atol=1e-5)
    texts = [text for text in QUERIES if ours.objective == "supervised" or "__label__" not in text]
    np.testing.assert_allclose(ours.embed(texts), [theirs.get_sentence_vector(text) for text in texts], atol=1e-5)


def assert_same_predictions(ours, theirs):
    """For a text without a known word, only the module gives fastText's usual labels."""
    found, module = ours.predict(QUERIES, k=len(ours.labels)), embedgpu.fasttext.load_model("m.bin")
    for text, labels, chances, known in zip(QUERIES, found.labels, found.scores, found.known, strict=True):
        expected = their_predictions(theirs, text, -1)
        if not known:
            assert set(labels) == {None}
            labels, chances = module.predict(text, k=-1)
        assert expected and (np.diff(chances) <= 0).all()
        # Hierarchical softmax does not list what falls below 1e-5.
        assert dict(zip(labels, chances, strict=True)) == pytest.approx(dict.fromkeys(labels, 0) | expected, abs=1e-5)


@pytest.mark.parametrize("subwords", [{}, {"word_ngrams": 3, "minn": 1, "maxn": 4}], ids=["words", "ngrams"])
@pytest.mark.parametrize("loss", ["softmax", "ova", "ns"])
def test_fasttext_serves_our_classifier(peer, topics, device, loss, subwords):
    ours = embedgpu.supervised("train.txt", output="m", lr=0.5, loss=loss, device=device, **SMALL | subwords)
    theirs = peer.load_model("m.bin")
    assert_same_vectors(ours, theirs)
    assert_same_predictions(ours, theirs)
    assert theirs.test("test.txt")[1] > 0.85
    assert ours.nearest("w1_1", 1).scores[0, 0] == pytest.approx(
        theirs.get_nearest_neighbors("w1_1", 1)[0][0], abs=1e-5
    )


@pytest.mark.parametrize("objective", ["skipgram", "cbow"])
def test_fasttext_and_gensim_serve_our_word_vectors(peer, topics, device, objective):
    Path("train.txt").write_text(Path("train.txt").read_text().replace("__label__", "topic"))
    ours = getattr(embedgpu, objective)("train.txt", output="m", device=device, t=0.01, **SMALL)
    assert_same_vectors(ours, peer.load_model("m.bin"))
    models = pytest.importorskip("gensim.models")
    for vectors in (models.fasttext.load_facebook_model("m.bin").wv, models.KeyedVectors.load_word2vec_format("m.vec")):
        np.testing.assert_allclose(vectors["w1_1"], ours.word_vectors("w1_1")[0], atol=1e-5)


@pytest.mark.parametrize("subwords", [{}, {"wordNgrams": 2, "minn": 2, "maxn": 3}], ids=["words", "ngrams"])
@pytest.mark.parametrize("loss", ["softmax", "ova", "ns", "hs"])
def test_we_serve_fasttexts_classifier(peer, cli, device, loss, subwords):
    Path("train.txt").write_text(topic_lines(900, 0, labels=2))
    Path("test.txt").write_text(topic_lines(100, 1, labels=2) + "no label\nw1_1 __label__unknown\n")
    train_with_peer("train_supervised", lr=0.3, loss=loss, **SMALL | subwords)
    ours, theirs = embedgpu.load("m.bin", device=device), peer.load_model("m.bin")
    assert_same_vectors(ours, theirs)
    assert_same_predictions(ours, theirs)
    for k in (1, 3):
        count, precision, recall = theirs.test("test.txt", k)
        out = cli(f"test m.bin test.txt {k} -device {device}").out.decode().split()
        assert out[::2] == ["N", f"P@{k}", f"R@{k}"]
        fewest, most = possible_hits(theirs, Path("test.txt").read_text().splitlines(), k)
        hits, their_hits = round(float(out[3]) * count * k), round(precision * count * k)
        assert fewest <= hits <= most and fewest <= their_hits <= most
        assert (int(out[1]), float(out[5])) == (count, pytest.approx(recall * hits / their_hits, abs=6e-4))
    ours.save("again.bin")
    assert Path("again.bin").read_bytes() == Path("m.bin").read_bytes()


@pytest.mark.parametrize("objective", ["skipgram", "cbow"])
def test_we_serve_fasttexts_word_vectors(peer, topics, objective):
    train_with_peer("train_unsupervised", model=objective, t=0.01, **SMALL)
    ours, theirs = embedgpu.load("m.bin"), peer.load_model("m.bin")
    assert_same_vectors(ours, theirs)
    scores, _words = zip(*theirs.get_nearest_neighbors("w1_9", 3), strict=True)
    np.testing.assert_allclose(ours.nearest("w1_9", 3).scores[0], scores, atol=1e-5)
    ours.save("again.bin")
    assert Path("again.bin").read_bytes() == Path("m.bin").read_bytes()


def test_the_command_takes_fasttexts_flags_and_writes_its_files(cli, topics, device):
    flags = "-lr 0.5 -dim 8 -wordNgrams 2 -bucket 99 -loss one-vs-all -epoch 20 -minCount 1 -thread 2 -verbose 0"
    assert cli(f"supervised -input train.txt -output m {flags} -saveOutput -device {device}")[1:] == (b"", "")
    model = embedgpu.load("m.bin")
    assert (model.objective, model.settings["word_ngrams"], model.settings["loss"]) == ("supervised", 2, "ova")
    assert Path("m.vec").read_text().startswith(f"{len(model.words)} 8\n")
    assert Path("m.output").read_text().startswith("12 8\n__label__")
    out = cli("test -testFile test.txt -model m.bin").out.split()
    assert out[:3] == [b"N", b"100", b"P@1"] and float(out[3]) > 0.85
    answer = json.loads(cli("predict m.bin -K 1 -format jsonl", stdin=b"w4_1 w4_2\n").out)["predictions"][0]
    assert answer["label"] == "__label__4" and 0.5 < answer["score"] < 1.0001
    assert b"-wordNgrams 2" in cli("info m.bin").out
    cli("embed m.bin -side word -output v.npy", stdin=b"w4_1\n")
    np.testing.assert_array_equal(np.load("v.npy"), model.word_vectors("w4_1"))
    cli("export m.bin m.safetensors")
    assert cli("test m.safetensors test.txt").out.split() == out
    assert "cannot hold the supervised objective" in cli("export m.bin x -format starspace", expect=1).err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("supervised -loss tree", "must be ns, hs, softmax or ova"),
        ("cbow -autotune-validation test.txt", "Autotune is for the command `supervised`"),
        ("supervised -qnorm", "belongs to `quantize`"),
        ("print-word-vectors", "embedgpu fasttext print-word-vectors"),
        ("skipgram -wordNgram 2", "Did you mean -wordNgrams?"),
        ("skipgram -ws 0", "-ws must be above 0"),
        ("cbow -lr -1", "-lr must be 0 or more"),
        ("cbow -bucket 0", "-maxn needs a -bucket"),
        ("cbow -minCount 500 -bucket 9", "smaller -minCount"),
        ("supervised -label #", "Try -label '__label__'"),
    ],
)
def test_what_cannot_be_done_is_refused_with_advice(cli, topics, words, advice):
    command, *flags = words.split()
    assert advice in cli(command, "-input", "train.txt", "-output", "m", *flags, expect=1).err
    assert not Path("m.bin").exists()


def test_the_utilities_do_not_describe_the_model_as_starspaces(cli, topics):
    embedgpu.supervised("train.txt", output="m", **SMALL)
    assert cli("query_nn m.bin 1", stdin=b"w4_1\n").out == b"Enter some text: w4_1 1\nEnter some text: "
    assert cli("embed_doc m.bin -", stdin=b"w4_1\n").out.startswith(b"w4_1\n")
    assert b"adagrad" not in cli("query_predict m.bin 1", stdin=b"w4_1\n").out


def test_idle_flags_are_named(cli, topics):
    err = cli("supervised -input train.txt -output m -neg 9 -t 0.1 -lrUpdateRate 5").err
    assert all(f"{flag} has no effect" in err for flag in ("-neg", "-t", "-lrUpdateRate"))
    assert "warning" not in cli("supervised -input train.txt -output m").err


def test_python_gives_probabilities_for_texts_with_labels(device):
    texts, labels = zip(*(line.rsplit(" __label__") for line in topic_lines(600, 0).splitlines()), strict=True)
    model = embedgpu.supervised(texts, labels=list(map(int, labels)), lr=0.5, epoch=20, dim=10, device=device)
    for each in (model, pickle.loads(pickle.dumps(model))):
        found = each.predict(["w3_1 w3_2", "unheard of"], k=12)
        assert found.labels[0, 0] == 3 and found.scores[0, 0] > 0.8 and found.known.tolist() == [True, False]
        np.testing.assert_allclose(found.scores.sum(axis=1), [1, np.nan], atol=2e-4)
    with pytest.raises(embedgpu.SettingsError, match="Did you mean word_ngrams"):
        embedgpu.supervised(texts, labels=labels, wordNgrams=2)


@pytest.mark.parametrize("loss", ["ns", "softmax", "ova"])
@pytest.mark.parametrize("objective", ["skipgram", "cbow"])
def test_words_of_a_topic_become_neighbours(device, objective, loss):
    lines = topic_lines(3000, 0, length=12).splitlines()
    model = getattr(embedgpu, objective)(lines, maxn=0, dim=16, t=0.01, loss=loss, device=device)
    neighbours = model.nearest([f"w{topic}_0" for topic in range(12)], k=3).labels
    assert np.mean([[word.startswith(f"w{topic}_") for word in row] for topic, row in enumerate(neighbours)]) > 0.9
    with pytest.raises(embedgpu.SettingsError, match="no labels to test"):
        model.evaluate(lines)


def test_windows_and_negatives_follow_fasttexts_distributions():
    counts = {"a": 9000, "b": 900, "c": 100}
    text = " ".join(
        np.random.default_rng(0).permutation([word for word, count in counts.items() for _ in range(count)])
    )
    model, corpus = read(text, **settings_for("skipgram", {"maxn": 0, "t": 0.01, "ws": 4}))
    sampler, offset = plan_job(model, corpus).sampler(corpus, 32), model.tables.rhs_offset
    tiles = [fasttext_tile_of(sampler, number, offset) for number in range(sampler.tiles)]
    pairs = [pair for each, _ in tiles for pair in each if pair[0]]
    ratios = 0.01 * 10_001 / np.array(list(counts.values()))
    kept = np.minimum(1, np.sqrt(ratios) + ratios) * list(counts.values())
    np.testing.assert_allclose(np.bincount([inputs[0] for inputs, _ in pairs]), kept, rtol=0.1)
    np.testing.assert_allclose(np.bincount([row - offset for _, rows in pairs for row in rows]), 5 * kept, rtol=0.15)
    assert {size for size, _ in Counter(len(rows) for _, rows in pairs).most_common(4)} == {2, 4, 6, 8}
    drawn, roots = np.bincount([row - offset for _, rows in tiles for row in rows]), np.sqrt(list(counts.values()))
    np.testing.assert_allclose(drawn / drawn.sum(), roots / roots.sum(), atol=0.015)


def test_pretrained_vectors_start_the_model_and_add_their_words(cli, topics):
    Path("start.vec").write_text("2 3\nw1_1 1 2 3\nelsewhere 4 5 6\n")
    model = embedgpu.supervised("train.txt", pretrained_vectors="start.vec", dim=3, epoch=0)
    assert model.word_vectors(["w1_1", "elsewhere"]).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert model.coverage.known_symbols == 1
    assert "Give -dim 3" in cli("supervised -input train.txt -output m -pretrainedVectors start.vec", expect=1).err
    model.save("m.bin")
    assert "its .vec file" in cli("train -trainFile train.txt -model m -initModel m.bin", expect=1).err


def test_a_cut_or_corrupted_file_is_refused_or_usable():
    embedgpu.supervised(["a b __label__x", "c __label__y"], dim=2, maxn=2, bucket=5, output="m")
    whole = Path("m.bin").read_bytes().partition(b"\nembedgpu {")[0]  # As fastText writes it, without a checksum.
    for place in range(len(whole)):
        Path("bad").write_bytes(whole[:place])
        with pytest.raises(embedgpu.ModelFileError):
            embedgpu.load("bad")
        for byte in (b"\x00", b"\x01", b"\x7f", b"\xff"):
            Path("bad").write_bytes(whole[:place] + byte + whole[place + 1 :])
            try:
                with np.errstate(all="ignore"):
                    assert embedgpu.load("bad").predict("a zz", k=1).scores.shape == (1, 1)
            except embedgpu.EmbedGPUError:
                pass


def test_a_model_of_format_version_1_opens():
    model = embedgpu.load(FIXTURES / "skipgram.safetensors")
    assert (model.objective, model.words, model.rhs_table.shape) == ("skipgram", ("aa", "bb", "</s>"), (3, 2))
    np.testing.assert_allclose(
        model.word_vectors("ab"), json.loads((FIXTURES / "skipgram.json").read_text()), atol=1e-7
    )


def test_line_ends_a_byte_order_mark_and_compression_train_the_same_model(topics):
    clean = Path("train.txt").read_bytes()
    variants = {"crlf": clean.replace(b"\n", b"\r\n"), "cr": clean.replace(b"\n", b"\r"), "open": clean[:-1]}
    variants |= {"utf-16": clean.decode().encode("utf-16"), "gzip": gzip.compress(b"\xef\xbb\xbf" + clean)}
    options = {"maxn": 3, "word_ngrams": 2, "deterministic": True, **SMALL}
    expected = embedgpu.supervised("train.txt", **options).lhs_table
    for name, content in variants.items():
        Path(name).write_bytes(content)
        np.testing.assert_array_equal(embedgpu.supervised(name, **options).lhs_table, expected)
