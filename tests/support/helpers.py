"""Synthetic data and small conveniences."""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from embedgpu.config.settings import make_settings
from embedgpu.core.model_data import ModelData
from embedgpu.formats import files
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source

CASES = Path(__file__).parents[1] / "cases"
COMMAND = [sys.executable, "-m", "embedgpu"]
TOPICS = 12
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
needs_mpi = pytest.mark.skipif(not MPIEXEC, reason="there is no mpiexec")


def ranks(count, words, expect=0):
    words = [*COMMAND, *words.split()] if isinstance(words, str) else words
    result = subprocess.run([MPIEXEC, "-n", str(count), *words], capture_output=True, text=True, timeout=200)
    assert result.returncode == expect or (expect is None and result.returncode), result.stderr
    return result


def topic_lines(count, seed, labels=1, documents=0, length=6, weighted=False):
    """Each line has one topic, which most of its words and all of its labels belong to."""
    generator = random.Random(seed)

    def words(topic):
        picks = [
            f"w{topic}_{generator.randrange(8)}" if generator.random() < 0.7 else f"stop{generator.randrange(3)}"
            for _ in range(generator.randint(max(1, length // 2), length))
        ]
        return " ".join(f"{word}:{generator.choice([0.5, 1, 2])}" if weighted else word for word in picks)

    lines = []
    for _ in range(count):
        topic = generator.randrange(TOPICS)
        if documents:
            lines.append("\t".join(words(topic) for _ in range(documents)))
        else:
            tags = [topic] if labels == 1 else [f"{topic}_{i}" for i in generator.sample(range(labels + 1), labels)]
            lines.append(" ".join([words(topic), *(f"__label__{tag}" for tag in tags)]))
    return "".join(f"{line}\n" for line in lines)


def read(text, **settings):
    """An untrained model and the corpus of a text."""
    path = Path("input.txt")
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    dictionary, corpus = read_training_data(Source.single(path), make_settings(settings))
    return ModelData.untrained(make_settings(settings), dictionary), corpus


def load(path, **given):
    return files.load(path, given).model


def table(path):
    return load(path).tables.values


def symbols(model):
    return model.dictionary.symbols.as_list()


def bag(corpus, spans):
    """The (row, weight) pairs of two spans."""
    if spans[0] < 0:
        return [(-1 - int(spans[0]), 1.0)]
    positions = [*range(spans[0], spans[1]), *range(spans[2], spans[3])]
    return [(int(corpus.tokens[i]), float(corpus.weights[i]) if len(corpus.weights) else 1.0) for i in positions]


def lines_of(corpus):
    """A corpus as lists of bags."""
    bags = [
        bag(corpus, (start, stop, 0, 0)) for start, stop in zip(corpus.bag_starts, corpus.bag_starts[1:], strict=False)
    ]
    return [bags[start:stop] for start, stop in zip(corpus.line_starts, corpus.line_starts[1:], strict=False)]


def metrics_of(stdout):
    numbers = re.search(
        rb"hit@1: (\S+) hit@10: (\S+) hit@20: (\S+) hit@50: (\S+) mean ranks : (\S+) Total examples : (\d+)\n", stdout
    )
    return dict(
        zip(("hit@1", "hit@10", "hit@20", "hit@50", "mean_rank", "examples"), map(float, numbers.groups()), strict=True)
    )


_NUMBER = re.compile(rb"(?<![^\s\[])(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)(?=[\s\]])")


def assert_same_but_for_rounding(actual, expected):
    actual, expected = _NUMBER.split(actual), _NUMBER.split(expected)
    assert actual[::2] == expected[::2]
    np.testing.assert_allclose(np.array(actual[1::2], float), np.array(expected[1::2], float), rtol=1e-5, atol=1e-5)
