"""Tables in which a row is not a line: interactions, which are grouped by user, and the triples of a graph."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedgpu.core.time_units import refuse_mixed_units
from embedgpu.curation.training_lines import Converter
from embedgpu.tabular.origin import TableOrigin
from embedgpu.text.line_format import LineFormat, claim, spelling_of

if TYPE_CHECKING:  # It imports pyarrow.
    from embedgpu.tabular.table import Batch

REVERSE = "reverse"  # Goes before a relation that is asked from its tail.


class Row(NamedTuple):
    origin: TableOrigin
    place: int
    cells: dict[str, list[str]]  # By column. A cell may hold any number of values.


def rows_of(batch: Batch, columns: Sequence[str]) -> Iterator[Row]:
    origin = batch[columns[0]].origin
    for place, *cells in zip(batch.places.tolist(), *(batch[column].lists() for column in columns), strict=True):
        yield Row(origin, place, dict(zip(columns, cells, strict=True)))


class _RowByRow(Converter, abc.ABC):
    @abc.abstractmethod
    def _texts(self, batches: Iterable[Batch]) -> Iterator[str]: ...

    def _pieces(self, batches: Iterable[Batch]) -> Iterator[bytes]:
        for line in self._texts(batches):
            self._totals.lines += 1
            yield f"{line}\n".encode(errors="surrogateescape")  # A flag's value may hold any bytes.

    def _label_token(self, spelling: str) -> str:
        return self._form.label_token(spelling)

    def _label(self, spelling: str, row: Row) -> str:
        token = self._label_token(spelling)
        claim(self._totals.spellings, token, spelling, row.origin, row.place)
        return token


class HistoryMaker(_RowByRow):
    """A line for each user, with the user's items as labels. It holds every interaction in memory."""

    def __init__(self, table: str, form: LineFormat, user: str, time: str, time_format: str) -> None:
        super().__init__(table, form)
        self._user, self._time, self._time_format = user, time, time_format
        self._chosen_users: list[str] | None = None
        self.pair_columns = (user, *form.labels)
        self.columns = (*form.columns, user, *filter(None, [time]))

    def _user_of(self, row: Row) -> str:
        return " ".join(row.cells[self._user]).strip()

    def _label_token(self, spelling: str) -> str:
        token = super()._label_token(spelling)
        return token.replace(":", "%3A") if self._form.weight else token  # A weight starts at the first colon.

    def _labels(self, row: Row) -> list[str]:
        values = [value for column in self._form.labels for value in row.cells[column]]
        if self._form.label_separator:
            values = [part for value in values for part in value.split(self._form.label_separator)]
        spellings = map(spelling_of, values)
        return list(dict.fromkeys(self._label(spelling, row) for spelling in spellings if spelling))

    def follow(self, batches: Iterable[Batch]) -> None:
        """Give each user of another table a line, even an empty one, in the place that it has among that table's.

        The batches have the `pair_columns`.
        """
        rows = (row for batch in batches for row in rows_of(batch, self.pair_columns))
        users = (self._user_of(row) for row in rows if self._labels(row))
        self._chosen_users = list(dict.fromkeys(filter(None, users)))

    def _interactions(self, batches: Iterable[Batch]) -> tuple[list[tuple[str, list[str], float]], np.ndarray]:
        """The user, the items and the weight of each usable row, and the order of those rows in time."""
        interactions: list[tuple[str, list[str], float]] = []
        times = []
        for batch in batches:
            usable, users, labels = [], [], []
            for position, row in enumerate(rows_of(batch, self.pair_columns)):
                user, items = self._user_of(row), self._labels(row)
                if user and items:
                    usable.append(position)
                    users.append(user)
                    labels.append(items)
                else:
                    self._totals.skipped["with no user" if items else "with no label"] += 1
            weight = self._form.weight
            weights = self._weights(batch[weight].take(usable)) if weight else [1.0] * len(usable)
            interactions += zip(users, labels, weights, strict=True)
            if self._time:
                times.append(batch[self._time].take(usable))
        if not times:
            return interactions, np.arange(len(interactions))
        moments = times[0].followed_by(times[1:]).times(self._time_format, "-timeFormat")
        order = np.argsort(moments, kind="stable")
        refuse_mixed_units(moments[order])
        return interactions, order

    def _texts(self, batches: Iterable[Batch]) -> Iterator[str]:
        interactions, order = self._interactions(batches)
        users = list(dict.fromkeys(user for user, _, _ in interactions))
        if self._chosen_users is not None:
            users, chosen = self._chosen_users, set(self._chosen_users)
            others = sum(len(items) for user, items, _ in interactions if user not in chosen)
            if others:
                self._totals.skipped["of users that -usersOf lacks"] += others
        histories: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for position in order.tolist():
            user, items, weight = interactions[position]
            totals = histories[user]
            for item in items:
                totals[item] = totals.pop(item, 0) + weight  # A repeated item stands where it came last.
        for user in users:
            totals = histories[user]
            yield " ".join((f"{item}:{total:.9g}" for item, total in totals.items()) if self._form.weight else totals)


class TripleMaker(_RowByRow):
    """Two lines for each triple, which ask for its tail and for its head. The columns are `LineFormat.text`.

    Entities and relations are all words, and no two of them may be the same word. A name's word depends on no other
    name, so that all files of a graph spell it alike.
    """

    def __init__(self, table: str, form: LineFormat, relation_prefix: str = "") -> None:
        super().__init__(table, form)
        self._relation_prefix = relation_prefix
        self._entities: dict[str, str] = {}  # Each word's spelling in the table.
        self._relations: dict[str, str] = {}

    def _as_text(self, word: str) -> str:
        safe = self._form.as_text(word)
        self._totals.escaped += safe != word
        return safe

    def _entity(self, spelling: str, row: Row) -> str:
        word = self._as_text(self._form.without_spaces(spelling))
        claim(self._entities, word, spelling, row.origin, row.place)
        return word

    def _relation(self, spelling: str, row: Row) -> str:
        word = self._as_text(self._relation_prefix + self._form.without_spaces(spelling))
        if word.startswith(REVERSE):  # It could be another relation's reverse, here or in another file of the graph.
            word = self._form.escape + word
        claim(self._relations, word, spelling, row.origin, row.place)
        return word

    def _refuse_a_shared_word(self, words: Iterable[str], row: Row) -> None:
        for word in words:
            is_relation = word.removeprefix(REVERSE) in self._relations
            if is_relation and word in self._entities:
                flag = "another -relationPrefix" if self._relation_prefix else "-relationPrefix"
                problem = f"makes {word!r} the word of both an entity and a relation."
                advice = f"Keep them apart with {flag}, such as rel_, and give every file of the graph the same."
                raise row.origin.fault(row.place, f"{problem} {advice}")

    def _texts(self, batches: Iterable[Batch]) -> Iterator[str]:
        for batch in batches:
            for row in rows_of(batch, self._form.text):
                head, name, tail = (spelling_of(" ".join(row.cells[column])) for column in self._form.text)
                if not (head and name and tail):
                    self._totals.skipped["with an empty cell"] += 1
                    continue
                head_word, tail_word = self._entity(head, row), self._entity(tail, row)
                relation = self._relation(name, row)
                self._refuse_a_shared_word([head_word, tail_word, relation, REVERSE + relation], row)
                yield f"{head_word} {relation} {self._label(tail, row)}"
                yield f"{tail_word} {REVERSE}{relation} {self._label(head, row)}"
