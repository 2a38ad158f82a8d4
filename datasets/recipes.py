"""From each public data set's files to training lines, as StarSpace's example scripts and fastText's tutorial do it.

They work on bytes, so that only ASCII letters are lower-cased, as by `tr`.
"""

import codecs
import re
from collections.abc import Iterator, Mapping

from embedgpu.errors import DataError

Members = Mapping[str, bytes]
Splits = dict[str, list[bytes]]  # The lines of each file to write, without their ends.

AG_NEWS_FILES = {"train.txt": "train.csv", "test.txt": "test.csv"}
FB15K_FILES = {f"{split}.txt": f"freebase_mtr100_mte100-{split}.txt" for split in ("train", "valid", "test")}
LASTFM_FILE = "user_artists.dat"
COOKING_FILE = "cooking.stackexchange.txt"
# StarSpace's script trains on 1,500 lines, of which the header is one. This leaves the same users for the test.
LASTFM_TRAINING_USERS = 1499
COOKING_TRAINING_LINES = 12404


def _records(members: Members, name: str, form: bytes, meaning: str, header: bytes = b"") -> Iterator[re.Match[bytes]]:
    """A file's lines, each matched against the form that it must have."""
    pattern = re.compile(form)
    for number, line in enumerate(members[name].removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if record := pattern.fullmatch(line):
            yield record
        elif line.strip() and not (number == 1 and header and line.startswith(header)):
            raise DataError(f"line {number:,} of {name} is not {meaning}")


def _spaced(line: bytes, punctuation: bytes) -> bytes:
    for mark in (bytes([byte]) for byte in punctuation):
        line = line.replace(mark, b" %s " % mark)
    return b" ".join(line.split())


def _split(lines: list[bytes], training_lines: int) -> Splits:
    return {"train.txt": lines[:training_lines], "test.txt": lines[training_lines:]}


def _news_line(row: bytes) -> bytes:
    text = row.lower().replace(b'"', b"").replace(b"<br />", b" ").replace(b";", b" ").replace(b":", b" ")
    return b"__label__" + _spaced(text, b"'.,()!?")


def ag_news(members: Members) -> Splits:
    form, meaning = rb'"?\d+"?,.+', "a class index, a title and a description"
    return {
        split: [_news_line(row[0]) for row in _records(members, name, form, meaning, header=b"Class Index,")]
        for split, name in AG_NEWS_FILES.items()
    }


def _both_directions(members: Members, name: str) -> Iterator[bytes]:
    for triple in _records(members, name, rb"(\S+)\s+(\S+)\s+(\S+)\s*", "a head, a relation and a tail"):
        head, relation, tail = triple.groups()
        yield b"%s\t%s\t__label__%s" % (head, relation, tail)
        yield b"%s\treverse%s\t__label__%s" % (tail, relation, head)


def fb15k(members: Members) -> Splits:
    return {split: list(_both_directions(members, name)) for split, name in FB15K_FILES.items()}


def lastfm(members: Members) -> Splits:
    artists: dict[bytes, list[bytes]] = {}
    form, meaning = rb"(\d+)\s+(\d+)\s+\d+\s*", "a user, an artist and a count"
    for pair in _records(members, LASTFM_FILE, form, meaning, header=b"userID"):
        artists.setdefault(pair[1], []).append(b"A" + pair[2])
    return _split([b" ".join(played) for played in artists.values()], LASTFM_TRAINING_USERS)


def cooking(members: Members) -> Splits:
    questions = _records(members, COOKING_FILE, rb"__label__.+", "a question with its tags")
    return _split([_spaced(question[0].lower(), b".!?,'/()") for question in questions], COOKING_TRAINING_LINES)
