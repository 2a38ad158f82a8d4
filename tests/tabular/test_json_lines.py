"""The parser of JSON Lines takes what Python's `json` takes, and finds the same values."""

import bz2
import gzip
import json
import random
import re
from pathlib import Path

import pytest

from embedgpu.errors import DataError
from embedgpu.tabular.names import plain
from embedgpu.tabular.opening import open_table

TOKENS = [
    *'{}[]:,"\\ \t\f\0',
    '"text"',
    '"a"',
    "1",
    "-",
    "0",
    ".5",
    "e",
    "E+",
    "null",
    "true",
    "NaN",
    "-Infinity",
    "\\u",
    "é",
]
STRING_PIECES = [*"a é/\t\x7f", "x" * 61, "y" * 29, *(rf"\{letter}" for letter in '"\\/bfnrt')]
STRING_PIECES += [r"\u0000", r"\u00E9", r"\u6771", r"\ud83d", r"\ude00", r"\udbff\udfff", "😀"]
WORDS = ["0", "-0", "1.50", "-2E+3", "1e-2", "9" * 30, "true", "false", "null", "NaN", "Infinity", "-Infinity"]


def draw_value(rng, depth):
    kind = rng.randrange(5 if depth else 3)
    if kind == 0:
        return rng.choice(WORDS)
    if kind < 3:
        return '"' + "".join(rng.choices(STRING_PIECES, k=rng.randrange(6))) + '"'
    if kind == 3:
        return "[" + " ,".join(draw_value(rng, depth - 1) for _ in range(rng.randrange(3))) + "]"
    return draw_object(rng, depth - 1)


def draw_object(rng, depth):
    keys = rng.choices(['"text"', r'"t\u0065xt"', '"a"', '""'], k=rng.randrange(4))
    return "{" + ", ".join(f"{key} :{draw_value(rng, depth)}" for key in keys) + " }"


def draw_line(rng):
    line = draw_object(rng, 2) if rng.random() < 0.9 else draw_value(rng, 2)
    for _ in range(rng.choice([0, 0, 1, 2])):
        place = rng.randrange(len(line) + 1)
        line = line[:place] + rng.choice(["", *TOKENS]) + line[place + rng.choice([0, 1, 1, 1000]) :]
    return line


def by_python(line):
    """The text's values, or None for a bad record."""
    if not line.strip(" \t"):
        return []
    try:
        record = json.loads(
            line,
            strict=False,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda word: None if word == "NaN" else word,
        )
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    alike = [value for key, value in record.items() if plain(key) == "text"]
    cell = record.get("text", alike[-1] if alike else None)
    values = cell if isinstance(cell, list) else [cell]
    if any(isinstance(value, list | dict) for value in values):
        return None
    texts = [json.dumps(value) if isinstance(value, bool) else value for value in values if value is not None]
    return [re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts if text.strip(" \t\n\r\f")]


def load_all(content, size=1 << 20, pack=bytes):
    Path("t.jsonl").write_bytes(pack(content.encode()))
    with open_table("t.jsonl") as table:
        return [load() for load in table.loaders(["text"], size, keep_records=True)]


def in_tiny_streams(content):
    """Each is decompressed apart, so that chunks end inside records, escapes and characters."""
    return b"".join(bz2.compress(content[start : start + 61], 1) for start in range(0, len(content), 61))


@pytest.mark.parametrize(
    ("seed", "size", "pack"), [(0, 500, bytes), (1, 10**4, bytes), (2, 10**7, gzip.compress), (3, 700, in_tiny_streams)]
)
def test_random_records_are_read_as_python_reads_them(seed, size, pack):
    rng = random.Random(seed)
    lines = [draw_line(rng) for _ in range(3000)]
    batches = load_all("\n".join(lines) + "\n", size, pack)
    found = [
        None if row in batch.problems else cell for batch in batches for row, cell in enumerate(batch["text"].lists())
    ]
    assert list(zip(lines, found, strict=True)) == [(line, by_python(line)) for line in lines]
    assert 500 < found.count(None) < 2500
    assert [line.decode() for batch in batches for line in batch.records.texts.as_list()] == lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_numbered_across_batches(pack, end):
    Path("t").write_bytes(pack((end.join(f'{{"n": {number}}}' for number in range(1, 300)) + "\n").encode()))
    with open_table("t") as table:
        batches = list(table.batches(["n"], 100))
    assert len(batches) > 20 and sum(map(len, batches)) == 299
    assert all(batch.places.tolist() == batch["n"].ids().tolist() for batch in batches)


@pytest.mark.parametrize("innermost", ["[]", "[1]", "{}"])
def test_nesting_past_the_limit_is_a_bad_record(innermost):
    lines = [
        f'{{"text": "x", "a": {"[" * (depth - 2)}{innermost}{"]" * (depth - 2)}}}' for depth in (1000, 1001, 10**5)
    ]
    (batch,) = load_all("\n".join(lines))
    assert batch["text"].lists() == [["x"], [], []]
    assert batch.problems == dict.fromkeys([1, 2], "is nested more than 1,000 deep, which is the limit.")


def test_any_number_of_members_is_read():
    deep, wide = "[" * 999 + "]" * 999, ",".join(['"":0'] * 10**4)
    (batch,) = load_all(f'{{"a": {deep}, "text": "x"}}\n{{{wide}, "text": [{",".join("1" * 10**4)}]}}')
    assert batch["text"].lists() == [["x"], ["1"] * 10**4]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_and_the_marks_of_joined_files(end):
    (batch,) = load_all(f'\ufeff{{"text": "a"}}{end}{end}\ufeff{{"text": "b"}}{end}\x1a')
    assert (batch["text"].strings(), batch.problems) == (["a", "", "b", ""], {})
    assert batch.blanks.tolist() == [False, True, False, True]


def test_an_exact_key_wins_and_two_that_are_alike_are_a_problem():
    (batch,) = load_all('{"text": "a", "Text": "b"}\n{"Text": "c", "label": null}\n{"Text": "d", "TEXT": "e"}\n')
    assert batch["text"].strings() == ["a", "c", ""]
    assert list(batch.problems) == [2]
    assert batch.records.exactly("label")[0].as_list() == [b"", b"null", b""]


def test_a_key_may_first_come_late():
    Path("t").write_text('{"a": 1}\n' * 300_000 + '{"text": ["x"]}\n')
    with open_table("t") as table:
        assert sum(not batch["text"].gaps().all() for batch in table.batches(["text"])) == 1
    with open_table("t") as table, pytest.raises(DataError, match="no column 'b'; its first rows have 'a'"):
        table.read(["b"])


def test_only_the_fields_of_an_object_can_be_read():
    Path("t").write_text('{"meta": {"tags": ["a"]}, "pages": [{}]}\n')
    with open_table("t") as table:
        assert [table.can_read(name) for name in ("meta", "meta.tags", "pages")] == [False, True, False]
