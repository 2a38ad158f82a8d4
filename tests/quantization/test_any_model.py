"""Quantising every kind of model with labels, and the choices that `quantize` makes by itself."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu
import embedgpu.fasttext
from embedgpu.core.calibration import Calibration
from embedgpu.quantization import budget

pytestmark = pytest.mark.usefixtures("topics")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "v2" / "quantized.safetensors"
RUN = {"dim": 16, "device": "cpu", "deterministic": True}
SPELLED = RUN | {"minn": 2, "maxn": 4, "bucket": 20_000}
TUNED = SPELLED | {"ngrams": 2, "tokenizer": "words", "loss": "fullSoftmax", "lr": 0.05}
SUPERVISED = SPELLED | {"word_ngrams": 2, "lr": 1, "epoch": 20}
QUERIES = ["w1_1 w1_2 stop0", "w3_4 never seen at all before now", "w5_5 w5_1 w5_3 w5_0 " * 2]
KINDS = {
    "tuned": (embedgpu.train, TUNED),
    "idf": (embedgpu.train, TUNED | {"idf": True, "init_rand_sd": 1e-6, "lr": 0.01}),
    "dot": (embedgpu.train, TUNED | {"similarity": "dot", "p": 0.5}),
    "two tables": (embedgpu.train, TUNED | {"share_emb": False}),
    "two tables and idf": (embedgpu.train, TUNED | {"share_emb": False, "idf": True, "init_rand_sd": 1e-6, "lr": 0.01}),
    "intercept": (embedgpu.train, TUNED | {"intercept": 16}),
    "log counts": (embedgpu.train, TUNED | {"log_counts": True}),
    "few rows": (embedgpu.train, RUN),
    "supervised": (embedgpu.supervised, SUPERVISED),
    "supervised with few rows": (embedgpu.supervised, RUN | {"lr": 1}),
    "supervised with a tokenizer": (embedgpu.supervised, SUPERVISED | {"tokenizer": "words", "loss": "hs"}),
}


def trained(kind, **changes):
    function, settings = KINDS[kind]
    return function("train.txt", **settings | changes)


def scores(model, device="cpu", texts=QUERIES, **more):
    """In the order of the labels."""
    found = model.predict(texts, k=-1, device=device, **more)
    return np.take_along_axis(found.scores, found.indices.argsort(axis=1), axis=1)


def size_of(model, name="sized.safetensors"):
    model.save(name)
    return Path(name).stat().st_size


def buckets_in(model):
    return model.predictor.model.dictionary.pruning.kept.tolist()


def varied_lines(count=3000):
    """With thousands of rare words, so that there is something to prune."""
    return [f"{line} rare{number}x{number % 97}" for number, line in enumerate(topic_lines(count, 0).splitlines())]


def calibrated(model):
    count = len(model.labels)
    calibration = Calibration(np.float32([7, 0]), np.full(count, 0.125, np.float32), np.zeros(count, np.float32), False)
    return embedgpu.Model(replace(model.predictor.model, calibration=calibration))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_keeps_its_scores_and_is_stored_exactly(kind, device):
    model = trained(kind)
    small = embedgpu.quantize(model, device=device)
    np.testing.assert_allclose(scores(small, device), scores(model), atol=0.04 * np.abs(scores(model)).max())
    assert small.is_quantized and small.words == model.words and small.labels == model.labels
    assert size_of(small) < (size_of(model) / 20 if "few rows" not in kind else 20_000)
    small.save("m.safetensors")
    for copy in (
        embedgpu.load("m.safetensors"),
        embedgpu.load("m.safetensors", mmap=True),
        pickle.loads(pickle.dumps(small)),
    ):
        assert copy.is_quantized
        np.testing.assert_array_equal(scores(copy), scores(small))
    assert small.explain(QUERIES[0])[0][0].startswith(("w1", "1"))
    assert (
        small.evaluate("test.txt", k=1, device=device).precision_at_k
        > model.evaluate("test.txt", k=1).precision_at_k - 0.02
    )


def touched_buckets(model, start):
    first = len(model.words) + len(model.labels)
    return np.flatnonzero((model.lhs_table != start.lhs_table).any(axis=1)[first:]).tolist()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("tuned", {}), ("tuned", {"init_rand_sd": 0.1, "lr": 0.01}), ("idf", {}), ("two tables", {}), ("supervised", {})],
)
def test_it_keeps_just_the_buckets_that_training_changed(kind, changes):
    model = trained(kind, **changes)
    model.save("m.safetensors")
    touched = touched_buckets(model, trained(kind, epoch=0, **changes))
    assert buckets_in(embedgpu.quantize(embedgpu.load("m.safetensors"))) == touched and 100 < len(touched) < 3000


def test_a_kept_word_makes_up_for_its_dropped_and_coarse_ngrams():
    model = embedgpu.train(varied_lines(), **TUNED)
    small = embedgpu.quantize(model, cutoff=600, dsub=4)
    before, after = model.word_vectors(small.words), small.word_vectors(small.words)
    assert np.median(np.linalg.norm(after - before, axis=1) / np.linalg.norm(before, axis=1)) < 0.06


def test_six_digits_are_enough_to_know_an_untouched_row():
    settings = RUN | {"ngrams": 2, "bucket": 5000, "init_rand_sd": 0.1}
    model = embedgpu.train("train.txt", model="m", **settings)
    assert buckets_in(embedgpu.quantize(embedgpu.load("m"))) == buckets_in(embedgpu.quantize(model))


@pytest.mark.parametrize("kind", ["tuned", "supervised"])
def test_untouched_rows_are_found_when_the_seed_no_longer_tells_them(kind):
    model = KINDS[kind][0](["new words __label__0"], init_model=trained(kind), grow_dictionary=True, seed=5, epoch=1)
    small = embedgpu.quantize(model)
    assert len(small.lhs_table) < 3000
    np.testing.assert_allclose(scores(small), scores(model), atol=0.04)


def test_short_rows_stay_if_nothing_stands_out_from_them():
    model = embedgpu.train("train.txt", **TUNED | {"bucket": 20, "init_rand_sd": 0.1, "lr": 0.01})
    assert len(embedgpu.quantize(model).lhs_table) == len(model.lhs_table)


@pytest.mark.parametrize("dim", [8, 40])
def test_fasttext_divides_by_as_many_rows_as_before(dim):
    """With short codes, the file repeats the blank row, and otherwise it lists every bucket."""
    peer = pytest.importorskip("fasttext", reason="the extra `peers` is not installed")
    model = trained("supervised", dim=dim)
    small = embedgpu.quantize(model)
    assert size_of(small, "m.ftz") < 1.15 * min(8, dim // 2 + 1) * 20_000 + 2000 * dim
    theirs = [peer.load_model("m.ftz").get_sentence_vector(text) for text in QUERIES]
    np.testing.assert_allclose(theirs, small.embed(QUERIES), atol=1e-5)
    np.testing.assert_allclose(theirs, model.embed(QUERIES), atol=0.05 * np.abs(theirs).max())


@pytest.mark.parametrize("dim", [8, 40])
def test_a_blank_row_survives_fasttexts_format(dim):
    small = embedgpu.quantize(trained("supervised", dim=dim))
    small.save("m.ftz")
    np.testing.assert_array_equal(embedgpu.load("m.ftz").embed(QUERIES), small.embed(QUERIES))


def test_fasttexts_own_calls_keep_every_row(cli):
    model = trained("supervised", output="m")
    cli("quantize -output m")
    module = embedgpu.fasttext.load_model("m.bin")
    module.quantize()
    assert len(embedgpu.load("m.ftz").lhs_table) == len(module.f.model.lhs_table) == len(model.lhs_table)


@pytest.mark.parametrize(
    ("kind", "name"), [("tuned", "m.safetensors"), ("dot", "m.safetensors"), ("supervised", "m.ftz")]
)
def test_a_foreign_script_gets_no_label_and_a_pruned_one_still_does(kind, name, device):
    lines = [*varied_lines(600), "редкое " + "w0_1 " * 300 + "__label__0"]
    model = KINDS[kind][0](lines, **KINDS[kind][1] | {"bucket": 400})
    embedgpu.quantize(model, cutoff=400).save(name)
    small, texts = (
        embedgpu.load(name),
        ["w1_1", "совершенно другие слова здесь", "完全に異なる文字で書かれた文章", "ελληνικά γράμματα"],
    )
    assert "редкое" not in small.words
    assert small.predict(texts, device=device).known.tolist() == [True, True, False, False]


@pytest.mark.parametrize("share_emb", [True, False])
def test_labels_as_inputs_are_coded(share_emb, device):
    generator = np.random.default_rng(0)
    histories = [(20 * (user % 50) + generator.choice(20, 6, replace=False)).tolist() for user in range(3000)]
    model = embedgpu.train(labels=histories, train_mode=1, share_emb=share_emb, **RUN | {"dim": 32})
    small, coarse = embedgpu.quantize(model, device=device), embedgpu.quantize(model, dsub=8)
    assert size_of(coarse) < size_of(small) < size_of(model) / 2
    asked = {"texts": None, "labels": histories[:5]}
    np.testing.assert_allclose(scores(small, device, **asked), scores(model, **asked), atol=0.08)
    assert size_of(embedgpu.quantize(model, size=size_of(small) - 5000)) <= size_of(small) - 5000


@pytest.mark.parametrize("share_emb", [True, False])
def test_documents_keep_the_untrained_rows_that_match_them(share_emb):
    lines = topic_lines(300, 0, documents=2).splitlines()
    settings = SPELLED | {"dim": 64, "bucket": 1000, "file_format": "labelDoc", "idf": True, "epoch": 1}
    small = embedgpu.quantize(embedgpu.train(lines, share_emb=share_emb, **settings))
    small.index(["woodpecker", "stopwatch", "swordfish"]).save("documents.index")
    small.save("m.safetensors")
    found = embedgpu.load("m.safetensors").predict(["woodpeckers", "swordfishes"], k=1, candidates="documents.index")
    assert found.labels[:, 0].tolist() == ["woodpecker", "swordfish"]


def test_a_model_of_documents_keeps_a_word_however_low_the_cutoff():
    model = embedgpu.train(topic_lines(200, 0, documents=2).splitlines(), file_format="labelDoc", **SPELLED)
    embedgpu.quantize(model, cutoff=1).save("m.safetensors")
    assert len(embedgpu.load("m.safetensors").words) == 1


@pytest.mark.parametrize("kind", ["tuned", "dot", "two tables", "supervised", "supervised with a tokenizer"])
@pytest.mark.parametrize("size", [30_000, 80_000])
def test_a_size_is_kept_and_nearly_used(kind, size):
    model = calibrated(KINDS[kind][0](varied_lines(), **KINDS[kind][1] | {"epoch": 5}))
    small = embedgpu.quantize(model, size=size)
    assert 0.85 * size < size_of(small, "m.ftz" if kind == "supervised" else "m.safetensors") <= size
    assert small.evaluate("test.txt", k=1).precision_at_k > model.evaluate("test.txt", k=1).precision_at_k - 0.03
    with pytest.raises(embedgpu.ResourceError, match="bytes or more"):
        embedgpu.quantize(model, size="2k")
    with pytest.raises(embedgpu.ResourceError, match="larger size"):
        embedgpu.quantize(model, size=size, cutoff=0)


def test_the_usual_size_yields_where_it_would_cost_too_much(monkeypatch):
    model = embedgpu.train(varied_lines(), **TUNED)
    whole = size_of(embedgpu.quantize(model))
    monkeypatch.setattr(budget, "USUAL_SIZE", whole // 2)
    assert size_of(embedgpu.quantize(model)) <= whole // 2
    assert size_of(embedgpu.quantize(model, dsub=2)) == whole
    monkeypatch.setattr(budget, "USUAL_SIZE", 5000)
    small = embedgpu.quantize(model)
    assert 5000 < size_of(small) < whole
    np.testing.assert_allclose(scores(small), scores(model), atol=0.1)


@pytest.mark.parametrize(
    "changes", [{}, {"idf": True}, {"log_counts": True}, {"share_emb": False}, {"similarity": "dot"}], ids=str
)
def test_retraining_recovers_what_pruning_lost(changes):
    lines = [f"topic{i % 40} noise{i % 7} __label__{i % 40}" for i in range(2000)]
    settings = RUN | {"ngrams": 2, "bucket": 5000, "loss": "fullSoftmax", "lr": 0.001, "init_rand_sd": 0.1, "epoch": 1}
    model = embedgpu.train(lines, **settings | changes)
    pruned = embedgpu.quantize(model, cutoff=300)
    retrained = embedgpu.quantize(model, lines, cutoff=300, retrain=True, epoch=10, lr=0.1)
    before, after = (each.evaluate(lines, k=1).precision_at_k for each in (pruned, retrained))
    assert after > 0.95 and before < 0.8 and len(retrained.lhs_table) == 300 + 40


def test_a_calibration_is_kept_only_while_it_holds(caplog):
    model = calibrated(trained("tuned"))
    embedgpu.quantize(model).save("m.safetensors")
    assert embedgpu.load("m.safetensors").predictor.model.calibration.factors.tolist() == [7, 0]
    assert "no calibration" not in caplog.text
    for keywords in ({"cutoff": 2}, {"cutoff": 500, "retrain": True}):
        caplog.clear()
        assert embedgpu.quantize(model, "train.txt", **keywords).predictor.model.calibration is None
        assert "no calibration" in caplog.text


def test_the_command_takes_a_model_of_train(cli):
    trained("tuned", model="m.safetensors")
    trained("few rows", model="plain")
    assert "Wrote m.quantized.safetensors" in cli("quantize m.safetensors").err
    cli("quantize m.safetensors -output small.safetensors -size 20k")
    cli("quantize -output plain")
    assert Path("small.safetensors").stat().st_size <= 20_000
    for name in ("m.quantized.safetensors", "small.safetensors", "plain.quantized.safetensors"):
        assert b"safetensors, quantised" in cli("info", name).out
        assert embedgpu.load(name).evaluate("test.txt", k=1).precision_at_k > 0.9
    cli("export plain.quantized.safetensors plain.tsv")
    np.testing.assert_allclose(scores(embedgpu.load("plain.tsv")), scores(embedgpu.load("plain")), atol=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize", "MODEL or -output must be given"),
        ("quantize m -output m", "'m'"),
        ("quantize m -output m.bin", "cannot hold a quantised model"),
        ("quantize m -output m.ftz", "cannot hold the starspace objective"),
        ("quantize m -output m2.tsv", "cannot hold a quantised model"),
        ("quantize m -qout", "256 labels"),
        ("quantize m -cutoff 9 -retrain", "needs the training data"),
        ("export small.safetensors out -format starspace", "cannot hold a quantised model"),
        ("train -trainFile train.txt -initModel small.safetensors -model n", "trained further"),
        ("tune -trainFile train.txt -model n.bin -modelSize 1M", "cannot hold a quantised model"),
        ("tune -trainFile train.txt -model n -modelSize 1M -basedoc test.txt", "ranks its labels"),
    ],
)
def test_the_commands_name_mistakes(cli, line, message):
    embedgpu.quantize(trained("few rows", model="m")).save("small.safetensors")
    assert message in cli(line, expect=1).err
    assert not embedgpu.load("m").is_quantized


@pytest.mark.parametrize("fixed", [{}, {"objective": "supervised", "tokenizer": "words"}], ids=str)
def test_tune_makes_any_classifier_of_a_size(fixed):
    model = embedgpu.tune(varied_lines(), model_size="60k", trials=1, device="cpu", **fixed)
    assert model.is_quantized and size_of(model) <= 60_000 and model.tuning.score > 0.9
    assert model.settings["tokenizer"] == "words" and "size='60000'" in model.tuning.command


def test_the_command_tune_takes_a_size(cli):
    printed = cli("tune -trainFile train.txt -model m.safetensors -modelSize 40k -trials 1").out
    assert b"&& embedgpu quantize m.safetensors -size 40000" in printed
    assert embedgpu.load("m.safetensors").is_quantized and Path("m.safetensors").stat().st_size <= 40_000


def test_a_file_of_version_2_opens():
    model = embedgpu.load(FIXTURE)
    assert model.is_quantized and model.evaluate("test.txt", k=1).precision_at_k > 0.9
    assert model.predict(["w1_1", "ελληνικά"]).known.tolist() == [True, False]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_damage_is_refused_or_without_checksums_harmless(has_checksums):
    whole = FIXTURE.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    if not has_checksums:
        whole = whole.replace(b'"checksums"', b'"something"')
    generator, refused = np.random.default_rng(0), 0
    places = [*generator.choice(header - 64, 300), *generator.integers(header, len(whole), 100)]
    for place in places:
        Path("m").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            embedgpu.load("m").predict(QUERIES)
        except embedgpu.EmbedGPUError:
            refused += 1
    assert refused == len(places) if has_checksums else refused > 150
