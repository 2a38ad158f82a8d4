"""A model that is saved loads with the same answers, or is refused. Once loaded, it does not depend on its file."""

import json
import pickle
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from helpers import topic_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import embedgpu
from embedgpu import fasttext
from embedgpu.config.settings import FastTextSettings, Settings
from embedgpu.config.specs import specs_of
from embedgpu.formats import contents

VERSION_2 = Path(__file__).parents[1] / "fixtures" / "v2"
SMALL = {"dim": 4, "thread": 1, "device": "cpu"}
TEXTS = ["Good fine, good", "bad awful #bad", "so-so __label__x </s> 12"]
QUERIES = [*TEXTS, "good bad", "GOOD!", "awfully", ""]
LABELS = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3, unique=True),
    st.lists(st.text("a1 \t\né_#", min_size=1, max_size=4).filter(str.strip), min_size=3, max_size=3, unique=True),
    st.just(["__label__a", "a", "7"]),
)
IN_BOTH = {"maxn": st.just(3), "tokenizer": st.just("words"), "label": st.just("#"), "seed": st.integers(0, 2**64 - 1)}
OF_TRAIN = st.fixed_dictionaries(
    {},
    optional=IN_BOTH
    | dict.fromkeys(("idf", "log_counts", "normalize_text"), st.just(True))
    | {"ngrams": st.just(2), "share_emb": st.just(False), "similarity": st.just("dot"), "loss": st.just("fullSoftmax")},
)
OF_SUPERVISED = st.fixed_dictionaries(
    {}, optional=IN_BOTH | {"word_ngrams": st.just(2), "loss": st.sampled_from(["hs", "ova", "ns"])}
)


@st.composite
def models(draw):
    data = {"data": TEXTS * 20, "labels": draw(LABELS) * 20, "bucket": 300, **SMALL}
    if draw(st.booleans()):
        return embedgpu.train(**data, **draw(OF_TRAIN))
    model = embedgpu.supervised(**data, lr=0.5, **draw(OF_SUPERVISED))
    return embedgpu.quantize(model) if len(model.lhs_table) > 300 and draw(st.booleans()) else model


def assert_same_answers(loaded, model, tolerance):
    assert (loaded.labels, loaded.words, loaded.settings) == (model.labels, model.words, model.settings)
    assert list(map(type, loaded.labels)) == list(map(type, model.labels))
    np.testing.assert_allclose(loaded.embed(QUERIES), model.embed(QUERIES), atol=tolerance, rtol=tolerance)
    before, after = (each.predict(QUERIES, k=3) for each in (model, loaded))
    np.testing.assert_allclose(after.scores, before.scores, atol=tolerance, rtol=tolerance)
    assert tolerance or after.labels.tolist() == before.labels.tolist()


@settings(max_examples=40)
@given(models())
def test_a_saved_model_loads_with_the_same_answers_and_labels_or_is_refused(model):
    assert_same_answers(pickle.loads(pickle.dumps(model)), model, 0)
    for path in map(Path, ("m", "m.safetensors", "m.bin", "m.ftz")):
        path.unlink(missing_ok=True)
        try:
            model.save(path)
        except embedgpu.SettingsError:
            assert path.suffix in (".bin", ".ftz") and not path.exists()
            continue
        head = path.read_bytes()[:9]
        assert path.suffix not in (".bin", ".ftz") or not head.endswith(b"\0{")
        for mmap in (False, True):
            assert_same_answers(embedgpu.load(path, mmap=mmap), model, 1e-4 if head == b"STARSPACE" else 0)


@pytest.mark.parametrize("labels", [[7, -1], ["pos", "not pos"]])
def test_the_real_fasttext_loads_a_file_that_keeps_the_labels(labels):
    peer = pytest.importorskip("fasttext", reason="the extra `peers` is not installed")
    model = embedgpu.supervised(TEXTS[:2] * 50, labels=labels * 50, word_ngrams=2, bucket=300, lr=1, **SMALL)
    for path, saved in (("m.bin", model), ("m.ftz", embedgpu.quantize(model))):
        saved.save(path)
        assert embedgpu.load(path).predict(["Good", "bad"], k=1).labels[:, 0].tolist() == labels
        query = "bad __label__7 fine,\n", 1, 0.0, "strict"
        ours, theirs = (module.load_model(path).f.predict(*query) for module in (fasttext, peer))
        assert ours == [(pytest.approx(theirs[0][0], abs=1e-5), theirs[0][1])] and theirs[0][1].startswith("__label__")
        fasttext.load_model(path).save_model("again")
        assert set(embedgpu.load("again").labels) == set(labels)


def test_a_bin_keeps_the_prefix_and_the_history_and_ignores_what_others_append():
    model = embedgpu.supervised(["good #a", "bad #b"] * 9, label="#", output="m", **SMALL)
    loaded, whole = embedgpu.load("m.bin"), Path("m.bin").read_bytes()
    assert (loaded.settings["label"], loaded.history) == ("#", model.history)
    bare = whole[: whole.rindex(b"\nembedgpu {")]
    Path("m.bin").write_bytes(bare + b"signed by another program")
    assert embedgpu.load("m.bin").labels == model.labels
    Path("m.bin").write_bytes(bare[:-4].ljust(len(whole), b"\0"))
    with pytest.raises(embedgpu.ModelFileError, match="filled with zeros"):
        embedgpu.load("m.bin")
    for size in range(len(bare) + 2, len(whole)):
        Path("m.bin").write_bytes(whole[:size])
        with pytest.raises(embedgpu.ModelFileError, match="cut short"):
            embedgpu.load("m.bin")


@pytest.mark.parametrize("name", ["m", "m.bin"])
def test_a_trailers_checksum_is_the_crc_32_of_all_before_it(name):
    train = embedgpu.train if name == "m" else embedgpu.supervised
    train(TEXTS, labels=[1, 2, 3], maxn=0 if name == "m" else 3, bucket=600_000, **SMALL).save(name)
    before, _, digits = Path(name).read_bytes().rpartition(b'"checksum": ')
    assert digits == b'"%08x"}\n' % zlib.crc32(before)
    assert embedgpu.load(name, thread=2).labels == (1, 2, 3)


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.bin", "m.index"])
def test_writing_into_a_file_does_not_change_what_was_loaded(name):
    model = (embedgpu.train if name == "m" else embedgpu.supervised)(TEXTS * 9, labels=[1, 2, 3] * 9, **SMALL)
    (model.index(TEXTS) if name == "m.index" else model).save(name)
    loaded, index = (model, model.index(name)) if name == "m.index" else (embedgpu.load(name), None)
    before = loaded.predict(TEXTS, candidates=index)
    Path(name).write_bytes(bytes(Path(name).stat().st_size))
    after = loaded.predict(TEXTS, candidates=index)
    assert (after.scores.tolist(), after.labels.tolist()) == (before.scores.tolist(), before.labels.tolist())


def test_writing_into_a_corpus_does_not_change_a_run_and_ends_one_that_maps_it(cli, topics):
    cli("prepare -trainFile train.txt -output whole")

    def train(callback, **more):
        shutil.copyfile("whole", "corpus")
        return embedgpu.train("corpus", callback=callback, **SMALL, **more).lhs_table

    def overwrite(model, epoch):
        with Path("corpus").open("r+b") as file:
            file.seek(-1, 2)
            file.write(bytes(2))

    def empty(model, epoch):
        Path("corpus").write_bytes(b"")

    np.testing.assert_array_equal(train(empty), train(lambda model, epoch: None))
    with pytest.raises(embedgpu.DataError, match="changed while it was in use"):
        train(overwrite, mmap=True, model="m")
    assert not Path("m").exists()


@pytest.mark.parametrize("objective", ["supervised", "skipgram"])
@pytest.mark.parametrize("word", ["a", "ab", "abc", "abcd"])
def test_a_bin_is_read_with_aligned_rows_whatever_its_dictionary(objective, word):
    line = f"{word} z" + (" __label__y" if objective == "supervised" else "")
    model = getattr(embedgpu, objective)([line] * 9, bucket=9, output="m", **SMALL)
    loaded = embedgpu.load("m.bin")
    assert loaded.predictor.model.tables.region("words").flags.aligned and loaded.rhs_table.flags.aligned
    np.testing.assert_array_equal(loaded.lhs_table, model.lhs_table)
    np.testing.assert_array_equal(loaded.rhs_table, model.rhs_table)


@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.bin", "model.ftz"])
def test_files_of_format_version_2_open(name):
    model, recorded = embedgpu.load(VERSION_2 / name), json.loads((VERSION_2 / "answers.json").read_text())[name]
    found = model.predict(TEXTS, k=1)
    assert found.labels[:, 0].tolist() == recorded["labels"] == [7, 8, 9]
    np.testing.assert_allclose(found.scores[:, 0], recorded["scores"], atol=1e-5)
    assert model.settings.items() >= recorded["settings"].items()


def test_a_corpus_and_a_checkpoint_of_format_version_2_open():
    shutil.copyfile(VERSION_2 / "checkpoint", "checkpoint")
    resumed = embedgpu.train(VERSION_2 / "corpus", checkpoint="checkpoint", resume=True, **SMALL)
    assert resumed.labels == ("__label__a", "__label__b")
    np.testing.assert_array_equal(resumed.lhs_table, embedgpu.load("checkpoint").lhs_table)


def test_a_new_stored_setting_or_choice_needs_a_new_format_version():
    """Once a version is released, raise `FORMAT_VERSION` and record the new one's settings, and leave these."""
    recorded = json.loads((VERSION_2.with_name(f"v{contents.FORMAT_VERSION}") / "settings.json").read_text())
    for kind in (Settings, FastTextSettings):
        specs = {name: specs_of(kind)[name] for name in kind().stored()}
        choices = {
            name: it.constraint.text if it.kind == "text" and it.constraint else it.kind for name, it in specs.items()
        }
        assert choices == recorded[kind.__name__]


def test_every_format_says_upgrade_to_a_later_version():
    model = embedgpu.load(VERSION_2 / "model")
    model.index(TEXTS).save("index")
    resume = {"data": VERSION_2 / "corpus", "checkpoint": "later", "resume": True, **SMALL}
    readers = [
        (VERSION_2 / name, 2, embedgpu.load) for name in ("model", "model.safetensors", "model.bin", "model.ftz")
    ]
    readers += [(VERSION_2 / "corpus", 2, embedgpu.train), (Path("index"), 1, model.index)]
    readers += [(VERSION_2 / "checkpoint", version, lambda path: embedgpu.train(**resume)) for version in (1, 2)]
    Path("pickle").write_bytes(pickle.dumps(model))
    readers += [(Path("pickle"), 2, lambda path: pickle.loads(Path(path).read_bytes()))]
    for path, version, read in readers:
        Path("later").write_bytes(re.sub(rb'(version\\?": )%d' % version, rb"\g<1>9", path.read_bytes()))
        with pytest.raises(embedgpu.EmbedGPUError, match=r"version 9, from a later embedgpu\. Upgrade"):
            read("later")
    whole = (VERSION_2 / "model.bin").read_bytes()
    Path("later").write_bytes(whole[:4] + struct.pack("<i", 13) + whole[8:])
    with pytest.raises(embedgpu.ModelFileError, match=r"version 13.*Upgrade"):
        embedgpu.load("later")


def test_no_file_or_pickle_holds_a_path(cli):
    folder = Path("secret-client").absolute()
    folder.mkdir()
    (text := folder / "train.txt").write_text(topic_lines(300, 0))
    (vectors := folder / "start.vec").write_text("1 4\nstop0 1 2 3 4\n")
    (rules := folder / "rules.tsv").write_text("41\t61\n")
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_prefix=folder / "pieces", vocab_size=30, normalization_rule_tsv=rules, minloglevel=2
    )
    pieces = folder / "pieces.model"
    assert pieces.read_bytes().count(b"secret-client") >= 2
    cli(f"prepare -trainFile {text} -spmModel {pieces} -output corpus")
    model = embedgpu.train(text, spm_model=pieces, validation_file=text, checkpoint="checkpoint", model="m", **SMALL)
    np.testing.assert_array_equal(embedgpu.load("m").embed(["w1_1 A"]), model.embed(["w1_1 A"]))
    model.index(text).save("index")
    embedgpu.supervised(text, pretrained_vectors=vectors, output="classifier", **SMALL)
    module = fasttext.train_supervised(str(text), pretrainedVectors=str(vectors), verbose=0, **SMALL)
    assert module.pretrainedVectors == str(vectors)
    Path("pickle").write_bytes(pickle.dumps([model, module]))
    assert not [path for path in Path().iterdir() if path.is_file() and b"secret-client" in path.read_bytes()]


def test_a_stored_calibration_gives_its_recorded_probabilities():
    recorded = json.loads((VERSION_2 / "calibrated.json").read_text())
    found = embedgpu.load(VERSION_2 / "calibrated.safetensors").predict_proba(recorded["texts"])
    np.testing.assert_allclose(found, recorded["probabilities"], atol=1e-4)
