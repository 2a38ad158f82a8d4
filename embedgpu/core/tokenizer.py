"""What cuts a model's words into pieces, in training and in queries. `embedgpu/text/` has the kinds."""

from typing import Any, NamedTuple, Protocol

from embedgpu.core.lists import Lists
from embedgpu.core.symbols import Strings
from embedgpu.core.texts import Texts

NOT_A_LABEL = "\u2060".encode()  # Goes before a piece that happens to start like a label.


def unlike_a_label(piece: bytes, label_prefix: bytes) -> bytes:
    return NOT_A_LABEL + piece if piece and piece.startswith(label_prefix) else piece


def as_piece(name: bytes, label_prefix: bytes) -> bytes:
    """The reverse of `unlike_a_label`."""
    return name.removeprefix(NOT_A_LABEL) if name.startswith(NOT_A_LABEL + label_prefix) else name


class Markup(NamedTuple):
    """How a model's queries are laid out: what parts their words, and what in them is no word."""

    spaces: bytes
    label_prefix: bytes
    has_labels: bool  # A token with that prefix is a label, and is not cut.
    drops_labels: bool
    has_end_token: bool  # Neither is fastText's word for the end of a line.
    keeps_byte_order_mark: bool


NO_MARKUP = Markup(b"", b"", has_labels=False, drops_labels=False, has_end_token=False, keeps_byte_order_mark=True)


class GpuCutter(NamedTuple):
    """What a GPU needs to cut as a `Cutter` does."""

    source: str  # The file of its kernel `cut_segments`.
    tables: Any  # That kernel's argument.
    max_characters: int = 0  # A text ends after so many characters, and then after so many pieces. 0 is no limit.
    max_pieces: int = 0


class Cutter(Protocol):
    """It spells queries in their pieces, with spaces between words. Any number of threads may share it.

    Where labels are dropped, the model embeds each word on its own, so NUL parts the pieces of one word.
    """

    @property
    def on_gpu(self) -> GpuCutter | None: ...

    def cut(self, texts: Texts) -> Texts: ...

    def cut_one(self, text: bytes) -> bytes:
        """The same for a single text, with less ado."""


class Tokenizer(Protocol):
    """It is given words, which are what stands between spaces. So labels, weights and tabs never reach it."""

    @property
    def definition(self) -> bytes:
        """It tells this tokenizer from every other."""

    @property
    def word_start(self) -> bytes:
        """What the first piece of a word starts with, if anything. As a piece of its own, it says nothing."""

    @property
    def cuts_word_by_word(self) -> bool:
        """Otherwise a word's pieces depend on its neighbours, so it is given whole runs of words."""

    def stored(self) -> bytes:
        """The definition as a file keeps it."""

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        """Each word's pieces, as places in a list of their names."""

    def cutter(self, markup: Markup, threads: int) -> Cutter:
        """The fastest that it has."""
