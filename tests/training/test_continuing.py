"""Every setting that made a model what it is holds when its training goes on, unless it is given."""

from pathlib import Path

import numpy as np
import pytest

import embedgpu
from embedgpu import starwrap
from embedgpu.sklearn import StarSpaceClassifier

pytestmark = pytest.mark.usefixtures("topics")
SMALL = {"dim": 8, "epoch": 2, "thread": 1}
SOFTMAX = {"loss": "fullSoftmax", "temperature": 0.2, "dropout_lhs": 0.5, "lr": 0.03, "every_item": True, "seed": 3}
RUNS = [
    SOFTMAX,
    {"loss": "softmax", "popularity": True, "idf": True, "init_rand_sd": 1e-6, "term_lr": 1e-4},
    {"margin": 0.4, "adagrad": False, "norm": 2, "dropout_rhs": 0.1, "train_word": True, "ws": 2, "word_weight": 0.2},
]


@pytest.mark.parametrize("chosen", RUNS, ids=range(len(RUNS)))
def test_train_goes_on_as_it_began_through_every_interface(cli, chosen):
    first = embedgpu.train("train.txt", model="first", **SMALL, **chosen)
    first.save("first.safetensors")
    assert "no effect" not in cli("train -trainFile test.txt -initModel first -model again").err
    arguments = starwrap.args()
    arguments.trainFile = "test.txt"
    space = starwrap.starSpace(arguments)
    space.initFromSavedModel("first")
    space.train()
    space.saveModel("wrapped")
    later = [embedgpu.train("test.txt", init_model=start) for start in (first, "first.safetensors")]
    for model in (*later, embedgpu.load("again"), embedgpu.load("wrapped")):
        assert model.settings == first.settings


def test_an_estimator_goes_on_as_its_starting_model_began():
    texts, classes = ["good fine", "bad awful"] * 20, [0, 1] * 20
    first = StarSpaceClassifier(**SMALL, **SOFTMAX).fit(texts, classes).model_
    assert StarSpaceClassifier(init_model=first).fit(texts, classes).model_.settings == first.settings


def test_what_is_given_wins_and_takes_away_what_it_makes_idle(caplog):
    first = embedgpu.train("train.txt", **SMALL, **SOFTMAX)
    again = embedgpu.train("train.txt", init_model=first, loss="hinge", dropout_lhs=0)
    assert again.settings == first.settings | {"loss": "hinge", "dropout_lhs": 0, "temperature": 0}
    assert "no effect" not in caplog.text


def test_rare_features_keep_their_longer_steps():
    first = embedgpu.train("train.txt", idf=True, **SMALL)
    row = first.words.index("stop0")

    def step(**given):
        again = embedgpu.train("train.txt", init_model=first, margin=1, thread=1, **given)
        return np.linalg.norm(again.lhs_table[row] - first.lhs_table[row])

    assert step() < step(idf=False) / 2  # The commonest word's are the shortest.


def test_a_classifier_goes_on_at_its_own_rate_unless_its_file_has_none(cli):
    first = embedgpu.supervised("train.txt", output="first", lr=0.7, loss="ova", seed=5, **SMALL)
    cli("supervised -input test.txt -initModel first.bin -output again")
    assert embedgpu.load("again.bin").settings == first.settings
    assert embedgpu.supervised("test.txt", init_model=first, lr=0.1).settings == first.settings | {"lr": 0.1}
    with Path("first.bin").open("r+b") as file:
        file.truncate(file.read().rindex(b"\nembedgpu {"))
    for start in ("first.bin", embedgpu.load("first.bin")):
        assert embedgpu.supervised("test.txt", init_model=start).settings["lr"] == 0.1


def test_the_test_command_shows_the_models_own_arguments(cli):
    embedgpu.train("train.txt", model="m", **SMALL, **SOFTMAX)
    loaded = cli("test -testFile test.txt -model m").out.partition(b"Loaded model args")[2]
    assert all(line in loaded for line in (b"lr: 0.03\n", b"loss: fullSoftmax\n", b"dropoutLHS: 0.5\n"))


@pytest.mark.parametrize("more", [{"ngrams": 2, "bucket": 9}, {"share_emb": False}, {"maxn": 3, "bucket": 9}], ids=str)
def test_only_training_may_ask_a_text_model_for_rows_that_it_lacks(more):
    embedgpu.train("train.txt", model="m", **SMALL)
    with pytest.raises(embedgpu.SettingsError, match=r"'m.tsv' lacks the (n-gram rows|right-hand table)"):
        embedgpu.load("m.tsv", **more)
    again = embedgpu.train("train.txt", init_model="m.tsv", **SMALL, **more)
    assert again.settings.items() >= more.items()


def test_no_interface_answers_from_rows_that_a_text_model_lacks(cli):
    embedgpu.train("train.txt", model="m", ngrams=2, bucket=9, **SMALL)
    assert "lacks the n-gram rows" in cli("test -testFile test.txt -model m.tsv -ngrams 2", expect=1).err
    arguments = starwrap.args()
    arguments.ngrams, arguments.bucket = 2, 9
    space = starwrap.starSpace(arguments)
    with pytest.raises(embedgpu.SettingsError, match="lacks the n-gram rows"):
        space.initFromTsv("m.tsv")
    space.initFromSavedModel("m")
    space.initFromTsv("m.tsv")
    arguments.trainFile, arguments.isTrain = "train.txt", True
    space = starwrap.starSpace(arguments)
    space.initFromTsv("m.tsv")
    space.train()


OLD = {"data": ["good fine", "bad awful"] * 30, "labels": [0, 1] * 30}
NEW = {"data": ["good fine", "bad awful", "so so"] * 30, "labels": [0, 1, 2] * 30}


@pytest.mark.parametrize("trainer", [embedgpu.train, embedgpu.supervised])
def test_a_new_class_is_learned_unless_that_is_declined(trainer):
    first = trainer(**OLD, dim=8, lr=0.3, thread=1)
    assert trainer(**NEW, init_model=first, thread=1).predict(NEW["data"][:3], k=1).labels.tolist() == [[0], [1], [2]]
    assert trainer(**NEW, init_model=first, grow_dictionary=False).labels == first.labels
    assert trainer(["good new", "bad new"], labels=[0, 1], init_model=first).words == first.words


def test_an_estimator_learns_the_classes_that_its_starting_model_lacks():
    first = embedgpu.train(**OLD, dim=8, lr=0.3, thread=1)
    estimator = StarSpaceClassifier(init_model=first, thread=1).fit(NEW["data"], NEW["labels"])
    assert estimator.predict(NEW["data"][:3]).tolist() == [0, 1, 2]


def test_only_starspaces_command_ignores_a_new_label(cli):
    Path("more.txt").write_text(Path("train.txt").read_text() + "fresh __label__new\n" * 9)
    embedgpu.train("train.txt", model="first", **SMALL)
    embedgpu.supervised("train.txt", output="first", **SMALL)
    assert "new, and ignored" in cli("train -trainFile more.txt -initModel first -model frozen").err
    cli("supervised -input more.txt -initModel first.bin -output again")
    tuned = embedgpu.tune("more.txt", init_model="first", trials=1, model="tuned", **SMALL)
    cli(tuned.tuning.command.removeprefix("embedgpu "))
    has_it = ["__label__new" in embedgpu.load(name).labels for name in ("frozen", "again.bin", "tuned")]
    assert has_it == [False, True, True] and "__label__new" in tuned.labels


def test_a_tree_cannot_take_a_new_label():
    first = embedgpu.supervised(**OLD, loss="hs", **SMALL)
    with pytest.raises(embedgpu.SettingsError, match="-growDictionary 0"):
        embedgpu.supervised(**NEW, init_model=first)
    assert embedgpu.supervised(**NEW, init_model=first, grow_dictionary=False).labels == first.labels
