"""What a user can say about how a table of text was saved."""

import enum
from dataclasses import dataclass

from embedgpu.errors import SettingsError

_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


class Format(enum.Enum):
    """The values are for messages."""

    DELIMITED = "CSV or TSV"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"
    N_TRIPLES = "N-Triples"
    FRAME = "a data frame"


def separator_named(word: str) -> str:
    """The separator that a flag's value stands for, such as a tab for `tab`."""
    return _NAMED_SEPARATORS.get(word.lower(), word)


@dataclass(frozen=True)
class Layout:
    """An empty value leaves the choice to the table's content."""

    separator: str = ""  # Or its name.
    encoding: str = ""
    header: bool = True
    escape: str = ""  # What stands before a quote inside a quoted cell: "quote" or "backslash".
    list_separator: str = ""  # What separates values inside a cell, and so hardly the columns.

    def __post_init__(self) -> None:
        if set(self.separator) & set('"\r\n\0'):
            raise SettingsError(f"-separator must be tab, or characters other than a quote, not {self.separator!r}.")
        if self.escape not in ("", "quote", "backslash"):
            raise SettingsError(f"-escape must be quote or backslash, not {self.escape!r}.")

    def refuse_unused(self, table: str, form: Format) -> None:
        """Raise if something is given that this format has no use for."""
        separator = separator_named(self.separator)
        if form is Format.DELIMITED:
            unused = {}
        elif form is Format.N_TRIPLES:
            unused = {"-separator": separator.strip(), "-escape": self.escape}
        else:
            unused = {"-separator": separator, "-escape": self.escape, "-header 0": "" if self.header else "0"}
            if form is not Format.JSON_LINES:
                unused["-encoding"] = self.encoding
        for flag, value in unused.items():
            if value:
                raise SettingsError(f"{table} is {form.value}, which has no {flag}.")
