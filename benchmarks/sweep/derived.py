"""The sweep's data sets that follow from others. The peers' recorded scores hold for exactly these lines."""

import math
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

Lines = list[bytes]
_RARE, _COMMON, _COMMON_PER_RARE = b"__label__2", b"__label__1", 99


def _lines(path: Path) -> Lines:
    return path.read_bytes().split(b"\n")[:-1]


def _shuffled(lines: Lines) -> Lines:
    return random.Random(0).sample(lines, len(lines))


def _graph(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Each triple gives two lines, which ask for its tail and for its head."""

    def questions(triples: Lines) -> Lines:
        lines = []
        for head, relation, tail in (triple.split(b"\t") for triple in triples):
            lines += [
                b"%s %s __label__%s" % (head, relation, tail),
                b"%s reverse%s __label__%s" % (tail, relation, head),
            ]
        return lines

    return _shuffled(questions(train)), questions(test)


def _rare_class(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Two classes at 99 to 1. Only the rare one is tested, so P@1 is its recall."""
    rare, rare_test = ([line for line in lines if line.startswith(_RARE)] for lines in (train, test))
    common = [_COMMON + b" " + line.partition(b" ")[2] for line in train if not line.startswith(_RARE)]
    return _shuffled(common + rare[: len(common) // _COMMON_PER_RARE]), rare_test


def _weighted(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Each word is weighted by its inverse document frequency, which is up to about 10."""
    counts = Counter(word for line in train for word in set(line.split()))

    def weigh(token: bytes) -> bytes:
        return (
            token
            if token.startswith(b"__label__")
            else b"%s:%.2f" % (token, math.log(len(train) / (counts[token] or 1)))
        )

    weighted = [b" ".join(map(weigh, line.split())) for line in train + test]
    return weighted[: len(train)], weighted[len(train) :]


_RECIPES: dict[str, tuple[str, Callable[[Lines, Lines], tuple[Lines, Lines]]]] = {
    "ag_news_rare": ("ag_news_subset", _rare_class),
    "clinc150_weighted": ("clinc150", _weighted),
    **{f"{name}_lines": (name, _graph) for name in ("umls", "wn18rr", "fb15k237")},
}


def derive(data: Path) -> None:
    """Add them to the data folder, where they are missing."""
    for name, (source, recipe) in _RECIPES.items():
        if not (data / name / "test.txt").exists():
            (data / name).mkdir(exist_ok=True)
            splits = recipe(_lines(data / source / "train.txt"), _lines(data / source / "test.txt"))
            for split, lines in zip(("train.txt", "test.txt"), splits, strict=True):
                (data / name / split).write_bytes(b"".join(line + b"\n" for line in lines))
