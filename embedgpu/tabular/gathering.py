"""Gathering a stream of items into lists of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def gathered(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """The items in order, in lists whose sizes add up to at most `most`. A larger item stands alone."""
    waiting: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if waiting and total + size > most:
            yield waiting
            waiting, total = [], 0
        waiting.append(item)
        total += size
    if waiting:
        yield waiting
