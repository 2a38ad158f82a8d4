"""Ctrl-C and SIGTERM: both stop the work, and neither may cut short the saving of it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Terminated(KeyboardInterrupt):
    pass


def cause_of(interrupt: BaseException) -> int:
    terminated = isinstance(interrupt, _Terminated) or isinstance(interrupt.__cause__, _Terminated)
    return signal.SIGTERM if terminated else signal.SIGINT


def _interrupt(number: int, frame: Any) -> None:
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in _SIGNALS if is_main}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


def as_interrupts() -> contextlib.AbstractContextManager[None]:
    return _handled_by(_interrupt)


def held_once(on_first: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Let the block finish in spite of one signal. A second interrupts it."""
    received = []

    def hold(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) > 1:
            _interrupt(number, frame)
        on_first()

    return _handled_by(hold)
