"""Flags, messages, and failures that lose nothing."""

import os
import pty
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, load, metrics_of, table

from embedgpu.cli import flags
from embedgpu.config.settings import SPECS

TRAIN = "train -trainFile train.txt -model m"
DOCS = Path(__file__).parents[2] / "docs"


def test_spellings():
    given = flags.parse(
        [
            "--epoch",
            "1e3",
            "-adagrad",
            "No",
            "-shareEmb",
            "TRUE",
            "-lr",
            ".5",
            "-dim",
            "3",
            "-dim",
            "7.0",
            "-margin",
            "-1",
            "-weightSep",
            "|x",
        ]
    ).given
    assert given == {
        "epoch": 1000,
        "adagrad": False,
        "share_emb": True,
        "lr": 0.5,
        "dim": 7,
        "margin": -1,
        "weight_sep": "|",
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-epochs 3", "Did you mean -epoch?"),
        ("-neg_search_limit 3", "Did you mean -negSearchLimit?"),
        ("-dim=3", "Write -dim 3"),
        ("-dim", "-dim needs a value"),
        ("-verbose -dim 3", "-verbose needs a value, such as 1"),
        ("stray", "Unexpected argument 'stray'"),
        ("-dim 0", "-dim must be above 0"),
        ("-dim abc", "-dim must be a whole number, not 'abc'"),
        ("-epoch 2.5", "whole number"),
        ("-epoch 1e10", "at most"),
        ("-epoch 1e999", "whole number"),
        ("-lr 0", "-lr must be above 0"),
        ("-lr nan", "finite number"),
        ("-lr 0,1", "finite number"),
        ("-adagrad maybe", "true or false"),
        ("-thread 0", "-thread must be above 0"),
        ("-initRandSd 0", "above 0"),
        ("-dropoutLHS 1", "below 1"),
        ("-ngrams 2 -bucket 0", "needs a -bucket"),
        ("-device cuda", "auto, cpu, gpu or gpu:N"),
        ("-compressFile zip", "empty or gzip"),
        ("-trainFile *.absent", "No file matches"),
        ("-validationFile absent", "'absent' cannot be opened"),
        ("-initModel absent", "'absent' cannot be opened"),
        ("-model absent/m", "there is no folder 'absent'"),
        ("-model .", "names a folder"),
        ("-model m.ftz", "names a quantised model"),
        ("-model train.txt", "also an input"),
        ("-ngrams 2 -bucket 2000000000 -dim 2000", "lower -dim or lower -bucket"),
        ("-dim 2000000000 -shareEmb 0 -ngrams 2", "TB"),
    ],
)
def test_a_bad_command_line_fails_before_any_work(cli, topics, words, message):
    result = cli(f"{TRAIN} {words}", expect=1)
    assert message in result.err
    assert result.err.count("\n") == 1
    assert b"Loading data" not in result.out
    assert sorted(os.listdir()) == ["test.txt", "train.txt"]  # noqa: PTH208


def test_the_tsv_may_not_replace_the_training_data(cli):
    Path("data.tsv").write_text("a __label__b\n")
    assert "'data.tsv': it is also an input" in cli("train -trainFile data.tsv -model data", expect=1).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-predictionFile absent/p", "no folder"),
        ("-predictionFile m", "also an input"),
        ("-basedoc empty", "is empty"),
        ("-basedoc absent", "cannot be opened"),
        ("-model train.txt", "not a StarSpace"),
        ("-trainMode 5", "undefined"),
    ],
)
def test_a_bad_test_command(cli, topics, words, message):
    cli(TRAIN)
    Path("empty").write_text("\n")
    assert message in cli(f"test -testFile test.txt -model m {words}", expect=1).err


def test_train_word_needs_words(cli):
    Path("train.txt").write_text("__label__a __label__b\n")
    assert "-trainWord needs words" in cli(f"{TRAIN} -trainMode 1 -trainWord 1", expect=1).err


def test_help_and_wrong_commands(cli):
    for words in ("-h", "--help", "train -help", "test -dim 3 -h"):
        assert all(f"-{spec.flag} ".encode() in cli(words).out for spec in SPECS.values())
    assert "Did you mean train?" in cli("trian", expect=1).err
    assert b"usage:" in cli("train -model m", expect=1).out
    assert b"usage: embedgpu query_predict MODEL K" in cli("query_predict m", expect=1).out


def test_help_imports_nothing_heavy():
    code = "import sys; from embedgpu.cli.main import main; main(['train', '-h']); "
    code += "main(['test', '-x']); print(sorted(sys.modules))"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.splitlines()[-1]
    assert "embedgpu.config.settings" in modules
    assert not re.search("'(numpy|numba|cupy)'", modules)


def test_the_flag_reference_is_current():
    assert flags.flag_tables() in (DOCS / "flags.md").read_text()


@pytest.mark.parametrize(
    ("words", "notice"),
    [
        ("-saveTempModel 1", "-saveTempModel has no effect without -saveEveryEpoch"),
        ("-wordWeight 2", "-wordWeight has no effect without -trainWord"),
        ("-p 1", "-p has no effect without -similarity dot"),
        ("-K 3", "train does not use -K"),
        ("-ngrams 2 -bucket 9", "'m.tsv' leaves out the n-gram rows"),
        ("-shareEmb 0", "'m.tsv' leaves out the right-hand table"),
        ("-dropoutLHS 0.1", "where StarSpace ignores it"),
        ("-trainWord 1", "-wordWeight 0.5"),
        ("-normalizeText 1", "labels too"),
        ("-verbose 1", "embedgpu: training: "),
        ("-debug 1", "embedgpu: row 0: 'stop"),
    ],
)
def test_notices_go_to_stderr(cli, topics, words, notice):
    result = cli(f"{TRAIN} {words}")
    assert notice in result.err
    assert b"embedgpu" not in result.out


def test_a_loaded_model_overrules_its_fixed_settings_and_says_so(cli, topics):
    cli(f"{TRAIN} -dim 8 -negSearchLimit 7 -epoch 2 -lr 0.5")
    result = cli("train -trainFile train.txt -initModel m -model n -dim 16 -maxNegSamples 2")
    assert "-dim 16 has no effect: the loaded model has 8" in result.err
    stored = load("n").settings
    assert (stored.dim, stored.neg_search_limit, stored.epoch, stored.max_neg_samples) == (8, 7, 2, 2)
    assert b"Training epoch 0: 0.5 " in result.out


def test_a_log_gets_plain_lines(cli, topics):
    err = cli(TRAIN).err
    assert re.search(
        r"^Epoch: 100.0%  lr: \S+  loss: \S+  eta: <1min   tot: 0h0m0s  \(100.0%\)  \S+ examples/s$", err, re.M
    )
    assert "\r" not in err


def test_a_terminal_gets_a_bar(topics):
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 150))
    subprocess.run([*COMMAND, *TRAIN.split()], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert re.search(rb"100%\|.*examples/s, loss \S+, lr ", os.read(ours, 1 << 16))


def start_long_training(*more):
    process = subprocess.Popen(
        [*COMMAND, *TRAIN.split(), "-epoch", "100000000", *more], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    while b"Train error" not in (line := process.stdout.readline()):
        assert line, process.stderr.read()
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_work_and_the_previous_model(cli, topics, device, number):
    Path("m").write_text("previous")
    process = start_long_training("-device", device)
    process.send_signal(number)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert b"m.interrupted" in err and b"Traceback" not in err
    assert Path("m").read_text() == "previous"
    assert metrics_of(cli("test -testFile test.txt -model m.interrupted").out)["hit@1"] > 0.9


CTRL_C_INSIDE_A_LOCK = """
import signal, threading, embedgpu

enter = threading.Condition.__enter__

def enter_and_interrupt(condition):
    enter(condition)
    if threading.current_thread() is threading.main_thread():
        threading.Condition.__enter__ = enter
        signal.raise_signal(signal.SIGINT)

def after_epoch(model, epoch):
    if epoch.index == 0:
        threading.Condition.__enter__ = enter_and_interrupt

try:
    embedgpu.train("train.txt", device="cpu", callback=after_epoch)
except embedgpu.TrainingInterrupted as interrupt:
    print(len(interrupt.model.history))
"""


def test_ctrl_c_inside_a_lock_of_the_thread_pool_does_not_hang(topics):
    result = subprocess.run([sys.executable, "-c", CTRL_C_INSIDE_A_LOCK], capture_output=True, text=True, timeout=120)
    assert result.stdout == "1\n", result.stderr


def test_a_kill_while_saving_leaves_a_whole_model(topics):
    process = start_long_training("-saveEveryEpoch", "1", "-dim", "3000")
    while not (Path("m").exists() and Path("m.tsv").exists() and list(Path().glob("m*.partial-*"))):
        assert process.poll() is None
    process.kill()
    process.communicate()
    np.testing.assert_array_equal(table("m").shape, table("m.tsv").shape)


def test_a_full_disk_leaves_both_previous_files(cli, topics):
    cli(f"{TRAIN} -dim 2")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = subprocess.run(
        [*COMMAND, *TRAIN.split()],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python 3.11 would keep a file that the limit has cut.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert result.returncode == 1
    assert re.search(r"embedgpu: error: Cannot write 'm(\.tsv)?': File too large\.\n\Z", result.stderr)  # Both are.
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_too_little_disk_is_noticed_before_training(cli, topics, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    result = cli(TRAIN, expect=1)
    assert "the disk has 1 kB free" in result.err
    assert b"Training epoch" not in result.out


def test_saving_follows_a_link_and_keeps_permissions(cli, topics):
    Path("real").write_text("previous")
    Path("real").chmod(0o640)
    Path("m").symlink_to("real")
    cli(TRAIN)
    assert Path("m").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o640
    assert load("real").settings.dim == 100


def test_a_closed_stdout_does_not_cost_the_model(topics):
    process = subprocess.Popen([*COMMAND, *TRAIN.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process.stdout.close()
    assert process.wait() == 0
    assert load("m").settings.dim == 100


def test_demo(cli, device):
    out = cli("demo", "kept", "-device", device).out
    assert metrics_of(out)["hit@1"] > 0.5
    assert re.search(rb"private network\? +ipaddress", out)
    assert load("kept/model").dictionary.label_count > 20


def test_verbose_times_both_passes_over_test_data(cli, topics):
    cli("train -trainFile train.txt -model m -epoch 1")
    err = cli("test -testFile test.txt -model m -verbose 1").err
    assert "reading: " in err and "assembling the examples: " in err
