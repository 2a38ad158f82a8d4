"""A WordPiece tokenizer as tables for compiled code.

Those of characters come from asking the library about each, so they follow its version of Unicode and not Python's.
"""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.lists import offsets_of
from embedgpu.core.symbols import END_TOKEN, Lookup, Strings, SymbolTable, pack_strings, padded
from embedgpu.core.texts import bits_of
from embedgpu.core.tokenizer import Markup

# Bytes in a normalised text. The normaliser removes control characters, so it yields none of them itself.
BREAK = 0  # It parts two words. A punctuation mark is a word.
FOR_LIBRARY = 1  # Here was a character that the tables cannot describe.
MARKUP = 2  # It precedes a label, or fastText's word for the end of a line.
TABLED_CODES = 0x20000  # Unicode's first two planes. The rest is very rare.
ENDING_BYTES = 7
_MOST_ADDED_TOKENS = 128
_SURROGATES = range(0xD800, 0xE000)
_BAR = ord("|")


class Normalizing(NamedTuple):
    spellings: Strings  # By code: the bytes that a character becomes.
    endings: np.ndarray  # uint64: how each added token, such as [SEP], ends once it is normalised.
    ending_count: int


class Vocabulary(NamedTuple):
    lookup: Lookup  # A token's place is its id.
    prefix: np.ndarray  # It marks a piece that continues a word.
    prefix_size: int
    longest: int  # In bytes.
    max_word_characters: int
    unknown_id: int  # It stands for a whole word that cannot be cut.


class Cutting(NamedTuple):
    normalizing: Normalizing
    vocabulary: Vocabulary
    names: Strings  # By id: what a piece is written as, with the space after it.
    ascii: np.ndarray  # uint32, by byte: up to three bytes that it becomes, and their number. 0 needs a closer look.
    label_prefix: np.ndarray
    label_prefix_size: int  # -1 if a text has no labels.
    separators: int  # A bit for each byte up to the space.
    has_end_token: bool


def has_tables(description: dict[str, Any]) -> bool:
    """Whether it is WordPiece as BERT has it, whose added tokens can be told from ordinary text by their endings."""
    model, added = description["model"], [each["content"] for each in description.get("added_tokens") or []]
    normalizer, pre_tokenizer = description.get("normalizer") or {}, description.get("pre_tokenizer") or {}
    if (normalizer.get("type"), pre_tokenizer.get("type")) != ("BertNormalizer", "BertPreTokenizer"):
        return False
    if not (normalizer["clean_text"] and "max_input_chars_per_word" in model):  # Only WordPiece has that limit.
        return False
    is_numbered = sorted(model["vocab"].values()) == list(range(len(model["vocab"])))
    are_bracketed = all(each[0] + each[-1] in ("[]", "<>") and each[1:-1].isalnum() for each in added)
    are_few = len(added) <= _MOST_ADDED_TOKENS and "".join(added).isascii()
    return is_numbered and model["unk_token"] in model["vocab"] and are_bracketed and are_few


def _as_text(codes: np.ndarray) -> str:
    return codes.astype("<i4").tobytes().decode("utf-32-le")


def _codes_of(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<i4")


def _between(codes: np.ndarray, code: int) -> str:
    """The characters, with another after each."""
    return _as_text(np.column_stack([codes, np.full(len(codes), code)]).ravel())


def _with_breaks(library: Any, characters: np.ndarray) -> dict[int, str]:
    """What the pre-tokenizer makes of those characters that do not simply continue a word."""
    text = "a" + _between(characters, ord("a"))
    words = [span for _, span in library.pre_tokenizer.pre_tokenize_str(text)]
    changed, previous_stop = {}, 0
    for start, stop in words:
        if start > previous_stop:
            changed[ord(text[previous_stop])] = chr(BREAK)
        if stop - start == 1 and start % 2:
            changed[ord(text[start])] = chr(BREAK) + text[start] + chr(BREAK)
        previous_stop = stop
    return changed


def _normalizing(library: Any, description: dict[str, Any]) -> Normalizing:
    codes = np.arange(TABLED_CODES)
    codes[[*_SURROGATES, _BAR]] = 0  # It vanishes, as a byte does that is not UTF-8. The bar parts the characters.
    normalized = library.normalizer.normalize_str(_between(codes, _BAR))
    characters = np.unique(_codes_of(normalized))
    changes = _with_breaks(library, characters)
    bar, normalizer = changes.pop(_BAR), description["normalizer"]
    strips_accents = normalizer["lowercase"] if normalizer.get("strip_accents") is None else normalizer["strip_accents"]
    if strips_accents:  # That sorts a character's marks, so one that remains depends on its neighbours.
        changes |= {code: chr(FOR_LIBRARY) for code in characters.tolist() if unicodedata.combining(chr(code))}
    spellings = normalized.translate(changes).encode().split(b"|")[:-1]
    spellings[_BAR] = bar.encode()
    added = (
        b"".join(spellings[ord(each)] for each in token["content"]) for token in description.get("added_tokens") or []
    )
    endings = sorted({int.from_bytes(token[-ENDING_BYTES:], "little") for token in added})
    strings = Strings(padded(b"".join(spellings)), offsets_of(np.fromiter(map(len, spellings), np.int64)))
    return Normalizing(strings, np.array(endings, np.uint64), len(endings))


def _vocabulary(model: dict[str, Any]) -> Vocabulary:
    tokens, table = (
        pack_strings(token.encode() for token in sorted(model["vocab"], key=model["vocab"].get)),
        SymbolTable(),
    )
    table.add(tokens.keyed())
    prefix = model["continuing_subword_prefix"].encode()
    return Vocabulary(
        lookup=Lookup(*tokens, table.slots, np.uint64(len(table.slots) // 2 - 1)),
        prefix=padded(prefix),
        prefix_size=len(prefix),
        longest=int(np.diff(tokens.starts).max()),
        max_word_characters=model["max_input_chars_per_word"],
        unknown_id=model["vocab"][model["unk_token"]],
    )


class WordPieceTables:
    """Those of a tokenizer for which `has_tables` holds."""

    def __init__(self, library: Any, description: dict[str, Any]) -> None:
        self._normalizing, self._vocabulary = _normalizing(library, description), _vocabulary(description["model"])

    def cutting(self, markup: Markup, names: Strings) -> Cutting:
        spellings, plain = self._normalizing.spellings, np.zeros(256, np.uint32)
        for byte in range(128):
            plain[byte] = int.from_bytes(spellings.at(byte), "little") | len(spellings.at(byte)) << 24
        plain[list(b"]>")] = 0  # These may end an added token,
        if markup.has_end_token:  # and these start markup.
            plain[END_TOKEN[0]] = 0
        if markup.has_labels:
            plain[markup.label_prefix[0] if markup.label_prefix else slice(None)] = 0
        return Cutting(
            normalizing=self._normalizing,
            vocabulary=self._vocabulary,
            names=names,
            ascii=plain,
            label_prefix=padded(markup.label_prefix),
            label_prefix_size=len(markup.label_prefix) if markup.has_labels else -1,
            separators=bits_of(markup.spaces + b"\0"),
            has_end_token=markup.has_end_token,
        )
