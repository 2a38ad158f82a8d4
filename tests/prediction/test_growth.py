"""Memory and work grow no faster than the job, and cutting a job into batches changes no result."""

import dataclasses
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines
from scipy import sparse

import embedgpu
from embedgpu.backends.cpu import ranking as cpu_ranking
from embedgpu.core import exclusions
from embedgpu.prediction import pipeline, ranking
from embedgpu.text import reader, source

READER = 36 << 20  # What reading sets aside, whatever the size of the text.


def peak_of(work):
    """In bytes. A first run loads the compiled code."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def ladder(labels, device="cpu"):
    """For the word q, label i has rank i + 1. For r the order is reversed."""
    Path("m.tsv").write_text("q\t1\nr\t-1\n" + "".join(f"#{i}\t{labels - i}\n" for i in range(labels)))
    return embedgpu.load("m.tsv", label="#", similarity="dot", device=device, thread=1)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(exclusions, "IDS_PER_BATCH", 20_000)
    monkeypatch.setattr(ranking, "NUMBERS_PER_BATCH", 50_000)
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", 1 << 14)
    monkeypatch.setattr(pipeline, "LARGEST_PAGE", 1 << 14)


def test_an_input_with_many_answers_is_filtered_in_linear_memory(small_batches):
    model, lines = ladder(3000), [f"q #{i}" for i in range(3000)]
    assert model.evaluate(lines, filter_by=[lines], k=1).precision_at_k == 1
    assert peak_of(lambda: model.evaluate(lines, filter_by=[lines])) < READER + 3000 * 3000 / 2


def test_the_entries_of_a_matrix_do_not_become_python_objects():
    matrix = sparse.csr_array(np.random.default_rng(0).random((2000, 1000)))
    assert peak_of(lambda: embedgpu.train(labels=matrix, train_mode=1, epoch=0)) < 100 * matrix.nnz


def test_many_equal_candidates_are_left_out_in_linear_memory(small_batches):
    model, lines = ladder(2), ["q #1"] * 3000
    index = model.index(["#1"] * 3000 + ["#0"])
    assert model.evaluate(lines, basedoc=index).mean_rank == 2
    assert peak_of(lambda: model.evaluate(lines, basedoc=index)) < READER + 3000 * 3000 / 2
    assert peak_of(lambda: model.predict(lines, candidates=index, exclude_input=True)) < READER + 3000 * 3000 / 2


def test_each_excluded_score_reaches_the_ranking_loop_once(monkeypatch):
    """However often the data repeats an answer, and however many strips the candidates fill."""
    model, handed, rank = ladder(2000), [], cpu_ranking._rank
    monkeypatch.setattr(cpu_ranking, "_rank", lambda *each: (handed.append(len(each[0].excluded)), rank(*each)))
    line = "q " + " ".join(f"#{i}" for i in range(0, 2000, 2))
    model.evaluate([line] * 10, filter_by=[[line] * 50])
    assert handed == [10 * 1000, 0]  # For the ranks, and for precision, where the true answers compete.


@pytest.mark.parametrize("seed", range(4))
def test_filtered_metrics_follow_their_definition(device, monkeypatch, seed):
    monkeypatch.setattr(exclusions, "IDS_PER_BATCH", 15)
    generator, model, k = random.Random(seed), ladder(12, device), 3
    test, known = ([(generator.choice("qr"), generator.randrange(12)) for _ in range(size)] for size in (9, 4))
    offered = generator.choices(range(12), k=20)
    ranks, listed = [], []
    for word, answer in test:
        sign = 1 if word == "q" else -1
        rivals = [label for label in offered if label == answer or (word, label) not in test + known]
        ranks.append(1 + sum(sign * label < sign * answer for label in rivals))
        listed.append([label == answer for label in sorted(rivals, reverse=sign < 0)[:k]])
    test, known = ([f"{word} #{label}" for word, label in pairs] for pairs in (test, known))
    result = model.evaluate(test, filter_by=[known], basedoc=[f"#{label}" for label in offered], k=k)
    assert (result.mean_rank, result.precision_at_k, result.recall_at_k) == pytest.approx(
        (np.mean(ranks), np.concatenate(listed).mean(), np.mean(list(map(any, listed))))
    )


def test_long_listings_of_a_test_take_bounded_memory(small_batches):
    model, lines = ladder(200), ["q #7"] * 1500
    assert peak_of(lambda: model.evaluate(lines, k=200)) < 1500 * 200 * 4
    assert peak_of(lambda: model.evaluate(lines[:500], k=200, prediction_file="p")) < 500 * 200 * 8
    assert Path("p").read_text().count("(++)") == 500 and "Example 499:" in Path("p").read_text()


def test_predict_writes_long_listings_in_bounded_memory(cli, monkeypatch):
    monkeypatch.setattr(ranking, "NUMBERS_PER_BATCH", 64_000)
    ladder(100)

    def peak(lines):
        Path("lines.txt").write_text("q\n" * lines)
        return peak_of(lambda: cli("predict m.tsv lines.txt -K 100 -label # -device cpu -thread 1 -output out"))

    assert peak(350) - peak(50) < 300 * 100 * 4
    assert len(Path("out").read_text().splitlines()) == 50


@pytest.mark.parametrize("query", ["predict", "embed", "nearest", "word_vectors"])
def test_a_long_list_takes_little_memory_beyond_its_result(small_batches, query):
    lines = topic_lines(50, 0).splitlines()
    model = embedgpu.supervised(lines, minn=2, maxn=6, bucket=100, dim=4, device="cpu", thread=1)
    text = "extraordinarily w1_1 " * 10
    few, many = (peak_of(lambda: getattr(model, query)([text] * count)) for count in (200, 2200))  # noqa: B023
    assert many - few < 2000 * len(text)


def test_batches_change_no_result(device, monkeypatch):
    lines = topic_lines(80, 0).splitlines()
    model, labels = embedgpu.train(lines, dim=4, device=device), [[line.split()[-1]] for line in lines]

    def results():
        found = model.predict(iter(["", *lines[1:]]), 3, labels=[[], *labels[1:]], exclude_input=True)
        metrics = dataclasses.asdict(model.evaluate(lines, prediction_file="p", exclude_lhs=True))
        sums = [metrics.pop(name) for name in ("mrr", "ndcg_at_k", "mean_recall_at_k")]  # Their order rounds them.
        vectors = model.embed(lines), model.word_vectors(lines)
        return (dataclasses.astuple(found), vectors, metrics, Path("p").read_text()), sums

    whole, whole_sums = results()
    monkeypatch.setattr(ranking, "NUMBERS_PER_BATCH", 300)
    batched, batched_sums = results()
    np.testing.assert_equal(batched, whole)
    assert batched_sums == pytest.approx(whole_sums, rel=1e-12)


@pytest.mark.parametrize("labels", [None, [[]] * 5001], ids=["texts", "with labels"])
def test_a_bad_weight_in_the_last_batch_costs_only_its_token(small_batches, caplog, labels):
    Path("m.tsv").write_text("a\t1\nb\t-1\n")
    vectors = embedgpu.load("m.tsv", use_weight=True).embed(["a"] * 5000 + ["a:inf b"], labels=labels)
    assert vectors.ravel().tolist() == [1] * 5000 + [-1]
    assert "'a:inf' count as unknown words" in caplog.text


def test_a_test_set_in_parts_gives_the_same_report(cli, topics, device, monkeypatch):
    lines = topic_lines(300, 1, labels=3).splitlines()
    embedgpu.train(lines, dim=4, model="m", device="cpu")
    Path("test.txt").write_text("\n".join([*lines[:150], *["no label here"] * 400, *lines[150:]]))

    def report():
        result = cli(f"test m test.txt -allMetrics 1 -predictionFile p -device {device}")
        assert result.err.count("skipped") == 1 and "400 of 700 lines" in result.err and "Line 151 has" in result.err
        return result.out, Path("p").read_text()

    whole = report()
    monkeypatch.setattr(source, "BLOCK_SIZE", 300)
    monkeypatch.setattr(reader, "PART_BYTES", 1000)
    assert report() == whole


def test_a_test_set_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 50_000)
    monkeypatch.setattr(reader, "PART_BYTES", 50_000)
    model = ladder(3)

    def peak(lines):
        Path("test.txt").write_text("q q #1\n" * lines)
        return peak_of(lambda: model.evaluate("test.txt"))

    assert peak(300_000) - peak(30_000) < 270_000


def test_a_huge_vocab_size_is_refused_and_a_large_one_is_only_a_limit():
    common = {"train_mode": 5, "tokenizer": "sentencepiece", "epoch": 0, "dim": 2}
    with pytest.raises(embedgpu.SettingsError, match="-vocabSize must be at most"):
        embedgpu.train(["sing ring king"], vocab_size=2_000_000_000, **common)
    large, usual = (embedgpu.train(["sing ring king"], vocab_size=size, **common) for size in (10**9, 8000))
    assert large.words == usual.words


def test_a_huge_vocab_size_is_refused_before_any_text_is_read():
    lines = iter(["sing ring king"])
    with pytest.raises(embedgpu.SettingsError, match="-vocabSize must be at most"):
        embedgpu.train(lines, train_mode=5, tokenizer="sentencepiece", vocab_size=2_000_000_000)
    assert list(lines) == ["sing ring king"]


@pytest.mark.parametrize("command", ["query_predict", "query_nn"])
def test_the_query_tools_write_long_listings_in_bounded_memory(cli, small_batches, monkeypatch, command):
    monkeypatch.setattr("embedgpu.cli.tools.emit", len)
    ladder(100)
    line = f"{command} m.tsv 100 -label # -thread 1"
    few, many = (peak_of(lambda: cli(line, stdin=b"q\n" * count)) for count in (100, 700))  # noqa: B023
    assert many - few < 600 * 100 * 4
