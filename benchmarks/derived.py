"""The data sets that follow from others. The peers' recorded scores hold for exactly these lines."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

Lines = list[bytes]
_LABEL = b"__label__"
_RARE, _COMMON, _COMMON_PER_RARE = b"__label__2", b"__label__1", 99
_UNSEEN_PARAGRAPHS = 413


def _lines(path: Path) -> Lines:
    return path.read_bytes().split(b"\n")[:-1]


def _shuffled(lines: Lines) -> Lines:
    return random.Random(0).sample(lines, len(lines))


def _graph(train: Lines, test: Lines, valid: Lines) -> tuple[Lines, Lines, Lines]:
    """Each triple gives two lines, which ask for its tail and for its head."""

    def questions(triples: Lines) -> Lines:
        lines = []
        for head, relation, tail in (triple.split(b"\t") for triple in triples):
            lines += [
                b"%s %s __label__%s" % (head, relation, tail),
                b"%s reverse%s __label__%s" % (tail, relation, head),
            ]
        return lines

    return _shuffled(questions(train)), questions(test), questions(valid)


def _rare_class(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Two classes at 99 to 1. Only the rare one is tested, so P@1 is its recall."""
    rare, rare_test = ([line for line in lines if line.startswith(_RARE)] for lines in (train, test))
    common = [_COMMON + b" " + line.partition(b" ")[2] for line in train if not line.startswith(_RARE)]
    return _shuffled(common + rare[: len(common) // _COMMON_PER_RARE]), rare_test


def _weighted(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Each word is weighted by its inverse document frequency, which is up to about 10."""
    counts = Counter(word for line in train for word in set(line.split()))

    def weigh(token: bytes) -> bytes:
        if token.startswith(_LABEL):
            return token
        return b"%s:%.2f" % (token, math.log(len(train) / (counts[token] or 1)))

    weighted = [b" ".join(map(weigh, line.split())) for line in train + test]
    return weighted[: len(train)], weighted[len(train) :]


def _commonest_labels(train: Lines, test: Lines) -> tuple[Lines, Lines]:
    """Only the ten commonest labels remain, and the lines that have one of them."""
    counts = Counter(token for line in train for token in line.split() if token.startswith(_LABEL))
    kept = {label for label, _ in counts.most_common(10)}

    def reduced(lines: Lines) -> Lines:
        return [
            b" ".join(token for token in tokens if token in kept or not token.startswith(_LABEL))
            for tokens in map(bytes.split, lines)
            if kept.intersection(tokens)
        ]

    return reduced(train), reduced(test)


def _halved(histories: list[Lines]) -> Lines:
    """Every other item of a history is a label, and the rest are its words."""
    return [b" ".join([*(_LABEL + item for item in items[1::2]), *items[::2]]) for items in histories]


def _by_user(users: list[list[Lines]]) -> tuple[Lines, Lines]:
    """Given each user's histories. Every fifth user is tested."""
    train = [history for number, user in enumerate(users) if number % 5 for history in user]
    test = [history for user in users[::5] for history in user]
    return _shuffled(_halved(train)), _halved(test)


def _purchases(sequences: Lines) -> tuple[Lines, Lines]:
    return _by_user([[line.split()[1:]] for line in sequences])


def _films(ratings: Lines) -> tuple[Lines, Lines]:
    """Each user's films are cut into overlapping stretches of 40, which give 20 labels a line."""
    films = defaultdict(list)
    for user, film, *_ in map(bytes.split, ratings):
        films[user].append(film)
    return _by_user([[own[start : start + 40] for start in range(0, len(own) - 10, 7)] for own in films.values()])


def _unseen_paragraphs(train: Lines, test: Lines, paragraphs: Lines) -> tuple[Lines, Lines, Lines]:
    """No training question is about the last paragraphs, and every test question is."""
    unseen = tuple(b"\t" + paragraph for paragraph in paragraphs[-_UNSEEN_PARAGRAPHS:])
    about_others = [line for line in train if not line.endswith(unseen)]
    return about_others, [line for line in test if line.endswith(unseen)], paragraphs


_SPLITS = ("train.txt", "test.txt")
_ALL_SPLITS = (*_SPLITS, "valid.txt")
# For each data set, the folder and the files that it follows from.
_RECIPES: dict[str, tuple[str, tuple[str, ...], Callable[..., tuple[Lines, ...]]]] = {
    "ag_news_rare": ("ag_news_subset", _SPLITS, _rare_class),
    "clinc150_weighted": ("clinc150", _SPLITS, _weighted),
    "cooking_top10": ("cooking", _SPLITS, _commonest_labels),
    "langid_top10": ("langid75", _SPLITS, _commonest_labels),
    "squad_unseen": ("squad_dev", (*_SPLITS, "basedoc.txt"), _unseen_paragraphs),
    "beauty_lines": ("amazon_beauty", ("sequences.tsv",), _purchases),
    "movielens_lines": ("movielens_100k", ("ratings.tsv",), _films),
    **{f"{name}_lines": (name, _ALL_SPLITS, _graph) for name in ("umls", "codex_s", "wn18rr", "fb15k237")},
}


def derive(data: Path) -> None:
    """Add them to the data folder, where they are missing and their source is there."""
    for name, (source, files, recipe) in _RECIPES.items():
        if (data / source).exists() and not (data / name / "test.txt").exists():
            (data / name).mkdir(exist_ok=True)
            splits = recipe(*(_lines(data / source / file) for file in files))
            names = files if "train.txt" in files else _SPLITS
            for split, lines in zip(names, splits, strict=True):
                (data / name / split).write_bytes(b"".join(line + b"\n" for line in lines))
