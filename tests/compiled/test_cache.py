"""The cache of compiled code, tried on a copy of the package that has one more function."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND

import embedgpu
from embedgpu.compiled.cache import KEPT_GENERATIONS

PROBE = """
from embedgpu.compiled.jit import compiled
from embedgpu.constant import FACTOR

@compiled
def scaled(number):
    return FACTOR * number
"""
CONSTANT = Path("embedgpu/constant.py")


@pytest.fixture
def probe():
    """Returns the function's results for an integer and a float, and how many of the two had to be compiled."""
    shutil.copytree(Path(embedgpu.__file__).parent, "embedgpu", ignore=shutil.ignore_patterns("__pycache__"))
    Path("embedgpu/probe.py").write_text(PROBE)
    CONSTANT.write_text("FACTOR = 2")

    def run(first="pass"):
        script = f"import embedgpu.compiled.jit; {first}; from embedgpu.probe import scaled; "
        script += "print(scaled(1), scaled(0.5), len(scaled.stats.cache_misses))"
        environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
        return subprocess.check_output([sys.executable, "-B", "-c", script], env=environment, text=True).split()

    return run


def test_a_constant_in_another_file_renews_the_cache(probe):
    assert probe() == ["2", "1.0", "2"]
    CONSTANT.write_text("FACTOR = 3")
    assert probe() == ["3", "1.5", "2"]
    CONSTANT.write_text("FACTOR = 2")
    assert probe() == ["2", "1.0", "0"]


def test_an_edit_during_a_run_spoils_no_generation(probe):
    assert probe(f"import pathlib; pathlib.Path({str(CONSTANT)!r}).write_text('FACTOR = 3')") == ["3", "1.5", "2"]
    CONSTANT.write_text("FACTOR = 2")
    assert probe() == ["2", "1.0", "2"]


def test_a_damaged_entry_is_compiled_again(probe):
    probe()
    zeroed, cut = Path("cache").glob("*/*")
    entry = zeroed.read_bytes()
    zeroed.write_bytes(entry[:300] + bytes(500) + entry[800:])  # Inside the machine code, where pickle sees no fault.
    cut.write_bytes(b"")
    assert probe() == ["2", "1.0", "2"]
    assert probe() == ["2", "1.0", "0"]


def test_only_the_generations_used_last_are_kept(probe):
    probe()
    (used,) = Path("cache").iterdir()
    others = [Path("cache", f"embedgpu-{age:016x}") for age in range(KEPT_GENERATIONS + 2)]
    foreign = Path("cache", "another_program")
    for age, generation in enumerate([*others, used, foreign]):
        generation.mkdir(exist_ok=True)
        os.utime(generation, (1e9 - age, 1e9 - age))
    probe()
    CONSTANT.write_text("FACTOR = 3")
    probe()
    left = set(Path("cache").iterdir())
    assert len(left) == KEPT_GENERATIONS + 1
    assert left > {used, foreign, *others[: KEPT_GENERATIONS - 2]}


@pytest.mark.parametrize("is_cached", [False, True])
def test_ctrl_c_is_not_lost_when_llvm_calls_back_into_python(probe, is_cached):
    script = """if True:
        import signal, sys
        from embedgpu.probe import scaled
        scaled(0.5)

        def interrupt_callback(frame, event, argument):
            if frame.f_code.co_name.startswith("_raw_object_cache_"):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setprofile(interrupt_callback)
        try:
            scaled(1)
        except KeyboardInterrupt:
            print("interrupted", scaled(2))
    """
    if is_cached:
        probe()
    environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
    result = subprocess.run([sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("interrupted 4\n", "")


def test_a_disabled_compiler_gets_a_message(topics):
    command = [*COMMAND, "train", "-trainFile", "train.txt", "-model", "m"]
    result = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "NUMBA_DISABLE_JIT is set" in result.stderr


def test_a_second_run_compiles_nothing(topics):
    script = """if True:
        from embedgpu.cli.main import main
        from embedgpu.compiled.jit import first_compile
        for command in ("train -trainFile train.txt -model m", "test -testFile test.txt -model m",
                        "supervised -input train.txt -output f", "predict f.bin test.txt"):
            assert main(command.split()) == 0
        print("compiled", first_compile.announced)
    """
    outputs = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)]
    assert outputs[1].endswith(b"compiled False\n")


def test_a_filled_cache_serves_where_it_cannot_be_written(probe):
    probe()
    script = "from embedgpu.system import caches; caches.is_writable = lambda folder: False; "
    script += "from embedgpu.probe import scaled; print(scaled(1), len(scaled.stats.cache_misses))"
    environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
    assert subprocess.check_output([sys.executable, "-B", "-c", script], env=environment).split() == [b"2", b"0"]
