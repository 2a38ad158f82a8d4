"""Deterministic runs, and carrying on from a checkpoint."""

import json
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import COMMAND, metrics_of, topic_lines

import embedgpu
from embedgpu.backends.cpu.engine import CpuEngine
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.formats import checkpoint
from embedgpu.system import threads
from embedgpu.training import loop

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
TRAIN = "train -trainFile train.txt -model m.bin -dim 20 -lr 0.05"
RUNS = {
    "hinge": f"{TRAIN} -epoch 6 -validationFile test.txt -keepBest 1",
    "softmax": f"{TRAIN} -epoch 6 -loss softmax -similarity dot -adagrad 0 -shareEmb 0 -dropoutLHS 0.2 -trainWord 1",
    "every label": f"{TRAIN} -epoch 6 -loss fullSoftmax -validationFile test.txt",
    "in batch": f"{TRAIN} -epoch 6 -loss fullSoftmax -trainWord 1 -dropoutRHS 0.1 -validationFile test.txt",
    "in batch, wide": f"{TRAIN} -epoch 3 -loss fullSoftmax -trainMode 5 -dim 260 -batchSize 300",
    "drawn keys": f"{TRAIN} -epoch 6 -loss softmax -popularity 1 -negSearchLimit 1024 -batchSize 500",
    "every word": "cbow -input train.txt -output m -dim 20 -epoch 12 -maxn 0 -t 0.01 -loss softmax",
    "pieces": f"{TRAIN} -epoch 6 -tokenizer sentencepiece -vocabSize 60 -model m.safetensors",
    "supervised": "supervised -input train.txt -output m -dim 20 -lr 0.5 -epoch 60 -loss ova -wordNgrams 2 -bucket 999",
    "skipgram": "skipgram -input train.txt -output m -dim 20 -epoch 12 -bucket 999 -t 0.01",
    "cbow": "cbow -input train.txt -output m -dim 20 -epoch 12 -bucket 999 -t 0.01",
}


@pytest.fixture(autouse=True)
def data(folder):
    """Enough for waves of several tiles, with one line too long for a first workspace."""
    Path("train.txt").write_text(topic_lines(6000, 0) + "stop0 " * 5000 + "__label__0\n")
    Path("test.txt").write_text(topic_lines(100, 1))


def model_bytes(cli, command):
    cli(command)
    return Path("m.safetensors" if "m.safetensors" in command else "m.bin").read_bytes()


class Killed(BaseException):
    pass


def die_after_checkpoints(monkeypatch, count):
    write, written = checkpoint.write, []

    def write_and_die(*arguments):
        write(*arguments)
        written.append(True)
        if len(written) % count == 0:
            raise Killed

    monkeypatch.setattr(checkpoint, "write", write_and_die)


@pytest.mark.parametrize("run", RUNS)
def test_the_same_bytes_at_any_thread_count_and_pace(cli, device, monkeypatch, run):
    monkeypatch.setattr(threads, "available_cores", lambda: 5)
    command = f"{RUNS[run]} -deterministic 1 -device {device}"
    first = model_bytes(cli, f"{command} -thread 1")
    assert model_bytes(cli, f"{command} -thread 2") == first
    monkeypatch.setattr(loop, "SLICE_SECONDS", 1e-9)
    assert model_bytes(cli, f"{command} -thread 5") == first
    assert model_bytes(cli, f"{command} -seed 1") != first


def test_a_deterministic_run_is_wide_and_learns(cli, device):
    err = cli(f"{TRAIN} -epoch 40 -deterministic 1 -device {device} -debug 1").err
    assert re.search(r" [34]\d\d examples in flight", err)
    assert metrics_of(cli("test -testFile test.txt -model m.bin").out)["hit@1"] > 0.9


def test_a_deterministic_run_that_diverges_says_so(cli, device):
    flags = "-similarity dot -adagrad 0 -lr 1e30 -norm 1e30 -margin 1e30"
    assert "diverged" in cli(f"{TRAIN} {flags} -deterministic 1 -device {device}", expect=1).err


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("interval", [0, 1e-9], ids=["each epoch", "within epochs"])
@pytest.mark.parametrize("run", ["hinge", "softmax", "every label", "in batch", "drawn keys", "supervised", "skipgram"])
def test_a_resumed_run_ends_with_the_same_bytes(cli, device, monkeypatch, run, interval, streamed):
    for engine in (CpuEngine, GpuEngine) if streamed else ():
        monkeypatch.setattr(engine, "corpus_room", lambda self, corpus: 280_000)
        monkeypatch.setattr(engine, "epochs_per_copy", lambda self, job: 2)
        monkeypatch.setattr(engine, "host_buffer", lambda self, size: np.empty(size, np.uint8))
    command = f"{RUNS[run]} -deterministic 1 -device {device}" + " -epoch 6" * (run in ("supervised", "skipgram"))
    whole, deaths = model_bytes(cli, command), 0
    Path("m.bin").unlink()
    die_after_checkpoints(monkeypatch, 2)
    for engine in (CpuEngine, GpuEngine):
        monkeypatch.setattr(
            engine, "first_slice", property(lambda self: 9000 // self.tile_size // 2, lambda *_: None), raising=False
        )
    while not Path("m.bin").exists():
        try:
            err = cli(f"{command} -checkpoint c -checkpointInterval {interval} -resume 1").err
        except Killed:
            deaths += 1
    assert deaths >= 1 and ("streaming" in err) == streamed
    assert Path("m.bin").read_bytes() == whole


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_killed_at_random_moments_and_during_saves_ends_with_the_same_bytes(cli, device, sent):
    command = f"{TRAIN} -epoch 60 -ngrams 2 -bucket 30000 -deterministic 1 -device {device}"
    whole, generator, kills = model_bytes(cli, command), random.Random(0), 0
    Path("m.bin").unlink()
    words = [*COMMAND, *command.split(), "-checkpoint", "c", "-resume", "1"]
    for attempt in range(4):
        known = set(Path().glob("c.partial-*"))
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            next(line for line in process.stdout if b"Train error" in line)
            if attempt % 2:
                while process.poll() is None and set(Path().glob("c.partial-*")) <= known:
                    pass
            else:
                time.sleep(generator.uniform(0, 0.03))
            process.send_signal(sent)
            process.communicate()
        kills += process.returncode in (-sent, 128 + sent)
        if process.returncode == 0:
            break
    assert kills >= 2
    assert "-resume 1" in cli(f"{command} -checkpoint c", expect=1).err
    assert model_bytes(cli, f"{command} -checkpoint c -resume 1") == whole


def test_a_run_of_any_kind_resumes_from_python_with_its_history(device, monkeypatch):
    keywords = {"epoch": 6, "dim": 16, "loss": "softmax", "checkpoint": "c", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_after_checkpoints(patch, 2)
        embedgpu.train("train.txt", device=device, **keywords)
    so_far, seen = embedgpu.load("c").history, []
    model = embedgpu.train("train.txt", device="cpu", callback=lambda _, epoch: seen.append(epoch.index), **keywords)
    assert (len(so_far), seen, model.history[:2]) == (2, [2, 3, 4, 5], so_far)
    whole = embedgpu.train("train.txt", device="cpu", epoch=6, dim=16, loss="softmax")
    assert model.history[-1].train_error == pytest.approx(whole.history[-1].train_error, rel=0.02)
    np.testing.assert_allclose(embedgpu.train("train.txt", **keywords).lhs_table, model.lhs_table, atol=1e-6)


def test_resume_refuses_another_run_with_the_reason(cli):
    command = f"{TRAIN} -epoch 100 -deterministic 1 -checkpoint c"
    cli(f"{command} -maxTrainTime 0 -checkpointInterval 99 -validationFile test.txt")
    command, before = f"{command} -validationFile test.txt -resume 1", Path("c").read_bytes()

    def refusal(words):
        return cli(words, expect=1).err.splitlines()[-1]

    assert "it has -lr 0.05, and this run has 0.1" in refusal(f"{command} -lr 0.1")
    assert "it has -seed 0" in refusal(f"{command} -seed 2")
    assert "other data" in refusal(f"{command} -validationFile train.txt")
    assert "of a starspace run" in refusal("supervised -input train.txt -output m -checkpoint c -resume 1")
    assert "needs -checkpoint" in refusal(f"{TRAIN} -resume 1")
    assert "not a checkpoint" in refusal(f"{TRAIN} -checkpoint test.txt")
    assert "one would replace the other" in refusal(f"{TRAIN} -checkpoint m.bin")
    with safetensors.safe_open("c", "np") as opened:
        tensors = {name: opened.get_tensor(name) for name in set(opened.keys()) - {"checksums"}}
        metadata = {key: text.replace('[["CPU', '[["GPU') for key, text in opened.metadata().items()}
    safetensors.numpy.save_file(tensors, "other", metadata)
    assert "trained on the GPU, and this one is on the CPU" in refusal(f"{command} -checkpoint other -device cpu")
    Path("other").write_bytes(before.replace(b'\\"version\\": 1, \\"record', b'\\"version\\": 9, \\"record'))
    assert "Upgrade" in refusal(f"{command} -checkpoint other")
    for size in (0, 5, 100, len(before) - 1):
        Path("other").write_bytes(before[:size])
        assert "cannot be used" in refusal(f"{command} -checkpoint other")
    Path("train.txt").write_text("".join(reversed(Path("train.txt").read_text().splitlines(True))))
    assert "other data" in refusal(command)
    assert Path("c").read_bytes() == before


def test_a_checkpoint_of_format_version_1_resumes():
    Path("c").write_bytes((FIXTURES / "checkpoint").read_bytes())
    run = json.loads((FIXTURES / "checkpoint.json").read_text())
    model = embedgpu.train(run["lines"], **run["keywords"], checkpoint="c", resume=True, device="cpu")
    assert model.history[0] == embedgpu.load(FIXTURES / "checkpoint").history[0] and len(model.history) == 3
    np.testing.assert_allclose(model.lhs_table, run["final"], atol=1e-5)
