"""Numbers that are written as text."""

import re

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,4})?")
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\2[0-9]{3})*)(?!\2)([.,][0-9]+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_OTHER_MARK = {".": ",", ",": "."}
_WIDE_FORMS = {ord(letter) + 0xFEE0: letter for letter in "0123456789.,+-"}
_ASCII_FORMS = str.maketrans({**_WIDE_FORMS, 0xA0: " ", 0x2009: " ", 0x202F: " ", 0x2019: "'", 0x2212: "-"})
# How R, Python, Excel and SQL dumps write a gap. Among texts and ids they are values: NA is also Namibia.
_GAP_WORDS = frozenset(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n"])


class UnreadableText(Exception):
    """A cell cannot be read as what is asked for. `reason` goes on from "has TEXT in COLUMN, "."""

    def __init__(self, text: str, reason: str) -> None:
        super().__init__(text, reason)
        self.text, self.reason = text, reason


def is_gap_word(text: str) -> bool:
    """Whether this text stands for a gap in a column of numbers or times."""
    return text.strip().lower() in _GAP_WORDS


def _normal(text: str) -> str:
    """With ASCII for wide digits, narrow spaces and the like."""
    return text.translate(_ASCII_FORMS).strip()


def is_number(text: str) -> bool:
    number = _normal(text)
    return bool(_NUMBER.fullmatch(number) or _GROUPED.fullmatch(number))


class DecimalMarks:
    """Reads the decimal commas or points of one column, and remembers which it has seen."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def _note(self, text: str, decimal_mark: str) -> None:
        self._seen.add(decimal_mark)
        if len(self._seen) > 1:
            reason = "so the column has both decimal commas and points that may group thousands. Keep one kind."
            raise UnreadableText(text, reason)

    def with_point(self, text: str) -> str:
        """The number as Python spells it. Raises `UnreadableText` if it is none, or can be read in two ways."""
        number = _normal(text)
        if _THOUSANDS_OR_DECIMAL.fullmatch(number):
            if "," in number:
                advice = f"Write {number.replace(',', '.')} or {number.replace(',', '')}."
                raise UnreadableText(text, f"which can be read in two ways. {advice}")
            self._note(text, ".")
            return number
        grouped = _GROUPED.fullmatch(number)
        if grouped:
            whole, group_mark, fraction = grouped.groups("")
            number = whole.replace(group_mark, "") + fraction
            if group_mark in _OTHER_MARK:
                self._note(text, _OTHER_MARK[group_mark])
        elif not _NUMBER.fullmatch(number):
            raise UnreadableText(text, "which is not a number.")
        if "," in number:
            self._note(text, ",")
        return number.replace(",", ".")
