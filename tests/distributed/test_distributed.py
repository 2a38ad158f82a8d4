"""Several real MPI processes train one model. On a GPU, they share it."""

import gzip
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, load, metrics_of, needs_mpi, ranks, read, symbols, topic_lines

import embedgpu
from embedgpu.core.corpus import Share
from embedgpu.distributed.group import Group
from embedgpu.planning.job import plan_job
from embedgpu.text.source import Source, joined
from embedgpu.training.trainer import Trainer

TRAIN = "train -trainFile train.txt -model m -dim 16 -lr 0.05 -distributed mpi"


@pytest.fixture(autouse=True)
def sorted_data(folder):
    lines = sorted(topic_lines(4000, 0).splitlines(True), key=lambda line: line.split()[-1])
    Path("train.txt").write_text("".join(lines))
    Path("test.txt").write_text(topic_lines(100, 1))


def script(text):
    Path("script.py").write_text(f"import os, embedgpu\nfrom mpi4py import MPI\nrank = MPI.COMM_WORLD.rank\n{text}")
    return [sys.executable, "script.py"]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("count", [2, 5])
def test_the_parts_hold_every_line_once_and_know_their_numbers(count, packed):
    lines = [f"line {number} {'x' * (number % 50)}".encode() for number in range(1, 3001)]
    Path("text").write_bytes((gzip.compress if packed else bytes)(b"\r\n".join(lines)))
    parts = [Source.single("text").part(Share(number, count)) for number in range(count)]
    found = [b"".join(map(joined, part.blocks())).splitlines() for part in parts]
    assert sorted(line for own in found for line in own) == sorted(lines)
    for part, own in zip(parts, found, strict=True):
        assert abs(len(own) * count / 3000 - 1) < 0.15
        assert [lines[part.line_number(number) - 1] for number in (1, 99, len(own))] == [own[0], own[98], own[-1]]


def test_a_merge_adds_what_is_independent_and_averages_what_is_alike(backend):
    model, corpus = read(
        "a b c __label__x\nd __label__y\n", dim=5, margin=3, norm=100, init_rand_sd=0.1, distributed="mpi"
    )
    job = plan_job(model, corpus)
    engine, start = backend.engine(job, model.tables), model.tables.lhs.copy()
    group = Group()
    group.add_up = lambda changes: add_another(changes)
    replica = engine.replica(group)
    assert not replica.changed_rows().any()
    Trainer(job, engine).train(0, 1)
    engine.write_back()
    own, squares, rows = model.tables.lhs - start, engine.squares().copy(), np.flatnonzero(replica.changed_rows())
    assert rows.tolist() == np.flatnonzero(own.any(axis=1)).tolist() != []
    other = own * 1
    other[0] = [*np.cross([1, 2, 3], own[0, :3]).tolist(), 0, 0]
    # The other process has seen as much as this one. Alone, a row's steps are as long as 1 / (a + b).
    a, b, joint = (np.sqrt(1e-6 + times * squares.sum(axis=1, keepdims=True)) for times in (0, 1, 2))
    shortened, sent = (a + b) / (a + joint), (other * (a + b))[rows]

    def add_another(changes):
        changes[:, :5] += sent
        changes[:, -4:-2] *= 2
        changes[:, -2] += (sent**2).sum(axis=1)

    least = np.where(rows == 1, 0.8, 0).astype(np.float32)
    replica.merge(rows, least)
    assert not replica.changed_rows().any()
    engine.write_back()
    expected = np.vstack([own[0] + other[0], 0.8 * 2 * own[1], own[2:]])
    np.testing.assert_allclose(model.tables.lhs - start, shortened * expected, atol=1e-6)
    np.testing.assert_allclose(engine.squares(), 2 * squares, rtol=1e-6)
    engine.close()


@needs_mpi
def test_the_first_merges_come_early_and_no_tile_is_lost():
    ranks(2, script("""
import json
from embedgpu.distributed.mpi import MpiGroup
from embedgpu.training.trainer import Trainer
train, unite, tiles, merged_after = Trainer.train, MpiGroup.unite, [], []
Trainer.train = lambda self, first, stop: tiles.extend(range(first, stop)) or train(self, first, stop)
MpiGroup.unite = lambda self, marks: merged_after.append(len(tiles)) or unite(self, marks)
embedgpu.train(open("train.txt").readlines() * 20, train_mode=5, dim=4, epoch=1, device="cpu", distributed="mpi")
json.dump([tiles, merged_after], open(f"{rank}.json", "w"))
"""))  # fmt: skip
    for rank in range(2):
        tiles, merged_after = json.loads(Path(f"{rank}.json").read_text())
        assert tiles == list(range(merged_after[-1]))
        assert merged_after[0] <= len(tiles) / 4096
        assert all(later <= 2 * earlier + 1 for earlier, later in itertools.pairwise(merged_after))


@needs_mpi
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_train_one_model_and_one_of_them_reports(cli, device, count):
    result = ranks(count, f"{TRAIN} -device {device} -minCount 120 -validationFile test.txt")
    assert result.stdout.count("Train error") == 5 and result.stdout.count("Saving model to file") == 1
    assert "examples loaded : 39" in result.stdout or "examples loaded : 4000" in result.stdout
    assert result.stderr.count("merging through host memory") == 1
    alone, _ = read(Path("train.txt").read_text(), min_count=120)
    assert dict(zip(symbols(load("m")), load("m").dictionary.counts, strict=True)) == dict(
        zip(symbols(alone), alone.dictionary.counts, strict=True)
    )
    assert metrics_of(cli("test -testFile test.txt -model m").out)["hit@1"] > 0.85


@needs_mpi
def test_ranks_share_labelled_tables(device):
    labelled = []
    for label, lines in itertools.groupby(Path("train.txt").read_text().splitlines(), lambda line: line.split()[-1]):
        name = label.removeprefix("__label__")
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": line[: -len(label)]}) + "\n" for line in lines))
        labelled.append(f"{name}={name}.jsonl")
    result = ranks(2, f"{TRAIN} -device {device} -trainFile {','.join(labelled)}")
    assert "examples loaded : 4000" in result.stdout
    assert embedgpu.load("m").evaluate("test.txt", k=1).precision_at_k > 0.9


@needs_mpi
def test_every_rank_returns_the_same_model_in_python(cli, device):
    cli("prepare -trainFile train.txt -output corpus")
    ranks(2, script(f"""
import json
lines, common = open("train.txt").read().splitlines(), dict(dim=8, distributed="mpi", device="{device}")
texts, labels = zip(*(line.split(" __label__") for line in lines))
models = [
    embedgpu.train("corpus", lr=0.05, **common),
    embedgpu.train(texts, labels=labels, lr=0.05, tokenizer="sentencepiece", vocab_size=150, **common),
    embedgpu.supervised(lines, lr=0.5, **common),
    embedgpu.train(lines, loss="fullSoftmax", lr=0.05, **common),
    embedgpu.train(lines, loss="fullSoftmax", lr=0.05, train_word=True, **common),
    embedgpu.train(lines, loss="softmax", popularity=True, neg_search_limit=1024, lr=0.05, epoch=2, **common),
    embedgpu.skipgram("train.txt", bucket=99, t=0.01, **common),
    embedgpu.cbow(lines, maxn=0, t=0.01, loss="softmax", callback=lambda model, epoch: rank == 1, **common),
]
labels = [model.predict("w3_1 w3_2", k=1).labels[0, 0] for model in models[:6]]
json.dump([labels, len(models[7].history), [model.lhs_table.tolist() for model in models]], open(f"{{rank}}.json", "w"))
"""))  # fmt: skip
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert first[:2] == second[:2] == [["__label__3", "3", *["__label__3"] * 4], 1]
    for mine, theirs in zip(first[2], second[2], strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)


@needs_mpi
def test_one_ranks_bad_line_ends_the_job_with_its_place_in_the_file():
    lines = Path("train.txt").read_text().splitlines(True)
    lines[2500] = "w1_1:inf __label__1\n"
    Path("train.txt").write_text("".join(lines))
    err = ranks(3, f"{TRAIN} -useWeight 1", expect=1).stderr
    assert len(re.findall(r"part \d of 3', line 2501: the weight", err)) == 1 and "Traceback" not in err


@needs_mpi
def test_a_rank_that_fails_does_not_wait_for_a_busy_one():
    """Its child keeps its pipes open, so the launcher does not see it exit, and has to be told to end the job."""
    callback = "lambda model, epoch: 1 / 0 if rank else __import__('time').sleep(300)"
    program = "import embedgpu.distributed.mpi as mpi; mpi.PATIENCE_SECONDS = 0.5\n"
    program += "rank and __import__('subprocess').Popen(['sleep', '300'], close_fds=False)\n"
    program += f"embedgpu.train('train.txt', distributed='mpi', callback={callback})"
    assert re.search("Rank 1 on .* failed: ZeroDivisionError", ranks(2, script(program), expect=None).stderr)


@needs_mpi
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_to_one_rank_ends_the_job_and_the_checkpoint_resumes(device, sent):
    flags = f"-deterministic 1 -device {device}"
    ranks(2, f"{TRAIN} {flags}")
    whole = Path("m").read_bytes()
    Path("m").unlink()
    callback = f"lambda model, epoch: rank == 1 and epoch.index == 2 and os.kill(os.getpid(), {int(sent)})"
    keywords = f"dim=16, lr=0.05, deterministic=True, device='{device}', distributed='mpi', checkpoint='c'"
    ranks(2, script(f"embedgpu.train('train.txt', model='m', {keywords}, callback={callback})"), expect=None)
    assert not Path("m").exists() and len(embedgpu.load("c").history) == (2 if sent == signal.SIGKILL else 3)
    assert "2 processes wrote it, and this run has 3" in ranks(3, f"{TRAIN} {flags} -checkpoint c -resume 1", 1).stderr
    ranks(2, f"{TRAIN} {flags} -checkpoint c -resume 1")
    assert Path("m").read_bytes() == whole


@needs_mpi
def test_a_terminated_rank_waits_for_the_leaders_checkpoint():
    slow_disk = "import time\nreplace = os.replace\nos.replace = lambda *paths: (time.sleep(1), replace(*paths))\n"
    callback = f"lambda model, epoch: rank == 1 and os.kill(os.getpid(), {int(signal.SIGTERM)})"
    training = f"embedgpu.train('train.txt', distributed='mpi', checkpoint='c', callback={callback})"
    ranks(2, script(slow_disk + training), expect=None)
    assert len(embedgpu.load("c").history) == 1


@needs_mpi
def test_an_interrupt_that_only_one_rank_sees_does_not_hang_the_job():
    program = "def stop(model, epoch):\n    if rank:\n        raise KeyboardInterrupt\n"
    program += "embedgpu.train('train.txt', distributed='mpi', callback=stop)"
    assert re.search("Rank 1 on .* failed: KeyboardInterrupt", ranks(2, script(program), expect=None).stderr)


@needs_mpi
def test_processes_that_mpi_does_not_connect_refuse_to_overwrite_one_another():
    result = subprocess.run(
        [*COMMAND, *TRAIN.split()], env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"}, capture_output=True
    )
    assert result.returncode == 1 and b"MPI sees only this process" in result.stderr


def test_missing_mpi_is_explained(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "the extra `mpi`" in cli(TRAIN, expect=1).err


@needs_mpi
@pytest.mark.gpu
def test_a_rank_with_a_gpu_of_its_own_merges_through_nccl(cli):
    err = ranks(1, f"{TRAIN} -device gpu").stderr
    if "NCCL is not installed" in err:
        pytest.skip("NCCL is not installed")
    assert "merging through NCCL" in err
    assert metrics_of(cli("test -testFile test.txt -model m").out)["hit@1"] > 0.85
