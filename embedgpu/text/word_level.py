"""A model of whole words as a `tokenizer.json`, for the libraries that know no other kind."""

import itertools
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

from embedgpu.core.dictionary import Dictionary
from embedgpu.core.tokenizer import as_piece
from embedgpu.errors import SettingsError
from embedgpu.text.folding import JOINERS, SPACING
from embedgpu.text.huggingface import HuggingFace

_UNKNOWN = "\u2060[UNK]"


def _any_of(characters: Iterable[str]) -> str:
    """A class of a regular expression. The characters come in order."""
    runs = itertools.groupby(enumerate(map(ord, characters)), key=lambda pair: pair[1] - pair[0])
    codes = ([code for _, code in run] for _, run in runs)
    return "[" + "".join(f"\\x{{{run[0]:X}}}-\\x{{{run[-1]:X}}}" for run in codes) + "]"


def _replace(pattern: str, content: str, *, is_regex: bool) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex" if is_regex else "String": pattern}, "content": content}


def _split(pattern: str, behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _folding() -> dict[str, Any]:
    """The rule of `folding.py`. The library can only lower a letter's case, so the rest of folding is spelled out."""
    characters = [each for each in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(each) not in "Cn Co Cs"]
    normal = (each for each in characters if unicodedata.is_normalized("NFKC", each))
    lowered = sorted({letter for each in normal if each.lower() != each.casefold() for letter in each.lower()})
    spaced = {each: each.translate(SPACING) for each in characters}
    signs = _any_of(each for each in characters if len(spaced[each]) > 1)
    steps = [{"type": "NFKC"}, {"type": "Lowercase"}]
    steps += [_replace(each, each.casefold(), is_regex=False) for each in lowered if each != each.casefold()]
    steps.append(_replace(_any_of(each for each in characters if not spaced[each]), "", is_regex=True))
    steps.append({"type": "NFKC"})
    splits = [
        _split(_any_of(each for each in characters if spaced[each].isspace()), "Removed"),
        _split(signs, "Isolated"),
        _split(f"\\A[{JOINERS}]+|[{JOINERS}]+\\z", "Removed"),
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
    }


def word_level(dictionary: Dictionary, label_prefix: bytes) -> HuggingFace:
    """For the words of `-tokenizer space` or `-tokenizer words`."""
    try:
        words = [as_piece(word, label_prefix).decode() for word in dictionary.symbols.as_list()]
    except UnicodeDecodeError as error:
        raise SettingsError(f"A tokenizer.json cannot hold the word {error.object!r}, which is not UTF-8.") from error
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys([*words, _UNKNOWN]))}
    if dictionary.spelling.tokenizer:
        steps = _folding()
    else:
        steps = {"pre_tokenizer": _split("[ \\t\\n\\r\\x00]|\\A\\x{FEFF}", "Removed")}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": _UNKNOWN}
    return HuggingFace.of({"version": "1.0", "added_tokens": [], **steps, "model": model})
