"""Mapping on threads."""

import threading

import pytest

from embedgpu.system.threads import Cores, eager_map, ordered_map


@pytest.mark.parametrize("items", [[], [1]])
def test_no_thread_is_started_for_one_item_or_none(items):
    assert list(ordered_map(lambda _: threading.get_ident(), items, 8)) == [threading.get_ident()] * len(items)


def test_a_failure_to_draw_an_item_comes_after_the_earlier_results():
    def items():
        yield from range(20)
        raise OSError("cut short")

    results = []
    with pytest.raises(OSError, match="cut short"):
        for result in eager_map(str, items(), Cores(2)):
            results.append(result)
    assert results == list(map(str, range(20)))
