"""Noticing a text in a script that a model has never seen.

A character n-gram always has a bucket, so such a text has features. But they are untrained, or belong to other n-grams.
"""

import sys
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import Texts, character_at
from embedgpu.text.folding import folded

_UNSEEN, _SIGN, _LETTER, _SPACE = range(4)  # What a character is to a model. Digits are signs.
_SCRIPT_SIZE = 128  # Unicode gives most scripts a block of so many codes, or several.


@compiled
def _mark_characters(data: np.ndarray, size: int, kinds: np.ndarray) -> None:
    position = 0
    while position < size:
        code, position = character_at(data, position, size)
        kinds[code] = _SIGN


@inlined
def _has_a_familiar_word(kinds: np.ndarray, data: np.ndarray, position: int, stop: int) -> bool:
    has_sign = has_unseen = False  # In the present word.
    while position < stop:
        code, position = character_at(data, position, stop)
        kind = kinds[code]
        if kind == _LETTER or (kind == _SPACE and has_sign and not has_unseen):
            return True
        has_sign = kind != _SPACE and (has_sign or kind == _SIGN)
        has_unseen = kind != _SPACE and (has_unseen or kind == _UNSEEN)
    return has_sign and not has_unseen


@compiled
def find_familiar(kinds: np.ndarray, texts: Texts, out: np.ndarray) -> bool:
    """Returns whether all are."""
    are_all = True
    for text in range(len(out)):
        out[text] = _has_a_familiar_word(kinds, texts.data, texts.starts[text], texts.stops[text])
        are_all &= out[text]
    return are_all


def _seen_characters(model: ModelData) -> np.ndarray | None:
    """The codes in its words. None without character n-grams, or if they were also trained on words that it lacks."""
    settings, dictionary = model.settings, model.dictionary
    if not (settings.maxn and (settings.min_count <= 1 or settings.traits.learns_words)):
        return None
    if dictionary.spelling.alphabet is not None:
        return np.array(list(map(ord, dictionary.spelling.alphabet)), np.int64)
    if len(dictionary.bucket_places):  # Another program has pruned it, or an earlier release.
        return None
    kinds, symbols = np.zeros(sys.maxunicode + 1, np.uint8), dictionary.symbols
    # fastText's word for the end of a line is in no text.
    end_row = dictionary.end_row if settings.traits.ends_lines else -1
    for first, stop in (0, max(0, end_row)), (end_row + 1, dictionary.word_count):
        words = symbols.data[symbols.starts[first] : symbols.starts[stop]]
        _mark_characters(words, len(words), kinds)
    return np.flatnonzero(kinds)


def typical_characters(model: ModelData) -> str | None:
    """The fewest from which its `Alphabet` follows: its signs, and a letter of each script."""
    codes = _seen_characters(model)
    if codes is None:
        return None
    characters = list(map(chr, codes.tolist()))
    letters = {ord(character) // _SCRIPT_SIZE: character for character in characters if character.isalpha()}
    return "".join(letters.values()) + "".join(character for character in characters if not character.isalpha())


class Alphabet(NamedTuple):
    """The characters of a model's words, and the other letters of their scripts."""

    kinds: np.ndarray  # By code.
    folds: bool  # The model changes a text's characters before it looks them up.

    @classmethod
    def of(cls, model: ModelData) -> "Alphabet | None":
        """None if any text may have trained n-grams."""
        settings, dictionary, seen = model.settings, model.dictionary, _seen_characters(model)
        if seen is None:
            return None
        kinds = np.zeros(sys.maxunicode + 1, np.uint8)
        kinds[seen] = _SIGN
        scripts = {code // _SCRIPT_SIZE for code in seen.tolist() if chr(code).isalpha()}
        codes = (script * _SCRIPT_SIZE + place for script in scripts for place in range(_SCRIPT_SIZE))
        kinds[[code for code in codes if chr(code).isalpha()]] = _LETTER
        kinds[list(b" \t\n\r\v\f\0")] = _SPACE
        if settings.use_weight:
            kinds[ord(settings.weight_sep[0])] = _SPACE
        if settings.normalize_text and kinds[ord("0")]:
            kinds[list(b"123456789")] = _SIGN
        return cls(kinds, folds=bool(dictionary.spelling.tokenizer or settings.normalize_text))

    def _are_familiar(self, texts: Texts) -> np.ndarray:
        out = np.empty(texts.size, bool)
        find_familiar(self.kinds, texts, out)
        return out

    def foreign(self, texts: Texts) -> np.ndarray:
        """The places of the texts that have neither one of its letters, nor a word wholly of its other characters."""
        places = (~self._are_familiar(texts)).nonzero()[0]
        if not (self.folds and len(places)):
            return places
        changed = [folded(text).encode(errors="surrogateescape") for text in texts.take(places).as_list()]
        return places[~self._are_familiar(Texts.of(changed))]
