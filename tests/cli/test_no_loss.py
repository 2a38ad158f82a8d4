"""No output of a command replaces one of its inputs, or another output."""

import os
import sys
from pathlib import Path

import pytest

import embedgpu
from embedgpu.cli.main import main
from embedgpu.errors import OutputError
from embedgpu.system import atomic


@pytest.fixture(autouse=True)
def models(topics):
    embedgpu.train("train.txt", dim=4, epoch=1, model="m", device="cpu")
    Path("link").symlink_to("test.txt")
    os.link("test.txt", "twin")
    Path("ahead").symlink_to("new")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "predict m test.txt -output link",
        "predict m link -output twin",
        "predict m train.txt -basedoc test.txt -output ./test.txt",
        "embed m test.txt -output m",
        "classify m test.txt -output link",
        "export m m",
        "prepare -trainFile train.txt -spmModel test.txt -output test.txt",
        "test -model m -testFile train.txt -filterBy m.tsv,test.txt -json link",
        "test m test.txt -predictionFile new -json ahead",
        "train -trainFile train.txt -model new -checkpoint ahead",
        "train -trainFile train.txt -model new -initModel m -checkpoint m",
        "train -trainFile m.tsv -model m",
        "tune -trainFile train.txt -model new -trialsFile new",
        "supervised -input train.txt -output new -validationFile test.txt -checkpoint link",
    ],
)
def test_a_clash_is_refused_before_anything_is_written(cli, words):
    before, err = contents(), cli(words, expect=1).err
    assert ("also an input" in err or "would replace the other" in err) and contents() == before


@pytest.mark.parametrize(
    "words",
    [
        "classify m -output test.txt",
        "predict m - -output link",
        "embed m /dev/fd/{descriptor} -output link",
        "train -trainFile - -model test.txt",
        "test -model m -testFile - -predictionFile test.txt",
        "convert - -text 1 -header 0 -output test.txt",
    ],
)
def test_redirected_standard_input_is_an_input(monkeypatch, capsys, words):
    before = contents()
    with Path("test.txt").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(words.format(descriptor=file.fileno()).split()) == 1
    assert "also an input" in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize("words", ["classify m test.txt", "predict m link", "embed_doc m test.txt"])
def test_standard_output_may_not_be_appended_to_an_input(monkeypatch, words):
    before = contents()
    with Path("test.txt").open("a") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert main(words.split()) == 1
    assert contents() == before


def test_what_loses_nothing_is_allowed(cli):
    cli("train -trainFile train.txt -initModel m -model m -epoch 1")
    cli("supervised -input train.txt -output train.txt -dim 2 -epoch 1")
    cli("test m test.txt -predictionFile /dev/null -json /dev/null")


def test_python_has_the_same_guard(monkeypatch):
    with Path("test.txt").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        with pytest.raises(OutputError, match="also an input"):
            embedgpu.load("m").evaluate("-", prediction_file="link")
    with pytest.raises(OutputError, match="would replace the other"):
        atomic.write_files({"new": [b"a"], "ahead": [b"b"]})
