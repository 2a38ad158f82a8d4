"""The candidates that do not compete, for each query."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.system.threads import chunks

IDS_PER_BATCH = 1 << 22


class Exclusions(NamedTuple):
    """What a backend takes. Query i leaves out the candidates ids[starts[i]:starts[i + 1]], in any order."""

    ids: np.ndarray  # int32
    starts: np.ndarray  # int64

    @classmethod
    def none(cls, queries: int) -> "Exclusions":
        return cls(np.empty(0, np.int32), np.zeros(queries + 1, np.int64))

    def take(self, queries: slice) -> "Exclusions":
        starts = self.starts[queries.start : queries.stop + 1]
        return Exclusions(self.ids[starts[0] : starts[-1]], starts - starts[0])

    def batches(self, most_queries: int) -> Iterator[tuple[slice, "Exclusions"]]:
        return ((part, self.take(part)) for part in chunks(len(self.starts) - 1, most_queries))


class Mask(NamedTuple):
    """Exclusions in a form that is no larger than the data they come from.

    Written out, they can hold every pair of a query and a candidate. So equal candidates are named once, as a
    kind, and queries with the same input share a list. Only a batch at a time is written out.
    """

    members: Lists  # For each kind, its candidates.
    shared: Lists  # For each group of queries, the kinds that they all leave out.
    groups: np.ndarray  # int64: each query's group.
    own: Lists  # For each query, further kinds that it leaves out.
    spared: Lists  # For each query, kinds that compete even if the other lists name them.

    def batches(self, most_queries: int) -> Iterator[tuple[slice, Exclusions]]:
        """Each batch is valid until the next is drawn."""
        queries, candidates = len(self.groups), len(self.members.items)
        ids = np.empty(min(IDS_PER_BATCH + candidates, queries * candidates), np.int32)
        starts = np.zeros(min(queries, max(1, most_queries)) + 1, np.int64)
        met_by, first = np.zeros(len(self.members.starts), np.int64), 0
        while first < queries:
            count = _write_out(self, first, met_by, Exclusions(ids, starts))
            yield slice(first, first + count), Exclusions(ids[: starts[count]], starts[: count + 1])
            first += count


class Owned(NamedTuple):
    """Pairs of a query and the key of a candidate."""

    owners: np.ndarray
    keys: np.ndarray

    def distinct(self) -> "Owned":
        hashes = self.keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self.owners.astype(np.uint64)
        first = np.unique(hashes, return_index=True)[1]
        return Owned(self.owners[first], self.keys[first])

    def joined(self, other: "Owned") -> "Owned":
        return Owned(np.append(self.owners, other.owners), np.append(self.keys, other.keys))


class Kinds(NamedTuple):
    """Candidates with the same key are one kind. Kinds are numbered in the order of their keys."""

    keys: np.ndarray
    of_candidate: np.ndarray
    members: Lists

    @classmethod
    def of(cls, keys: np.ndarray) -> "Kinds":
        distinct, of_candidate, counts = np.unique(keys, return_inverse=True, return_counts=True)
        members = np.argsort(of_candidate, kind="stable").astype(np.int32)
        return cls(distinct, of_candidate, Lists(offsets_of(counts), members))

    def lists(self, owners: int, owned: Owned | None) -> Lists:
        """For each owner its distinct kinds, ascending. A key that no candidate has is left out."""
        if owned is None or not len(self.keys):
            return Lists(np.zeros(owners + 1, np.int64), np.empty(0, np.int32))
        kinds = np.searchsorted(self.keys, owned.keys).clip(max=len(self.keys) - 1)
        pairs = np.sort((owned.owners * len(self.keys) + kinds)[self.keys[kinds] == owned.keys])
        whose, kinds = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(self.keys))
        return Lists(offsets_of(np.bincount(whose, minlength=owners)), kinds.astype(np.int32))

    def withheld(self, groups: np.ndarray, shared: Owned | None = None, own: Owned | None = None) -> Mask:
        """`groups` numbers each query's group. Groups are the owners in `shared`, and queries in `own`."""
        by_group, queries = self.lists(1 + groups.max(initial=0), shared), len(groups)
        return Mask(self.members, by_group, groups, self.lists(queries, own), self.lists(queries, None))


@inlined
def _append_members(
    members: Lists, kinds: Lists, which: int, stamp: int, met_by: np.ndarray, ids: np.ndarray, size: int
) -> int:
    for entry in range(kinds.starts[which], kinds.starts[which + 1]):
        kind = np.uint32(kinds.items[np.uint64(entry)])
        if met_by[kind] != stamp:
            met_by[kind] = stamp
            for member in range(members.starts[kind], members.starts[kind + 1]):
                ids[np.uint64(size)] = members.items[np.uint64(member)]
                size += 1
    return size


@compiled
def _write_out(withheld: Mask, first: int, met_by: np.ndarray, out: Exclusions) -> int:
    """Fill `out` from query `first` on, and return how many fit.

    `met_by` has for each kind the last query that named it, counted from 1.
    """
    members, spared, count, size = withheld.members, withheld.spared, 0, 0
    most = min(len(out.starts) - 1, len(withheld.groups) - first)
    while count < most and size + len(members.items) <= len(out.ids):
        query = first + count
        for entry in range(spared.starts[query], spared.starts[query + 1]):
            met_by[spared.items[entry]] = query + 1
        size = _append_members(members, withheld.shared, withheld.groups[query], query + 1, met_by, out.ids, size)
        size = _append_members(members, withheld.own, query, query + 1, met_by, out.ids, size)
        count += 1
        out.starts[count] = size
    return count
