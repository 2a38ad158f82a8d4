"""Explaining why lines were refused or skipped, and which flag would probably help."""

import os
import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from embedgpu.settings import Settings
from embedgpu.text.assemble import BLANK, NO_ITEM, NO_WORD, ONE_ITEM, USABLE
from embedgpu.text.scan import NOT_FINITE, NUL_BYTE, Scanned

_QUOTE_LENGTH = 120
_SAMPLE_LINES = 200
_MOST = 0.8


def quote(text: bytes) -> str:
    shown = text[: 4 * _QUOTE_LENGTH].decode(errors="replace").lstrip("\ufeff")
    return repr(shown[:_QUOTE_LENGTH]) + ("..." if len(shown) > _QUOTE_LENGTH else "")


def describe_fault(name: str, line: int, scanned: Scanned) -> str:
    if scanned.fault == NUL_BYTE:
        problem = "it holds a NUL byte. Is this a binary file, or UTF-16 without a byte order mark?"
    elif scanned.fault == NOT_FINITE:
        problem = f"the weight in {quote(scanned.faulty_token)} is not a finite number."
    else:
        problem = f"the example weight {quote(scanned.faulty_token)} is negative."
    return f"'{name}', line {line}: {problem}"


def describe_loose_weights(name: str, count: int, settings: Settings) -> str:
    return (
        f"'{name}': in {count:,} tokens the text after {settings.weight_sep!r} is not a number; "
        "its leading digits, or else 0, count as the weight. -weightSep chooses another separator"
    )


def _reasons(settings: Settings) -> dict[int, str]:
    if settings.label_doc:
        where = " in the first field" if settings.train_mode == 0 else ""
        no_item = "no document with a known word" + (" after the first field" if where else "")
        return {NO_WORD: f"no known word{where}", NO_ITEM: no_item, ONE_ITEM: "only one document with a known word"}
    return {NO_WORD: "no known word", NO_ITEM: "no known label", ONE_ITEM: "only one known label"}


def _other_prefix(lines: list[bytes]) -> str | None:
    """A label-like prefix that most lines carry: __tag__, a symbol such as #, or label: and the like."""
    pattern = re.compile(rb"(?<!\S)(__[A-Za-z]+__|_?(?i:label|tag|class|category)[_:=-]+|[#@$%+~^])(?=\w)")
    found = Counter(prefix for line in lines for prefix in set(pattern.findall(line)) - {b"__weight__"})
    return next((os.fsdecode(prefix) for prefix, count in found.most_common(1) if count >= _MOST * len(lines)), None)


def _table_format(lines: list[bytes]) -> str | None:
    if all(line.lstrip().startswith(b"{") for line in lines):
        return "JSON Lines"
    for separator in b",;|":
        # Prose has a space after its commas; a table has not.
        unspaced = re.compile(rb"\S[%c]\S" % separator)
        if sum(bool(unspaced.search(line)) for line in lines) >= _MOST * len(lines):
            return "CSV"
    return None


def _remedy(lines: list[bytes], verdict: int, settings: Settings) -> str:
    prefix = os.fsencode(settings.label)

    def most(pattern: bytes) -> bool:
        return sum(bool(re.search(pattern, line)) for line in lines) >= _MOST * len(lines)

    labelled, tabbed = most(rb"(?<!\S)" + re.escape(prefix)), most(rb"\S[ ]*\t\s*\S")
    if (table := _table_format(lines)) and not tabbed and not (labelled and verdict == ONE_ITEM):
        return f"This looks like {table}. Write each example as words and {settings.label}name, separated by spaces."
    if settings.is_unsupervised:
        return "Try a smaller -minCount."
    if settings.label_doc:
        if not tabbed:
            flag = "-fileFormat fastText" if labelled else "-trainMode 5 for plain text"
            return f"labelDoc needs documents separated by tabs. Try {flag}."
    elif not labelled:
        if other := _other_prefix(lines):
            return f"No token starts with {settings.label!r}. Try -label '{other}'."
        if settings.is_fasttext:
            return (
                f"No token starts with {settings.label!r}. Set the prefix with -label, or try skipgram for plain text."
            )
        if tabbed:
            return "The lines have tabs and no labels. Try -fileFormat labelDoc."
        return (
            f"No token starts with {settings.label!r}. Set the prefix with -label, or try -trainMode 5 for plain text."
        )
    elif verdict == ONE_ITEM and not most(rb"(?s)(?:(?<!\S)" + re.escape(prefix) + rb".*?){2}"):
        return f"-trainMode {settings.train_mode} needs two labels on a line. Try -trainMode 0."
    elif verdict == NO_WORD and most(rb"^\s*(?:" + re.escape(prefix) + rb"\S*\s*)+$"):
        return f"The lines hold labels only, and -trainMode {settings.train_mode} needs words. Try -trainMode 1."
    elif settings.normalize_text and prefix != prefix.lower():
        return "-normalizeText lower-cases labels too. Give -label in lower case."
    return (
        "The tokens are not in the dictionary. Check -minCount and -minCountLabel, and that the model fits this data."
    )


def describe_skipped(
    name: str, head: bytes, locate: Callable[[int], int], verdicts: np.ndarray, counts: np.ndarray, settings: Settings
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
    head_lines = head.splitlines()
    sample = [head_lines[line][:10_000] for line in rejected if line < len(head_lines)]
    first = verdicts[rejected[0]]
    message += f"\nLine {locate(int(rejected[0]) + 1)} has {reasons[first]}"
    if not sample:
        return message + "."
    return f"{message}: {quote(sample[0])}\n{_remedy(sample, int(counts[NO_WORD:].argmax()) + NO_WORD, settings)}"
