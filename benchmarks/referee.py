"""Scoring any trainer's vectors by one rule, with none of embedgpu's reading or ranking code.

Every item of a test line is the answer in turn, so two models differ by their weights alone. A candidate equal
to the answer does not compete; any other tie counts against the model.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import sparse, stats

import embedgpu
from benchmarks.tasks import Task

Bag = tuple[tuple[int, float], ...]
_QUERIES_AT_ONCE = 1000
WORD_RATINGS = ("wordsim353.tsv", "simlex999.txt")


def word_similarity(ratings: Path, rows: Mapping[bytes, int], table: np.ndarray) -> float:
    """Spearman's correlation, over the rated pairs whose words both have rows."""
    ours, theirs = [], []
    for line in ratings.read_bytes().lower().splitlines():
        *words, rating = line.split()
        if all(word in rows for word in words):
            a, b = (table[rows[word]] for word in words)
            ours.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
            theirs.append(float(rating))
    return float(stats.spearmanr(ours, theirs).statistic)


def word_similarities(data: Path, model: embedgpu.Model) -> list[float]:
    """On each of `WORD_RATINGS`."""
    rows, table = {os.fsencode(word): row for row, word in enumerate(model.words)}, model.word_vectors(model.words)
    return [word_similarity(data / "word_eval" / name, rows, table) for name in WORD_RATINGS]


class Referee:
    def __init__(self, task: Task, data: Path, symbols: list[bytes], table: np.ndarray) -> None:
        self.task, self.data, self.table, self.settings = task, data, table, task.settings
        self.rows = {symbol: row for row, symbol in enumerate(symbols)}
        prefix = self.settings.get("label", "__label__").encode()
        self.is_label = [symbol.startswith(prefix) for symbol in symbols]

    def score(self) -> float:
        if not np.isfinite(self.table).all():
            return 0.0
        return self._word_similarity() if self.task.metric == "wordsim353" else self._hits()

    def _word_similarity(self) -> float:
        return word_similarity(self.data / "word_eval" / "wordsim353.tsv", self.rows, self.table)

    def _bag(self, text: bytes) -> Bag:
        features = []
        for token in text.split():
            symbol, _, weight = token.partition(b":") if self.settings.get("use_weight") else (token, b"", b"")
            if symbol in self.rows:
                features.append((self.rows[symbol], float(weight or 1)))
        return tuple(features)

    def _vectors(self, bags: list[Bag]) -> np.ndarray:
        features, sizes = np.array([feature for bag in bags for feature in bag]), np.array(list(map(len, bags)))
        entries = features[:, 1].astype(np.float32), features[:, 0].astype(int), np.append(0, sizes.cumsum())
        sums = sparse.csr_array(entries, (len(bags), len(self.table))) @ self.table
        divisors = np.sqrt(sizes) if self.settings.get("similarity") == "dot" else np.linalg.norm(sums, axis=1)
        return sums / np.maximum(divisors, 1e-9).astype(np.float32)[:, None]

    def _questions(self) -> Iterator[tuple[Bag, Bag, float]]:
        """Input, answer, and the share of its line."""
        mode, generator = self.settings.get("train_mode", 0), np.random.default_rng(0)
        for line in (self.data / self.task.folder / "test.txt").read_bytes().splitlines():
            if self.settings.get("file_format") == "labelDoc":
                bags = list(map(self._bag, line.split(b"\t")))
                words, items = (bags[0], list(filter(None, bags[1:]))) if mode == 0 else ((), list(filter(None, bags)))
            else:
                bag = self._bag(line)
                words = tuple(feature for feature in bag if not self.is_label[feature[0]])
                items = [(feature,) for feature in bag if self.is_label[feature[0]]]
            if mode == 4:
                yield from [(words + items[0], items[1], 1.0)] if len(items) > 1 else []
                continue
            for place, item in enumerate(items if (words if mode == 0 else len(items) > 1) else []):
                if mode == 3:
                    pair = words + item, items[(place + generator.integers(1, len(items))) % len(items)]
                else:
                    rest = sum(items[:place] + items[place + 1 :], ()) if mode else ()
                    pair = (words + item, rest) if mode == 2 else (words + rest, item)
                yield *pair, 1 / len(items)

    def _hits(self) -> float:
        if self.task.basedoc:
            bags = list(map(self._bag, (self.data / self.task.folder / self.task.basedoc).read_bytes().splitlines()))
        else:
            bags = [((row, 1.0),) for row, is_label in enumerate(self.is_label) if is_label]
        places = defaultdict(list)
        for place, bag in enumerate(bags):
            places[bag].append(place)
        candidates, questions, k = (
            self._vectors(bags),
            list(self._questions()),
            int(self.task.metric.removeprefix("hit@")),
        )
        hits = []
        for first in range(0, len(questions), _QUERIES_AT_ONCE):
            batch = questions[first : first + _QUERIES_AT_ONCE]
            inputs, answers = self._vectors([each[0] for each in batch]), self._vectors([each[1] for each in batch])
            ahead = inputs @ candidates.T >= (inputs * answers).sum(axis=1, keepdims=True)
            for row, (_, answer, _) in zip(ahead, batch, strict=True):
                hits.append(np.count_nonzero(row) - np.count_nonzero(row[places.get(answer, [])]) < k)
        return float(np.average(hits, weights=[share for *_, share in questions]))


def score_vectors(task: Task, data: Path, symbols: list[bytes], table: np.ndarray) -> float:
    return Referee(task, data, symbols, table).score()


def score_model(task: Task, data: Path, model: embedgpu.Model) -> float:
    symbols = [os.fsencode(str(symbol)) for symbol in (*model.words, *model.labels)]
    return score_vectors(task, data, symbols, model.lhs_table[: len(symbols)])


def score_file(task: Task, data: Path, path: Path) -> float:
    """A TSV, or the `symbols` and `table` of a NumPy archive."""
    if path.suffix == ".tsv":
        return score_tsv(task, data, path)
    with np.load(path) as archive:
        return score_vectors(task, data, archive["symbols"].tobytes().split(b"\n"), archive["table"])


def score_tsv(task: Task, data: Path, path: Path) -> float:
    rows = [line.split(b"\t") for line in path.read_bytes().split(b"\n") if line]
    return score_vectors(task, data, [row[0] for row in rows], np.array([row[1:] for row in rows], np.float32))
