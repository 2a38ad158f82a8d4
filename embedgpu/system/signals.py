"""Ctrl-C and SIGTERM: both stop the work, and both can be put off until it is saved or can be resumed."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self


class _Terminated(KeyboardInterrupt):
    pass


def cause_of(interrupt: BaseException) -> int:
    """The number of the signal behind an interrupt."""
    terminated = isinstance(interrupt, _Terminated) or isinstance(interrupt.__cause__, _Terminated)
    return signal.SIGTERM if terminated else signal.SIGINT


def _handlers() -> dict[int, Any]:
    """The present handlers of both signals. Only the main thread may replace them, so any other gets none."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _interrupt(number: int, frame: Any) -> None:
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextlib.contextmanager
def as_interrupts() -> Iterator[None]:
    """Inside this block both signals raise `KeyboardInterrupt`."""
    previous = _handlers()
    try:
        _install(dict.fromkeys(previous, _interrupt))
        yield
    finally:
        _install(previous)


class Postponed:
    """Inside this block the first signal is only noted, and `on_first` is called. A second takes effect at once.

    With `only_handled`, a signal that would end the process without running any Python is not postponed.
    """

    def __init__(
        self, on_first: Callable[[], None] = lambda: None, *, wanted: bool = True, only_handled: bool = False
    ) -> None:
        left_alone = (signal.SIG_IGN, None, signal.SIG_DFL) if only_handled else (signal.SIG_IGN, None)
        self._previous = {number: each for number, each in _handlers().items() if wanted and each not in left_alone}
        self._on_first = on_first
        self.received = 0

    def __enter__(self) -> Self:
        _install(dict.fromkeys(self._previous, self._note))
        return self

    def __exit__(self, *_: object) -> None:
        _install(self._previous)

    def _note(self, number: int, frame: Any) -> None:
        self.received = number
        _install(self._previous)
        self._on_first()

    def deliver(self) -> NoReturn:
        """Stop as the signal would have, also if it was another process that received it."""
        if self.received:
            signal.raise_signal(self.received)
        raise KeyboardInterrupt


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Handle a signal after this short block, and not inside it.

    An exception from a handler can leave one of a thread pool's locks held, and its threads then wait for ever.
    """
    signals = Postponed(only_handled=True)
    try:
        with signals:
            yield
    finally:
        if signals.received:
            signal.raise_signal(signals.received)
