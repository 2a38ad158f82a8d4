"""Putting off Ctrl-C and SIGTERM until the work is at a point from which it can be resumed."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self


class Postponed:
    """Inside this block the first signal is only noted. A second takes effect at once."""

    def __init__(self, wanted: bool, only_handled: bool = False) -> None:
        active = wanted and threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if active}
        left_alone = (signal.SIG_IGN, None, signal.SIG_DFL) if only_handled else (signal.SIG_IGN, None)
        self._handlers = {number: each for number, each in handlers.items() if each not in left_alone}
        self.received = 0

    def __enter__(self) -> Self:
        for number in self._handlers:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        self.received = number
        self.__exit__()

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
    signals = Postponed(wanted=True, only_handled=True)
    try:
        with signals:
            yield
    finally:
        if signals.received:
            signal.raise_signal(signals.received)
