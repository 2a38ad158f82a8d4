"""Cutting queries with any tokenizer. It sees each distinct word once, and its answers are remembered."""

import codecs
import itertools

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.symbols import END_TOKEN, Ranges, SymbolTable, key_of, pack_strings
from embedgpu.core.texts import Texts, bits_of, new_bytes, token_end, trimmed
from embedgpu.core.tokenizer import NOT_A_LABEL, Markup, Tokenizer

_MOST_REMEMBERED_BYTES = 1 << 26
_BYTES_PER_ENTRY = 160  # Of a dictionary of strings, beside their letters.
_ONE_BY_ONE_BYTES = 1 << 14  # Below this, finding the distinct words costs more than it saves.


@compiled
def _list_words(texts: Texts, spaces: int, keeps_mark: bool, words: Ranges, firsts: np.ndarray) -> int:
    count = 0
    for text in range(len(texts.starts)):
        firsts[text] = count
        position, stop = trimmed(texts, text, keeps_mark)
        while position < stop:
            end = token_end(texts.data, position, stop, spaces)
            if end > position:
                words.starts[count], words.stops[count] = position, end
                words.keys[count] = key_of(texts.data, position, end)
                count += 1
            position = end + 1
    firsts[len(texts.starts)] = count
    return count


def list_words(texts: Texts, spaces: bytes, keeps_mark: bool) -> tuple[Ranges, np.ndarray]:
    """All the texts' words, and the offsets of each text's among them."""
    most = (texts.span.stop - texts.span.start) // 2 + texts.size
    words = Ranges(texts.data, np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.uint64))
    firsts = np.empty(texts.size + 1, np.int64)
    count = _list_words(texts, bits_of(spaces), keeps_mark, words, firsts)
    return Ranges(texts.data, words.starts[:count], words.stops[:count], words.keys[:count]), firsts


class WordByWord:
    """A `Cutter`."""

    folding = None

    def __init__(self, tokenizer: Tokenizer, markup: Markup) -> None:
        self._tokenizer, self._markup = tokenizer, markup
        self._to_spaces = bytes.maketrans(markup.spaces, b" " * len(markup.spaces))
        self._remembered: dict[bytes, bytes] = {}
        self._remembered_bytes = 0

    def _pieces_of(self, tokens: list[bytes]) -> dict[bytes, bytes]:
        markup, prefix = self._markup, self._markup.label_prefix
        (starts, items), names = self._tokenizer.pieces(pack_strings(tokens), threads=1)
        names = [NOT_A_LABEL + name if name.startswith(prefix) else name for name in names]
        pieces, spelled = [names[item] for item in items.tolist()], {}
        for token, (start, stop) in zip(tokens, itertools.pairwise(starts.tolist()), strict=True):
            if markup.has_labels and token.startswith(prefix):
                spelled[token] = b"" if markup.drops_labels else token
            elif markup.has_end_token and token == END_TOKEN:
                spelled[token] = token
            else:
                spelled[token] = b"\0".join(pieces[start:stop])
        return spelled

    def spelled(self, words: list[bytes]) -> list[bytes]:
        """Each word in its pieces, and then a space."""
        remembered = self._remembered  # Another thread may replace it meanwhile.
        try:
            return [remembered[word] for word in words]
        except KeyError:
            new = {word: word.split(b"\0") for word in words if word not in remembered}
        pieces = self._pieces_of(list({token for tokens in new.values() for token in tokens}))
        for word, tokens in new.items():
            remembered[word] = b"\0".join([pieces[token] for token in tokens]) + b" "
            self._remembered_bytes += _BYTES_PER_ENTRY + len(word) + len(remembered[word])
        if self._remembered_bytes > _MOST_REMEMBERED_BYTES:
            self._remembered, self._remembered_bytes = {}, 0
        return [remembered[word] for word in words]

    def cut_one(self, text: bytes) -> bytes:
        if not self._markup.keeps_byte_order_mark:
            text = text.removeprefix(codecs.BOM_UTF8)
        return b"".join(self.spelled(text.translate(self._to_spaces).split(b" ")))

    def cut(self, texts: Texts) -> Texts:
        if texts.span.stop - texts.span.start < _ONE_BY_ONE_BYTES:
            return Texts.of([self.cut_one(text) for text in texts.as_list()])
        words, firsts = list_words(texts, self._markup.spaces, self._markup.keeps_byte_order_mark)
        distinct = SymbolTable()
        ids = distinct.add(words)
        spelled = pack_strings(self.spelled(distinct.strings.as_list())).take(ids)
        return Texts.between(spelled.data, spelled.starts[firsts], new_bytes)
