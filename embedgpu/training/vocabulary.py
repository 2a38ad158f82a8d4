"""Agreeing on one vocabulary when each process has read only its part of the text."""

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.symbols import Strings, SymbolTable
from embedgpu.distributed.group import Group
from embedgpu.text import sentencepiece
from embedgpu.text.reader import Learner, Scan


def _pooled(group: Group, symbols: Strings, counts: np.ndarray) -> tuple[Strings, np.ndarray]:
    table = SymbolTable()
    for their_symbols, their_counts in group.gather((symbols, counts)):
        table.add(Strings(*map(np.array, their_symbols)).keyed(), np.array(their_counts))
    return table.strings, table.counts


def pooled(group: Group, scan: Scan) -> Scan:
    """The scan of this process's examples, with the symbols and counts of all."""
    if not group.is_distributed:
        return scan
    (words, word_counts), (labels, label_counts) = (
        _pooled(group, scan.symbols.take(kind), scan.counts[kind])
        for kind in (np.flatnonzero(~scan.is_label), np.flatnonzero(scan.is_label))
    )
    symbols, counts = words.followed_by(labels), np.append(word_counts, label_counts)
    return scan._replace(symbols=symbols, counts=counts, is_label=np.arange(symbols.size) >= words.size)


def learner(group: Group) -> Learner:
    def learn(words: Strings, counts: np.ndarray, settings: Settings) -> bytes:
        words, counts = _pooled(group, words, counts)
        return group.from_leader(lambda: sentencepiece.learn(words, counts, settings))

    return learn
