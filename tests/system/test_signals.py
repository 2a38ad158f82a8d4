"""Putting off Ctrl-C and SIGTERM."""

import signal

import pytest

from embedgpu.system import signals

pytestmark = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])


def test_the_first_signal_is_noted_and_the_second_interrupts(number):
    heard, before = [], signal.getsignal(number)
    with signals.as_interrupts(), signals.Postponed(lambda: heard.append("first")) as postponed:
        signal.raise_signal(number)
        assert (heard, postponed.received) == (["first"], number)
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.raise_signal(number)
    assert signals.cause_of(caught.value) == number and signal.getsignal(number) == before


def test_an_uninterrupted_block_ends_before_the_signal_is_handled(number):
    steps = []
    with signals.as_interrupts(), pytest.raises(KeyboardInterrupt) as caught, signals.uninterrupted():
        signal.raise_signal(number)
        steps.append("ended")
    assert steps == ["ended"] and signals.cause_of(caught.value) == number
