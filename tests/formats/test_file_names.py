"""A file is what its name says, and one that would not work is not written."""

from pathlib import Path

import pytest

import embedgpu
from embedgpu import fasttext, starwrap

pytestmark = pytest.mark.usefixtures("topics")
SMALL = {"dim": 4, "epoch": 1, "bucket": 300, "thread": 1}
TRAIN = "train -trainFile train.txt -dim 4 -epoch 1"
SUPERVISED = "supervised -input train.txt -output m -dim 4 -epoch 1"


def written():
    return {path.name for path in Path().iterdir()} - {"train.txt", "test.txt"}


@pytest.mark.parametrize("name", ["m.onnx", "m.NPY", "m.parquet", "m.pkl", "m.txt", "m.vec.gz", "m.ftz"])
def test_an_ending_of_another_format_is_refused_before_any_work(cli, name):
    model = embedgpu.train("train.txt", **SMALL)
    for save in (model.save, model.index(["w1_1"]).save):
        with pytest.raises(embedgpu.SettingsError, match=name):
            save(name)
    for command in (f"{TRAIN} -model", f"{TRAIN} -model m -checkpoint", "prepare -trainFile train.txt -output"):
        result = cli(f"{command} {name}", expect=1)
        assert name in result.err and b"examples loaded" not in result.out
    assert not written()


def test_a_named_format_must_fit_the_ending():
    model = embedgpu.train("train.txt", **SMALL)
    for name, kind in (("m.bin", "safetensors"), ("m.safetensors", "tsv"), ("m.tsv", "vec"), ("m.npy", "word2vec")):
        with pytest.raises(embedgpu.SettingsError, match="does not stand for"):
            model.save(name, format=kind)
    for name, kind in (("m.txt", "vec"), ("m.bin", "word2vec"), ("m.v2", "safetensors"), ("m.model", "auto")):
        model.save(name, format=kind)
        assert embedgpu.load(name).words == model.words


@pytest.mark.parametrize("more", [{"tokenizer": "words"}, {"maxn": 3}, {"ngrams": 2}, {"share_emb": False}], ids=str)
@pytest.mark.parametrize("kind", ["tsv", "vec"])
def test_text_that_would_not_answer_as_the_model_is_written_only_as_vectors(more, kind):
    model = embedgpu.train("train.txt", **SMALL, **more)
    with pytest.raises(embedgpu.SettingsError, match=f"would leave out .* format='{kind}'"):
        model.save(f"m.{kind}")
    assert not written()
    model.save(f"m.{kind}", format=kind)
    assert embedgpu.load(f"m.{kind}").words == model.words


@pytest.mark.parametrize(
    ("command", "names"),
    [
        (f"{TRAIN} -model m -ngrams 2 -bucket 9 -shareEmb 0 -similarity dot", "m m.tsv"),
        (f"{TRAIN} -model m.bin -loss fullSoftmax", "m.bin m.bin.tsv"),
        (f"{TRAIN} -model m -loss fullSoftmax -ngrams 2 -bucket 9", "m"),
        (f"{TRAIN} -model m -loss fullSoftmax -similarity dot", "m"),
        (f"{TRAIN} -model m -tokenizer words", "m"),
        (f"{TRAIN} -model m -logCounts 1", "m"),
        (f"{TRAIN} -model m -ngrams 2 -bucket 9 -intercept 3", "m"),
        (f"{TRAIN} -model m -trainMode 5 -maxn 3 -bucket 9", "m m.tsv"),
        (f"{SUPERVISED} -wordNgrams 2 -maxn 3 -bucket 9", "m.bin m.vec"),
        (f"{SUPERVISED} -tokenizer words", "m.safetensors"),
        ("skipgram -input train.txt -output m -dim 4 -bucket 9 -tokenizer words", "m.safetensors m.vec"),
    ],
)
def test_the_files_of_a_run(cli, command, names):
    cli(command)
    assert written() == set(names.split())


def test_a_name_that_cannot_hold_the_model_is_refused_before_training(cli):
    cli(f"{TRAIN} -model start -tokenizer words")
    for flags in ("-model m.bin -tokenizer words", "-model m.bin -initModel start", "-model m.tsv -shareEmb 0"):
        result = cli(f"{TRAIN} {flags}", expect=1)
        assert "End its name in .safetensors" in result.err and b"Training epoch" not in result.out
    assert written() == {"start"}


def test_an_earlier_file_does_not_pass_for_the_new_models(cli):
    cli(SUPERVISED)
    assert (
        "'m.bin' cannot hold this model, and the earlier one was removed" in cli(f"{SUPERVISED} -tokenizer words").err
    )
    cli(f"{TRAIN} -model s")
    cli(f"{TRAIN} -model s -tokenizer words")
    assert written() == {"m.safetensors", "s"}


@pytest.mark.parametrize("name", ["m.bin", "m.tsv"])
def test_a_search_tries_only_what_fits_the_name(cli, name):
    Path("train.txt").write_text(Path("train.txt").read_text().replace("stop", "Stop, "))
    cli(f"tune -trainFile train.txt -model {name} -trials 1 -dim 8 -bucket 3000 -epoch 9")
    assert Path(name).read_bytes().startswith(b"STARSPACE") == (name == "m.bin")
    assert embedgpu.load(name).evaluate("train.txt").hit_at_1 > 0.8


def test_quantize_follows_a_classifier_with_a_tokenizer(cli):
    cli(f"{SUPERVISED} -tokenizer words -wordNgrams 2 -bucket 300")
    cli("quantize -output m")
    assert written() == {"m.safetensors", "m.quantized.safetensors"}
    assert embedgpu.load("m.quantized.safetensors").is_quantized


def test_the_peers_modules_write_their_own_format_under_any_name_or_nothing():
    fasttext.train_supervised("train.txt", verbose=0, **SMALL).save_model("m.ftz")
    assert fasttext.load_model("m.ftz").get_dimension() == 4
    embedgpu.supervised("train.txt", tokenizer="words", **SMALL).save("words.safetensors")
    with pytest.raises(ValueError, match="cannot hold a tokenizer"):
        fasttext.load_model("words.safetensors").save_model("words.bin")
    arguments = starwrap.args()
    arguments.trainFile, arguments.tokenizer = "train.txt", "words"
    space = starwrap.starSpace(arguments)
    space.init()
    with pytest.raises(embedgpu.SettingsError, match="cannot hold a tokenizer"):
        space.saveModel("words.bin")
    assert written() == {"m.ftz", "words.safetensors"}


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} -initModel start.tsv -model start",
        f"{TRAIN} -initModel start -model m -checkpoint start",
        f"{TRAIN} -validationFile m_epoch1.tsv -model m -saveEveryEpoch 1 -saveTempModel 1",
        f"{TRAIN} -validationFile m.interrupted -model m",
        f"{SUPERVISED} -tokenizer words -pretrainedVectors m.vec",
    ],
)
def test_no_file_that_a_run_names_itself_replaces_an_input(cli, command):
    cli(f"{TRAIN} -model start")
    for name in ("m_epoch1.tsv", "m.interrupted", "m.vec"):
        Path(name).write_text(Path("test.txt").read_text())
    assert "is also an input" in cli(command, expect=1).err
    cli(f"{TRAIN} -initModel start -model start")
