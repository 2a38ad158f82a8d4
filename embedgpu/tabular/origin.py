"""How messages name a table, and a place in it."""

from typing import NamedTuple

from embedgpu.errors import DataError

NOT_UTF8 = "is not UTF-8. Give the table's -encoding, such as cp1252 for Excel's CSV in Western Europe and America."


class TableOrigin(NamedTuple):
    table: str  # "'posts.csv'" or "the table".
    unit: str  # "Line" or "Row".

    @classmethod
    def of_text(cls, path: str) -> "TableOrigin":
        return cls(f"'{path}'", "Line")

    @property
    def is_text(self) -> bool:
        """Whether it is a file of text, whose cells are bytes that have no type of their own."""
        return self.unit == "Line"

    def fault(self, place: int, problem: str) -> DataError:
        return DataError(f"{self.unit} {place:,} of {self.table} {problem}")

    def table_fault(self, problem: str) -> DataError:
        return DataError(f"{self.table[0].upper()}{self.table[1:]} {problem}")
