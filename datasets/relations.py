"""Tables in which a row is not a line: interactions, which are grouped by user, and the triples of a graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from embedgpu.datasets.columns import Row
from embedgpu.datasets.lines import fault
from embedgpu.datasets.training_lines import LineFormat, LineMaker

REVERSE = "reverse"  # Goes before a relation that is asked from its tail.


def _timestamp(text: str) -> float:
    """Without a zone, a time counts as UTC."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class HistoryMaker(LineMaker):
    """A line for each user, with the user's items as labels. It holds every interaction in memory."""

    def __init__(self, table: str, form: LineFormat, user: str, time: str | None) -> None:
        super().__init__(table, form)
        self._user, self._time = user, time
        self._chosen_users: list[str] | None = None
        self.columns = (*form.columns, user, *filter(None, [time]))

    def _interaction(self, row: Row) -> tuple[str, list[str]]:
        return " ".join(row.cells[self._user]).strip(), self._labels(row)

    def follow(self, rows: Iterable[Row]) -> None:
        """Give each user of another table a line, even an empty one, in the place that it has among that table's."""
        self._chosen_users = list(dict.fromkeys(user for user, items in map(self._interaction, rows) if user and items))

    def _moment(self, row: Row, column: str) -> float:
        text = " ".join(row.cells[column]).strip()
        for parse in (float, _timestamp):
            try:
                if math.isfinite(moment := parse(text)):
                    return moment
            except ValueError:
                continue
        raise fault(
            self._table, row.line, f"has {text[:40]!r} in {column!r}, which is no number or date like 2024-12-31."
        )

    def _texts(self, rows: Iterable[Row]) -> Iterator[tuple[int, str]]:
        first_lines: dict[str, int] = {}
        histories: defaultdict[str, list[tuple[float, str, float]]] = defaultdict(list)
        weight = self._form.weight
        for row in rows:
            user, items = self._interaction(row)
            if not (user and items):
                self._skipped["with no user" if items else "with no label"] += 1
                continue
            moment = self._moment(row, self._time) if self._time else 0
            amount = self._weight(row, weight) if weight else 1
            histories[user] += [(moment, item, amount) for item in items]
            first_lines.setdefault(user, row.line)
        for user in list(histories) if self._chosen_users is None else self._chosen_users:
            totals: dict[str, float] = {}
            history = histories.pop(user, [])
            for _, item, amount in sorted(history, key=lambda each: each[0]):
                totals[item] = totals.pop(item, 0) + amount  # A repeated item stands where it came last.
            # The reader takes a weight from the first colon on.
            labels = (f"{item.replace(':', '%3A')}:{total:.9g}" if weight else item for item, total in totals.items())
            yield first_lines.get(user, 0), " ".join(labels)
        if histories:
            self._skipped["of users that -usersOf lacks"] += sum(map(len, histories.values()))


class TripleMaker(LineMaker):
    """Two lines for each triple, which ask for its tail and for its head. The columns are `LineFormat.text`."""

    def _texts(self, rows: Iterable[Row]) -> Iterator[tuple[int, str]]:
        for row in rows:
            names = [self._spelling(" ".join(row.cells[column])) for column in self._form.text]
            if not all(names):
                self._skipped["with an empty cell"] += 1
                continue
            head, relation, tail = (self._as_text(name.replace(" ", "_")) for name in names)
            yield row.line, f"{head} {relation} {self._label(names[2])}"
            yield row.line, f"{tail} {REVERSE}{relation} {self._label(names[0])}"
