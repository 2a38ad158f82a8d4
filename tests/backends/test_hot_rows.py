"""Threads that write one row at once lose none of their updates."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import embedgpu
from embedgpu.backends.cpu import dense_engine, engine
from embedgpu.backends.cpu.hot_rows import find_hot_rows
from embedgpu.backends.cpu.workspace import Copies, Update
from embedgpu.backends.cpu.writing import apply_update, merge_copies

LABELS = 150
WRITES = 50_000


@pytest.fixture
def run(monkeypatch):
    """The weights and the rule of a short run on 16 threads, in which every tile writes every label."""
    seen, train_tiles = [], engine.train_tiles

    def record(sampler, weights, rule, *rest):
        seen.append((weights, rule))
        return train_tiles(sampler, weights, rule, *rest)

    monkeypatch.setattr(engine, "train_tiles", record)
    for module in (engine, dense_engine):
        monkeypatch.setattr(module, "usable_threads", lambda wanted: 16)
    lines = [f"the word{line} __label__{line % LABELS}" for line in range(15_000)]
    model = embedgpu.supervised(lines, loss="ova", dim=16, epoch=10, device="cpu")
    weights, rule = seen[-1]
    undamped = weights._replace(table=np.zeros_like(weights.table), crowding=np.zeros_like(weights.crowding))
    return undamped, rule, len(model.words)


@numba.njit(nogil=True)
def write(weights, rule, copies, update):
    apply_update(weights, rule, copies, update, 0, 1)


@numba.njit(nogil=True)
def add_ones_and_merge(weights, rule, copies, thread):
    for _ in range(WRITES):
        copies.values[0] += 1
        merge_copies(weights, rule.max_norm, copies, thread)


def adding_ones(row, stride):
    """An update that adds 1 to the row, WRITES times."""
    rows = np.full(WRITES, row)
    bag_updates, scales = np.array([[0, WRITES, 1, 0], [0, 0, -1, 0]]), np.float32([[-1, 0], [0, 0]])
    return Update(rows, rows * stride, np.ones(WRITES, np.float32), np.ones(stride, np.float32), bag_updates, scales)


def share_kept(weights, row, work):
    """Of two threads' writes. It is a median, because a thread that is put aside can undo those of the other."""
    shares = []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(9):
            weights.table[:] = 0
            list(pool.map(work, range(2)))
            shares.append(weights.table[row * weights.stride] / (2 * WRITES))
    return np.median(shares)


def test_rows_that_every_tile_writes_are_guarded_and_rare_words_are_not(run):
    weights, _, words = run
    is_guarded = (weights.slots >= 0) & (weights.slots < len(weights.locks))
    assert is_guarded[words : words + LABELS].all()
    assert is_guarded[:words].sum() <= 2


@pytest.mark.parametrize(("cold_rows", "racers", "locked"), [(50_000, 16, 1), (200_000, 16, 0), (50_000, 1, 0)])
def test_a_warm_row_is_locked_only_where_threads_often_meet(cold_rows, racers, locked):
    writes = np.append(0.1, np.full(cold_rows, 0.0002))
    job = SimpleNamespace(writes=lambda tile_size: writes, profile=SimpleNamespace(rows=np.arange(len(writes))))
    hot = find_hot_rows(job, np.zeros(len(writes)), tile_size=8, interval=1, racers=racers, stride=16)
    assert (hot.copied, hot.locked, hot.rows.tolist()) == (0, locked, [0] * locked)


def test_two_threads_keep_their_updates_of_a_locked_row(run):
    weights, rule, words = run
    copies, update = Copies.empty(weights), adding_ones(words, weights.stride)
    assert share_kept(weights, words, lambda thread: write(weights, rule, copies, update)) > 0.99


def test_two_threads_keep_their_merges_of_a_copied_row(run):
    weights, rule, _ = run

    def merge(thread):
        add_ones_and_merge(weights, rule, Copies.empty(weights), thread)

    assert share_kept(weights, weights.copied_rows[0], merge) > 0.99


def test_a_lock_that_is_never_given_back_holds_nobody_up(run):
    weights, rule, words = run
    weights.locks[:] = 1
    write(weights, rule, Copies.empty(weights), adding_ones(words, weights.stride))
    assert weights.table[words * weights.stride] == WRITES
