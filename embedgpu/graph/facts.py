"""The triples that are known to be true, as numbers, and looking up the answers that they give."""

import functools
from collections.abc import Sequence

import numpy as np

from embedgpu.core.exclusions import Mask
from embedgpu.core.lists import Lists, expand_ranges, offsets_of
from embedgpu.system.threads import available_cores, chunks, for_each

HEAD, RELATION, TAIL = range(3)
_ROWS_AT_ONCE = 1 << 18


def _sorted_and_distinct(triples: np.ndarray) -> np.ndarray:
    _, relation_bits, tail_bits = bits = [int(column.max(initial=0)).bit_length() for column in triples.T]
    if sum(bits) > 63:
        return np.unique(triples, axis=0)
    # One number sorts dozens of times as fast as three.
    keys = np.empty(len(triples), np.int64)

    def pack(part: slice) -> None:
        heads, relations, tails = triples[part].T.astype(np.int64)
        keys[part] = (heads << relation_bits | relations) << tail_bits | tails

    for_each(pack, chunks(len(keys), _ROWS_AT_ONCE), available_cores())
    keys.sort()
    keys = keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]
    distinct = np.empty((len(keys), 3), np.int32)

    def unpack(part: slice) -> None:
        rest, distinct[part, TAIL] = keys[part] >> tail_bits, keys[part] & (1 << tail_bits) - 1
        distinct[part, HEAD], distinct[part, RELATION] = rest >> relation_bits, rest & (1 << relation_bits) - 1

    for_each(unpack, chunks(len(keys), _ROWS_AT_ONCE), available_cores())
    return distinct


def pair_keys(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Numbers that sort as the pairs do."""
    return firsts.astype(np.int64) << 32 | seconds


def known_only(triples: np.ndarray) -> np.ndarray:
    """Those without the number -1."""
    return triples[(triples >= 0).all(axis=1)]


class Facts:
    def __init__(self, triples: np.ndarray) -> None:
        """`triples` is int32 (facts, 3), sorted, and without repeats."""
        self.triples = triples

    @classmethod
    def of(cls, triples: np.ndarray) -> "Facts":
        return cls(_sorted_and_distinct(triples))

    def __len__(self) -> int:
        return len(self.triples)

    @functools.cached_property
    def _for_heads(self) -> "Facts":
        return Facts.of(self.triples[:, [TAIL, RELATION, HEAD]])

    @functools.cached_property
    def _for_relations(self) -> "Facts":
        return Facts.of(self.triples[:, [HEAD, TAIL, RELATION]])

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return pair_keys(self.triples[:, 0], self.triples[:, 1])

    def without(self, other: "Facts") -> np.ndarray:
        """The triples that the other lacks."""
        keys, groups = np.unique(self._keys, return_inverse=True)
        return self.triples[~np.isin(pair_keys(groups, self.triples[:, TAIL]), pair_keys(*other.answers(TAIL, keys)))]

    def answers(self, asked: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a question's place and a known answer to it. `keys` are those of `question_keys`."""
        facts = self if asked == TAIL else self._for_heads if asked == HEAD else self._for_relations
        starts, stops = np.searchsorted(facts._keys, keys), np.searchsorted(facts._keys, keys, side="right")  # noqa: SLF001
        return np.repeat(np.arange(len(keys)), stops - starts), facts.triples[expand_ranges(starts, stops - starts), 2]


def question_keys(triples: np.ndarray, asked: int) -> np.ndarray:
    """For the two columns that are given."""
    first, second = {TAIL: (HEAD, RELATION), HEAD: (TAIL, RELATION), RELATION: (HEAD, TAIL)}[asked]
    return pair_keys(triples[:, first], triples[:, second])


def mask_of(known: Sequence[Facts], triples: np.ndarray, asked: int, candidates: int, *, hides_self: bool) -> Mask:
    """It leaves out the known answers to each question, and with `hides_self` the entity that is given."""
    keys, groups = np.unique(question_keys(triples, asked), return_inverse=True)
    pairs = [facts.answers(asked, keys) for facts in known]
    if hides_self:
        pairs.append((np.arange(len(keys)), (keys >> 32).astype(np.int32)))
    owners, answers = map(np.concatenate, zip(*pairs, strict=True))
    shared = Lists(offsets_of(np.bincount(owners, minlength=len(keys))), answers[np.argsort(owners, kind="stable")])
    each_alone = Lists(np.arange(candidates + 1), np.arange(candidates, dtype=np.int32))
    nothing = Lists(np.zeros(len(triples) + 1, np.int64), np.empty(0, np.int32))
    return Mask(each_alone, shared, groups.astype(np.int64), own=nothing, spared=nothing)
