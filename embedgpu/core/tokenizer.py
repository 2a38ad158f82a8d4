"""What cuts a model's words into pieces, in training and in queries. `embedgpu/text/` has the kinds."""

from typing import Protocol

from embedgpu.core.lists import Lists
from embedgpu.core.symbols import Strings


class Tokenizer(Protocol):
    """It is given words, which are what stands between spaces. So labels, weights and tabs never reach it."""

    @property
    def definition(self) -> bytes:
        """It tells this tokenizer from every other."""

    @property
    def word_start(self) -> bytes:
        """What the first piece of a word starts with, if anything. As a piece of its own, it says nothing."""

    def stored(self) -> bytes:
        """The definition as a file keeps it."""

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        """Each word's pieces, as places in a list of their names."""
