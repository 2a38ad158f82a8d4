"""Each user's items, from the oldest to the newest, in flat arrays."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.compiled.jit import compiled
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.planning.sampling import RECENT_ITEMS
from embedgpu.recommend.events import as_weights
from embedgpu.system.threads import chunks, ordered_map

_ROWS_FOR_A_THREAD = 1 << 20
_PARTS_FOR_A_THREAD = 2  # Some users have far more rows than others.


class Histories(NamedTuple):
    """User u has the entries from starts[u] to starts[u + 1]. An item stands once, where its latest row does."""

    starts: np.ndarray  # int64
    items: np.ndarray  # int32
    weights: np.ndarray  # float32: the sum of its rows' weights. It is never 0.
    moments: np.ndarray  # int32: it grows with a user's time, or is 0 without one. Entries with the same have no order.
    repeats: np.ndarray  # int32: how often the user came back to it.

    @classmethod
    def of_matrix(cls, matrix: Any) -> "Histories":
        """Of a CSR matrix without repeats or zeros."""
        moments, repeats = np.zeros((2, matrix.nnz), np.int32)
        return cls(matrix.indptr.astype(np.int64), np.asarray(matrix.indices, np.int32), matrix.data, moments, repeats)

    @classmethod
    def of_rows(
        cls, users: np.ndarray, items: np.ndarray, weights: np.ndarray, moments: np.ndarray, *, user_count: int,
        repeats: np.ndarray | None = None, threads: int = 1,
    ) -> "Histories":  # fmt: skip
        """Each user's rows are in order of time. Those with a negative user or item are left out."""
        repeats = np.zeros(len(users), np.int32) if repeats is None else repeats
        columns = (items, np.int32), (weights, np.float32), (moments, np.int32), (repeats, np.int32)
        rows = cls(np.empty(0, np.int64), *(np.require(values, kind, ["C", "W"]) for values, kind in columns))
        users, item_count = np.require(users, np.int32, ["C", "W"]), int(rows.items.max(initial=0)) + 1

        def of_some(own: slice) -> Histories:
            """Each thread reads all rows, which costs far less than scattering its own."""
            starts = np.zeros(own.stop - own.start + 2, np.int64)
            _count_rows(users, rows.items, own.start, starts)
            out = cls(starts, *(np.empty(starts[-1], kind) for _, kind in columns))
            _sort_by_user(users, rows, own.start, out)
            out = out._replace(starts=starts[:-1])
            _merge_repeats(out, np.empty(item_count, np.int64), np.empty((item_count, 2), np.float64))
            as_weights(out.weights[: out.starts[-1]])
            return cls(out.starts, *(values[: out.starts[-1]] for values in out[1:]))

        threads = min(threads, len(users) // _ROWS_FOR_A_THREAD, user_count)
        if threads <= 1:
            return of_some(slice(0, user_count))
        ranges = list(chunks(user_count, -(-user_count // (_PARTS_FOR_A_THREAD * threads))))
        return cls._joined(list(ordered_map(of_some, ranges, threads)), threads)

    @classmethod
    def _joined(cls, parts: list["Histories"], threads: int = 1) -> "Histories":
        """The users of one after those of the other."""
        columns = ordered_map(np.concatenate, list(zip(*(part[1:] for part in parts), strict=True)), threads)
        return cls(offsets_of(np.concatenate([part.sizes for part in parts])), *columns)

    @property
    def users(self) -> int:
        return len(self.starts) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """Each entry's user."""
        return np.repeat(np.arange(self.users, dtype=np.int32), self.sizes)

    @property
    def has_order(self) -> bool:
        """Whether any user has entries from two moments."""
        filled = self.sizes > 0
        return bool((self.moments[self.starts[:-1][filled]] != self.moments[self.starts[1:][filled] - 1]).any())

    def _sizes_of(self, users: np.ndarray) -> np.ndarray:
        return np.where(users >= 0, self.starts[users + 1] - self.starts[users], 0)

    def entries_of(self, users: np.ndarray) -> np.ndarray:
        return expand_ranges(self.starts[users], self._sizes_of(users))

    def take(self, users: np.ndarray, latest: np.ndarray | None = None) -> "Histories":
        """These users' histories, or at most so many of the `latest` entries of each. The user -1 has none."""
        sizes = self._sizes_of(users)
        starts = offsets_of(sizes if latest is None else np.minimum(sizes, latest))
        taken = Histories(starts, *(np.empty(starts[-1], values.dtype) for values in self[1:]))
        _copy_users(self, users.astype(np.int64), taken)
        return taken

    def without(self, entries: np.ndarray) -> "Histories":
        """The entries are in ascending order."""
        starts = self.starts - np.searchsorted(entries, self.starts)
        return Histories(starts, *(np.delete(values, entries) for values in self[1:]))

    def only(self, are_kept: np.ndarray) -> "Histories":
        """With some of the entries."""
        return self if are_kept.all() else self.without(np.flatnonzero(~are_kept))

    def liked(self) -> "Histories":
        return self.only(self.weights > 0)

    def with_users(self, count: int) -> "Histories":
        """With empty ones for the users that it lacks."""
        return self._replace(starts=np.pad(self.starts, (0, count - self.users), mode="edge"))

    def replaced(self, users: np.ndarray, others: "Histories") -> "Histories":
        """With one of the `others` in the place of each of these users' histories. No user stands twice."""
        both = Histories._joined([self, others])
        sources = np.arange(self.users)
        sources[users] = self.users + np.arange(len(users))
        return both.take(sources)

    def followed_by(self, later: "Histories", threads: int = 1) -> "Histories":
        """Each user's entries, and then those of the same user in `later`, which may have more users."""
        shift = self.moments.max(initial=0) + 1 if later.moments.any() else 0
        return Histories.of_rows(
            np.append(self.owners, later.owners),
            np.append(self.items, later.items),
            np.append(self.weights, later.weights),
            np.append(self.moments, later.moments + shift),
            user_count=max(self.users, later.users),
            repeats=np.append(self.repeats, later.repeats),
            threads=threads,
        )

    def matrix(self, item_count: int) -> Any:
        """A copy of the weights, which SciPy may sort."""
        return sparse.csr_array((self.weights, self.items, self.starts), (self.users, item_count), copy=True)

    def holds(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Whether each of these pairs is an entry. Either number may be -1."""
        distinct, places = np.unique(users, return_inverse=True)
        theirs = self.take(distinct)
        return np.isin(places << 32 | items + 1, theirs.owners.astype(np.int64) << 32 | theirs.items + 1)

    def are_latest(self) -> np.ndarray:
        """For each entry, whether it is of its user's last moment."""
        sizes = self.sizes
        return self.moments == np.repeat(self.moments[self.starts[1:][sizes > 0] - 1], sizes[sizes > 0])

    def strengths(self, usual_weight: float, recency: float = 0) -> np.ndarray:
        """How much each entry adds to its user's vector.

        A thousand plays do not say a thousand times as much as one, and a negative weight says nothing of taste.
        """
        strengths = np.empty(len(self.items), np.float32)
        _weigh(self, float(usual_weight), float(recency), strengths)
        return strengths


@compiled
def _copy_users(source: Histories, users: np.ndarray, out: Histories) -> None:
    for place in range(len(users)):
        shift = source.starts[users[place] + 1] - out.starts[place + 1]
        for entry in range(out.starts[place], out.starts[place + 1]):
            out.items[entry], out.weights[entry] = source.items[entry + shift], source.weights[entry + shift]
            out.moments[entry], out.repeats[entry] = source.moments[entry + shift], source.repeats[entry + shift]


@compiled
def _count_rows(users: np.ndarray, items: np.ndarray, first_user: int, starts: np.ndarray) -> None:
    """For some users. `starts` is 0, and gets each one's start a place late, where `_sort_by_user` counts it on."""
    for row in range(len(users)):
        if 0 <= users[row] - first_user < len(starts) - 2 and items[row] >= 0:
            starts[users[row] - first_user + 2] += 1
    for user in range(2, len(starts)):
        starts[user] += starts[user - 1]


@compiled
def _sort_by_user(users: np.ndarray, rows: Histories, first_user: int, out: Histories) -> None:
    for row in range(len(users)):
        user = users[row] - first_user
        if 0 <= user < len(out.starts) - 2 and rows.items[row] >= 0:
            entry = out.starts[user + 1]
            out.starts[user + 1] += 1
            out.items[entry], out.weights[entry] = rows.items[row], rows.weights[row]
            out.moments[entry], out.repeats[entry] = rows.moments[row], rows.repeats[row]


@compiled
def _merge_repeats(rows: Histories, latest: np.ndarray, sums: np.ndarray) -> None:
    """In place. For each item, `latest` has room for an entry, and `sums` for its likes and its dislikes."""
    first, kept = 0, 0
    for user in range(len(rows.starts) - 1):
        stop = rows.starts[user + 1]
        for entry in range(first, stop):
            latest[rows.items[entry]] = -1
        for entry in range(first, stop):
            item, weight = rows.items[entry], rows.weights[entry]
            before = latest[item]
            if before < 0:
                sums[item, 0] = sums[item, 1] = 0
            else:  # Two lines of one order are one purchase. Without times, all rows have the moment 0.
                is_return = rows.moments[entry] == 0 or rows.moments[entry] != rows.moments[before]
                rows.repeats[entry] += rows.repeats[before] + int(is_return and weight > 0 and sums[item, 0] > 0)
            latest[item] = entry
            sums[item, int(weight < 0)] += weight
        moment = latest_moment = 0  # They are numbered anew for each user, so that they stay small night after night.
        for entry in range(first, stop):
            moment += int(rows.moments[entry] != latest_moment)
            item, latest_moment = rows.items[entry], rows.moments[entry]
            weight = np.float32(sums[item, 0] + sums[item, 1])
            if weight == 0:  # Where a dislike cancels a purchase, the user still has the item.
                weight = np.float32(sums[item, 1])
            if latest[item] == entry and weight != 0:
                rows.items[kept], rows.weights[kept] = item, weight
                rows.moments[kept], rows.repeats[kept] = moment, rows.repeats[entry]
                kept += 1
        first, rows.starts[user + 1] = stop, kept


@compiled
def _weigh(histories: Histories, usual_weight: float, recency: float, out: np.ndarray) -> None:
    for entry in range(len(out)):
        weight = histories.weights[entry]
        out[entry] = 1 if weight == usual_weight else np.log1p(max(0.0, weight) / usual_weight) / np.log(2.0)
    if recency == 0:
        return
    for user in range(len(histories.starts) - 1):
        first, stop, later = histories.starts[user], histories.starts[user + 1], 0
        while stop > first:  # The entries of one moment share their places.
            start, liked = stop, 0
            while start > first and histories.moments[start - 1] == histories.moments[stop - 1]:
                start -= 1
                liked += int(out[start] > 0)
            factor = (later + (liked + 1) / 2) ** -recency if later < RECENT_ITEMS else 0.0
            for entry in range(start, stop):
                out[entry] *= factor
            stop, later = start, later + liked
