"""The data and the scores of sentence vectors: likeness, search, and a classifier from few examples."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Bench

SEARCHES = "scifact", "cranfield", "squad_unseen"
Embed = Callable[[list[str]], np.ndarray]


def rows_of(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8").split("\n")[:-1]]


def joined_pairs(bench: Bench) -> Path:
    path = bench.scratch / "pairs.txt"
    path.write_bytes(b"".join(each.read_bytes() for each in sorted((bench.data / "pairs").glob("*.tsv"))))
    return path


def unit_vectors(embed: Embed, texts: list[str]) -> np.ndarray:
    vectors = embed(texts)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)


def stsb(embed: Embed, data: Path, part: str = "test") -> float:
    """The rank correlation of cosines with people's ratings."""
    from scipy.stats import spearmanr

    first, second, rated = map(list, zip(*rows_of(data / "stsb" / f"{part}.tsv"), strict=True))
    cosines = np.sum(unit_vectors(embed, first) * unit_vectors(embed, second), axis=1)
    return round(float(spearmanr(cosines, np.array(rated, float))[0]), 4)


class Search(NamedTuple):
    documents: dict[str, str]
    queries: dict[str, str]  # Those that are judged.
    qrels: dict[str, dict[str, int]]

    @classmethod
    def of(cls, data: Path, name: str, part: str = "test") -> "Search":
        if name == "squad_unseen":
            places = {row[0]: str(place) for place, row in enumerate(rows_of(data / name / "basedoc.txt"))}
            pairs = dict(enumerate(rows_of(data / name / f"{part}.txt")))
            queries = {str(place): query for place, (query, _) in pairs.items()}
            qrels = {str(place): {places[answer]: 1} for place, (_, answer) in pairs.items()}
            return cls({place: text for text, place in places.items()}, queries, qrels)
        documents, queries = (
            {row[0]: row[1] for row in rows_of(data / name / each)} for each in ("corpus.tsv", "queries.tsv")
        )
        qrels = {}
        for query, document, grade in rows_of(data / name / f"qrels_{part}.tsv"):
            qrels.setdefault(query, {})[document] = int(grade)
        return cls(documents, {key: queries[key] for key in qrels}, qrels)

    def pairs(self) -> list[str]:
        return [f"{self.queries[query]}\t{self.documents[key]}" for query, keys in self.qrels.items() for key in keys]


def few_shots(data: Path, seed: int, each: int = 10) -> list[str]:
    """Lines of `clinc150`, with so many for each intent."""
    lines = (data / "clinc150" / "train.txt").read_text("utf-8").splitlines()
    by_label: dict[str, list[str]] = {}
    for place in np.random.default_rng(seed).permutation(len(lines)):
        by_label.setdefault(lines[place].split()[-1], []).append(lines[place])
    return [line for own in by_label.values() for line in own[:each]]
