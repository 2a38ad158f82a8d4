"""A bound on the pages that all the files of a job have under way."""

import contextlib
import threading
from collections.abc import Iterator


class User:
    """Of a window."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size


class Window:
    """Whichever file has a page ready may take a free place, so no core waits while one file starts or ends."""

    def __init__(self, pages: int, size: int) -> None:
        """It has room for so many pages, if they are within `size` bytes. A single page always fits."""
        self._most_pages, self._most_bytes = pages, size
        self._held: dict[User, int] = {}
        self._changed = threading.Condition()

    def _has_room(self, page_size: int) -> bool:
        pages, size = sum(self._held.values()), sum(user.page_size * count for user, count in self._held.items())
        return not pages or (pages < self._most_pages and size + page_size <= self._most_bytes)

    def take(self, user: User) -> None:
        with self._changed:
            self._changed.wait_for(lambda: user not in self._held or self._has_room(user.page_size))
            if user in self._held:
                self._held[user] += 1

    def give_back(self, user: User) -> None:
        with self._changed:
            if user in self._held:
                self._held[user] -= 1
                self._changed.notify()

    @contextlib.contextmanager
    def user(self, page_size: int) -> Iterator[User]:
        """What the user still holds is given back at the end, and none of its threads goes on waiting."""
        user = User(page_size)
        with self._changed:
            self._held[user] = 0
        try:
            yield user
        finally:
            with self._changed:
                del self._held[user]
                self._changed.notify_all()
