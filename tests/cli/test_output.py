"""Outputs that are pipes or devices, disks that fill up, and files that cannot be replaced."""

import os
import re
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COMMAND, table

import embedgpu
from embedgpu.backends import choice
from embedgpu.backends.cpu.backend import CpuBackend
from embedgpu.formats import checkpoint, files
from embedgpu.prediction import ranking
from embedgpu.system import atomic

TRAIN = "train -trainFile train.txt -dim 10 -epoch 3 -thread 1 -device cpu"
TEST = "test -testFile test.txt -model m -thread 1"


@pytest.fixture
def model(cli, topics):
    cli(f"{TRAIN} -model m")


@pytest.mark.parametrize("stdout", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
@pytest.mark.parametrize(
    "command", ["export m {}", "export m {} -format safetensors", TEST + " -predictionFile {}", TEST + " -json {}"]
)
def test_a_file_sent_to_redirected_standard_output_is_whole(cli, model, command, stdout):
    status = cli(command.format("file")).out.decode()
    result = cli(command.format(stdout))
    assert result.out == Path("file").read_bytes()
    assert status.splitlines()[-1].replace("file", stdout) in result.err


def test_a_model_goes_down_a_pipe_and_between_a_shells_other_lines(model):
    words = [*COMMAND, *TRAIN.split(), "-model", "/dev/stdout"]
    assert subprocess.run(words, capture_output=True, check=True).stdout == Path("m").read_bytes()
    with Path("log").open("wb", buffering=0) as log:
        log.write(b"before")
        subprocess.run(words, stdout=log, stderr=subprocess.DEVNULL, check=True)
        log.write(b"after")
    assert Path("log").read_bytes() == b"before" + Path("m").read_bytes() + b"after"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("embed m test.txt -output /dev/stdout", "starts with its length"),
        ("prepare -trainFile train.txt -output /dev/stdout", "not written from start to end"),
        (f"{TRAIN} -model n -checkpoint /dev/stdout", "read again"),
        (f"{TRAIN} -model /dev/stdout -saveEveryEpoch 1", "many times"),
        (f"{TRAIN} -model /dev/stderr", "messages would damage the model"),
        ("export m /dev/stderr", "messages would damage the model"),
    ],
)
def test_what_a_stream_cannot_hold_is_refused_first(cli, model, command, reason):
    result = cli(command, expect=1)
    assert reason in result.err and "Training epoch" not in result.err + result.out.decode()


def test_nothing_is_written_beside_a_device(cli, topics):
    assert [*files.with_tsv(os.devnull), *files.with_vec(os.devnull, True)] == [os.devnull] * 2
    assert not files.with_tsv(os.devnull, ".interrupted") and not files.with_vec(os.devnull, True, ".interrupted")
    before = set(Path().iterdir())
    Path("null").symlink_to(os.devnull)
    assert "no other file" in cli(f"{TRAIN} -model null -saveEveryEpoch 1 -saveTempModel 1").err
    cli("supervised -input train.txt -output null -saveOutput")
    assert set(Path().iterdir()) == before | {Path("null")}


@pytest.mark.parametrize(("checkpoints", "fits"), [(1.5, False), (2.5, True)])
def test_the_disk_must_hold_a_checkpoint_and_its_successor(topics, monkeypatch, checkpoints, fits):
    embedgpu.train("train.txt", checkpoint="first")
    free, epochs = int(checkpoints * Path("first").stat().st_size), []
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
    try:
        embedgpu.train("train.txt", checkpoint="c", callback=lambda _, epoch: epochs.append(epoch))
    except embedgpu.OutputError as error:
        assert re.match("Cannot write 'c': .* the disk has", str(error))
    assert len(epochs) == 5 * fits


def test_a_checkpoint_and_a_model_share_their_disk(cli, topics, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=20_000))
    cli(f"{TRAIN} -model m")
    assert "the disk has 20 kB free" in cli(f"{TRAIN} -model m -checkpoint c", expect=1).err


def refuse_to_replace(monkeypatch, name, times=float("inf")):
    """As Windows does while a file is mapped."""
    replace, refused = os.replace, []

    def refusing(source, target):
        if Path(target).name == name and len(refused) < times:
            refused.append(source)
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)


def test_a_failing_checkpoint_warns_once_and_the_run_goes_on(cli, model, monkeypatch):
    refuse_to_replace(monkeypatch, "c", times=2)
    assert cli(f"{TRAIN} -model n -checkpoint c").err.count("Access is denied. Training goes on") == 1
    assert table("n").shape == table("m").shape and checkpoint.record_of("c").finished
    assert not list(Path().glob("*.partial-*"))


@pytest.mark.parametrize("refused", ["m", "m.tsv"])
def test_a_model_that_cannot_take_its_place_is_kept_and_named(cli, model, monkeypatch, refused):
    cli(f"{TRAIN} -model expected -seed 1")
    previous = Path(refused).read_bytes()
    refuse_to_replace(monkeypatch, refused)
    kept = re.search("is kept as '(.*)'", cli(f"{TRAIN} -model m -seed 1", expect=1).err)[1]
    assert Path(refused).read_bytes() == previous
    for new in (kept, *{"m", "m.tsv"} - {refused}):
        np.testing.assert_array_equal(table(new), table("expected"))


@pytest.mark.parametrize("write", [atomic.write_files, atomic.write_large_files])
def test_a_failure_in_a_later_file_replaces_none(write):
    def failing():
        yield b"half"
        raise OSError(28, "No space left on device")

    Path("a").write_text("previous")
    with pytest.raises(embedgpu.OutputError, match="Cannot write 'b': No space"):
        write({"a": [b"new"], "b": failing()})
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a": "previous"}


@pytest.mark.parametrize("failing", ["a", "b"])
def test_large_files_are_written_at_once_and_given_up_together(failing):
    both_started = threading.Barrier(2, timeout=60)

    def parts(name):
        both_started.wait()
        while name != failing:
            yield b""
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        atomic.write_large_files({name: parts(name) for name in "ab"})
    assert not list(Path().iterdir())


def test_a_model_reaches_the_disk_before_it_replaces_another(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    Path("a").write_text("previous")
    atomic.write_large_files({"a": [b"new"], "b": [b"first of its name"]})
    assert synced == [3]


def test_a_gpu_that_fails_halfway_leaves_no_example_twice_in_a_stream(cli, model, monkeypatch):
    class FailingGpu(CpuBackend):
        batches = 0

        def project(self, *arguments):
            self.batches += 1
            if self.batches == 7:
                raise embedgpu.DeviceError("it fell off the bus")
            return super().project(*arguments)

    command = "test -model m -testFile test.txt -predictionFile /dev/stdout"
    expected = cli(f"{command} -device cpu").out
    monkeypatch.setattr(ranking, "NUMBERS_PER_BATCH", 1000)
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 0)
    monkeypatch.setattr(choice, "open_backend", lambda device, *_: (CpuBackend if device == "cpu" else FailingGpu)(1))
    result = cli(command)
    assert "using the CPU: it fell off the bus" in result.err
    assert result.out == expected
