"""Programs that call StarSpace, through the shims, and StarSpace's Python module."""

import itertools
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import CASES, metrics_of, table, topic_lines

import embedgpu
from embedgpu import starwrap


@pytest.fixture
def shims(cli, topics, monkeypatch):
    cli("train -trainFile train.txt -model m -dim 8 -margin 0.5 -lr 0.05 -thread 1")
    cli("shims", "a folder")
    monkeypatch.setenv("PATH", f"{Path('a folder').resolve()}{os.pathsep}{os.environ['PATH']}")


def call(command, stdin=None):
    return subprocess.run(command.split(), input=stdin, capture_output=True, text=True, check=True, timeout=120).stdout


def test_geniml(shims):
    call(
        "starspace train -trainFile train.txt -model m -initModel m -trainMode 0 -dim 8 -epoch 2 -minCount 1 -thread 4"
    )
    assert len(Path("m.tsv").read_text().partition("\n")[0].split("\t")) == 9
    documents = ["w1_1 " * 300_000, "unknown", "w2_2 w2_3"]
    Path("documents.txt").write_text("\n".join(documents))
    lines = [line for line in call("embed_doc m documents.txt").split("\n") if line]
    assert not any("," in line for line in lines[:4])
    assert lines[4::2] == documents
    assert [(len(line.split()), line[-1]) for line in lines[5::2]] == [(8, " ")] * 3


def test_propstar(shims):
    lines = [line for line in call("query_predict m 1", "w1_1\nw2_2\n").split("\n") if "Enter some text" in line]
    assert [line.split(" ")[-2:] for line in lines] == [["__label__1", ""], ["__label__2", ""], ["text:", ""]]
    assert lines[0].startswith("Enter some text: 0[")


def test_star_space_prediction_waits_for_each_prompt_on_a_terminal(shims):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(["query_predict", "m", "2"], stdin=theirs, stdout=theirs)

    def until_prompt():
        text = b""
        while not text.endswith(b"Enter some text: "):
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 1 << 16)
        return text

    until_prompt()
    for topic in (3, 4):
        os.write(ours, b"w%d_0\n" % topic)
        assert b"]: __label__%d \r\n1[" % topic in until_prompt()
    os.write(ours, b"\n")
    assert process.wait(60) == 0


def test_pyzsl_passes_every_flag_to_both_commands(shims):
    everything = (
        "-model z -fileFormat fastText -label __label__ -minCount 1 -minCountLabel 1 -ngrams 1 -bucket 2000000 "
        "-trainMode 0 -lr 0.05 -dim 8 -epoch 5 -maxTrainTime 8640000 -negSearchLimit 50 -maxNegSamples 10 -loss hinge "
        "-margin 0.05 -similarity cosine -p 0.5 -adagrad 1 -shareEmb 1 -ws 5 -dropoutLHS 0.0 -dropoutRHS 0.0 "
        "-initRandSd 0.001 -trainWord 0 -wordWeight 0.5 -batchSize 5 -saveEveryEpoch 0 -saveTempModel 0 -K 5 "
        "-normalizeText 0 -useWeight 0 -verbose 0 -debug 0 -thread 10 -trainFile train.txt -testFile test.txt"
    )
    call(f"starspace train {everything}")
    assert metrics_of(call(f"starspace test {everything}").encode())["hit@1"] > 0.9


def test_a_starwrap_script(shims):
    Path("a folder/script.py").write_text(
        "import numpy as np, starwrap as sw\n"
        "arg = sw.args()\narg.trainMode = 0\nsp = sw.starSpace(arg)\n"
        "sp.initFromSavedModel('m')\nsp.initFromTsv('m.tsv')\n"
        "vector = np.array(sp.getDocVector('w1_1\\tw1_2', '\\t'))\ntags = sp.predictTags('w1_1', 3)\n"
        "print(vector.shape, vector.dtype, arg.dim, type(tags), len(tags), max(tags, key=tags.get))\n"
    )
    out = subprocess.run([sys.executable, "a folder/script.py"], capture_output=True, text=True, check=True).stdout
    assert out.endswith("(1, 8) float32 8 <class 'dict'> 3 __label__1\n")


def test_the_other_shims_and_their_exit_codes(shims):
    assert "Enter some text: w1_1 1\n" in call("query_nn m 1", "w1_1\n")
    assert subprocess.run(["print_ngrams", "m"], capture_output=True).returncode == 1


def test_shims_replace_only_shims(cli):
    cli("shims bin")
    cli("shims bin")
    Path("bin/starspace").write_bytes(b"\x7fELF")
    assert "is not a shim" in cli("shims bin", expect=1).err
    assert Path("bin/starspace").read_bytes() == b"\x7fELF"


@pytest.mark.parametrize(("k", "lines"), [(0, 0), (2, 2), (9, 2)])
def test_query_nn_with_any_k(cli, k, lines):
    Path("m.tsv").write_text("a\t1\nb\t-1\n")
    assert cli("query_nn", "m.tsv", k, stdin=b"a\n").out.partition(b"text: ")[2].count(b"\n") == lines


def test_print_ngrams_warns_of_an_unknown_word(cli):
    assert "not in the dictionary" in cli("print_ngrams", CASES / "ngrams2_utf8" / "model", stdin=b"zzz\n").err


def wrapped(**attributes):
    arguments = starwrap.args()
    for name, value in attributes.items():
        setattr(arguments, name, value)
    return starwrap.starSpace(arguments)


def test_starwrap_trains_saves_and_answers(topics, capfdbinary, device):
    space = wrapped(trainFile="train.txt", testFile="test.txt", dim=8, device=device, predictionFile="p")
    space.init()
    assert len(space.predictTags("w5_1", 4)) == 4
    space.train()
    space.evaluate()
    assert metrics_of(capfdbinary.readouterr().out)["hit@1"] > 0.9
    space.loadBaseDocs()
    assert next(iter(tags := space.predictTags("w5_1", 12))) == "__label__5"
    assert len(tags) == 12
    space.nearestNeighbor("w5_1", 1)
    assert capfdbinary.readouterr().out.endswith(b"labels.\nw5_1 1\n")
    space.saveModel("binary")
    space.saveModelTsv("text")
    np.testing.assert_array_equal(table("binary"), table("text"))
    np.testing.assert_array_equal(space.getDocVector("w5_1,w5_2;", ",;"), space.getDocVector("w5_1 w5_2", " "))
    assert not space.getDocVector("w5_1 w5_2", "\t").any()


def test_starwrap_keeps_the_ngrams_when_the_tsv_is_loaded_second():
    space = wrapped()
    space.initFromSavedModel(str(CASES / "ngrams2_utf8" / "model"))
    before = space.getDocVector("café crème", " ")
    space.initFromTsv(str(CASES / "ngrams2_utf8" / "model.tsv"))
    np.testing.assert_array_equal(space.getDocVector("café crème", " "), before)


def test_starwrap_writes_its_model_only_between_epochs_and_never_over_its_data():
    small, text = {"trainFile": "data", "dim": 4, "epoch": 2, "device": "cpu"}, topic_lines(50, 0)
    Path("data").write_text(text)
    wrapped(**small, model="data").train()
    with pytest.raises(embedgpu.OutputError, match="also an input"):
        wrapped(**small, model="data", saveEveryEpoch=True).train()
    assert Path("data").read_text() == text
    wrapped(**small, model="m", saveEveryEpoch=True, saveTempModel=True).train()
    assert sorted(map(str, Path().glob("m*"))) == ["m_epoch1", "m_epoch1.tsv"]


def test_starwrap_args_refuse_unknown_names():
    with pytest.raises(AttributeError, match="Did you mean trainFile"):
        starwrap.args().trainfile = "x"


@pytest.mark.parametrize(
    "attributes", [{}, {"trainFile": "data", "testFile": "data", "dim": 4, "epoch": 1}], ids=["bare", "with data"]
)
def test_no_order_of_calls_crashes_starwrap(attributes):
    Path("data").write_text(topic_lines(10, 0))
    calls = [
        ("init",),
        ("train",),
        ("evaluate",),
        ("loadBaseDocs",),
        ("getDocVector", "oak", " "),
        ("nearestNeighbor", "oak", 2),
        ("predictTags", "oak", 2),
        ("saveModelTsv", os.devnull),
        ("initFromTsv", CASES / "ft4_unshared" / "model.tsv"),
        ("initFromSavedModel", CASES / "doc0_search" / "model"),
    ]
    answered = 0
    for order in itertools.product(calls, repeat=3):
        space = wrapped(**attributes)
        for name, *arguments in order:
            try:
                getattr(space, name)(*arguments)
                answered += 1
            except embedgpu.EmbedGPUError as error:
                assert str(error)
    assert answered > 800
