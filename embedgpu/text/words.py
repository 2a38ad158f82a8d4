"""`-tokenizer words`: folding case, and splitting off punctuation, in any script."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import Strings

_JOINERS = "\u200c\u200d"  # They decide how Persian and Indic words are spelled.
_EMOJI_STYLES = "\ufe0e\ufe0f"
_ZERO_WIDTH_SPACE = "\u200b"  # It separates words in Thai, Khmer and Burmese.


class _Spacing(dict[int, str]):
    """What each character becomes, worked out when it is first met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category[0] in "PS":
            self[code] = f" {character} "
        elif category == "Cc" or character == _ZERO_WIDTH_SPACE:
            self[code] = " "
        else:
            is_invisible = character in _EMOJI_STYLES or (category == "Cf" and character not in _JOINERS)
            self[code] = "" if is_invisible else character
        return self[code]


_SPACING = _Spacing()


def folded(text: bytes) -> str:
    """In lower case, in Unicode's NFKC, and with spaces around punctuation."""
    lowered = unicodedata.normalize("NFKC", text.decode(errors="surrogateescape")).casefold()
    return unicodedata.normalize("NFKC", lowered.translate(_SPACING))


def _split(token: bytes) -> list[str]:
    pieces = folded(token).split()
    return list(filter(None, (piece.strip(_JOINERS) for piece in pieces)))


@dataclass(frozen=True)
class Words:
    """A `Tokenizer`. It is a rule, and has nothing to learn."""

    definition = b"words"
    word_start = b""

    def stored(self) -> bytes:
        return self.definition

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        split = [_split(word) for word in words.as_list()]
        places: dict[str, int] = {}
        items = np.array([places.setdefault(piece, len(places)) for pieces in split for piece in pieces], np.int32)
        lists = Lists(offsets_of(np.fromiter(map(len, split), np.int64)), items)
        return lists, [piece.encode(errors="surrogateescape") for piece in places]
