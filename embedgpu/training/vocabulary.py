"""Agreeing on one vocabulary when each process has read only its part of the text."""

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Share
from embedgpu.core.dictionary import Spelling
from embedgpu.core.symbols import Strings, SymbolTable
from embedgpu.core.tokenizer import Tokenizer
from embedgpu.distributed.group import Group
from embedgpu.text import sentencepiece
from embedgpu.text.inputs import Input
from embedgpu.text.reader import Learner, Scan


def _pooled(group: Group, symbols: Strings, counts: np.ndarray) -> tuple[Strings, np.ndarray]:
    table = SymbolTable()
    for their_symbols, their_counts in group.gather((symbols, counts)):
        table.add(Strings(*map(np.array, their_symbols)).keyed(), np.array(their_counts))
    return table.strings, table.counts


class _Pooled(Input):
    """This process's examples, with the symbols and counts of all."""

    def __init__(self, own: Input, group: Group) -> None:
        self._own, self._group = own, group
        self.name, self.paths, self.spelling = own.name, own.paths, own.spelling

    def part(self, share: Share) -> Input:
        return _Pooled(self._own.part(share), self._group)

    def scan(self, settings: Settings, spelling: Spelling, learn: Learner = sentencepiece.learn) -> Scan:
        def learn_from_all(words: Strings, counts: np.ndarray, settings: Settings) -> Tokenizer:
            words, counts = _pooled(self._group, words, counts)
            return self._group.from_leader(lambda: learn(words, counts, settings))

        scan = self._own.scan(settings, spelling, learn_from_all)
        (words, word_counts), (labels, label_counts) = (
            _pooled(self._group, scan.symbols.take(kind), scan.counts[kind])
            for kind in (np.flatnonzero(~scan.is_label), np.flatnonzero(scan.is_label))
        )
        symbols, counts = words.followed_by(labels), np.append(word_counts, label_counts)
        return scan._replace(symbols=symbols, counts=counts, is_label=np.arange(symbols.size) >= words.size)


def own_part(data: Input, group: Group) -> Input:
    return (_Pooled(data, group) if group.is_distributed and not data.has_dictionary else data).part(group.share)
