"""The compiled maker of training lines against the rule in plain Python, and the threads that feed it."""

import contextlib
import functools
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedgpu.tabular.opening import open_table
from embedgpu.text.line_format import LineFormat, spelling_of
from embedgpu.text.line_maker import LineMaker
from embedgpu.text.read_ahead import ReadAhead

PIECES = ["__label__", "__LABEL__", "__weight__", "</s>", "_", "#", "a", "A", "|", " ", "  ", "\t", "\n", "\0"]
PIECES += ["\ufeff", "\xa0", "\xa9", "\u2003", "\u2019", "\u3000", "\u3042", "\x01", "x" * 29, "y " * 31]
TEXT = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
CELL = st.none() | TEXT


def made(columns, form):
    with open_table(columns) as table:
        (batch,) = table.batches(form.columns)
    return LineMaker().of_batch(batch, form)


def plain_line(texts, labels, form):
    documents = [" ".join(map(form.as_text, spelling_of(text or "").split())) for text in texts]
    spellings = (spelling_of(part) for label in labels for part in (label or "").split("|"))
    tokens = [form.label_token(spelling) for spelling in dict.fromkeys(spellings) if spelling]
    if not (tokens and (documents[0] if form.label_doc else any(documents))):
        return ""
    documents = list(filter(None, documents))
    return ("\t".join(documents + tokens) if form.label_doc else " ".join(tokens + documents)) + "\n"


@settings(max_examples=300)
@given(
    rows=st.lists(st.tuples(CELL, CELL, CELL, st.lists(CELL, max_size=3)), min_size=1, max_size=5),
    prefix=st.sampled_from(["__label__", "#", "a", "A", "\\"]),
    label_doc=st.booleans(),
)
def test_lines_follow_the_plain_rule(rows, prefix, label_doc):
    form = LineFormat(("0", "1"), ("2", "3"), "|", label_prefix=prefix, label_doc=label_doc)
    lines = made({str(number): list(cells) for number, cells in enumerate(zip(*rows, strict=True))}, form)
    expected = [plain_line(row[:2], [row[2], *row[3]], form) for row in rows]
    assert lines.text.tobytes().decode() == "".join(expected)
    assert lines.rows.tolist() == [row for row, line in enumerate(expected) if line]
    assert lines.skipped.total() == expected.count("")


def test_white_space_is_pythons():
    texts = [f"a{chr(code)}b" for code in range(min(sys.maxunicode, 0x11000)) if not 0xD800 <= code < 0xE000]
    lines = made({"text": texts}, LineFormat(("text",))).text.tobytes().decode()
    assert lines == "".join(f"{spelling_of(text)}\n" for text in texts)


def test_the_word_for_a_lines_end_is_escaped():
    assert made({"text": ["a </s> b</s>"]}, LineFormat(("text",))).text.tobytes() == b"a \\</s> b</s>\n"


def opener_of(tasks):
    return lambda: contextlib.nullcontext(tasks)


def test_a_later_file_is_read_while_the_first_waits():
    second_has_run = threading.Event()
    first, second = [lambda: second_has_run.wait(60)], [second_has_run.set]
    with ReadAhead([opener_of(first), opener_of(second)], threads=2, most_waiting=4) as ahead:
        assert [list(ahead.results(number)) for number in (0, 1)] == [[True], [None]]


@pytest.mark.parametrize("threads", [1, 4])
def test_results_keep_their_order_and_few_wait(threads):
    drawn = []

    def tasks(file):
        for block in range(100):
            drawn.append(block)
            yield functools.partial(int, 100 * file + block)

    with ReadAhead([opener_of(tasks(file)) for file in range(9)], threads, most_waiting=5) as ahead:
        for taken, result in enumerate(result for file in range(9) for result in ahead.results(file)):
            assert result == taken and len(drawn) - taken <= 5 + 2 * (threads + 1)
    assert taken == 899
