"""`embedgpu classify` on folders, trees and patterns."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from corpora import RECORDS, TEXTS, TREE, column, names_in, read, read_tree, save, topic_model
from helpers import needs_mpi, ranks

from embedgpu.cli import corpus
from embedgpu.core.corpus import Share
from embedgpu.curation import running
from embedgpu.curation.jobs import Job
from embedgpu.prediction import pipeline
from embedgpu.system.threads import available_cores


@pytest.fixture(autouse=True)
def model(crawl):
    return topic_model()


def assert_labelled(records, model):
    found = model.predict(TEXTS, 1)
    assert [record.pop("label") for record in records] == found.labels[:, 0].tolist()
    np.testing.assert_allclose([record.pop("score") for record in records], found.scores[:, 0], atol=1e-5)
    assert records == RECORDS


@pytest.mark.parametrize("inputs", ["crawl", "crawl/", "crawl/**", "crawl/*", "crawl/**/*.*"])
def test_a_tree_gives_a_tree_of_the_same_shape(cli, device, model, inputs, monkeypatch):
    monkeypatch.setattr(running, "THREADS_PER_FILE", 1)
    for name in ("README.md", "2024/_SUCCESS", "2024/.a.parquet.crc", ".git/config", "_temporary/a.jsonl"):
        Path("crawl", name).parent.mkdir(exist_ok=True)
        Path("crawl", name).write_text("w1_1\n")
    result = cli(f"classify m.bin {inputs} -output out -device {device}")
    assert "Classified 240 records in 5 files." in result.err and "'crawl/README.md'" in result.err
    assert_labelled(read_tree("out"), model)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("crawl/*/*.zst", ["2023/a.jsonl.zst"]),
        ("crawl/2023/**/*.gz", ["deep/a.jsonl.gz"]),
        ("crawl/2024 crawl/2023/deep crawl/b.csv", ["2024/a.parquet", "b.csv", "deep/a.jsonl.gz"]),
        ("crawl/b.jsonl other/x/b.jsonl", ["crawl/b.jsonl", "other/x/b.jsonl"]),
        ("other/[1].jsonl crawl/b.csv", ["[1].jsonl", "b.csv"]),
    ],
)
def test_the_names_of_the_results(cli, inputs, expected):
    save("other/x/b.jsonl", RECORDS[:1])
    save("other/[1].jsonl", RECORDS[:1])
    cli(f"classify m.bin {inputs} -output out")
    assert names_in("out") == expected


@pytest.mark.parametrize("inputs", ["cache", "cache/**/*.*", "cache/**/**/*", "cache/*"])
def test_links_are_followed_and_no_folder_is_read_twice(cli, inputs):
    Path("cache").mkdir()
    Path("cache/one.jsonl").symlink_to("../crawl/b.jsonl")
    Path("cache/again").symlink_to(".")
    Path("cache/year").symlink_to("../crawl/2024")
    Path("cache/year again").symlink_to("year")
    cli(f"classify m.bin {inputs} -output out")
    assert names_in("out") == ["one.jsonl", "year/a.parquet"]


@pytest.mark.parametrize("inputs", ["crawl", "crawl/**/*.*"])
def test_results_inside_the_input_are_not_read_by_the_next_run(cli, model, inputs):
    cli(f"classify m.bin {inputs} -output crawl/out")
    assert "Skipped 5 files" in cli(f"classify m.bin {inputs} -output crawl/out").err
    assert_labelled(read_tree("crawl/out"), model)
    assert "Classified 240 records" in cli(f"classify m.bin {inputs} -scoresOnly 1 -output crawl/2023/scores").err
    assert "Classified 240 records" in cli("classify m.bin crawl -output elsewhere").err


def test_results_that_are_an_input_are_not_replaced(cli):
    cli("classify m.bin crawl -output out")
    assert "also an input" in cli("classify m.bin out -scoresOnly 1 -output out/2023", expect=1).err


def test_a_pattern_can_ask_for_what_a_folder_passes_over(cli):
    Path("crawl/load.py").write_text("w1_1\n")
    Path("crawl/empty.csv").touch()
    assert "passed over 'crawl/load.py'" in cli("classify m.bin crawl -field text -output out").err
    assert names_in("out") == [*TREE, "empty.csv"]
    cli("classify m.bin */*.py -output code")
    assert names_in("code") == ["crawl/load.py"]


def test_a_failure_names_the_result_that_it_leaves(cli):
    cli("classify m.bin crawl -output out")
    Path("crawl/b.jsonl").write_text("broken\n")
    assert "'out/b.jsonl' is left from an earlier run" in cli("classify m.bin crawl -output out", expect=1).err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_full_disk_is_named_and_ends_the_job(cli, name):
    save(name, RECORDS * 10)
    for words in ("-output /dev/full -rejected rest", "-output kept -rejected /dev/full"):
        assert "Cannot write '/dev/full'" in cli(f"classify m.bin {name} -keep 0,1,2,3,4,5 {words}", expect=1).err
    Path("out").mkdir()
    Path("out", name).symlink_to("/dev/full")
    assert "error: Cannot write" in cli(f"classify m.bin {name} crawl/b.csv -output out -thread 1", expect=1).err
    assert not Path("out/b.csv").exists()


def classify_into(stdout, words):
    command = [sys.executable, "-m", "embedgpu", "classify", "m.bin", *words.split(), "-device", "cpu"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("name", ["crawl/b.csv", "crawl/b.jsonl"])
def test_a_full_standard_output_is_named(name):
    with Path("/dev/full").open("wb") as full:
        result = classify_into(full, name)
    assert result.returncode == 1
    assert result.stderr.endswith("error: Cannot write to standard output: No space left on device.\n")


def test_a_reader_that_leaves_is_reported_only_if_a_file_is_left_undone():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        alone = classify_into(pipe, "crawl/b.jsonl")
        with_file = classify_into(pipe, "crawl/b.jsonl -keep 0,1,2,3,4,5 -rejected rest.jsonl")
    assert (alone.returncode, with_file.returncode) == (141, 1)
    assert "error" not in alone.stderr
    assert with_file.stderr.endswith("error: Cannot write to standard output: Broken pipe.\n")
    assert not Path("rest.jsonl").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("crawl", "need a folder as -output"),
        ("crawl -output crawl", "also an input"),
        ("crawl -output crawl/2023", "also an input"),
        ("crawl -output out -json crawl/b.jsonl", "also an input"),
        ("crawl -output out -json out/b.jsonl", "2 results would be named"),
        ("crawl -keep 1 -output out -rejected out/", "would replace the other"),
        ("crawl -output out -model n.bin -json n.bin", "also an input"),
        ("crawl -keep 1 -output out -rejected rest.jsonl", "Name a folder"),
        ("empty -output out", "has no file"),
        ("crawl/*.txt -output out", "No file matches"),
        ("s3://bucket/crawl/ -output out", "Ray Data"),
        ("crawl -output gs://bucket/out/", "Ray Data"),
        ("crawl/b.jsonl -model https://example.org/m.bin", "is a URL"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, words, message):
    Path("empty").mkdir()
    Path("n.bin").write_bytes(Path("m.bin").read_bytes())
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert message in cli(f"classify m.bin {words}", expect=1).err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_the_summary_of_a_resumed_job_is_that_of_the_whole(cli):
    command = "classify m.bin crawl -keep 1,2 -threshold 0.3 -output out -rejected rest -json -"
    whole = json.loads(cli(command).out)
    Path("rest/2024/a.parquet").unlink()
    result = cli(command)
    assert "Classified 70 records. Skipped 4 files" in result.err
    resumed = json.loads(result.out)
    assert resumed == whole | {"skipped_files": 4, "seconds": resumed["seconds"]}


def test_the_bar_counts_the_bytes_of_the_whole_job(cli, monkeypatch):
    import tqdm

    bars = []
    monkeypatch.setattr(corpus, "can_show_bar", lambda: True)
    monkeypatch.setattr(tqdm.tqdm, "__exit__", lambda bar, *_: bars.append((bar.n, bar.total, bar.postfix)))
    size = sum(Path("crawl", name).stat().st_size for name in TREE)
    for _ in range(2):
        cli("classify m.bin crawl -output out")
    assert bars == [(size, size, "5 of 5 files")] * 2


@pytest.mark.skipif(sys.platform != "linux" or available_cores() < 2, reason="it needs fork and two cores")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_small_files_are_done_by_several_processes(cli, model, monkeypatch):
    monkeypatch.setattr(running, "FEWEST_FOR_PROCESSES", 100)
    do = running.Runner.do

    def noting_the_process(*arguments):
        Path(f"process {os.getpid()}").touch()
        return do(*arguments)

    monkeypatch.setattr(running.Runner, "do", noting_the_process)
    for number in range(120):
        save(f"small/{number:03}.jsonl.gz", RECORDS[2 * number : 2 * number + 2])
    Path("small/060b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "w1_1"}\n')[:-9])
    result = cli("classify m.bin small -output out", expect=1)
    assert "'small/060b.jsonl.gz' cannot be read" in result.err and "1 of 121 files failed" in result.err
    assert_labelled([record for name in names_in("out") for record in read(f"out/{name}")], model)
    assert len(list(Path().glob("process *"))) > 1
    assert "Skipped 120 files" in cli("classify m.bin small -output out", expect=1).err


def test_ranks_get_equal_shares_of_the_bytes():
    jobs = [Job(str(size), size, ()) for size in range(1, 13)]
    shares = [running.own_share(jobs, Share(number, 3)) for number in range(3)]
    assert sorted(job for share in shares for job in share) == sorted(jobs)
    assert [sum(job.size for job in share) for share in shares] == [26, 26, 26]


@needs_mpi
def test_ranks_find_one_threshold_for_the_whole_tree(cli):
    command = "classify m.bin crawl -keep 3 -top 25% -output"
    cli(f"{command} alone")
    result = ranks(2, f"{command} out -distributed mpi")
    assert result.stderr.count("The top 25%") == 1 and "and kept 60." in result.stderr
    assert column(read_tree("out"), "id") == column(read_tree("alone"), "id")


@pytest.mark.parametrize(("name", "slow"), [("a.jsonl.gz", 9), ("a.jsonl.zst", 19), ("a.parquet", 19)])
def test_a_higher_level_compresses_more(cli, monkeypatch, name, slow):
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", 1 << 20)
    save(name, RECORDS)
    for level in (1, slow):
        cli(f"classify m.bin {name} -compressLevel {level} -output {level}/")
    assert read(f"1/{name}") == read(f"{slow}/{name}")
    assert Path(f"{slow}/{name}").stat().st_size < Path(f"1/{name}").stat().st_size
    assert "must be at most" in cli(f"classify m.bin {name} -compressLevel 23 -output out/", expect=1).err
    assert "has no effect" in cli("classify m.bin crawl/b.jsonl -compressLevel 3").err


def test_the_command_does_not_wait_for_pandas_to_be_imported():
    words = [sys.executable, "-X", "importtime", "-m", "embedgpu", "classify", "m.bin", "crawl", "-output", "out"]
    log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert "pyarrow.parquet" in log and "pandas.core" not in log and names_in("out") == list(TREE)
