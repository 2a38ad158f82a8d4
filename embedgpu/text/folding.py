"""The rule of `-tokenizer words`, and the same rule as tables for compiled code. Both come from Python's Unicode data.

Compiled code folds one cluster at a time: a character, with those after it that normalisation could join to it.
"""

import functools
import itertools
import sys
import unicodedata
from typing import NamedTuple

import numpy as np

from embedgpu.core.lists import offsets_of

JOINERS = "\u200c\u200d"  # They decide how Persian and Indic words are spelled.
_EMOJI_STYLES = "\ufe0e\ufe0f"
_ZERO_WIDTH_SPACE = "\u200b"  # It separates words in Thai, Khmer and Burmese.
# A character's traits are its combining class, these three bits, and from ENTRY_SHIFT on the number of its entry.
CLASS_BITS = 0xFF
CONTINUES = 0x100  # It belongs to the cluster before it.
CHANGES = 0x200  # As a cluster of its own, it is not simply copied.
COMPOSES = 0x400  # It is the second of a pair that has a composite.
ENTRY_SHIFT = 11
CODE_BITS = 21
_PLANES_IN_USE = range(0x40000), range(0xE0000, 0xE1000)  # The rest is unassigned or private.
_SYLLABLES, _LEADS, _VOWELS, _TAILS = range(0xAC00, 0xD7A4), 0x1100, range(0x1161, 0x1176), range(0x11A7, 0x11C3)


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
            is_invisible = character in _EMOJI_STYLES or (category == "Cf" and character not in JOINERS)
            self[code] = "" if is_invisible else character
        return self[code]


SPACING = _Spacing()


def folded(text: bytes) -> str:
    """In lower case, in Unicode's NFKC, and with spaces around punctuation."""
    lowered = unicodedata.normalize("NFKC", text.decode(errors="surrogateescape")).casefold()
    return unicodedata.normalize("NFKC", lowered.translate(SPACING))


def pieces_of(word: bytes) -> list[str]:
    stripped = (piece.strip(JOINERS) for piece in folded(word).split())
    return [piece for piece in stripped if piece]


class Characters(NamedTuple):
    """Entry e has two lists of codes: 2e is a character's decomposition, and 2e + 1 what folding makes of it.

    The code 0 parts two pieces. Entry 0 is for all that stay as they are.
    """

    traits: np.ndarray  # int32, by code.
    starts: np.ndarray  # int64: list i is codes[starts[i]:starts[i + 1]].
    codes: np.ndarray  # int32
    pairs: np.ndarray  # int64, ascending: first, second and composite, in CODE_BITS each.
    pair_count: int


def _decomposed(character: str) -> str:
    """A Korean syllable would be composed again, so it stays whole."""
    return character if ord(character) in _SYLLABLES else unicodedata.normalize("NFKD", character)


def _mapped(character: str) -> str:
    spaced = "".join(map(_decomposed, character.casefold().translate(SPACING)))
    return "".join("\0" if each.isspace() else each for each in spaced)


def _pairs(characters: list[str]) -> np.ndarray:
    """(first, second, composite) for each pair that normalisation joins."""
    pairs = []
    for character in characters:
        parts = unicodedata.decomposition(character).split()
        if len(parts) == 2 and not parts[0].startswith("<") and unicodedata.is_normalized("NFC", character):
            pairs.append((int(parts[0], 16), int(parts[1], 16), ord(character)))
    syllables = np.array(_SYLLABLES)  # These follow a formula, and have no data.
    opening, tail = np.divmod(syllables - syllables[0], len(_TAILS))
    lead, vowel = np.divmod(opening, len(_VOWELS))
    firsts = np.where(tail > 0, syllables - tail, _LEADS + lead)
    seconds = np.where(tail > 0, _TAILS[0] + tail, _VOWELS[0] + vowel)
    return np.concatenate([pairs, np.stack([firsts, seconds, syllables], axis=1)])


def _special_characters() -> list[str]:
    """All but the plain letters, which are most of Unicode."""
    plain = {"Lo", "Cn", "Co", "Cs"}
    characters = map(chr, itertools.chain(*_PLANES_IN_USE))
    return [each for each in characters if unicodedata.category(each) not in plain or unicodedata.decomposition(each)]


@functools.cache
def characters() -> Characters:
    special, traits = _special_characters(), np.zeros(sys.maxunicode + 1, np.int32)
    pairs = _pairs(special)
    seconds = set(map(chr, pairs[:, 1].tolist()))

    def joins_backwards(text: str) -> bool:
        return not text or text[0] in seconds or unicodedata.combining(text[0]) > 0

    lists, values = ["", ""], []
    for character in special:
        decomposed, mapped = _decomposed(character), _mapped(character)
        value = unicodedata.combining(character) | len(lists) // 2 << ENTRY_SHIFT
        if joins_backwards(decomposed) or joins_backwards(mapped) or joins_backwards(_mapped(decomposed[0])):
            value |= CONTINUES
        if "\0" in mapped or pieces_of(character.encode()) != [character]:
            value |= CHANGES
        values.append(value)
        lists += decomposed, mapped
    traits[list(map(ord, special))] = values
    traits[pairs[:, 1]] |= COMPOSES | CONTINUES
    packed = np.sort(pairs[:, 0] << 2 * CODE_BITS | pairs[:, 1] << CODE_BITS | pairs[:, 2])
    codes = np.frombuffer("".join(lists).encode("utf-32-le"), "<i4").copy()
    return Characters(traits, offsets_of(np.array(list(map(len, lists)))), codes, packed, len(packed))
