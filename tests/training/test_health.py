"""A run that has gone wrong says so, and one that went wrong by its width starts again."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import table, topic_lines

from embedgpu.planning import job

TRAIN = "train -trainFile train.txt -model m -dim 16"
SUPERVISED = "supervised -input train.txt -output m -dim 16"


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        (f"{TRAIN} -loss softmax -lr 1e-9", "no better than an untrained model's. Try a rate higher than -lr 1e-09"),
        (f"{SUPERVISED} -lr 1e-5", "no better than an untrained model's. Try a rate higher than -lr 1e-05"),
        (
            f"{TRAIN} -loss softmax -similarity dot -adagrad 0 -lr 500 -termLr 500 -norm 100",
            r"[\d.]+ times an untrained model's. Try a rate lower than -lr 500",
        ),
    ],
    ids=["starspace too slow", "fasttext too slow", "too fast"],
)
def test_a_model_that_learned_nothing_comes_with_a_warning(cli, topics, device, command, warning):
    assert re.search(warning, cli(f"{command} -device {device}").err)


@pytest.mark.parametrize("command", [TRAIN, f"{TRAIN} -loss softmax", f"{SUPERVISED} -lr 0.5"])
def test_a_good_run_has_no_warning(cli, topics, device, command):
    assert "loss is" not in cli(f"{command} -device {device}").err


def test_a_trained_model_need_not_improve_but_must_not_be_spoiled(cli, topics, device):
    cli(f"{TRAIN} -loss softmax -similarity dot -model first")
    again = f"{TRAIN} -loss softmax -similarity dot -initModel first -device {device}"
    assert "loss is" not in cli(f"{again} -lr 1e-9").err
    assert "times what it was before" in cli(f"{again} -adagrad 0 -lr 500 -termLr 500 -norm 100").err


@pytest.fixture
def undamped(monkeypatch):
    """A job that diverges with 2,048 examples in flight."""
    Path("train.txt").write_text(topic_lines(20_000, 0, length=12))
    Path("test.txt").write_text(topic_lines(300, 1, length=12))
    monkeypatch.setattr(job, "safe_concurrency", lambda *_: 2048)
    monkeypatch.setattr(job.Job, "crowding", lambda job, *_: np.zeros(len(job.profile.rows)))


def test_a_wide_run_that_diverges_starts_again_narrower(cli, undamped, device):
    result = cli(f"{SUPERVISED} -lr 0.5 -deterministic 1 -device {device}")
    assert re.search(r"diverged with [\d,]+ examples in flight, so it starts again with fewer", result.err)
    assert float(re.search(rb"P@1\s+(\S+)", cli("test m.bin test.txt").out)[1]) > 0.95


@pytest.mark.parametrize("start", ["", "-initModel first"])
def test_the_second_start_is_from_the_first_weights(cli, undamped, monkeypatch, start):
    cli(f"{TRAIN} -model first -similarity dot -lr 1e-4")
    command = (
        f"{TRAIN} {start} -loss softmax -similarity dot -adagrad 0 -lr 0.2 -norm 1e30 -deterministic 1 -device cpu"
    )
    widths = re.findall(r"diverged with ([\d,]+) examples", cli(command).err)
    restarted = table("m").copy()
    monkeypatch.setattr(job, "safe_concurrency", lambda *_: int(widths[-1].replace(",", "")) // 16)
    assert "diverged" not in cli(command).err
    np.testing.assert_array_equal(restarted, table("m"))
