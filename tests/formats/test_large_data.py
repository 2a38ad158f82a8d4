"""Prepared corpora, and streaming a corpus that does not fit."""

import dataclasses
import re
import resource
import shutil
import subprocess
import tracemalloc
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import COMMAND, lines_of, metrics_of, read, topic_lines

import embedgpu
from embedgpu.backends.cpu.engine import CpuEngine
from embedgpu.backends.gpu.device import open_gpu
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus, Extent
from embedgpu.core.shards import cut_into_shards
from embedgpu.formats.prepared import Prepared, prepare
from embedgpu.planning.job import plan_job
from embedgpu.system.memory import host_memory_limit
from embedgpu.text import source, tokens
from embedgpu.training.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("text", "flags"),
    [(topic_lines(300, 0), "-ngrams 2 -bucket 50 -minCount 2"), (topic_lines(300, 0, labels=2), "-trainMode 2"),
     (topic_lines(300, 0) + "__weight__:2 w1_1:3 __label__1\n", "-useWeight 1"),
     (topic_lines(300, 0, documents=3), "-fileFormat labelDoc -trainMode 5")],
    ids=range(4),
)  # fmt: skip
def test_a_prepared_corpus_trains_the_same_model_as_its_text(cli, monkeypatch, text, flags):
    monkeypatch.setattr(source, "BLOCK_SIZE", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "MOST_SYMBOLS_PER_THREAD", 20)
        cli(f"prepare -trainFile - -output corpus {flags}", stdin=text.encode())
    cli(f"train -trainFile - -model a -thread 1 -dim 8 {flags}", stdin=text.encode())
    cli("train -trainFile corpus -model b -thread 1 -dim 8")
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["a", "a.tsv", "b", "b.tsv", "corpus"]
    assert safetensors.numpy.load_file("corpus")["bag_starts"][0] == 0


def test_the_memory_of_prepare_does_not_grow_with_the_tokens(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 100_000)
    monkeypatch.setattr(tokens, "MOST_SYMBOLS_PER_THREAD", 1000)
    text = "".join(" ".join(f"w{line}_{place}" for place in range(500)) + " __label__a\n" for line in range(40))

    def peak(copies):
        Path("train.txt").write_text(text * copies)
        tracemalloc.start()
        try:
            prepare(source.Source.single("train.txt"), Settings(thread=1), "corpus")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # Loads the compiled code.
    added_tokens = 100 * 40 * 500
    assert peak(110) - peak(10) < added_tokens / 2


def test_a_prepared_corpus_refuses_what_it_cannot_honour(cli, topics):
    cli("prepare -trainFile train.txt -output corpus")
    cli("train -trainFile corpus -model m")
    cli("train -trainFile corpus -initModel m -model m")
    cli("train -trainFile test.txt -model other")
    assert "prepared with -minCount 1" in cli("train -trainFile corpus -model m -minCount 2", expect=1).err
    assert "prepared with -trainMode 0" in cli("train -trainFile corpus -model m -trainMode 1", expect=1).err
    assert "another dictionary" in cli("train -trainFile corpus -model m -initModel other", expect=1).err
    assert "a prepared corpus" in cli("test -testFile corpus -model m", expect=1).err
    assert "not an embedgpu model" in cli("test -testFile test.txt -model corpus", expect=1).err


def test_a_corpus_of_format_version_1_opens():
    dictionary, corpus = Prepared(FIXTURES / "v1" / "corpus").read(Settings(thread=1))
    assert dictionary.symbols.as_list() == [b"a", b"b", b"c", b"#x", b"#y"]
    assert lines_of(corpus) == [[[(0, 1), (1, 0.5)], [(3, 1)]], [[(0, 1), (2, 1)], [(3, 1)], [(4, 1)]]]
    assert corpus.line_weights.tolist() == [1, 2]


def test_a_damaged_corpus_is_refused_or_harmless():
    whole, refused = (FIXTURES / "v1" / "corpus").read_bytes(), 0
    body = 8 + int.from_bytes(whole[:8], "little")
    for place in range(body, len(whole)):
        for damaged in (whole[:place], whole[:place] + b"\x7f" + whole[place + 1 :]):
            Path("corpus").write_bytes(damaged)
            try:
                embedgpu.train("corpus", dim=2, epoch=1, device="cpu")
            except embedgpu.EmbedGPUError:
                refused += 1
    assert refused > 1.5 * (len(whole) - body)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_refuses_its_part_of_a_damaged_corpus_or_reads_it_safely(rank):
    """The part is gathered before it is checked."""
    whole, refused = (FIXTURES / "v1" / "corpus").read_bytes(), 0
    for place in range(8 + int.from_bytes(whole[:8], "little"), len(whole)):
        for byte in (b"\x7f", b"\xff"):
            Path("corpus").write_bytes(whole[:place] + byte + whole[place + 1 :])
            try:
                Prepared(Path("corpus"), source.Share(rank, 2)).read(Settings(thread=1))
            except embedgpu.EmbedGPUError:
                refused += 1
    assert refused > 100


def test_shards_hold_every_line_once_and_mix_a_sorted_file():
    _, corpus = read(
        "".join(f"__weight__:{i} w{i}:{i % 5} {'x ' * (i % 7)}__label__{i // 1000}\n" for i in range(4000)),
        use_weight=True,
    )
    shards = [shard.gather(np.empty(shard.nbytes, np.uint8), 2) for shard in cut_into_shards(corpus, 5, seed=0)]
    numbered = [pair for shard in shards for pair in zip(shard.line_weights.tolist(), lines_of(shard), strict=True)]
    assert sorted(numbered) == list(enumerate(lines_of(corpus)))
    assert [len({line[1][0][0] for line in lines_of(shard)}) for shard in shards] == [4] * 5


@pytest.mark.parametrize("misalignment", range(0, 64, 8))
@pytest.mark.parametrize("weighted", [False, True])
def test_gathering_copies_lines_of_every_length_and_stays_in_its_buffer(misalignment, weighted):
    lines = [" ".join(f"w{size + i}:{i + 2}" for i in range(size)) + " __label__a\n" for size in range(1, 70)]
    _, corpus = read("".join(lines), use_weight=weighted)
    (shard,) = cut_into_shards(corpus, 1, seed=0)
    memory = np.full(shard.nbytes + 128, 255, np.uint8)
    before, buffer, after = np.split(memory, [misalignment, misalignment + shard.nbytes])
    for copied, original in zip(shard.gather(buffer, 3), corpus, strict=True):
        np.testing.assert_array_equal(copied, original)
    assert (before == 255).all() and (after == 255).all()


@pytest.mark.parametrize("epochs_per_copy", [0.1, 2.5])
@pytest.mark.parametrize("flags", ["", "-trainWord 1 -validationFile test.txt -saveEveryEpoch 1"])
def test_streaming_trains_as_well_as_a_resident_corpus(cli, topics, device, monkeypatch, epochs_per_copy, flags):
    Path("train.txt").write_text(
        "".join(sorted(topic_lines(4000, 0).splitlines(True), key=lambda line: line.split()[-1]))
    )
    command = f"train -trainFile train.txt -model m -dim 16 -loss softmax -epoch 7 -device {device} {flags}"
    resident = re.findall(rb"Train error : (\S+)", cli(command).out)
    for engine in (CpuEngine, GpuEngine):
        monkeypatch.setattr(engine, "corpus_room", lambda self, corpus: 100_000)
        monkeypatch.setattr(engine, "epochs_per_copy", lambda self, job: epochs_per_copy)
    result = cli(command)
    assert re.search(f"streaming .* shards, {7 if epochs_per_copy < 1 else 3} times", result.err)
    streamed = re.findall(rb"Train error : (\S+)", result.out)
    assert len(streamed) == 7
    assert float(streamed[-1]) == pytest.approx(float(resident[-1]), rel=0.03)
    assert metrics_of(cli("test -testFile test.txt -model m").out)["hit@1"] > 0.9


@pytest.mark.gpu
def test_shards_of_unequal_sizes_do_not_fragment_the_gpus_memory():
    gpu, random, held = open_gpu(0), np.random.default_rng(0), deque(maxlen=2)
    pool, largest = gpu.cupy.get_default_memory_pool(), Corpus.empty(Extent(2_000_000, 100_000, 5000, False, False))
    with gpu.active(), gpu.cupy.cuda.Stream():
        gpu.release_memory()
        pool.set_limit(size=pool.total_bytes() + 3 * largest.nbytes + 10_000)
        try:
            for share in random.uniform(0.9, 1, 200):
                held.append(gpu.upload_fields(Corpus(*(array[: int(share * len(array))] for array in largest))))
        finally:
            pool.set_limit(size=0)
    assert len(held[-1].tokens) == int(share * len(largest.tokens))


def test_preparing_and_training_under_a_memory_cap(device, cli):
    """The corpus takes 480 MB. The host may use 400 MB, or the GPU 200 MB."""
    Path("part").write_text("".join(f"{chr(97 + i % 12)} {'z ' * 998}__label__{i % 12}\n" for i in range(6000)))
    cli("prepare -trainFile part -output corpus")
    cli(f"train -trainFile corpus -model m -epoch 1 -dim 4 -device {device}")  # Compiling needs memory of its own.
    with Path("train.txt").open("wb") as file:
        for _ in range(20):
            with Path("part").open("rb") as part:
                shutil.copyfileobj(part, file)

    def run(command, capped):
        def limit():
            if capped == "cpu":
                resource.setrlimit(resource.RLIMIT_DATA, (400_000_000,) * 2)

        words = ["env", "CUPY_GPU_MEMORY_LIMIT=200000000", *COMMAND, *command.split(), "-thread", "1"]
        result = subprocess.run(words, capture_output=True, text=True, preexec_fn=limit)
        assert result.returncode == 0, result.stderr
        return result.stderr

    run("prepare -trainFile train.txt -output corpus", "cpu")
    assert Path("corpus").stat().st_size > 480_000_000
    err = run(f"train -trainFile corpus -model m -epoch 1 -dim 4 -dropoutLHS 0.9 -device {device}", device)
    assert "streaming" in err and "trained on 120,000 examples" in err
    for name in ("corpus", "train.txt"):
        Path(name).unlink()


@pytest.mark.skipif((host_memory_limit() or 0) < 20e9, reason="needs 20 GB of memory")
def test_tokens_past_2_to_the_31_train_like_any_others(backend):
    tables = []
    for skipped in (0, 2**31 + 5):
        model, corpus = read(topic_lines(40, 0), dim=8, train_word=True, adagrad=False, margin=1)
        tokens = np.zeros(skipped + len(corpus.tokens), np.int32)  # Pages that are never written take no memory.
        tokens[skipped:] = corpus.tokens
        job = dataclasses.replace(
            plan_job(model, corpus, serial=True),
            corpus=corpus._replace(tokens=tokens, bag_starts=corpus.bag_starts + skipped),
        )
        engine = backend.engine(job, model.tables)
        if engine.corpus_room(job.corpus) < job.nbytes:
            pytest.skip("needs 9 GB on the device")
        trainer = Trainer(job, engine)
        assert trainer.train(0, trainer.tiles)[0] > 0
        engine.write_back()
        trainer.close()
        tables.append(model.tables.values)
    np.testing.assert_allclose(*tables, atol=1e-5)
