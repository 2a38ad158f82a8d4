"""Mapping on threads."""

import threading

import pytest

from embedgpu.system.threads import Cores, eager_map, ordered_map
from embedgpu.system.window import Window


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


def test_a_window_is_shared_and_an_ended_user_frees_its_places():
    window, taken = Window(pages=3, size=100), threading.Event()
    with window.user(page_size=60) as large:
        with window.user(page_size=30) as small:
            for _ in range(3):
                window.take(small)
            waiting = threading.Thread(target=lambda: (window.take(large), taken.set()), daemon=True)
            waiting.start()
            window.give_back(small)
            assert not taken.wait(0.05)  # There is a place, but too few bytes.
        waiting.join()
        assert taken.is_set()
