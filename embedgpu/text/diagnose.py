"""Explaining why lines were refused or skipped, and which flag would probably help."""

import os
import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from embedgpu.config.objectives import Tool
from embedgpu.config.settings import Settings
from embedgpu.core.symbols import END_TOKEN
from embedgpu.text.assemble import BLANK, NO_ITEM, NO_WORD, ONE_ITEM, USABLE
from embedgpu.text.scan import NOT_FINITE, Findings
from embedgpu.text.source import Place

_QUOTE_LENGTH = 120
_SAMPLE_LINES = 200
_SAMPLE_BYTES = 1 << 16
_MOST = 0.8


def quote(text: bytes) -> str:
    shown = text[: 4 * _QUOTE_LENGTH].decode(errors="replace").lstrip("\ufeff")
    return repr(shown[:_QUOTE_LENGTH]) + ("..." if len(shown) > _QUOTE_LENGTH else "")


def describe_fault(name: str, line: Place, findings: Findings) -> str:
    if findings.fault == NOT_FINITE:
        problem = f"the weight in {quote(findings.faulty_token)} is not a finite number."
    else:
        problem = f"the example weight {quote(findings.faulty_token)} is negative."
    return f"'{name}', line {line}: {problem}"


def describe_loose_weights(count: int, settings: Settings) -> str:
    return (
        f"in {count:,} tokens the text after {settings.weight_sep!r} is not a number; "
        "its leading digits, or else 0, count as the weight. -weightSep chooses another separator"
    )


def describe_unusable_weight(token: bytes) -> str:
    return f"tokens such as {quote(token)} count as unknown words: their weight is too large, or not a finite number"


def how_it_was_saved(head: bytes, settings: Settings) -> str:
    """What the first bytes show to have gone wrong when the file was written, or nothing."""
    sample, prefix = head[:_SAMPLE_BYTES], re.escape(os.fsencode(settings.label))
    # What every example has. Many of them between two LFs show that CRs were meant to end lines.
    mark = b"\t" if settings.label_doc else os.fsencode(settings.label)
    examples = sum(mark in stretch for stretch in sample.split(b"\r"))
    if examples > max(1, 10 * (head.count(b"\n") - 1)) and b"\r" in sample.replace(b"\r\n", b""):
        return "It has LF line ends, so its many CRs count as white space. Convert them with tr '\\r' '\\n'."
    quoted_label = rb'(?m)^(?:\xef\xbb\xbf)?"(?:%s|.*[ \t"]%s\S*"\r?$)' % (prefix, prefix)
    if prefix and not (settings.label_doc or settings.traits.learns_words) and re.search(quoted_label, sample):
        return (
            "Its lines have double quotes, as pandas' to_csv writes them, and a quote spoils the label next to it. "
            "Write the lines without quotes, or make them from the table with `embedgpu convert`."
        )
    return ""


def _reasons(settings: Settings) -> dict[int, str]:
    if settings.label_doc:
        where = " in the first field" if settings.mode.words_are_input else ""
        no_item = "no document with a known word" + (" after the first field" if where else "")
        return {NO_WORD: f"no known word{where}", NO_ITEM: no_item, ONE_ITEM: "only one document with a known word"}
    return {NO_WORD: "no known word", NO_ITEM: "no known label", ONE_ITEM: "only one known label"}


def _other_prefix(lines: list[bytes]) -> str | None:
    """A label-like prefix that most lines carry: __tag__, a symbol such as #, or label: and the like."""
    pattern = re.compile(rb"(?<!\S)(__[A-Za-z]+__|_?(?i:label|tag|class|category)[_:=-]+|[#@$%+~^])(?=\w)")
    found = Counter(prefix for line in lines for prefix in set(pattern.findall(line)) - {b"__weight__"})
    return next((os.fsdecode(prefix) for prefix, count in found.most_common(1) if count >= _MOST * len(lines)), None)


def _most_have(pattern: bytes, lines: list[bytes]) -> bool:
    return sum(bool(re.search(pattern, line)) for line in lines) >= _MOST * len(lines)


def _table_format(lines: list[bytes]) -> str | None:
    if all(line.lstrip().startswith(b"{") for line in lines):
        return "JSON Lines"
    # Prose has a space after its commas; a table has not.
    return "CSV" if any(_most_have(rb"\S[%c]\S" % separator, lines) for separator in b",;|") else None


def _remedy(lines: list[bytes], verdict: int, settings: Settings) -> str:
    prefix = os.fsencode(settings.label)
    is_fasttext = settings.traits.tool is Tool.FASTTEXT
    labelled = _most_have(rb"(?<!\S)" + re.escape(prefix), lines)
    tabbed = _most_have(rb"\S[ ]*\t\s*\S", lines)
    table = _table_format(lines)
    if table and not tabbed and not (labelled and verdict == ONE_ITEM):
        return f"This looks like {table}. Write each example as words and {settings.label}name, separated by spaces."
    if is_fasttext and not prefix:
        return "An empty -label makes every token a label. Give it a prefix."
    if settings.traits.learns_words:
        return "Try a smaller -minCount."
    if settings.label_doc:
        if not tabbed:
            flag = "-fileFormat fastText" if labelled else "-trainMode 5 for plain text"
            return f"labelDoc needs documents separated by tabs. Try {flag}."
    elif not labelled:
        unlabelled = f"No token starts with {settings.label!r}."
        other = _other_prefix(lines)
        if other:
            return f"{unlabelled} Try -label '{other}'."
        if is_fasttext:
            return f"{unlabelled} Set the prefix with -label, or try skipgram for plain text."
        if tabbed:
            return "The lines have tabs and no labels. Try -fileFormat labelDoc."
        return f"{unlabelled} Set the prefix with -label, or try -trainMode 5 for plain text."
    elif verdict == ONE_ITEM and not _most_have(rb"(?s)(?:(?<!\S)%s.*?){2}" % re.escape(prefix), lines):
        return f"-trainMode {settings.train_mode} needs two labels on a line. Try -trainMode 0."
    elif verdict == NO_WORD and _most_have(rb"^\s*(?:%s\S*\s*)+$" % re.escape(prefix), lines):
        if is_fasttext:
            return "The lines hold labels only, and a classifier needs words."
        return f"The lines hold labels only, and -trainMode {settings.train_mode} needs words. Try -trainMode 1."
    elif settings.normalize_text and prefix != prefix.lower():
        return "-normalizeText lower-cases labels too. Give -label in lower case."
    return (
        "The tokens are not in the dictionary. Check -minCount and -minCountLabel, and that the model fits this data."
    )


def _numbered_examples(head: bytes, settings: Settings) -> list[tuple[int, bytes]]:
    """Each example's line, and its number. To fastText, a `</s>` in the text ends an example too."""
    return [
        (number, line.removesuffix(b"\r"))
        for number, line in enumerate(head.removesuffix(b"\n").split(b"\n"), 1)
        for _ in range(1 + (line.replace(b"\0", b" ").split().count(END_TOKEN) if settings.traits.ends_lines else 0))
    ]


def describe_examples(
    name: str, head: bytes, locate: Callable[[int], Place], verdicts: np.ndarray, counts: np.ndarray, settings: Settings
) -> str:
    """Count the skipped lines by reason. If most were skipped, also show the first and a remedy."""
    reasons = _reasons(settings)
    usable, skipped = counts[USABLE], sum(counts[verdict] for verdict in reasons)
    if not skipped:
        return "" if usable else f"'{name}' does not contain any valid example: it is empty."
    tally = ", ".join(f"{counts[verdict]:,} with {reason}" for verdict, reason in reasons.items() if counts[verdict])
    if usable:
        message = f"'{name}': skipped {skipped:,} of {usable + skipped:,} lines: {tally}."
    else:
        message = f"'{name}' does not contain any valid example: {tally}."
    if skipped <= usable:
        return message
    rejected = np.flatnonzero((verdicts != USABLE) & (verdicts != BLANK))[:_SAMPLE_LINES]
    examples, first = _numbered_examples(head, settings), int(rejected[0])
    sample = [examples[place][1][:10_000] for place in rejected if place < len(examples)]
    message += f"\nLine {locate(examples[first][0] if sample else first + 1)} has {reasons[verdicts[first]]}"
    if not sample:
        return f"{message}."
    remedy = _remedy(sample, int(counts[NO_WORD:].argmax()) + NO_WORD, settings)
    return f"{message}: {quote(sample[0])}\n{remedy}"
