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


def test_an_abandoned_map_finishes_its_running_work_and_joins_no_thread(monkeypatch):
    started, finished = [], []

    def work(item):
        started.append(item)
        threading.Event().wait(0.02)
        finished.append(item)

    results = ordered_map(work, range(100), 2)
    next(results)
    monkeypatch.setattr(threading.Thread, "join", lambda *_: pytest.fail("A join can deadlock in the collector."))
    results.close()
    assert sorted(finished) == sorted(started) and len(started) < 100


def test_a_map_can_be_closed_on_one_of_its_own_threads():
    is_paused, is_closed = threading.Event(), threading.Event()

    def work(item):
        if item == 1:
            is_running.set()
            is_paused.wait()
            results.close()
            is_closed.set()
        is_running.wait()

    is_running = threading.Event()
    results = ordered_map(work, range(100), 2)
    next(results)
    is_paused.set()
    assert is_closed.wait(30)
