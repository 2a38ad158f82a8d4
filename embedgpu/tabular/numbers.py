"""Numbers that are written as text."""

import re

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,4})?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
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


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip()))


class DecimalMarks:
    """Reads the decimal commas or points of one column, and remembers which it has seen."""

    def __init__(self) -> None:
        self._seen: set[str] = set()  # Decimal commas, and points that may group thousands.

    def with_point(self, text: str) -> str:
        """The number as Python spells it. Raises `UnreadableText` if it is none, or can be read in two ways."""
        if not is_number(text):
            raise UnreadableText(text, "which is not a number.")
        number = text.strip()
        may_be_thousands = _THOUSANDS_OR_DECIMAL.fullmatch(number)
        if may_be_thousands and "," in number:
            advice = f"Write {number.replace(',', '.')} or {number.replace(',', '')}."
            raise UnreadableText(text, f"which can be read in two ways. {advice}")
        if may_be_thousands or "," in number:
            self._seen.add("," if "," in number else ".")
            if len(self._seen) > 1:
                reason = "so the column has both decimal commas and points that may group thousands. Keep one kind."
                raise UnreadableText(text, reason)
        return number.replace(",", ".")
